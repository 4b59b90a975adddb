"""Writes an idle sequence to the store, from a thread that makes no call to MLX."""

import functools
import secrets
from collections.abc import Callable, Iterator

import numpy as np

from ..blocks import BlockTable
from ..sequence import PagedSequence
from ..tokens import CHECKPOINT_INTERVAL, Tokens
from . import checkpoint, index
from .checkpoint import ArrayLayout, Header
from .chunk_file import Arrays
from .layout import MAX_RECORD_BYTES, RecordLayout, Span
from .pacing import Pacer
from .store import ChunkStore

# A checkpoint keeps this many tokens behind each window, so that it can go back by as many.
_WINDOW_MARGIN = 64

# Each record's key, with a function that makes it, or None if this sequence cannot make it.
Records = dict[bytes, Callable[[], Arrays] | None]


class Save:
    """Make it on the thread that runs steps; any may call `run`. The sequence must not change."""

    def __init__(
        self,
        store: ChunkStore,
        layout: RecordLayout,
        tokens: Tokens,
        sequence: PagedSequence,
        shortest: int,
    ) -> None:
        self._store, self._layout, self._chain = store, layout, layout.chain(tokens)
        self._sequence, ledger = sequence, sequence._ledger
        ledger.finish_writes()
        holding, length = sequence._holding("PrefixCache.insert"), len(tokens)
        has_windows = layout.windows != layout.recents
        self._needs_checkpoint = bool(holding.arrays or has_windows or ledger.states.specs)

        starts = [min(table.start, length) for table in holding.tables]
        for at, group in enumerate(ledger.groups):
            if group.window:
                starts[at] = max(starts[at], length - group.window + 1 - _WINDOW_MARGIN)
                shortest = max(shortest, group.shortest_length(BlockTable(start=starts[at])))
        arrays = [array for bundle in holding.bundles for array in bundle.arrays]
        own_names = holding.arrays.names if holding.arrays else ()
        names = [*[None] * (len(arrays) - len(own_names)), *own_names]
        layouts = [
            ArrayLayout(name, str(array.dtype), list(array.shape))
            for name, array in zip(names, arrays, strict=True)
        ]
        self._parts = list(checkpoint.split(checkpoint.host_bytes(arrays), MAX_RECORD_BYTES))
        nonce = secrets.token_hex(16)
        self._header = Header(nonce, length, shortest, starts, layouts, len(self._parts))

    def run(self, pacer: Pacer) -> index.Trail | None:
        """Queues the records that the store lacks."""
        store, chain, length = self._store, self._chain, self._header.length
        if self._needs_checkpoint and (nbytes := self._nbytes()) > store.max_bytes:
            # Only its start would fit. That would push out other prefixes, and could not be resumed
            # without the checkpoint at its end.
            store.warn_too_large("prefix", nbytes)
            return None
        runs = index.walk(store, chain)
        if (shared := runs[-1].stop if runs else 0) < length:
            runs.append(index.Run(chain, shared, length, length, self._needs_checkpoint))
        records: Records = {}
        for run in runs:
            records |= self._records_of(run)
        if self._needs_checkpoint or runs[-1].needs_checkpoint or self._layout.recents:
            records |= self._checkpoint_records()
            for key in self._landmark_keys(runs[:-1]):
                records.setdefault(key)
        # If the prefix exceeds the disk's budget, this keeps its start and leaves out its end.
        store.touch(records)
        for key, make in records.items():
            if make and key not in store:
                pacer.put(key, make)
        return index.Trail(list(records), [run.start for run in runs])

    def _nbytes(self) -> int:
        """The size of all its records, without their headers."""
        header = self._header
        held = zip(self._layout.token_bytes, header.starts, strict=True)
        rows = sum(size * (header.length - start) for size, start in held)
        arrays = sum(piece.nbytes for part in self._parts for piece in part.values())
        return rows + arrays + self._chain.tokens.nbytes

    def _landmark_keys(self, runs: list[index.Run]) -> Iterator[bytes]:
        """The keys of earlier checkpoints that other chats are likely to start from.

        Those are the first that is not a periodic one, and any where this prefix branches from
        another.
        """
        wants_first = True
        for run in runs:
            is_first = wants_first and run.stop % CHECKPOINT_INTERVAL != 0
            if (is_first or run.stop < run.end) and (keys := self._stored_checkpoint(run.stop)):
                wants_first &= not is_first
                yield from keys

    def _stored_checkpoint(self, length: int) -> list[bytes]:
        """The keys of its records, with the header's last. There are none without a header."""
        key = self._chain.checkpoint_key(length)
        if not (record := self._store.get(key)):
            return []
        parts = self._layout.part_keys(Header.decode(record))
        return [self._chain.marker_key(length), *parts, key]

    def _records_of(self, run: index.Run) -> Records:
        tokens = run.chain.tokens[run.start : run.end]
        record: Arrays = {"tokens": tokens, "needs_checkpoint": np.array(run.needs_checkpoint)}
        records: Records = {self._chain.run_key(run.start): record.copy}
        if (group := self._layout.full) is not None:
            size = self._layout.record_tokens[group]
            for key, held, shared in index.chunks_of(self._store, self._chain, run, size):
                records[key] = self._reader(Span(key, group, held)) if held == shared else None
        return records

    def _checkpoint_records(self) -> Records:
        store, header = self._store, self._header
        key = self._chain.checkpoint_key(header.length)
        records: Records = {self._chain.marker_key(header.length): dict}
        if record := store.get(key):
            stored = Header.decode(record)
            parts = self._layout.part_keys(stored)
            if stored.arrays == header.arrays and all(part in store for part in parts):
                return records | dict.fromkeys([*parts, key])
            store.discard([key, *parts])
        records |= {span.key: self._reader(span) for span in self._layout.window_spans(header)}
        records |= zip(header.array_keys(), (part.copy for part in self._parts), strict=True)
        # The header comes last, so that a crash leaves none whose parts are missing.
        return records | {key: header.encode}

    def _reader(self, span: Span) -> Callable[[], Arrays]:
        return functools.partial(self._layout.read, self._sequence._key, span)
