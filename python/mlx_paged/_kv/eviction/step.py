"""A step in the layers that evict: it keeps the latest queries, and refuses what would be wrong."""

import copy
from typing import Any

import mlx.core as mx

from ..._base.options import supported_by
from ..._base.types import Stream
from ..blocks import Growth
from ..group_step import GroupStep, TokenRows
from ..pools import Writes
from .group import EvictingGroup
from .queries import Call, QuerySpan

_REFUSED = [name for name in supported_by("batch") if name not in supported_by("eviction")]


class EvictingStep(GroupStep):
    def __init__(
        self, group: EvictingGroup, growths: list[Growth], rows: TokenRows, writes: Writes
    ):
        super().__init__(group, growths, rows, writes)
        self._calls: dict[int, list[Call]] = {}
        wanted = list(map(group.wanted_queries, growths))
        self._keeps_queries = any(wanted)
        # A long step's queries outweigh its keys and values, so the wanted ones are copied out.
        is_long = max(rows.counts) > group.layout.queries
        copied: list[int] = []
        for index, (table, length, count) in enumerate(growths):
            if count:
                kept, end = wanted[index], rows.offsets[index + 1]
                row = len(copied) if is_long else end - kept
                span = QuerySpan(self._calls, row, length + count - kept, length + count)
                self.tables[index] = group.with_span(table, span)
                copied += range(end - kept, end)
        self._copied = mx.array(copied) if is_long and copied else None

    def attend(self, layer: int, q: mx.array, window: int | None, options: dict[str, Any]) -> Any:
        given = {**options, "window": window}
        refuse_positional("BatchStep.attend", layer, **{name: given.get(name) for name in _REFUSED})
        if not self._keeps_queries:
            return super().attend(layer, q, window, options)
        call, q = self._call(q, options)
        result = super().attend(layer, q, window, options)
        self._calls.setdefault(layer, []).append(call)
        self._record(layer)  # the queries are lost with the write, if it is never evaluated
        return result

    def decode(
        self,
        layer: int,
        q: mx.array,
        window: int | None,
        options: dict[str, Any],
        return_lse: bool = False,
    ) -> Any:
        refuse_positional("BatchStep.attend", layer, window=window)
        result = super().decode(layer, q, window, options, return_lse)
        self.note_queries(layer, q, options)
        return result

    def index_scores(self, layer: int, q: mx.array, weights: mx.array, stream: Stream) -> mx.array:
        raise _refusal("BatchStep.index_scores", layer, "index_scores")

    def note_queries(self, layer: int, q: mx.array, options: dict[str, Any]) -> mx.array:
        if self._keeps_queries:
            call, q = self._call(q, options)
            self._calls.setdefault(layer, []).append(call)
        return q

    def _call(self, q: mx.array, options: dict[str, Any]) -> tuple[Call, mx.array]:
        """What is kept of the queries, and the queries to attend with."""
        if self._copied is None:
            # A handle of our own, since the caller may assign to theirs.
            return Call.of(copy.copy(q), options), q
        call = Call.of(q[self._copied], options)
        return call, mx.depends(q, call.q)  # until it is evaluated, the copy keeps all of q alive


def refuse_positional(operation: str, layer: int, **options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise _refusal(operation, layer, name)


def _refusal(operation: str, layer: int, name: str) -> ValueError:
    return ValueError(
        f"[{operation}] {name} cannot apply to layer {layer}, which evicts: it takes a token's "
        "slot for its position, and eviction moves tokens to other slots."
    )
