"""A cache that only watches how a model uses it."""

from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import KVCache

from .._base.errors import detail_of
from .._kv.group_step import narrowest
from .._kv.layer_spec import LayerSpec
from .._kv.pools import Pools
from ._adapters.adapter import Adapter, Forward, Tracer, cache_among
from ._adapters.check import AdaptedCall, mismatch
from ._layouts import PLAIN, Layout
from ._stand_ins import CachedKeys, CachedValues, CausalMask, is_stored_as
from ._trees import leaves, map_leaves


class UnservableError(Exception):
    """Its message says why a layer keeps its cache."""


def summary(error: Exception) -> str:
    first_sentence = str(error).partition("\n")[0].partition(". ")[0]
    return f"{type(error).__name__}: {first_sentence}"


class Spy(Tracer):
    """Looks to a model as a paged cache does, and checks how it is used."""

    spec: LayerSpec
    layout = PLAIN
    adapted_call: AdaptedCall | None = None
    handles_contents = False  # whether the model does more with them than pass them on

    def __init__(self, window: int | None, touched: list["Spy"]) -> None:
        self.window, self._touched = window, touched
        self.begin(0)

    @property
    def offset(self) -> int | mx.array:
        return self._length if self._rows == 1 else mx.array([self._length] * self._rows)

    def begin(self, length: int, rows: int = 1) -> None:
        self._length, self._rows = length, rows
        self._fetched: tuple[CachedKeys, CachedValues] | None = None
        self._has_attended = False

    def finish(self) -> None:
        self._expect(
            self._has_attended, "the model does not call mlx-lm's attention function on it"
        )

    def make_mask(self, N: int, return_array: bool = False, window_size: int | None = None) -> Any:
        self._touched.append(self)
        return CausalMask(window_size or self.window)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Any, Any]:
        self._expect(self._fetched is None, "the model updates it twice in a step")
        self._expect(
            keys.ndim == 4 and keys.shape[:3] == values.shape[:3] and keys.dtype == values.dtype,
            "its keys and values differ in type or in number of heads",
        )
        self.spec, count = self.layout.spec(keys, values, self.window), keys.shape[2]
        try:
            Pools({0: self.spec}, 1, "auto").make(0, 0)
        except ValueError as error:
            raise UnservableError(detail_of(error).rstrip(".")) from None
        self._length += count
        self._new_tokens = count
        self._fetched = CachedKeys(self, keys), CachedValues(self, values)
        return self._fetched

    def keys_and_values(self) -> Any:
        return self._fetched

    def held_tokens(self) -> int:
        return self._length

    def note_conversion(self) -> None:
        self.handles_contents = True

    def size(self) -> int:
        return min(self._length, self.window or self._length)

    def empty(self) -> bool:
        return self._length == 0

    def trace_adapted(
        self, adapter: Adapter, original: Forward, module: Any, args: Any, kwargs: Any
    ) -> mx.array:
        """A module's own pass, on new caches of mlx-lm's, shows the spies what it stores."""
        cache = cache_among(args, kwargs)
        mask = next((a for a in (*args, *kwargs.values()) if isinstance(a, CausalMask)), None)
        self._expect_own_mask(mask)
        (stock,) = map_leaves([cache], lambda *_: KVCache())

        def as_on_stock(argument: Any) -> Any:
            return stock if argument is cache else None if argument is mask else argument

        named = {name: as_on_stock(argument) for name, argument in kwargs.items()}
        out = original(module, *map(as_on_stock, args), **named)
        for spy, own, layout in zip(
            leaves([cache]), leaves([stock]), adapter.layouts, strict=False
        ):
            spy._note_adapted(layout, *own.keys_and_values())
        self.adapted_call = AdaptedCall(adapter, original, module, args[0].shape[-1], cache)
        return out

    def _note_adapted(self, layout: Layout, keys: mx.array, values: mx.array) -> None:
        self.layout, self._has_attended, self.handles_contents = layout, True, True
        self.update_and_fetch(keys, values)

    @property
    def has_indexer(self) -> bool:
        return self.adapted_call is not None and len(list(leaves([self.adapted_call.cache]))) > 1

    def check_adapter(self, model: Any, evicts: bool) -> None:
        if (call := self.adapted_call) is None:
            return
        specs = [spy.spec for spy in leaves([call.cache])]
        self._expect(
            not (evicts and self.has_indexer),
            "its indexer selects tokens by their positions, which eviction does not keep",
        )
        try:
            difference = mismatch(call, specs)
        except Exception as error:  # such as a part that the adapter expects and the module lacks
            difference = f"running them raises {summary(error)}"
        if difference:
            name = next((n for n, part in model.named_modules() if part is call.module), "it")
            raise UnservableError(
                f"{name} does not match our adapter for {type(call.module).__name__}: {difference}"
            )

    def _expect_own_mask(self, mask: Any) -> None:
        self._expect(isinstance(mask, CausalMask), "the model makes or changes the mask itself")
        # What such a layer sees in mlx-lm depends on how the prompt was cut into chunks.
        self._expect(
            narrowest(mask.window, self.window) == mask.window,
            "its mask reaches further back than its cache",
        )

    def attend(self, queries: mx.array, scale: float, mask: Any, sinks: Any) -> mx.array:
        self._expect_own_mask(mask)
        self._expect(
            queries.ndim == 4
            and queries.shape[2] == self._new_tokens
            and is_stored_as(queries.dtype, self.spec.dtype),
            "its queries differ from its keys in type or in number",
        )
        self._has_attended = True
        self.handles_contents |= queries.dtype != self.spec.dtype
        return mx.zeros((*queries.shape[:3], self.spec.value_dim), queries.dtype)

    def _expect(self, condition: bool, reason: str) -> None:
        self._touched.append(self)
        if not condition:
            raise UnservableError(reason)
