"""Checks of arguments. `operation` names the public function, for the error."""

import operator
from typing import Any

import mlx.core as mx

from .errors import argument_error
from .extension import _ext


def expect_array(operation: str, name: str, value: object) -> mx.array:
    if not isinstance(value, mx.array):
        raise argument_error(
            operation, f"{name} must be an mx.array, but is {type(value).__name__}.", TypeError
        )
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
        raise argument_error(
            operation, f"{name} must be an int of at least {least}, but is {value!r}."
        )
    return operator.index(value)


def expect_indices(operation: str, name: str, value: object, shape: str) -> mx.array:
    """`shape` is as the docs write it, such as `[S, max_blocks]`."""
    value = expect_array(operation, name, value)
    if value.ndim != shape.count(",") + 1 or not mx.issubdtype(value.dtype, mx.integer):
        raise argument_error(
            operation,
            f"{name} must be integers of shape {shape}, but is {value.dtype} of "
            f"shape {value.shape}.",
        )
    return value


def expect_flag(operation: str, name: str, value: object) -> bool:
    """None counts as False, as it does in the extension."""
    if value is not None and not isinstance(value, bool):
        raise argument_error(
            operation, f"{name} must be True or False, but is {type(value).__name__}."
        )
    return bool(value)
