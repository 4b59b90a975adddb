"""The layers with a sliding window of one size."""

from .allocator import Census
from .blocks import BlockGroup, BlockTable, Growth, Leaving
from .pools import Pools, Writes


class WindowGroup(BlockGroup):
    window: int

    def __init__(self, pools: Pools, window: int, trim_margin: int) -> None:
        super().__init__(pools)
        self.window = window
        self._kept = window - 1 + trim_margin  # the tokens that stay, before a step's own

    def shortest_length(self, table: BlockTable) -> int:
        return table.start + self.window - 1 if table.start else 0

    def max_growth(self, length: int, final_length: int, longest_step: int) -> int:
        at_once = self.blocks_for(self._kept + 1 + longest_step) + 1
        return min(super().max_growth(length, final_length, longest_step), at_once)

    def release_old(self, growths: list[Growth], writes: Writes) -> list[Growth]:
        growths = list(growths)
        for row, behind in self._blocks_behind(growths):
            table, length, count = growths[row]
            self.allocator.release(table.blocks[:behind])
            start = self.first_position(table) + behind * self.block_size
            growths[row] = BlockTable(table.blocks[behind:], start), length, count
        return growths

    def _demand_of_release(
        self, growths: list[Growth], census: Census, leaving: Leaving
    ) -> tuple[int, int]:
        for row, behind in self._blocks_behind(growths):
            for block in growths[row][0].blocks[:behind]:
                leaving[block] += 1
        freed = sum(census.references.item(block) == count for block, count in leaving.items())
        return census.used, census.used - freed

    def _blocks_behind(self, growths: list[Growth]) -> list[tuple[int, int]]:
        """The growing rows that have blocks behind the window, each with their number."""
        size, kept = self.block_size, self._kept
        return [
            (row, behind)
            for row, (table, length, count) in enumerate(growths)
            if count and (behind := (length - kept) // size - table.start // size) > 0
        ]
