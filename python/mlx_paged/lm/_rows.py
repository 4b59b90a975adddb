"""The sequences behind a model's list of caches.

mlx-lm makes each change once per layer, but a sequence spans all layers. So the layers share one
`SequenceRows`: the first to ask makes the change, and the others only catch up.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from .._kv.batch import BatchStep
from .._kv.manager import BlockManager
from .._kv.sequence import PagedSequence
from ._layouts import Layout

Result = TypeVar("Result")


@dataclass
class Installation:
    """What all caches of an installed model have in common."""

    manager: BlockManager
    layouts: Sequence[Layout]  # of the manager's layers
    has_stock_layers: bool
    fingerprint: Callable[[], str]
    evicts: bool = False
    has_indexer: bool = False
    # Whether the model does more with its keys and values than pass them on. Then mlx-lm cannot
    # quantise them either, but `kv_bits` is harmless until it tries.
    handles_contents: bool = False
    is_installed: bool = True

    @property
    def has_rotary_latents(self) -> bool:
        """Whether a token joins a latent vector and rotary dims, to which int8 gives one scale."""
        layers = self.manager.layers
        return any(s.latent and s.value_dim != s.head_dim for s in layers)

    def expect_installed(self) -> None:
        if not self.is_installed:
            raise RuntimeError(
                "[mlx_paged.lm] This cache is from before uninstall. Make a new one, or save it "
                "with save_prompt_cache and load it again."
            )


class Step:
    """A forward pass over `[batch, width]` tokens, of which each row's first `counts` are real."""

    def __init__(self, batch: BatchStep, counts: list[int], width: int) -> None:
        self.batch, self.counts, self.width = batch, counts, width
        self.is_decode = width == 1 and all(counts)
        self._real: mx.array | None = None
        if min(counts) < width:
            is_real = (np.arange(width) < np.array(counts)[:, None]).ravel()
            self._real = mx.array(np.flatnonzero(is_real).astype(np.int32))
            # Padding repeats some real token's result: nothing reads it, and it is finite.
            self._padded = mx.array(np.maximum(is_real.cumsum() - 1, 0).astype(np.int32))

    def pack(self, x: mx.array) -> mx.array:
        """`[batch, heads, width, D]` to `[real tokens, heads, D]`."""
        x = x.squeeze(2) if self.width == 1 else x.swapaxes(1, 2).flatten(0, 1)
        return x if self._real is None else x[self._real]

    def unpack(self, x: mx.array) -> mx.array:
        if self._real is not None:
            x = x[self._padded]
        if self.width == 1:
            return mx.expand_dims(x, 2)
        return mx.unflatten(x, 0, (-1, self.width)).swapaxes(1, 2)


