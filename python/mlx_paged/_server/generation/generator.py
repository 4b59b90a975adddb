"""The generating thread. It alone loads models and steps the engine; others send it commands."""

import collections
import concurrent.futures
import contextlib
import functools
import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from ... import lm
from ..._base.sizes import readable_size
from ...lm._loading import LoadError
from ..errors import RequestError, generation_failed, log, model_not_found
from ..settings import Settings
from . import ranks
from .catalog import Source
from .mailbox import Mailbox
from .model import LoadedModel
from .submission import Submission

# Pools shrink only after this long, since an agent's next request often comes at once.
_REST_AFTER_SECONDS = 0.25
_LOG_SECONDS = 1.0

# The running totals among `engine.stats`.
TOTALS = {
    "requests": "Requests that have started",
    "prefix_hits": "Requests that found a prefix in the cache",
    "cached_tokens": "Prompt tokens that were found in the cache",
    "prompt_tokens": "Prompt tokens that were computed, again after a preemption too",
    "prompt_seconds": "Time spent on prompts",
    "generated_tokens": "Tokens generated",
    "decode_passes": "Forward passes over the decoding requests",
    "drafted_tokens": "Tokens drafted for speculation",
    "accepted_tokens": "Drafted tokens that were accepted",
    "preemptions": "Times that a running request gave up its blocks",
}


class Failure(NamedTuple):
    """Ends a request that the engine will say no more about."""

    request: lm.Request
    error: RequestError


