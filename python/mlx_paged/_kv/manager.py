"""Sequences that share the blocks of a model's pools."""

import dataclasses
from collections.abc import Sequence, Sized
from typing import Any, NamedTuple, NoReturn, TypeVar

import mlx.core as mx

from .._base.checks import expect_array, expect_count, expect_flag, outside_tracing
from .._base.errors import argument_error
from .._base.options import FOUR_BITS, PoolDtype
from .batch import BatchStep
from .blocks import BlockGroup, BlockTable
from .budget import LEAST_GROWTH, Budget, OutOfBlocksError, default_budget
from .eviction import EvictingGroup, Eviction, lay_out
from .layer_spec import LayerSpec
from .ledger import Key, Load
from .pools import Pools
from .recent import RECENT_TOKENS, RecentGroup, layer_of
from .recovery import RecoveringLedger
from .sequence import PagedSequence
from .states import Bundle, StateGroup, StateSpec
from .window import WindowGroup

Spec = TypeVar("Spec")


class Usage(NamedTuple):
    """The blocks in use, and the blocks and bytes that only idle prefixes hold."""

    blocks: int
    idle_blocks: int
    idle_bytes: int


class BlockManager:
    """The pools of a model's attention layers, and the sequences that live in them.

    Pools start empty, and grow and shrink with demand. A call that is refused changes no sequence,
    and one that is interrupted makes all of its change or none. One thread at a time may run
    steps; any thread may free a sequence or read the byte counts.

    Args:
        layers: One :class:`LayerSpec` for each attention layer.
        block_size: Tokens per block.
        kv_cache_dtype: As in :class:`KVPool`. With 4 bits, each sequence's latest tokens are also
            kept unquantised, and attention uses those.
        max_bytes: The most that all pools and states may hold together. Default: three quarters of
            the device's memory, less what MLX holds now.
        trim_margin: Tokens kept behind each window, so that as many can be trimmed. The tokens of
            a sequence's latest step can always be trimmed.
        eviction: Holds each sequence to a budget of tokens. Default: all tokens stay.
        states: One :class:`StateSpec` for each array of a sequence's recurrent state.
        preallocate: Takes the whole budget now, so that no step has to wait for a pool to grow.
        min_growth: A pool that grows makes room for at least this many more tokens, if they fit.

    Example:
        >>> manager = mp.BlockManager([mp.LayerSpec(2, 64, dtype=mx.float32)], max_bytes=2**20)
        >>> first, second = manager.new_sequence(), manager.new_sequence()
        >>> step = manager.append([first, second], [20, 3])  # two prompts, without padding
        >>> q, k, v = mx.random.normal((3, 23, 2, 64))
        >>> step.write(0, k, v)
        >>> step.attend(0, q).shape
        (23, 2, 64)
        >>> len(first), len(second), manager.usage.blocks
        (20, 3, 3)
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
        states: Sequence[StateSpec] = (),
        preallocate: bool = False,
        min_growth: int = LEAST_GROWTH,
    ) -> None:
        operation = "BlockManager"
        self._layers = tuple(
            _with_int_window(operation, index, spec)
            for index, spec in enumerate(_specs(operation, "layers", layers, LayerSpec))
        )
        self._block_size = block_size = expect_count(operation, "block_size", block_size, least=1)
        self._kv_cache_dtype = kv_cache_dtype
        trim_margin = expect_count(operation, "trim_margin", trim_margin, least=0)
        if max_bytes is not None:
            max_bytes = expect_count(operation, "max_bytes", max_bytes, least=1)
        has_four_bits, layout = kv_cache_dtype in FOUR_BITS, None
        if eviction is not None:
            least_recent = RECENT_TOKENS + trim_margin if has_four_bits else 1
            layout = lay_out(operation, eviction, block_size, least_recent)
        groups: list[BlockGroup] = []
        for window in dict.fromkeys(spec.window for spec in self._layers):
            specs = {i: spec for i, spec in enumerate(self._layers) if spec.window == window}
            is_all_recent = has_four_bits and window is not None and window <= RECENT_TOKENS
            pools = Pools(specs, block_size, "auto" if is_all_recent else kv_cache_dtype)
            if window is not None:
                groups.append(WindowGroup(pools, window, trim_margin))
            else:
                groups.append(EvictingGroup(pools, layout) if layout else BlockGroup(pools))
            if has_four_bits and not is_all_recent:
                groups.append(RecentGroup(groups[-1], trim_margin))
        state_group = StateGroup(_specs(operation, "states", states, StateSpec))
        self._ledger = RecoveringLedger(groups, state_group)
        preallocate = expect_flag(operation, "preallocate", preallocate)
        min_growth = expect_count(operation, "min_growth", min_growth, least=1)
        self._budget = Budget(self._ledger, max_bytes or default_budget(), preallocate, min_growth)

    @property
    def layers(self) -> tuple[LayerSpec, ...]:
        """The spec of each attention layer."""
        return self._layers

    @property
    def states(self) -> tuple[StateSpec, ...]:
        """The spec of each array of a sequence's recurrent state."""
        return self._ledger.states.specs

    @property
    def block_size(self) -> int:
        """Tokens per block."""
        return self._block_size

    @property
    def kv_cache_dtype(self) -> PoolDtype:
        """The format of the pools."""
        return self._kv_cache_dtype

    @property
    def max_bytes(self) -> int:
        """The budget: the most that pools and states may hold together."""
        return self._budget.max_bytes

    @property
    def state_bytes(self) -> int:
        """The size of one sequence's recurrent states."""
        return self._ledger.states.sequence_bytes

    @property
    def used_bytes(self) -> int:
        """The blocks and states that sequences hold, idle or not, a shared one counted once."""
        return self._ledger.used_bytes()

    @property
    def peak_used_bytes(self) -> int:
        """The most that ``used_bytes`` has been."""
        return max(self._budget.peak_bytes, self.used_bytes)

    @property
    def reserved_bytes(self) -> int:
        """What the pools hold, in use or not, and the states. It never exceeds ``max_bytes``."""
        return self._ledger.bytes_of(self._ledger.reserved())

    @property
    def usage(self) -> Usage:
        """The ``blocks`` in use, and the ``idle_blocks`` and ``idle_bytes`` of idle prefixes."""
        used, busy = self._ledger.used_and_busy()
        idle_bytes = self._ledger.bytes_of(used) - self._ledger.bytes_of(busy)
        return Usage(sum(used.blocks), sum(used.blocks) - sum(busy.blocks), idle_bytes)

    def new_sequence(self) -> PagedSequence:
        """An empty sequence. It takes no memory until it grows."""
        return PagedSequence(self, [BlockTable()] * len(self._ledger.groups), 0)

    def append(
        self, sequences: Sequence[PagedSequence], counts: int | Sequence[int] = 1
    ) -> BatchStep:
        """Lengthens each sequence by its count, and returns the step that fills the new slots.

        A sequence that grows gets its own copy of shared recurrent states. With ``eviction``, one
        that has reached its budget is cut first. Idle prefixes are dropped if room is lacking.

        Raises:
            OutOfBlocksError: If the step does not fit in ``max_bytes`` even without them.
        """
        operation, ledger = outside_tracing("BlockManager.append"), self._ledger
        ledger.claim()
        keys, checked = self._batch(operation, sequences, counts)
        # A batch that goes on decoding is spared the check: a failure could only be its own.
        goes_on = ledger.is_decoding and keys == ledger.stepping and checked.count(1) == len(keys)
        if not goes_on and ledger.drop_failed():
            self._batch(operation, sequences, counts)  # refuses those that were lost
        return self._budget.grow(operation, keys, checked)

    def can_append(
        self, sequences: Sequence[PagedSequence], counts: int | Sequence[int] = 1
    ) -> bool:
        """Whether :meth:`append` would find room. It changes nothing."""
        try:
            self.check_append(sequences, counts)
        except OutOfBlocksError:
            return False
        return True

    def check_append(
        self, sequences: Sequence[PagedSequence], counts: int | Sequence[int] = 1
    ) -> None:
        """Raises what :meth:`append` would, and changes nothing."""
        operation = "BlockManager.append"
        self._budget.check_growth(operation, *self._batch(operation, sequences, counts))

    def max_growth(self, length: int, final_length: int, longest_step: int) -> int:
        """The most that one sequence adds to ``used_bytes`` between two lengths.

        It includes ``state_bytes``. Behind a window, it depends on the tokens of the longest step.
        """
        operation = "BlockManager.max_growth"
        length = expect_count(operation, "length", length, least=0)
        final_length = expect_count(operation, "final_length", final_length, least=length)
        longest_step = expect_count(operation, "longest_step", longest_step, least=1)
        blocks = [g.max_growth(length, final_length, longest_step) for g in self._ledger.groups]
        return self._ledger.bytes_of(Load(blocks, self.state_bytes))

    def restore(
        self,
        length: int,
        contents: Sequence[tuple[mx.array, mx.array | None]],
        *,
        states: Sequence[mx.array] | None = None,
    ) -> PagedSequence:
        """A sequence of ``length`` tokens, from each layer's :meth:`PagedSequence.read`.

        Its states are zeros unless they are given. A latent layer's values may be ``None``, as only
        its keys are stored.

        Raises:
            OutOfBlocksError: If it does not fit in ``max_bytes``.
        """
        operation, ledger = outside_tracing("BlockManager.restore"), self._ledger
        length = expect_count(operation, "length", length, least=0)
        if not isinstance(contents, Sized):
            detail = f"contents must be a list, but is {type(contents).__name__}."
            raise argument_error(operation, detail, TypeError)
        if len(contents) != len(self._layers):
            raise argument_error(
                operation,
                f"contents must have {len(self._layers)} entries, one for each "
                f"layer, but has {len(contents)}.",
            )
        for layer, (spec, entry) in enumerate(zip(self._layers, contents, strict=True)):
            _check_contents(operation, layer, spec, length, *_pair(operation, layer, entry))
        bundle = Bundle(self.state_bytes)
        if states is not None:
            bundle = ledger.states.bundle(operation, states)
        held = [
            group.most_restored(min(len(contents[layer_of(key)][0]) for key in group.layer_bytes))
            for group in ledger.groups
        ]
        ledger.claim()
        ledger.drop_failed(wait=True)
        sequence, starts = self.new_sequence(), [length - count for count in held]
        self._budget.allocate(operation, sequence._key, length, starts, bundle.nbytes)
        if self.states:
            ledger.amend(sequence._key, states=bundle)
        tables = sequence._holding(operation).tables
        for group, table, count in zip(ledger.groups, tables, held, strict=True):
            slots = group.held_slots(table, length)
            for key, pool in group.pools.items():
                k, v = contents[layer_of(key)]
                last = slice(len(k) - count, None)
                pool.write(k[last], None if v is None or pool.latent else v[last], slots)
                pool.eval()
        return sequence

    def pending_writes(self, layer: int) -> list[mx.array]:
        """Arrays to pass to ``mx.eval`` or ``mx.async_eval``, which finishes a layer's writes."""
        if layer not in range(len(self._layers)):
            raise ValueError(
                f"[BlockManager.pending_writes] layer must be 0 to {len(self._layers) - 1}, but is "
                f"{layer!r}."
            )
        self._ledger.claim()
        self._ledger.flush()
        pools = (group.pools.get(key) for group in self._ledger.groups for key in (layer, ~layer))
        return [array for pool in pools if pool for array in pool._arrays]

    def shrink(self) -> None:
        """Returns the memory of all free blocks, by moving the others together."""
        outside_tracing("BlockManager.shrink")
        self._ledger.claim()
        self._ledger.drop_failed(wait=True)
        self._ledger.end_step()
        for index, blocks in enumerate(self._ledger.used().blocks):
            self._ledger.resize(index, blocks)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("[BlockManager] A manager cannot be copied or pickled.")

    def _batch(
        self, operation: str, sequences: Sequence[PagedSequence], counts: int | Sequence[int]
    ) -> tuple[list[Key], list[int]]:
        """Checks the arguments of `append`."""
        if isinstance(sequences, PagedSequence):
            raise TypeError(f"[{operation}] sequences must be a list, but is one PagedSequence.")
        for index, sequence in enumerate(sequences):
            if not isinstance(sequence, PagedSequence) or sequence._manager is not self:
                raise ValueError(f"[{operation}] sequences[{index}] is not from this manager.")
            sequence._holding(operation)
        if len(set(sequences)) != len(sequences):
            raise ValueError(f"[{operation}] A sequence comes twice. Fork it to continue it twice.")
        if not hasattr(counts, "__len__"):
            counts = [counts] * len(sequences)
        checked = [
            count
            if type(count) is int and count >= 0
            else expect_count(operation, "each of counts", count, least=0)
            for count in counts  # type: ignore[union-attr]
        ]
        if len(checked) != len(sequences):
            raise ValueError(
                f"[{operation}] counts must have one entry for each of the {len(sequences)} "
                f"sequences, but has {len(checked)}."
            )
        if not any(checked):
            raise ValueError(f"[{operation}] A step needs at least one new token, but has none.")
        return [sequence._key for sequence in sequences], checked


