"""The prefix cache's public calls."""

import contextlib
import itertools
import os
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

import mlx.core as mx

from ..._base.checks import expect_array, expect_count, outside_tracing
from ..._base.errors import argument_error
from ..budget import OutOfBlocksError
from ..disk.folder import expect_writable
from ..disk.tier import DiskTier, NearestPrefix
from ..manager import BlockManager
from ..sequence import PagedSequence
from ..states import Bundle, handles
from ..tokens import CHECKPOINT_INTERVAL, Tokens, TokensLike, as_tokens
from . import retention, trie
from .trie import Entry, Path

# In the next turn, a chat template may rewrite so many tokens at the end of a prompt.
_REWRITTEN_TOKENS = 8


class PrefixMatch(NamedTuple):
    """What :meth:`PrefixCache.find` returns.

    Attributes:
        sequence: As from :meth:`PrefixCache.match`.
        arrays: The caller's own, as they were inserted. Empty if there are none.
        excess: The tokens that ``arrays`` hold beyond ``len(sequence)``, for the caller to trim.
    """

    sequence: PagedSequence
    arrays: dict[str, mx.array]
    excess: int


class PrefixCache:
    """Keeps sequences by their tokens, so that no prompt is read twice.

    They count in the manager's budget, and are dropped when it lacks room. Use the cache on the
    thread that runs steps, between steps: a call that loads from disk or makes room ends the step.

    Args:
        manager: The sequences are from this one.
        directory: Prefixes are also written there, in the background, and outlive the process.
        max_disk_bytes: The most that the files may hold. Default: 16 GiB, or half of the disk's
            free space if that is less.
        namespace: Identifies the model, and anything else that keys and values depend on besides
            the tokens. Files of another namespace match nothing.
        max_prefixes: The most prefixes that stay in memory. Default: no limit.
        max_bytes: The most bytes that those hold. Default: whatever the manager has to spare.

    Example:
        >>> manager = mp.BlockManager([mp.LayerSpec(2, 64, dtype=mx.float32)], max_bytes=2**20)
        >>> prefixes, sequence = mp.PrefixCache(manager), manager.new_sequence()
        >>> manager.append([sequence], 4).write(0, *mx.random.normal((2, 4, 2, 64)))
        >>> prefixes.insert([5, 6, 7, 8], sequence)
        >>> len(prefixes.match([5, 6, 7, 9, 9]))  # these tokens need not be computed again
        3
    """

    def __init__(
        self,
        manager: BlockManager,
        *,
        directory: str | os.PathLike[str] | None = None,
        max_disk_bytes: int | None = None,
        namespace: str = "",
        max_prefixes: int | None = None,
        max_bytes: int | None = None,
    ) -> None:
        operation = "PrefixCache"
        _expect_type(operation, "manager", manager, BlockManager)
        _expect_type(operation, "namespace", namespace, str)
        self._manager, self._ledger = manager, manager._ledger
        self._max_prefixes = _limit("max_prefixes", max_prefixes)
        self._max_bytes = _limit("max_bytes", max_bytes)
        max_disk_bytes = _limit("max_disk_bytes", max_disk_bytes)
        self._disk: DiskTier | None = None
        if directory is not None:
            expect_writable(operation, "directory", directory)
            self._disk = DiskTier(manager, directory, max_disk_bytes, namespace)
        self._root = trie.EMPTY
        self._clock = itertools.count()
        self._owner = object()  # not `self`, so that dropping the cache frees its sequences
        self._needs_checkpoints = bool(manager.states) or any(s.window for s in manager.layers)
        self._is_closed = False
        manager._budget.prefix_caches.add(self)

    def __len__(self) -> int:
        """The prefixes in memory."""
        return self._root.size

    def __bool__(self) -> bool:
        return True

    @property
    def nbytes(self) -> int:
        """What the prefixes in memory hold, whether or not running sequences share it."""
        return self._ledger.bytes_of(self._ledger.held_by(self._owner))

    def insert(
        self,
        tokens: TokensLike,
        sequence: PagedSequence,
        *,
        arrays: Mapping[str, mx.array] | None = None,
        arrays_max_trim: int = 0,
    ) -> None:
        """Keeps a fork of the sequence, so the caller may free or extend its own.

        Write every layer of its latest step first, and assign its states.

        Args:
            tokens: All the tokens that the sequence holds. They may be any int64.
            arrays: Whatever else the caller needs to go on from here. They are copied, and count
                in the budget. If they find no room, nothing is kept.
            arrays_max_trim: How many tokens the caller can take off ``arrays``.
        """
        operation = self._begin("PrefixCache.insert")
        tokens = as_tokens(operation, tokens)
        self._check_sequence(operation, tokens, sequence)
        arrays_max_trim = expect_count(operation, "arrays_max_trim", arrays_max_trim, least=0)
        bundle = _bundle(operation, {} if arrays is None else arrays)
        if not len(tokens):
            return
        if (same := trie.entry_at(self._root, tokens)) and same.is_being_saved:
            if not bundle and not same.arrays_length:
                same.used_at = next(self._clock)
                return
            self._wait_for(same)
        fork = sequence.fork()
        if bundle:
            with contextlib.suppress(OutOfBlocksError):
                self._manager._budget.set_arrays(operation, fork._key, bundle)
        if (holding := fork._holding(operation)).arrays is not bundle:
            return
        if holding.writes:
            # Left lazy, the writes would hold their inputs, and be lost to any other thread.
            self._ledger.flush()
            mx.async_eval(holding.writes.results)  # type: ignore[no-untyped-call]
        for each in holding.bundles:
            each.compact()
        max_trim = min(fork.max_trim, arrays_max_trim) if bundle else fork.max_trim
        shortest = len(tokens) - max_trim
        self._needs_checkpoints |= shortest > 0
        entry = self._add(tokens, fork, shortest, len(tokens) if bundle else 0)
        if self._disk:
            entry.saved = self._disk.save(tokens, fork, shortest)
        if self._disk and shortest:
            # Saving marks its ancestors' keys and values as used, but not their checkpoints.
            self._touch_on_disk(retention.landmarks(trie.walk(self._root, tokens)[0]))
        self._enforce_limits(tokens, entry)

    def match(self, tokens: TokensLike) -> PagedSequence:
        """A new sequence that holds the longest prefix of ``tokens`` from which it can go on.

        It may be empty, or hold them all. Leave out a prompt's last token if you need its logits.
        """
        return self._find("PrefixCache.match", tokens).sequence

    def find(self, tokens: TokensLike) -> PrefixMatch:
        """:meth:`match`, with the arrays that the prefix was inserted with."""
        return self._find("PrefixCache.find", tokens)

    def suggest_checkpoints(
        self, tokens: TokensLike, start: int = 0, *, always: bool = False
    ) -> list[int]:
        """The lengths at which to :meth:`insert`, while reading a prompt from ``start`` on.

        They are where the prompt begins to differ from earlier ones, just before its end, and every
        few thousand tokens. The list is empty for a model whose cache can be cut at any token. Pass
        ``always`` if your own arrays cannot be trimmed, which the cache learns only from an insert.
        """
        operation = self._begin("PrefixCache.suggest_checkpoints")
        tokens = as_tokens(operation, tokens)
        start = expect_count(operation, "start", start, least=0)
        if not (always or self._needs_checkpoints):
            return []
        path, seen = trie.walk(self._root, tokens)
        if self._disk:
            seen = max(seen, self._disk.shared_length(tokens, _nearest(path, seen)))
        near_end = len(tokens) - _REWRITTEN_TOKENS
        lengths = {seen, near_end, *range(0, near_end, CHECKPOINT_INTERVAL)}
        return sorted(length for length in lengths if start < length < len(tokens))

    def evict(self) -> bool:
        """Drops from memory the least useful prefix. Returns False if there is none."""
        if not len(self):
            return False
        # Dropping a prefix that running sequences hold anyway would free nothing.
        self._drop(
            retention.least_valuable(
                self._root, lambda entry: self._ledger.is_in_use(entry.sequence._key)
            )
        )
        return True

    def clear(self) -> None:
        """Drops every prefix from memory. Those on disk stay."""
        entries = [entry for _, entry in trie.Parents(self._root).entries()]
        for entry in entries:
            self._wait_for(entry)
        self._root = trie.EMPTY
        for entry in entries:
            entry.sequence.free()

    def flush(self) -> None:
        """Returns when all that was inserted is on disk."""
        if self._disk and not self._is_closed:
            self._disk.flush()

    def close(self) -> None:
        """Flushes, and frees the prefixes in memory. Closing twice is harmless."""
        self._is_closed = True
        self.clear()
        if self._disk:
            self._disk.close()

    def __enter__(self) -> "PrefixCache":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("[PrefixCache] A cache cannot be copied or pickled. Give it a directory.")

    def _begin(self, operation: str) -> str:
        if self._is_closed:
            raise ValueError(f"[{operation}] The cache is closed.")
        outside_tracing(operation)
        self._ledger.claim()
        return operation

    def _check_sequence(self, operation: str, tokens: Tokens, sequence: PagedSequence) -> None:
        if not isinstance(sequence, PagedSequence) or sequence._manager is not self._manager:
            raise ValueError(f"[{operation}] sequence is not from this cache's manager.")
        holding = sequence._holding(operation)
        if len(tokens) != holding.length:
            raise ValueError(
                f"[{operation}] tokens must be all {holding.length} of the sequence, but there are "
                f"{len(tokens)}."
            )
        self._ledger.flush()
        # In memory alone, a step with no writes at all is let through, for tests of a scheduler.
        is_begun = holding.writes is not None and bool(holding.writes.results)
        if (self._disk or is_begun) and not self._ledger.is_written(holding):
            raise ValueError(
                f"[{operation}] The sequence's latest step has not been written in every layer, so "
                "other tokens would be kept in its place."
            )

    def _find(self, operation: str, given: TokensLike) -> PrefixMatch:
        tokens = as_tokens(self._begin(operation), given)
        path, shared = trie.walk(self._root, tokens)
        length, entry = trie.longest_resumable(path, shared)
        if self._disk and length < len(tokens):
            if loaded := self._disk.load(operation, tokens, length, _nearest(path, shared)):
                sequence, shortest, arrays_length, saved = loaded
                match = _match(sequence, len(sequence), arrays_length)
                tokens = tokens[: len(sequence)]
                entry = self._add(tokens, sequence, shortest, arrays_length)
                entry.saved = saved
                self._enforce_limits(tokens, entry)
                return match
            # A load that failed may have made the entry give way.
            length, entry = trie.longest_resumable(*trie.walk(self._root, tokens))
        if entry is None:
            return PrefixMatch(self._manager.new_sequence(), {}, 0)
        entry.used_at = next(self._clock)
        self._touch_on_disk([entry])
        return _match(entry.sequence, length, entry.arrays_length)

    def _touch_on_disk(self, entries: list[Entry]) -> None:
        for entry in entries:
            if self._disk and entry.saved:
                self._disk.touch(entry.saved)

    def _add(
        self, tokens: Tokens, sequence: PagedSequence, shortest: int, arrays_length: int
    ) -> Entry:
        """Makes the sequence idle, replacing one of the same tokens. Then `_enforce_limits`."""
        now = next(self._clock)
        entry = Entry(sequence, shortest, arrays_length, now, now)
        same = trie.entry_at(self._root, tokens)
        self._ledger.amend(sequence._key, owner=self._owner, writes=None)
        self._root = trie.with_entry(self._root, tokens, entry)
        if same:
            same.sequence.free()
        return entry

    def _enforce_limits(self, tokens: Tokens, entry: Entry) -> None:
        path, _ = trie.walk(self._root, tokens)
        too_large = self._max_bytes is not None and (
            self._ledger.own_bytes(entry.sequence._key) > self._max_bytes
        )
        if too_large:
            self._drop(path)
            return
        # Paged blocks are shared with an ancestor, but the caller's arrays would be held twice.
        for node in path[:-1]:
            old = node.entry
            if old and old.arrays_length and entry.shortest <= node.end and not old.is_being_saved:
                self._drop(trie.walk(self._root, tokens[: node.end])[0])
        while self._max_prefixes is not None and len(self) > self._max_prefixes:
            self._drop(retention.oldest_covered(self._root) or self._victim_beside(entry))
        while self._max_bytes is not None and self.nbytes > self._max_bytes:
            self._drop(self._victim_beside(entry))

    def _victim_beside(self, newest: Entry) -> Path:
        """The next prefix to drop. `newest` is chosen only if its path has no other."""
        path = retention.least_valuable(self._root, lambda _: False)
        others = [at for at, node in enumerate(path) if node.entry not in (None, newest)]
        return path[: others[-1] + 1] if others else path

    def _drop(self, path: Path) -> None:
        entry = path[-1].entry
        assert entry
        self._wait_for(entry)
        self._root = trie.without_entry(path)
        entry.sequence.free()

    def _wait_for(self, entry: Entry) -> None:
        """Its blocks are needed until they have been copied out for the disk."""
        if self._disk and entry.saved:
            self._disk.wait(entry.saved)


