"""What a sequence needs to go on besides its full layers: windows, states and the caller's arrays.

A small header describes them, and they follow in parts of a bounded size.
"""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..pools import Bytes
from .chunk_file import Arrays

_DTYPES = {str(dtype): dtype for dtype in vars(mx).values() if isinstance(dtype, mx.Dtype)}


class ArrayLayout(NamedTuple):
    name: str | None  # None for a state
    dtype: str
    shape: list[int]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _DTYPES[self.dtype].size

    def restore(self, pieces: list[mx.array]) -> mx.array:
        dtype = _DTYPES[self.dtype]
        if not pieces:
            return mx.zeros(self.shape, dtype)
        flat = pieces[0] if len(pieces) == 1 else mx.concatenate(pieces)
        return flat.view(dtype).reshape(self.shape)


class Header(NamedTuple):
    # Random. It is in the keys of the parts, so that those of two writers never mix.
    nonce: str
    length: int
    shortest: int  # the least length from which it can go on
    starts: list[int]  # for each group, the position of the first token that is kept
    arrays: list[ArrayLayout]
    array_parts: int

    def encode(self) -> Arrays:
        return {"json": np.frombuffer(json.dumps(self._asdict()).encode(), np.uint8)}

    @classmethod
    def decode(cls, record: Arrays) -> "Header":
        fields = json.loads(record["json"].tobytes())
        return cls(**fields | {"arrays": [ArrayLayout(*each) for each in fields["arrays"]]})

    def window_key(self, group: int, tokens: range) -> bytes:
        return self._key(f"window {group} from {tokens.start}")

    def array_keys(self) -> list[bytes]:
        return [self._key(f"arrays {part}") for part in range(self.array_parts)]

    def restore_arrays(self, parts: Iterable[Arrays]) -> list[mx.array]:
        pieces: list[list[mx.array]] = [[] for _ in self.arrays]
        for part in parts:
            for index, piece in part.items():
                pieces[int(index)].append(mx.array(piece))
        arrays = list(map(ArrayLayout.restore, self.arrays, pieces))
        mx.eval(arrays)
        return arrays

    def _key(self, label: str) -> bytes:
        return hashlib.sha256(f"{self.nonce} {label}".encode()).digest()


def host_bytes(arrays: list[mx.array]) -> list[Bytes]:
    """Views of the arrays, which any thread may read."""
    flat = [array.reshape(-1).view(mx.uint8) for array in arrays]
    mx.eval(flat)
    return [np.asarray(array) for array in flat]


def split(arrays: list[Bytes], max_bytes: int) -> Iterator[Arrays]:
    """Parts of at most `max_bytes`, each with pieces of some arrays under their indices."""
    part: Arrays = {}
    room = max_bytes
    for index, rest in enumerate(arrays):
        while len(rest):
            part[str(index)], rest = rest[:room], rest[room:]
            room -= len(part[str(index)])
            if room == 0:
                yield part
                part, room = {}, max_bytes
    if part:
        yield part
