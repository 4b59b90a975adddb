"""MiniMax M3, in whose sparse layers each group of heads reads its best blocks of keys."""

import copy
from typing import Any

import mlx.core as mx

from .._cache import PagedCache
from .._layouts import LATENT, PLAIN
from .adapter import Adapter, join_heads, split_heads
from .selection import index_scores, mask_for_all_heads, store_index_keys


def _forward(module: Any, x: mx.array, mask: Any, cache: Any) -> Any:
    main: PagedCache = cache[0]
    offset, options = main.offset, {}
    projections = module.q_proj, module.k_proj, module.v_proj
    q, k, v = (split_heads(project(x), module.head_dim) for project in projections)
    if module.use_qk_norm:
        q, k = module.q_norm(q), module.k_norm(k)
    q, k = (module.rope(rows, offset=offset) for rows in (q, k))
    if module.is_sparse_attn:
        index: PagedCache = cache[1]
        mask = mask_for_all_heads(index, mask, x)
        keys = module.index_k_norm(module.index_k_proj(x))[:, None]
        q = store_index_keys(index, module.index_rope(keys, offset=offset), q)
        if index.held_tokens() > module.index_topk_blocks * module.index_block_size:
            blocks = _best_blocks(module, x, offset, mask, index)
            options = {"key_indices": blocks, "key_span": module.index_block_size}
    mask = main.checked_mask(mask, *q.shape[:3])
    main.store(k, v)
    return module.o_proj(join_heads(main.attend(q, module.scale, mask, **options)))


def _best_blocks(
    module: Any, x: mx.array, offset: int | mx.array, mask: Any, index: PagedCache
) -> mx.array:
    """`[real tokens, KV heads, K]`. A block counts as much as its best key."""
    span, count = module.index_block_size, module.index_topk_blocks
    q = module.index_q_norm(split_heads(module.index_q_proj(x), module.index_head_dim))
    q = index.step.pack(module.index_rope(q, offset=offset))
    # Index scores go through a ReLU and these must not: s = relu(s) - relu(-s).
    signs = mx.broadcast_to(mx.array([1.0, -1.0]), (len(q), 2))
    by_head = []
    for head in range(q.shape[1]):
        scores = index_scores(index, mx.stack([q[:, head], -q[:, head]], axis=1), signs, mask)
        scores = mx.pad(scores, [(0, 0), (0, -scores.shape[1] % span)], constant_values=-mx.inf)
        by_head.append(mx.unflatten(scores, 1, (-1, span)).max(axis=2))
    scores = mx.stack(by_head, axis=1)
    # The blocks just behind a query are always read.
    behind = index.step.batch.positions[:, None, None] // span - mx.arange(scores.shape[2])
    scores = mx.where((behind >= 0) & (behind < module.index_local_blocks), mx.inf, scores)
    blocks = mx.argpartition(-scores, count - 1, axis=2)[..., :count].astype(mx.int32)
    return mx.repeat(blocks, module.num_key_value_heads // q.shape[1], axis=1)


def _with_small_selection(module: Any) -> Any:
    module = copy.copy(module)
    module.index_block_size, module.index_topk_blocks = 2, 3
    return module


# mlx-lm keeps its index keys with values of no dims, which is a latent without rotary ones.
MINIMAX_M3 = Adapter(_forward, (PLAIN, LATENT), with_small_selection=_with_small_selection)
