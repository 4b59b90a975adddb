"""A model's list of caches in a `PrefixCache`.

The paged layers are its sequence, and the recurrent ones that sequence's states. Whatever else
mlx-lm's own caches hold goes along as the caller's arrays.
"""

import json
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.models.cache import ArraysCache

from .._kv.budget import OutOfBlocksError
from .._kv.manager import BlockManager
from .._kv.prefixes import PrefixCache
from .._kv.states import StateSpec
from .._kv.tokens import TokensLike
from ._cache import PagedCache, paged_leaves
from ._trees import leaves

# The array that holds, as JSON, the stock caches' other attributes and the names of the states.
_LAYOUT = "layout"


def insert(
    prefixes: PrefixCache, manager: BlockManager, tokens: Sequence[int], cache: list[Any]
) -> None:
    """`cache` must hold one sequence, of exactly these tokens. It may go on afterwards."""
    if paged := paged_leaves(cache):
        (sequence,) = paged[0].rows.forks()
    else:
        manager.append([sequence := manager.new_sequence()], len(tokens))
    stock = _stock_leaves(cache)
    if not stock:
        prefixes.insert(tokens, sequence)
        return

    fields = dict(tree_flatten({name: vars(leaf) for name, leaf in stock.items()}))
    arrays = {name: value for name, value in fields.items() if isinstance(value, mx.array)}
    plain = {n: v for n, v in fields.items() if v is None or isinstance(v, int | float | str)}
    states = [name for name in arrays if isinstance(stock[name.partition(".")[0]], ArraysCache)]
    if tuple(StateSpec(arrays[n].shape, arrays[n].dtype) for n in states) != manager.states:
        states = []
    if states:
        # The fork takes over the cache's room for states. A next step would reserve it anew.
        del paged[0].rows.sequences[0].states
        try:
            sequence.states = [arrays.pop(name) for name in states]
        except OutOfBlocksError:
            return
    layout = json.dumps({"plain": plain, "states": states}).encode()
    arrays[_LAYOUT] = mx.array(np.frombuffer(layout, np.uint8))
    max_trim = len(tokens) if all(map(_is_trimmable, stock.values())) else 0
    prefixes.insert(tokens, sequence, arrays=arrays, arrays_max_trim=max_trim)


def restore(prefixes: PrefixCache, tokens: TokensLike, blank: list[Any]) -> int:
    """Gives a new cache the longest prefix of the tokens, and returns its length."""
    sequence, arrays, excess = prefixes.find(tokens)
    if arrays:
        layout = json.loads(np.asarray(arrays.pop(_LAYOUT)).tobytes())
        states = dict(zip(layout["states"], sequence.states, strict=False))
        # mlx-lm's caches take over the states, and the sequence would keep stale ones alive.
        del sequence.states
        fields = tree_unflatten([*(layout["plain"] | arrays | states).items()])
        for name, leaf in _stock_leaves(blank).items():
            vars(leaf).update(fields[name])
            if excess:
                leaf.trim(excess)
    if paged := paged_leaves(blank):
        paged[0].rows.sequences = [sequence]
    return len(sequence)


def _stock_leaves(cache: list[Any]) -> dict[str, Any]:
    numbered = enumerate(leaves(cache))
    return {f"leaf{n}": leaf for n, leaf in numbered if not isinstance(leaf, PagedCache)}


def _is_trimmable(leaf: Any) -> bool:
    """A chunked cache claims to be so even after it has dropped its first tokens."""
    return bool(leaf.is_trimmable()) and not getattr(leaf, "start_position", 0)
