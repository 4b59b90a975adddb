"""One step: chunks of prompts, a decode pass, and reading tokens back.

Where it can, the host works a step behind the GPU: it starts a pass on tokens that it has not seen,
and only then reads those back. So a reply's stop token is computed too, as the next turn needs.
"""

import logging
import time
import traceback
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import mlx.core as mx

from .. import _sharding
from . import pace, sampling
from .memory import CacheMemory
from .requests import FinishReason, Stats, Update
from .runner import Runner
from .sample import Sample
from .scheduler import Scheduler
from .speculation import Speculation

log = logging.getLogger("mlx_paged.engine")

Counts = dict[Sample, int]
Drafts = dict[Sample, list[int]]


class _PendingPass(NamedTuple):
    """A decode pass that has not been read back. A sample has a row, and one for each draft."""

    first_rows: dict[Sample, int]
    rows: list[sampling.Row]
    draws: sampling.Draws
    drafts: Drafts
    # The length and the stock caches of a lone sample before the pass, if it cannot be trimmed.
    snapshot: tuple[int, list[Any]] | None


class Loop:
    def __init__(
        self,
        runner: Runner,
        memory: CacheMemory,
        scheduler: Scheduler[Sample],
        speculation: Speculation | None,
        chunk_seconds: float,
    ) -> None:
        self._runner, self._memory, self._scheduler = runner, memory, scheduler
        self._speculation = speculation
        self._pace = pace.Pace(chunk_seconds)
        self._ranks = _sharding.group_of(runner.model)
        self.stats = Stats()
        self.updates: list[Update] = []
        self._pending: list[_PendingPass] = []
        self._order: tuple[list[Sample], list[Sample]] = [], []
        # An interrupt can come between any two lines. These let `_recover` put things in order.
        self._samples: dict[Sample, None] = {}
        self._is_changing = False
        self._being_extended: Sample | None = None

    def add(self, samples: list[Sample]) -> None:
        self._begin()
        self._samples |= dict.fromkeys(samples)
        for sample in samples:
            self._scheduler.add(sample)
        self._is_changing = False

    def cancel(self, samples: list[Sample]) -> None:
        """Their caches are worth keeping: their prompts are likely to come again."""
        self._begin()
        for sample in [sample for sample in samples if sample in self._samples]:
            self._retire(sample, keep=True)
        self._is_changing = False

    def step(self) -> None:
        self._begin()
        self._admit()
        if chunks := self._scheduler.chunks(self._pace.allowance):
            self._read(chunks)
            self._admit()  # others may be waiting to share this prefix, before a decode extends it
        self._decode(is_between_chunks=bool(chunks))
        self._memory.limit_idle_bytes()
        self._is_changing = False

    def finish_passes(self) -> None:
        self._begin()
        self._read_back_all()
        self._is_changing = False

    @property
    def has_work(self) -> bool:
        return bool(self._samples or self.updates)

    @property
    def samples(self) -> list[Sample]:
        return list(self._samples)

    def _begin(self) -> None:
        if self._is_changing:
            self._recover()
        self._is_changing = True

    def _recover(self) -> None:
        """After an interrupt, such as Ctrl-C, every sample starts again from its tokens."""
        self._pending, torn = [], self._being_extended
        if torn and not torn.is_finished:
            self.updates.append(update := torn.new_update())
            torn.finish(update, "error", InterruptedError("Its last token was interrupted."))
        self._being_extended = None
        for sample in self.samples:
            self._close(sample)
            sample.wanted = len(sample.tokens)
            if sample.is_finished:
                self._forget(sample)
        self._scheduler.start_over(self.samples)

    def _retire(self, sample: Sample, keep: bool) -> None:
        sample.is_finished, was_running = True, sample.is_running
        self._scheduler.remove(sample)
        if was_running and keep:
            self._checkpoint(sample)
        self._close(sample)
        self._forget(sample)

    def _forget(self, sample: Sample) -> None:
        request, self._order = sample.request, ([], [])
        request._samples = [other for other in request._samples if other is not sample]
        del self._samples[sample]

    def _read_back_all(self) -> None:
        """Reads back every pass that is under way."""
        self._read_back(len(self._pending))

    def _admit(self) -> None:
        for sample in self._scheduler.admit():
            request = sample.request
            if not request._has_started:
                request._has_started, request.cached_tokens = True, sample.computed
                self.stats.requests += 1
                self.stats.prefix_hits += sample.computed > 0
                self.stats.cached_tokens += sample.computed
            self.updates.append(sample.new_update())

    def _read(self, chunks: Counts) -> None:
        self._read_back_all()
        started, work = time.perf_counter(), 0.0
        for members in self._passes(chunks):
            counts = self._make_room({sample: chunks[sample] for sample in members})
            if counts and self._attempt(counts, self._read_chunk, counts):
                for sample, count in counts.items():
                    work += pace.work(sample.computed, count)
                    self._after_chunk(sample, count)
        seconds = _sharding.least(self._ranks, time.perf_counter() - started)
        self.stats.prompt_seconds += seconds
        if work:
            self._pace.record(work, seconds)

    def _read_chunk(self, counts: Counts) -> None:
        contexts = [sample.context for sample in counts]
        tokens = [s.tokens[s.computed : s.computed + count].tolist() for s, count in counts.items()]
        self._runner.read_chunk(contexts, mx.array(tokens), _embeddings(counts))

    def _after_chunk(self, sample: Sample, count: int) -> None:
        self.stats.prompt_tokens += count
        if is_checkpoint := self._scheduler.advance(sample, count):
            self._checkpoint(sample)
        if self._speculation:
            self._speculation.drafter.follow(sample, is_checkpoint)
        self.updates.append(sample.new_update())

    def _decode(self, is_between_chunks: bool) -> None:
        samples, speculation = self._decodes(), self._speculation
        plan = speculation.plan(samples, len(self._scheduler.running)) if speculation else {}
        if speculation and plan and self._pending:
            self._read_back_all()  # drafts follow the latest token
            samples = self._decodes()
            plan = speculation.plan(samples, len(self._scheduler.running))
        started, earlier = time.perf_counter(), self._pending[:]
        drafts = speculation.drafter.draft(plan) if speculation and plan else {}
        for members in self._passes(dict.fromkeys(samples, 1)):
            if counts := self._make_room({sample: 1 + sample.backlog for sample in members}):
                own = self._affordable(counts, drafts) if drafts else {}
                self._attempt(counts, self._launch, list(counts), own)
                # Ranks must see a reply end in the same step, and a failure must name its cause.
                if own or self._ranks or next(iter(counts)).has_failed_before:
                    self._read_back_all()
        if is_between_chunks:
            self._read_back_all()  # or these tokens would wait for the next chunk
        else:
            self._read_back(sum(any(one is old for old in earlier) for one in self._pending))
        # A plain step that had no earlier one to wait for would look faster than it is.
        if speculation and samples and (plan or earlier):
            depth = max(plan.values(), default=0)
            speculation.depth.record(len(samples), depth, time.perf_counter() - started)

    def _decodes(self) -> list[Sample]:
        """In order of their tokens: a pass reads a shared prefix once only for neighbours."""
        samples = self._scheduler.decodes()
        if samples != self._order[0]:
            self._order = samples, sorted(samples, key=lambda sample: sample.keys)
        return self._order[1]

    def _affordable(self, counts: Counts, drafts: Drafts) -> Drafts:
        """Drafts never cause a preemption."""
        own = {sample: drafts[sample] for sample in counts if drafts.get(sample)}
        wanted = {sample: count + len(own.get(sample, ())) for sample, count in counts.items()}
        return own if own and self._memory.can_append(wanted) else {}

    def _launch(self, samples: list[Sample], drafts: Drafts) -> None:
        first, snapshot = samples[0], None
        if drafts and not self._runner.is_all_paged:
            snapshot = first.computed, first.context.stock()
        tokens, counts = self._inputs(samples, drafts)
        contexts, embeddings = [s.context for s in samples], _embeddings({first: 1})
        logits = self._runner.forward(contexts, tokens, counts, embeddings)

        first_rows, rows, places = {}, list[sampling.Row](), list[int]()
        for number, sample in enumerate(samples):
            first_rows[sample], own = len(rows), drafts.get(sample, [])
            for ahead in range(len(own) + 1):
                position = sample.wanted + ahead
                rows.append(sampling.Row(sample.rule, position, sample.tokens, own[:ahead]))
                places.append(number * tokens.shape[1] + sample.backlog + ahead)
            self.stats.prompt_tokens += sample.wanted == sample.request.prompt_length
            sample.computed, sample.backlog = sample.wanted + len(own), 0
            sample.wanted += 1
        logits = logits.flatten(0, 1)
        if len(places) < len(logits):
            logits = logits[mx.array(places)]
        if self._pending and any(sample.rule.looks_back for sample in samples):
            mx.async_eval(logits)  # type: ignore[no-untyped-call]
            self._read_back_all()
        draws = sampling.draw(logits, rows)
        if self._ranks:
            tokens, logprobs = (_sharding.from_first_rank(self._ranks, a) for a in draws[:2])
            draws = sampling.Draws(tokens, logprobs, draws.top)
        mx.async_eval(draws)  # type: ignore[no-untyped-call]
        self.stats.decode_passes += 1
        # A sample that was restarted meanwhile will draw this token again.
        first_rows = {sample: row for sample, row in first_rows.items() if sample.is_running}
        self._pending.append(_PendingPass(first_rows, rows, draws, drafts, snapshot))

    def _inputs(self, samples: list[Sample], drafts: Drafts) -> tuple[mx.array, list[int] | None]:
        """A pass's tokens, and if its rows are padded, how many of each are real."""
        if pending := self._pending_pass_of(samples):
            rows, drawn = [pending.first_rows[sample] for sample in samples], pending.draws.tokens
            is_same = len(rows) == len(pending.rows) and rows == sorted(rows)
            return (drawn if is_same else drawn[mx.array(rows)])[:, None], None
        known = [[*s.tokens[s.computed :], *drafts.get(s, ())] for s in samples]
        counts = list(map(len, known))
        padded = [row + [0] * (max(counts) - len(row)) for row in known]
        return mx.array(padded, mx.uint32), counts if min(counts) < max(counts) else None

    def _pending_pass_of(self, samples: Iterable[Sample]) -> _PendingPass | None:
        """The pass that is drawing all of their next inputs, if there is one."""
        return next(
            (p for p in self._pending if all(map(p.first_rows.__contains__, samples))), None
        )

    def _read_back(self, count: int) -> None:
        for _ in range(count):
            pending = self._pending.pop(0)
            try:
                drawn = pending.draws.read(pending.rows)
            except Exception as error:
                suspects = {s: None for each in (pending, *self._pending) for s in each.first_rows}
                self._pending = []
                self._isolate_failure(suspects, error, is_device=True)
                return
            for sample, row in pending.first_rows.items():
                if not sample.is_finished:
                    self._accept(sample, drawn, row, pending)

    def _accept(self, sample: Sample, drawn: list[Any], row: int, pending: _PendingPass) -> None:
        """Takes the drawn tokens, up to the first that differs from its draft."""
        update = Update(sample.request, sample.index, sample.request.prompt_length)
        drafts, self._being_extended = pending.drafts.get(sample, ()), sample
        self.updates.append(update)
        sample.extend(update, *drawn[row])
        for ahead, draft in enumerate(drafts, 1):
            if sample.is_finished or draft != update.tokens[-1]:
                break
            sample.extend(update, *drawn[row + ahead])
        self._being_extended = None
        self.stats.generated_tokens += len(update.tokens)
        if drafts and update.tokens:
            self.stats.drafted_tokens += len(drafts)
            self.stats.accepted_tokens += len(update.tokens) - 1
            sample.wanted = len(sample.tokens)
            if sample.computed >= sample.wanted:
                sample.computed, stock = pending.snapshot or (sample.wanted - 1, [])
                sample.context.roll_back(sample.computed, stock)
                sample.backlog = sample.wanted - 1 - sample.computed
        if sample.is_finished:
            self._retire(sample, keep=update.error is None)

    def _passes(self, counts: Counts) -> list[list[Sample]]:
        """No prompt is padded, so only chunks of the same length share a pass."""
        if len(counts) < 2:
            return [list(counts)] if counts else []
        passes: dict[Hashable, list[Sample]] = {}
        kinds = self._runner.kinds([sample.context for sample in counts])
        for (sample, count), kind in zip(counts.items(), kinds, strict=True):
            is_alone = sample.has_failed_before or sample.needs_embeddings
            passes.setdefault(sample if is_alone else (kind, count), []).append(sample)
        return list(passes.values())

    def _make_room(self, counts: Counts) -> Counts:
        """The samples that have room to go on. Their inputs are on the host, or in one pass."""
        if any(s.wanted > len(s.tokens) for s in counts) and not self._pending_pass_of(counts):
            self._read_back_all()
        if all(sample.is_running for sample in counts) and self._memory.can_append(counts):
            return counts
        self._read_back_all()  # a cache is kept by its tokens, and a reply that ends makes room
        before = self._scheduler.running[:]
        left = self._scheduler.make_room(counts)
        for sample in before:
            if not sample.is_running:
                self._close(sample)
            elif left is None:
                self._end_for_lack_of_room(sample)
        return left or {}

    def _end_for_lack_of_room(self, sample: Sample) -> None:
        if len(sample.tokens) > sample.request.prompt_length:
            self._end(sample, "length")
        else:  # its prompt alone fits the budget, so sequences outside this engine hold the rest
            self._end(sample, "error", self._memory.refusal(sample))

    def _attempt(self, samples: Iterable[Sample], run: Callable[..., None], *args: Any) -> bool:
        try:
            run(*args)
        except Exception as error:  # a model may raise anything
            self._read_back_all()
            # MLX raises a plain RuntimeError when the device fails.
            self._isolate_failure(samples, error, is_device=type(error) is RuntimeError)
            return False
        return True

    def _isolate_failure(
        self, samples: Iterable[Sample], error: Exception, is_device: bool
    ) -> None:
        """Restarts each sample in passes of its own. One that fails there too ends in an error."""
        log.warning("A forward pass failed.\n%s", "".join(traceback.format_exception(error)))
        traceback.clear_frames(error.__traceback__)  # their variables would hold on to arrays
        if is_device and self._runner.compiled:
            self._runner.compiled.note_failure()
        for sample in samples:
            if sample.is_finished:
                continue
            if sample.has_failed_before:
                self._end(sample, "error", error)
            else:
                sample.has_failed_before = True
                self._restart(sample)
        if is_device:  # nothing tells what else it has left half done, such as a pool's growth
            for sample in self._scheduler.running[:]:
                self._restart(sample)
            self._memory.drop_idle()

    def _restart(self, sample: Sample) -> None:
        self._close(sample)
        sample.wanted = len(sample.tokens)
        if sample.is_running:
            self._scheduler.requeue(sample)

    def _end(self, sample: Sample, reason: FinishReason, error: Exception | None = None) -> None:
        self.updates.append(update := sample.new_update())
        sample.finish(update, reason, error)
        self._retire(sample, keep=error is None)

    def _checkpoint(self, sample: Sample) -> None:
        try:
            self._memory.checkpoint(sample)
        except Exception as error:  # such as a lack of memory for the copy of its states
            log.warning("A prefix was not kept: %r", error)

    def _close(self, sample: Sample) -> None:
        self._memory.close(sample)
        if self._speculation:
            self._speculation.drafter.release(sample)


def _embeddings(counts: Counts) -> mx.array | None:
    """A sample with embeddings has a pass of its own."""
    sample, count = next(iter(counts.items()))
    return sample.embeddings(count)[None] if sample.needs_embeddings else None
