"""A step over both tiers. A query sees its latest tokens in one, and all before in the other.

Which key comes from which tier depends on the two positions alone. So neither the size of a chunk
nor a draft changes a result.
"""

import copy
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ..._base.extension import _ext
from ..._base.types import Arguments, Stream
from ..._ops import attention
from ..._ops.pool import KVPool
from ..blocks import Growth
from ..group_step import (
    ABSOLUTE_OPTIONS,
    DeferringStep,
    GroupStep,
    TokenRows,
    as_indices,
    narrowest,
)
from ..pools import Writes
from .group import RecentGroup

_OPERATION = "BatchStep.attend"

KeysAndValues = tuple[mx.array, mx.array]


def recent_step(
    group: RecentGroup, before: list[Growth], after: list[Growth], older: GroupStep, writes: Writes
) -> GroupStep:
    if group.is_irregular(before):
        return _RewritingStep(group, before, after, older, writes)
    return GroupStep(group, after, older.rows, writes)


class TieredStep(DeferringStep):
    """Stands in a batch for `older`, which must hide the tokens that `recent` shows."""

    def __init__(self, older: GroupStep, recent: GroupStep) -> None:
        self._older, self._recent = older, recent
        self.group, self.batch, self.results = older.group, older.batch, older.results
        self.deferred, self.note_queries = older.deferred, older.note_queries

    @property
    def slots(self) -> mx.array:
        return self._older.slots

    @property
    def fuses(self) -> bool:
        return self._recent.fuses and self._older.fuses

    def write(self, layer: int, k: mx.array, v: mx.array | None) -> None:
        self._older.write(layer, k, v)
        self._recent.write(~layer, k, v)

    def decode(self, layer: int, q: mx.array, window: int | None, options: Arguments) -> mx.array:
        if not self._sees_older(window):
            self.flush()
            return mx.expand_dims(self.attend(layer, q.squeeze(2), window, options), 2)
        of_older, of_recent = self._options_by_tier(options)
        # The recent tier goes first, since the layer counts as written once the other has it.
        self._recent.deferred[~layer] = self.deferred[layer]
        recent = self._recent.decode(~layer, q, window, of_recent, return_lse=True)
        older = self._older.decode(layer, q, window, of_older, return_lse=True)
        out, _ = _ext.merge_two(_OPERATION, older, recent, _stream(options))
        return mx.expand_dims(out, 2)

    def attend(self, layer: int, q: mx.array, window: int | None, options: Arguments) -> Any:
        self._check(layer, window, options)
        if not self._sees_older(window):
            q = _after_write(q, self.group.pools[layer])
            return self._recent.attend(~layer, q, window, options)
        of_older, of_recent = self._options_by_tier(options | {"return_lse": True})
        recent = self._recent.attend(~layer, q, window, of_recent)
        out, lse = self._older.attend(layer, q, window, of_older)
        if (slopes := options.get("alibi_slopes")) is not None:
            # The shorter lengths put each query `hidden` positions too near to its keys.
            with mx.stream(_stream(options)):
                lse = lse - slopes.astype(mx.float32) * self._older.hidden
        out, lse = _ext.merge_two(_OPERATION, [out, lse], recent, _stream(options))
        return (out, lse) if options.get("return_lse") else out

    def index_scores(self, layer: int, q: mx.array, weights: mx.array, stream: Stream) -> mx.array:
        raise self._refusal("BatchStep.index_scores", layer, "index_scores")

    def _sees_older(self, window: int | None) -> bool:
        """A layer that evicts always attends to the older tier, which then refuses a window."""
        return window is None or window > self._older.hidden or self.group.evicts

    def _options_by_tier(self, options: Arguments) -> tuple[Arguments, Arguments]:
        """The options of the older tier and of the recent one.

        Sinks must count once. They go to the recent tier, since ALiBi's correction of the older
        one's lse would shift them. But eviction scores with them, so it gets them in the older.
        """
        older, recent = dict(options), dict(options)
        (recent if self.group.evicts else older).pop("sinks", None)
        older.pop("tree_mask", None)
        recent.pop("num_splits", None)
        return older, recent

    def _check(self, layer: int, window: int | None, options: Arguments) -> None:
        for name in ABSOLUTE_OPTIONS:
            if options.get(name) is not None:
                raise self._refusal(_OPERATION, layer, name)
        if options.get("causal") is False:
            raise self._refusal(_OPERATION, layer, "causal=False")
        most = self._older.hidden
        is_long = max(self._older.rows.counts) > most and self._sees_older(window)
        if is_long and options.get("tree_mask") is not None:
            raise self._refusal(_OPERATION, layer, f"A tree_mask of over {most} tokens")

    def _refusal(self, operation: str, layer: int, name: str) -> ValueError:
        return ValueError(
            f"[{operation}] {name} cannot apply to layer {layer}, whose kv_cache_dtype is "
            f"{self.group.pools.kv_cache_dtype!r}: each query takes its latest tokens from another "
            "pool. Use 'int8' or 'fp8'."
        )


