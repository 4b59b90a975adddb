"""The engine's public calls."""

import contextlib
import dataclasses
import math
import os
import weakref
from collections.abc import Sequence
from typing import Any, Literal, NoReturn, TypeAlias

import mlx.core as mx
from mlx_lm.generate import wired_limit

from ..._base.checks import expect_count, expect_flag
from ..._base.errors import argument_error
from ..._base.options import PoolDtype
from ..._kv.disk.folder import expect_writable
from ..._kv.eviction import Eviction
from ..._kv.manager import BlockManager
from ..._kv.prefixes import PrefixCache
from .. import _sharding
from .._handle import DEFAULTS, Handle
from . import startup
from .draft_model import DraftModel
from .intake import Intake
from .loop import Loop
from .memory import CacheMemory
from .ngrams import Ngrams
from .options import OPERATION, checked_number
from .paged_model import PagedModel
from .requests import Completion, PromptTooLongError, Request, Stats, Update
from .sample import Sample
from .scheduler import Scheduler
from .speculation import Drafter, Speculation

Prompt: TypeAlias = str | Sequence[int] | mx.array

_DRAFTS_OF_A_MODEL, _DRAFTS_OF_NGRAMS = 3, 8

# MLX keeps freed buffers for reuse, up to nearly all memory. Those of a prompt's chunks have sizes
# that seldom come again, so they are given back past a step's own needs, or past this.
_LEAST_SPARE_BUFFERS = 2**30


