"""The calls whose kernels are measured, and the spills that each may have."""

import itertools
from dataclasses import dataclass

HEAD_SIZES = (64, 128, 256, 512)
_LATENT_HEAD, _LATENT_VALUES = 576, 512

# Spill stores in a step of 16 keys. Other formats and head sizes are shown, and have no limit.
_MOST_STORES = {"float16": 0, "int8": 8, "fp8": 8}


@dataclass(frozen=True)
class Shape:
    name: str
    sequences: int
    queries: int  # of each sequence
    group: int  # query heads per KV head


SHAPES = (
    *(Shape(f"decode x{group}", 8, 1, group) for group in (1, 2, 4, 8, 16)),
    Shape("drafts", 8, 4, 4),
    Shape("prefill", 1, 512, 4),
)


@dataclass(frozen=True)
class Family:
    format: str  # of the cache; queries are float16 for the 8-bit ones
    head_size: int
    shape: Shape

    @property
    def name(self) -> str:
        return f"{self.format} {self.head_size} {self.shape.name}"

    @property
    def value_size(self) -> int:
        return _LATENT_VALUES if self.head_size == _LATENT_HEAD else self.head_size

    @property
    def most_stores(self) -> int | None:
        return _MOST_STORES.get(self.format) if self.head_size in HEAD_SIZES else None


_CACHES = (
    *itertools.product(_MOST_STORES, HEAD_SIZES),
    ("float16", _LATENT_HEAD),
    *itertools.product(["float32"], HEAD_SIZES),
)
FAMILIES = {f.name: f for f in (Family(*cache, shape) for cache in _CACHES for shape in SHAPES)}
