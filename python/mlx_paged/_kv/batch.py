"""One step of a batch: its slots, tables and plans, each built once for all layers."""

import itertools
from functools import cached_property
from typing import Any, Literal, NamedTuple, Unpack, overload

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from .._base.checks import expect_array
from .._base.options import BatchOptions, supported_by
from .._base.types import Arguments, AttentionPlan
from .._ops.planning import plan_attention
from .._ops.pool import KVPool
from .blocks import BlockGroup, Growth

# Reading a prefix once takes a second attention and a merge, which a shorter one does not repay.
_LEAST_SHARED_TOKENS = 512

# With any of these, a step reads each sequence whole and shares no prefix.
_UNSHARED_OPTIONS = frozenset(supported_by("batch")).difference(supported_by("prefix"))


class _SharedPrefixes(NamedTuple):
    arrays: tuple[mx.array, ...]  # the prefixes' tables and lengths, then those of the rest
    cu_seqlens: mx.array


class GroupStep:
    """What a step looks like to the layers of one group."""

    def __init__(self, group: BlockGroup, growths: list[Growth]) -> None:
        self.group = group
        self._counts = [count for _, _, count in growths]
        # Released blocks are left out, and lengths count from the first that is held. No score
        # changes, since each depends on distances alone.
        self._lengths = [old + count - group.first_position(t) for t, old, count in growths]
        self._tables, tables = group.stack([table for table, _, _ in growths])
        self._batch = tables, mx.array(self._lengths)
        self._offsets = [0, *itertools.accumulate(self._counts)]
        self._cu_seqlens = None if set(self._counts) == {1} else mx.array(self._offsets)
        self._plans: dict[object, AttentionPlan] = {}
        self.unwritten: dict[int, tuple[mx.array, mx.array]] = {}

    def write(self, layer: int, k: mx.array, v: mx.array) -> None:
        self.group.pools[layer].write(k, v, self._slots)

    def write_with_decode(self, layer: int, k: mx.array, v: mx.array) -> None:
        """Defers a write, to fuse it with attention and save the host a call. Only if `fuses`.

        The write waits for `decode` or `flush`, so `k` and `v`, which are `[S, Hkv, 1, D]`, must be
        known to fit the pool.
        """
        self.unwritten[layer] = k, v

    def flush(self) -> None:
        while self.unwritten:
            layer, (k, v) = self.unwritten.popitem()
            self.write(layer, k.squeeze(2), v.squeeze(2))

    def decode(self, layer: int, q: mx.array, window: int | None, options: Arguments) -> mx.array:
        """Writes a layer that is `unwritten`, and attends, from and to `[S, H, 1, D]`."""
        pool = self.group.pools[layer]
        options["window"] = window = narrowest(window, self.group.window)
        if len(self._counts) > 1:
            options["plan"] = self._plan(pool, q, window, has_token_axis=True)
        out = pool._decode(q, *self.unwritten[layer], *self._batch, options)
        del self.unwritten[layer]
        return out

    def attend(self, layer: int, q: mx.array, window: int | None, options: Arguments) -> Any:
        pool = self.group.pools[layer]
        window = narrowest(window, self.group.window)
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
        return pool.attend(q, *self._batch, cu_seqlens_q=self._cu_seqlens, **options)

    @cached_property
    def fuses(self) -> bool:
        return self._cu_seqlens is None and not self._shared_prefixes

    @cached_property
    def _slots(self) -> mx.array:
        rows = np.repeat(np.arange(len(self._counts)), self._counts)
        positions = np.arange(len(rows)) + np.subtract(self._lengths, self._offsets[1:])[rows]
        columns, places = np.divmod(positions, self.group.block_size)
        return _indices(self._tables[rows, columns] * self.group.block_size + places)

    def _plan(
        self, pool: KVPool, q: mx.array, window: int | None, has_token_axis: bool = False
    ) -> AttentionPlan:
        k_cache = pool._arrays[0]
        key = expect_array("BatchStep.attend", "q", q).shape, q.itemsize, k_cache.shape, window
        if key not in self._plans:
            self._plans[key] = plan_attention(
                q.squeeze(2) if has_token_axis else q,
                k_cache,
                *self._batch,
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
        size, tables = self.group.block_size, self._tables
        least = self.group.blocks_for(_LEAST_SHARED_TOKENS)
        if self.group.window or len(tables) == 1 or tables.shape[1] < least:
            return None
        if not (tables[1:, 0] == tables[:-1, 0]).any():
            return None
        lengths = np.array(self._lengths)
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
        return _SharedPrefixes(tuple(map(_indices, arrays)), mx.array(offsets))


def _indices(values: NDArray[np.integer]) -> mx.array:
    return mx.array(np.ascontiguousarray(values, np.int32))


class BatchStep:
    """The new tokens of a batch, from :meth:`BlockManager.append`.

    For each layer, call :meth:`write` and then :meth:`attend`. Rows are the new tokens of the first
    sequence, then those of the second, and so on. The step ends with the manager's next ``append``,
    ``restore`` or ``shrink``.
    """

    def __init__(self, parts: list[GroupStep]) -> None:
        self._groups = parts
        self._parts: dict[int, GroupStep] = {}
        for part in parts:
            self._parts |= dict.fromkeys(part.group.pools, part)
        self._has_ended = False

    def write(self, layer: int, k: mx.array, v: mx.array) -> None:
        """Stores the new tokens' keys and values, ``[T, Hkv, D]``."""
        self._part("BatchStep.write", layer).write(layer, k, v)

    @overload
    def attend(
        self,
        layer: int,
        q: mx.array,
        *,
        window: int | None = None,
        return_lse: Literal[False] = False,
        **options: Unpack[BatchOptions],
    ) -> mx.array: ...
    @overload
    def attend(
        self,
        layer: int,
        q: mx.array,
        *,
        window: int | None = None,
        return_lse: Literal[True],
        **options: Unpack[BatchOptions],
    ) -> tuple[mx.array, mx.array]: ...
    @overload
    def attend(
        self,
        layer: int,
        q: mx.array,
        *,
        window: int | None = None,
        return_lse: bool,
        **options: Unpack[BatchOptions],
    ) -> mx.array | tuple[mx.array, mx.array]: ...
    def attend(
        self,
        layer: int,
        q: mx.array,
        *,
        window: int | None = None,
        return_lse: bool = False,
        **options: Unpack[BatchOptions],
    ) -> mx.array | tuple[mx.array, mx.array]:
        """:func:`paged_attention` of the new tokens' queries, ``[T, H, D]``, over their sequences.

        A long prefix that neighbours in the batch share is read once for them all.

        Args:
            window: Narrows the layer's own window, if it has one.
            options: As in :func:`paged_attention`. The step supplies those that describe the
                batch, the cache and the plan.
        """
        part = self._part("BatchStep.attend", layer)
        result: mx.array | tuple[mx.array, mx.array] = part.attend(
            layer, q, window, {**options, "return_lse": return_lse}
        )
        return result

    def _flush(self) -> None:
        for part in self._groups:
            part.flush()

    def _end(self) -> None:
        self._flush()
        self._parts, self._has_ended = {}, True

    def _part(self, operation: str, layer: int) -> GroupStep:
        if layer in self._parts:
            return self._parts[layer]
        if self._has_ended:
            raise RuntimeError(
                f"[{operation}] This step has ended, and its blocks may have moved. Finish all "
                "layers of a step before the manager's next append, restore or shrink."
            )
        raise ValueError(
            f"[{operation}] layer must be 0 to {len(self._parts) - 1}, but is {layer!r}."
        )


def narrowest(window: int | None, other: int | None) -> int | None:
    return other if window is None else window if other is None else min(window, other)
