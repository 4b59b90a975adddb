"""Keeps writing from slowing the steps, with which it shares cores and memory."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ..ledger import Ledger
from .chunk_file import Arrays
from .store import ChunkStore

# While steps run, each record is followed by a rest this many times as long as it took.
_REST_FACTOR = 12

# With no step for so long, the model is taken to be idle.
_IDLE_AFTER_S = 1.0


class Pacer:
    """Writes at full speed only while the model is idle, or while someone waits for the result."""

    def __init__(self, store: ChunkStore, ledger: Ledger) -> None:
        self._store, self._ledger = store, ledger
        self._awaited: Future[Any] | None = None
        self._wake = threading.Event()

    def hurry(self, awaited: Future[Any]) -> None:
        """There is no rest until that is done."""
        self._awaited = awaited
        self._wake.set()

    def put(self, key: bytes, make: Callable[[], Arrays]) -> None:
        start = time.monotonic()
        self._store.put(key, make(), wait=True)
        if self._should_rest():
            self._store.flush()
            end = start + (time.monotonic() - start) * (1 + _REST_FACTOR)
            self._wake.clear()
            while self._should_rest() and (left := end - time.monotonic()) > 0:
                self._wake.wait(min(left, _IDLE_AFTER_S))
                self._wake.clear()

    def _should_rest(self) -> bool:
        is_awaited = self._awaited is not None and not self._awaited.done()
        return not is_awaited and time.monotonic() - self._ledger.stepped_at < _IDLE_AFTER_S
