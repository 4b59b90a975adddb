import contextlib
import dataclasses
import gc
import random
import re
import socket
import sys
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import pytest
from packaging.version import Version

import mlx_paged as mp
from mlx_paged._testing.problems import Problem, pack_keys, stored_as, type_name

ROOT = Path(__file__).resolve().parent.parent
DTYPES = [mx.float32, mx.float16, mx.bfloat16]

BACKENDS = ["cpu"]
if sys.platform == "linux":
    BACKENDS.append("simulator")
if mx.is_available(mx.gpu):
    BACKENDS.append("gpu")

reads_recent_mlx_kernels = pytest.mark.skipif(
    Version(mx.__version__).release < (0, 32, 5),
    reason="it reads MLX's own Metal source, which differs before 0.32.5",
)


def memory_baseline():
    """MLX's active memory, without what is about to be freed. Its peak starts again from here."""
    gc.collect()
    mx.synchronize()
    mx.reset_peak_memory()
    return mx.get_active_memory()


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


def draw_options(rng):
    options = {"alibi_slopes": True, "sinks": True, "tree_mask": True, "softcap": 3.0, "scale": 0.1}
    options |= {"causal": False} if rng.random() < 0.3 else {"window": int(rng.integers(1, 90))}
    return {name: value for name, value in options.items() if rng.random() < 0.5}


def in_any_layout(problem, rng):
    if problem.v_cache is None:
        layouts = problem.k_cache, stored_as(problem.k_cache, 2, 3), strided(problem.k_cache)
        return dataclasses.replace(problem, k_cache=layouts[rng.integers(3)])
    k_cache, v_cache = problem.k_cache, problem.v_cache
    k_cache, v_cache = [
        (k_cache, v_cache),
        (pack_keys(k_cache, 8), stored_as(v_cache, 2, 3)),
        (stored_as(k_cache, 1, 2), stored_as(v_cache, 1, 2)),
        (strided(k_cache), strided(v_cache)),
    ][rng.integers(4)]
    q = strided(problem.q) if rng.random() < 0.3 else problem.q
    return dataclasses.replace(problem, q=q, k_cache=k_cache, v_cache=v_cache)


def free_ports(count):
    """A run of ports, below those that the system hands out by itself."""
    while True:
        first = random.SystemRandom().randrange(20000, 30000)
        with contextlib.suppress(OSError), contextlib.ExitStack() as probes:
            for port in range(first, first + count):
                probes.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return range(first, first + count)
