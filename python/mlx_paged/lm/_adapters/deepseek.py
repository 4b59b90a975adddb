"""DeepSeek's latent attention, its sparse form, and what other models have made of them."""

import copy
from typing import Any

import mlx.core as mx

from .._cache import PagedCache
from .._layouts import LATENT, UNUSED_VALUES
from . import latent
from .adapter import Adapter, join_heads, split_heads
from .selection import index_scores, mask_for_all_heads, store_index_keys


def _queries(module: Any, x: mx.array) -> Any:
    if "q_proj" in module:
        return module.q_proj(x)
    return module.q_b_proj(module.q_a_layernorm(module.q_a_proj(x)))


def _heads(
    module: Any,
    x: mx.array,
    queries: mx.array,
    mask: Any,
    cache: PagedCache,
    *,
    query_scale: float | mx.array | None = None,
    latent_scale: float | None = None,
    **options: Any,
) -> Any:
    """Stores the new tokens, and returns the output of each head, `[batch, heads, tokens, Dv]`."""
    q = split_heads(queries, module.qk_nope_head_dim + module.qk_rope_head_dim)
    mask = cache.checked_mask(mask, *q.shape[:3])
    if query_scale is not None:
        q = q * query_scale
    q_content, q_rotary = mx.split(q, [module.qk_nope_head_dim], axis=3)
    compressed = mx.expand_dims(module.kv_a_proj_with_mqa(x), 1)
    content, rotary = mx.split(compressed, [module.kv_lora_rank], axis=3)
    content = module.kv_a_layernorm(content)
    if latent_scale is not None:
        content = content * latent_scale
    if "rope" in module:  # Kimi's hybrids leave positions to their recurrent layers
        offset = cache.offset
        q_rotary, rotary = module.rope(q_rotary, offset=offset), module.rope(rotary, offset=offset)
    cache.store(mx.concatenate([content, rotary], axis=3))
    return latent.attend(module, q_content, q_rotary, mask, cache, **options)


def _deepseek(module: Any, x: mx.array, mask: Any, cache: PagedCache) -> Any:
    return module.o_proj(join_heads(_heads(module, x, _queries(module, x), mask, cache)))


def _mistral(module: Any, x: mx.array, attn_scale: mx.array, mask: Any, cache: PagedCache) -> Any:
    heads = _heads(module, x, _queries(module, x), mask, cache, query_scale=attn_scale)
    return module.o_proj(join_heads(heads))


def _longcat(module: Any, x: mx.array, mask: Any, cache: PagedCache) -> Any:
    scales = {"query_scale": module.mla_scale_q_lora, "latent_scale": module.mla_scale_kv_lora}
    return module.o_proj(join_heads(_heads(module, x, _queries(module, x), mask, cache, **scales)))


def _kimi_k3(module: Any, x: mx.array, mask: Any, cache: PagedCache) -> Any:
    out = join_heads(_heads(module, x, _queries(module, x), mask, cache))
    return module.o_proj(out * mx.sigmoid(module.g_proj(x)) if module.use_gate else out)


def _bailing(module: Any, x: mx.array, mask: Any, cache: PagedCache) -> Any:
    heads = _heads(module, x, _queries(module, x), mask, cache)
    if "g_proj" in module:
        gates = mx.sigmoid(split_heads(module.g_proj(x), 1).astype(mx.float32))
        heads = heads * gates.astype(heads.dtype)
    return module.dense(join_heads(heads))


def _sparse(module: Any, x: mx.array, mask: Any, cache: Any) -> Any:
    indexer, options = module.indexer, dict[str, Any]()
    index: PagedCache = cache[1]
    offset, mask = index.offset, mask_for_all_heads(index, mask, x)
    compressed_queries = module.q_a_layernorm(module.q_a_proj(x))
    keys = indexer.rope(indexer.k_norm(indexer.wk(x))[:, None], offset=offset)
    queries = store_index_keys(index, keys, module.q_b_proj(compressed_queries))
    if index.held_tokens() > (count := indexer.index_topk):
        q = split_heads(indexer.wq_b(compressed_queries), indexer.head_dim)
        q = index.step.pack(indexer.rope(q, offset=offset))
        # The model scales the weights by a positive constant too, which changes no ranking.
        weights = index.step.pack(split_heads(indexer.weights_proj(x), 1)).squeeze(2)
        scores = index_scores(index, q, weights, mask)
        best = mx.argpartition(scores, -count, axis=1)[:, None, -count:]
        options["key_indices"] = best.astype(mx.int32)
    return module.o_proj(join_heads(_heads(module, x, queries, mask, cache[0], **options)))


def _with_small_selection(module: Any) -> Any:
    module = copy.copy(module)
    module.indexer = copy.copy(module.indexer)
    module.indexer.index_topk = 6
    return module


DEEPSEEK = Adapter(_deepseek, (LATENT,))
MISTRAL = Adapter(_mistral, (LATENT,), sample_arguments=(1.5,))
LONGCAT = Adapter(_longcat, (LATENT,))
KIMI_K3 = Adapter(_kimi_k3, (LATENT,))
BAILING = Adapter(_bailing, (LATENT,))
SPARSE = Adapter(_sparse, (LATENT, UNUSED_VALUES), with_small_selection=_with_small_selection)
