"""The masks that mlx-lm's attention takes in place of a cache's own.

An array broadcasts to `[batch, heads, width, keys]`, and its last column is the step's last token.
"""

from typing import Any

import mlx.core as mx

from .._kv.sequence import PagedSequence
from ._rows import Step


def as_array(mask: Any, rows: tuple[int, ...], keys: int) -> mx.array:
    """`rows` is `[batch, heads, width]`. A mask that has no columns of its own gets `keys`."""
    if mask is None:
        mask = mx.array(True)
    if not isinstance(mask, mx.array):
        raise ValueError(
            "[mlx_paged.lm] The mask must be the cache's own, an array, 'causal' or None, but is "
            f"{mask!r}."
        )
    *sizes, columns = (1,) * (4 - mask.ndim) + mask.shape
    batch, _, width = rows
    if (
        mask.ndim > 4
        or any(size not in (1, full) for size, full in zip(sizes, rows, strict=True))
        or (columns != 1 and columns < width)
    ):
        raise ValueError(
            f"[mlx_paged.lm] In this layer the mask must broadcast to {list(rows)} and then the "
            f"number of keys, but has shape {mask.shape}."
        )
    if mx.issubdtype(mask.dtype, mx.integer):
        mask = mask.astype(mx.float32)
    return mx.broadcast_to(mask, (batch, sizes[1], width, keys if columns == 1 else columns))


def of_row(mask: mx.array, step: Step, row: int, held: int) -> mx.array:
    """`[heads, real tokens, keys]`, for as many of a sequence's last `held` keys as it covers."""
    count = step.counts[row]
    end = mask.shape[3] - step.width + count
    return mask[row, :, :count, max(end - held, 0) : end]


def by_position(mask: mx.array, step: Step, sequences: list[PagedSequence]) -> mx.array:
    """As the kernels take it: `[real tokens, heads, longest sequence]`."""
    longest = max(map(len, sequences))
    hidden = mx.array(False if mask.dtype == mx.bool_ else -mx.inf, mask.dtype)
    parts = []
    for row, length in enumerate(map(len, sequences)):
        if step.counts[row]:
            own = of_row(mask, step, row, length).swapaxes(0, 1)
            margins = [(0, 0), (0, 0), (length - own.shape[2], longest - length)]
            parts.append(mx.pad(own, margins, constant_values=hidden))
    return mx.concatenate(parts)
