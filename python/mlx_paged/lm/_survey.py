"""Finds out which layers the kernels can serve, by tracing the model without evaluating it."""

import copy
import traceback
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache

from .._base.errors import detail_of
from .._kv.batch import narrowest
from .._kv.layer_spec import LayerSpec
from .._kv.states import StateSpec
from .._ops.pool import KVPool
from ._stand_ins import CachedKeys, CachedValues, CausalMask, is_stored_as
from ._trees import leaves, map_leaves

# Some models take another path for one token, or once the context is long.
_TRACED_STEPS = ((0, 3), (3, 1), (2**16, 2), (2**16 + 2, 1))


class Survey(NamedTuple):
    """The first two are keyed by a cache's number among the leaves."""

    specs: dict[int, LayerSpec]
    reasons: dict[int, str]
    states: list[StateSpec]  # of one sequence, as mlx-lm holds them: with a batch axis of 1


class _UnservableError(Exception):
    pass


def survey(model: Any, stock_caches: list[Any]) -> Survey:
    reasons, windows = {}, {}
    for number, cache in enumerate(leaves(stock_caches)):
        if reason := _reason_against(cache):
            reasons[number] = reason
        else:
            windows[number] = getattr(cache, "max_size", None)

    while windows:
        touched: list[_Spy] = []
        spies = {number: _Spy(window, touched) for number, window in windows.items()}
        try:
            caches = _trace(model, stock_caches, spies)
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
            return Survey(specs, reasons, _states(caches))
    return Survey({}, reasons, [])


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
    if isinstance(error, _UnservableError):
        return str(error)
    reason = f"the model computes with the cache's contents itself ({_summary(error)})"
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
            f"models are, with only tokens and a cache ({_summary(on_stock)})"
        )
    return _describe(error)


def _summary(error: Exception) -> str:
    first_sentence = str(error).partition("\n")[0].partition(". ")[0]
    return f"{type(error).__name__}: {first_sentence}"


def _package_of(module: str) -> str:
    return module.partition(".")[0]


def _trace(model: Any, stock_caches: list[Any], spies: dict[int, "_Spy"]) -> list[Any]:
    caches = map_leaves(stock_caches, lambda n, cache: spies.get(n) or copy.deepcopy(cache))
    for offset, count in _TRACED_STEPS:
        for spy in spies.values():
            spy.begin(offset)
        model(mx.zeros((1, count), mx.int32), cache=caches)
        for spy in spies.values():
            spy.finish()
    return caches


class _Spy:
    """Looks to a model as a paged cache does, and checks how it is used."""

    spec: LayerSpec

    def __init__(self, window: int | None, touched: list["_Spy"]) -> None:
        self.window, self._touched = window, touched
        self.begin(0)

    def begin(self, offset: int) -> None:
        self.offset = offset
        self._fetched: tuple[CachedKeys, CachedValues] | None = None
        self._has_attended = False

    def finish(self) -> None:
        self._expect(
            self._has_attended, "the model does not call mlx-lm's attention function on it"
        )

    def make_mask(self, N: int, return_array: bool = False, window_size: int | None = None) -> Any:
        self._expect(not return_array, "the model asks for its mask as an array")
        return CausalMask(window_size or self.window)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Any, Any]:
        self._expect(self._fetched is None, "the model updates it twice in a step")
        self._expect(
            keys.ndim == 4 and keys.shape[:3] == values.shape[:3] and keys.dtype == values.dtype,
            "its keys and values differ in type or in number of heads",
        )
        _, heads, count, size = keys.shape
        value_size = values.shape[3]
        try:
            KVPool(0, heads, size, v_head_dim=value_size, dtype=keys.dtype)
        except ValueError as error:
            raise _UnservableError(detail_of(error).rstrip(".")) from None
        self.spec = LayerSpec(
            heads, size, dtype=keys.dtype, v_head_dim=value_size, window=self.window
        )
        self.offset += count
        self._new_tokens = count
        self._fetched = CachedKeys(self, keys), CachedValues(self, values)
        return self._fetched

    def keys_and_values(self) -> Any:
        return self._fetched

    def held_tokens(self) -> int:
        return self.offset

    def size(self) -> int:
        return min(self.offset, self.window or self.offset)

    def empty(self) -> bool:
        return self.offset == 0

    def attend(self, queries: mx.array, scale: float, mask: Any, sinks: Any) -> mx.array:
        self._expect(isinstance(mask, CausalMask), "the model makes or changes the mask itself")
        # What such a layer sees in mlx-lm depends on how the prompt was cut into chunks.
        self._expect(
            narrowest(mask.window, self.window) == mask.window,
            "its mask reaches further back than its cache",
        )
        self._expect(
            queries.ndim == 4
            and queries.shape[2] == self._new_tokens
            and is_stored_as(queries.dtype, self.spec.dtype),
            "its queries differ from its keys in type or in number",
        )
        self._has_attended = True
        return mx.zeros((*queries.shape[:3], self.spec.v_head_dim or 0), queries.dtype)

    def _expect(self, condition: bool, reason: str) -> None:
        self._touched.append(self)
        if not condition:
            raise _UnservableError(reason)
