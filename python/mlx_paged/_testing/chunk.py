"""A layer's work on one chunk of a prompt, in both ways that `mlx_paged.lm` can do it."""

import mlx.core as mx

from .._base import dense
from .._ops.pool import KVPool
from .problems import to_numpy
from .timing import Layer
from .workload import BLOCK_SIZE, Workload, by_slot, expect_close


def can_gather(workload: Workload) -> bool:
    """Whether MLX would attend to the workload's one sequence without a matrix of scores."""
    queries, heads, size = workload.q.shape
    k_shape = 1, workload.floats[0].shape[1], int(workload.lengths[0]), size
    device = mx.default_device().type
    return dense.is_fused((1, heads, queries, size), k_shape, size, workload.q.dtype, False, device)


def paged_and_gathered(workload: Workload) -> tuple[Layer, Layer]:
    """Both are checked. They first write the chunk, so no gather can run ahead of its layer."""
    k, v = workload.floats
    blocks, kv_heads, _, size = k.shape
    pool = KVPool(blocks, kv_heads, size, dtype=k.dtype, block_size=BLOCK_SIZE)
    pool.write(by_slot(k), by_slot(v), mx.arange(blocks * BLOCK_SIZE))
    slots = (workload.tables.T * BLOCK_SIZE + mx.arange(BLOCK_SIZE)).flatten()
    slots = slots[: int(workload.lengths[0])]
    own_slots = slots[-workload.q.shape[0] :]
    own_keys, _ = pool.gather(own_slots)
    mx.eval(slots, own_slots, own_keys)

    def paged(q: mx.array, call: int) -> mx.array:
        pool.write(own_keys, q[:, :kv_heads], own_slots)
        out: mx.array = pool.attend(q, workload.tables, workload.lengths, **workload.options)
        return out

    def gathered(q: mx.array, call: int) -> mx.array:
        pool.write(own_keys, q[:, :kv_heads], own_slots)
        q, k, v = (x.swapaxes(0, 1)[None] for x in (q, *pool.gather(slots)))
        out = mx.fast.scaled_dot_product_attention(q, k, v, scale=size**-0.5, mask="causal")
        return out[0].swapaxes(0, 1)

    expect_close(to_numpy(gathered(workload.q, 0)), to_numpy(paged(workload.q, 0)))
    return paged, gathered
