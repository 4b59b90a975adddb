"""Chunks that wait to be written, and the thread that writes them.

Callers share no lock with that thread, since a KeyboardInterrupt could leave one held. Each of
their changes is one operation on a dict or a SimpleQueue, which Python makes atomic.
"""

import atexit
import os
import queue
import threading

from .writer import Chunk, Writer

# Small chunks cost more in time and bookkeeping than their bytes tell.
_MAX_CHUNKS = 4096
_POLL_S = 0.1


class WriteQueue:
    def __init__(self, writer: Writer, max_bytes: int) -> None:
        self._writer, self._max_bytes = writer, max_bytes
        # Oldest first. A chunk stays here until its file is in place.
        self.chunks: dict[bytes, Chunk] = {}
        # Each item wakes the thread. It releases a lock once it has written all that came before.
        self._requests: queue.SimpleQueue[threading.Lock | None] = queue.SimpleQueue()
        self._pid = os.getpid()
        # Python waits for any thread but a daemon, and this one ends only when it is told to.
        self._thread = threading.Thread(target=self._run, name="mlx-paged-disk", daemon=True)
        self.is_stopping = self._has_stopped = False

    def start(self) -> None:
        self._thread.start()
        atexit.register(self.flush)

    def put(self, chunk: Chunk, wait: bool) -> bool:
        while self._is_running():
            if self._has_room(chunk):
                self.chunks.setdefault(chunk.key, chunk)
                self._requests.put(None)
                return True
            if not wait:
                self._requests.put(None)  # An interrupted put may not have woken the thread.
                break
            self.flush()
        return False

    def flush(self) -> None:
        done = threading.Lock()
        done.acquire()
        self._requests.put(done)
        while self._is_running() and not done.acquire(timeout=_POLL_S):
            pass

    def stop(self) -> None:
        """The thread ends once it has written what is queued."""
        self.is_stopping = True
        self._requests.put(None)

    def close(self) -> None:
        # An interrupted join can leave a thread marked as ended, so the long wait is in flush.
        self.flush()
        self.stop()
        if self._is_running():
            self._thread.join()

    def _is_running(self) -> bool:
        """A forked process has no thread to wait for."""
        return not self._has_stopped and self._pid == os.getpid()

    def _has_room(self, chunk: Chunk) -> bool:
        """An empty queue takes a chunk of any size."""
        sizes = [queued.nbytes for queued in self.chunks.copy().values()]
        return not sizes or (
            len(sizes) < _MAX_CHUNKS and sum(sizes) + chunk.nbytes <= self._max_bytes
        )

    def _run(self) -> None:
        try:
            self._writer.tidy()
            is_last_round = False
            while not is_last_round:
                done = self._requests.get()
                is_last_round = self.is_stopping
                # Only the keys are listed, so that each chunk's memory goes once it is written.
                for key in list(self.chunks):
                    self._writer.write(self.chunks[key])
                    del self.chunks[key]
                if done:
                    done.release()
        finally:
            self._has_stopped = True
            atexit.unregister(self.flush)
