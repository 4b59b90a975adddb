"""The table that the command prints, in Markdown."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .listing import Listing, Loop
from .source import KEYS_PER_STEP

_COLUMNS = (
    "Registers",
    "Spill stores, loads",
    "Per 16 keys",
    "Instructions",
    "Loop bytes",
    "Threadgroup bytes",
)


@dataclass(frozen=True)
class Measurement:
    listing: Listing
    threadgroup_bytes: int
    keys_per_iteration: int

    def per_step(self, count: int) -> float:
        return count * KEYS_PER_STEP / self.keys_per_iteration


def cells(measurement: Measurement) -> list[str]:
    loop = measurement.listing.key_loop
    of_loop = ["no key loop", "", "", ""]
    if loop:
        spills = loop.spill_stores, loop.spill_loads
        repeats = "+" if any(i.spill_stores or i.spill_loads for i in loop.inner) else ""
        of_loop = [
            ", ".join(map(str, spills)) + repeats,
            ", ".join(f"{measurement.per_step(count):.4g}" for count in spills) + repeats,
            str(len(loop.instructions)),
            str(loop.bytes),
        ]
    return [str(measurement.listing.registers), *of_loop, str(measurement.threadgroup_bytes)]


def table(titles: Sequence[str], rows: Sequence[tuple[Sequence[str], Measurement]]) -> str:
    """Each row starts with a label for each of `titles`."""
    lines = [[*titles, *_COLUMNS], *([*labels, *cells(m)] for labels, m in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def loop_tree(listing: Listing) -> str:
    """Every loop of a kernel, to check the choice of the key loop."""

    def describe(loops: Sequence[Loop], depth: int) -> Iterator[str]:
        for loop in loops:
            yield (
                f"{'  ' * depth}at {loop.start:x}: {len(loop.instructions)} instructions, "
                f"{loop.multiply_adds} multiply-adds, {loop.spill_stores} spill stores, "
                f"{loop.spill_loads} loads{' (key loop)' if loop is listing.key_loop else ''}"
            )
            yield from describe(loop.inner, depth + 1)

    return "\n".join(describe(listing.loops, 1))
