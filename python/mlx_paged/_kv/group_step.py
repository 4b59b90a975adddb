"""A step in one group: its slots, tables and plans, each built once for all the layers."""

import abc
import itertools
from functools import cached_property
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from .._base.options import supported_by
from .._base.types import Arguments, AttentionPlan, Stream
from .._ops.planning import plan_attention
from .._ops.pool import KVPool
from .blocks import BlockGroup, Growth
from .pools import Writes

# Reading a prefix once takes a second attention and a merge, which a shorter one does not repay.
_LEAST_SHARED_TOKENS = 512

# With any of these, a step reads each sequence whole and shares no prefix.
_UNSHARED_OPTIONS = frozenset(supported_by("batch")).difference(supported_by("prefix"))
# These name keys by their positions in the whole sequence.
ABSOLUTE_OPTIONS = ("mask", "key_indices", "cache_indirection")


class _SharedPrefixes(NamedTuple):
    arrays: tuple[mx.array, ...]  # the prefixes' tables and lengths, then those of the rest
    cu_seqlens: mx.array


class TokenRows:
    """A step's arrays have a row for each new token. This says which sequence each belongs to."""

    def __init__(self, starts: list[int], counts: list[int]) -> None:
        self.starts, self.counts = starts, counts
        self.offsets = [0, *itertools.accumulate(counts)]
        self.is_decode = counts.count(1) == len(counts)
        self.cu_seqlens = None if self.is_decode else mx.array(self.offsets)

    def owners(self) -> NDArray[np.int64]:
        """The index of the sequence that each row belongs to."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def positions(self, starts: list[int]) -> NDArray[np.int64]:
        """The position of each row, if each sequence's first row is at its entry of `starts`."""
        shifts: NDArray[np.int64] = np.subtract(starts, self.offsets[:-1])
        return np.repeat(shifts, self.counts) + np.arange(self.offsets[-1], dtype=np.int64)


class DeferringStep(abc.ABC):
    """Can put off a decode's write until its attention, which saves the host a call."""

    deferred: dict[int, tuple[mx.array, mx.array | None]]  # by layer, as `[S, Hkv, 1, D]`

    @abc.abstractmethod
    def write(self, layer: int, k: mx.array, v: mx.array | None) -> None: ...

    def write_decode(self, layer: int, k: mx.array, v: mx.array | None) -> None:
        self.write(layer, k.squeeze(2), None if v is None else v.squeeze(2))

    def flush(self) -> None:
        for layer, (k, v) in list(self.deferred.items()):
            self.write_decode(layer, k, v)


