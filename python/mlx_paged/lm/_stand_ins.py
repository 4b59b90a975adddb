"""What a paged cache hands to a model in place of keys, values and a mask.

The model passes them on to mlx-lm's attention function, where we get them back. So no step builds
dense keys or a mask, and a model that computes with them raises instead of going wrong.
"""

from typing import Any, Protocol, Self

import mlx.core as mx


def is_stored_as(dtype: mx.Dtype, stored: mx.Dtype) -> bool:
    """A 16-bit model computes in float32 once any input has that type, as embeddings may."""
    return dtype == stored or dtype == mx.float32


def rounded(rows: mx.array, stored: mx.Dtype) -> mx.array:
    """Rows of a type that cannot be stored stay as they are, for the caller to refuse."""
    return rows.astype(stored) if is_stored_as(rows.dtype, stored) else rows


class CausalMask:
    __slots__ = ("window",)

    def __init__(self, window: int | None) -> None:
        self.window = window


class Attender(Protocol):
    def attend(self, queries: mx.array, scale: float, mask: Any, sinks: Any) -> mx.array: ...

    def held_tokens(self) -> int: ...

    def note_conversion(self) -> None: ...


class Cached:
    """All the keys, or all the values, of a layer."""

    __slots__ = ("layer", "newest", "was_attended")

    def __init__(self, layer: Attender, newest: mx.array) -> None:
        self.layer, self.newest, self.was_attended = layer, newest, False

    @property
    def shape(self) -> tuple[int, ...]:
        batch, heads, _, size = self.newest.shape
        return batch, heads, self.layer.held_tokens(), size

    @property
    def dtype(self) -> mx.Dtype:
        return self.newest.dtype

    def astype(self, dtype: mx.Dtype) -> Self:
        """Some models ask for float32 scores in this way, and the kernels' always are."""
        if not is_stored_as(dtype, self.dtype):
            raise TypeError(f"a paged cache cannot round its contents to {dtype}")
        self.layer.note_conversion()
        return type(self)(self.layer, self.newest.astype(dtype))


class CachedKeys(Cached):
    __slots__ = ()


class CachedValues(Cached):
    __slots__ = ()
