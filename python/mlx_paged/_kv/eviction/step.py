"""A step in the layers that evict: it keeps the latest queries, and refuses what would be wrong."""

from typing import Any

import mlx.core as mx

from ..._base.checks import expect_array
from ..._base.options import supported_by
from ..batch import GroupStep
from ..blocks import Growth
from .group import EvictingGroup
from .queries import Call, QuerySpan

_REFUSED = [name for name in supported_by("batch") if name not in supported_by("eviction")]


class EvictingStep(GroupStep):
    def __init__(self, group: EvictingGroup, growths: list[Growth]) -> None:
        super().__init__(group, growths)
        self._calls: dict[int, list[Call]] = {}
        wanted = list(map(group.wanted_queries, growths))
        self._keeps_queries = any(wanted)
        # A long step's queries outweigh its keys and values, so the wanted ones are copied out.
        is_long = max(self._counts) > group.layout.queries
        rows: list[int] = []
        for (table, length, count), kept, end in zip(
            growths, wanted, self._offsets[1:], strict=True
        ):
            if count:
                row = len(rows) if is_long else end - kept
                group.add_span(
                    table, QuerySpan(self._calls, row, length + count - kept, length + count)
                )
                rows += range(end - kept, end)
        self._rows = mx.array(rows) if is_long and rows else None

    def attend(self, layer: int, q: mx.array, window: int | None, options: dict[str, Any]) -> Any:
        given = {**options, "window": window}
        refuse_positional("BatchStep.attend", layer, **{name: given.get(name) for name in _REFUSED})
        if not self._keeps_queries:
            return super().attend(layer, q, window, options)
        call = self._call(expect_array("BatchStep.attend", "q", q), options)
        if self._rows is not None:
            q = mx.depends(q, call.q)  # until it is evaluated, the copy would keep all of q alive
        result = super().attend(layer, q, window, options)
        self._calls.setdefault(layer, []).append(call)
        return result

    def decode(
        self, layer: int, q: mx.array, window: int | None, options: dict[str, Any]
    ) -> mx.array:
        refuse_positional("BatchStep.attend", layer, window=window)
        result = super().decode(layer, q, window, options)
        if self._keeps_queries:
            self.keep_queries(layer, q.squeeze(2), options)
        return result

    def keep_queries(self, layer: int, q: mx.array, options: dict[str, Any]) -> list[mx.array]:
        """For a caller that attends by other means. It should evaluate the result with its own."""
        if not self._keeps_queries:
            return []
        call = self._call(q, options)
        self._calls.setdefault(layer, []).append(call)
        return [call.q]

    def _call(self, q: mx.array, options: dict[str, Any]) -> Call:
        # A handle of our own, since the caller may assign to theirs.
        return Call.of(mx.array(q) if self._rows is None else q[self._rows], options)


def refuse_positional(operation: str, layer: int, **options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(
                f"[{operation}] {name} cannot apply to layer {layer}, which evicts: it takes a "
                "token's slot for its position, and eviction moves tokens to other slots."
            )
