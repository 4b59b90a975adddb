"""The scheduler alone, against a memory that counts tokens."""

import random
import subprocess
import sys

import pytest
from support import ROOT

from mlx_paged.lm._engine import pace
from mlx_paged.lm._engine.scheduler import Job, Scheduler


class Task(Job):
    """Tasks of one family share their first `shared` tokens."""

    def __init__(self, prompt, reply, family=None, shared=0):
        super().__init__(prompt, prompt + reply)
        self.family, self.shared = family, min(shared, prompt)


class Memory:
    def __init__(self, capacity):
        self.capacity, self.holders, self.kept = capacity, set(), {}

    def used(self):
        return sum(task.computed for task in self.holders)

    def shared_length(self, task, other):
        return min(task.shared, other.shared) if task.family == other.family else 0

    def open(self, task, shared):
        assert task not in self.holders
        self.holders.add(task)
        task.computed = max([0, *(min(n, other.computed) for other, n in shared.items())])
        task.checkpoints = set(range(100, task.wanted, 100))

    def close(self, task):
        self.holders.remove(task)

    set_aside = close

    def holds_prompts(self, tasks):
        return sum(task.wanted + 1 for task in tasks) <= self.capacity

    def can_append(self, counts):
        return self.used() + sum(counts.values()) <= self.capacity


class World:
    def __init__(self, capacity=10**9, running=8, prompts=4, chunk=64, allowance=1e9):
        self.memory, self.limits, self.allowance = (
            Memory(capacity),
            (running, prompts, chunk),
            allowance,
        )
        self.scheduler = Scheduler(self.memory, running, prompts, chunk)
        self.ended, self.first_token, self.steps, self.read = {}, {}, 0, 0

    def add(self, *tasks):
        for task in tasks:
            self.scheduler.add(task)
        return tasks

    def end(self, task, reason):
        if task.is_running:
            self.memory.close(task)
        self.scheduler.remove(task)
        self.ended[task] = reason

    def room(self, counts):
        before = self.scheduler.running[:]
        left = self.scheduler.make_room(counts)
        assert self.scheduler.running == before[: len(self.scheduler.running)]  # the newest go
        if left is None:
            (task,) = self.scheduler.running
            assert task.computed == self.memory.capacity
            self.end(task, "full")
        return left or {}

    def step(self):
        scheduler, (most_running, most_prompts, most_tokens) = self.scheduler, self.limits
        self.steps += 1
        scheduler.admit()
        chunks = scheduler.chunks(self.allowance)
        assert len(chunks) <= most_prompts and sum(chunks.values()) <= most_tokens
        for task, count in self.room(chunks).items():
            assert 0 < count <= task.unread
            assert not any(task.computed < end < task.computed + count for end in task.checkpoints)
            scheduler.advance(task, count)
            self.read += count
        scheduler.admit()
        for task in self.room(dict.fromkeys(scheduler.decodes(), 1)):
            assert task.computed == task.wanted - 1
            task.computed, task.wanted = task.wanted, task.wanted + 1
            self.first_token.setdefault(task, self.steps)
            if task.wanted == task.final_length:
                self.end(task, "length")
        assert self.memory.used() <= self.memory.capacity
        assert set(scheduler.running) == self.memory.holders
        assert len(scheduler.running) <= most_running
        for tasks in (scheduler.running, scheduler.waiting):
            assert tasks == sorted(tasks, key=lambda task: task.arrival)
        return chunks

    def run(self, most_steps=5000):
        while self.scheduler.running or self.scheduler.waiting:
            self.step()
            assert self.steps < most_steps


def test_it_needs_no_mlx():
    source = "".join(
        (ROOT / f"python/mlx_paged/lm/_engine/{name}.py")
        .read_text()
        .replace("from . import pace", "")
        for name in ("pace", "scheduler", "depth")
    )
    subprocess.run([sys.executable, "-S", "-c", source], check=True)


@pytest.mark.parametrize("seed", range(10))
def test_every_job_ends_within_the_limits(seed):
    preemptions = 0
    for world_seed in range(100 * seed, 100 * seed + 100):
        rng = random.Random(world_seed)
        capacity = rng.choice([60, 150, 400])
        world = World(capacity, *(rng.randint(1, n) for n in (8, 4, 128)), rng.choice([1, 50, 1e9]))
        tasks = []
        for _ in range(rng.randint(1, 14)):
            sizes = rng.randint(1, capacity), rng.choice([1, 5, 40])
            tasks += world.add(Task(*sizes, rng.randrange(2), rng.choice([0, 20, 999])))
            for _ in range(rng.randrange(3)):
                world.step()
            if rng.random() < 0.15 and (task := rng.choice(tasks)) not in world.ended:
                world.end(task, "cancelled")
        world.run(20_000)
        assert set(world.ended) == set(tasks) and not world.memory.holders
        for task, reason in world.ended.items():
            assert reason == "cancelled" or (reason == "full") == (task.final_length - 1 > capacity)
        preemptions += world.scheduler.preemptions
    assert preemptions > 20


def test_nothing_is_reserved_for_replies():
    world = World(capacity=100)
    world.add(*(Task(10, 32_000) for _ in range(6)))
    world.step()
    assert len(world.scheduler.running) == 6


@pytest.mark.parametrize("capacity", [10**9, 5000], ids=["while it is read", "while it waits"])
def test_a_short_prompt_passes_a_long_one(capacity):
    world = World(capacity, chunk=500)
    world.add(Task(2000, 999), long := Task(4000, 1))
    while len(world.first_token) < 1:
        world.step()
    (short,), arrived = world.add(Task(20, 1)), world.steps
    world.run()
    assert world.first_token[short] <= arrived + 2 < world.first_token[long]


@pytest.mark.parametrize("capacity", [10**9, 1050], ids=["for chunks", "for room"])
def test_endless_short_prompts_do_not_starve_a_long_one(capacity):
    world = World(capacity, running=64)
    world.add(Task(60, 3), long := Task(1000, 1))
    while long not in world.ended:
        world.add(Task(60, 3))
        world.step()
        assert world.steps < 70


def test_a_common_prefix_is_read_once():
    world = World()
    world.add(*(Task(210, 5, "same", 200) for _ in range(5)))
    world.run()
    assert world.read == 200 + 5 * 9


def test_a_follower_goes_on_when_its_leader_is_cancelled():
    world = World()
    leader, follower = world.add(Task(500, 1, "same", 500), Task(500, 1, "same", 500))
    world.step()
    assert world.scheduler.waiting == [follower]
    world.end(leader, "cancelled")
    world.run()
    assert world.ended[follower] == "length"


def test_chunks_are_timed_only_while_others_decode():
    world = World(chunk=96, allowance=40)
    (long,) = world.add(Task(1000, 1))
    assert world.step() == {long: 96}
    world.add(Task(1, 99))
    assert [world.step()[long] for _ in range(3)] == [4, 32, 32]


@pytest.mark.parametrize("parity", [1000, 8192, 10**6])
def test_chunks_come_to_take_the_time_that_is_asked(parity):
    meter, start, times = pace.Pace(0.05), 0, []
    while start < 32_000:
        count = pace.tokens_within(meter.allowance, start)
        times.append(0.004 + 2e-5 * count * (1 + (start + count / 2) / parity))
        meter.record(pace.work(start, count), times[-1])
        meter.record(pace.work(0, 3), 0.004)  # a short prompt says nothing of long chunks
        start += count
    assert max(times) < 0.075 and min(times[3:]) > 0.03
