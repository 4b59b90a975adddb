"""Finds the longest prefix that the store can give, and copies it into new blocks."""

import collections
import itertools
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from ..manager import BlockManager
from ..sequence import PagedSequence
from ..states import Bundle
from . import index
from .checkpoint import Header
from .chunk_file import Arrays
from .layout import MAX_RECORD_BYTES, Layout, Span
from .store import ChunkStore

# So many records are read and checked while an earlier one is copied into the pools.
READ_AHEAD = 2

_BUFFER_BYTES = MAX_RECORD_BYTES + 2**20  # with room for a file's header


class MissingRecordError(Exception):
    """A record has gone since it was looked up, or is damaged. The argument is its key."""


class Plan(NamedTuple):
    length: int
    chunks: list[Span]
    header: Header | None
    keys: list[bytes]  # of all the records that it rests on, ancestors first


def plan(
    store: ChunkStore,
    layout: Layout,
    chain: index.Chain,
    longer_than: int,
    in_memory: int,
    missing: set[bytes],
) -> Plan | None:
    """No chunk is needed for the first `in_memory` tokens, and none of `missing` can be read."""

    def is_there(key: bytes) -> bool:
        return key not in missing and key in store

    runs = index.walk(store, chain)
    if (length := runs[-1].stop if runs else 0) <= longer_than:
        return None
    chunks: list[Span] = []
    if (group := layout.full) is not None:
        size = layout.record_tokens[group]
        for key, tokens, _ in (c for run in runs for c in index.chunks_of(store, chain, run, size)):
            if tokens.stop > in_memory and not is_there(key):
                length = max(tokens.start, in_memory)
                break
            chunks.append(Span(key, group, tokens))

    def up_to(length: int, header: Header | None, last_keys: list[bytes]) -> Plan:
        needed = [span for span in chunks if span.tokens.start < length]
        starts = [(run.start, chain.run_key(run.start)) for run in runs if run.start < length]
        starts += [(span.tokens.start, span.key) for span in needed]
        keys = [key for _, key in sorted(starts, key=lambda pair: pair[0])]
        return Plan(length, needed, header, keys + last_keys)

    plain = min(length, max((run.stop for run in runs if not run.needs_checkpoint), default=0))
    lengths = range(max(plain, longer_than) + 1, length + 1)
    for candidate, key in index.checkpoints(store, chain, runs, lengths):
        if record := store.get(key):
            header = Header.decode(record)
            parts = layout.part_keys(header)
            if header.shortest <= candidate and all(map(is_there, parts)):
                return up_to(candidate, header, [chain.marker_key(candidate), *parts, key])
    return up_to(plain, None, []) if plain > longer_than else None


def fill(
    operation: str,
    manager: BlockManager,
    layout: Layout,
    plan: Plan,
    sequence: PagedSequence,
    records: "Reader",
) -> None:
    """Lengthens a sequence that has only whole blocks of the full layers, or nothing."""
    ledger, key, header, held = manager._ledger, sequence._key, plan.header, len(sequence)
    spans = [span for span in plan.chunks if span.tokens.stop > held]
    starts, states, arrays = [0] * len(ledger.groups), None, None
    if header:
        spans += (span for span in layout.window_spans(header) if span.tokens.start < plan.length)
        starts = header.starts
        states, arrays = _bundles(manager, header, records)
    bundle_bytes = sum(bundle.nbytes for bundle in (states, arrays) if bundle)
    manager._budget.allocate(operation, key, plan.length, starts, bundle_bytes)
    ledger.amend(key, states=states, arrays=arrays)
    ledger.finish_writes()
    for span, record in zip(spans, records.read([span.key for span in spans]), strict=True):
        start = held if span.group == layout.full else 0
        layout.write(key, span, record, range(start, plan.length))


class Reader(NamedTuple):
    store: ChunkStore
    threads: Executor

    def read(self, keys: list[bytes]) -> Iterator[Arrays]:
        """The records in order. Each is valid until the next is asked for."""
        buffers = np.empty((READ_AHEAD + 1, _BUFFER_BYTES), np.uint8)
        reads = (
            (key, self.threads.submit(self.store.get, key, buffer))
            for key, buffer in zip(keys, itertools.cycle(buffers))
        )
        ahead = collections.deque(itertools.islice(reads, READ_AHEAD))
        while ahead:
            key, future = ahead.popleft()
            if (record := future.result()) is None:
                raise MissingRecordError(key)
            ahead.extend(itertools.islice(reads, 1))
            yield record


def _bundles(
    manager: BlockManager, header: Header, records: Reader
) -> tuple[Bundle | None, Bundle | None]:
    """A checkpoint's states, and the caller's arrays."""
    values = header.restore_arrays(records.read(header.array_keys()))
    names = [layout.name for layout in header.arrays if layout.name is not None]
    states, own = values[: len(values) - len(names)], values[len(values) - len(names) :]
    return (
        Bundle(manager.state_bytes, states, is_compact=True) if manager.states else None,
        Bundle(sum(a.nbytes for a in own), own, names=names, is_compact=True) if own else None,
    )
