"""Times each tunable choice on this GPU, and stores the values that beat the defaults."""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import mlx.core as mx

from .._base import dense, device
from .._base import tuning as _tuning
from .._base.tuning import CHOICES, GATHER_FROM, KERNEL_CHOICES, Tuning
from .._testing import chunk, families
from .._testing.report import describe_error, progress, table
from .._testing.timing import calls_per_round, time_layer
from .._testing.workload import HEAD_DIM, HEADS, KV_HEADS, Workload, make_workload, release_memory

_STEPS = len(CHOICES) + 1

REPEATS = 4
# A winner's slowest repeat beats the default's fastest by this much,
LEAST_GAIN = 0.02
# and it slows no batch by more than this.
MOST_LOSS = 0.05

# Seconds, by repeat and then by batch.
Times = list[list[float]]


class Batch(NamedTuple):
    sequences: int
    tokens: int
    group: int = HEADS // KV_HEADS
    queries: int = 1
    head_dim: int = HEAD_DIM

    def workload(self, copies: int = 0) -> Workload:
        # The simulator only shows that tuning works, and is slow.
        kv_heads, shrink, copies = (1, 256, 1) if device.is_simulated() else (KV_HEADS, 1, copies)
        tokens = self.tokens // shrink
        return make_workload(
            [tokens] * min(self.sequences, 2 * kv_heads),
            min(self.queries, tokens),
            copies=copies,
            heads=self.group * kv_heads,
            kv_heads=kv_heads,
            head_dim=self.head_dim,
        )


def _check_decodes() -> None:
    """Each count of rows that picks a kernel variant, with a context that splits."""
    for heads in (1, 2, 4):
        families.attention([1100, 37], dtype=mx.bfloat16, heads=heads, kv_heads=1, head_dim=128)


def _check_prompts() -> None:
    """A prompt and a chunk, whose rows and keys end inside a tile of any size."""
    for size in sorted({batch.head_dim for batch in _PROMPTS.batches}):
        families.attention(
            [37, 150], [37, 35], dtype=mx.bfloat16, heads=4, kv_heads=1, head_dim=size
        )


class Trial(NamedTuple):
    """What a choice affects: kernels to check, and then batches to time."""

    check: Callable[[], None]
    batches: list[Batch]


_PROMPTS = Trial(
    _check_prompts,
    [
        Batch(1, 2048, queries=2048),
        Batch(1, 8192, queries=256),
        Batch(1, 4096, queries=256, head_dim=256),
    ],
)
TRIALS = {
    "fma_rows": Trial(
        _check_decodes, [Batch(8, 4096, group=1), Batch(8, 4096, group=2), Batch(1, 8192, group=2)]
    ),
    "simdgroups": Trial(
        _check_decodes, [Batch(1, 16384), Batch(16, 2048), Batch(8, 4096, group=1)]
    ),
    "tokens_per_split": Trial(_check_decodes, [Batch(1, 1024), Batch(1, 4096), Batch(4, 2048)]),
    "prompt_rows": _PROMPTS,
    "prompt_keys": _PROMPTS,
}
# Of the chunks that decide `gather_from`.
GATHER_CONTEXT = 8192


