"""Attention mass per key, against the same sum from MLX's operations."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx

import mlx_paged as mp
from mlx_paged._testing.problems import to_numpy
from mlx_paged._testing.workload import expect_close

from ..harness import (
    HEAD_DIM,
    HEADS,
    KV_HEADS,
    MIB,
    ON_GPU,
    SCALE,
    draw,
    duration,
    header,
    print_device,
    row,
    time_and_peak,
)

TOKENS = 4096 if ON_GPU else 512
CALLS = 8 if ON_GPU else 1

Sum = Callable[[mx.array, mx.array, mx.array], mx.array]


def products(q: mx.array, k: mx.array) -> mx.array:
    """`[B, H, Lq, Lk]`, in the type of q."""
    by_group = mx.unflatten(q.swapaxes(1, 2), 1, (KV_HEADS, -1))
    return (by_group @ k.transpose(0, 2, 3, 1)[:, :, None]).flatten(1, 2)


def from_operations(q: mx.array, k: mx.array, lse: mx.array) -> mx.array:
    scores = products(q, k).astype(mx.float32) * SCALE
    return mx.exp(scores - lse[..., None]).sum(axis=2, keepdims=True)


def main() -> None:
    print_device()
    dtype = mx.bfloat16 if ON_GPU else mx.float32
    q, k = (draw((1, TOKENS, heads, HEAD_DIM), dtype) for heads in (HEADS, KV_HEADS))
    lse = mx.logsumexp(products(q, k).astype(mx.float32) * SCALE, axis=-1)
    mx.eval(q, k, lse)
    ways: dict[str, Sum] = {
        "calc_reduced_attn_scores": mp.calc_reduced_attn_scores,
        "MLX's operations": from_operations,
        "The same under mx.compile": mx.compile(from_operations),
    }
    expected = to_numpy(from_operations(q, k, lse))
    for function in ways.values():
        expect_close(to_numpy(function(q, k, lse)), expected)
    found = {
        name: time_and_peak(partial(function, q, k, lse), CALLS) for name, function in ways.items()
    }
    ours, _ = found["calc_reduced_attn_scores"]
    header(f"{TOKENS} queries by {TOKENS} keys", "Time", "Our speed over it", "Peak memory")
    for name, (seconds, peak) in found.items():
        row(name, duration(seconds), f"{seconds / ours:.1f}", f"{peak / MIB:.1f} MiB")


if __name__ == "__main__":
    main()
