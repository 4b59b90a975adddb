"""Which of mlx-lm's attention classes each adapter serves.

An adapter takes over only the calls that come with a paged cache. No module is changed, so a
model's copies, its namespace and its stock caches are as they were.
"""

import functools
from typing import Any

from .._cache import PagedCache
from .._trees import first_leaf
from . import deepseek, gemma, minimax
from .adapter import Adapter, Forward, Tracer, cache_among

# Other architectures use these classes too: Kimi K2.5 and Kimi-VL the first, for example.
_ADAPTERS = {
    f"mlx_lm.models.{name}": adapter
    for name, adapter in {
        "deepseek_v3.DeepseekV3Attention": deepseek.DEEPSEEK,
        "glm4_moe_lite.Glm4MoeLiteAttention": deepseek.DEEPSEEK,
        "kimi_linear.KimiMLAAttention": deepseek.DEEPSEEK,
        "kimi_k3.KimiK3MLAAttention": deepseek.KIMI_K3,
        "mistral4.Mistral4Attention": deepseek.MISTRAL,
        "longcat_flash.LongcatFlashMLA": deepseek.LONGCAT,
        "bailing_hybrid.MultiLatentAttention": deepseek.BAILING,
        "bailing_moe_v3.BailingMLA": deepseek.BAILING,
        "deepseek_v32.DeepseekV32Attention": deepseek.SPARSE,
        "minimax_m3_vl.Attention": minimax.MINIMAX_M3,
        "gemma2.Attention": gemma.GEMMA2,
    }.items()
}

# Each class's own `__call__`, and the one that we gave it.
_replaced: dict[Any, tuple[Forward, Forward]] = {}


def attach(model: Any) -> None:
    kinds: set[Any] = {kind for module in model.modules() for kind in type(module).__mro__}
    for kind in kinds:
        adapter = _ADAPTERS.get(f"{kind.__module__}.{kind.__qualname__}")
        if adapter and kind.__call__ not in _replaced.get(kind, ())[1:]:
            _replaced[kind] = kind.__call__, _dispatcher(adapter, kind.__call__)
            kind.__call__ = _replaced[kind][1]


def detach() -> None:
    while _replaced:
        kind, (original, ours) = _replaced.popitem()
        if kind.__call__ is ours:
            kind.__call__ = original


def _dispatcher(adapter: Adapter, original: Forward) -> Forward:
    @functools.wraps(original)
    def call(module: Any, *args: Any, **kwargs: Any) -> Any:
        cache = first_leaf(cache_among(args, kwargs))
        if isinstance(cache, PagedCache):
            return adapter.forward(module, *args, **kwargs)
        if isinstance(cache, Tracer):
            return cache.trace_adapted(adapter, original, module, args, kwargs)
        return original(module, *args, **kwargs)

    return call
