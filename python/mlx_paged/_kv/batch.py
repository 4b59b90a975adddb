"""One step of a batch: its slots, tables and plans, each built once for all layers."""

import copy
import itertools
from functools import cached_property
from typing import Any, Literal, NamedTuple, NoReturn, Unpack, overload

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from .._base.checks import expect_array
from .._base.options import OPTIONS, BatchOptions, supported_by
from .._base.types import Arguments, AttentionPlan, Stream
from .._ops.planning import plan_attention
from .._ops.pool import KVPool
from .blocks import BlockGroup, Growth
from .layer_spec import LayerSpec
from .pools import Writes

# Reading a prefix once takes a second attention and a merge, which a shorter one does not repay.
_LEAST_SHARED_TOKENS = 512

_OPTIONS = frozenset(supported_by("batch"))
# With any of these, a step reads each sequence whole and shares no prefix.
_UNSHARED_OPTIONS = _OPTIONS.difference(supported_by("prefix"))
# These name keys by their positions in the whole sequence.
_ABSOLUTE_OPTIONS = frozenset({"mask", "key_indices"})


class _SharedPrefixes(NamedTuple):
    arrays: tuple[mx.array, ...]  # the prefixes' tables and lengths, then those of the rest
    cu_seqlens: mx.array


class Rows:
    """Which rows of a step belong to which sequence."""

    def __init__(self, starts: list[int], counts: list[int]) -> None:
        self.starts, self.counts = starts, counts
        self.offsets = [0, *itertools.accumulate(counts)]
        self.is_decode = counts.count(1) == len(counts)
        self.cu_seqlens = None if self.is_decode else mx.array(self.offsets)

    def positions(self, starts: list[int]) -> NDArray[np.int64]:
        """Of each row, if each sequence's first row is at its start."""
        shifts: NDArray[np.int64] = np.subtract(starts, self.offsets[:-1])
        return np.repeat(shifts, self.counts) + np.arange(self.offsets[-1], dtype=np.int64)


_NO_ROWS = Rows([], [])


