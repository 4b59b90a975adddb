"""Who runs, and how many tokens each gets. It knows nothing of MLX.

There are no phases: a job has tokens that are computed and tokens that it wants. All but its last
are read in chunks, and the last goes through a decode pass, which draws one more.
"""

import bisect
import itertools
import operator
from typing import Generic, Protocol, TypeVar

from . import pace

# So many later jobs may start while one waits for room. After that it blocks the queue.
_MOST_OVERTAKES = 16

# Each try costs a look-up of the prompt, so admission gives up after so many that lack room.
_MOST_REFUSALS = 8

# A job waits for another to compute their common prefix only if that saves so many tokens.
_LEAST_SHARED = 16

_BY_ARRIVAL = operator.attrgetter("arrival")


class Job:
    """One sequence's progress."""

    def __init__(self, wanted: int, final_length: int) -> None:
        self.wanted = wanted  # the prompt, and every token drawn since, read back or not
        self.final_length = final_length  # at which it wants no more
        self.computed = 0  # the tokens in its cache
        # Tokens that a recurrent state lost with a rejected draft. The next decode pass takes them.
        self.backlog = 0
        self.checkpoints: set[int] = set()  # lengths at which a chunk must end
        self.is_running = False
        self.arrival = self.overtakes = 0
        # An earlier job that is computing this one's prefix, and the length of that prefix.
        self.leader: tuple[Job, int] | None = None

    @property
    def unread(self) -> int:
        return self.wanted - 1 - self.backlog - self.computed

    @property
    def longest_chunk(self) -> int:
        ahead = (end - self.computed for end in self.checkpoints if end > self.computed)
        return min([self.unread, *ahead])


J = TypeVar("J", bound=Job)


class Memory(Protocol[J]):
    def shared_length(self, job: J, other: J) -> int:
        """How many of their first tokens are the same."""

    def open(self, job: J, shared: dict[J, int]) -> None:
        """Gives the job its longest cached prefix, idle or of a running job in `shared`.

        It sets `computed` and `checkpoints`.
        """

    def close(self, job: J) -> None:
        """Frees the job's cache."""

    def set_aside(self, job: J) -> None:
        """Makes the job's cache an idle prefix, which gives way when its room is needed."""

    def holds_prompts(self, jobs: list[J]) -> bool:
        """Whether there is room for all the tokens that these want now, and a few more."""

    def can_append(self, counts: dict[J, int]) -> bool: ...


