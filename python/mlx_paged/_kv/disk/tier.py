"""The prefix cache's way to the disk, and the threads that save and load for it."""

import bisect
import functools
import os
import weakref
from typing import Any, NamedTuple, TypeAlias

from ..budget import OutOfBlocksError
from ..manager import BlockManager
from ..sequence import PagedSequence
from ..tokens import Tokens
from . import index, loading
from .layout import RecordLayout
from .pacing import Pacer
from .saving import Save
from .store import ChunkStore, MissingError
from .worker import Job, Worker

# What waits in memory to be written. The rest of a prefix stays in its blocks until its turn.
_MAX_QUEUED_BYTES = 64 * 2**20

# The job that saves a prefix. Once it is done, the prefix's blocks are no longer needed.
Saved: TypeAlias = Job[index.Trail | None]


class NearestPrefix(NamedTuple):
    """The prefix in memory that has most in common with a prompt: its first `shared` tokens."""

    sequence: PagedSequence
    saved: Saved | None
    shared: int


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
        self._manager, self._layout = manager, RecordLayout(manager, namespace)
        self._store = ChunkStore(directory, max_bytes=max_bytes, max_queued_bytes=_MAX_QUEUED_BYTES)
        self._pacer = Pacer(self._store, manager._ledger)
        # One thread makes every put and touch, since the store ranks records by their order.
        self._saver = Worker("mlx-paged-save")
        self._last_used: Saved | None = None
        self._loader = Worker("mlx-paged-load")
        for worker in (self._saver, self._loader):
            weakref.finalize(self, worker.stop).atexit = False
            worker.start()

    def save(self, tokens: Tokens, sequence: PagedSequence, shortest: int) -> Saved | None:
        """A sequence that has evicted tokens is not saved: a record holds tokens without gaps."""
        if sequence.evicted:
            return None
        save = Save(self._store, self._layout, tokens, sequence, shortest)
        self._last_used = self._saver.submit(functools.partial(save.run, self._pacer))
        return self._last_used

    def wait(self, job: Job[Any]) -> None:
        if not job.is_done:
            self._pacer.hurry(job)
            self._saver.wait(job)

    def touch(self, saved: Saved) -> None:
        if saved is not self._last_used:
            store, self._last_used = self._store, saved
            self._saver.submit(lambda: store.touch(saved.result.keys if saved.result else ()))

    def shared_length(self, tokens: Tokens, nearest: NearestPrefix | None) -> int:
        """How many of the first tokens some prefix on disk has too."""
        runs = self._last_runs(self._layout.chain(tokens), nearest, len(tokens))
        return runs[-1].stop if runs else 0

    def load(
        self, operation: str, tokens: Tokens, longer_than: int, nearest: NearestPrefix | None
    ) -> Loaded | None:
        """The longest prefix on disk that fits the budget, if it is long enough."""
        manager, layout, chain = self._manager, self._layout, self._layout.chain(tokens)
        last_runs = self._last_runs(chain, nearest, longer_than)
        if not loading.may_be_longer(self._store, chain, last_runs, longer_than):
            return None
        missing: set[bytes] = set()
        # It pins the blocks that it shares, while idle prefixes give way to the others.
        pinned = (
            self._whole_blocks(nearest.sequence, nearest.shared)
            if nearest
            else manager.new_sequence()
        )
        while plan := loading.plan(self._store, layout, chain, longer_than, len(pinned), missing):
            # A last block that is pinned is shared too, although the match ends within it.
            sequence = self._whole_blocks(pinned, plan.length + manager.block_size - 1)
            try:
                loading.fill(operation, manager, layout, plan, sequence, self._store, self._loader)
            except MissingError as error:
                missing.add(error.args[0])
            except OutOfBlocksError as error:
                chain = layout.chain(tokens[: self._shorter(plan.length, error)])
            else:
                return self._loaded(plan, sequence)
        return None

    def flush(self) -> None:
        self.wait(self._saver.submit(self._store.flush))

    def close(self) -> None:
        self.flush()
        self._saver.close()
        self._loader.close()
        self._store.close()

    def _last_runs(
        self, chain: index.Chain, nearest: NearestPrefix | None, length: int
    ) -> list[index.Run]:
        """The runs from the one that holds token `length`, or from an earlier one.

        A chat has a run for each insert, and to read them all would slow every look-up.
        """
        if nearest and nearest.saved and (trail := nearest.saved.result):
            before = bisect.bisect_left(trail.run_starts, min(length, nearest.shared))
            if runs := index.walk(self._store, chain, trail.run_starts[max(before - 1, 0)]):
                return runs
        return index.walk(self._store, chain)

    def _shorter(self, length: int, refusal: OutOfBlocksError) -> int:
        """The longest length that might fit, if each token cut frees bytes in every layer."""
        excess, size = refusal.needed_bytes - refusal.max_bytes, self._manager.block_size
        block_bytes = sum(self._layout.token_bytes) * size
        if not block_bytes:
            return length - 1
        blocks = -(-length // size) - -(-excess // block_bytes)
        return max(blocks * size, 0)

    def _loaded(self, plan: loading.Plan, sequence: PagedSequence) -> Loaded:
        trail = plan.trail
        saved: Saved = Job(lambda: trail)
        saved.run()
        self.touch(saved)
        if plan.header is None:
            return Loaded(sequence, 0, 0, saved)
        has_arrays = any(array.name is not None for array in plan.header.arrays)
        return Loaded(sequence, plan.header.shortest, plan.header.length * has_arrays, saved)

    def _whole_blocks(self, source: PagedSequence, length: int) -> PagedSequence:
        """A sequence with the first blocks of the source's full layers, and nothing else."""
        sequence, full = self._manager.new_sequence(), self._layout.full
        if full is not None and not source.evicted:
            count = min(length, len(source)) // self._manager.block_size
            self._manager._ledger.share_blocks(source._key, sequence._key, full, count)
        return sequence
