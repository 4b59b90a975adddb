"""The bytes of one chunk: a safetensors file whose header begins with a checksum of all the rest.

The safetensors library can neither checksum a header nor return views of bytes that were checked,
so the header is made and read here.
"""

import json
import os
from collections.abc import Iterator, Mapping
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
    header[_CHECKSUM_START:_CHECKSUM_END] = _digest(header, *data).hexdigest().encode()
    return [header, *data]


def read(path: str, key: bytes) -> Arrays:
    """The arrays are views of one buffer, which the file is read straight into."""
    with open(path, "rb") as file:
        contents = np.empty(os.fstat(file.fileno()).st_size, np.uint8)
        contents = contents[: file.readinto(contents.data)]
    data_start, entries = _checked_header(contents.data, _digest(contents.data), key)
    return {
        name: np.ndarray(
            entry["shape"], _DTYPES[entry["dtype"]], contents, data_start + entry["data_offsets"][0]
        )
        for name, entry in entries.items()
    }


def stream(path: str, key: bytes, sizes: list[int]) -> Iterator[NDArray[np.uint8]]:
    """The data in pieces of these sizes, which are known to be whole only after the last.

    All pass through one small buffer that stays in the processor's cache, so that to read, check
    and copy them costs little more than one copy.
    """
    buffer = np.empty(max(sizes), np.uint8)
    with open(path, "rb") as file:
        header = memoryview(file.read(max(os.fstat(file.fileno()).st_size - sum(sizes), 0)))
        digest = _digest(header)
        for size in sizes:
            piece = buffer[:size]
            digest.update(piece.data[: file.readinto(piece.data)])
            yield piece
    if _checked_header(header, digest, key)[0] != len(header):
        raise DamagedError("its data have another size")


def _checked_header(
    start: memoryview, digest: xxhash.xxh3_128, key: bytes
) -> tuple[int, dict[str, Any]]:
    """Where the data begin, and the arrays' entries. `digest` has seen the whole file."""
    if start[_CHECKSUM_START:_CHECKSUM_END] != digest.hexdigest().encode():
        raise DamagedError("its contents do not match their checksum")
    data_start = _LENGTH_BYTES + int.from_bytes(start[:_LENGTH_BYTES], "little")
    if data_start > len(start):
        raise DamagedError("its data have another size")
    entries = json.loads(bytes(start[_LENGTH_BYTES:data_start]))
    metadata = entries.pop(_METADATA)
    if (metadata["format"], metadata["key"]) != (FORMAT, key.hex()):
        raise DamagedError("it was written under another name")
    return data_start, entries


def _digest(first: memoryview, *rest: memoryview) -> xxhash.xxh3_128:
    """Covers every byte of a file but the checksum's own digits."""
    digest = xxhash.xxh3_128()
    for piece in (first[:_CHECKSUM_START], first[_CHECKSUM_END:], *rest):
        digest.update(piece)
    return digest
