"""One model's running jobs, and the budget that they share.

A `BatchGenerator` cannot go on after it runs out of blocks in a prompt. So a job starts only if
the blocks in use, with all that the running jobs may still add, fit the budget. Idle prefixes
live in what is left, and give way when a step needs their room.
"""

import argparse
import copy
import gc
import itertools
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.generate import BatchGenerator
from mlx_lm.models import cache as stock

from .. import lm
from .._kv.prefixes import PrefixCache
from .._kv.tokens import Tokens, common_length
from ..lm import _prefixes
from .jobs import Job

_BLOCK_SIZE = 16

# Without --prompt-cache-size. It bounds the host's memory, and the time to choose one that goes.
_MOST_IDLE = 1024

Cache = list[Any]


class Match(NamedTuple):
    """A cache that holds so many of a job's first tokens."""

    length: int = 0
    cache: Cache | None = None


class Engine:
    def __init__(self, model: Any, draft_model: Any, options: argparse.Namespace) -> None:
        self._model, self.draft_model, self._options = model, draft_model, options
        self.vocabulary: int = model(mx.zeros((1, 1), mx.int32)).shape[-1]  # never evaluated
        self.handle = lm.install(
            model,
            kv_cache_dtype=options.kv_cache_dtype,
            block_size=_BLOCK_SIZE,
            max_bytes=options.kv_cache_bytes,
        )
        self.manager = self.handle.manager
        most_idle = _MOST_IDLE if options.prompt_cache_size is None else options.prompt_cache_size
        self.idle = PrefixCache(self.manager, max_prefixes=most_idle)
        # A cache that cannot be trimmed at will is kept at the places where prompts tend to part.
        self._keeps_segments = bool(self.handle.stock_layers) or any(
            layer.window for layer in self.manager.layers
        )
        self.running: dict[int, Job] = {}
        self._batch = self._new_batch()
        self._refused: Job | None = None  # until a running job leaves, it need not ask again
        self._requests = self._hits = self._reused_tokens = 0

    def check_fits(self, job: Job) -> None:
        """Raises ValueError if the job could not run even alone."""
        size = f"{job.prompt_length:,} tokens of prompt and max_tokens of {job.args.max_tokens:,}"
        # Learned positions are a table, and MLX would read past its end.
        positions = getattr(getattr(self._model, "args", None), "n_positions", None)
        if positions and job.final_length > positions:
            raise ValueError(f"{size} exceed the model's {positions:,} positions.")
        if (needed := self._growth(job, 0)) > self.manager.max_bytes:
            raise ValueError(
                f"This request can never fit: {size} need {needed:,} bytes of cache, but the "
                f"budget is {self.manager.max_bytes:,}. Shorten the prompt, lower max_tokens, or "
                "start the server with a larger --kv-cache-bytes."
            )

    def admit(self, job: Job) -> Match | None:
        """Returns the job's cached prefix, or None if it must wait."""
        if self.running and not self._may_join(job):
            return None
        wanted = job.first_tokens(job.most_reusable)
        match = self._longest_match(wanted)
        for other in self.running.values():
            if other.length < other.prompt_length:
                shared = common_length(wanted, other.first_tokens(other.prompt_length))
                if shared > other.length and shared >= match.length + _BLOCK_SIZE:
                    return None  # the other is about to compute what this one needs

        if not self._could_hold(self._growth(job, match.length)):
            if self.running:
                self._refused = job
                return None
            # Behind a window, a prefix can take more room than starting afresh, which fits.
            match = Match()
        if not job.was_in_failed_batch:
            self._requests += 1
            self._hits += match.length > 0
            self._reused_tokens += match.length
        return match

    def start(self, job: Job, match: Match) -> None:
        """Adds an admitted job to the batch."""
        ends = set(self.idle.suggest_checkpoints(job.tokens, match.length))
        ends |= {end for end in job.segment_ends if self._keeps_segments and end > match.length}
        bounds = itertools.pairwise([match.length, *sorted(ends), len(job.tokens)])
        (uid,) = self._batch.insert_segments(
            segments=[[job.tokens[start:end] for start, end in bounds]],
            max_tokens=[job.final_length - len(job.tokens)],
            caches=[match.cache],
            all_tokens=[job.tokens[: match.length]],
            samplers=[job.sampler],
            logits_processors=[job.processors],
        )
        self.running[uid] = job
        job.start(match.length)

    def step(self) -> None:
        """A token for each job that is decoding, and a chunk of the prompts that are being read."""
        for uid in [uid for uid, job in self.running.items() if job.is_cancelled]:
            self._retire(uid)
        self._limit_idle_bytes()
        read, generated = self._batch.next()
        for response in generated:
            job = self.running[response.uid]
            if job.add_token(response.token, response.logprobs):
                job.replies.put(None)
                self._retire(response.uid, response.prompt_cache)
        for response in read:
            job = self.running[response.uid]
            job.length = job.reused + response.progress[0]
            job.replies.put(response.progress)
            if self._keeps_segments and response.end_of_segment and not response.end_of_prompt:
                self.keep(job.tokens[: job.length], self._fork(response.uid))
        if any(response.end_of_prompt for response in read):
            self._sort_rows()

    def keep(self, tokens: list[int], cache: Cache) -> None:
        """Makes the cache of exactly these tokens an idle prefix."""
        _prefixes.insert(self.idle, self.manager, tokens, cache)

    def rest(self) -> None:
        """With nothing to do, gives back the memory of pools that are mostly free."""
        self._limit_idle_bytes()
        if self.manager.reserved_bytes > 2 * self.manager.used_bytes:
            self.manager.shrink()

    def reset(self) -> None:
        """Drops every cache and running job. After a failure, no block can be trusted."""
        self.running.clear()
        self.idle.clear()
        self._batch.close()
        self._batch = self._new_batch()
        gc.collect()
        self.manager.shrink()

    def close(self) -> None:
        self.reset()
        self._batch.close()
        self.handle.uninstall()

    def describe(self) -> str:
        usage, manager = self.manager.usage, self.manager
        return (
            f"{usage.blocks} blocks in use ({manager.used_bytes / 1e6:.1f} of "
            f"{manager.max_bytes / 1e6:.1f} MB), {usage.idle_blocks} of them idle; prefix hits "
            f"{self._hits} of {self._requests}, {self._reused_tokens} tokens"
        )

    def _new_batch(self) -> Any:
        return BatchGenerator(
            self._model,
            completion_batch_size=self._options.decode_concurrency,
            prefill_batch_size=self._options.prompt_concurrency,
            prefill_step_size=self._options.prefill_step_size,
            stream=mx.default_stream(mx.default_device()),
        )

    def _may_join(self, job: Job) -> bool:
        return (
            job.is_batchable
            and job is not self._refused
            and len(self.running) < self._batch.completion_batch_size
            and not any(one.was_in_failed_batch for one in (job, *self.running.values()))
        )

    def _growth(self, job: Job, length: int) -> int:
        drafted = 0 if job.is_batchable else job.args.num_draft_tokens
        longest_step = max(self._options.prefill_step_size, drafted + 1)
        return self.manager.max_growth(length, job.final_length, longest_step)

    def _promised(self) -> int:
        """A job that has had a step holds its states already."""
        return sum(
            self._growth(job, job.length) - (job.length > job.reused) * self.manager.state_bytes
            for job in self.running.values()
        )

    def _could_hold(self, growth: int) -> bool:
        """With every idle prefix gone. None is evicted for a job that would wait all the same."""
        excess = self.manager.used_bytes + self._promised() + growth - self.manager.max_bytes
        return excess <= 0 or excess <= self.manager.usage.idle_bytes

    def _limit_idle_bytes(self) -> None:
        most = self._options.prompt_cache_bytes
        while most is not None and self.manager.used_bytes > most and self.idle.evict():
            pass

    def _longest_match(self, tokens: Tokens) -> Match:
        """From a running job, or else from an idle prefix."""
        cache = stock.make_prompt_cache(self._model)
        if self.draft_model is not None:
            cache += stock.make_prompt_cache(self.draft_model)
        idle_length = _prefixes.restore(self.idle, tokens, cache)
        shared = {
            uid: common_length(tokens, job.first_tokens(job.length))
            for uid, job in self.running.items()
        }
        for uid, length in sorted(shared.items(), key=lambda pair: -pair[1]):
            excess = self.running[uid].length - length
            # A recurrent state cannot go back, nor a window past the blocks that it has freed.
            if length >= max(idle_length, 1) and not (excess and self.manager.states):
                fork = self._fork(uid)
                if excess == 0 or stock.trim_prompt_cache(fork, excess) == excess:
                    return Match(length, fork)
        return Match(idle_length, cache) if idle_length else Match()

    def _fork(self, uid: int) -> Cache:
        cache, _ = self._batch.extract_cache([uid])[uid]
        # For a job that has not had a step yet, that is the job's own cache.
        return copy.deepcopy(cache)  # type: ignore[no-any-return]

    def _retire(self, uid: int, cache: Cache | None = None) -> None:
        """`cache` is given if the batch has let the job go already."""
        job, self._refused = self.running.pop(uid), None
        # Even a cancelled job's is worth keeping: its client is likely to send the prompt again.
        if job.length:
            self.keep(job.tokens[: job.length], cache or self._fork(uid))
        self._batch.remove([uid])

    def _sort_rows(self) -> None:
        """A step reads a shared prefix once only for rows that are neighbours."""
        rows = self._batch._generation_batch
        order = sorted(range(len(rows)), key=rows.tokens.__getitem__)
        if order != sorted(order):
            rows.filter(order)
