"""The calls whose kernels are measured, and the spills that each may have."""

import itertools
from dataclasses import dataclass

HEAD_SIZES = (64, 128, 256, 512)
_LATENT_HEAD, _LATENT_VALUES = 576, 512

# Spill stores in a step of 16 keys. Other formats, and options, are shown and have no limit.
_MOST_STORES = {"float16": 0, "int8": 8, "fp8": 8, "k8v4": 8, "int4": 8}


@dataclass(frozen=True)
class Shape:
    name: str
    sequences: int
    queries: int  # of each sequence
    group: int  # query heads per KV head
    option: str = ""  # "bool mask", "float mask" or "key_indices"


SHAPES = (
    *(Shape(f"decode x{group}", 8, 1, group) for group in (1, 2, 4, 8, 16)),
    Shape("drafts", 8, 4, 4),
    Shape("prefill", 1, 512, 4),
)
_LATENT_SHAPES = (
    *(Shape(f"decode x{group}", 8, 1, group) for group in (20, 128)),
    Shape("prefill", 1, 512, 20),
    Shape("selected", 1, 512, 128, "key_indices"),
)
_OPTION_SHAPES = (
    Shape("decode, masked", 8, 1, 4, "bool mask"),
    Shape("prefill, masked", 1, 512, 4, "bool mask"),
    Shape("prefill, biased", 1, 512, 4, "float mask"),
    Shape("selected", 8, 1, 4, "key_indices"),
)


@dataclass(frozen=True)
class Family:
    format: str  # of the cache; queries are float16 for the quantised ones
    head_size: int
    shape: Shape

    @property
    def name(self) -> str:
        return f"{self.format} {self.head_size} {self.shape.name}"

    @property
    def latent_dims(self) -> int | None:
        return _LATENT_VALUES if self.head_size == _LATENT_HEAD else None

    @property
    def most_stores(self) -> int | None:
        return None if self.shape.option else _MOST_STORES.get(self.format)


_CALLS = (
    *itertools.product(_MOST_STORES, HEAD_SIZES, SHAPES),
    *itertools.product(["float16", "int8"], [_LATENT_HEAD], _LATENT_SHAPES),
    *itertools.product(["float16"], [128, 256], _OPTION_SHAPES),
    *itertools.product(["float32"], HEAD_SIZES, SHAPES),
)
FAMILIES = {family.name: family for family in itertools.starmap(Family, _CALLS)}
