"""The indexer of a sparse layer: a second cache of small keys, whose scores choose what is read."""

from typing import Any

import mlx.core as mx

from .. import _masks
from .._cache import PagedCache
from .._stand_ins import CausalMask


def mask_for_all_heads(index: PagedCache, mask: Any, x: mx.array) -> CausalMask | mx.array:
    """Heads share their selection, so they must share the mask that it follows."""
    return index.checked_mask(mask, x.shape[0], 1, x.shape[1])


def store_index_keys(index: PagedCache, keys: mx.array, queries: mx.array) -> mx.array:
    """Returns the layer's `queries`, made to wait for the write.

    While the context is short nothing reads these keys, and unevaluated writes would pile up.
    """
    index.store(keys)
    waiting: mx.array = mx.depends(queries, index.pending_writes())
    return waiting


def index_scores(
    index: PagedCache, queries: mx.array, weights: mx.array, mask: CausalMask | mx.array
) -> mx.array:
    """`[real tokens, at least the longest sequence]`, from packed `queries` and `weights`."""
    queries, weights = queries.astype(index.spec.dtype), weights.astype(mx.float32)
    if isinstance(mask, CausalMask):
        return index.step.batch.index_scores(index.layer, queries, weights)
    scores = _scores_of_all_keys(index, queries.astype(mx.float32), weights)
    own = _masks.by_position(mask, index.step, index.rows.sequences).squeeze(1)
    return mx.where(own, scores, -mx.inf) if own.dtype == mx.bool_ else scores + own


def _scores_of_all_keys(index: PagedCache, queries: mx.array, weights: mx.array) -> mx.array:
    """A mask may show a query later keys, which the kernel does not score."""
    parts, start, longest = [], 0, index.held_tokens()
    for sequence, count in zip(index.rows.sequences, index.step.counts, strict=True):
        if count:
            own = slice(start, start := start + count)
            keys = sequence.read(index.layer)[0].squeeze(1)
            scores = (mx.maximum(queries[own] @ keys.T, 0) * weights[own, :, None]).sum(axis=1)
            parts.append(mx.pad(scores, [(0, 0), (0, longest - len(keys))]))
    return mx.concatenate(parts)
