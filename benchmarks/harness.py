"""What the benchmarks share: `mlx-paged bench`'s workloads and timing, and tables by the row."""

import contextlib
import faulthandler
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, NoReturn, TypeVar

import mlx.core as mx

from mlx_paged._base import device, signals
from mlx_paged._build import MLX_VERSION
from mlx_paged._testing.report import duration, name_of
from mlx_paged._testing.timing import Layer, median_seconds, on_gpu, time_call, time_layer
from mlx_paged._testing.workload import (
    BLOCK_SIZE,
    HEAD_DIM,
    HEADS,
    KV_HEADS,
    Workload,
    by_slot,
    dense_sdpa,
    draw,
    make_workload,
)

__all__ = [
    "BLOCK_SIZE",
    "HEADS",
    "HEAD_DIM",
    "KV_HEADS",
    "ON_GPU",
    "SCALE",
    "Layer",
    "Target",
    "Workload",
    "by_slot",
    "dense_sdpa",
    "draw",
    "duration",
    "header",
    "make_workload",
    "median_seconds",
    "name_of",
    "print_device",
    "print_targets",
    "row",
    "take_turns",
    "time_and_peak",
    "time_call",
    "time_layer",
    "time_limit",
    "with_peak_bytes",
]

SCALE = HEAD_DIM**-0.5
MIB = 2**20
ON_GPU = on_gpu()

Result = TypeVar("Result")


class Target(NamedTuple):
    """A figure, and its bound if it has one."""

    what: str
    found: float
    least: float | None = None
    most: float | None = None


def with_peak_bytes(work: Callable[[], Result]) -> tuple[Result, int]:
    """Also returns the most memory that `work` held beyond what was there before it."""
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    return work(), max(mx.get_peak_memory() - before, 0)


def time_and_peak(way: Callable[[], mx.array], calls: int) -> tuple[float, int]:
    """Seconds per call, and the peak bytes of one beyond its inputs."""
    _, peak = with_peak_bytes(lambda: mx.eval(way()))
    return time_call(lambda _: mx.eval(way()), calls), peak


def take_turns(round_number: int, ways: Sequence[Callable[[], Result]]) -> list[Result]:
    """Each way's result. Odd rounds run backwards, so that a drift in speed favours no way."""
    direction = -1 if round_number % 2 else 1
    return [way() for way in ways[::direction]][::direction]


@contextlib.contextmanager
def time_limit(seconds: int) -> Iterator[None]:
    """Raises when the time is up, or on SIGTERM, so that what was started is stopped too."""

    def stop(number: int, _: object) -> NoReturn:
        raise SystemExit(f"Out of time: {seconds} s" if number == signal.SIGALRM else "Terminated")

    with signals.handling(stop, signal.SIGALRM, signal.SIGTERM):
        signal.alarm(seconds)
        # Python runs no handler while a call into MLX hangs, so a watchdog ends the process later.
        faulthandler.dump_traceback_later(seconds + 40, exit=True, file=sys.stderr)
        try:
            yield
        finally:
            signal.alarm(0)
            faulthandler.cancel_dump_traceback_later()


def print_device() -> None:
    print(f"{device.describe()}, MLX {MLX_VERSION}")


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def print_targets(targets: Iterable[Target]) -> None:
    header("Figure", "Found", "Target")
    for what, found, least, most in targets:
        bound = ""
        if least is not None:
            bound = f"at least {least:g}: {'met' if found >= least else 'MISSED'}"
        elif most is not None:
            bound = f"at most {most:g}: {'met' if found <= most else 'MISSED'}"
        row(what, f"{found:.2f}", bound)
