"""The blocks of all layers that have the same window, and the tables that name them."""

import heapq
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from .._ops.pool import KVPool

# A small pool grows by this many tokens at least, or it would be copied every few steps.
_LEAST_GROWTH = 256


class BlockTable:
    """One sequence's blocks in one group. It holds the tokens from position `start` on."""

    __slots__ = ("blocks", "start")

    def __init__(self, blocks: Iterable[int] = (), start: int = 0) -> None:
        self.blocks = array("i", blocks)
        self.start = start


Growth = tuple[BlockTable, int, int]  # a table, its sequence's length, and the tokens to add


class BlockGroup:
    """Block `i` is block `i` of each layer's pool, so one table serves them all."""

    def __init__(
        self,
        pool_makers: dict[int, Callable[[int], KVPool]],
        block_size: int,
        window: int | None,
        trim_margin: int,
    ) -> None:
        self.block_size, self.window = block_size, window
        # Nothing is allocated here: these pools are never evaluated.
        self.layer_bytes = {layer: make(1).nbytes for layer, make in pool_makers.items()}
        self.block_bytes = sum(self.layer_bytes.values())
        self.pools: dict[int, KVPool] = {}
        self._pool_makers = pool_makers
        self._trim_margin = trim_margin
        self._tables: set[BlockTable] = set()
        self._references: list[int] = []
        self._free: list[int] = []  # a heap: with low ids first, shrinking moves few blocks
        self._stacked_rows: list[bytes] = []
        self._stacked: tuple[NDArray[np.int32], mx.array]

    @property
    def capacity(self) -> int:
        return len(self._references)

    @property
    def used(self) -> int:
        return len(self._references) - len(self._free)

    def with_headroom(self, blocks: int) -> int:
        return blocks + max(blocks // 4, self.blocks_for(_LEAST_GROWTH))

    def blocks_for(self, length: int, start: int = 0) -> int:
        return -(-length // self.block_size) - start // self.block_size

    def first_position(self, table: BlockTable) -> int:
        """The position of the first slot of the table's first block."""
        return table.start - table.start % self.block_size

    def held_slots(self, table: BlockTable, length: int) -> mx.array:
        size, first = self.block_size, self.first_position(table)
        slots = np.array(table.blocks, np.int32)[:, None] * size + np.arange(size, dtype=np.int32)
        return mx.array(slots.ravel()[table.start - first : length - first])

    def positions(self, table: BlockTable, length: int, layer: int) -> mx.array:
        """Of the tokens in `held_slots`, `[tokens, 1 or Hkv]`."""
        return mx.arange(table.start, length)[:, None]

    def stack(self, tables: list[BlockTable]) -> tuple[NDArray[np.int32], mx.array]:
        """A batch's table, on the host and for the kernels. Cached, as it seldom changes."""
        rows = [table.blocks.tobytes() for table in tables]
        if rows != self._stacked_rows:
            width = max(map(len, rows))
            padded = b"".join(row.ljust(width, b"\0") for row in rows)
            stacked = np.frombuffer(padded, np.int32).reshape(len(rows), -1)
            self._stacked_rows, self._stacked = rows, (stacked, mx.array(stacked))
        return self._stacked

    def new_table(self, length: int = 0, start: int = 0) -> BlockTable:
        table = BlockTable((self._take() for _ in range(self.blocks_for(length, start))), start)
        self._tables.add(table)
        return table

    def fork(self, table: BlockTable) -> BlockTable:
        for block in table.blocks:
            self._references[block] += 1
        twin = BlockTable(table.blocks, table.start)
        self._tables.add(twin)
        return twin

    def drop(self, table: BlockTable) -> None:
        self._tables.remove(table)
        self._release(table, slice(None))

    def shortest_length(self, table: BlockTable) -> int:
        """The next token of a shorter sequence would look at tokens that are gone."""
        return table.start + self.window - 1 if self.window and table.start else 0

    def truncate(self, table: BlockTable, length: int) -> None:
        self._release(table, slice(self.blocks_for(length, table.start), None))

    def demand(self, growths: list[Growth]) -> int:
        """The blocks in use after `slide` and `extend`. Changes nothing."""
        used, leaving = self._after_leaving(growths)
        for table, length, count in growths:
            used += self.blocks_for(length + count) - self.blocks_for(length)
            if length % self.block_size:
                last = table.blocks[-1]
                if self._references[last] - leaving[last] > 1:
                    leaving[last] += 1
                    used += 1
        return used

    def most_growth(self, length: int, final_length: int, longest_step: int) -> int:
        """The most new blocks that a sequence holds at once on its way to `final_length`."""
        # A last block that is partly full counts as new: if it is shared, it will be copied.
        blocks = self.blocks_for(final_length, start=length)
        if self.window is None:
            return blocks
        return min(blocks, self.blocks_for(self.window + self._trim_margin + longest_step) + 1)

    def held_only_by(self, tables: list[BlockTable]) -> int:
        """The blocks that dropping `tables` would free."""
        blocks = np.frombuffer(b"".join(table.blocks.tobytes() for table in tables), np.int32)
        counts = np.bincount(blocks, minlength=self.capacity)
        return int(np.count_nonzero((counts > 0) & (counts == self._references)))

    def slide(self, growths: list[Growth]) -> None:
        """Releases the blocks that none of the new tokens will see."""
        for table, length, _ in growths:
            if behind := self._blocks_behind(table, length):
                table.start = self.first_position(table) + behind * self.block_size
                self._release(table, slice(behind))

    def extend(self, growths: list[Growth]) -> None:
        """Gives each new token a slot in a block that no other table names."""
        copies = []
        for table, length, count in growths:
            if length % self.block_size and self._references[table.blocks[-1]] > 1:
                copies.append(self._unshare(table, -1))
            for _ in range(self.blocks_for(length + count) - self.blocks_for(length)):
                table.blocks.append(self._take())
        self._copy(copies)

    def resize(self, capacity: int) -> None:
        """`capacity` must cover the blocks in use."""
        if capacity == self.capacity:
            return
        # In this order, an interruption never leaves a block that some pool lacks.
        if capacity < self.capacity:
            self._move_below(capacity)
            self._count_blocks(capacity)
        for layer, make in self._pool_makers.items():
            if capacity == 0:
                self.pools.pop(layer, None)
                continue
            if layer in self.pools:
                self.pools[layer].resize(capacity)
            else:
                self.pools[layer] = make(capacity)
            # One at a time, so that only one layer is ever in memory twice.
            self.pools[layer].eval()
        self._count_blocks(capacity)
        mx.clear_cache()  # the old buffers have sizes that nothing will ask for again

    def _after_leaving(self, growths: list[Growth]) -> tuple[int, defaultdict[int, int]]:
        """The blocks in use once the tables let go of old ones, and the references each loses."""
        used = self.used
        leaving: defaultdict[int, int] = defaultdict(int)
        if self.window:
            for table, length, _ in growths:
                for block in table.blocks[: self._blocks_behind(table, length)]:
                    leaving[block] += 1
            used -= sum(self._references[block] == count for block, count in leaving.items())
        return used, leaving

    def _unshare(self, table: BlockTable, index: int) -> tuple[int, int]:
        """Swaps a shared block for a new one, and returns the copy that is then due."""
        shared = table.blocks[index]
        self._references[shared] -= 1
        table.blocks[index] = self._take()
        return shared, table.blocks[index]

    def _count_blocks(self, capacity: int) -> None:
        self._references = self._references[:capacity] + [0] * (capacity - self.capacity)
        self._free = [block for block, count in enumerate(self._references) if count == 0]

    def _move_below(self, limit: int) -> None:
        references = self._references
        moves = {b: self._take() for b in range(limit, self.capacity) if references[b]}
        self._copy(list(moves.items()))
        for source, target in moves.items():
            references[target] = references[source]
        if moves:
            for table in self._tables:
                table.blocks = array("i", (moves.get(block, block) for block in table.blocks))

    def _copy(self, pairs: list[tuple[int, int]]) -> None:
        if pairs:
            sources, targets = (mx.array(list(ids)) for ids in zip(*pairs, strict=True))
            for pool in self.pools.values():
                pool.copy_blocks(sources, targets)

    def _blocks_behind(self, table: BlockTable, length: int) -> int:
        if self.window is None:
            return 0
        oldest = length - self.window + 1 - self._trim_margin
        return max((oldest - self.first_position(table)) // self.block_size, 0)

    def _take(self) -> int:
        block = heapq.heappop(self._free)
        self._references[block] = 1
        return block

    def _release(self, table: BlockTable, part: slice) -> None:
        for block in table.blocks[part]:
            self._references[block] -= 1
            if self._references[block] == 0:
                heapq.heappush(self._free, block)
        del table.blocks[part]
