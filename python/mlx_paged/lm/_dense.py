"""MLX's own attention over gathered keys and values, one sequence at a time."""

from typing import Any

import mlx.core as mx

from .._base import dense, tuning
from .._kv.layer_spec import LayerSpec
from .._kv.sequence import PagedSequence
from . import _masks
from ._rows import Step


def is_faster(
    sequences: list[PagedSequence],
    spec: LayerSpec,
    step: Step,
    queries: mx.array,
    window: int | None,
    has_sinks: bool,
) -> bool:
    """Whether every row's chunk repays its copy, and needs no array of queries by keys."""
    if step.width == 1 or spec.latent or (fewest := tuning.gather_from()) == dense.NEVER:
        return False

    def suits(length: int, count: int) -> bool:
        # A window that hides keys would take a mask, which on CUDA grows as large as the scores.
        if count < fewest or (window is not None and length > window):
            return False
        q_shape = 1, queries.shape[1], count, spec.head_dim
        k_shape = 1, spec.num_kv_heads, length, spec.head_dim
        device = mx.default_device().type
        return dense.is_fused(q_shape, k_shape, spec.value_dim, queries.dtype, has_sinks, device)

    rows = zip(sequences, step.counts, strict=True)
    return all(suits(len(sequence), count) for sequence, count in rows if count)


def attend(
    sequences: list[PagedSequence],
    layer: int,
    step: Step,
    queries: mx.array,
    mask: mx.array | None,
    **options: Any,
) -> mx.array:
    """`mask`, if given, is from `_masks.as_array` and replaces the causal one."""
    outputs, dtype = [], queries.dtype
    if mask is not None and mask.dtype == mx.float32:
        queries = queries.astype(mx.float32)  # MLX takes no mask that is wider than the result
    for row, (sequence, count) in enumerate(zip(sequences, step.counts, strict=True)):
        if count == 0:
            continue
        keys, values = (rows.swapaxes(0, 1)[None] for rows in sequence.read(layer))
        own_mask: mx.array | str = "causal"
        if mask is not None:
            own_mask = _masks.of_row(mask, step, row, keys.shape[2])[None]
            seen = own_mask.shape[3]
            keys, values = keys[:, :, -seen:], values[:, :, -seen:]
        own_queries = queries[row : row + 1, :, :count]
        out = mx.fast.scaled_dot_product_attention(
            own_queries, keys, values, mask=own_mask, **options
        )
        outputs.append(out[0].swapaxes(0, 1))
    return step.unpack(mx.concatenate(outputs)).astype(dtype)