class Generator:
    """`on_exit` is called as the thread ends, also if another rank or a fault has ended it."""

    def __init__(
        self,
        settings: Settings,
        mailbox: Mailbox[lm.Update | Failure],
        group: mx.distributed.Group | None,
        on_exit: Callable[[], None],
    ) -> None:
        self._settings, self._mailbox, self._on_exit = settings, mailbox, on_exit
        self._group, self._leader = group, ranks.Leader(group) if group else None
        self.model: LoadedModel | None = None
        # The engines' statistics of models that have been unloaded.
        self.past_totals: collections.Counter[str] = collections.Counter()
        self.has_failed = False
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        # Those in the engine, and those of them that have no token yet.
        self._requests: set[lm.Request] = set()
        self._unanswered: set[lm.Request] = set()
        self._is_stopping = False
        self._rest_time: float | None = None
        self._logged: object = None
        self._log_time = 0.0
        self._thread = threading.Thread(target=self._run, name="generator")
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive() and not self._is_stopping

    def load(self, source: Source) -> concurrent.futures.Future[LoadedModel]:
        """Replaces the model, which must have no requests."""
        result: concurrent.futures.Future[LoadedModel] = concurrent.futures.Future()
        result.set_running_or_notify_cancel()
        self._commands.put(functools.partial(self._load, source, result))
        return result

    def add(self, model: LoadedModel, submission: Submission) -> None:
        self._commands.put(functools.partial(self._add, model, submission))

    def cancel(self, request: lm.Request) -> None:
        self._commands.put(functools.partial(self._cancel, request))

    def close(self) -> None:
        """Returns when the disk cache is flushed."""
        self._is_stopping = True
        self._commands.put(lambda: None)
        self._thread.join()

    def _run(self) -> None:
        try:
            while self._run_once():
                pass
            self._unload()
        except Exception:
            log.exception("The generating thread has failed.")
            self.has_failed = True
        finally:
            self._is_stopping = True
            self._on_exit()
            # Else MLX cleans up after `join` has returned, and aborts a process that is exiting.
            mx.clear_streams()

    def _run_once(self) -> bool:
        """Runs the commands that have come, and takes a step. Returns whether to go on."""
        try:
            self._run_commands()
            if self._leader and self.model:
                if self._leader.send(self._is_stopping):
                    return False
            elif self._is_stopping:
                return False
            if self.model:
                self._step(self.model.engine)
        except Exception as error:
            if not self._leader:
                log.exception("The engine has failed. The next request loads the model again.")
                # Before its clients are told, or one that retries at once would get it again.
                with contextlib.suppress(Exception):
                    self._unload()
            self._fail(list(self._requests), generation_failed(error))
            if self._leader:
                raise  # the ranks are no longer in step
        return True

    def _run_commands(self) -> None:
        timeout: float | None = None
        if self._is_stopping or (self.model and self.model.engine.has_work):
            timeout = 0
        elif self._leader:
            timeout = ranks.IDLE_SECONDS
        elif self._rest_time is not None:
            timeout = _REST_AFTER_SECONDS
        if timeout != 0:
            with contextlib.suppress(queue.Empty):
                self._commands.get(timeout=timeout)()
        for _ in range(self._commands.qsize()):
            self._commands.get()()
        if self.model and self._rest_time and time.monotonic() > self._rest_time:
            self._rest_time = None
            if self._leader:
                self._leader.rest()
            self.model.engine.rest()

    def _step(self, engine: lm.Engine) -> None:
        if engine.has_work and (updates := engine.step()):
            is_urgent = False
            for update in updates:
                request = update.request
                if update.finish_reason or (update.tokens and request in self._unanswered):
                    is_urgent = True
                    self._unanswered.discard(request)
                    if request.is_finished:
                        self._forget(request)
            self._mailbox.post(updates, is_urgent)
        if log.isEnabledFor(logging.INFO):
            self._log_state(engine)

    def _add(self, model: LoadedModel, submission: Submission) -> None:
        request = submission.request
        try:
            model.engine.add(request)
        except Exception as error:
            self._fail([request], generation_failed(error))
            return
        self._requests.add(request)
        self._unanswered.add(request)
        self._rest_time = None
        if self._leader:
            self._leader.add(submission)

    def _cancel(self, request: lm.Request) -> None:
        if self.model and request in self._requests:
            self._forget(request)
            if self._leader:
                self._leader.cancel(request)
            self.model.engine.cancel(request)

    def _forget(self, request: lm.Request) -> None:
        self._requests.discard(request)
        self._unanswered.discard(request)
        if self.model and not self._requests:
            self._rest_time = time.monotonic() + _REST_AFTER_SECONDS

    def _fail(self, requests: list[lm.Request], error: RequestError) -> None:
        for request in requests:
            self._forget(request)
        self._mailbox.post([Failure(request, error) for request in requests], is_urgent=True)

    def _load(self, source: Source, result: concurrent.futures.Future[LoadedModel]) -> None:
        model = None
        try:
            model = LoadedModel(source, self._settings, self._group)
            self._unload()
            model.start()
        except Exception as error:  # the engine may also refuse its options for this model
            if model:
                model.close()
            role = error.role if isinstance(error, LoadError) else "model"
            result.set_exception(model_not_found(self._settings.with_flags(error), role))
        else:
            log.info("Loaded %s", source.model)
            self.model = model
            result.set_result(model)

    def _unload(self) -> None:
        model, self.model, self._rest_time = self.model, None, None
        if model:
            stats = model.engine.stats
            self.past_totals.update({name: getattr(stats, name) for name in TOTALS})
            model.close()

    def _log_state(self, engine: lm.Engine) -> None:
        """A line when requests have come, started or left, but not for each one of a burst."""
        stats = engine.stats
        state = stats.running, stats.waiting, stats.requests
        if state == self._logged or (self._requests and time.monotonic() < self._log_time):
            return
        self._logged, self._log_time = state, time.monotonic() + _LOG_SECONDS
        manager, usage = engine.manager, engine.manager.usage
        log.info(
            f"Cache: {usage.blocks} blocks in use ({readable_size(manager.used_bytes)} of "
            f"{readable_size(manager.max_bytes)}), {usage.idle_blocks} of them idle; "
            f"prefix hits {stats.prefix_hits} of {stats.requests}, {stats.cached_tokens} tokens; "
            f"{stats.running} running, {stats.waiting} waiting"
        )
