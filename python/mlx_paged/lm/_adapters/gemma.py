"""Gemma 2, which caps its scores."""

from typing import Any

import mlx.core as mx

from .._cache import PagedCache
from .._layouts import PLAIN
from .adapter import Adapter, join_heads, split_heads


def _forward(module: Any, x: mx.array, mask: Any, cache: PagedCache) -> Any:
    projections = module.q_proj, module.k_proj, module.v_proj
    q, k, v = (split_heads(project(x), module.head_dim) for project in projections)
    q, k = (module.rope(rows, offset=cache.offset) for rows in (q, k))
    mask = cache.checked_mask(mask, *q.shape[:3])
    cache.store(k, v)
    out = cache.attend(q, module.scale, mask, softcap=module.attn_logit_softcapping)
    return module.o_proj(join_heads(out))


GEMMA2 = Adapter(_forward, (PLAIN,))
