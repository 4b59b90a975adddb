"""MLX's own attention over gathered keys and values, one sequence at a time."""

from typing import Any

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask

from .._kv.sequence import PagedSequence
from ._rows import Step

# From this many tokens on, gathering K and V costs little beside a chunk's matrix products, and
# MLX's attention can use matrix hardware that our kernel cannot.
_LONG_CHUNK = 256


def is_faster(width: int) -> bool:
    return width >= _LONG_CHUNK and mx.default_device().type == mx.gpu


def attend(
    sequences: list[PagedSequence],
    layer: int,
    step: Step,
    queries: mx.array,
    window: int | None,
    mask: mx.array | None,
    **options: Any,
) -> mx.array:
    """`mask`, if given, replaces the causal one. Its last column is the step's last token."""
    outputs = []
    for row, (sequence, count) in enumerate(zip(sequences, step.counts, strict=True)):
        if count == 0:
            continue
        keys, values = (rows.swapaxes(0, 1)[None] for rows in sequence.read(layer))
        held = keys.shape[2]
        own_mask: mx.array | str = "causal"
        if mask is not None:
            full = mx.broadcast_to(mask, (*queries.shape[:3], mask.shape[-1]))
            own_mask = full[row : row + 1, :, :count, : mask.shape[-1] - step.width + count]
            seen = min(held, own_mask.shape[-1])
            keys, values, own_mask = keys[:, :, -seen:], values[:, :, -seen:], own_mask[..., -seen:]
        elif window is not None and held > window:
            own_mask = create_causal_mask(count, held - count, window_size=window)
        own_queries = queries[row : row + 1, :, :count]
        out = mx.fast.scaled_dot_product_attention(
            own_queries, keys, values, mask=own_mask, **options
        )
        outputs.append(out[0].swapaxes(0, 1))
    return step.unpack(mx.concatenate(outputs))
