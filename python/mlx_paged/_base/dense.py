"""What is known of MLX's own attention: where it is fused, and where it should beat our kernels."""

import functools
import io
import platform
import re

import mlx.core as mx

NEVER = 0


def default_gather_from() -> int:
    """The fewest queries for which gathering K and V for MLX's attention should pay, or NEVER.

    The copy pays only where MLX has matrix instructions that our kernels lack.
    """
    return _gpu_gather_from() if mx.default_device().type == mx.gpu else NEVER


@functools.cache
def _gpu_gather_from() -> int:
    # cuDNN has such instructions too, but builds a graph for each new length, which takes longer
    # than the chunk itself.
    architecture = str(mx.device_info(mx.gpu).get("architecture"))
    has_them = has_tensor_units(architecture, platform.mac_ver()[0])
    return 256 if has_them else NEVER


def has_tensor_units(architecture: str, macos: str) -> bool:
    """Whether MLX uses them, as on an M5. This is `is_nax_available` of its Metal back end."""
    match = re.fullmatch(r"applegpu_g(\d+)(\w)", architecture)
    is_new = tuple(map(int, re.findall(r"\d+", macos))) >= (26, 2)
    return bool(match and is_new and int(match[1]) >= (18 if match[2] == "p" else 17))


@functools.lru_cache(maxsize=256)
def is_fused(
    q_shape: tuple[int, ...],
    k_shape: tuple[int, ...],
    value_dim: int,
    dtype: mx.Dtype,
    has_sinks: bool,
    device: mx.DeviceType,
) -> bool:
    """Whether a causal call of `mx.fast` SDPA is one kernel. If not, it builds the score matrix.

    MLX's rules vary with the device, the head size, the type, the environment and its version. So
    this builds such a call, never evaluates it, and looks at which primitives MLX chose.
    """
    q, k, v = (mx.zeros(shape, dtype) for shape in (q_shape, k_shape, (*k_shape[:3], value_dim)))
    sinks = mx.zeros(q_shape[1], dtype) if has_sinks else None
    out = mx.fast.scaled_dot_product_attention(
        q, k, v, scale=1.0, mask="causal", sinks=sinks, stream=mx.Device(device)
    )
    graph = io.StringIO()
    mx.export_to_dot(graph, out)
    return "ScaledDotProductAttention" in graph.getvalue()
