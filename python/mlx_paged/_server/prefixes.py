"""The caches that no request is using, and the search for a prompt's longest cached prefix."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from mlx_lm.models import cache as stock
from numpy.typing import NDArray

from .._kv.sequence import PagedSequence
from ..lm._cache import PagedCache, paged_leaves
from ..lm._trees import leaves

Cache = list[Any]
Tokens = NDArray[np.int64]


def as_tokens(tokens: Sequence[int]) -> Tokens:
    return np.array(tokens, np.int64)


def common_length(a: Tokens, b: Tokens) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length


class Source:
    """The cache of exactly `tokens`, running or idle. `fork` makes one that shares its blocks."""

    def __init__(self, tokens: Tokens, fork: Callable[[], Cache]) -> None:
        self.tokens, self.fork = tokens, fork


class Match(NamedTuple):
    length: int = 0
    cache: Cache | None = None
    source: Source | None = None


def longest_match(tokens: Tokens, sources: Iterable[Source]) -> Match:
    """Of equal matches, the first."""
    shared = [(common_length(tokens, source.tokens), source) for source in sources]
    for length, source in sorted(shared, key=lambda pair: -pair[0]):
        if length == 0:
            break
        cache, excess = source.fork(), len(source.tokens) - length
        # A recurrent state cannot go back, nor a window past the blocks that it has freed.
        if excess == 0 or stock.trim_prompt_cache(cache, excess) == excess:
            return Match(length, cache, source)
    return Match()


class IdlePrefixes:
    """One model's. They are kept from the least recently used to the most."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._caches: dict[Source, Cache] = {}

    def __len__(self) -> int:
        return len(self._caches)

    def __iter__(self) -> Iterator[Source]:
        """The newest first, so that a prefix that all share does not keep old ones alive."""
        return reversed(self._caches)

    @property
    def sequences(self) -> list[PagedSequence]:
        firsts = (paged_leaves(cache)[:1] for cache in self._caches.values())
        return [layer.rows.sequences[0] for first in firsts for layer in first]

    @property
    def unpaged_bytes(self) -> int:
        layers = (layer for cache in self._caches.values() for layer in leaves(cache))
        return sum(layer.nbytes for layer in layers if not isinstance(layer, PagedCache))

    def add(self, tokens: Sequence[int], cache: Cache) -> None:
        new = Source(as_tokens(tokens), lambda: copy.deepcopy(cache))
        serves_its_prefixes = stock.can_trim_prompt_cache(cache)
        for old in list(self._caches):
            is_prefix = common_length(old.tokens, new.tokens) == len(old.tokens)
            if is_prefix and (serves_its_prefixes or len(old.tokens) == len(tokens)):
                del self._caches[old]
        self._caches[new] = cache
        self.evict_while(lambda: len(self) > self._most)

    def touch(self, source: Source | None) -> None:
        if source is not None and source in self._caches:
            self._caches[source] = self._caches.pop(source)

    def evict_while(self, is_too_much: Callable[[], bool]) -> None:
        while self._caches and is_too_much():
            del self._caches[next(iter(self._caches))]

    def clear(self) -> None:
        self._caches.clear()
