"""Contexts in a `PrefixCache`.

The paged layers are its sequence, and the recurrent ones that sequence's states. Whatever else
mlx-lm's own caches hold goes along as the caller's arrays.
"""

import json
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.models.cache import ArraysCache

from ..._kv.budget import OutOfBlocksError
from ..._kv.prefixes import PrefixCache
from ..._kv.states import StateSpec
from ..._kv.tokens import Tokens
from .runner import Context, Runner

# The array that holds, as JSON, the stock caches' other attributes and the names of the states.
_LAYOUT = "layout"


class Checkpoints:
    def __init__(self, runner: Runner, prefixes: PrefixCache, is_on: bool) -> None:
        self._runner, self.prefixes, self.is_on = runner, prefixes, is_on

    def insert(self, tokens: Tokens, context: Context) -> None:
        """The context must hold exactly these tokens. It may go on afterwards."""
        if not self.is_on or not len(tokens):
            return
        if self._runner.is_all_paged:
            self.prefixes.insert(tokens, context.sequence)
            return

        stock, sequence = _named(context.stock()), context.sequence.fork()
        fields = dict(tree_flatten({name: vars(leaf) for name, leaf in stock.items()}))
        arrays = {name: value for name, value in fields.items() if isinstance(value, mx.array)}
        plain = {n: v for n, v in fields.items() if v is None or isinstance(v, int | float | str)}
        states = [name for name in arrays if isinstance(stock[name.partition(".")[0]], ArraysCache)]
        specs = tuple(StateSpec(arrays[name].shape, arrays[name].dtype) for name in states)
        if specs != self._runner.manager.states:
            states = []
        if states:
            # The fork takes over the context's room for states. A next pass reserves it anew.
            del context.sequence.states
            try:
                sequence.states = [arrays.pop(name) for name in states]
            except OutOfBlocksError:
                return
        layout = json.dumps({"plain": plain, "states": states}).encode()
        arrays[_LAYOUT] = mx.array(np.frombuffer(layout, np.uint8))
        max_trim = len(tokens) if all(map(_is_trimmable, stock.values())) else 0
        self.prefixes.insert(tokens, sequence, arrays=arrays, arrays_max_trim=max_trim)

    def match(self, tokens: Tokens) -> Context:
        """A new context with the longest prefix of the tokens that can go on. It may be empty."""
        sequence, arrays, excess = self.prefixes.find(tokens)
        stock = self._runner.blank_stock()
        if arrays:
            layout = json.loads(np.asarray(arrays.pop(_LAYOUT)).tobytes())
            states = dict(zip(layout["states"], sequence.states, strict=False))
            # mlx-lm's caches take over the states, and the sequence would keep stale ones alive.
            del sequence.states
            fields = tree_unflatten([*(layout["plain"] | arrays | states).items()])
            for name, leaf in _named(stock).items():
                vars(leaf).update(fields[name])
                if excess:
                    leaf.trim(excess)
        return Context(sequence, stock)


def _named(stock: list[Any]) -> dict[str, Any]:
    return {f"leaf{number}": leaf for number, leaf in enumerate(stock)}


def _is_trimmable(leaf: Any) -> bool:
    """A chunked cache claims to be so even after it has dropped its first tokens."""
    return bool(leaf.is_trimmable()) and not getattr(leaf, "start_position", 0)