class _RewritingStep(GroupStep):
    """The tokens that it carries over are copied out. It attends to those and the new ones."""

    fuses = False

    def __init__(
        self,
        group: RecentGroup,
        before: list[Growth],
        after: list[Growth],
        older: GroupStep,
        writes: Writes,
    ) -> None:
        super().__init__(group, after, older.rows, writes)
        self._older = older
        self._carried: dict[int, KeysAndValues] = {}
        self._new: dict[int, KeysAndValues] = {}
        self._attended: set[int] = set()

        spans = list(map(group.carried, before))
        held = TokenRows([span.start for span in spans], list(map(len, spans)))
        owners, positions = held.owners(), held.positions(held.starts)
        old_tables = [table for table, _, _ in before]
        is_lacking = positions < np.array([table.start for table in old_tables])[owners]
        exact = as_indices(group.slots_of(old_tables, owners, positions))
        quantised = as_indices(older.group.slots_of(older.tables, owners, positions))
        targets = as_indices(group.slots_of(self.tables, owners, positions))
        lacking = mx.array(is_lacking.tolist())[:, None, None] if is_lacking.any() else None

        def copy_out() -> None:
            for key, pool in group.pools.items():
                k, v = pool.gather(exact)
                if lacking is not None:
                    dequantised_k, dequantised_v = older.group.pools[~key].gather(quantised)
                    k, v = mx.where(lacking, dequantised_k, k), mx.where(lacking, dequantised_v, v)
                carried[key] = k, v

        def copy_in() -> None:
            for key, pool in group.pools.items():
                k, v = carried[key]
                pool.write(k, v, targets)

        carried = self._carried  # the moves may outlive this step, and must not keep it alive
        if len(positions):
            # In two moves, since the new blocks may be the old ones, and a move may run twice.
            writes.moves += [copy_out, copy_in]
        self._joined_batch = _joined_batch(held, self.rows)

    def write(self, layer: int, k: mx.array, v: mx.array | None) -> None:
        assert v is not None
        super().write(layer, k, v)
        # To hold on to every layer's new tokens would be a copy of the prompt at full size.
        while self._attended:
            self._new.pop(self._attended.pop(), None)
        self._new[layer] = copy.copy(k), copy.copy(v)  # the caller may assign to theirs

    def attend(self, layer: int, q: mx.array, window: int | None, options: Arguments) -> Any:
        parts = self._new.get(layer) or self._older.group.pools[~layer].gather(self._older.slots)
        self._attended.add(layer)
        tables, lengths = self._joined_batch
        with mx.stream(_stream(options)):
            if carried := self._carried.get(layer):
                parts = (
                    mx.concatenate([carried[0], parts[0]]),
                    mx.concatenate([carried[1], parts[1]]),
                )
            k_cache, v_cache = (
                mx.expand_dims(part.swapaxes(0, 1), 0)
                if tables is None
                else mx.expand_dims(part, 2)
                for part in parts
            )
        arguments = {
            **options,
            "q": _after_write(q, self.group.pools[layer]),
            "k_cache": k_cache,
            "v_cache": v_cache,
            "block_tables": tables,
            "context_lens": lengths,
            "cu_seqlens_q": self.rows.cu_seqlens,
            "window": narrowest(window, self.group.window),
        }
        results = attention.attend(_OPERATION, arguments)
        return tuple(results) if options.get("return_lse") else results[0]


def _stream(options: Arguments) -> mx.Stream:
    return _ext.stream(_OPERATION, {"stream": options.get("stream")})


def _after_write(q: mx.array, pool: KVPool) -> mx.array:
    """Makes `q` wait for the write to an unread pool, which would otherwise keep k and v alive."""
    ordered: mx.array = mx.depends(q, pool._arrays)
    return ordered


def _joined_batch(carried: TokenRows, new: TokenRows) -> tuple[mx.array | None, mx.array]:
    """Tables and lengths, where the blocks are single tokens: all carried ones, then all new.

    A lone sequence is passed as a dense cache, since each tile of a prompt checks a whole table.
    """
    lengths: NDArray[np.int64] = np.add(carried.counts, new.counts)
    if len(lengths) == 1:
        return None, as_indices(lengths)
    counts, columns = np.array(carried.counts)[:, None], np.arange(lengths.max())
    of_carried = np.array(carried.offsets[:-1])[:, None] + columns
    of_new = carried.offsets[-1] + np.array(new.offsets[:-1])[:, None] + columns - counts
    return as_indices(np.where(columns < counts, of_carried, of_new)), as_indices(lengths)
