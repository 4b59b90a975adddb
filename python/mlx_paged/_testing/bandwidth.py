"""The memory bandwidth that the default device reaches, counting bytes read and bytes written."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import mlx.core as mx
import numpy as np

from .._base.extension import _ext
from . import workload
from .timing import on_gpu, time_call, time_layer


def measure_bandwidth() -> dict[str, float]:
    """Bytes per second of several ways to stream memory. The best stands for the device."""
    rates = _with_mlx() if on_gpu() else _with_threads()
    workload.release_memory()
    return rates


def _with_mlx() -> dict[str, float]:
    """Each call needs the last one's result. Calls that overlapped could share cached lines."""
    side = int((workload.ROTATED_BYTES / 4) ** 0.5) // 256 * 256
    # With this variance, repeated products neither overflow nor vanish.
    bound = (3 / side) ** 0.5
    matrix = mx.random.uniform(-bound, bound, (side, side))
    mx.eval(matrix)
    mx.clear_cache()
    return {
        "matrix times vector": matrix.nbytes / time_layer(lambda x, _: matrix @ x, matrix[0]),
        "negate": 2 * matrix.nbytes / time_layer(lambda x, _: -x, matrix),
        "add": 3 * matrix.nbytes / time_layer(lambda x, _: x + matrix, matrix),
    }


def _with_threads() -> dict[str, float]:
    """MLX's own CPU operations use one core. NumPy releases the GIL, so it can use them all."""
    threads = _ext.core_count()
    size = workload.ROTATED_BYTES // (2 * 4 * threads)
    ways: dict[str, Callable[[Any], object]] = {
        "maximum": np.max,
        "dot product": lambda pair: np.dot(*pair),
        "copy": lambda pair: np.copyto(*pair),
    }
    with ThreadPoolExecutor(threads) as pool:
        pairs = list(pool.map(lambda _: np.ones((2, size), np.float32), range(threads)))

        def rate(way: Callable[[Any], object]) -> float:
            return sum(x.nbytes for x in pairs) / time_call(lambda _: list(pool.map(way, pairs)))

        return {name: rate(way) for name, way in ways.items()}
