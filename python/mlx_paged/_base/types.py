from typing import Any, TypeAlias

import mlx.core as mx

Stream: TypeAlias = "mx.Stream | mx.ThreadLocalStream | mx.Device | mx.DeviceType | None"

# Of an 8-bit cache.
Scale: TypeAlias = float | mx.array | None

# A call's arguments by name, as the extension takes them. Most public functions pass `locals()`.
Arguments: TypeAlias = dict[str, Any]
