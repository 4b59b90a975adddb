"""Drafts from a smaller model, which has caches and a budget of its own."""

import logging
from array import array
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np

from . import sampling
from .depth import Acceptance
from .paged_model import PagedModel
from .runner import Context
from .sample import Sample
from .speculation import Drafter

log = logging.getLogger("mlx_paged.engine")

_PRIOR = 0.7
# While a sample has no drafts, its past acceptances and rejections decay by this factor a step, so
# that drafting is tried again.
_DECAY = 0.98
# The first pass of a draft takes the tokens that are new since the last, if there are so few.
_MOST_LAG = 32


@dataclass
class _Follower:
    """The context holds only tokens that are certain. It is None if drafting was given up."""

    context: Context | None
    acceptance: Acceptance = field(default_factory=lambda: Acceptance(_PRIOR))
    drafts: list[int] = field(default_factory=list)  # the latest, which follow the context


class DraftModel(Drafter):
    """It draws with the sample's own noise, so it agrees with the model even when sampling."""

    def __init__(self, model: PagedModel, vocabulary: int, max_chunk: int) -> None:
        """`vocabulary` is that of the model that it drafts for."""
        self._runner, self._checkpoints = model.runner, model.checkpoints
        self._own_vocabulary, self._vocabulary = model.vocabulary, vocabulary
        self._positions, self._max_chunk = model.positions, max_chunk
        self._followers: dict[Sample, _Follower] = {}

    def chance(self, sample: Sample, most: int) -> float:
        follower = self._follower(sample, sample.wanted + _MOST_LAG + most)
        if follower.context is None:
            return 0.0
        if drafts := follower.drafts:
            came = sample.tokens[len(follower.context) :]
            pairs = enumerate(zip(drafts, came, strict=False))
            hits = next((at for at, (a, b) in pairs if a != b), len(drafts))
            follower.acceptance.record(hits, min(hits + 1, len(drafts)))
            follower.drafts = []
        else:
            follower.acceptance.record(0, 0, _DECAY)
        return follower.acceptance.chance

    def follow(self, sample: Sample, is_checkpoint: bool) -> None:
        if (context := self._follower(sample, sample.computed).context) is None:
            return
        try:
            self._catch_up(sample, context, sample.computed)
            if is_checkpoint and len(context) == sample.computed:
                self._checkpoints.insert(sample.first_tokens(len(context)), context)
        except Exception as error:
            self._give_up([sample], error)

    def draft(self, counts: dict[Sample, int]) -> dict[Sample, list[int]]:
        runner, ready, drafts = self._runner, {}, dict[Sample, list[int]]()
        try:
            for sample in counts:
                context = self._followers[sample].context
                assert context is not None
                if sample.wanted - len(context) > _MOST_LAG:
                    self._catch_up(sample, context, sample.wanted - 1)
                if sample.wanted - len(context) <= _MOST_LAG:
                    ready[sample] = context
            passes: dict[object, dict[Sample, Context]] = {}
            kinds = runner.kinds(list(ready.values()))
            for (sample, context), kind in zip(ready.items(), kinds, strict=True):
                # Padding would get into a recurrent state.
                lag = None if runner.is_all_paged else sample.wanted - len(context)
                passes.setdefault((kind, lag), {})[sample] = context
            for contexts in passes.values():
                drafted = self._draft(contexts, max(counts[sample] for sample in contexts))
                for sample, tokens in zip(contexts, drafted, strict=True):
                    self._followers[sample].drafts = drafts[sample] = tokens[: counts[sample]]
        except Exception as error:
            self._give_up(list(counts), error)
            if runner.compiled:
                runner.compiled.note_failure()
        return drafts

    def release(self, sample: Sample) -> None:
        follower = self._followers.pop(sample, None)
        if follower and (context := follower.context) is not None:
            try:
                self._checkpoints.insert(sample.first_tokens(len(context)), context)
            except Exception as error:
                log.warning("The draft model's cache was not kept: %r", error)
            context.free()

    def _follower(self, sample: Sample, length: int) -> _Follower:
        if sample not in self._followers:
            # It never sees an image's embeddings, so its prefixes go by tokens and not by keys.
            tokens = sample.first_tokens(len(sample.tokens) - 1)
            self._followers[sample] = _Follower(self._checkpoints.match(tokens))
        follower = self._followers[sample]
        if follower.context is not None and self._positions and length > self._positions:
            self._give_up([sample], "it has too few positions")
        return follower

    def _catch_up(self, sample: Sample, context: Context, length: int) -> None:
        if (end := min(length, len(context) + self._max_chunk)) > len(context):
            self._runner.read_chunk([context], self._padded([sample.tokens[len(context) : end]]))

    def _draft(self, members: dict[Sample, Context], depth: int) -> list[list[int]]:
        runner, contexts = self._runner, list(members.values())
        new = [sample.tokens[len(context) :] for sample, context in members.items()]
        counts = list(map(len, new))
        logits = runner.forward(contexts, self._padded(new), counts)
        logits = logits[mx.arange(len(new)), mx.array(counts) - 1]
        certain = [(len(context), context.stock()) for context in contexts]
        drafts = []
        for ahead in range(depth):
            rows = [sampling.Row(s.rule, s.wanted + ahead, s.tokens) for s in members]
            drafts.append(tokens := sampling.guess(self._in_vocabulary(logits), rows))
            mx.async_eval(tokens)  # type: ignore[no-untyped-call]
            if ahead + 1 < depth:
                logits = runner.forward(contexts, tokens[:, None])[:, 0]
        drafted: list[list[int]] = mx.stack(drafts, axis=1).tolist()  # type: ignore[assignment]
        for context, snapshot in zip(contexts, certain, strict=True):
            context.roll_back(*snapshot)
        return drafted

    def _padded(self, rows: list["array[int]"]) -> mx.array:
        """Models of one family pad their vocabularies to different sizes."""
        tokens = np.zeros((len(rows), max(map(len, rows))), np.int32)
        for padded, row in zip(tokens, rows, strict=True):
            padded[: len(row)] = row
        return mx.array(np.minimum(tokens, self._own_vocabulary - 1))

    def _in_vocabulary(self, logits: mx.array) -> mx.array:
        if (missing := self._vocabulary - self._own_vocabulary) > 0:
            return mx.pad(logits, [(0, 0), (0, missing)], constant_values=-mx.inf)
        return logits[:, : self._vocabulary]

    def _give_up(self, samples: list[Sample], cause: object) -> None:
        """Drafts only save time, so their failure must cost nothing else."""
        log.warning("%d requests go on without the draft model: %s", len(samples), cause)
        for sample in samples:
            if (context := self._followers[sample].context) is not None:
                context.free()
            self._followers[sample] = _Follower(None)
