"""What each sequence holds, changed all at once or not at all.

An exception or a Ctrl-C can come between any two lines. So the truth is one dict of immutable
holdings, and a change takes effect by one update of it, which Python cannot interrupt. Before that
update, a change writes to no block that a holding names. Everything else is rebuilt afterwards if
the change was cut short: the reference counts, the sizes of the pools, and the copies still due.
"""

import collections
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec, Self, TypeVar

import mlx.core as mx

from .allocator import Blocks, Owner
from .batch import BatchStep, Part
from .blocks import BlockGroup, BlockTable, Growth
from .eviction import EvictingGroup, EvictingStep
from .group_step import GroupStep, TokenRows
from .pools import Bytes, Writes
from .recent import RecentGroup, TieredStep, recent_step
from .states import Bundle, StateGroup

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
AnyLedger = TypeVar("AnyLedger", bound="Ledger")


class Lease:
    """A sequence's holding is released when its lease is destroyed."""


class Key(weakref.ref[Lease]):
    """Names a holding. Its callback is built in, so unlike `__del__` it cannot be interrupted."""

    __hash__, __eq__ = object.__hash__, object.__eq__
    loss = ""  # why the ledger dropped the holding, if it did


class Holding(NamedTuple):
    """All that one sequence holds."""

    length: int
    tables: tuple[BlockTable, ...]  # one for each group
    states: Bundle | None = None  # None until the first step
    writes: Writes | None = None  # of the latest step
    step_start: int = 0  # the length before that step
    arrays: Bundle | None = None  # the caller's own, in a prefix cache
    owner: Owner = None

    @property
    def bundles(self) -> list[Bundle]:
        return [bundle for bundle in (self.states, self.arrays) if bundle]


class Load(NamedTuple):
    """Memory in use."""

    blocks: Sequence[int]  # in each group
    state_bytes: int


# The peak while a change releases what is old, and what is in use once the change is complete.
Demand = tuple[Load, Load]


