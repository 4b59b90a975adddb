"""Checks of arguments. `operation` names the public function, for the error."""

import operator
from typing import Any

import mlx.core as mx

from .extension import _ext


def expect_array(operation: str, name: str, value: object) -> mx.array:
    if not isinstance(value, mx.array):
        raise TypeError(f"[{operation}] {name} must be an mx.array, but is {type(value).__name__}.")
    return value


def outside_tracing(operation: str) -> str:
    if _ext.is_tracing():
        raise RuntimeError(
            f"[{operation}] A pool changes in place, so it cannot be used inside mx.compile or "
            "another transformation. Use reshape_and_cache and paged_attention there."
        )
    return operation


def expect_count(operation: str, name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ValueError(
            f"[{operation}] {name} must be an int of at least {least}, but is {value!r}."
        )
    return operator.index(value)
