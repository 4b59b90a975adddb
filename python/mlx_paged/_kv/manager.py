"""Sequences that share the blocks of a model's pools."""

import collections
import functools
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import mlx.core as mx

from .._base.checks import expect_array, expect_count, outside_tracing
from .._base.errors import argument_error
from .._base.options import PoolDtype
from .._ops.pool import KVPool
from .batch import BatchStep, GroupStep
from .blocks import BlockGroup, BlockTable, Growth
from .budget import OutOfBlocksError, bytes_of, default_budget, fit_pools
from .eviction import EvictingGroup, EvictingStep, Eviction, lay_out
from .layer_spec import LayerSpec
from .sequence import PagedSequence


class Usage(NamedTuple):
    """The blocks in use, and those of them that only idle sequences hold."""

    blocks: int
    idle_blocks: int
    idle_bytes: int


class BlockManager:
    """The pools of a model's attention layers, and the sequences that live in them.

    Pools start empty, and grow and shrink with demand. A call that raises changes no sequence.
    One thread at a time may run steps; any thread may free a sequence or read the byte counts.

    Args:
        layers: One :class:`LayerSpec` for each attention layer.
        block_size: Tokens per block.
        kv_cache_dtype: As in :class:`KVPool`.
        max_bytes: The most that all pools may hold together. Default: three quarters of the
            device's memory, less what MLX holds now.
        trim_margin: Tokens kept behind each window, so that as many can be trimmed. The tokens of
            a sequence's latest step can always be trimmed.
        eviction: Holds each sequence to a budget of tokens. Default: all tokens stay.
    """

    def __init__(
        self,
        layers: Sequence[LayerSpec],
        *,
        block_size: int = 16,
        kv_cache_dtype: PoolDtype = "auto",
        max_bytes: int | None = None,
        trim_margin: int = 0,
        eviction: Eviction | None = None,
    ) -> None:
        operation = "BlockManager"
        self._layers = tuple(layers)
        block_size = expect_count(operation, "block_size", block_size, least=1)
        trim_margin = expect_count(operation, "trim_margin", trim_margin, least=0)
        self._max_bytes = (
            default_budget()
            if max_bytes is None
            else expect_count(operation, "max_bytes", max_bytes, 1)
        )
        layout = None if eviction is None else lay_out(operation, eviction, block_size)
        self._pool_makers: list[Callable[[int], KVPool]] = []
        by_window: dict[int | None, list[int]] = {}
        for index, spec in enumerate(self._layers):
            if not isinstance(spec, LayerSpec):
                kind = type(spec).__name__
                raise argument_error(
                    operation, f"layers[{index}] must be a LayerSpec, but is {kind}.", TypeError
                )
            if spec.window is not None:
                expect_count(operation, f"layers[{index}].window", spec.window, least=1)
            by_window.setdefault(spec.window, []).append(index)
            self._pool_makers.append(
                functools.partial(
                    KVPool,
                    num_kv_heads=spec.num_kv_heads,
                    head_dim=spec.head_dim,
                    v_head_dim=spec.v_head_dim,
                    dtype=spec.dtype,
                    block_size=block_size,
                    kv_cache_dtype=kv_cache_dtype,
                )
            )
        self._groups: list[BlockGroup] = []
        self._evicting: EvictingGroup | None = None
        for window, indices in by_window.items():
            makers = {i: self._pool_makers[i] for i in indices}
            if window is None and layout:
                self._evicting = EvictingGroup(makers, block_size, layout)
                self._groups.append(self._evicting)
            else:
                self._groups.append(BlockGroup(makers, block_size, window, trim_margin))
        self._freed: collections.deque[list[BlockTable]] = collections.deque()
        self._lock = threading.RLock()
        self._step: BatchStep | None = None
        self._peak_used_bytes = 0

    @property
    def layers(self) -> tuple[LayerSpec, ...]:
        return self._layers

    @property
    def max_bytes(self) -> int:
        return self._max_bytes

    @property
    def used_bytes(self) -> int:
        """The blocks that sequences hold, a shared one counted once."""
        with self._lock:
            self._collect()
            return bytes_of(self._groups, [group.used for group in self._groups])

    @property
    def peak_used_bytes(self) -> int:
        """The most that ``used_bytes`` has been."""
        return self._peak_used_bytes

    @property
    def reserved_bytes(self) -> int:
        """What the pools hold, in use or not. It never exceeds ``max_bytes``."""
        with self._lock:
            return bytes_of(self._groups, [group.capacity for group in self._groups])

    def new_sequence(self) -> PagedSequence:
        """An empty sequence."""
        with self._lock:
            return PagedSequence(self, [group.new_table() for group in self._groups], 0)

    def append(
        self, sequences: Sequence[PagedSequence], counts: int | Sequence[int] = 1
    ) -> BatchStep:
        """Lengthens each sequence by its count, and returns the step that fills the new slots.

        With ``eviction``, a growing sequence that has reached its budget is cut first.

        Raises:
            OutOfBlocksError: If the blocks do not fit in ``max_bytes``.
        """
        operation = outside_tracing("BlockManager.append")
        with self._lock:
            counts = self._checked_counts(operation, sequences, counts)
            growths = self._growths(operation, sequences, counts)
            growing = [[growth for growth in part if growth[2]] for part in growths]
            demands = self._affordable(operation, growing)
            if self._evicting:
                self._evict(self._evicting, growing)
            for group, part in zip(self._groups, growing, strict=True):
                group.slide(part)
            self._make_room(demands)
            for group, part in zip(self._groups, growing, strict=True):
                group.extend(part)
            for sequence, count in zip(sequences, counts, strict=True):
                sequence._length += count
            self._step = BatchStep(list(map(_group_step, self._groups, growths)))
            return self._step

    def restore(self, length: int, contents: Sequence[tuple[mx.array, mx.array]]) -> PagedSequence:
        """A sequence of ``length`` tokens, from each layer's :meth:`PagedSequence.read`.

        Raises:
            OutOfBlocksError: If the blocks do not fit in ``max_bytes``.
        """
        operation = outside_tracing("BlockManager.restore")
        length = expect_count(operation, "length", length, least=0)
        if len(contents) != len(self._layers):
            raise argument_error(
                operation,
                f"contents must have {len(self._layers)} entries, one for each "
                f"layer, but has {len(contents)}.",
            )
        for layer, (spec, (k, v)) in enumerate(zip(self._layers, contents, strict=True)):
            _check_contents(operation, layer, spec, length, k, v)
        held = [min(len(contents[i][0]) for i in group.layer_bytes) for group in self._groups]
        starts = list(zip(self._groups, [length - count for count in held], strict=True))
        with self._lock:
            self._collect()
            demands = [group.used + group.blocks_for(length, start) for group, start in starts]
            self._check_budget(operation, demands)
            self._make_room(demands)
            tables = [group.new_table(length, start) for group, start in starts]
        sequence = PagedSequence(self, tables, length)
        for (group, table), count in zip(sequence._held(operation), held, strict=True):
            slots = group.held_slots(table, length)
            for layer, pool in group.pools.items():
                k, v = (rows[len(rows) - count :] for rows in contents[layer])
                pool.write(k, v, slots)
                pool.eval()
        return sequence

    def shrink(self) -> None:
        """Returns the memory of all free blocks, by moving the others together."""
        outside_tracing("BlockManager.shrink")
        with self._lock:
            self._collect()
            self._end_step()
            for group in self._groups:
                group.resize(group.used)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("[BlockManager] A manager cannot be copied or pickled.")

    def _check_append(self, sequences: Sequence[PagedSequence], counts: list[int]) -> None:
        """Raises what `append` would, and changes nothing."""
        operation = "BlockManager.append"
        with self._lock:
            growths = self._growths(operation, sequences, counts)
            self._affordable(operation, [[g for g in part if g[2]] for part in growths])

    def _most_growth(self, length: int, final_length: int, longest_step: int) -> int:
        """The most bytes that one sequence adds to `used_bytes` on its way to `final_length`."""
        blocks = [group.most_growth(length, final_length, longest_step) for group in self._groups]
        return bytes_of(self._groups, blocks)

    def _usage(self, idle: Sequence[PagedSequence]) -> Usage:
        with self._lock:
            self._collect()
            held = [sequence._held("BlockManager") for sequence in idle]
            groups = self._groups
            blocks = [g.held_only_by([pairs[i][1] for pairs in held]) for i, g in enumerate(groups)]
            return Usage(sum(g.used for g in groups), sum(blocks), bytes_of(groups, blocks))

    def _pending_arrays(self, layer: int) -> list[mx.array]:
        """To evaluate these is to finish the layer's writes."""
        self._flush()
        pools = [group.pools[layer] for group in self._groups if layer in group.pools]
        return list(pools[0]._arrays) if pools else []

    def _make_pool(self, layer: int, num_blocks: int) -> KVPool:
        return self._pool_makers[layer](num_blocks)

    def _checked_counts(
        self, operation: str, sequences: Sequence[PagedSequence], counts: int | Sequence[int]
    ) -> list[int]:
        if isinstance(sequences, PagedSequence):
            raise TypeError(f"[{operation}] sequences must be a list, but is one PagedSequence.")
        for index, sequence in enumerate(sequences):
            if not isinstance(sequence, PagedSequence) or sequence._manager is not self:
                raise ValueError(f"[{operation}] sequences[{index}] is not from this manager.")
        if len(set(sequences)) != len(sequences):
            raise ValueError(f"[{operation}] A sequence comes twice. Fork it to continue it twice.")
        if not hasattr(counts, "__len__"):
            counts = [counts] * len(sequences)
        checked = [expect_count(operation, "each of counts", count, least=0) for count in counts]  # type: ignore[union-attr]
        if len(checked) != len(sequences):
            raise ValueError(
                f"[{operation}] counts must have one entry for each of the {len(sequences)} "
                f"sequences, but has {len(checked)}."
            )
        if not any(checked):
            raise ValueError(f"[{operation}] A step needs at least one new token, but has none.")
        return checked

    def _growths(
        self, operation: str, sequences: Sequence[PagedSequence], counts: list[int]
    ) -> list[list[Growth]]:
        growths: list[list[Growth]] = [[] for _ in self._groups]
        for sequence, count in zip(sequences, counts, strict=True):
            for part, (_, table) in zip(growths, sequence._held(operation), strict=True):
                part.append((table, sequence._length, count))
        return growths

    def _affordable(self, operation: str, growths: list[list[Growth]]) -> list[int]:
        self._collect()
        demands = list(map(BlockGroup.demand, self._groups, growths))
        self._check_budget(operation, demands)
        if self._evicting:
            self._check_budget(operation, self._demands_while_evicting(self._evicting, growths))
        return demands

    def _demands_while_evicting(
        self, evicting: EvictingGroup, growths: list[list[Growth]]
    ) -> list[int]:
        return [
            evicting.demand_while_evicting(part) if group is evicting else group.used
            for group, part in zip(self._groups, growths, strict=True)
        ]

    def _evict(self, evicting: EvictingGroup, growths: list[list[Growth]]) -> None:
        if due := evicting.due(growths[self._groups.index(evicting)]):
            self._make_room(self._demands_while_evicting(evicting, growths))
            for table, length, _ in due:
                evicting.evict(table, length)

    def _check_budget(self, operation: str, demands: list[int]) -> None:
        if (needed := bytes_of(self._groups, demands)) > self._max_bytes:
            used = bytes_of(self._groups, [group.used for group in self._groups])
            raise OutOfBlocksError(
                f"[{operation}] The cache would need {needed:,} bytes, but max_bytes is "
                f"{self._max_bytes:,}, of which {used:,} are in use. Free a sequence, raise "
                "max_bytes, or use an 8-bit kv_cache_dtype."
            )

    def _make_room(self, demands: list[int]) -> None:
        self._end_step()
        fit_pools(self._groups, demands, self._max_bytes)
        self._peak_used_bytes = max(self._peak_used_bytes, bytes_of(self._groups, demands))

    def _flush(self) -> None:
        if self._step is not None:
            self._step._flush()

    def _end_step(self) -> None:
        if self._step is not None:
            self._step._end()

    def _collect(self) -> None:
        while self._freed:
            for group, table in zip(self._groups, self._freed.popleft(), strict=True):
                group.drop(table)


def _group_step(group: BlockGroup, growths: list[Growth]) -> GroupStep:
    if isinstance(group, EvictingGroup):
        return EvictingStep(group, growths)
    return GroupStep(group, growths)


def _check_contents(
    operation: str, layer: int, spec: LayerSpec, length: int, k: mx.array, v: mx.array
) -> None:
    least = length if spec.window is None else min(length, spec.window - 1)
    for name, rows, size in (("keys", k, spec.head_dim), ("values", v, spec.v_head_dim)):
        name, shape = f"The {name} of layer {layer}", (spec.num_kv_heads, size or spec.head_dim)
        expect_array(operation, name, rows)
        if rows.shape[1:] != shape or rows.dtype != spec.dtype:
            raise argument_error(
                operation,
                f"{name} must be [tokens, {shape[0]}, {shape[1]}] in {spec.dtype}, "
                f"but are {list(rows.shape)} in {rows.dtype}.",
            )
        if not least <= len(rows) <= length or len(rows) != len(k):
            raise argument_error(
                operation,
                f"{name} must hold the last {least} to {length} tokens, keys and "
                f"values alike, but hold {len(rows)}.",
            )
