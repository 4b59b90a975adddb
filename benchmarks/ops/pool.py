"""A decode step costs the same on a large pool as on a small one, and takes no memory."""

import statistics
import time
from collections.abc import Callable

import mlx.core as mx

import mlx_paged as mp

from ..harness import (
    BLOCK_SIZE,
    HEAD_DIM,
    HEADS,
    KV_HEADS,
    MIB,
    draw,
    duration,
    header,
    print_device,
    row,
    with_peak_bytes,
)

BLOCK_BYTES = 2 * KV_HEADS * BLOCK_SIZE * HEAD_DIM * 2
CONTEXT = 1024
STEPS = 100
ROUNDS = 21


def stepper(pool_bytes: int, evaluate: Callable[[mx.array], None]) -> Callable[[], float]:
    """Each call runs some steps on one pool, and returns the seconds per step."""
    pool = mp.KVPool(pool_bytes // BLOCK_BYTES, KV_HEADS, HEAD_DIM, dtype=mx.bfloat16)
    q, new = draw((1, HEADS, HEAD_DIM), pool.dtype), draw((1, KV_HEADS, HEAD_DIM), pool.dtype)
    tables, lengths = mx.arange(CONTEXT // BLOCK_SIZE)[None], mx.array([CONTEXT])
    slot = lengths - 1
    mx.eval(q, new, tables, slot)
    pool.eval()

    def steps() -> float:
        start = time.perf_counter()
        for _ in range(STEPS):
            pool.write(new, new, slot)
            evaluate(pool.attend(q, tables, lengths))
        mx.synchronize()
        return (time.perf_counter() - start) / STEPS

    return steps


def measure(evaluate: Callable[[mx.array], None]) -> tuple[float, float, int]:
    """Seconds per step on each pool, and the peak memory beyond the pools' own."""
    small, large = stepper(10 * MIB, evaluate), stepper(1024 * MIB, evaluate)
    # Interleaved, since a step is bound by the host, whose speed drifts.
    rounds, peak = with_peak_bytes(lambda: [(small(), large()) for _ in range(ROUNDS)])
    smalls, larges = zip(*rounds, strict=True)
    return statistics.median(smalls), statistics.median(larges), peak


def main() -> None:
    print_device()
    header("Evaluation", "10 MiB pool", "1 GiB pool", "Ratio", "Peak beyond the pools")
    for name in ("eval", "async_eval"):
        small, large, peak = measure(getattr(mx, name))
        row(
            f"mx.{name}",
            duration(small),
            duration(large),
            f"{large / small:.2f}",
            f"{peak / MIB:.1f} MiB",
        )


if __name__ == "__main__":
    main()