def _nearest(path: Path, shared: int) -> NearestPrefix | None:
    """The closest prefix in memory. A load can share its blocks, even without a checkpoint."""
    entry = path[-1].best if shared else None
    return NearestPrefix(entry.sequence, entry.saved, shared) if entry else None


def _match(sequence: PagedSequence, length: int, arrays_length: int) -> PrefixMatch:
    own = sequence._holding("PrefixCache.match").arrays
    if own is None:
        return PrefixMatch(sequence._prefix(length), {}, 0)
    arrays = dict(zip(own.names, handles(own.arrays), strict=True))
    return PrefixMatch(sequence._prefix(length), arrays, arrays_length - length)


def _bundle(operation: str, arrays: Mapping[str, mx.array]) -> Bundle | None:
    if not isinstance(arrays, Mapping) or not all(isinstance(name, str) for name in arrays):
        raise argument_error(operation, "arrays must be a dict with strings as keys.", TypeError)
    values = [expect_array(operation, f"arrays[{name!r}]", arrays[name]) for name in arrays]
    return Bundle(sum(v.nbytes for v in values), values, names=list(arrays)) if values else None


def _expect_type(operation: str, name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        detail = f"{name} must be a {kind.__name__}, but is {type(value).__name__}."
        raise argument_error(operation, detail, TypeError)


def _limit(name: str, value: int | None) -> int | None:
    return None if value is None else expect_count("PrefixCache", name, value, least=0)
