"""A sequence's latest queries, which are kept to score its tokens with."""

import itertools
from typing import Any, NamedTuple

import mlx.core as mx

from ..._ops.pool import KVPool

# The options of attention that change which keys get its mass, and that hold for any query.
_SCORE_OPTIONS = ("scale", "softcap", "sinks")


class Call(NamedTuple):
    """One call of attention in a step. Several layers of a model may share one layer's keys."""

    q: mx.array
    options: dict[str, Any]

    @classmethod
    def of(cls, q: mx.array, options: dict[str, Any]) -> "Call":
        return cls(q, {name: options[name] for name in _SCORE_OPTIONS if name in options})


class Run(NamedTuple):
    """A sequence's queries at the positions `start` to `end`, from `row` on in a step's calls."""

    calls: dict[int, list[Call]]  # by layer
    row: int
    start: int
    end: int


Runs = tuple[Run, ...]  # oldest first, without a gap, up to the sequence's last token


def between(runs: Runs, start: int, end: int) -> Runs:
    return tuple(
        Run(run.calls, run.row + first - run.start, first, last)
        for run in runs
        if (first := max(run.start, start)) < (last := min(run.end, end))
    )


def attention_mass(
    runs: Runs, layer: int, pool: KVPool, table: mx.array, length: mx.array
) -> mx.array:
    """`[Hkv, slots]` for one sequence. It is zero in a layer that had no queries."""
    heads = pool._arrays[0].shape[1]
    mass = mx.zeros((heads, table.size * pool.block_size))
    for number, call in enumerate(runs[-1].calls.get(layer, ()) if runs else ()):
        q = _queries(runs, layer, number)
        options = {**call.options, "cu_seqlens_q": mx.array([0, len(q)])}
        # A query's first lse was over tokens that may be gone.
        _, lse = pool.attend(q, table, length, return_lse=True, **options)
        scores = pool.scores(q, table, length, lse, **options)
        mass = mass + scores.reshape(heads, -1, mass.shape[1]).sum(axis=1)
    return mass


def _queries(runs: Runs, layer: int, number: int) -> mx.array:
    """Those of the latest steps that all made this call."""
    shape = runs[-1].calls[layer][number].q.shape[1:]

    def has_call(run: Run) -> bool:
        calls = run.calls.get(layer, ())
        return number < len(calls) and calls[number].q.shape[1:] == shape

    latest = list(itertools.takewhile(has_call, reversed(runs)))[::-1]
    # One join and one gather cost the host less than a slice for each step.
    arrays = [run.calls[layer][number].q for run in latest]
    offsets = itertools.accumulate(map(len, arrays), initial=0)
    rows = [
        offset + run.row + index
        for run, offset in zip(latest, offsets, strict=False)
        for index in range(run.end - run.start)
    ]
    return mx.concatenate(arrays)[mx.array(rows)]
