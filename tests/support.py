import re
import sys
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np

import mlx_paged as mp
from mlx_paged._testing.problems import Problem, type_name

ROOT = Path(__file__).resolve().parent.parent
DTYPES = [mx.float32, mx.float16, mx.bfloat16]

BACKENDS = ["cpu"]
if sys.platform == "linux":
    BACKENDS.append("simulator")
if mx.is_available(mx.gpu):
    BACKENDS.append("gpu")


class Launch(NamedTuple):
    host_name: str
    function: str
    arguments: str
    grid: tuple[int, int]
    threads: int
    accesses: dict[int, str]  # by buffer slot

    def size(self, label):
        """The template argument with that label in the host name."""
        return int(re.search(rf"_{label}(\d+)(?:_|$)", self.host_name)[1])

    @property
    def is_staged(self):
        return self.size("sk") > 0


def parse_launches(log):
    pattern = r"\[mlx_paged\] (\w+) = (\w+)<(.*)>, grid (\d+) x (\d+), (\d+) threads.*buffers(.*)"
    return [
        Launch(
            name,
            function,
            arguments,
            (int(x), int(y)),
            int(threads),
            {int(slot): access for slot, access in re.findall(r"(\d+):(\w+)", buffers)},
        )
        for name, function, arguments, x, y, threads, buffers in re.findall(pattern, log)
    ]


def attention_launches(launches):
    return [launch for launch in launches() if launch.function == "paged_attention"]


def ids(value):
    return type_name(value) if isinstance(value, mx.Dtype) else None


def attend(problem, **options):
    return mp.paged_attention(*problem.arrays, **problem.options, **options, return_lse=True)


def check(problem, **options):
    out, lse = attend(problem, **options)
    assert (out.dtype, lse.dtype) == (problem.q.dtype, mx.float32)
    problem.compare(out, lse)


def same_bits(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and to_bytes(a) == to_bytes(b)


def to_bytes(array):
    return np.array(mx.contiguous(array).reshape(-1).view(mx.uint8)).tobytes()


def uniform_problem(values, dtype=mx.float32, **options):
    """One sequence with q = k = 0 and one head, whose token t has the value `values[t]`."""
    blocks = -(-len(values) // 16)
    v = np.full((blocks * 16, 64), np.nan, np.float32)
    v[: len(values)] = np.asarray(values, np.float32)[:, None]
    v_cache = mx.array(v).astype(dtype).reshape(blocks, 1, 16, 64)
    k_cache = v_cache * 0  # NaN wherever V is
    q = mx.zeros((1, 1, 64), dtype)
    return Problem(q, k_cache, v_cache, mx.arange(blocks)[None], mx.array([len(values)]), options)


def strided(array):
    """The same contents at every second element, from an odd offset."""
    return mx.stack([mx.zeros_like(array), array], axis=-1)[..., 1]


def reversed_in_memory(array, axis):
    index = (slice(None),) * axis + (slice(None, None, -1),)
    return mx.contiguous(array[index])[index]
