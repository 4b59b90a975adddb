"""Decode passes that replay a trace of the model, instead of running its Python again.

On a fast GPU a small model waits for the host, and a third of the host's time is that Python.
"""

import copy
import functools
import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from ..._kv.batch import BatchStep
from ..._kv.compiled import CompiledDecode
from ..._kv.sequence import PagedSequence
from .._rows import Installation, SequenceRows, Step

log = logging.getLogger("mlx_paged.engine")

# A trace costs about as much as this many passes, so a batch must first last that long. Only its
# own age counts, and not which traces exist: then the same requests always get the same rounding.
PASSES_BEFORE_A_TRACE = 5

# The model's logits, from its rows, its stock caches, which it updates, and its tokens.
ModelCall = Callable[[SequenceRows, list[Any], mx.array], mx.array]


def pays() -> bool:
    """A CPU's time is all arithmetic, and to compile for it takes a C++ compiler."""
    return mx.default_device().type == mx.gpu


class GrownRows(SequenceRows):
    """Rows of a decode whose sequences have their new slots already."""

    def __init__(
        self,
        installation: Installation,
        sequences: list[Any],
        step: BatchStep,
        offset: int | mx.array,
    ) -> None:
        super().__init__(installation, sequences, is_batch=isinstance(offset, mx.array))
        self._step, self._offset = step, offset

    def check_room(self, width: int) -> None:
        pass

    def append(self, batch: int, width: int) -> Step:
        return Step(self._step, [1] * batch, width)


class CompiledModel:
    """For a model that takes batches, and whose stock caches are all `ArraysCache`.

    In a trace, positions are an array and the sequences are missing. So a model that looks at
    either on the host raises there, and from then on it runs as it is.
    """

    def __init__(self, installation: Installation, run: ModelCall, blank_stock: list[Any]) -> None:
        self._installation, self._run = installation, run
        self._decode: CompiledDecode | None = CompiledDecode(
            functools.partial(_traced, installation, run, blank_stock)
        )
        self._members: list[weakref.ref[PagedSequence]] = []
        self._passes = 0

    def is_due(self, sequences: Sequence[PagedSequence]) -> bool:
        """Ask once for each decode pass."""
        members = list(map(weakref.ref, sequences))
        self._passes = self._passes + 1 if members == self._members else 0
        self._members = members
        return self._is_replaying

    def forget(self) -> None:
        """A trace holds the model's weights and attributes as they were."""
        if self._decode:
            self._decode.forget()

    def note_failure(self) -> None:
        """Fused kernels are built only at evaluation, so a trace may be the cause."""
        if self._is_replaying:
            log.warning("A compiled pass failed, so the model's Python now runs at each step.")
            self._decode = None

    @property
    def _is_replaying(self) -> bool:
        return self._decode is not None and self._passes >= PASSES_BEFORE_A_TRACE

    def decode(
        self, sequences: list[PagedSequence], stock: list[Any], tokens: mx.array
    ) -> mx.array:
        lengths = list(map(len, sequences))
        offset, step = mx.array(lengths, mx.int32), self._installation.manager.append(sequences)
        if self._decode and self._decode.takes(step):
            try:
                logits, states = self._decode(step, (tokens, offset, _states(stock)))
            except Exception as error:  # a model may raise anything
                log.info("The model cannot be compiled, so its Python runs at each step: %r", error)
                self._decode = None
            else:
                for leaf, own in zip(stock, states, strict=True):
                    leaf.cache = own
                return logits  # type: ignore[no-any-return]
        rows = GrownRows(self._installation, sequences, step, offset if lengths[1:] else lengths[0])
        return self._run(rows, stock, tokens)


def _traced(
    installation: Installation,
    run: ModelCall,
    blank_stock: list[Any],
    step: BatchStep,
    arguments: Any,
) -> tuple[mx.array, list[Any]]:
    tokens, offset, states = arguments
    stock = list(map(copy.copy, blank_stock))
    for leaf, own in zip(stock, states, strict=True):
        leaf.cache = own
    logits = run(GrownRows(installation, [None] * len(tokens), step, offset), stock, tokens)
    for leaf, blank in zip(stock, blank_stock, strict=True):
        if any(vars(blank).get(name) is not v for name, v in vars(leaf).items() if name != "cache"):
            raise ValueError("A cache keeps more than its states.")
    return logits, _states(stock)


def _states(stock: list[Any]) -> list[Any]:
    return [leaf.cache for leaf in stock]
