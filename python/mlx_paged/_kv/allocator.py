"""Counts the references to the blocks of a group, and hands out the free ones."""

import heapq
from array import array
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

# Block ids, each at most once. They are never changed in place, so tables may share them.
Blocks: TypeAlias = "array[int]"

# The prefix cache that keeps an idle sequence. It is None for a sequence in use.
Owner: TypeAlias = object


class Census(NamedTuple):
    """The references to each block, and how many blocks have any."""

    references: NDArray[np.int32]
    used: int


class Allocator:
    """Apart from the capacity, all of this follows from the tables, and `recount` rebuilds it."""

    def __init__(self) -> None:
        self.references = np.zeros(0, np.int32)
        self._idle_references: dict[Owner, NDArray[np.int32]] = {}
        self._free: list[int] = []  # a heap: with low ids first, shrinking moves few blocks

    @property
    def capacity(self) -> int:
        return len(self.references)

    @property
    def used(self) -> int:
        return len(self.references) - len(self._free)

    def census(self, without_idle: bool) -> Census:
        if not without_idle:
            return Census(self.references, self.used)
        references = self.references - sum(self._idle_references.values())
        return Census(references, int(np.count_nonzero(references)))

    def held_by(self, owner: Owner) -> int:
        return int(np.count_nonzero(self._idle_references.get(owner, 0)))

    def are_in_use(self, blocks: Blocks) -> bool:
        """Whether each of them also belongs to a sequence that is not idle."""
        ids = _ids(blocks)
        idle = sum(references[ids] for references in self._idle_references.values())
        return bool((self.references[ids] > idle).all())

    def take(self, count: int) -> Blocks:
        blocks = array("i", [heapq.heappop(self._free) for _ in range(count)])
        for block in blocks:
            self.references[block] = 1
        return blocks

    def retain(self, blocks: Blocks, owner: Owner = None) -> None:
        ids = _ids(blocks)
        self.references[ids] += 1
        if owner is not None:
            if owner not in self._idle_references:
                self._idle_references[owner] = np.zeros_like(self.references)
            self._idle_references[owner][ids] += 1

    def release(self, blocks: Blocks, owner: Owner = None) -> None:
        ids = _ids(blocks)
        self.references[ids] = left = self.references[ids] - 1
        if owner is not None:
            self._idle_references[owner][ids] -= 1
        for block in ids[left == 0].tolist():
            heapq.heappush(self._free, block)

    def recount(self, capacity: int, tables: Iterable[tuple[Blocks, Owner]]) -> None:
        self.references, self._idle_references = np.zeros(capacity, np.int32), {}
        for blocks, owner in tables:
            self.retain(blocks, owner)
        self._free = np.flatnonzero(self.references == 0).tolist()


def _ids(blocks: Blocks) -> NDArray[np.intp]:
    return np.array(blocks, np.intp)
