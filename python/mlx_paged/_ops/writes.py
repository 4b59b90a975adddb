"""Changing a cache. No input array reads differently afterwards."""

from collections.abc import Sequence
from typing import TypeVar

import mlx.core as mx

from .._base import validation
from .._base.extension import _ext
from .._base.options import KVCacheDtype
from .._base.types import Arguments, Scale, Stream

# A latent cache has no values, and so None in place of each of their arrays.
Values = TypeVar("Values", mx.array, None)


def write(
    operation: str, arguments: Arguments, pooled: bool = False, finds_scales: bool = False
) -> list[mx.array]:
    caches = _ext.write(operation, arguments, pooled=pooled, finds_scales=finds_scales)
    if validation.is_enabled():
        validation.check_slots(operation, arguments["slot_mapping"], arguments["k_cache"])
    return caches


def copy(operation: str, arguments: Arguments, pooled: bool = False) -> list[mx.array]:
    caches = _ext.copy(operation, arguments, pooled=pooled)
    if validation.is_enabled():
        validation.check_copies(operation, arguments)
    return caches


def reshape_and_cache(
    k: mx.array,
    v: Values,
    k_cache: mx.array,
    v_cache: Values,
    slot_mapping: mx.array,
    *,
    kv_cache_dtype: KVCacheDtype = "auto",
    k_scale: Scale = None,
    v_scale: Scale = None,
    stream: Stream = None,
) -> tuple[mx.array, Values]:
    """Returns the caches with each token's key and value in its slot.

    A cache's buffer is reused if nobody else holds it when the result is evaluated, and copied
    otherwise; a view whose base is alive is held. :class:`KVPool` never copies.

    Args:
        k: ``[T, Hkv, D]`` in the type of the caches, unless they are 8-bit.
        v: ``[T, Hkv, Dv]``. For a latent cache this and ``v_cache`` are ``None``.
        k_cache: In any layout that :func:`paged_attention` reads.
        v_cache: Likewise.
        slot_mapping: ``[T]`` of ``block * block_size + offset``. A slot that is negative or past
            the cache is skipped. The contents of one that comes twice are unspecified.
        kv_cache_dtype: As in :func:`paged_attention`, like the scales. An 8-bit cache stores
            ``value / scale``: integers round half away from zero and clamp to 127 either way, and
            fp8 rounds as ``mx.to_fp8`` does.
        stream: The stream or device to run on.
    """
    caches = write("reshape_and_cache", locals())
    return caches[0], None if v is None else caches[1]


def quantize_and_cache(
    k: mx.array,
    v: Values,
    k_cache: mx.array,
    v_cache: Values,
    k_scale: mx.array,
    v_scale: Values,
    slot_mapping: mx.array,
    *,
    kv_cache_dtype: KVCacheDtype = "auto",
    stream: Stream = None,
) -> tuple[mx.array, Values, mx.array, Values]:
    """:func:`reshape_and_cache` into 8-bit caches, with a scale found for each token and head.

    A scale is the row's largest magnitude over 127, or over 448 for fp8, and 1 for zeros. A row
    with a NaN or an infinity gets that as its scale, and so reads as NaN.

    Args:
        k_scale: float32 ``[blocks, Hkv, block_size]``.
        v_scale: Likewise, or ``None`` for a latent cache.

    Returns:
        ``k_cache``, ``v_cache``, ``k_scale`` and ``v_scale`` with the new tokens.
    """
    arrays = write("quantize_and_cache", locals(), finds_scales=True)
    if v is None:
        return arrays[0], None, arrays[1], None
    return arrays[0], arrays[1], arrays[2], arrays[3]


def write_int8_cache_kv(
    k: mx.array, v: mx.array, cache_kv: mx.array, *, stream: Stream = None
) -> tuple[mx.array, mx.array, mx.array, mx.array, mx.array]:
    """Paddle's write of whole prompts to a dense uint8 cache, with a scale per sequence and head.

    ``quant = 127 / absmax`` in float32, or 1 where that is not finite, and ``dequant = 1 / quant``.
    A byte is ``clamp(round(value * quant)) + 128``. Other bytes stay as they were.

    Args:
        k: ``[B, H, L, D]`` in float32, float16 or bfloat16.
        v: Likewise.
        cache_kv: uint8 ``[2, >= B, H, max_len, D]``. ``cache_kv[1, b, h]`` holds V, and the memory
            of ``cache_kv[0, b, h]`` holds K as ``[D/x, max_len, x]``, with ``x = 16 / k.itemsize``.
        stream: The stream or device to run on.

    Returns:
        ``cache_kv``, then ``k_quant``, ``v_quant``, ``k_dequant`` and ``v_dequant``, ``[B, H]``.
    """
    cache_kv, k_quant, v_quant, k_dequant, v_dequant = _ext.write_int8(
        "write_int8_cache_kv", locals()
    )
    return cache_kv, k_quant, v_quant, k_dequant, v_dequant


def copy_blocks(
    caches: Sequence[mx.array], src: mx.array, dst: mx.array, *, stream: Stream = None
) -> list[mx.array]:
    """Returns the caches with block ``src[i]`` copied to block ``dst[i]`` in each.

    Buffers are reused as by :func:`reshape_and_cache`. A copy from or to a block outside a cache
    is skipped. The contents of a ``dst`` that comes twice, or is also a ``src``, are unspecified.

    Args:
        caches: Arrays of any type whose first axis is the block.
        src: ``[copies]`` block ids.
        dst: ``[copies]`` block ids.
        stream: The stream or device to run on.
    """
    return copy("copy_blocks", locals())