class GroupStep:
    """What a step looks like to the layers of one group."""

    def __init__(self, group: BlockGroup, growths: list[Growth], rows: Rows, writes: Writes):
        self.group, self._rows, self.results = group, rows, writes.results
        self._counts, self._offsets, self._cu_seqlens = rows.counts, rows.offsets, rows.cu_seqlens
        self.tables = [table for table, _, _ in growths]
        # Released blocks are left out, and lengths count from the first that is held. No score
        # that depends on distances alone changes, and the others use `_absolute_batch`.
        size = group.block_size
        self._lengths = [old + count - t.start // size * size for t, old, count in growths]
        self._host_tables, tables = group.stack(self.tables)
        self.batch = tables, mx.array(self._lengths)
        self._plans: dict[object, AttentionPlan] = {}
        # Writes of `[S, Hkv, 1, D]` that wait for `decode`, which saves the host a call.
        self.deferred: dict[int, tuple[mx.array, mx.array | None]] = {}

    def write(self, layer: int, k: mx.array, v: mx.array | None) -> None:
        self.group.pools[layer].write(k, v, self.slots)
        self._record(layer)

    def flush(self) -> None:
        for layer, (k, v) in list(self.deferred.items()):
            self.write_decode(layer, k, v)

    def write_decode(self, layer: int, k: mx.array, v: mx.array | None) -> None:
        self.write(layer, k.squeeze(2), None if v is None else v.squeeze(2))

    def note_queries(self, layer: int, q: mx.array, options: Arguments) -> mx.array:
        """For a caller that attends by other means, and must do so with the result."""
        return q

    def decode(self, layer: int, q: mx.array, window: int | None, options: Arguments) -> mx.array:
        """Writes a layer that is `deferred`, and attends, from and to `[S, H, 1, D]`."""
        pool = self.group.pools[layer]
        options["window"] = window = narrowest(window, self.group.window)
        if len(self._counts) > 1:
            options["plan"] = self._plan(pool, q, window, has_token_axis=True)
        options["k"], options["v"] = self.deferred[layer]
        options["block_tables"], options["context_lens"] = self.batch
        out = pool._decode(q, options)
        self._record(layer)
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
        batch = self.batch if _ABSOLUTE_OPTIONS.isdisjoint(options) else self._absolute_batch
        return pool.attend(q, *batch, cu_seqlens_q=self._cu_seqlens, **options)

    def index_scores(self, layer: int, q: mx.array, weights: mx.array, stream: Stream) -> mx.array:
        scores = self.group.pools[layer].index_scores(
            q, weights, *self._absolute_batch, cu_seqlens_q=self._cu_seqlens, stream=stream
        )
        if (window := self.group.window) is None:
            return scores
        oldest = _indices(np.maximum(self._rows.positions(self._rows.starts) + 1 - window, 0))
        columns = mx.arange(scores.shape[1], stream=stream)
        is_behind = mx.less(columns, oldest[:, None], stream=stream)
        return mx.where(is_behind, -mx.inf, scores, stream=stream)

    @cached_property
    def fuses(self) -> bool:
        return self._cu_seqlens is None and not self._shared_prefixes

    @cached_property
    def slots(self) -> mx.array:
        rows = np.repeat(np.arange(len(self._counts)), self._counts)
        positions = self._rows.positions(list(map(int.__sub__, self._lengths, self._counts)))
        columns, places = np.divmod(positions, self.group.block_size)
        return _indices(self._host_tables[rows, columns] * self.group.block_size + places)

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
        return _indices(np.take_along_axis(self._host_tables, columns, axis=1)), _indices(lengths)

    def _record(self, layer: int) -> None:
        self.results[layer] = self.group.pools[layer]._arrays[0]
        self.deferred.pop(layer, None)

    def _plan(
        self, pool: KVPool, q: mx.array, window: int | None, has_token_axis: bool = False
    ) -> AttentionPlan:
        k_cache = pool._arrays[0]
        key = q.shape, q.itemsize, k_cache.shape, window
        if key not in self._plans:
            self._plans[key] = plan_attention(
                q.squeeze(2) if has_token_axis else q,
                k_cache,
                *self.batch,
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

    def __init__(self, parts: list[GroupStep], *, rows: Rows = _NO_ROWS) -> None:
        self._groups, self._rows = parts, rows
        self._parts: dict[int, GroupStep] = {}
        for part in parts:
            self._parts |= dict.fromkeys(part.group.layer_bytes, part)
        self._has_ended = False

    @cached_property
    def positions(self) -> mx.array:
        """Each new token's position in its sequence, int32 ``[T]``."""
        return _indices(self._rows.positions(self._rows.starts))

    @cached_property
    def cu_seqlens_q(self) -> mx.array:
        """Where each sequence's rows begin, and then their total: int32 ``[S + 1]``."""
        return mx.array(self._rows.offsets)

    def slot_mapping(self, layer: int) -> mx.array:
        """Each new token's slot in the layer's pool, int32 ``[T]``."""
        return copy.copy(self._part("BatchStep.slot_mapping", layer).slots)

    def block_tables(self, layer: int) -> mx.array:
        """The blocks that each sequence holds in the layer, int32 ``[S, max_blocks]``."""
        return copy.copy(self._part("BatchStep.block_tables", layer).batch[0])

    def context_lens(self, layer: int) -> mx.array:
        """The tokens in those blocks, int32 ``[S]``. Those that were freed do not count."""
        return copy.copy(self._part("BatchStep.context_lens", layer).batch[1])

    def write(self, layer: int, k: mx.array, v: mx.array | None) -> None:
        """Stores the new keys and values, ``[T, Hkv, D]``. A latent layer takes ``v=None``."""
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
                batch, the cache and the plan. ``mask`` and ``key_indices`` count positions from
                a sequence's first token, even if a window has freed it.
        """
        part = self._ready("BatchStep.attend", layer, q)
        given = _without_defaults("BatchStep.attend", dict(options))
        if part.deferred:
            part.flush()
        result: mx.array | tuple[mx.array, mx.array] = part.attend(
            layer, q, window, {**given, "return_lse": return_lse}
        )
        return result

    def index_scores(
        self, layer: int, q: mx.array, weights: mx.array, *, stream: Stream = None
    ) -> mx.array:
        """:func:`paged_index_scores` of the new queries, ``[T, H, D]``, after :meth:`write`.

        Column ``j`` is position ``j``, and is ``-inf`` too where the layer's window hides it.
        """
        part = self._ready("BatchStep.index_scores", layer, q)
        if part.deferred:
            part.flush()
        return part.index_scores(layer, q, weights, stream)

    def write_decode(self, layer: int, k: mx.array, v: mx.array | None) -> None:
        """:meth:`write` for a step of one token each, in MLX's layout: ``[S, Hkv, 1, D]``.

        :meth:`attend_decode` then writes and attends in one call, which saves time on the host.
        """
        part = self._part("BatchStep.write_decode", layer)
        # The write may be put off, and then it would be too late to refuse it.
        spec, rows = part.group.pools.specs[layer], self._rows
        start = len(rows.counts), spec.num_kv_heads, 1
        if not (
            rows.is_decode
            and isinstance(k, mx.array)
            and (k.shape, k.dtype) == ((*start, spec.head_dim), spec.dtype)
            and (
                v is None
                if spec.latent
                else isinstance(v, mx.array)
                and (v.shape, v.dtype) == ((*start, spec.v_head_dim or spec.head_dim), spec.dtype)
            )
        ):
            _refuse_decode(layer, spec, rows.counts, k, v)
        if part.fuses:
            part.deferred[layer] = k, v
        else:
            part.write_decode(layer, k, v)

    def attend_decode(
        self,
        layer: int,
        q: mx.array,
        *,
        scale: float | None = None,
        sinks: mx.array | None = None,
        window: int | None = None,
        softcap: float | None = None,
    ) -> mx.array:
        """:meth:`attend` after :meth:`write_decode`, from and to ``[S, H, 1, D]``."""
        part = self._ready("BatchStep.attend_decode", layer, q)
        options = {"scale": scale, "sinks": sinks, "softcap": softcap}
        if layer in part.deferred:
            return part.decode(layer, q, window, options)
        return mx.expand_dims(part.attend(layer, q.squeeze(2), window, options), 2)

    def evicts(self, layer: int) -> bool:
        """Whether the layer evicts, so that a token's slot says nothing of its position."""
        return self._part("BatchStep.evicts", layer).group.evicts

    def note_queries(
        self, layer: int, q: mx.array, *, scale: float | None = None, sinks: mx.array | None = None
    ) -> mx.array:
        """Lets eviction score with queries, ``[T, H, D]``, that do not go through :meth:`attend`.

        Attend with the result, which equals ``q``.
        """
        part = self._ready("BatchStep.note_queries", layer, q)
        return part.note_queries(layer, q, {"scale": scale, "sinks": sinks})

    def _flush(self) -> None:
        for part in self._groups:
            if part.deferred:
                part.flush()

    def _end(self) -> None:
        self._flush()
        self._groups, self._parts, self._has_ended = [], {}, True

    def _ready(self, operation: str, layer: int, q: mx.array) -> GroupStep:
        part, total = self._part(operation, layer), self._rows.offsets[-1]
        if expect_array(operation, "q", q).shape[:1] != (total,):
            raise ValueError(
                f"[{operation}] q must have a row for each of the step's {total} tokens, but has "
                f"shape {q.shape}."
            )
        if layer not in part.deferred and layer not in part.results:
            raise ValueError(
                f"[{operation}] Layer {layer} has not been written in this step, so its new slots "
                "hold other tokens. Call write first."
            )
        return part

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


def _refuse_decode(layer: int, spec: LayerSpec, counts: list[int], k: Any, v: Any) -> NoReturn:
    operation = "BatchStep.write_decode"
    if spec.latent and v is not None:
        raise ValueError(f"[{operation}] Layer {layer} is latent, so v must be None.")
    given = [expect_array(operation, "k", k)]
    if not spec.latent:
        given.append(expect_array(operation, "v", v))
    sizes = (spec.head_dim, spec.v_head_dim or spec.head_dim)[: len(given)]
    expected = tuple((len(counts), spec.num_kv_heads, 1, size) for size in sizes)
    raise ValueError(
        f"[{operation}] k and v must have the shapes {expected} in {spec.dtype}, in a step of one "
        f"token each, but have {tuple(rows.shape for rows in given)} in "
        f"{' and '.join(str(rows.dtype) for rows in given)}, in a step of {counts}."
    )


def _without_defaults(operation: str, options: Arguments) -> Arguments:
    """Refuses what a step does not take. An option at its default would only cost a fast path."""
    given = {}
    for name, value in options.items():
        if name not in OPTIONS:
            raise TypeError(f"[{operation}] There is no option {name}.")
        default = OPTIONS[name].default
        if type(value) is type(default) and value == default:
            continue
        if name not in _OPTIONS:
            raise TypeError(
                f"[{operation}] A step takes no {name}. Its options are "
                f"{', '.join(supported_by('batch'))}."
            )
        given[name] = value
    return given


def narrowest(window: int | None, other: int | None) -> int | None:
    return other if window is None else window if other is None else min(window, other)
