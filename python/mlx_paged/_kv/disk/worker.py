"""A background thread that runs jobs in order.

Callers share no lock with it, since a KeyboardInterrupt could leave one held. That rules out the
standard library's executors, futures and events. Each change that a caller makes is one operation
on a SimpleQueue, which Python makes atomic.
"""

import atexit
import logging
import os
import queue
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

log = logging.getLogger("mlx_paged.disk")

Result = TypeVar("Result")

_POLL_S = 0.1


class Job(Generic[Result]):
    """Its result is None until it is done, and stays so if it fails."""

    def __init__(self, work: Callable[[], Result]) -> None:
        self._work: Callable[[], Result] | None = work
        self.result: Result | None = None
        # Only the worker releases it, once, so a waiter that is interrupted blocks nobody.
        self.finished = threading.Lock()
        self.finished.acquire()

    @property
    def is_done(self) -> bool:
        return self._work is None

    def run(self) -> None:
        assert self._work
        try:
            self.result = self._work()
        except Exception:
            log.exception("Work for the disk failed.")
        finally:
            self._work = None
            self.finished.release()


class Worker:
    """One that is left open finishes its jobs when Python exits."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._pid = os.getpid()
        # Python waits for any thread but a daemon, and this one ends only when it is told to.
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._has_stopped = False

    @property
    def is_running(self) -> bool:
        """A forked process has no thread to wait for."""
        return not self._has_stopped and self._pid == os.getpid()

    def start(self) -> None:
        self._thread.start()
        atexit.register(self.flush)

    def submit(self, work: Callable[[], Result]) -> Job[Result]:
        job = Job(work)
        self._jobs.put(job.run)
        return job

    def wait(self, job: Job[Result]) -> None:
        while self.is_running and not job.is_done:
            job.finished.acquire(timeout=_POLL_S)

    def flush(self) -> None:
        self.wait(self.submit(lambda: None))

    def stop(self) -> None:
        """The thread ends once it has run the jobs so far."""
        self._jobs.put(None)

    def close(self) -> None:
        # An interrupted join can leave a thread marked as ended, so the long wait is in flush.
        self.flush()
        self.stop()
        if self.is_running:
            self._thread.join()

    def _run(self) -> None:
        try:
            while run := self._jobs.get():
                run()
        finally:
            self._has_stopped = True
            atexit.unregister(self.flush)
