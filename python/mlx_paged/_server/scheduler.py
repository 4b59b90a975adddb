"""The generating thread: it loads models, and starts jobs in the order in which they came."""

import argparse
import collections
import contextlib
import logging
import queue
import threading
import traceback
from http import HTTPStatus
from typing import Any

import mlx.core as mx
from mlx_lm import server

from .engine import Engine
from .jobs import Job
from .unbatched import Unbatched

log = logging.getLogger("mlx_paged.serve")


class Scheduler(server.ResponseGenerator):  # type: ignore[misc]
    """mlx-lm's, with our loop in place of its own. `requests` takes jobs.

    Raises:
        ValueError: If the model named by the flags cannot be loaded.
    """

    def __init__(self, options: argparse.Namespace) -> None:
        self.engine: Engine | None = None
        self.waiting: collections.deque[Job] = collections.deque()
        self._reported: object = None
        self._is_ready, self._load_failure = threading.Event(), ""
        super().__init__(server.ModelProvider(options), prompt_cache=None)
        try:
            self._is_ready.wait()
            if self._load_failure:
                raise ValueError(self._load_failure)
        except BaseException:
            self.stop_and_join()
            raise

    def generation_available(self) -> bool:
        """Once this is False, connections give up their jobs, and that ends even a long one."""
        return not self._stop and super().generation_available()

    def _run_generate(self) -> None:
        try:
            super()._run_generate()
        finally:
            # Else MLX cleans up after `join` has returned, and aborts a process that is exiting.
            mx.clear_streams()

    def _generate(self) -> None:
        try:
            if self.cli_args.model is not None:
                self._load(server.ModelDescription("default_model", "default_model", None))
        except ValueError as error:
            self._load_failure = str(error)
            return
        finally:
            self._is_ready.set()
        while not self._stop:
            if failure := self._try_turn():
                self._recover(failure)
        self._unload()  # arrays must be destroyed on the thread that made them

    def _try_turn(self) -> str | None:
        """Returns what went wrong as text, so that no traceback holds a cache during recovery."""
        try:
            self._receive()
            self._start_waiting()
            self._report()
            if self.engine and self.engine.running:
                self.engine.step()
                self._report()
        except Exception as error:
            log.error("A step failed.\n%s", traceback.format_exc())
            return f"{type(error).__name__}: {error}"
        return None

    def _recover(self, failure: str) -> None:
        """The jobs of a failed batch go on one at a time, so that only the cause of it fails."""
        jobs = self._running()
        self._reset()
        if len(jobs) == 1:
            jobs.pop().fail(HTTPStatus.INTERNAL_SERVER_ERROR, f"Generation failed: {failure}")
        for job in reversed(jobs):
            job.was_in_failed_batch = True
            self.waiting.appendleft(job)

    def _reset(self) -> None:
        try:
            if self.engine:
                self.engine.reset()
        except Exception:
            log.error("The model will be loaded again.\n%s", traceback.format_exc())
            self.engine = None
            self.model_provider.reset()

    def _running(self) -> list[Job]:
        return list(self.engine.running.values()) if self.engine else []

    def _receive(self) -> None:
        is_idle = not self.waiting and not self._running()
        if is_idle and self.engine and self.requests.empty():
            self.engine.rest()
        arrivals = []
        with contextlib.suppress(queue.Empty):
            arrivals.append(self.requests.get(block=is_idle, timeout=0.1))
            arrivals += [self.requests.get_nowait() for _ in range(self.requests.qsize())]
        # A bad request is refused at once, unless its model is needed to tell.
        self.waiting += [job for job in arrivals if not self._is_loaded(job) or self._prepare(job)]
        if any(job.is_cancelled for job in self.waiting):
            self.waiting = collections.deque(job for job in self.waiting if not job.is_cancelled)

    def _start_waiting(self) -> None:
        while self.waiting and not self._stop:
            job = self.waiting[0]
            if not self._is_loaded(job) and self._running():
                return
            try:
                if self._prepare(job) and not self._start(job):
                    return
            except Exception as error:
                job.fail(HTTPStatus.INTERNAL_SERVER_ERROR, f"The request cannot start: {error}")
                log.error("A request cannot start.\n%s", traceback.format_exc())
            self.waiting.popleft()
            if not self._running():
                return  # that may have taken long, so see who has come or gone

    def _prepare(self, job: Job) -> bool:
        """Loads the job's model if need be. Returns False if the job was refused."""
        status = HTTPStatus.NOT_FOUND
        try:
            engine = self._load(job.args.model)
            status = HTTPStatus.BAD_REQUEST
            if not job.tokens:
                job.prepare(self, engine.vocabulary)
            engine.check_fits(job)
        except Exception as error:  # templates, tokenizers and samplers each have their own
            is_clear = isinstance(error, ValueError)
            job.fail(status, str(error) if is_clear else f"Malformed request: {error!r}")
            return False
        return True

    def _start(self, job: Job) -> bool:
        """Returns False if the job must wait."""
        assert self.engine
        if (match := self.engine.admit(job)) is None:
            return False
        if job.is_batchable:
            self.engine.start(job, match)
            return True
        self.prompt_cache: Any = Unbatched(job, match, self.engine)
        stream = mx.default_stream(mx.default_device())
        self._serve_single((self.prompt_cache, job.request, job.args), stream)
        failure = self.prompt_cache.failure
        self.prompt_cache = self._reported = match = None
        if failure:
            log.error("Generation failed: %s", failure)
            job.fail(HTTPStatus.INTERNAL_SERVER_ERROR, f"Generation failed: {failure}")
            self._reset()
        return True

    def _key(self, wanted: Any) -> tuple[str | None, ...]:
        """As the provider resolves names, which it does only while loading."""
        provider = self.model_provider
        return (
            provider._model_map.get(wanted.model, wanted.model),
            provider._adapter_map.get(wanted.model, wanted.adapter),
            provider._draft_model_map.get(wanted.draft, wanted.draft),
        )

    def _is_loaded(self, job: Job) -> bool:
        try:
            key = self._key(job.args.model)
        except TypeError:  # a draft model that is no name; loading it will say so
            return False
        return self.engine is not None and key == self.model_provider.model_key

    def _load(self, wanted: Any) -> Engine:
        """Each model, adapter and draft model gets a new engine, so no prefix can cross over."""
        key, provider = self._key(wanted), self.model_provider
        if self.engine and key == provider.model_key:
            return self.engine
        if key[0] is None:
            raise ValueError("The request must name a model: the server has no --model.")
        self._unload()
        try:
            model, _ = provider.load(wanted.model, wanted.adapter, wanted.draft)
            self.engine = Engine(model, provider.draft_model, self.cli_args)
        except Exception as error:  # the hub, the file readers and the tokenizers have their own
            raise ValueError(f"Cannot load the model {key[0]}: {error}") from None
        if layers := self.engine.handle.stock_layers:
            log.warning("%d layers keep mlx-lm's caches.", len(layers))
        return self.engine

    def _unload(self) -> None:
        engine, self.engine = self.engine, None
        if engine:
            engine.close()
        self.model_provider.reset()

    def _report(self) -> None:
        """A line whenever a request has come, started or left."""
        if self.engine and log.isEnabledFor(logging.INFO):
            state = tuple(self.engine.running), len(self.waiting)
            if state != self._reported:
                self._reported = state
                summary = self.engine.describe()
                log.info("Cache: %s; %d running, %d waiting", summary, len(state[0]), state[1])

    def _log_cache_stats(self) -> None:
        """mlx-lm's report, which `_report` replaces."""
