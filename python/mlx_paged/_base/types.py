from typing import Any, TypeAlias

import mlx.core as mx

Stream: TypeAlias = "mx.Stream | mx.ThreadLocalStream | mx.Device | mx.DeviceType | None"

# Of an 8-bit cache.
Scale: TypeAlias = float | mx.array | None

# A call's arguments by name, as the extension takes them. Most public functions pass `locals()`.
Arguments: TypeAlias = dict[str, Any]


def expect_array(operation: str, name: str, value: object) -> mx.array:
    if not isinstance(value, mx.array):
        raise TypeError(f"[{operation}] {name} must be an mx.array, but is {type(value).__name__}.")
    return value
