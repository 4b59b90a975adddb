"""Attention over a latent cache, in whichever of two equal forms takes less arithmetic.

A module's `embed_q` maps between a head's content dims and the latent, and its `unembed_out` from
the latent to a head's values. Applied to the queries and the output, they let all heads read the
cache as it is. Applied to the cache, they cost something for each key, but make heads narrower.
"""

from typing import Any

import mlx.core as mx

from ..._ops.attention import merge_attention_states, paged_attention
from .._cache import PagedCache
from .._stand_ins import CausalMask

# The most expanded keys and values at once, unless a chunk's own tokens take more.
_PIECE_BYTES = 256 * 2**20


def attend(
    module: Any,
    q_content: mx.array,
    q_rotary: mx.array,
    mask: Any,
    cache: PagedCache,
    **options: Any,
) -> Any:
    """From and to `[batch, heads, tokens, size]`. The step's tokens must have been stored."""
    step = cache.step
    if step.width == 1 or options or not _should_expand(module, mask, cache):
        q = mx.concatenate([module.embed_q(q_content), q_rotary], axis=3)
        return module.unembed_out(cache.attend(q, module.scale, mask, **options))
    q = mx.concatenate([q_content, q_rotary], axis=3).swapaxes(1, 2)
    outputs: list[mx.array] = []
    for row, (sequence, count) in enumerate(zip(cache.rows.sequences, step.counts, strict=True)):
        if count:
            keys = _after(sequence.read(cache.layer)[0], outputs[-1:])
            outputs.append(_attend_expanded(module, q[row, :count], keys.squeeze(1)))
    return step.unpack(mx.concatenate(outputs))


def _should_expand(module: Any, mask: Any, cache: PagedCache) -> bool:
    """With DeepSeek's sizes, expanding the keys pays from 171 queries a sequence."""
    sizes = module.qk_nope_head_dim, module.qk_rope_head_dim, module.v_head_dim
    if (
        type(mask) is not CausalMask
        or mask.window
        or any(size % 8 for size in sizes)
        or cache.step.batch.evicts(cache.layer)  # eviction needs the latent queries
    ):
        return False
    # Multiplications for each head and key.
    rank, expanded = module.kv_lora_rank, module.qk_nope_head_dim + module.v_head_dim
    saved_per_query, expansion = 2 * rank - expanded, rank * expanded
    rows = zip(cache.rows.sequences, cache.step.counts, strict=True)
    return bool(sum(len(row) * (n * saved_per_query - expansion) for row, n in rows if n) > 0)


def _attend_expanded(module: Any, q: mx.array, keys: mx.array) -> mx.array:
    """`q` is `[queries, heads, size]`, for the last of one sequence's `keys`, `[tokens, size]`."""
    count, heads, size = q.shape
    piece = max(_PIECE_BYTES // (heads * (size + module.v_head_dim) * q.itemsize), count)
    # From the newest keys back, so that only the first piece has any that causality hides.
    out, lse = _attend_piece(module, q, keys[-piece:], causal=True)
    for end in range(len(keys) - piece, 0, -piece):
        older = _after(keys[max(end - piece, 0) : end], [lse])
        own_out, own_lse = _attend_piece(module, q, older, causal=False)
        # In float32, or each merge would round the result again.
        outs = mx.stack([out.astype(mx.float32), own_out.astype(mx.float32)])
        out, lse = merge_attention_states(outs, mx.stack([lse, own_lse]))
    return out.astype(q.dtype)


def _attend_piece(
    module: Any, q: mx.array, keys: mx.array, causal: bool
) -> tuple[mx.array, mx.array]:
    content, rotary = mx.split(keys[None, None], [module.kv_lora_rank], axis=3)
    k_content, v = module.embed_q(content, transpose=False), module.unembed_out(content)
    rotary = mx.broadcast_to(rotary, (*k_content.shape[:3], rotary.shape[3]))
    return paged_attention(
        q,
        mx.concatenate([k_content, rotary], axis=3).astype(q.dtype),
        v.astype(q.dtype),
        None,
        mx.array([len(keys)]),
        cu_seqlens_q=mx.array([0, len(q)]),
        scale=module.scale,
        causal=causal,
        return_lse=True,
    )


def _after(array: mx.array, earlier: list[mx.array]) -> mx.array:
    """MLX could otherwise expand every piece before it attends to any, and hold them all."""
    return mx.depends(array, earlier) if earlier else array
