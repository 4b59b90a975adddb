"""The memory of a group's blocks: one pool for each layer."""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from .._base.options import PoolDtype
from .._ops.pool import KVPool
from .allocator import Blocks
from .layer_spec import LayerSpec
from .states import compact_copy

Bytes = NDArray[np.uint8]
PoolIndex = tuple[slice | NDArray[np.intp], slice, slice]  # blocks, heads and slots


class Writes:
    """What one step does to the pools. Each of its sequences refers to it until its next step."""

    __slots__ = ("moves", "results")

    def __init__(self) -> None:
        # Copies that must run before anything else uses the pools. Running one twice is harmless,
        # so an interrupted one can start again.
        self.moves: collections.deque[Callable[[], None]] = collections.deque()
        # For each layer that was written, an array whose evaluation finishes the write. It is None
        # once the pool was resized, since it would keep the old buffer alive.
        self.results: dict[int, mx.array | None] = {}

    def run_moves(self) -> None:
        while self.moves:
            self.moves[0]()
            self.moves.popleft()


class Pools(dict[int, KVPool]):
    """Block `i` is block `i` of each layer's pool. There are no pools while there are no blocks."""

    def __init__(self, specs: dict[int, LayerSpec], block_size: int, kv_cache_dtype: PoolDtype):
        self.specs, self.block_size, self.kv_cache_dtype = specs, block_size, kv_cache_dtype
        # Each pool's arrays as of its last resize. Later ones are aliases of the same buffers.
        self._evaluated: dict[int, list[mx.array]] = {}
        self._host_views: dict[int, list[Bytes]] = {}
        self._is_mapped = False

    def make(self, layer: int, num_blocks: int) -> KVPool:
        spec = self.specs[layer]
        return KVPool(
            num_blocks,
            spec.num_kv_heads,
            spec.head_dim,
            v_head_dim=spec.v_head_dim,
            latent=spec.latent,
            dtype=spec.dtype,
            block_size=self.block_size,
            kv_cache_dtype=self.kv_cache_dtype,
        )

    def arrays(self) -> list[mx.array]:
        """To evaluate these is to finish every read and write so far."""
        return [array for pool in self.values() for array in pool._arrays]

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        ids = mx.array(list(sources)), mx.array(list(targets))
        for pool in self.values():
            pool.copy_blocks(*ids)

    def resize(self, capacity: int) -> None:
        """It also completes a resize that was interrupted, or takes it back."""
        for layer in self.specs:
            if capacity == 0:
                for holder in (self, self._evaluated, self._host_views):
                    holder.pop(layer, None)
                continue
            if layer in self:
                self[layer].resize(capacity)
            else:
                self[layer] = self.make(layer, capacity)
            # One at a time, so that only one layer is ever in memory twice.
            self[layer].eval()
            self._evaluated[layer] = self[layer]._arrays
            if self._is_mapped:
                self._map(layer)
        mx.clear_cache()  # the old buffers have sizes that nothing will ask for again

    def abandon_pending(self, capacity: int) -> None:
        """Forgets the reads and writes that were not evaluated. The others are in the buffers.

        The pools move to copies. A caller may still evaluate part of what was forgotten, and that
        must not write to blocks that other sequences have taken since.
        """
        for layer in list(self):
            if layer in self._evaluated:
                self[layer]._arrays = list(map(compact_copy, self._evaluated[layer]))
            else:
                del self[layer]
        self.resize(capacity)

    def map_to_host(self) -> None:
        """From now on `read_stored` and `write_stored` work, on any thread and without MLX."""
        if not self._is_mapped:
            for layer in self:
                self._map(layer)
            self._is_mapped = True

    def plane_sizes(self, tokens: int) -> list[int]:
        """A plane is so many tokens of one of a layer's arrays, as `[Hkv, tokens, bytes]`."""
        return [tokens * view.shape[1] * view.shape[3] for view in self._views()]

    def read_stored(self, blocks: Blocks, slots: range) -> Bytes:
        """Copies the tokens' planes, one after another. Their writes must have been evaluated.

        `slots` counts from the start of `blocks`.
        """
        bounds = np.cumsum(self.plane_sizes(len(slots)))
        stored = np.empty(bounds[-1], np.uint8)
        for view, in_pool, rows in self._pieces(blocks, slots, np.split(stored, bounds[:-1]), 0):
            rows[...] = view[in_pool]
        return stored

    def write_stored(
        self, blocks: Blocks, slots: range, planes: Iterable[Bytes], skipped: int
    ) -> None:
        """The reverse, without each plane's first tokens. Nothing may be pending on a pool."""
        for view, in_pool, rows in self._pieces(blocks, slots, planes, skipped):
            view[in_pool] = rows

    def _views(self) -> list[Bytes]:
        return [view for layer in self.specs for view in self._host_views[layer]]

    def _pieces(
        self, blocks: Blocks, slots: range, planes: Iterable[Bytes], skipped: int
    ) -> Iterator[tuple[Bytes, PoolIndex, Bytes]]:
        """A pool's array, an index into it, and the same tokens as a view of their plane."""
        rectangles = list(_rectangles(blocks, slots, self.block_size, skipped))
        for view, plane in zip(self._views(), planes, strict=True):
            _, heads, _, width = view.shape
            for in_pool, block_count, tokens in rectangles:
                rows = plane.reshape(heads, -1, width)[:, tokens]
                yield view, in_pool, rows.reshape(heads, block_count, -1, width).swapaxes(0, 1)

    def _map(self, layer: int) -> None:
        self._host_views[layer] = [
            np.asarray(array.view(mx.uint8)).reshape(*array.shape[:3], -1)
            for array in self._evaluated[layer]
        ]


def _rectangles(
    blocks: Blocks, slots: range, size: int, first_token: int
) -> Iterator[tuple[PoolIndex, int, slice]]:
    """Cuts the slots into the end of a block, whole blocks, and the start of a block.

    Each piece comes as an index into a pool, its number of blocks, and a slice of the tokens.
    """
    start = slots.start
    while start < slots.stop:
        first, offset = divmod(start, size)
        count = 1 if offset else max((slots.stop - start) // size, 1)
        width = min(size - offset, slots.stop - start)
        ids = np.array(blocks[first : first + count], np.intp)
        # NumPy copies a slice faster, and reads it without a temporary.
        which = slice(ids[0], ids[0] + count) if (np.diff(ids) == 1).all() else ids
        token = first_token + start - slots.start
        in_pool = which, slice(None), slice(offset, offset + width)
        yield in_pool, count, slice(token, token + count * width)
        start += count * width
