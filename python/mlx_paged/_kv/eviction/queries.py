"""A sequence's latest queries, which are kept to score its tokens with."""

import itertools
from typing import Any, NamedTuple

import mlx.core as mx

from ..._base.options import passed_on_by
from ..._ops.pool import KVPool

_SCORE_OPTIONS = passed_on_by("eviction")


class Call(NamedTuple):
    """One call of attention in a step. Several layers of a model may share one layer's keys."""

    q: mx.array  # `[T, H, D]`, or a decode's `[S, H, 1, D]`
    options: dict[str, Any]

    @classmethod
    def of(cls, q: mx.array, options: dict[str, Any]) -> "Call":
        return cls(q, {name: options[name] for name in _SCORE_OPTIONS if name in options})

    @property
    def row_shape(self) -> tuple[int, int]:
        return self.q.shape[1], self.q.shape[-1]

    def rows(self) -> mx.array:
        return self.q.squeeze(2) if self.q.ndim == 4 else self.q


class QuerySpan(NamedTuple):
    """A sequence's queries at the positions `start` to `end`, from `row` on in a step's calls."""

    calls: dict[int, list[Call]]  # by layer
    row: int
    start: int
    end: int


QuerySpans = tuple[QuerySpan, ...]  # oldest first, without a gap, up to the sequence's last token


def between(spans: QuerySpans, start: int, end: int) -> QuerySpans:
    return tuple(
        QuerySpan(span.calls, span.row + first - span.start, first, last)
        for span in spans
        if (first := max(span.start, start)) < (last := min(span.end, end))
    )


def attention_mass(
    spans: QuerySpans, layer: int, pool: KVPool, table: mx.array, length: mx.array
) -> mx.array:
    """`[Hkv, slots]` for one sequence. It is zero in a layer that had no queries."""
    heads = pool._arrays[0].shape[1]
    mass = mx.zeros((heads, table.size * pool.block_size))
    for number, call in enumerate(spans[-1].calls.get(layer, ()) if spans else ()):
        q = _queries(spans, layer, number)
        options = {**call.options, "cu_seqlens_q": mx.array([0, len(q)])}
        # Compute lse again: that of the query's own step included tokens that may now be evicted.
        _, lse = pool.attend(q, table, length, return_lse=True, **options)
        scores = pool.scores(q, table, length, lse, **options)
        mass = mass + scores.reshape(heads, -1, mass.shape[1]).sum(axis=1)
    return mass


def _queries(spans: QuerySpans, layer: int, number: int) -> mx.array:
    """The queries of a layer's `number`-th call, from the latest steps that all made that call."""
    shape = spans[-1].calls[layer][number].row_shape

    def has_call(span: QuerySpan) -> bool:
        calls = span.calls.get(layer, ())
        return number < len(calls) and calls[number].row_shape == shape

    latest = list(itertools.takewhile(has_call, reversed(spans)))[::-1]
    # One join and one gather cost the host less than a slice for each step.
    arrays = [span.calls[layer][number].rows() for span in latest]
    offsets = itertools.accumulate(map(len, arrays), initial=0)
    rows = [
        offset + span.row + index
        for span, offset in zip(latest, offsets, strict=False)
        for index in range(span.end - span.start)
    ]
    return mx.concatenate(arrays)[mx.array(rows)]
