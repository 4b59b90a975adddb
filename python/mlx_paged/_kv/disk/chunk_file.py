"""The bytes of one chunk: a safetensors file whose header begins with a checksum of all the rest.

The safetensors library can neither checksum a header nor return views of bytes that were checked,
so the header is made and read here.
"""

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

FORMAT = "mlx-paged-chunks-v1"

Arrays = dict[str, NDArray[Any]]

_DTYPES = {"BOOL": np.dtype(bool)} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in {"u": (1, 2, 4, 8), "i": (1, 2, 4, 8), "f": (2, 4, 8)}.items()
    for size in sizes
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_METADATA = "__metadata__"
_LENGTH_BYTES = 8
_ALIGNMENT = 64
_CHECKSUM_DIGITS = 32
_CHECKSUM_START = _LENGTH_BYTES + len('{"__metadata__":{"checksum":"')
_CHECKSUM_END = _CHECKSUM_START + _CHECKSUM_DIGITS


class DamagedError(Exception):
    """A file is not what was written under its name."""


def expect_arrays(operation: str, arrays: Mapping[str, object]) -> None:
    for name, array in arrays.items():
        if not isinstance(name, str) or name == _METADATA:
            raise ValueError(f"[{operation}] {name!r} cannot be the name of an array.")
        if not isinstance(array, np.ndarray) or array.dtype not in _DTYPE_NAMES:
            raise TypeError(
                f"[{operation}] {name} must be a NumPy array of booleans, integers or floats, but "
                f"is {type(array).__name__} of {getattr(array, 'dtype', 'no dtype')}."
            )


def encode(key: bytes, arrays: Arrays) -> list[memoryview]:
    """The pieces of the file, in order. Contiguous arrays are not copied."""
    metadata = {"checksum": "0" * _CHECKSUM_DIGITS, "format": FORMAT, "key": key.hex()}
    entries: dict[str, object] = {_METADATA: metadata, **dict.fromkeys(arrays)}
    data, end = [], 0
    # The format allows no gaps, so the widest types go first to keep every array aligned.
    for name, array in sorted(arrays.items(), key=lambda item: -item[1].itemsize):
        start, end = end, end + array.nbytes
        dtype = _DTYPE_NAMES[array.dtype]
        entries[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [start, end]}
        data.append(array.ravel().view(np.uint8).data)
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % _ALIGNMENT)
    header = memoryview(bytearray(len(text).to_bytes(_LENGTH_BYTES, "little") + text))
    header[_CHECKSUM_START:_CHECKSUM_END] = _checksum(header, *data)
    return [header, *data]


def read(path: str, key: bytes, buffer: NDArray[np.uint8] | None = None) -> Arrays:
    """The arrays are views of one buffer: the one that is given, if the file fits in it."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if buffer is None or len(buffer) < size:
            buffer = np.empty(size, np.uint8)
        contents = buffer[: file.readinto(buffer[:size].data)]
    if contents[_CHECKSUM_START:_CHECKSUM_END].tobytes() != _checksum(contents.data):
        raise DamagedError("its contents do not match their checksum")

    data_start = _LENGTH_BYTES + int.from_bytes(contents[:_LENGTH_BYTES].tobytes(), "little")
    entries = json.loads(contents[_LENGTH_BYTES:data_start].tobytes())
    metadata = entries.pop(_METADATA)
    if (metadata["format"], metadata["key"]) != (FORMAT, key.hex()):
        raise DamagedError("it was written under another name")
    return {
        name: np.ndarray(
            entry["shape"], _DTYPES[entry["dtype"]], contents, data_start + entry["data_offsets"][0]
        )
        for name, entry in entries.items()
    }


def _checksum(first: memoryview, *rest: memoryview) -> bytes:
    """Covers every byte of a file but the checksum's own digits."""
    digest = xxhash.xxh3_128()
    for piece in (first[:_CHECKSUM_START], first[_CHECKSUM_END:], *rest):
        digest.update(piece)
    return digest.hexdigest().encode()