def add_command(parser: argparse.ArgumentParser) -> None:
    device.add_option(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    try:
        device.select(arguments)
        print(f"Device: {device.describe()}", flush=True)
        if device.runs_kernels():
            _tune_and_store()
        else:
            print("There is nothing to tune on a CPU.")
    except BrokenPipeError:  # an OSError, but no fault
        raise
    except (OSError, RuntimeError, ValueError) as error:
        print(f"mlx-paged tune: {error}", file=sys.stderr)
        return 1
    finally:
        _tuning.load()
    return 0


def _tune_and_store() -> None:
    file = _tuning.writable_path()
    _tuning.apply({})
    defaults = _tuning.in_force()
    if fault := _fault_of({}, [_check_decodes, _check_prompts]):
        raise RuntimeError(f"the defaults fail, so run `mlx-paged check`. {fault}")

    winners = _choose(defaults)
    progress(_STEPS - 1, _STEPS, GATHER_FROM)
    _tuning.apply(winners)
    gathering = _choose_gathering(defaults[GATHER_FROM])
    progress(_STEPS, _STEPS, "checking any winners on every kernel family")
    if winners and (fault := _fault_of(winners, families.FAMILIES.values())):
        raise RuntimeError(f"{_tuning.as_text(winners)} fails, so nothing is stored. {fault}")
    winners = winners | gathering
    if aside := _tuning.store(winners):
        print(f"What was in {file} could not be read, and is now in {aside}")
    print(f"Stored {_tuning.as_text(winners) or 'the defaults'} in {file}")


def _choose(defaults: Tuning) -> Tuning:
    """One choice at a time, each on top of the winners so far. Prints what it found."""
    winners: Tuning = {}
    rows, faults = [["Choice", "Speed over the default", "Least and most", "Verdict"]], []
    for step, (name, values) in enumerate(KERNEL_CHOICES.items(), start=1):
        progress(step, _STEPS, name)
        trials = {}
        for value in values:
            if value == defaults[name]:
                continue
            if fault := _fault_of(winners | {name: value}, [TRIALS[name].check]):
                faults.append(f"FAIL {name}={value}: {fault}")
            else:
                trials[value] = winners | {name: value}
        usual, *times = _time_interleaved([winners, *trials.values()], TRIALS[name].batches)
        release_memory()
        found = dict(zip(trials, times, strict=True))
        better = [value for value in found if beats(found[value], usual)]
        if better:
            winners[name] = min(better, key=lambda value: statistics.median(_means(found[value])))
        rows.append([f"{name}={defaults[name]}", "1.00", "", "" if better else "stays"])
        rows += [
            [f"{name}={value}", *_speed_ups(own, usual), "wins" * (winners.get(name) == value)]
            for value, own in found.items()
        ]

    print("", table(rows), *faults, "", sep="\n", flush=True)
    return winners


def _choose_gathering(default: int) -> Tuning:
    """Finds the shortest chunk from which gathering wins at every length. Prints what it found."""
    fewest = dense.NEVER
    rows = [["Queries in a chunk", "Gathering's speed over ours", "Least and most", "Faster"]]
    for queries in sorted(set(CHOICES[GATHER_FROM]) - {dense.NEVER}, reverse=True):
        workload = Batch(1, GATHER_CONTEXT, queries=queries).workload(copies=1)
        if not chunk.can_gather(workload):
            print(f"MLX has no fused attention here, so {GATHER_FROM}={default} stays.\n")
            return {}
        try:
            layers = chunk.paged_and_gathered(workload)
        except Exception as error:  # as in _fault_of
            print(f"FAIL gathering {queries} queries: {describe_error(error)}")
            fewest = dense.NEVER
            break
        calls = calls_per_round(layers[0], workload.q)
        turns = [[time_layer(layer, workload.q, calls) for layer in layers] for _ in range(REPEATS)]
        ours, gathered = ([[time] for time in times] for times in zip(*turns, strict=True))
        wins = beats(gathered, ours)
        rows.append([str(queries), *_speed_ups(gathered, ours), "gathering" if wins else "ours"])
        if not wins:  # a shorter chunk has still less work to repay the copy with
            break
        fewest = queries
    release_memory()
    print(
        table(rows), f"\n{GATHER_FROM}={fewest}; the default is {default}\n", sep="\n", flush=True
    )
    return {} if fewest == default else {GATHER_FROM: fewest}


def _fault_of(tuning: Tuning, checks: Iterable[Callable[[], None]]) -> str | None:
    _tuning.apply(tuning)
    try:
        for check in checks:
            check()
    except Exception as error:  # a choice that this GPU cannot run is as bad as a wrong one
        return describe_error(error)
    return None


def _time_interleaved(tunings: Sequence[Tuning], batches: Sequence[Batch]) -> list[Times]:
    """Interleaved, so that throttling and other load affect every tuning alike."""
    workloads = [batch.workload() for batch in batches]
    _tuning.apply(tunings[0])
    work = [(x.paged(), x.q, calls_per_round(x.paged(), x.q)) for x in workloads]
    times: list[Times] = [[] for _ in tunings]
    for _ in range(REPEATS):
        for tuning, found in zip(tunings, times, strict=True):
            _tuning.apply(tuning)
            found.append([time_layer(*arguments) for arguments in work])
    return times


def beats(times: Times, usual: Times) -> bool:
    by_batch = zip(zip(*times, strict=True), zip(*usual, strict=True), strict=True)
    loss = max(statistics.median(own) / statistics.median(other) for own, other in by_batch) - 1
    return min(_means(usual)) > max(_means(times)) * (1 + LEAST_GAIN) and loss <= MOST_LOSS


def _means(times: Times) -> list[float]:
    return [statistics.geometric_mean(repeat) for repeat in times]


def _speed_ups(times: Times, usual: Times) -> list[str]:
    ratios = [other / own for own, other in zip(_means(times), _means(usual), strict=True)]
    return [f"{statistics.median(ratios):.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}"]
