"""The fused decode step, against separate calls that rotate, write and attend."""

import mlx.core as mx

import mlx_paged as mp
from mlx_paged._testing.problems import compare, to_numpy

from ..harness import (
    BLOCK_SIZE,
    HEAD_DIM,
    KV_HEADS,
    Workload,
    by_slot,
    duration,
    header,
    make_workload,
    name_of,
    print_device,
    row,
    time_layer,
)


def filled_pool(k: mx.array, v: mx.array) -> mp.KVPool:
    pool = mp.KVPool(k.shape[0], KV_HEADS, HEAD_DIM, dtype=k.dtype)
    pool.write(by_slot(k), by_slot(v), mx.arange(k.shape[0] * BLOCK_SIZE))
    pool.eval()
    return pool


def time_both(workload: Workload) -> tuple[float, float]:
    pools = [filled_pool(k, v) for k, v in workload.caches]
    batch, plan = (workload.tables, workload.lengths), workload.plan()
    positions = workload.lengths - 1
    slots = workload.tables[:, -1] * BLOCK_SIZE + positions % BLOCK_SIZE
    mx.eval(positions, slots)

    def rotate(rows: mx.array) -> mx.array:
        return mx.fast.rope(
            rows[:, :, None], HEAD_DIM, traditional=False, base=1e4, scale=1.0, offset=positions
        )[:, :, 0]

    # k and v are cut from q, so that they too wait for the layer before.
    def fused(q: mx.array, call: int) -> mx.array:
        k, v = q[:, :KV_HEADS], q[:, -KV_HEADS:]
        return pools[call % len(pools)].step(q, k, v, *batch, rope_dims=HEAD_DIM, plan=plan)

    def separate(q: mx.array, call: int) -> mx.array:
        pool = pools[call % len(pools)]
        pool.write(rotate(q[:, :KV_HEADS]), q[:, -KV_HEADS:], slots)
        out: mx.array = pool.attend(rotate(q), *batch, plan=plan)
        return out

    compare(fused(workload.q, 0), to_numpy(separate(workload.q, 0)))
    return time_layer(fused, workload.q), time_layer(separate, workload.q)


def main() -> None:
    print_device()
    header("Batch", "Fused", "Separate", "Speed-up")
    for sequences, tokens in [(1, 1024), (8, 8192)]:
        fused, separate = time_both(make_workload([tokens] * sequences))
        times = duration(fused), duration(separate), f"{separate / fused:.2f}"
        row(name_of(sequences, tokens), *times)


if __name__ == "__main__":
    main()
