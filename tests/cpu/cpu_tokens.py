"""Caches for `store_tokens` and `gather_tokens`."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from cpu_arrays import (
    FORMATS,
    TYPES,
    array_or_null,
    cache_layout,
    encode,
    lay_out,
    scale_layout,
    strides,
    unpacked,
)
from cpu_builds import Kernels
from structs import c_type

BLOCKS, HEADS, BLOCK_SIZE = 8, 2, 5


def random_rows(dtype: str, *shape: int) -> np.ndarray:
    return encode(np.random.default_rng(shape).normal(size=shape), dtype)


def two_floats(value: float) -> tuple[float, float]:
    high = float(np.float32(value))
    return high, value - high


def rope_params(
    dims: int, base: float = 1e4, scale: float = 1, traditional: bool = False, freqs: Any = None
) -> tuple[float, ...]:
    """The fields of RopeParams."""
    factors = (*two_floats(scale / (2 * np.pi)), *two_floats(base ** (-2 / dims)))
    return *factors, dims, traditional, *strides(freqs)


@dataclass
class Store:
    """K and V caches that start out full of ones. Each list holds K's, then V's."""

    dtype: str
    dims: tuple[int, int]
    cache_format: str = "plain"
    layout: str = "plain"
    scales: list[Any] = field(default_factory=lambda: [np.nan, np.nan])
    finds_scales: bool = False
    rotation: int = 0  # of q and k

    def __post_init__(self) -> None:
        ones = [np.ones((BLOCKS, HEADS, BLOCK_SIZE, size)) for size in self.dims]
        stored = {"plain": self.dtype, "int8": "int8"}.get(self.cache_format, "uint8")
        self.caches = [lay_out(encode(cache, stored), self.layout) for cache in ones]
        if self.finds_scales:
            self.scales = [np.ones(cache.shape[:3], np.float32) for cache in ones]

    def by_slot(self, index: int) -> np.ndarray:
        """A copy of one cache, as [slots, heads, dims]."""
        return (
            unpacked(self.caches[index]).swapaxes(1, 2).reshape(-1, HEADS, self.dims[index]).copy()
        )

    def write(
        self, kernels: Kernels, q: Any, k: Any, v: Any, places: Any, **step: Any
    ) -> np.ndarray | None:
        """Returns q_out. `step` has the tables, the frequencies and fields of TokenParams."""
        q_out = None if q is None else np.ones(q.shape, q.dtype)
        self.call(kernels, "store_tokens", (q, k, v), q_out, places, **step)
        return q_out

    def gather(self, kernels: Kernels, slots: np.ndarray) -> list[np.ndarray]:
        rows = [encode(np.ones((len(slots), HEADS, size)), self.dtype) for size in self.dims]
        self.call(kernels, "gather_tokens", (None, *rows), None, slots)
        return rows

    def call(self, kernels, function, rows, q_out, places, tables=None, freqs=None, **fields):
        params = c_type("TokenParams")(
            places_stride=strides(places)[0],
            num_tokens=len(rows[0] if places is None else places),
            num_blocks=BLOCKS,
            block_size=BLOCK_SIZE,
            format=[*FORMATS, "int4"].index(self.cache_format),
            finds_scales=self.finds_scales,
            **fields,
        )
        params.q.rotation = params.k.rotation = self.rotation
        params.table_row_stride, params.table_stride = strides(tables, 2)
        for row_set, array in zip((params.q, params.k, params.v), rows, strict=True):
            if array is not None:
                row_set.rows = strides(array)
                _, row_set.num_heads, row_set.head_dim = array.shape
        for row_set, cache, scales in zip(
            (params.k, params.v), self.caches, self.scales, strict=True
        ):
            row_set.cache, row_set.scales = cache_layout(cache), scale_layout(scales)
        arrays = (
            *rows,
            q_out,
            *self.caches,
            *map(array_or_null, self.scales),
            places,
            tables,
            freqs,
        )
        kernels.call(function, TYPES.index(self.dtype), params, *arrays)
