"""The scheduler's questions, answered by the block manager and the prefix cache."""

import numpy as np

from ..._base.options import FOUR_BITS
from ..._kv.budget import OutOfBlocksError
from ..._kv.tokens import common_length
from .checkpoints import Checkpoints
from .runner import Runner
from .sample import Sample

# A preempted sequence is also kept at these fractions of its length. A prefix gives way whole, so
# otherwise all of it would be lost for the one block that another sequence lacks.
_PREEMPTED_PARTS = 8


class CacheMemory:
    """The `Memory` of `scheduler`, which describes most methods."""

    def __init__(
        self, runner: Runner, checkpoints: Checkpoints, max_chunk: int, max_idle_bytes: int | None
    ) -> None:
        self._manager, self._checkpoints = runner.manager, checkpoints
        self._max_chunk, self._max_idle_bytes = max_chunk, max_idle_bytes
        self._needs_checkpoints = checkpoints.is_on and not runner.can_always_trim
        self._opened_at: dict[Sample, int] = {}

    def shared_length(self, job: Sample, other: Sample) -> int:
        return common_length(np.frombuffer(job.keys, np.int64), np.frombuffer(other.keys, np.int64))

    def open(self, job: Sample, shared: dict[Sample, int]) -> None:
        keys = job.first_keys(job.wanted)
        job.context = self._checkpoints.match(keys[:-1])
        for other, length in shared.items():
            length = min(length, other.computed)
            if length > len(job.context) and other.computed - length <= other.context.max_trim:
                job.context = other.context.fork(length)
        self._opened_at[job] = job.computed = len(job.context)

        job.checkpoints = set()
        if self._needs_checkpoints:
            prefixes = self._checkpoints.prefixes
            job.checkpoints.update(prefixes.suggest_checkpoints(keys, job.computed, always=True))
            job.checkpoints.update(job.request.options.checkpoints)
            job.checkpoints.add(max(shared.values(), default=0))
        if job.needs_embeddings:
            job.checkpoints.add(job.request.prompt_length)  # a chunk is all embeddings or none

    def close(self, job: Sample) -> None:
        if hasattr(job, "context"):
            job.context.free()
        self._opened_at.pop(job, None)

    def checkpoint(self, job: Sample) -> None:
        self._checkpoints.insert(job.first_keys(job.computed), job.context)

    def set_aside(self, job: Sample) -> None:
        # With four bits a part would lack its recent tokens, and so change the reply.
        parts = 1 if self._manager.kv_cache_dtype in FOUR_BITS else _PREEMPTED_PARTS
        for part in range(1, parts):
            length = job.computed * part // _PREEMPTED_PARTS
            length -= length % self._manager.block_size
            if job.computed - length <= job.context.max_trim:
                self._checkpoints.insert(job.first_keys(length), job.context.fork(length))
        self.checkpoint(job)
        self.close(job)

    def holds_prompts(self, jobs: list[Sample]) -> bool:
        manager = self._manager
        needed = manager.used_bytes
        for job in jobs:
            # The spare block keeps a job from being preempted as soon as it has started.
            end = max(min(job.wanted + manager.block_size, job.final_length), job.computed)
            needed += manager.max_growth(job.computed, end, self._max_chunk)
            if job.computed > self._opened_at[job]:
                needed -= manager.state_bytes  # it has its states already
        return needed <= manager.max_bytes or needed - manager.usage.idle_bytes <= manager.max_bytes

    def can_append(self, counts: dict[Sample, int]) -> bool:
        sequences = [job.context.sequence for job in counts]
        return self._manager.can_append(sequences, list(counts.values()))

    def refusal(self, job: Sample) -> OutOfBlocksError | None:
        """Why it cannot have another token."""
        try:
            self._manager.check_append([job.context.sequence])
        except OutOfBlocksError as error:
            return error.with_traceback(None)
        return None

    def limit_idle_bytes(self) -> None:
        most, prefixes = self._max_idle_bytes, self._checkpoints.prefixes
        while most is not None and self._manager.used_bytes > most and prefixes.evict():
            pass

    def drop_idle(self) -> None:
        self._checkpoints.prefixes.clear()
