"""Dividing a batch's work among the GPU's cores."""

import mlx.core as mx

from .._base import validation
from .._base.extension import _ext
from .._base.types import AttentionPlan, Stream


def plan_attention(
    q: mx.array,
    k_cache: mx.array,
    block_tables: mx.array | None,
    context_lens: mx.array,
    *,
    v_cache: mx.array | None = None,
    v_head_dim: int | None = None,
    cu_seqlens_q: mx.array | None = None,
    window: int | None = None,
    max_query_len: int | None = None,
    max_context_len: int | None = None,
    stream: Stream = None,
) -> AttentionPlan:
    """Plans one step's attention on the device, for all layers with the same heads.

    The arguments are those of :func:`paged_attention`; of ``q``, the caches and ``block_tables``
    only shapes and types are used. A plan belongs to its ``cu_seqlens_q``: on a GPU, a call with
    other offsets may give NaN. Other context lengths only make it slower.

    Args:
        v_cache: The values, if their head size is not that of the keys.
        v_head_dim: The values' size in a latent cache.
        max_query_len: The most queries of any sequence, if known. It picks the tile size.
        max_context_len: The longest context, if known. Short ones need no reduce kernel.
            All four are hints. Without the right ones a call may be slower, and is still correct.

    Example:
        >>> layers = mx.random.normal((3, 2, 8, 2, 16, 64))  # K and V of three layers
        >>> q, batch = mx.random.normal((1, 8, 64)), (mx.array([[0, 1]]), mx.array([20]))
        >>> plan = mp.plan_attention(q, layers[0, 0], *batch)
        >>> [mp.paged_attention(q, k, v, *batch, plan=plan).shape for k, v in layers]
        [(1, 8, 64), (1, 8, 64), (1, 8, 64)]
    """
    arguments = locals()
    plan = AttentionPlan(*_ext.plan("plan_attention", arguments))
    if validation.is_enabled():
        validation.check_batch("plan_attention", arguments)
    return plan


def prepare_varlen_num_blocks(
    batch_size: int,
    *,
    num_heads: int,
    num_kv_heads: int,
    block_m: int,
    block_n: int,
    max_splits: int,
    num_cores: int | None = None,
    pack_gqa: bool = True,
    seqlen_q: int = 1,
    seqlen_k: int = 0,
    seqlen_k_new: int = 0,
    cu_seqlens_q: mx.array | None = None,
    cu_seqlens_k: mx.array | None = None,
    cu_seqlens_k_new: mx.array | None = None,
    seqused_q: mx.array | None = None,
    seqused_k: mx.array | None = None,
    leftpad_k: mx.array | None = None,
    stream: Stream = None,
) -> mx.array:
    """FlashAttention-3's number of splits for each sequence, as int32 ``[batch_size]``.

    A length comes from ``seqused_*``, else ``cu_seqlens_*``, else ``seqlen_*``; a negative one
    counts as 0. With ``pack_gqa``, ``group = num_heads / num_kv_heads`` and
    ``heads = num_kv_heads``; without, ``group = 1`` and ``heads = num_heads``. ``num_cores``
    defaults to the device's. ``per_core`` is computed in float32, from left to right::

        m = ceil(len_q * group / block_m)
        n = ceil((len_k - leftpad + len_k_new) / block_n)
        per_core = max(1, ceil(sum(m * n) * 1.1 * heads / num_cores))
        splits = clamp(ceil(n / per_core), 1, max_splits)

    Example:
        >>> mp.prepare_varlen_num_blocks(
        ...     2,
        ...     num_heads=32,
        ...     num_kv_heads=8,
        ...     block_m=64,
        ...     block_n=128,
        ...     max_splits=32,
        ...     num_cores=80,
        ...     seqused_k=mx.array([8192, 256]),
        ... )
        array([8, 1], dtype=int32)
    """
    return _ext.split_counts("prepare_varlen_num_blocks", locals())
