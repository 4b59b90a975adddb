"""What the benchmarks share: `mlx-paged bench`'s workloads and timing, and tables by the row."""

from collections.abc import Callable
from typing import TypeVar

import mlx.core as mx

from mlx_paged._base import device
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
    "row",
    "time_and_peak",
    "time_call",
    "time_layer",
    "with_peak_bytes",
]

SCALE = HEAD_DIM**-0.5
ON_GPU = on_gpu()

Result = TypeVar("Result")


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


def print_device() -> None:
    print(f"{device.describe()}, MLX {MLX_VERSION}")


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))
