"""Speed and memory of each cache format under the block manager, so with its recent tokens."""

import argparse
import functools
import math
import statistics
from typing import Any, NamedTuple, get_args

import mlx.core as mx

import mlx_paged as mp
from mlx_paged._base.options import PoolDtype
from mlx_paged._testing import workload
from mlx_paged._testing.problems import to_numpy
from mlx_paged._testing.reference import relative_error

from ..harness import (
    ON_GPU,
    Layer,
    Target,
    draw,
    duration,
    header,
    print_device,
    print_targets,
    row,
    take_turns,
    time_layer,
    with_peak_bytes,
)

K = 1024
FORMATS = get_args(PoolDtype)
# Of a row of the output. Values of four bits alone are off by a tenth.
MOST_ERROR = 0.3


class Shape(NamedTuple):
    sequences: int
    tokens: int
    queries: int = 1
    heads: tuple[int, int, int] = (32, 8, 128)  # query heads, KV heads, and their size

    def __str__(self) -> str:
        return "{} x {}, {} new, {}/{} x {}".format(*self[:3], *self.heads)


DECODE = Shape(8, 32 * K) if ON_GPU else Shape(2, 16 * K)
PROMPT = Shape(1, 6000, 6000) if ON_GPU else Shape(1, 1024, 1024)
SHAPES = {
    "decode": DECODE,
    "prompt": PROMPT,
    "long prompt": Shape(1, 32 * K, 32 * K) if ON_GPU else Shape(1, 4 * K, 4 * K),
    "chunk": Shape(1, 30000, 2048) if ON_GPU else Shape(1, 8 * K, 64),
    "drafts": DECODE._replace(queries=4),
    "one sequence": Shape(1, 32 * K),
    "short": Shape(8, 2 * K),
    "narrow": DECODE._replace(heads=(32, 8, 64)),
    "wide": DECODE._replace(heads=(16, 4, 256)),
}


def make_layer(shape: Shape, stored: Any) -> tuple[Layer, mx.array]:
    """A step's attention, and queries for it. A decode's includes its write, as in a model."""
    heads, kv_heads, size = shape.heads
    spec = mp.LayerSpec(kv_heads, size, dtype=mx.bfloat16)
    # Layers take turns, so that none stays in the processor's cache.
    layer_bytes = shape.sequences * shape.tokens * kv_heads * size
    layers = math.ceil(workload.ROTATED_BYTES / layer_bytes) if shape.queries <= 4 else 1
    layers = min(layers, 16)
    manager = mp.BlockManager([spec] * layers, kv_cache_dtype=stored)
    mx.random.seed(0)
    k = draw((shape.tokens, kv_heads, size), spec.dtype)
    # An output is the next call's query. A mean per head keeps it as large as a real one.
    v = draw(k.shape, spec.dtype) + draw(k.shape[1:], spec.dtype)
    old = shape.tokens - shape.queries
    contents = [(k[:old], v[:old])] * layers
    sequences = [manager.restore(old, contents) for _ in range(shape.sequences)]
    step = manager.append(sequences, shape.queries)
    k, v = (mx.concatenate([rows[old:]] * shape.sequences) for rows in (k, v))
    q = draw((len(k), heads, size), spec.dtype)
    if shape.queries == 1:
        q, k, v = (rows[:, :, None] for rows in (q, k, v))
    else:
        for layer in range(layers):
            step.write(layer, k, v)
    mx.eval(q, k, v)

    def attend(q: mx.array, call: int, _: object = sequences) -> mx.array:
        if shape.queries > 1:
            return step.attend(call % layers, q)
        step.write_decode(call % layers, k, v)
        return step.attend_decode(call % layers, q)

    return attend, q


def time_formats(shape: Shape, formats: list[str], rounds: int) -> dict[str, float]:
    layers = [make_layer(shape, stored) for stored in formats]
    outs = [to_numpy(layer(q, 0)[-8:]) for layer, q in layers]
    if not (error := max(relative_error(out, outs[0]) for out in outs)) < MOST_ERROR:
        raise RuntimeError(f"{shape}: the formats' results differ by {error:.3g}")
    ways = [functools.partial(time_layer, *each) for each in layers]
    times = zip(*(take_turns(number, ways) for number in range(rounds)), strict=True)
    return dict(zip(formats, map(statistics.median, times), strict=True))


def prompt_bytes(stored: Any, tokens: int, chunk: int) -> tuple[int, int]:
    """What a prompt holds in the end, and its peak, in 16 layers of heads of 128."""
    manager = mp.BlockManager([mp.LayerSpec(2, 128, dtype=mx.bfloat16)] * 16, kv_cache_dtype=stored)
    sequence, rows = manager.new_sequence(), draw((chunk, 2, 128), mx.bfloat16)

    def read() -> None:
        while len(sequence) < tokens:
            step, x = manager.append([sequence], chunk), rows
            for layer in range(len(manager.layers)):
                step.write(layer, x + rows, x - rows)
                # A window keeps this quick, and changes nothing that is held.
                x = step.attend(layer, x, window=128)
            mx.eval(x)

    _, peak = with_peak_bytes(read)
    return manager.used_bytes, peak


def compare_memory(formats: list[str], tokens: int, chunk: int) -> list[Target]:
    header(f"A prompt of {tokens}, in chunks of {chunk}", "Held, MB", "Peak, MB")
    found = {stored: prompt_bytes(stored, tokens, chunk) for stored in formats}
    for stored, (held, peak) in found.items():
        row(stored, f"{held / 1e6:.0f}", f"{peak / 1e6:.0f}")
    if not {"auto", "int4"} <= found.keys():
        return []
    shares = [ours / plain for ours, plain in zip(found["int4"], found["auto"], strict=True)]
    return [
        Target("int4's bytes over bfloat16's", shares[0], most=0.28),
        Target("Its peak", shares[1]),
    ]


def speed_targets(name: str, times: dict[str, float]) -> list[Target]:
    wanted: dict[str, list[tuple[str, str, float]]] = {
        "decode": [("int4", "auto", 2), ("k8v4", "int8", 1)],
        "prompt": [("int4", "auto", 0.75), ("k8v4", "auto", 0.75)],
    }
    wanted["long prompt"] = wanted["prompt"]
    if not ON_GPU:
        wanted = {"decode": [("int4", "auto", 1), ("k8v4", "auto", 1)]}
    return [
        Target(f"{name}: {ours} over {other}", times[other] / times[ours], least)
        for ours, other, least in wanted.get(name, [])
        if {ours, other} <= times.keys()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=[*SHAPES, "memory"])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    cases, targets = args.cases or [*SHAPES, "memory"], []
    print_device()
    header("Case", "Shape", *(f"{name}: time, speed over the first" for name in args.formats))
    for name in (name for name in cases if name in SHAPES):
        times = time_formats(SHAPES[name], args.formats, args.rounds)
        first = times[args.formats[0]]
        row(name, SHAPES[name], *(f"{duration(t)}, {first / t:.2f}" for t in times.values()))
        targets += speed_targets(name, times)
        mx.clear_cache()
    if "memory" in cases:
        targets += compare_memory(args.formats, 32 * K, 2 * K)
    print_targets(targets)


if __name__ == "__main__":
    main()
