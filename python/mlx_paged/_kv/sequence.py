"""A handle on one sequence's blocks."""

import collections
import threading
from typing import NoReturn, Protocol

import mlx.core as mx

from .._base.checks import expect_count
from .._ops.pool import KVPool
from .blocks import BlockGroup, BlockTable
from .layer_spec import LayerSpec


class _Manager(Protocol):
    """What a sequence uses of its `BlockManager`."""

    _lock: "threading.RLock"
    _groups: list[BlockGroup]
    _freed: collections.deque[list[BlockTable]]

    @property
    def layers(self) -> tuple[LayerSpec, ...]: ...
    def _flush(self) -> None: ...
    def _make_pool(self, layer: int, num_blocks: int) -> KVPool: ...


class PagedSequence:
    """The cached tokens of one sequence, in every layer. ``len`` counts them, evicted or not.

    It comes from :meth:`BlockManager.new_sequence`. Its blocks go back when it is freed or
    garbage collected.
    """

    def __init__(self, manager: _Manager, tables: list[BlockTable], length: int) -> None:
        self._manager, self._length = manager, length
        self._tables: list[BlockTable] | None = tables

    def __len__(self) -> int:
        return self._length

    @property
    def max_trim(self) -> int:
        """The most that :meth:`trim` can remove: all, until a window or eviction frees blocks."""
        held = self._held("PagedSequence.max_trim")
        return self._length - max((group.shortest_length(t) for group, t in held), default=0)

    @property
    def evicted(self) -> int:
        """How many of its tokens each layer without a window has evicted."""
        held = self._held("PagedSequence.evicted")
        return sum(table.start for group, table in held if group.window is None)

    def fork(self) -> "PagedSequence":
        """A sequence with the same tokens. The two share each block until one writes to it."""
        with self._manager._lock:
            tables = [group.fork(table) for group, table in self._held("PagedSequence.fork")]
        return PagedSequence(self._manager, tables, self._length)

    def trim(self, count: int) -> None:
        """Removes the last ``count`` tokens."""
        operation = "PagedSequence.trim"
        held = self._held(operation)
        count = expect_count(operation, "count", count, least=0)
        if count > self.max_trim:
            cause = "eviction" if self.evicted else "a window"
            reason = "" if count > self._length else f", and {cause} has freed the older ones"
            raise ValueError(
                f"[{operation}] count must be at most {self.max_trim}, but is {count}: the "
                f"sequence has {self._length} tokens{reason}."
            )
        self._length -= count
        with self._manager._lock:
            for group, table in held:
                group.truncate(table, self._length)

    def read(self, layer: int) -> tuple[mx.array, mx.array]:
        """Copies out a layer's keys and values, ``[tokens, Hkv, D]``.

        A layer with a window, or one that evicts, gives those that it holds: see :meth:`positions`.
        """
        group, table = self._in_layer("PagedSequence.read", layer)
        self._manager._flush()
        pool = group.pools.get(layer) or self._manager._make_pool(layer, 0)
        return pool.gather(group.held_slots(table, self._length))

    def positions(self, layer: int) -> mx.array:
        """The position of each token that :meth:`read` gives, int32 ``[tokens, Hkv]``."""
        group, table = self._in_layer("PagedSequence.positions", layer)
        positions = group.positions(table, self._length, layer)
        return mx.broadcast_to(
            positions, (len(positions), self._manager.layers[layer].num_kv_heads)
        )

    def free(self) -> None:
        """Gives the blocks back. Freeing twice is harmless; any other use is an error."""
        # As a finalizer this may interrupt the manager, on any thread. So it only queues the
        # tables, and the manager releases their blocks later.
        tables, self._tables, self._length = self._tables, None, 0
        if tables is not None:
            self._manager._freed.append(tables)

    __del__ = free

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("[PagedSequence] A sequence cannot be copied or pickled. Use fork or read.")

    def _held(self, operation: str) -> list[tuple[BlockGroup, BlockTable]]:
        if self._tables is None:
            raise ValueError(f"[{operation}] The sequence has been freed.")
        return list(zip(self._manager._groups, self._tables, strict=True))

    def _in_layer(self, operation: str, layer: int) -> tuple[BlockGroup, BlockTable]:
        for group, table in self._held(operation):
            if layer in group.layer_bytes:
                return group, table
        last = len(self._manager.layers) - 1
        raise ValueError(f"[{operation}] layer must be 0 to {last}, but is {layer!r}.")

    def _layer_bytes(self, layer: int) -> int:
        group, table = self._in_layer("PagedSequence", layer)
        return len(table.blocks) * group.layer_bytes[layer]