def _specs(operation: str, name: str, specs: Sequence[Spec], kind: type[Spec]) -> tuple[Spec, ...]:
    if isinstance(specs, kind):
        detail = f"{name} must be a list, but is one {kind.__name__}."
        raise argument_error(operation, detail, TypeError)
    specs = tuple(specs)
    for index, spec in enumerate(specs):
        if not isinstance(spec, kind):
            detail = f"{name}[{index}] must be a {kind.__name__}, but is {type(spec).__name__}."
            raise argument_error(operation, detail, TypeError)
    return specs


def _with_int_window(operation: str, index: int, spec: LayerSpec) -> LayerSpec:
    """Arithmetic on a NumPy integer would overflow, or go below zero."""
    if spec.window is None:
        return spec
    window = expect_count(operation, f"layers[{index}].window", spec.window, least=1)
    return dataclasses.replace(spec, window=window)


def _pair(operation: str, layer: int, entry: Any) -> tuple[mx.array, mx.array | None]:
    is_stacked = isinstance(entry, mx.array) and entry.ndim == 4
    if (is_stacked or isinstance(entry, Sequence)) and len(entry) == 2:
        return entry[0], entry[1]
    found = type(entry).__name__ + (f" of {len(entry)}" if isinstance(entry, Sequence) else "")
    raise argument_error(
        operation,
        f"contents[{layer}] must be a pair, (keys, values) as PagedSequence.read gives it, or "
        f"(keys, None) for a latent layer, but is one {found}.",
    )


def _check_contents(
    operation: str, layer: int, spec: LayerSpec, length: int, k: mx.array, v: mx.array | None
) -> None:
    least = length if spec.window is None else min(length, spec.window - 1)
    parts = ("keys", k, spec.head_dim), ("values", v, spec.value_dim)
    for name, given, size in parts[:1] if spec.latent and v is None else parts:
        name, shape = f"The {name} of layer {layer}", (spec.num_kv_heads, size)
        rows = expect_array(operation, name, given)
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