class Scheduler(Generic[J]):
    """`running` and `waiting` are each in order of arrival, which is also priority."""

    def __init__(
        self, memory: Memory[J], max_running: int, max_prompts: int, max_chunk: int
    ) -> None:
        self._memory = memory
        self._max_running, self._max_prompts, self._max_chunk = max_running, max_prompts, max_chunk
        self.running: list[J] = []
        self.waiting: list[J] = []
        self.preemptions = 0
        self._arrivals = itertools.count()
        self._may_admit = False  # whether anything has happened that could let a job in
        self._passed_over: J | None = None

    def add(self, job: J) -> None:
        job.arrival = next(self._arrivals)
        self.waiting.append(job)
        self._may_admit = True

    def remove(self, job: J) -> None:
        """The caller sees to its cache."""
        jobs = self.running if job.is_running else self.waiting
        del jobs[bisect.bisect_left(jobs, job.arrival, key=_BY_ARRIVAL)]
        job.is_running, job.leader, self._may_admit = False, None, True
        if job is self._passed_over:
            self._passed_over = None

    def requeue(self, job: J) -> None:
        """A running job whose cache is gone waits again, and no later job may overtake it."""
        self.remove(job)
        job.computed, job.backlog, job.overtakes = 0, 0, _MOST_OVERTAKES
        bisect.insort(self.waiting, job, key=_BY_ARRIVAL)

    def start_over(self, jobs: list[J]) -> None:
        """These, whose caches are gone, become the whole queue."""
        self.running, self.waiting, self._passed_over = [], [], None
        for job in jobs:
            job.computed, job.backlog, job.is_running, job.leader = 0, 0, False, None
            self.add(job)

    def admit(self) -> list[J]:
        """Starts the jobs whose prompts have room. Nothing is reserved for their replies."""
        if not self._may_admit:
            return []
        self._may_admit = False
        started: list[J] = []
        refused: list[J] = []
        for job in self.waiting[:] if len(self.running) < self._max_running else ():
            if self._is_following(job):
                continue
            if self._start(job):
                started.append(job)
                for earlier in refused:
                    earlier.overtakes += 1
            elif job.leader is None:
                refused.append(job)
            if (
                len(self.running) == self._max_running
                or len(refused) == _MOST_REFUSALS
                or any(earlier.overtakes >= _MOST_OVERTAKES for earlier in refused)
            ):
                break
        if len(self.running) > 1:
            for job in self.running:
                # A batched decode takes one token for each job, so a backlog is read as a chunk.
                job.backlog = 0
        return started

    def chunks(self, allowance: float) -> dict[J, int]:
        """This step's tokens of prompts. While others decode, their work is within `allowance`.

        The shortest prompts go first. If that leaves out the oldest, it is first in the next step.
        """
        readers = [job for job in self.running if job.unread]
        if not readers:
            return {}
        is_timed = len(readers) < len(self.running)
        oldest, tokens_left = readers[0], self._max_chunk
        readers.sort(key=lambda job: (job is not self._passed_over, job.unread))
        counts: dict[J, int] = {}
        for job in readers:
            most = tokens_left
            if is_timed:
                most = min(most, pace.tokens_within(allowance, job.computed))
            count = job.longest_chunk
            # Part of a further prompt would cost a pass, and delay the first tokens of the others.
            if counts and (count > most or (is_timed and allowance < 0)):
                continue
            counts[job] = count = min(count, most)
            tokens_left -= count
            allowance -= pace.work(job.computed, count)
            if len(counts) == self._max_prompts:
                break
        self._passed_over = None if oldest in counts else oldest
        return counts

    def decodes(self) -> list[J]:
        return [job for job in self.running if not job.unread and job.wanted < job.final_length]

    def make_room(self, counts: dict[J, int]) -> dict[J, int] | None:
        """What is left of a pass once it fits, after preempting the newest jobs if need be.

        Returns None if a job that runs alone cannot have even one more token.
        """
        while counts := {job: count for job, count in counts.items() if job.is_running}:
            if self._memory.can_append(counts):
                break
            if len(self.running) > 1:
                self._memory.set_aside(newest := self.running[-1])
                self.requeue(newest)
                self.preemptions += 1
                self._may_admit = False  # or it would come straight back, and be preempted again
                continue
            ((job, count),) = counts.items()
            if job.backlog:
                job.backlog = 0
                return {}
            if count == 1:
                return None
            counts = {job: count // 2}  # behind a window, a shorter chunk takes less room
        return counts

    def advance(self, job: J, count: int) -> bool:
        """After a chunk. Returns whether the job has reached a checkpoint."""
        job.computed += count
        is_checkpoint = job.computed in job.checkpoints
        self._may_admit |= is_checkpoint or not job.unread
        return is_checkpoint

    def _is_following(self, job: J) -> bool:
        if job.leader:
            leader, length = job.leader
            if leader.is_running and leader.computed < length and length in leader.checkpoints:
                return True
        job.leader = None
        return False

    def _start(self, job: J) -> bool:
        # Its last token must be computed again, for the logits.
        shared = {
            other: min(self._memory.shared_length(job, other), job.wanted - 1)
            for other in self.running
        }
        self._memory.open(job, shared)
        if not self.running or (
            not self._find_leader(job, shared) and self._memory.holds_prompts([*self.running, job])
        ):
            self.waiting.remove(job)
            bisect.insort(self.running, job, key=_BY_ARRIVAL)
            job.is_running = True
            return True
        self._memory.close(job)
        job.computed = 0
        return False

    def _find_leader(self, job: J, shared: dict[J, int]) -> bool:
        """Only an earlier job may lead, so that none waits for ever."""
        least = max(min(job.computed + _LEAST_SHARED, job.wanted - 1), job.computed + 1)
        leaders = {
            other: end
            for other, length in shared.items()
            if other.arrival < job.arrival
            and (end := min(length, other.computed + other.unread))
            >= max(least, other.computed + 1)
        }
        if leaders:
            job.leader = leader, end = max(leaders.items(), key=operator.itemgetter(1))
            leader.checkpoints.add(end)
        return bool(leaders)
