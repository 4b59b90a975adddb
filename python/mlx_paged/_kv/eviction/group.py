"""The blocks of the layers without a window, under a budget of tokens.

A table's `start` counts its evicted tokens, which fill whole blocks. So the recent and the new
tokens have the slots that they would have behind a window, and a sequence's length stays the
position of its next token.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from ..._ops.pool import KVPool
from ..blocks import BlockGroup, BlockTable, Growth
from .policy import Layout, choose
from .queries import QuerySpan, QuerySpans, attention_mass, between


class _History(NamedTuple):
    spans: QuerySpans = ()
    # [KV heads of all layers, chosen slots]: each slot's token. None until a token has moved.
    positions: mx.array | None = None


class EvictingGroup(BlockGroup):
    def __init__(
        self, pool_makers: dict[int, Callable[[int], KVPool]], block_size: int, layout: Layout
    ) -> None:
        super().__init__(pool_makers, block_size, window=None, trim_margin=0)
        self.layout = layout
        heads = [make(0)._arrays[0].shape[1] for make in pool_makers.values()]
        bounds = itertools.pairwise(itertools.accumulate(heads, initial=0))
        self._heads = dict(zip(pool_makers, itertools.starmap(slice, bounds), strict=True))
        self._all_heads = sum(heads)
        self._dropped_from = layout.boundary // block_size
        first = layout.first // block_size if layout.boundary > layout.first else self._dropped_from
        self._rewritten = range(first, self._dropped_from)
        self._histories: defaultdict[BlockTable, _History] = defaultdict(_History)

    def fork(self, table: BlockTable) -> BlockTable:
        twin = super().fork(table)
        self._histories[twin] = self._histories[table]
        return twin

    def drop(self, table: BlockTable) -> None:
        super().drop(table)
        self._histories.pop(table, None)

    def shortest_length(self, table: BlockTable) -> int:
        return table.start + self.layout.boundary if table.start else 0

    def truncate(self, table: BlockTable, length: int) -> None:
        super().truncate(table, length)
        self._set_spans(table, between(self._histories[table].spans, 0, length))

    def positions(self, table: BlockTable, length: int, layer: int) -> mx.array:
        return self._positions(table, length - table.start)[self._heads[layer]].T

    def wanted_queries(self, growth: Growth) -> int:
        """How many of the new tokens' queries the next eviction may score with."""
        table, length, count = growth
        is_near = length + count - table.start > self.layout.budget - self.layout.queries
        return min(count, self.layout.queries) if is_near else 0

    def add_span(self, table: BlockTable, span: QuerySpan) -> None:
        """The span ends with the newest token. If it is empty, the older ones are of no use."""
        count = span.end - span.start
        spans = (*self._histories[table].spans, span) if count else ()
        # Each new query displaces at most one old span, so only the oldest `count` need clipping.
        oldest = between(spans[:count], span.end - self.layout.queries, span.end)
        self._set_spans(table, oldest + spans[count:])

    def due(self, growths: list[Growth]) -> list[Growth]:
        """A sequence that was restored or trimmed may have no queries, and then waits a step."""
        return [
            (table, length, count)
            for table, length, count in growths
            if length - table.start >= self.layout.budget
            and (self._histories[table].spans or not self.layout.queries)
        ]

    def demand_while_evicting(self, growths: list[Growth]) -> int:
        """A sequence needs its own copy of a shared block before it can let go of any."""
        return self._dry_run(growths)[0]

    def evict(self, table: BlockTable, length: int) -> None:
        dropped = self._dropped(table, length)
        if self._rewritten:
            self._keep_best(table, length - table.start, dropped.stop * self.block_size)
        self._release(table, dropped)
        table.start += (dropped.stop - dropped.start) * self.block_size

    def _after_leaving(self, growths: list[Growth]) -> tuple[int, defaultdict[int, int]]:
        return self._dry_run(growths)[1:]

    def _dry_run(self, growths: list[Growth]) -> tuple[int, int, defaultdict[int, int]]:
        """The peak of blocks in use while evicting, followed by what `_after_leaving` returns."""
        most = used = self.used
        leaving: defaultdict[int, int] = defaultdict(int)
        for table, length, _ in self.due(growths):
            for block in (table.blocks[index] for index in self._rewritten):
                if self._references[block] - leaving[block] > 1:
                    leaving[block] += 1
                    used += 1
            most = max(most, used)
            for block in table.blocks[self._dropped(table, length)]:
                leaving[block] += 1
                used -= self._references[block] == leaving[block]
        return most, used, leaving

    def _dropped(self, table: BlockTable, length: int) -> slice:
        old_tokens = length - table.start - self.layout.recent
        return slice(self._dropped_from, old_tokens // self.block_size)

    def _keep_best(self, table: BlockTable, held: int, end: int) -> None:
        """Fills the chosen slots from among themselves and the others before `end`."""
        first, history = self.layout.first, self._histories[table]
        shared = [index for index in self._rewritten if self._references[table.blocks[index]] > 1]
        self._copy([self._unshare(table, index) for index in shared])
        batch = mx.array([table.blocks.tolist()]), mx.array([held])
        masses = [attention_mass(history.spans, i, self.pools[i], *batch) for i in self._heads]
        choice = choose(
            mx.concatenate(masses)[:, first:end],
            self._positions(table, end)[:, first:],
            self.layout.boundary - first,
        )
        slots = self.held_slots(table, table.start + end)[first:]
        # The positions are evaluated with the moves, or they would keep the scores alive.
        sources = mx.depends(slots[choice.sources], choice.positions)
        targets = mx.where(choice.is_move, slots[choice.targets], -1)
        for layer, heads in self._heads.items():
            self.pools[layer]._move_tokens(sources[heads], targets[heads])
        self._histories[table] = history._replace(positions=choice.positions)

    def _positions(self, table: BlockTable, count: int) -> mx.array:
        """`[KV heads of all layers, count]`: the position of the token in each slot."""
        slots = mx.arange(count)
        in_order = mx.where(slots < self.layout.boundary, slots, slots + table.start)
        positions = mx.broadcast_to(in_order, (self._all_heads, count))
        if (chosen := self._histories[table].positions) is None:
            return positions
        before, after = positions[:, : self.layout.first], positions[:, self.layout.boundary :]
        return mx.concatenate([before, chosen, after], axis=1)

    def _set_spans(self, table: BlockTable, spans: QuerySpans) -> None:
        self._histories[table] = _History(spans, self._histories[table].positions)