def locked(
    method: Callable[Concatenate[AnyLedger, Parameters], Result],
) -> Callable[Concatenate[AnyLedger, Parameters], Result]:
    """Runs a method under the lock, with counts that are up to date."""

    def run(self: AnyLedger, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        # On one line, not even a debugger can raise between the body and the lock's release.
        with self._lock: return method(self._settled(), *args, **kwargs)  # noqa: E701  # fmt: skip

    return functools.wraps(method)(run)


class Ledger:
    """Any thread may read the counts. Whatever uses the pools must first `claim` them, as
    `RecoveringLedger` describes.

    Nothing here checks the budget, so the pools must have room for what a call takes.
    """

    def __init__(self, groups: list[BlockGroup], states: StateGroup) -> None:
        self.groups, self.states = groups, states
        self.holdings: dict[Key, Holding] = {}
        self.step: BatchStep | None = None
        self.stepped_at = -math.inf  # by `time.monotonic`
        # The holdings that the latest step lengthened. Only their writes can be unevaluated.
        # `drop_failed` empties it.
        self.stepping: list[Key] = []
        self.is_decoding = False
        self._block_bytes = [group.block_bytes for group in groups]
        self._layer_count = sum(len(group.layer_bytes) for group in groups)
        self._freed: collections.deque[Key] = collections.deque()
        self._lock = threading.RLock()
        self._is_changing = self._needs_repair = False

    def new_key(self, lease: Lease) -> Key:
        return Key(lease, self._freed.append)

    def bytes_of(self, load: Load) -> int:
        return sum(map(int.__mul__, self._block_bytes, load.blocks), load.state_bytes)

    def own_bytes(self, key: Key) -> int:
        """The bytes of one holding's blocks and arrays, shared or not."""
        holding = self.holdings[key]
        blocks = [len(table.blocks) for table in holding.tables]
        return self.bytes_of(Load(blocks, sum(bundle.nbytes for bundle in holding.bundles)))

    def is_written(self, holding: Holding) -> bool:
        """Whether the tokens of its latest step have been written in every layer."""
        if holding.writes is None or holding.length <= holding.step_start:
            return True
        return len(holding.writes.results) == self._layer_count

    def is_irregular(self, index: int, keys: list[Key], counts: list[int]) -> bool:
        holdings = [self.holdings[key] for key in keys]
        return self.groups[index].is_irregular(_growths(holdings, counts, index))

    def collect(self) -> None:
        """Releases what freed sequences held."""
        if self._freed:
            self.used()

    @locked
    def used_bytes(self) -> int:
        total = self.states.used_bytes
        for group in self.groups:
            total += group.allocator.used * group.block_bytes
        return total

    @locked
    def used(self, without_idle: bool = False) -> Load:
        blocks = [group.allocator.census(without_idle).used for group in self.groups]
        return Load(blocks, self.states.demand((), without_idle)[0])

    @locked
    def used_and_busy(self) -> tuple[Load, Load]:
        """All that is in use, and what would be left without the idle sequences, at one moment."""
        used = self.used()
        return used, self.used(without_idle=True)

    @locked
    def reserved(self) -> Load:
        return Load([group.allocator.capacity for group in self.groups], self.states.used_bytes)

    @locked
    def held_by(self, owner: Owner) -> Load:
        blocks = [group.allocator.held_by(owner) for group in self.groups]
        return Load(blocks, self.states.held_by(owner))

    @locked
    def is_in_use(self, key: Key) -> bool:
        """Whether sequences that are not idle share all of this holding."""
        holding = self.holdings[key]
        return all(map(self.states.is_in_use, holding.bundles)) and all(
            group.allocator.are_in_use(table.blocks)
            for group, table in zip(self.groups, holding.tables, strict=True)
        )

    @locked
    def demand(self, keys: list[Key], counts: list[int], without_idle: bool) -> Demand:
        """The memory that `grow` would need."""
        holdings = [self.holdings[key] for key in keys]
        during, after = [], []
        for index, group in enumerate(self.groups):
            census = group.allocator.census(without_idle)
            most, used = group.demand(_growths(holdings, counts, index), census)
            during.append(most)
            after.append(used)
        growing = []
        if self.states.specs:
            growing = [h.states for h, count in zip(holdings, counts, strict=True) if count]
        state_bytes = self.states.demand(growing, without_idle)
        return Load(during, state_bytes[0]), Load(after, state_bytes[1])

    @locked
    def demand_of_states(self, key: Key, without_idle: bool) -> Demand:
        """The memory needed to give one holding states of its own."""
        used = self.used(without_idle)
        _, state_bytes = self.states.demand([self.holdings[key].states], without_idle)
        return used, Load(used.blocks, state_bytes)

    @locked
    def put(self, key: Key, holding: Holding) -> None:
        """The holding may name only blocks that are in use already."""
        self._is_changing = True
        old = self.holdings.get(key)
        self._retain(holding)
        if old:
            self._release(old)
        self._commit({key: holding})

    def truncated(self, holding: Holding, length: int) -> Holding:
        if length == holding.length:
            return holding
        pairs = zip(self.groups, holding.tables, strict=True)
        tables = tuple(group.truncated(table, length) for group, table in pairs)
        return holding._replace(length=length, tables=tables)

    @locked
    def share(self, source: Key, target: Key, length: int) -> None:
        """`target` becomes the first tokens of `source`. It may be the same key."""
        holding = self.truncated(self.holdings[source], length)
        self.put(target, holding._replace(arrays=None, owner=None))

    @locked
    def share_blocks(self, source: Key, target: Key, index: int, count: int) -> None:
        """`target` gets the first blocks of one group. It is of no use until `allocate`."""
        tables = [BlockTable()] * len(self.groups)
        tables[index] = BlockTable(self.holdings[source].tables[index].blocks[:count])
        self.put(target, Holding(count * self.groups[index].block_size, tuple(tables)))

    @locked
    def amend(self, /, key: Key, **changes: Any) -> None:
        self.put(key, self.holdings[key]._replace(**changes))

    @locked
    def allocate(self, key: Key, length: int, starts: list[int]) -> None:
        """Adds new blocks, so that each table holds the tokens from its start to `length`."""
        self.end_step()
        self._is_changing = True
        holding, tables = self.holdings[key], []
        for group, table, start in zip(self.groups, holding.tables, starts, strict=True):
            added = group.allocator.take(group.blocks_for(length, start) - len(table.blocks))
            tables.append(BlockTable(table.blocks + added, start))
        self._commit({key: holding._replace(length=length, tables=tuple(tables))})

    @locked
    def release_old(self, keys: list[Key], counts: list[int]) -> None:
        """The first half of `grow`, as a change of its own."""
        self.end_step()
        self._is_changing = True
        holdings, writes, changes = [self.holdings[key] for key in keys], Writes(), {}
        released = [
            group.release_old(_growths(holdings, counts, index), writes)
            for index, group in enumerate(self.groups)
        ]
        for row, (key, holding) in enumerate(zip(keys, holdings, strict=True)):
            if counts[row]:
                tables = tuple(growths[row][0] for growths in released)
                changes[key] = Holding(
                    holding.length, tables, holding.states, writes, holding.length
                )
        self._commit(changes, writes)

    @locked
    def grow(self, keys: list[Key], counts: list[int]) -> BatchStep:
        self.end_step()
        self._is_changing = True
        holdings, writes = [self.holdings[key] for key in keys], Writes()
        rows = TokenRows([holding.length for holding in holdings], counts)
        steps: list[GroupStep] = []
        parts: list[Part] = []
        for index, group in enumerate(self.groups):
            before = group.release_old(_growths(holdings, counts, index), writes)
            after = group.extend(before, writes)
            if isinstance(group, RecentGroup):  # it comes just after its 4-bit group
                steps.append(recent_step(group, before, after, steps[-1], writes))
                parts[-1] = TieredStep(*steps[-2:])
                continue
            if isinstance(group, EvictingGroup):
                steps.append(EvictingStep(group, after, rows, writes))
            else:
                steps.append(GroupStep(group, after, rows, writes))
            parts.append(steps[-1])
        tables = zip(*[each.tables for each in steps], strict=True) if steps else [()] * len(keys)
        unshared = self.states.unshared if self.states.specs else None
        changes = {
            key: Holding(
                old.length + count, new, unshared and unshared(old.states), writes, old.length
            )
            for key, old, count, new in zip(keys, holdings, counts, tables, strict=True)
            if count
        }
        self.step = step = BatchStep(parts, rows=rows)
        self.stepped_at, self.is_decoding = time.monotonic(), rows.is_decode
        self.stepping = keys if rows.is_decode else list(changes)
        self._commit(changes, writes)
        return step

    @locked
    def resize(self, index: int, capacity: int) -> None:
        """`capacity` must cover the blocks that the group has in use."""
        group = self.groups[index]
        if capacity == group.allocator.capacity:
            return
        self.end_step()
        self._is_changing = True
        if capacity < group.allocator.capacity:
            renumbered, changes = group.move_below(capacity), {}
            for key, holding in self.holdings.items():
                tables = list(holding.tables)
                tables[index] = renumbered(tables[index])
                changes[key] = holding._replace(tables=tuple(tables))
            self.holdings.update(changes)
            # In this order, no table ever names a block that some pool lacks.
            self._recount_blocks(index, capacity)
            self._resize_pools(group, capacity)
        else:
            self._resize_pools(group, capacity)
            self._recount_blocks(index, capacity)
        self._is_changing = False

    @locked
    def read_stored(self, key: Key, index: int, tokens: range) -> Bytes:
        """Any thread may call this, once `finish_writes` has returned for the holding."""
        return self.groups[index].pools.read_stored(*self._slots(key, index, tokens))

    @locked
    def while_held(self, key: Key, work: Callable[[], None]) -> None:
        """Runs `work` on any thread, with the holding's blocks in place, unless it was freed."""
        if key in self.holdings:
            work()

    def write_stored(
        self, key: Key, index: int, tokens: range, planes: Iterable[Bytes], skipped: int
    ) -> None:
        self.groups[index].pools.write_stored(*self._slots(key, index, tokens), planes, skipped)

    def flush(self) -> None:
        """Makes the writes that the step has put off."""
        if self.step is not None:
            self.step._flush()

    def end_step(self) -> None:
        if self.step is not None:
            self.step._end()

    def _slots(self, key: Key, index: int, tokens: range) -> tuple[Blocks, range]:
        table = self.holdings[key].tables[index]
        first = self.groups[index].first_position(table)
        return table.blocks, range(tokens.start - first, tokens.stop - first)

    def _all_writes(self) -> set[Writes]:
        return {holding.writes for holding in self.holdings.values() if holding.writes}

    def _resize_pools(self, group: BlockGroup, capacity: int) -> None:
        mx.eval(group.pools.arrays())
        self._forget_results(group)
        group.pools.resize(capacity)

    def _forget_results(self, group: BlockGroup) -> None:
        for writes in self._all_writes():
            writes.results.update(dict.fromkeys(writes.results.keys() & group.layer_bytes))

    def _commit(self, changes: dict[Key, Holding], writes: Writes | None = None) -> None:
        """The counts must include the change already."""
        self.holdings.update(changes)
        if writes:
            writes.run_moves()
        self._is_changing = False

    def _settled(self) -> Self:
        """Recounts after an interrupt, and releases freed sequences.

        It leaves the pools alone, since this may be any thread.
        """
        if self._is_changing:
            self._needs_repair = True
            for index, group in enumerate(self.groups):
                self._recount_blocks(index, group.allocator.capacity)
            holdings = self.holdings.values()
            self.states.recount((bundle, h.owner) for h in holdings for bundle in h.bundles)
            self._is_changing = False
        while self._freed:
            self._is_changing = True
            if holding := self.holdings.pop(self._freed[0], None):
                self._release(holding)
            self._freed.popleft()
            self._is_changing = False
        return self

    def _recount_blocks(self, index: int, capacity: int) -> None:
        tables = ((held.tables[index].blocks, held.owner) for held in self.holdings.values())
        self.groups[index].allocator.recount(capacity, tables)

    def _retain(self, holding: Holding) -> None:
        for group, table in zip(self.groups, holding.tables, strict=True):
            if table.blocks:
                group.allocator.retain(table.blocks, holding.owner)
        for bundle in holding.bundles:
            self.states.retain(bundle, holding.owner)

    def _release(self, holding: Holding) -> None:
        for group, table in zip(self.groups, holding.tables, strict=True):
            if table.blocks:
                group.allocator.release(table.blocks, holding.owner)
        for bundle in holding.bundles:
            self.states.release(bundle, holding.owner)


def _growths(holdings: list[Holding], counts: list[int], index: int) -> list[Growth]:
    return [(h.tables[index], h.length, count) for h, count in zip(holdings, counts, strict=True)]
