"""The prefix cache's way to the disk, and the thread that saves for it."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias

from ..manager import BlockManager
from ..sequence import PagedSequence
from ..tokens import Tokens
from . import index, loading
from .layout import Layout
from .pacing import Pacer
from .saving import Save
from .store import ChunkStore, MissingError
from .writer import log

# What waits in memory to be written. The rest of a prefix stays in its blocks until its turn.
_MAX_QUEUED_BYTES = 64 * 2**20

# The keys of a prefix's records. Once it has a result, the prefix's blocks are no longer needed.
Saved: TypeAlias = Future[list[bytes]]


class Loaded(NamedTuple):
    sequence: PagedSequence
    shortest: int
    arrays_length: int
    saved: Saved


class DiskTier:
    def __init__(
        self,
        manager: BlockManager,
        directory: str | os.PathLike[str],
        max_bytes: int | None,
        namespace: str,
    ) -> None:
        self._manager, self._layout = manager, Layout(manager, namespace)
        self._store = ChunkStore(directory, max_bytes=max_bytes, max_queued_bytes=_MAX_QUEUED_BYTES)
        self._pacer = Pacer(self._store, manager._ledger)
        # One thread makes every put and touch, since the store ranks records by their order.
        self._saver = ThreadPoolExecutor(1, "mlx-paged-save")
        self._last_save: Saved | None = None

    def save(self, tokens: Tokens, sequence: PagedSequence, shortest: int) -> Saved | None:
        """A sequence that has evicted tokens is not saved: a record holds tokens without gaps."""
        if sequence.evicted:
            return None
        save = Save(self._store, self._layout, tokens, sequence, shortest)
        self._last_save = self._saver.submit(_run, save, self._pacer)
        return self._last_save

    def wait(self, work: Future[Any]) -> None:
        if not work.done():
            self._pacer.hurry(work)
            work.result()

    def touch(self, saved: Saved) -> None:
        store = self._store
        self._saver.submit(lambda: store.touch(saved.result()))

    def shared_length(self, tokens: Tokens) -> int:
        """How many of the first tokens some prefix on disk has too."""
        runs = index.walk(self._store, self._layout.chain(tokens))
        return runs[-1].stop if runs else 0

    def load(
        self,
        operation: str,
        tokens: Tokens,
        longer_than: int,
        base: PagedSequence | None,
        shared: int,
    ) -> Loaded | None:
        """The longest prefix on disk, if it is long enough. `base` begins with `shared` tokens."""
        manager, layout, chain = self._manager, self._layout, self._layout.chain(tokens)
        missing: set[bytes] = set()
        # It pins the blocks that it shares, while idle prefixes give way to the others.
        pinned = self._whole_blocks(base, shared)
        while plan := loading.plan(self._store, layout, chain, longer_than, len(pinned), missing):
            # A last block that is pinned is shared too, although the match ends within it.
            sequence = self._whole_blocks(pinned, plan.length + manager.block_size - 1)
            try:
                loading.fill(operation, manager, layout, plan, sequence, self._store)
            except MissingError as error:
                missing.add(error.args[0])
            else:
                return self._loaded(plan, sequence)
        return None

    def flush(self) -> None:
        if self._last_save:
            self.wait(self._last_save)
        self._store.flush()

    def close(self) -> None:
        self._pacer.hurry(Future())
        self._saver.shutdown()
        self._store.close()

    def _loaded(self, plan: loading.Plan, sequence: PagedSequence) -> Loaded:
        saved: Saved = Future()
        saved.set_result(plan.keys)
        self.touch(saved)
        if plan.header is None:
            return Loaded(sequence, 0, 0, saved)
        has_arrays = any(array.name is not None for array in plan.header.arrays)
        return Loaded(sequence, plan.header.shortest, plan.header.length * has_arrays, saved)

    def _whole_blocks(self, source: PagedSequence | None, length: int) -> PagedSequence:
        """A sequence with the first blocks of the source's full layers, and nothing else."""
        sequence, full = self._manager.new_sequence(), self._layout.full
        if source is not None and full is not None and not source.evicted:
            count = min(length, len(source)) // self._manager.block_size
            self._manager._ledger.share_blocks(source._key, sequence._key, full, count)
        return sequence


def _run(save: Save, pacer: Pacer) -> list[bytes]:
    try:
        return save.run(pacer)
    except Exception:
        log.exception("Could not save a prefix.")
        return []
