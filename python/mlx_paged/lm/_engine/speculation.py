"""Which samples get drafts in a step, and how many."""

import abc
import sys

from .._handle import TRIM_MARGIN
from .depth import Depth
from .paged_model import PagedModel
from .sample import Sample

# A recurrent state takes back a whole pass, so the next one repeats the accepted tokens. Past so
# many of those, a pass has no drafts, and the state catches up.
_MOST_BACKLOG = 12


class Drafter(abc.ABC):
    @abc.abstractmethod
    def chance(self, sample: Sample, most: int) -> float:
        """That each of its next drafts would be right, or 0 if it has none."""

    @abc.abstractmethod
    def draft(self, counts: dict[Sample, int]) -> dict[Sample, list[int]]:
        """At most so many tokens for each. Its `chance` has just been asked."""

    @abc.abstractmethod
    def release(self, sample: Sample) -> None:
        """It has stopped running."""

    def follow(self, sample: Sample, is_checkpoint: bool) -> None:  # noqa: B027
        """The model has read a chunk of its prompt."""


class Speculation:
    def __init__(self, drafter: Drafter, most_drafts: int, model: PagedModel) -> None:
        self.drafter, self.depth = drafter, Depth()
        self._most_drafts, self._positions = most_drafts, model.positions
        # Any other model can take back tokens only when it runs alone.
        self._in_batches = model.runner.is_all_paged
        # Drafts would move an eviction and get among its queries, and so change the reply.
        eviction = model.options["eviction"]
        self._longest = eviction.budget - eviction.queries if eviction else sys.maxsize

    def plan(self, samples: list[Sample], running: int) -> dict[Sample, int]:
        """The drafts that are worth asking for, judged by the tokens that have been read back."""
        if running > 1 and not self._in_batches:
            return {}
        offers = {}
        for sample in samples:
            if (most := self._limit(sample)) and (chance := self.drafter.chance(sample, most)):
                offers[sample] = chance, most
        depth = self.depth.choose(len(samples), list(offers.values()))
        if depth and self._positions:  # a row's padding needs positions too
            depth = min(depth, self._positions - max(sample.wanted for sample in samples))
        return {sample: min(most, depth) for sample, (_, most) in offers.items() if depth > 0}

    def _limit(self, sample: Sample) -> int:
        if (
            sample.rule.runs_callers_code  # a callback cannot take back a rejected draft
            or sample.needs_embeddings
            or sample.has_failed_before
            or sample.backlog >= _MOST_BACKLOG
        ):
            return 0
        own = sample.request.options.num_draft_tokens
        most = self._most_drafts if own is None else own
        end = min(sample.final_length - 1, self._longest)
        return max(min(most, TRIM_MARGIN, end - sample.wanted), 0)
