"""Makes room for a change within `max_bytes`: idle prefixes give way, and pools are resized."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Protocol

import mlx.core as mx

from .batch import BatchStep
from .ledger import Demand, Key, Ledger, Load
from .states import Bundle

# The default budget, as a fraction of free memory. The rest is for activations, and for the second
# copy of a layer's pool while it is resized.
_DEFAULT_FRACTION = 0.75

# A growing pool adds headroom of its need divided by this. Copying it costs about as much as two
# decode steps, so a finer growth would save little memory and begin to cost time.
_HEADROOM_PARTS = 12

# By default a small pool grows by this many tokens at least, or it would be copied every few steps.
LEAST_GROWTH = 256

# A pool shrinks only when it is this many times too large, so that it does not go back and forth.
_OVERSIZE = 3

# Moving free blocks between pools copies them, and a full prefix cache would ask for that at every
# request. So above this fraction of a large budget, idle prefixes give way instead.
_CROWDED_FRACTION = 0.9
_LARGE_BUDGET = 2**30

# A preallocated budget is divided as sequences of this length would divide it.
_TYPICAL_LENGTH = 8192

# Works out the memory that a change needs. Given True, it counts as if all idle prefixes were gone.
Estimate = Callable[[bool], Demand]


class OutOfBlocksError(MemoryError):
    """What a call needs does not fit in ``max_bytes``. No sequence was changed.

    Attributes:
        needed_bytes: What ``used_bytes`` would have reached, with every idle prefix gone.
        max_bytes: The manager's budget.
    """

    needed_bytes: int = 0
    max_bytes: int = 0


class IdleSequences(Protocol):
    def evict(self) -> bool:
        """Frees one of them. Returns False if there is none."""


def default_budget() -> int:
    info = mx.device_info(mx.default_device())
    total = (
        info.get("max_recommended_working_set_size")
        or info.get("total_memory")
        or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    )
    return max(int((int(total) - mx.get_active_memory()) * _DEFAULT_FRACTION), 0)


class Budget:
    """The ledger's changes that take memory. One that is refused has changed nothing."""

    def __init__(self, ledger: Ledger, max_bytes: int, preallocate: bool, min_growth: int) -> None:
        self._ledger, self.max_bytes, self._preallocate = ledger, max_bytes, preallocate
        self.peak_bytes = 0
        self.prefix_caches: weakref.WeakSet[IdleSequences] = weakref.WeakSet()
        self._least_growth = [group.least_growth(min_growth) for group in ledger.groups]
        if preallocate:
            self._fit(ledger.used())

    def check(self, operation: str, estimate: Estimate) -> None:
        """Raises unless the change fits once every idle sequence has given way."""
        if (
            self._peak(estimate(False)) > self.max_bytes
            and self._peak(estimate(True)) > self.max_bytes
        ):
            raise self._refusal(operation, estimate(True))

    def check_growth(self, operation: str, keys: list[Key], counts: list[int]) -> None:
        if not self._has_slack(keys, counts):
            self.check(operation, functools.partial(self._ledger.demand, keys, counts))

    def grow(self, operation: str, keys: list[Key], counts: list[int]) -> BatchStep:
        if not self._has_slack(keys, counts):
            self._prepare(operation, keys, counts)
        step = self._ledger.grow(keys, counts)
        self.peak_bytes = max(self.peak_bytes, self._ledger.used_bytes())
        return step

    def allocate(
        self, operation: str, key: Key, length: int, starts: list[int], bundle_bytes: int
    ) -> None:
        """As `Ledger.allocate`. It leaves room for bundles of so many bytes, too."""
        ledger = self._ledger
        held = zip(ledger.groups, ledger.holdings[key].tables, starts, strict=True)
        blocks = [group.blocks_for(length, start) - len(t.blocks) for group, t, start in held]
        self._fit(self._afford(operation, self._adding(Load(blocks, bundle_bytes)))[1])
        ledger.allocate(key, length, starts)

    def set_states(self, operation: str, key: Key, states: Bundle) -> None:
        estimate = functools.partial(self._ledger.demand_of_states, key)
        self._fit_bundles(self._afford(operation, estimate)[1])
        self._ledger.amend(key, states=states)

    def set_arrays(self, operation: str, key: Key, arrays: Bundle) -> None:
        estimate = self._adding(Load([0] * len(self._ledger.groups), arrays.nbytes))
        self._fit_bundles(self._afford(operation, estimate)[1])
        self._ledger.amend(key, arrays=arrays)

    def _has_slack(self, keys: list[Key], counts: list[int]) -> bool:
        """Whether the step surely fits the pools as they are. Most steps need no exact count."""
        ledger, tokens, rows = self._ledger, sum(counts), len(counts)
        ledger.collect()
        reserved = ledger.states.used_bytes + rows * ledger.states.sequence_bytes
        for index, group in enumerate(ledger.groups):
            used, capacity = group.allocator.used, group.allocator.capacity
            if (
                used + min(tokens, tokens // group.block_size + 2 * rows) > capacity
                or self._wanted_size(used, capacity, self._least_growth[index]) != capacity
                or (not group.is_regular and ledger.is_irregular(index, keys, counts))
            ):
                return False
            reserved += capacity * group.block_bytes
        return reserved <= self.max_bytes

    def _prepare(self, operation: str, keys: list[Key], counts: list[int]) -> None:
        ledger = self._ledger
        during, after = self._afford(operation, functools.partial(ledger.demand, keys, counts))
        both = Load(list(map(max, during.blocks, after.blocks)), after.state_bytes)
        if ledger.bytes_of(both) > self.max_bytes:
            # One pool can grow only by what another gives up in this very step.
            self._fit(during)
            ledger.release_old(keys, counts)
            both = after
        self._fit(both)

    def _adding(self, added: Load) -> Estimate:
        def estimate(without_idle: bool) -> Demand:
            used = self._ledger.used(without_idle)
            blocks = list(map(int.__add__, used.blocks, added.blocks))
            return used, Load(blocks, used.state_bytes + added.state_bytes)

        return estimate

    def _peak(self, demand: Demand) -> int:
        return max(map(self._ledger.bytes_of, demand))

    def _afford(self, operation: str, estimate: Estimate) -> Demand:
        """Evicts idle sequences until the change fits. If it never could, none is evicted."""
        if self._peak(demand := estimate(False)) > self.max_bytes:
            self.check(operation, estimate)
            while self._peak(demand := estimate(False)) > self.max_bytes:
                if not self._evict():
                    raise self._refusal(operation, demand)
        if self._is_crowded(demand) and not self._is_crowded(estimate(True)):
            while self._is_crowded(demand) and self._evict():
                demand = estimate(False)
        self.peak_bytes = max(self.peak_bytes, self._peak(demand))
        return demand

    def _evict(self) -> bool:
        return any(cache.evict() for cache in self.prefix_caches)

    def _is_crowded(self, demand: Demand) -> bool:
        """Whether a large budget is so full that one pool could grow only if another shrank."""
        if (
            self.max_bytes < _LARGE_BUDGET
            or self._peak(demand) < _CROWDED_FRACTION * self.max_bytes
        ):
            return False
        during, after = demand
        blocks = list(map(max, self._ledger.reserved().blocks, during.blocks, after.blocks))
        return self._ledger.bytes_of(Load(blocks, after.state_bytes)) > self.max_bytes

    def _refusal(self, operation: str, demand: Demand) -> OutOfBlocksError:
        needed, used = self._peak(demand), self._ledger.bytes_of(self._ledger.used(True))
        error = OutOfBlocksError(
            f"[{operation}] The cache would need {needed:,} bytes, but max_bytes is "
            f"{self.max_bytes:,}, of which {used:,} are in use. Raise max_bytes, or use a "
            "smaller kv_cache_dtype."
        )
        error.needed_bytes, error.max_bytes = needed, self.max_bytes
        return error

    def _fit_bundles(self, load: Load) -> None:
        """A resize would end the step, so the pools stay as they are unless they are in the way."""
        reserved = Load(self._ledger.reserved().blocks, load.state_bytes)
        if self._ledger.bytes_of(reserved) > self.max_bytes:
            self._fit(load)

    def _fit(self, load: Load) -> None:
        """Resizes the pools to hold the load, which must be within the budget."""
        ledger = self._ledger
        capacities = [group.allocator.capacity for group in ledger.groups]
        sizes = list(map(self._wanted_size, load.blocks, capacities, self._least_growth))
        if sizes == capacities and ledger.bytes_of(Load(sizes, load.state_bytes)) <= self.max_bytes:
            return
        sizes = self._within_budget(load, sizes)
        shrinking_first = sorted(range(len(sizes)), key=lambda i: sizes[i] > capacities[i])
        for index in shrinking_first:
            ledger.resize(index, sizes[index])

    def _wanted_size(self, needed: int, capacity: int, least_growth: int) -> int:
        roomy = needed + max(needed // _HEADROOM_PARTS, least_growth)
        if self._preallocate:
            return capacity if max(needed, 1) <= capacity else roomy
        return capacity if needed <= capacity <= _OVERSIZE * roomy else roomy

    def _within_budget(self, load: Load, sizes: list[int]) -> list[int]:
        """Scales the groups' headroom by one factor, which moves free blocks between them."""
        ledger = self._ledger
        headroom = list(map(int.__sub__, sizes, load.blocks))
        if self._preallocate:
            typical = [g.max_growth(0, _TYPICAL_LENGTH, LEAST_GROWTH) for g in ledger.groups]
            headroom = list(map(max, typical, (blocks // 4 for blocks in load.blocks)))
        # States get headroom too, or each new one would make the pools shrink again.
        for_states = max(load.state_bytes // 4, ledger.states.sequence_bytes)
        wanted = ledger.bytes_of(Load(headroom, for_states))
        spare = self.max_bytes - ledger.bytes_of(load)
        if wanted <= spare and not self._preallocate:
            return sizes
        return [n + extra * spare // wanted for n, extra in zip(load.blocks, headroom, strict=True)]