class Engine:
    """Generates for many requests at once, within a budget of memory.

    Make it, step it and close it on one thread. ``model`` itself is left as it is, and must
    not change meanwhile. If it is sharded, every rank must make the same calls, and
    all take the tokens that rank 0 draws.

    Args:
        model, tokenizer: From ``mlx_lm.load``. Without a tokenizer there are only tokens, no text.
        kv_cache_dtype, block_size, eviction: As in :func:`install`. On a model that is installed
            already, each defaults to what ``install`` was given. If none of these three is given,
            nor ``max_bytes``, the engine shares that model's block manager.
        max_bytes: The budget of the model's caches. Default: :class:`BlockManager`'s, less a
            step's activations and a draft model's caches.
        cache_dir: Prefixes are also written there, and outlive the process.
        cache_dir_bytes: The most that those files may hold. Default: as in :class:`PrefixCache`.
        max_prefixes: The most idle prefixes in memory.
        max_idle_bytes: Idle prefixes are dropped while the caches hold more than this.
        draft_model: A smaller model with the same tokenizer, to speculate with.
        speculate: ``"ngram"`` drafts from the context instead.
        num_draft_tokens: The most drafts in a step. Default: 3 from a draft model, 8 from n-grams.
        max_running: The most replies that are generated at once.
        max_prompts: The most prompts that one step reads from.
        prefill_step_size: The most tokens of prompts in one step.
        chunk_seconds: While others decode, a step reads prompts for about this long.
        warm_up: Compiles the model's kernels now, so that no request waits for them.

    Example:
        >>> model, tokenizer = mlx_lm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> with lm.Engine(model, tokenizer, max_bytes=500_000_000) as engine:
        ...     completions = engine.generate(["Once upon a time", "Hello"], max_tokens=4)
        >>> len(completions)
        2
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        kv_cache_dtype: PoolDtype = "auto",
        max_bytes: int | None = None,
        block_size: int = 16,
        eviction: Eviction | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_dir_bytes: int | None = None,
        max_prefixes: int | None = 1024,
        max_idle_bytes: int | None = None,
        draft_model: Any = None,
        speculate: Literal["ngram"] | None = None,
        num_draft_tokens: int | None = None,
        max_running: int = 32,
        max_prompts: int = 8,
        prefill_step_size: int = 2048,
        chunk_seconds: float = 0.5,
        warm_up: bool = True,
    ) -> None:
        _check_counts(1, max_bytes=max_bytes)
        _check_counts(0, cache_dir_bytes=cache_dir_bytes, max_prefixes=max_prefixes)
        _check_counts(0, max_idle_bytes=max_idle_bytes, num_draft_tokens=num_draft_tokens)
        max_running = expect_count(OPERATION, "max_running", max_running, least=1)
        max_prompts = expect_count(OPERATION, "max_prompts", max_prompts, least=1)
        max_chunk = expect_count(OPERATION, "prefill_step_size", prefill_step_size, least=1)
        chunk_seconds = checked_number("chunk_seconds", chunk_seconds, 0, 3600)
        warm_up = expect_flag(OPERATION, "warm_up", warm_up)
        _check_combination(model, tokenizer, draft_model, speculate, cache_dir, cache_dir_bytes)
        if cache_dir is not None:  # it is opened only after the warm-up, which can take minutes
            expect_writable(OPERATION, "cache_dir", cache_dir)

        given = {
            "kv_cache_dtype": kv_cache_dtype,
            "block_size": block_size,
            "eviction": eviction,
            "max_bytes": max_bytes,
        }
        caches = {name: value for name, value in given.items() if value != DEFAULTS[name]}
        with contextlib.ExitStack() as undo:
            self._models = [own := PagedModel("model", model, caches)]
            undo.callback(own.close)
            if draft_model is not None:
                self._models.append(PagedModel("draft_model", draft_model, caches))
                undo.callback(self._models[1].close)
            max_chunk = self._start_up(max_bytes, max_chunk, max_running, speculate, warm_up)
            for each in self._models:
                each.open_prefixes(cache_dir, cache_dir_bytes, max_prefixes)
            undo.pop_all()

        self._intake = Intake(own, tokenizer, max_chunk)
        self._memory = CacheMemory(own.runner, own.checkpoints, max_chunk, max_idle_bytes)
        self._scheduler = Scheduler[Sample](self._memory, max_running, max_prompts, max_chunk)
        speculation = None
        if speculate or draft_model is not None:
            speculation = self._speculation(num_draft_tokens, max_chunk)
        self._loop = Loop(own.runner, self._memory, self._scheduler, speculation, chunk_seconds)
        self._is_closed = False

    @property
    def handle(self) -> Handle:
        """The model's :class:`Handle`, which tells which layers are paged."""
        return self._models[0].handle

    @property
    def manager(self) -> BlockManager:
        """The block manager that holds the model's caches."""
        return self.handle.manager

    @property
    def prefixes(self) -> PrefixCache:
        """The prefix cache that keeps the tokens of earlier requests."""
        return self._models[0].checkpoints.prefixes

    @property
    def vocabulary(self) -> int:
        """How many logits the model gives for each position."""
        return self._models[0].vocabulary

    @property
    def max_prompt_length(self) -> int | None:
        """The longest prompt that the budget and the model's positions allow, if there is one."""
        return self._intake.max_prompt_length

    @property
    def stats(self) -> Stats:
        """A copy of the engine's counts, as of now."""
        scheduler = self._scheduler
        return dataclasses.replace(
            self._loop.stats,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            preemptions=scheduler.preemptions,
        )

    @property
    def has_work(self) -> bool:
        """Whether :meth:`step` has anything left to do or to report."""
        return self._loop.has_work

    def generate(self, prompts: Sequence[Prompt], **options: Any) -> list[Completion]:
        """Returns a completion for each prompt, or ``n`` for each, in order.

        ``options`` are the fields of :class:`Options`. A completion that fails has the
        ``finish_reason`` ``"error"``, and the others go on.
        """
        if isinstance(prompts, str):
            detail = "prompts must be a list, but is one string."
            raise argument_error(OPERATION, detail, TypeError)
        requests = [self.prepare(prompt, **options) for prompt in prompts]
        own = {r: [list[Update]() for _ in range(r.options.n)] for r in requests}
        others: list[Update] = []
        try:
            with wired_limit(self._models[0].runner.model):
                for request in requests:
                    self.add(request)
                for request in requests:
                    while not request.is_finished:
                        for update in self.step():
                            samples = own.get(update.request)
                            (samples[update.index] if samples else others).append(update)
        finally:
            for request in requests:
                self.cancel(request)
            self._loop.updates[:0] = others  # for the caller's own loop
        return [_completion(updates) for samples in own.values() for updates in samples]

    def prepare(self, prompt: Prompt, **options: Any) -> Request:
        """Tokenises and checks a request for :meth:`add`. Any thread may call this.

        Raises:
            PromptTooLongError: If the prompt could not be served even alone.
        """
        samples = self._intake.samples(prompt, options)
        request = samples[0].request
        request._samples, request._engine = samples, weakref.ref(self)
        return request

    def add(self, prompt: Prompt | Request, **options: Any) -> Request:
        """Queues a prompt with its :class:`Options`, or a request from :meth:`prepare`."""
        self._expect_open()
        if not isinstance(prompt, Request):
            request = self.prepare(prompt, **options)
        elif options:
            raise argument_error(OPERATION, "A request has its options from prepare.", TypeError)
        elif (request := self._own(prompt))._is_added:
            raise argument_error(OPERATION, "The request has been added already.")
        if not self.has_work and not self.manager.used_bytes:
            # With no prefix left, a caller may expect that nothing remembers the old model.
            for model in self._models:
                if model.runner.compiled:
                    model.runner.compiled.forget()
        request._is_added = True
        self._loop.add(request._samples)
        return request

    def step(self) -> list[Update]:
        """Reads a chunk of the prompts, decodes once, and returns what the requests have gained."""
        self._expect_open()
        prompt_seconds = self._loop.stats.prompt_seconds
        self._loop.step()
        has_read = self._loop.stats.prompt_seconds > prompt_seconds
        if has_read and mx.get_cache_memory() > self._spare_buffers:
            mx.clear_cache()
        updates, self._loop.updates = self._loop.updates, []
        return updates

    def cancel(self, request: Request) -> None:
        """Stops a request, so that no further update comes. Its cache becomes an idle prefix."""
        self._loop.cancel(self._own(request)._samples)
        request._samples = []
        self._loop.updates = [u for u in self._loop.updates if u.request is not request]

    def rest(self) -> None:
        """Gives back memory that only running requests needed. Call it when there is no work."""
        self._expect_open()
        self._loop.finish_passes()
        self._memory.limit_idle_bytes()
        for model in self._models:
            if model.handle.reserved_bytes > 2 * model.handle.used_bytes:
                model.handle.manager.shrink()
        mx.clear_cache()

    def close(self) -> None:
        """Cancels all requests, writes their prefixes to ``cache_dir``, and frees the caches."""
        if self._is_closed:
            return
        self._is_closed = True
        with contextlib.ExitStack() as stack:
            for model in self._models:
                stack.callback(model.close)
            self._loop.cancel(self._loop.samples)
            self._loop.finish_passes()
            self._loop.updates = []

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(f"[{OPERATION}] An engine cannot be copied or pickled.")

    def _start_up(
        self, max_bytes: int | None, max_chunk: int, max_rows: int, speculate: Any, warm_up: bool
    ) -> int:
        """Sets the budgets, and returns the longest chunk that has room."""
        own, *drafts = self._models
        ratio = sum(startup.draft_bytes_ratio(own.runner, draft.runner) for draft in drafts)
        self._spare_buffers = _LEAST_SPARE_BUFFERS
        if max_bytes is None and not own.is_borrowed:
            room = startup.divide_memory(own.runner, own.vocabulary, max_chunk, max_rows)
            max_bytes = math.ceil(room.cache_bytes / (1 + ratio))
            max_chunk = int(_sharding.least(_sharding.group_of(own.runner.model), room.max_chunk))
            self._spare_buffers = max(room.activation_bytes, _LEAST_SPARE_BUFFERS // 4)
        self._set_budgets(max_bytes, ratio)
        if warm_up:
            self._warm_up(max_chunk, speculate)
            self._set_budgets(self.manager.max_bytes, ratio)
            mx.clear_cache()
        return max_chunk

    def _set_budgets(self, max_bytes: int | None, draft_ratio: float) -> None:
        own, *drafts = self._models
        own.set_budget(max_bytes)
        for draft in drafts:
            draft.set_budget(math.ceil(self.manager.max_bytes * draft_ratio) or None)

    def _warm_up(self, max_chunk: int, speculate: Any) -> None:
        for each in self._models:
            startup.compile_kernels(each, max_chunk)
        model, draft = [*(each.runner.model for each in self._models), None][:2]
        # These are installed, so another engine runs on the same managers.
        with Engine(model, None, draft_model=draft, speculate=speculate, warm_up=False) as engine:
            for prompt, options in startup.warm_up_requests():
                with contextlib.suppress(PromptTooLongError):
                    engine.add(prompt, **options)
            while engine.has_work:
                engine.step()
        for each in self._models:
            each.handle.manager.shrink()

    def _speculation(self, most_drafts: int | None, max_chunk: int) -> Speculation:
        own, *drafts = self._models
        drafter: Drafter = DraftModel(drafts[0], own.vocabulary, max_chunk) if drafts else Ngrams()
        if most_drafts is None:
            most_drafts = _DRAFTS_OF_A_MODEL if drafts else _DRAFTS_OF_NGRAMS
        return Speculation(drafter, most_drafts, own)

    def _own(self, request: Request) -> Request:
        if not isinstance(request, Request) or request._engine() is not self:
            raise argument_error(OPERATION, "The request is not from this engine.")
        return request

    def _expect_open(self) -> None:
        if self._is_closed:
            raise argument_error(OPERATION, "The engine is closed.")


def _check_counts(least: int, **counts: int | None) -> None:
    for name, value in counts.items():
        if value is not None:
            expect_count(OPERATION, name, value, least=least)


def _check_combination(
    model: Any, tokenizer: Any, draft_model: Any, speculate: Any, cache_dir: Any, dir_bytes: Any
) -> None:
    detail = None
    if tokenizer is not None and not hasattr(tokenizer, "detokenizer"):
        detail = f"tokenizer must be from mlx_lm.load, or None, but is {type(tokenizer).__name__}."
        raise argument_error(OPERATION, detail, TypeError)
    if speculate not in (None, "ngram"):
        detail = f"speculate must be 'ngram' or None, but is {speculate!r}."
    elif speculate and draft_model is not None:
        detail = "Drafts come from either draft_model or speculate='ngram', but both are given."
    elif dir_bytes is not None and cache_dir is None:
        detail = "cache_dir_bytes needs a cache_dir."
    elif hasattr(model, "modules") and _sharding.group_of(model):
        if cache_dir is not None:
            detail = "A sharded model takes no cache_dir: its ranks could find different prefixes."
        elif speculate or draft_model is not None:
            detail = "A sharded model cannot speculate: its ranks could draft different tokens."
    if detail:
        raise argument_error(OPERATION, detail)


def _completion(updates: list[Update]) -> Completion:
    last = updates[-1]
    tokens = [token for update in updates for token in update.tokens]
    logprobs = [logprob for update in updates for logprob in update.logprobs]
    has_stop_token = last.finish_reason == "stop" and last.stop is None
    return Completion(
        "".join(update.text for update in updates),
        tokens[: len(tokens) - has_stop_token],
        sum(logprobs),
        str(last.finish_reason),
        logprobs,
        [top for update in updates for top in update.top_logprobs],
        last.request.cached_tokens,
        last.error,
    )
