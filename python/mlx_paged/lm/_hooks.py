"""mlx-lm has no hooks, so while a model is installed we replace a few of its functions.

Each replacement passes whatever is not paged on to the original.
"""

import copy
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
from mlx_lm.generate import BatchGenerator, maybe_quantize_kv_cache
from mlx_lm.models import base, cache

from .._kv.states import compact_copy
from . import _files
from ._adapters import table
from ._cache import PagedCache, paged_leaves
from ._stand_ins import CachedKeys, CachedValues
from ._trees import leaves

# Kept apart, since a module's own names for them would be replaced too.
stock = types.SimpleNamespace(
    scaled_dot_product_attention=base.scaled_dot_product_attention,
    make_prompt_cache=cache.make_prompt_cache,
    trim_prompt_cache=cache.trim_prompt_cache,
    save_prompt_cache=cache.save_prompt_cache,
    maybe_quantize_kv_cache=maybe_quantize_kv_cache,
)
_stock_insert = BatchGenerator.insert_segments
_stock_extract = cache.ArraysCache.extract


def handle_of(model: Any) -> Any:
    return getattr(getattr(model, "make_cache", None), "paged_handle", None)


def _attention(
    queries: mx.array,
    keys: Any,
    values: Any,
    cache: Any,
    scale: float,
    mask: Any,
    sinks: mx.array | None = None,
) -> Any:
    if type(keys) is CachedKeys and type(values) is CachedValues and keys.layer is values.layer:
        if keys.was_attended and isinstance(keys.layer, PagedCache):
            keys.layer.store_again(keys.newest, values.newest)
        keys.was_attended = True
        return keys.layer.attend(queries, scale, mask, sinks)
    return stock.scaled_dot_product_attention(queries, keys, values, cache, scale, mask, sinks)


def _make_prompt_cache(model: Any, max_kv_size: int | None = None) -> Any:
    if max_kv_size is None or not (handle := handle_of(model)):
        return stock.make_prompt_cache(model, max_kv_size)
    if not handle.paged_layers:
        # mlx-lm ignores the size if a model has `make_cache`, and a copy lacks ours.
        return stock.make_prompt_cache(copy.copy(model), max_kv_size)
    advice = "max_bytes to bound their memory"
    if handle._installation.has_indexer:
        advice += ": sparse attention cannot drop tokens"
    elif not handle._installation.evicts:
        advice = f"eviction=mp.Eviction({max_kv_size}) to drop tokens, or {advice}"
    raise ValueError(
        f"[mlx_paged.lm] max_kv_size={max_kv_size} cannot apply to paged caches. Leave it out, "
        f"and give lm.install {advice}."
    )


def _trim_prompt_cache(cache: list[Any], num_tokens: int) -> Any:
    """Behind a window, a paged cache can lose its last few tokens though not any number."""
    paged = paged_leaves(cache)
    if not paged:
        return stock.trim_prompt_cache(cache, num_tokens)
    others = [leaf for leaf in leaves(cache) if not isinstance(leaf, PagedCache)]
    if not all(leaf.is_trimmable() for leaf in others) or any(
        rows.max_trim(num_tokens) is None for rows in {leaf.rows for leaf in paged}
    ):
        return 0
    counts = [layer.trim(num_tokens) for layer in cache]
    return counts[0]


def _quantize(
    prompt_cache: list[Any], quantized_kv_start: int, kv_group_size: int, kv_bits: int | None
) -> None:
    for leaf in paged_leaves(prompt_cache) if kv_bits is not None else ():
        installation = leaf.rows.installation
        # mlx-lm leaves short caches as they are, and those within a `CacheList`.
        is_due = leaf.held_tokens() >= quantized_kv_start and leaf in prompt_cache
        if is_due or not installation.handles_contents:
            stored = "int4" if kv_bits == 4 else "int8"
            if installation.has_rotary_latents or (installation.has_indexer and kv_bits == 4):
                stored = "fp8"
            raise ValueError(
                f"[mlx_paged.lm] kv_bits={kv_bits} cannot apply to paged caches. Use "
                f"lm.install(model, kv_cache_dtype={stored!r}), which also works in batches."
            )
    stock.maybe_quantize_kv_cache(prompt_cache, quantized_kv_start, kv_group_size, kv_bits)


@functools.wraps(_stock_insert)
def _insert(
    self: Any, segments: Any, max_tokens: Any = None, caches: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Stock caches cannot share a batch with paged ones, so they move into blocks first."""
    if caches and (handle := handle_of(self.model)):
        caches = [
            handle._adopt(given)
            if given is not None and (handle.paged_layers or paged_leaves(given))
            else given
            for given in caches
        ]
    return _stock_insert(self, segments, max_tokens, caches, *args, **kwargs)


@functools.wraps(_stock_extract)
def _extract(self: Any, idx: int) -> Any:
    """A sequence's states count once, but mlx-lm's slices would keep the whole batch alive."""
    result = _stock_extract(self, idx)
    result.cache = list(map(compact_copy, result.cache))
    mx.async_eval(result.cache)  # type: ignore[no-untyped-call]
    return result


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": _attention,
    "make_prompt_cache": _make_prompt_cache,
    "trim_prompt_cache": _trim_prompt_cache,
    "save_prompt_cache": functools.partial(_files.save, stock.save_prompt_cache),
    "maybe_quantize_kv_cache": _quantize,
}


def attach(model: Any) -> None:
    _rebind(model, vars(stock), _REPLACEMENTS)
    BatchGenerator.insert_segments, cache.ArraysCache.extract = _insert, _extract
    table.attach(model)


def detach(model: Any) -> None:
    _rebind(model, _REPLACEMENTS, vars(stock))
    BatchGenerator.insert_segments, cache.ArraysCache.extract = _stock_insert, _stock_extract
    table.detach()


def _rebind(model: Any, old: dict[str, Any], new: dict[str, Any]) -> None:
    for namespace in _namespaces(model):
        for name, function in old.items():
            if namespace.get(name) is function:
                namespace[name] = new[name]


def _namespaces(model: Any) -> Iterator[dict[str, Any]]:
    """Everywhere that `from mlx_lm... import name` may have put a function."""
    for module in list(sys.modules.values()):
        if type(module) is types.ModuleType:
            yield vars(module)
    # A model that came with its own code is not in sys.modules.
    for kind in {type(part) for part in model.modules()} if model is not None else ():
        yield getattr(kind.__call__, "__globals__", {})
