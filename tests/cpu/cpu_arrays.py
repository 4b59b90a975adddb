"""NumPy arrays in the number types and the layouts that the CPU kernels take."""

import numpy as np

from mlx_paged._testing.reference import TOLERANCES, decode_bytes, relative_error

TYPES = ["float32", "float16", "bfloat16"]  # in the order of FloatType
FORMATS = ["plain", "int8", "uint8", "fp8"]  # in the order of CacheFormat
LAYOUTS = ["plain", "heads_inside", "packed", "odd_pack", "transposed", "reversed"]
LARGEST = {"float32": (2 - 2**-23) * 2.0**127, "bfloat16": (2 - 2**-7) * 2.0**127}


def encode(values: np.ndarray, dtype: str) -> np.ndarray:
    """Rounds to a type. NumPy has no bfloat16, so that comes as its bits."""
    if dtype != "bfloat16":
        return np.asarray(values).astype(dtype)
    bits = np.asarray(values, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def decode(stored: np.ndarray) -> np.ndarray:
    if stored.dtype == np.uint16:
        stored = (stored.astype(np.uint32) << 16).view(np.float32)
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return stored.astype(np.float64)


def strides(array: np.ndarray | None, axes: int = 1) -> tuple[int, ...]:
    return (0,) * axes if array is None else tuple(s // array.itemsize for s in array.strides)


def scattered(array: np.ndarray) -> np.ndarray:
    """The same values, in a view that runs backwards and skips elements."""
    view = np.flip(np.zeros((*array.shape, 2), array.dtype)[..., 1])
    view[...] = array
    return view


def lay_out(cache: np.ndarray, layout: str) -> np.ndarray:
    """Copies a cache of shape [blocks, heads, slots, dims] into a layout."""
    packs = {"packed": 16 // cache.itemsize, "odd_pack": 2, "pack_4": 4, "pack_8": 8}
    if pack := packs.get(layout):
        return cache.reshape(*cache.shape[:3], -1, pack).swapaxes(2, 3).copy()
    if layout == "reversed":
        return scattered(cache)
    axes = {"plain": (0, 0), "heads_inside": (1, 2), "transposed": (2, 3)}[layout]
    return cache.swapaxes(*axes).copy().swapaxes(*axes)


def unpacked(cache: np.ndarray) -> np.ndarray:
    if cache.ndim == 4:
        return cache
    blocks, heads, _, slots, _ = cache.shape
    return cache.swapaxes(2, 3).reshape(blocks, heads, slots, -1)


def cache_layout(cache: np.ndarray) -> tuple[int, ...]:
    """The fields of CacheLayout."""
    if cache.ndim == 4:
        block, head, slot, dim = strides(cache)
        return block, head, 0, dim, slot, 0
    block, head, pack, slot, dim = strides(cache)
    return block, head, pack, dim, slot, cache.shape[-1]


def scale_layout(scales: np.ndarray | float) -> tuple[float, ...]:
    """The fields of ScaleLayout. The value that goes with an array must not be used."""
    return (*strides(scales), np.nan) if np.ndim(scales) else (0, 0, 0, scales)


def array_or_null(scales: np.ndarray | float) -> np.ndarray | None:
    return scales if np.ndim(scales) else None


def dequantised(cache: np.ndarray, cache_format: str, scales: np.ndarray | float) -> np.ndarray:
    """The numbers in a cache, as [blocks, heads, slots, dims]."""
    if cache_format == "plain":
        return decode(unpacked(cache))
    return decode_bytes(unpacked(cache), cache_format) * np.expand_dims(scales, -1)


def assert_rows_close(actual: np.ndarray, expected: np.ndarray, dtype: str) -> None:
    assert relative_error(actual, expected) < TOLERANCES[dtype]
