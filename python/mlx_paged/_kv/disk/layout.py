"""How the caches of one manager are cut into records."""

import hashlib
import json
from collections.abc import Iterator
from typing import NamedTuple

from ..ledger import Key, Ledger
from ..manager import BlockManager
from ..recent import RecentGroup
from ..tokens import Tokens
from .checkpoint import Header
from .chunk_file import FORMAT, Arrays
from .index import Chain, cut
from .store import ChunkStore

# A record holds at most about this much, which bounds the memory of a read or a write.
MAX_RECORD_BYTES = 16 * 2**20

# Files go whole when the disk's budget is full, so even a small model's are kept short.
_MAX_RECORD_TOKENS = 256


class Span(NamedTuple):
    """A record with some tokens of every layer of a group."""

    key: bytes
    group: int
    tokens: range


class RecordLayout:
    def __init__(self, manager: BlockManager, namespace: str) -> None:
        self._ledger: Ledger = manager._ledger
        groups = self._ledger.groups
        self.full = next((i for i, group in enumerate(groups) if group.window is None), None)
        self.windows = [i for i, group in enumerate(groups) if group.window is not None]
        # These windows are only copies, so a prefix can go on without them.
        self.recents = [i for i, group in enumerate(groups) if isinstance(group, RecentGroup)]
        self.token_bytes = [group.block_bytes // group.block_size for group in groups]
        self.record_tokens = list(map(_record_tokens, self.token_bytes))
        self._digest = hashlib.sha256(_description(manager, namespace).encode()).digest()

    def chain(self, tokens: Tokens) -> Chain:
        return Chain(tokens, [self._digest])

    def window_spans(self, header: Header) -> Iterator[Span]:
        for group in self.windows:
            for tokens in cut(
                range(header.starts[group], header.length), self.record_tokens[group]
            ):
                yield Span(header.window_key(group, tokens), group, tokens)

    def part_keys(self, header: Header) -> list[bytes]:
        return [span.key for span in self.window_spans(header)] + header.array_keys()

    def read(self, key: Key, span: Span) -> Arrays:
        """Copies a record out of the pools."""
        return {"rows": self._ledger.read_stored(key, span.group, span.tokens)}

    def write(self, key: Key, span: Span, store: ChunkStore, tokens: range) -> None:
        """Copies some of a record's tokens into the pools."""
        sizes = self._ledger.groups[span.group].pools.plane_sizes(len(span.tokens))
        skipped = tokens.start - span.tokens.start
        self._ledger.write_stored(key, span.group, tokens, store.stream(span.key, sizes), skipped)


def _description(manager: BlockManager, namespace: str) -> str:
    """Part of the format: whatever changes this text loses every file that users have.

    The block size is left out, since records hold tokens and know nothing of blocks.
    """
    layers = [
        [s.num_kv_heads, s.head_dim, s.value_dim, str(s.dtype), s.window]
        + (["latent"] if s.latent else [])
        for s in manager.layers
    ]
    states = [[s.shape, str(s.dtype)] for s in manager.states]
    return json.dumps([FORMAT, namespace, manager.kv_cache_dtype, layers, states])


def _record_tokens(token_bytes: int) -> int:
    """A power of two, so that records end with blocks of the usual sizes."""
    fitting = max(MAX_RECORD_BYTES // token_bytes, 1)
    return min(1 << fitting.bit_length() - 1, _MAX_RECORD_TOKENS)