class GroupStep(DeferringStep):
    """What a step looks like to the layers of one group.

    Each query leaves out its last `group.hidden` keys. A group of recent tokens supplies those.
    """

    def __init__(self, group: BlockGroup, growths: list[Growth], rows: TokenRows, writes: Writes):
        self.group, self.rows, self.results = group, rows, writes.results
        self._counts, self._offsets, self._cu_seqlens = rows.counts, rows.offsets, rows.cu_seqlens
        self.tables = [table for table, _, _ in growths]
        # Released blocks are left out, and lengths count from the first that is held. No score
        # that depends on distances alone changes, and the others use `_absolute_batch`.
        size = group.block_size
        self._lengths = [max(old + count - t.start // size * size, 0) for t, old, count in growths]
        self._host_tables, tables = group.stack(self.tables)
        self.batch = self._seen_batch = tables, mx.array(self._lengths)
        self.hidden, self._seen_lengths = group.hidden, self._lengths
        if self.hidden:
            # Queries take a sequence's last positions, so a shorter length moves them all back.
            self._seen_lengths = [max(length - self.hidden, 0) for length in self._lengths]
            self._seen_batch = tables, mx.array(self._seen_lengths)
        self._plans: dict[object, AttentionPlan] = {}
        self.deferred = {}

    def write(self, layer: int, k: mx.array, v: mx.array | None) -> None:
        self.group.pools[layer].write(k, v, self.slots)
        self._record(layer)

    def note_queries(self, layer: int, q: mx.array, options: Arguments) -> mx.array:
        """For a caller that attends by other means, and must do so with the result."""
        return q

    def decode(
        self,
        layer: int,
        q: mx.array,
        window: int | None,
        options: Arguments,
        return_lse: bool = False,
    ) -> Any:
        """Writes a layer that is `deferred`, and attends, from and to `[S, H, 1, D]`.

        With `return_lse`, the results are those of `attend`.
        """
        pool = self.group.pools[layer]
        options["window"] = window = self._seen_window(window)
        if len(self._counts) > 1:
            options["plan"] = self._plan(pool, q, window, has_token_axis=True)
        options["k"], options["v"] = self.deferred[layer]
        options["block_tables"], options["context_lens"] = self._seen_batch
        if return_lse:
            options["write_lens"] = self.batch[1]
        results = pool._decode(q, options)
        self._record(layer)
        return results if return_lse else results[0]

    def attend(self, layer: int, q: mx.array, window: int | None, options: Arguments) -> Any:
        pool = self.group.pools[layer]
        window = self._seen_window(window)
        if len(self._counts) > 1 and _UNSHARED_OPTIONS.isdisjoint(options):
            if window is None and (shared := self._shared_prefixes):
                return pool.attend_shared_prefix(
                    q,
                    *shared.arrays,
                    cu_seqlens_prefix=shared.cu_seqlens,
                    cu_seqlens_q=self._cu_seqlens,
                    **options,
                )
            options["plan"] = self._plan(pool, q, window)
        options["window"] = window
        batch = (
            self._seen_batch
            if options.keys().isdisjoint(ABSOLUTE_OPTIONS)
            else self._absolute_batch
        )
        return pool.attend(q, *batch, cu_seqlens_q=self._cu_seqlens, **options)

    def index_scores(self, layer: int, q: mx.array, weights: mx.array, stream: Stream) -> mx.array:
        scores = self.group.pools[layer].index_scores(
            q, weights, *self._absolute_batch, cu_seqlens_q=self._cu_seqlens, stream=stream
        )
        if (window := self.group.window) is None:
            return scores
        oldest = as_indices(np.maximum(self.rows.positions(self.rows.starts) + 1 - window, 0))
        columns = mx.arange(scores.shape[1], stream=stream)
        is_behind = mx.less(columns, oldest[:, None], stream=stream)
        return mx.where(is_behind, -mx.inf, scores, stream=stream)

    @cached_property
    def fuses(self) -> bool:
        return self._cu_seqlens is None and not self._shared_prefixes

    @cached_property
    def slots(self) -> mx.array:
        positions = self.rows.positions(self.rows.starts)
        return as_indices(self.group.slots_of(self.tables, self.rows.owners(), positions))

    @cached_property
    def _absolute_batch(self) -> tuple[mx.array, mx.array]:
        """Tables and lengths in which a token's place is its position.

        A sequence's first block stands in for those that it has released. The window hides them.
        """
        released = np.array([table.start // self.group.block_size for table in self.tables])
        if not released.any():
            return self.batch
        lengths = self._lengths + released * self.group.block_size
        columns = np.arange(self.group.blocks_for(lengths.max())) - released[:, None]
        columns = columns.clip(0, self._host_tables.shape[1] - 1)
        return as_indices(np.take_along_axis(self._host_tables, columns, axis=1)), as_indices(
            lengths
        )

    def _seen_window(self, window: int | None) -> int | None:
        window = narrowest(window, self.group.window)
        return window - self.hidden if window and self.hidden else window

    def _record(self, layer: int) -> None:
        self.results[layer] = self.group.pools[layer]._arrays[0]
        self.deferred.pop(layer, None)

    def _plan(
        self, pool: KVPool, q: mx.array, window: int | None, has_token_axis: bool = False
    ) -> AttentionPlan:
        k_cache, latent_dims = pool._arrays[0], pool._latent_dims
        v_cache = None if latent_dims else pool._arrays[1]
        values = latent_dims if v_cache is None else v_cache.shape
        key = q.shape, q.itemsize, k_cache.shape, values, window
        if key not in self._plans:
            self._plans[key] = plan_attention(
                q.squeeze(2) if has_token_axis else q,
                k_cache,
                *self._seen_batch,
                v_cache=v_cache,
                v_head_dim=latent_dims,
                cu_seqlens_q=self._cu_seqlens,
                window=window,
                max_query_len=max(self._counts),
            )
        return self._plans[key]

    @cached_property
    def _shared_prefixes(self) -> _SharedPrefixes | None:
        """Groups neighbours that begin with the same blocks.

        A sequence that shares none is a group of its own, with an empty prefix.
        """
        size, tables = self.group.block_size, self._host_tables
        least = self.group.blocks_for(_LEAST_SHARED_TOKENS)
        if self.group.window or len(tables) == 1 or tables.shape[1] < least:
            return None
        if len(set(tables[:, 0].tolist())) == len(tables):  # quicker than NumPy, for so few
            return None
        lengths = np.array(self._seen_lengths)
        full = (lengths - self._counts) // size
        common = np.logical_and.accumulate(tables[1:] == tables[:-1], axis=1).sum(axis=1)
        common = np.minimum(common, np.minimum(full[1:], full[:-1]))
        if common.max() < least:
            return None

        bounds = [0, *(np.flatnonzero(common < least) + 1).tolist(), len(tables)]
        prefixes = np.array(
            [common[a : b - 1].min() if b - a > 1 else 0 for a, b in itertools.pairwise(bounds)]
        )
        skipped = np.repeat(prefixes, np.diff(bounds))
        own_lengths = lengths - skipped * size
        columns = skipped[:, None] + np.arange(self.group.blocks_for(own_lengths.max()))
        own_tables = np.take_along_axis(tables, np.minimum(columns, tables.shape[1] - 1), axis=1)
        arrays = tables[bounds[:-1], : prefixes.max()], prefixes * size, own_tables, own_lengths
        offsets = [self._offsets[bound] for bound in bounds]
        return _SharedPrefixes(tuple(map(as_indices, arrays)), mx.array(offsets))


def as_indices(values: NDArray[np.integer]) -> mx.array:
    return mx.array(np.ascontiguousarray(values, np.int32))


def narrowest(window: int | None, other: int | None) -> int | None:
    return other if window is None else window if other is None else min(window, other)
