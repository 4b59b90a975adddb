"""Carries items from the generating thread to the event loop.

The two share Python's lock, so each write to a socket is time taken from the next step. Steps that
are quicker than `_INTERVAL` are therefore delivered together, and a stream gets one write for them.
"""

import asyncio
import collections
import contextlib
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

Item = TypeVar("Item")

_INTERVAL = 0.02


class Mailbox(Generic[Item]):
    def __init__(self, loop: asyncio.AbstractEventLoop, receive: Callable[[Item], None]) -> None:
        self._loop, self._receive = loop, receive
        self._items: collections.deque[Item] = collections.deque()
        self._timer: asyncio.TimerHandle | None = None
        # Whether the event loop will look again without being woken.
        self._is_due = False

    def post(self, items: Iterable[Item], is_urgent: bool) -> None:
        self._items.extend(items)
        if is_urgent or not self._is_due:
            self._is_due = True
            with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody listens
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        if self._timer:
            self._timer.cancel()
        # Cleared before the look, so that an item is either seen now or wakes the loop.
        self._is_due = False
        if count := len(self._items):
            self._is_due = True
            self._timer = self._loop.call_later(_INTERVAL, self._deliver)
        for _ in range(count):
            self._receive(self._items.popleft())
