"""Keeps a folder within its budget, by removing the chunks that were least recently used.

The files are the index: a chunk's modification time is the time of its last use. All that
processes share besides is a count of the bytes, which any of them can rebuild.
"""

import contextlib
import heapq
import shutil
import struct
import time
from collections.abc import Iterator

import filelock

from .folder import Folder, open_private
from .worker import log

DEFAULT_MAX_BYTES = 16 * 2**30

# Only a process that was suspended holds the lock for so long.
_LOCK_TIMEOUT_S = 10
# A time further ahead than this was set by a wrong clock, and must not keep its chunk for ever.
_CLOCK_SLACK_NS = 60 * 10**9
# The count and its complement, so that damage shows.
_USAGE = struct.Struct("<qq")


class Space:
    """One thread uses it, inside `locked`.

    The count rises before a file is made and falls after one is removed. So a crash can leave it
    too high, until the next scan, but never too low.
    """

    def __init__(self, folder: Folder, max_bytes: int | None) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        self._lock = filelock.FileLock(folder.lock, timeout=_LOCK_TIMEOUT_S, mode=0o600)
        self.budget = DEFAULT_MAX_BYTES if max_bytes is None else max_bytes
        self._used = self._scanned_at = 0
        # A heap of (time of use, name) as of the last scan. Whatever was written or used since
        # is newer than all of these, so one scan serves until each of them is gone or used again.
        self._oldest: list[tuple[int, str]] = []
        # Any thread may set this, if it has removed a file.
        self.needs_scan = True
        self._has_warned = False

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self._folder.make()
        with self._lock.acquire(poll_interval=0.002):
            if self.needs_scan or not self._read_usage():
                self._scan()
            yield

    def warn_too_large(self, what: str, nbytes: int) -> None:
        """Only once, since the budget stays as it is and every request would repeat it.

        Any thread may call this.
        """
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                f"A {what} is not kept on disk, since its {nbytes:,} bytes exceed the budget: "
                f"max_disk_bytes is {self.budget:,}."
            )

    def reserve(self, nbytes: int, used_at: int) -> bool:
        """Makes room for a file, unless that would remove a chunk that was used after it."""
        if _USAGE.size + nbytes > self.budget and nbytes:
            self.warn_too_large("chunk", _USAGE.size + nbytes)
            return False
        has_scanned = False
        while self._used + nbytes > self.budget:
            if not self._oldest and not has_scanned:
                self._scan()
                has_scanned = True
            elif not self._oldest or self._oldest[0][0] > used_at:
                return False
            else:
                self._remove_if_unused(*heapq.heappop(self._oldest))
        self._write_usage(self._used + nbytes)
        return True

    def release(self, nbytes: int) -> None:
        self._write_usage(self._used - nbytes)

    def add(self, name: str, used_at: int) -> None:
        """Notes a new chunk, whose last use may lie before the last scan since it was queued."""
        if used_at <= self._scanned_at:
            heapq.heappush(self._oldest, (used_at, name))

    def _remove_if_unused(self, used_at: int, name: str) -> None:
        path = self._folder.path / name
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            if _time_of_use(status.st_mtime_ns) <= used_at:
                path.unlink()
                self.release(status.st_size)

    def _scan(self) -> None:
        self.needs_scan = True
        self._scanned_at = time.time_ns()
        used, oldest = _USAGE.size, []
        for name, status in self._folder.files():
            if not self._folder.is_draft(name):
                oldest.append((_time_of_use(status.st_mtime_ns), name))
            elif self._folder.remove_if_abandoned(name):
                continue
            used += status.st_size
        heapq.heapify(oldest)
        self._oldest = oldest
        if self._max_bytes is None:
            available = used + shutil.disk_usage(self._folder.path).free
            self.budget = min(DEFAULT_MAX_BYTES, available // 2)
        self._write_usage(used)
        self.needs_scan = False

    def _read_usage(self) -> bool:
        try:
            self._used, complement = _USAGE.unpack(self._folder.usage.read_bytes())
        except (FileNotFoundError, struct.error):
            return False
        return bool(self._used == ~complement and self._used >= _USAGE.size)

    def _write_usage(self, used: int) -> None:
        self._used = used
        # It is written in place, which needs no new block on most disks that are full.
        with open(self._folder.usage, "r+b", buffering=0, opener=open_private) as file:
            file.write(_USAGE.pack(used, ~used))
            file.truncate()


def _time_of_use(mtime_ns: int) -> int:
    return mtime_ns if mtime_ns < time.time_ns() + _CLOCK_SLACK_NS else 0
