"""What is declared of an adapter, and what all of them use."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

from .._layouts import Layout

# It takes the module, and then whatever the module's `__call__` takes.
Forward = Callable[..., mx.array]


class Adapter(NamedTuple):
    forward: Forward
    layouts: tuple[Layout, ...]  # of the module's caches, of which a second holds index keys
    # For the check: the arguments between the input and the mask.
    sample_arguments: tuple[Any, ...] = ()
    # For the check: a copy of a sparse module that selects from so few tokens too.
    with_small_selection: Callable[[Any], Any] | None = None


class Tracer(abc.ABC):
    """Stands for a cache while `install` traces the model."""

    @abc.abstractmethod
    def trace_adapted(
        self, adapter: Adapter, original: Forward, module: Any, args: Any, kwargs: Any
    ) -> mx.array:
        """Takes the call of a module that has an adapter."""


def cache_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Every adapted module takes its cache last."""
    return kwargs.get("cache", args[-1] if args else None)


def split_heads(x: mx.array, size: int) -> mx.array:
    """`[batch, tokens, heads * size]` to `[batch, heads, tokens, size]`."""
    return mx.unflatten(x, 2, (-1, size)).swapaxes(1, 2)


def join_heads(x: mx.array) -> mx.array:
    return x.swapaxes(1, 2).flatten(2)
