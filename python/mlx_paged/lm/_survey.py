"""Finds out which layers the kernels can serve, by tracing the model without evaluating it.

Only the modules that need an adapter are then run, to check it.
"""

import copy
import traceback
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache

from .._kv.layer_spec import LayerSpec
from .._kv.states import StateSpec
from ._layouts import Layout
from ._spy import Spy, UnservableError, summary
from ._trees import leaves, map_leaves

# Some models take another path for one token, or once the context is long.
_TRACED_STEPS = ((0, 3), (3, 1), (2**16, 2), (2**16 + 2, 1))


class Survey(NamedTuple):
    """The first two are keyed by a cache's number among the leaves."""

    specs: dict[int, LayerSpec]
    reasons: dict[int, str]
    layouts: list[Layout]  # in the order of `specs`
    states: list[StateSpec]  # of one sequence, as mlx-lm holds them: with a batch axis of 1
    has_indexer: bool = False
    handles_contents: bool = False  # as in `Spy`


def survey(model: Any, stock_caches: list[Any], evicts: bool) -> Survey:
    reasons, windows = {}, {}
    for number, cache in enumerate(leaves(stock_caches)):
        if reason := _reason_against(cache):
            reasons[number] = reason
        else:
            windows[number] = getattr(cache, "max_size", None)

    while windows:
        touched: list[Spy] = []
        spies = {number: Spy(window, touched) for number, window in windows.items()}
        try:
            caches = _trace(model, stock_caches, spies)
            for spy in spies.values():
                spy.check_adapter(model, evicts)
        except Exception as error:  # whatever a model raises on a stand-in, it wanted an array
            reason = _describe(error) if touched else _why_untouched(model, stock_caches, error)
            culprit = touched[-1] if touched else next(iter(spies.values()))
            # Layers with the same window share a mask, which fits only one sort of cache.
            for number, spy in spies.items():
                if spy.window == culprit.window:
                    reasons[number] = reason
                    del windows[number]
        else:
            specs = {number: spy.spec for number, spy in spies.items()}
            return Survey(
                specs,
                reasons,
                [spy.layout for spy in spies.values()],
                _states(caches),
                has_indexer=any(spy.has_indexer for spy in spies.values()),
                handles_contents=any(spy.handles_contents for spy in spies.values()),
            )
    return Survey({}, reasons, [], [])


def takes_batches(model: Any, stock_caches: list[Any], found: Survey) -> bool:
    """Whether the model runs with an offset for each row. Some need one int."""
    spies = {number: Spy(spec.window, []) for number, spec in found.specs.items()}
    try:
        _trace(model, stock_caches, spies, rows=2)
    except Exception:
        return False
    return True


def _states(caches: list[Any]) -> list[StateSpec]:
    arrays = (a for cache in leaves(caches) if isinstance(cache, ArraysCache) for a in cache.cache)
    return [StateSpec(array.shape, array.dtype) for array in arrays if isinstance(array, mx.array)]


def _reason_against(cache: Any) -> str | None:
    if type(cache) is KVCache or (type(cache) is RotatingKVCache and cache.keep == 0):
        return None
    if type(cache) is RotatingKVCache:
        return f"its window keeps the first {cache.keep} tokens too"
    if isinstance(cache, ArraysCache):
        return "it holds a recurrent state, not keys and values"
    kind = type(cache)
    if _package_of(kind.__module__) != "mlx_lm":
        return (
            f"its cache is {kind.__module__}.{kind.__qualname__}, a class from outside mlx-lm, and "
            "only mlx-lm's own caches and attention function are replaced"
        )
    return f"its cache is a {kind.__name__}"


def _describe(error: Exception) -> str:
    if isinstance(error, UnservableError):
        return str(error)
    reason = f"the model computes with the cache's contents itself ({summary(error)})"
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = frame.f_globals.get("__name__", "")
    if _package_of(module) not in ("mlx", "mlx_lm", "mlx_paged"):
        reason += f", in {module}.{frame.f_code.co_qualname}, which is from outside mlx-lm"
    return reason


def _why_untouched(model: Any, stock_caches: list[Any], error: Exception) -> str:
    """For a trace that failed before it reached any layer's cache."""
    try:
        _trace(model, stock_caches, {})
    except Exception as on_stock:
        return (
            f"{type(model).__module__}.{type(model).__qualname__} cannot be called as mlx-lm's "
            f"models are, with only tokens and a cache ({summary(on_stock)})"
        )
    return _describe(error)


def _package_of(module: str) -> str:
    return module.partition(".")[0]


def _trace(model: Any, stock_caches: list[Any], spies: dict[int, Spy], rows: int = 1) -> list[Any]:
    caches = map_leaves(stock_caches, lambda n, cache: spies.get(n) or copy.deepcopy(cache))
    for offset, count in _TRACED_STEPS:
        for spy in spies.values():
            spy.begin(offset, rows)
        model(mx.zeros((rows, count), mx.int32), cache=caches)
        for spy in spies.values():
            spy.finish()
    return caches