class SequenceRows:
    """The sequence behind each row of mlx-lm's batch, for all the layers' caches."""

    def __init__(
        self, installation: Installation, sequences: list[PagedSequence], is_batch: bool
    ) -> None:
        self.installation, self.sequences = installation, sequences
        # mlx-lm's batch caches have an offset for each row, and its others one int.
        self.is_batch = is_batch
        self._unread: list[int] | None = None  # of each right-padded prompt, the real tokens left
        self._layers = range(len(installation.manager.layers))
        self._behind: set[int] = set()
        self._change: Hashable = None
        self._result: Any = None
        self._offset: int | mx.array | None = None
        self._old_offset: int | mx.array = 0
        self._derived: dict[Hashable, tuple[SequenceRows, set[int]]] = {}

    def offset(self, layer: int) -> int | mx.array:
        if layer in self._behind:
            return self._old_offset
        if self._offset is None:
            lengths = [len(sequence) for sequence in self.sequences]
            self._offset = mx.array(lengths, mx.int32) if self.is_batch else lengths[0]
        return self._offset

    def change(self, layer: int, name: Hashable, make: Callable[..., Result], *args: Any) -> Result:
        """Calls `make` for the first layer that asks, and gives the others the same result."""
        if layer not in self._behind or name != self._change:
            self.expect_in_step()
            old_offset = self.offset(layer)
            self._result = make(*args)
            self._change, self._old_offset, self._offset = name, old_offset, None
            self._behind.update(self._layers)
            self._derived.clear()
        self._behind.remove(layer)
        return self._result  # type: ignore[no-any-return]

    def derive(
        self, layer: int, name: Hashable, make: Callable[[], "SequenceRows"]
    ) -> "SequenceRows":
        """As `change`, for new rows that leave these as they are."""
        if name not in self._derived or layer not in self._derived[name][1]:
            self._derived[name] = make(), set(self._layers)
        rows, waiting = self._derived[name]
        waiting.remove(layer)
        if not waiting:
            del self._derived[name]
        return rows

    def expect_in_step(self) -> None:
        if self._behind:
            raise RuntimeError(
                f"[mlx_paged.lm] Only some layers of this cache took its last change, "
                f"{self._change}, so it cannot be used. Make each call on all of its layers, and "
                "start from a new cache after a forward pass that was interrupted."
            )

    def forks(self) -> list[PagedSequence]:
        self.expect_in_step()
        return [sequence.fork() for sequence in self.sequences]

    def copy(self) -> "SequenceRows":
        rows = SequenceRows(self.installation, self.forks(), self.is_batch)
        rows._unread = self._unread
        return rows

    def check_room(self, width: int) -> None:
        if not self._behind:  # else the pass has begun, and has its blocks
            self.installation.manager.check_append(
                self.sequences, self._counts(len(self.sequences), width)
            )

    def append(self, batch: int, width: int) -> Step:
        self.installation.expect_installed()
        sequences = self.sequences
        if batch != len(sequences):
            if self.is_batch or any(map(len, sequences)):
                raise ValueError(
                    f"[mlx_paged.lm] The cache holds {len(sequences)} sequences, but the model "
                    f"was given {batch}."
                )
            sequences = [self.installation.manager.new_sequence() for _ in range(batch)]
        counts = self._counts(batch, width)
        step = Step(self.installation.manager.append(sequences, counts), counts, width)
        self.sequences = sequences
        if self._unread is not None:
            self._unread = [left - count for left, count in zip(self._unread, counts, strict=True)]
        return step

    def max_trim(self, wanted: int) -> int | None:
        """The tokens that trimming `wanted` removes, or None if a window is in the way."""
        count = max(min(wanted, *map(len, self.sequences)), 0)
        too_short = [sequence for sequence in self.sequences if count > sequence.max_kv_trim]
        # Speculative decoding would not notice a trim that did nothing.
        if any(sequence.evicted for sequence in too_short):
            raise ValueError(
                f"[mlx_paged.lm] {count} tokens cannot be trimmed: after an eviction, this cache "
                f"can take back {min(sequence.max_kv_trim for sequence in too_short)}. Trim fewer, "
                "draft fewer, or raise the eviction's recent."
            )
        return None if too_short else count

    def trim(self, wanted: int) -> int:
        count = self.max_trim(wanted) or 0
        for sequence in self.sequences:
            sequence.trim(count, kv_only=True)  # recurrent states are in mlx-lm's own caches
        return count

    def keep(self, indices: Sequence[int]) -> None:
        """A row that is kept twice is forked."""
        kept: dict[PagedSequence, None] = {}
        for sequence in [self.sequences[index] for index in indices]:
            kept[sequence.fork() if sequence in kept else sequence] = None
        self.sequences, self.is_batch = list(kept), True
        if self._unread is not None:
            self._unread = [self._unread[index] for index in indices]

    def extend(self, other: "SequenceRows") -> None:
        self.sequences, self.is_batch = self.sequences + other.forks(), True

    def expect_padding(self, lengths: Sequence[int] | None) -> None:
        self._unread = None if lengths is None else list(lengths)

    def _counts(self, batch: int, width: int) -> list[int]:
        if self._unread is None:
            return [width] * batch
        return [min(left, width) for left in self._unread]
