"""Figures and tables as text."""

import sys
from collections.abc import Sequence


def name_of(sequences: int, tokens: int) -> str:
    return f"{sequences} x {tokens}" if tokens % 1024 else f"{sequences} x {tokens // 1024}k"


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def rate(bytes_per_second: float) -> str:
    return f"{bytes_per_second / 1e9:,.0f} GB/s"


def describe_error(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


def progress(step: int, steps: int, what: object) -> None:
    print(f"[{step}/{steps}] {what}", file=sys.stderr, flush=True)


def table(rows: Sequence[Sequence[str]]) -> str:
    """Markdown that also lines up in a terminal. The first row is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        first, *rest = zip(cells, widths, strict=True)
        return f"| {' | '.join([first[0].ljust(first[1]), *(x.rjust(n) for x, n in rest)])} |"

    return "\n".join(map(line, [rows[0], ["-" * width for width in widths], *rows[1:]]))
