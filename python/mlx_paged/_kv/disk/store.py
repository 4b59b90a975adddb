"""The store under the prefix cache's disk tier."""

import contextlib
import errno
import os
import time
import weakref
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from . import chunk_file
from .chunk_file import Arrays, DamagedError
from .folder import Folder
from .space import Space
from .worker import log
from .write_queue import WriteQueue
from .writer import QueuedChunk, Writer

_MAX_KEY_BYTES = 64


class MissingError(KeyError):
    """A chunk is not there, or is damaged. The argument is its key."""


class ChunkStore:
    """Named host arrays under a key, in files that outlive the process.

    Several processes may name one directory. Once the store is open, trouble with the disk costs a
    miss and a line in the log `mlx_paged.disk`, and raises nothing.

    Args:
        directory: It is made if need be. The store keeps to a folder of its own inside it.
        max_bytes: The most that the files may hold. None means 16 GiB, or half of the space that
            the disk has for them if that is less.
        max_queued_bytes: The most that waits in memory to be written, or one chunk if it is larger.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        max_bytes: int | None,
        max_queued_bytes: int = 256 * 2**20,
    ) -> None:
        if max_bytes is not None and max_bytes < 0:
            raise ValueError(f"[ChunkStore] max_bytes cannot be negative, but is {max_bytes}.")
        self._folder = Folder(directory)
        try:
            self._folder.make()
        except OSError as error:
            # A full disk may have room later, so it is left for the writer to report.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
        self._space = Space(self._folder, max_bytes)
        self._queue = WriteQueue(Writer(self._folder, self._space), max_queued_bytes)
        self._clock = 0
        # The times that the last touch gave to keys which were not there yet.
        self._expected: dict[bytes, int] = {}
        weakref.finalize(self, self._queue.stop).atexit = False
        self._queue.start()

    @property
    def max_bytes(self) -> int:
        return self._space.budget

    def warn_too_large(self, what: str, nbytes: int) -> None:
        self._space.warn_too_large(what, nbytes)

    def __contains__(self, key: bytes) -> bool:
        """Whether the chunk is queued or on disk. Only `get` finds out whether it is whole."""
        return key in self._queue.chunks or os.path.exists(self._folder.chunk(key))

    def put(self, key: bytes, arrays: Arrays, *, wait: bool) -> bool:
        """Queues a chunk, unless the key is there already.

        The arrays are not copied, so they must not change afterwards. Returns False if the queue is
        full and `wait` is False.
        """
        if self._queue.is_stopping:
            raise ValueError("[ChunkStore.put] The store is closed.")
        if not isinstance(key, bytes) or not 0 < len(key) <= _MAX_KEY_BYTES:
            raise ValueError(
                f"[ChunkStore.put] key must be 1 to {_MAX_KEY_BYTES} bytes, but is {key!r}."
            )
        chunk_file.expect_arrays("ChunkStore.put", arrays)
        if key in self:
            return True
        if (used_at := self._expected.get(key)) is None:
            used_at, self._expected = self._tick(1), {}
        nbytes = sum(array.nbytes for array in arrays.values())
        if is_queued := self._queue.put(QueuedChunk(key, dict(arrays), nbytes, used_at), wait):
            self._expected.pop(key, None)
        return is_queued

    def get(self, key: bytes) -> Arrays | None:
        """The arrays that were put, which the caller must not change, or None.

        A damaged file is removed, so that its key can be put again. This does not count as a use.
        """
        if chunk := self._queue.chunks.get(key):
            return dict(chunk.arrays)
        try:
            return chunk_file.read(self._folder.chunk(key), key)
        except (DamagedError, OSError) as error:
            self._report(key, error)
        return None

    def __getitem__(self, key: bytes) -> Arrays:
        if (arrays := self.get(key)) is None:
            raise MissingError(key)
        return arrays

    def stream(self, key: bytes, sizes: list[int]) -> Iterator[NDArray[np.uint8]]:
        """A chunk that is one array of bytes, in pieces. Each is valid until the next.

        Raises:
            MissingError: As late as after the last piece, so trust none of them before the end.
        """
        if chunk := self._queue.chunks.get(key):
            (array,) = chunk.arrays.values()
            yield from np.split(array, np.cumsum(sizes[:-1]))
            return
        try:
            yield from chunk_file.stream(self._folder.chunk(key), key, sizes)
        except (DamagedError, OSError) as error:
            self._report(key, error)
            raise MissingError(key) from None

    def discard(self, keys: Iterable[bytes]) -> None:
        """Removes the files of these keys, so that they can be put again."""
        for key in keys:
            with contextlib.suppress(OSError):
                os.unlink(self._folder.chunk(key))
        self._space.needs_scan = True

    def touch(self, keys: Iterable[bytes]) -> None:
        """Marks chunks as used, so that earlier ones in the list outlive later ones.

        That also holds for those of the keys that are put next. So touch a chain before putting
        it: if it exceeds the budget, its start then stays and its end is not written.
        """
        keys = list(dict.fromkeys(keys))
        newest = self._tick(len(keys))
        self._expected = {}
        for index, key in enumerate(keys):
            used_at = newest - index
            if chunk := self._queue.chunks.get(key):
                chunk.used_at = used_at
            try:
                os.utime(self._folder.chunk(key), ns=(used_at, used_at))
            except OSError:
                if not chunk:
                    self._expected[key] = used_at

    def flush(self) -> None:
        """Returns when all that was put is on disk, or has been given up."""
        self._queue.flush()

    def close(self) -> None:
        """Flushes, and ends the thread. A store that is left open flushes when Python exits."""
        self._queue.close()

    def _report(self, key: bytes, error: Exception) -> None:
        if not isinstance(error, FileNotFoundError):
            log.warning("Could not read %s: %s", self._folder.chunk(key), error)
        # Other errors, such as too many open files, say nothing against this file.
        if not isinstance(error, OSError) or error.errno in (errno.EIO, errno.EACCES):
            self.discard([key])

    def _tick(self, count: int) -> int:
        """The last of `count` consecutive times, which follow all that were given out before."""
        self._clock = max(time.time_ns(), self._clock + count)
        return self._clock
