"""The indexer of a sparse layer: a second cache of small keys, whose scores choose what is read."""

import mlx.core as mx

from .._cache import PagedCache


def store_index_keys(index: PagedCache, keys: mx.array, queries: mx.array) -> mx.array:
    """Returns the layer's `queries`, made to wait for the write.

    While the context is short nothing reads these keys, and unevaluated writes would pile up.
    """
    index.store(keys)
    waiting: mx.array = mx.depends(queries, index.pending_writes())
    return waiting


def index_scores(index: PagedCache, queries: mx.array, weights: mx.array) -> mx.array:
    """`[real tokens, capacity]`, from packed `queries` and `weights`."""
    queries = queries.astype(index.spec.dtype)
    return index.step.batch.index_scores(index.layer, queries, weights.astype(mx.float32))
