"""Decode steps through `mx.compile`, which spares the host the Python of every layer.

A pool changes in place, and a trace would keep the tables of its first step. So the traced function
gets a stand-in for the step, made of its own arguments, and returns the pools' new arrays.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from .batch import BatchStep
from .blocks import BlockGroup
from .group_step import GroupStep, TokenRows

# Each trace holds a few hundred kilobytes, and serves one size of the tables and of the pools.
_MOST_TRACES = 64

# Tables are padded, so that growing sequences seldom need a new trace: to a multiple of this many
# blocks, or of up to an eighth of their width if that is more.
_LEAST_PADDING = 16

Forward = Callable[[BatchStep, Any], Any]
Batch = tuple[mx.array, mx.array]  # a group's block tables and context lengths
Planes = list[list[mx.array]]  # the arrays of each of a group's pools


class CompiledDecode:
    """Runs `forward(step, arguments)`, whose arguments and result are trees of arrays.

    `forward` is called only for new shapes, so it may depend on nothing else that changes. Each
    layer must call `write_decode` and `attend_decode`. If it raises, the step is as it was.
    """

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._traces: dict[tuple[Any, ...], Callable[..., Any]] = {}

    @staticmethod
    def takes(step: BatchStep) -> bool:
        """Eviction, four bits and shared prefixes decide on the host what each step does."""
        return all(type(part) is GroupStep and part.fuses for part in step._groups)

    def forget(self) -> None:
        self._traces.clear()

    def __call__(self, step: BatchStep, arguments: Any) -> Any:
        parts: list[Any] = step._groups
        batches = [(_padded(part._host_tables), part.batch[1]) for part in parts]
        groups = [part.group for part in parts]
        key = *(tables.shape for tables, _ in batches), *(g.allocator.capacity for g in groups)
        # It is out of the dict during the call, since MLX would keep half of an interrupted trace.
        trace = self._traces.pop(key, None) or mx.compile(
            functools.partial(_on_stand_ins, self._forward, groups)
        )
        result, planes = trace(batches, [*map(_planes, parts)], arguments)
        self._traces[key] = trace
        if len(self._traces) > _MOST_TRACES:
            del self._traces[next(iter(self._traces))]
        for part, of_group in zip(parts, planes, strict=True):
            for (layer, pool), arrays in zip(part.group.pools.items(), of_group, strict=True):
                pool._arrays = arrays
                part._record(layer)
        return result


class _TracedStep(GroupStep):
    """It can only `decode`. All else needs tables on the host, and raises for lack of them."""

    fuses = True

    def __init__(self, group: BlockGroup, batch: Batch, planes: Planes) -> None:
        self.group = copy.copy(group)
        self.group.pools = copy.copy(group.pools)
        for (layer, pool), arrays in zip(group.pools.items(), planes, strict=True):
            self.group.pools[layer] = pool._on_arrays(arrays)
        self._seen_batch, self._counts = batch, [1] * len(batch[1])
        self._cu_seqlens, self.hidden = None, 0
        self.results, self._plans, self.deferred = {}, {}, {}


def _on_stand_ins(
    forward: Forward,
    groups: list[BlockGroup],
    batches: list[Batch],
    planes: list[Planes],
    arguments: Any,
) -> tuple[Any, list[Planes]]:
    parts = list(map(_TracedStep, groups, batches, planes))
    result = forward(BatchStep([*parts], rows=TokenRows([], parts[0]._counts)), arguments)
    if any(len(part.results) < len(part.group.pools) for part in parts):
        raise ValueError("A compiled decode must attend in every layer.")
    return result, list(map(_planes, parts))


def _planes(part: GroupStep) -> Planes:
    return [pool._arrays for pool in part.group.pools.values()]


def _padded(tables: NDArray[np.int32]) -> mx.array:
    rows, width = tables.shape
    grain = max(_LEAST_PADDING, 1 << max(width.bit_length() - 4, 0))
    padded = np.zeros((rows, width + -width % grain), np.int32)
    padded[:, :width] = tables
    return mx.array(padded)
