"""The layers that keep every token, and the tables that name their blocks.

The other kinds of paged cache extend this one. No method changes a table: each returns a new one,
and queues the copies that go with it, for the ledger to commit.
"""

import functools
from array import array
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from .allocator import Allocator, Blocks, Census
from .pools import Pools, Writes


class BlockTable(NamedTuple):
    """One sequence's blocks in one group. It holds the tokens from position `start` on."""

    blocks: Blocks = array("i")
    start: int = 0
    history: Any = None  # whatever else this kind of group remembers of the sequence


Growth = tuple[BlockTable, int, int]  # a table, its sequence's length, and the tokens to add
Leaving = defaultdict[int, int]  # the references that each block is about to lose


class BlockGroup:
    """Layers that share one table for each sequence."""

    window: int | None = None
    evicts = False
    is_regular = True  # if so, `is_irregular` is always False and need not be called
    hidden = 0  # as in `GroupStep`

    def __init__(self, pools: Pools) -> None:
        self.pools, self.allocator, self.block_size = pools, Allocator(), pools.block_size
        # Nothing is allocated here: these pools are never evaluated.
        self.layer_bytes = {layer: pools.make(layer, 1).nbytes for layer in pools.specs}
        self.block_bytes = sum(self.layer_bytes.values())
        self._stacked: tuple[list[Blocks], NDArray[np.int32], mx.array] | None = None

    def blocks_for(self, length: int, start: int = 0) -> int:
        return -(-length // self.block_size) - start // self.block_size

    def first_position(self, table: BlockTable) -> int:
        """The position of the first slot of the table's first block."""
        return table.start - table.start % self.block_size

    def held_slots(self, table: BlockTable, length: int) -> mx.array:
        size, first = self.block_size, self.first_position(table)
        slots = np.array(table.blocks, np.int32)[:, None] * size + np.arange(size, dtype=np.int32)
        return mx.array(slots.ravel()[table.start - first : length - first])

    def slots_of(
        self, tables: list[BlockTable], rows: NDArray[np.int64], positions: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """The slot of each position in its row's table, or -1 if the table starts after it."""
        size, starts = self.block_size, np.array([table.start for table in tables])[rows]
        is_held = positions >= starts
        columns = np.where(is_held, positions // size - starts // size, 0)
        blocks = self.stack(tables)[0][rows, columns]
        return np.where(is_held, blocks * size + positions % size, -1)

    def positions(self, table: BlockTable, length: int, layer: int) -> mx.array:
        """The positions of the tokens in `held_slots`, `[tokens, 1 or Hkv]`."""
        return mx.arange(table.start, length)[:, None]

    def stack(self, tables: list[BlockTable]) -> tuple[NDArray[np.int32], mx.array]:
        """A batch's table, on the host and for the kernels. Cached, as it seldom changes."""
        rows = [table.blocks for table in tables]
        if self._stacked is None or rows != self._stacked[0]:
            width = max(*map(len, rows), 1) * rows[0].itemsize
            padded = b"".join(row.tobytes().ljust(width, b"\0") for row in rows)
            stacked = np.frombuffer(padded, np.int32).reshape(len(rows), -1)
            self._stacked = rows, stacked, mx.array(stacked)
        return self._stacked[1:]

    def shortest_length(self, table: BlockTable) -> int:
        """The next token of a shorter sequence would look at tokens that are gone."""
        return 0

    def most_restored(self, count: int) -> int:
        """How many tokens `restore` keeps in this group, when it is given the last `count`."""
        return count

    def least_growth(self, tokens: int) -> int:
        """The blocks that its pools grow by, for the manager's `min_growth`."""
        return self.blocks_for(tokens)

    def is_irregular(self, growths: list[Growth]) -> bool:
        """Whether a step may take other blocks than those of its new tokens."""
        return False

    def truncated(self, table: BlockTable, length: int) -> BlockTable:
        count = self.blocks_for(length, table.start)
        return table if count == len(table.blocks) else table._replace(blocks=table.blocks[:count])

    def max_growth(self, length: int, final_length: int, longest_step: int) -> int:
        """The most new blocks that a sequence holds at once on its way to `final_length`."""
        # A last block that is partly full counts as new: if it is shared, it will be copied.
        return self.blocks_for(final_length, start=length)

    def demand(self, growths: list[Growth], census: Census) -> tuple[int, int]:
        """The most blocks in use during `release_old`, and those in use after `extend`."""
        leaving: Leaving = defaultdict(int)
        most, used = self._demand_of_release(growths, census, leaving)
        size, references = self.block_size, census.references.item
        for table, length, count in growths:
            used += -length // size - -(length + count) // size
            if count and length % size:
                last = table.blocks[-1]
                if references(last) > 1 and references(last) - leaving[last] > 1:
                    leaving[last] += 1
                    used += 1
        return most, used

    def release_old(self, growths: list[Growth], writes: Writes) -> list[Growth]:
        """Releases the blocks that none of the new tokens will see."""
        return growths

    def extend(self, growths: list[Growth], writes: Writes) -> list[Growth]:
        """Gives each new token a slot in a block that no other table names."""
        size, references = self.block_size, self.allocator.references.item
        extended, copies = [], dict[int, int]()
        for table, length, count in growths:
            if count and length % size and references(table.blocks[-1]) > 1:
                table = self._unshare(table, [-1], copies)
            if added := -length // size - -(length + count) // size:
                table = BlockTable(table.blocks + self.allocator.take(added), *table[1:])
            extended.append((table, length, count))
        self._queue_copies(copies, writes)
        return extended

    def move_below(self, limit: int) -> Callable[[BlockTable], BlockTable]:
        """Copies the blocks from `limit` on to free ones, and returns what renumbers a table."""
        references = self.allocator.references
        sources = np.flatnonzero(references[limit:]) + limit
        if not len(sources):
            return lambda table: table
        new_ids = np.arange(len(references), dtype=np.int32)
        new_ids[sources] = np.flatnonzero(references == 0)[: len(sources)]
        self.pools.copy_blocks(sources.tolist(), new_ids[sources].tolist())
        mx.eval(self.pools.arrays())
        return lambda table: table._replace(blocks=array("i", new_ids.take(table.blocks).tobytes()))

    def _demand_of_release(
        self, growths: list[Growth], census: Census, leaving: Leaving
    ) -> tuple[int, int]:
        """The blocks in use at the peak of `release_old`, and after it. It fills `leaving`."""
        return census.used, census.used

    def _unshare(self, table: BlockTable, indices: list[int], copies: dict[int, int]) -> BlockTable:
        """Swaps shared blocks for new ones. `copies` gains the source of each."""
        blocks = table.blocks[:]
        for index, new in zip(indices, self.allocator.take(len(indices)), strict=True):
            self.allocator.references[blocks[index]] -= 1
            copies[new], blocks[index] = blocks[index], new
        return table._replace(blocks=blocks)

    def _queue_copies(self, copies: dict[int, int], writes: Writes) -> None:
        if copies:
            sources, targets = list(copies.values()), list(copies)
            writes.moves.append(functools.partial(self.pools.copy_blocks, sources, targets))
