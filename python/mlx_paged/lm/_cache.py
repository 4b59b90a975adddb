"""One layer's cache, as mlx-lm's models and generators expect it."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from .._base.options import FOUR_BITS
from .._kv.eviction import refuse_positional
from .._kv.group_step import narrowest
from . import _dense, _masks
from ._rows import SequenceRows, Step
from ._stand_ins import CachedKeys, CachedValues, CausalMask, is_stored_as, rounded
from ._trees import leaves

_FUSED_DECODE_OPTIONS = frozenset({"softcap"})  # besides scale, sinks and window


class _Unsaveable:
    """Ends `state`, so that a save that bypassed ours fails instead of writing the pools."""

    def __repr__(self) -> str:
        return "a paged cache. Use handle.save_prompt_cache"


class PagedCache:
    """Stands for `KVCache`, `RotatingKVCache` and their batched forms."""

    step: Step  # the latest

    def __init__(self, rows: SequenceRows, layer: int) -> None:
        self.rows, self.layer = rows, layer
        self.spec = spec = rows.installation.manager.layers[layer]
        self._key_size = spec.num_kv_heads, spec.head_dim
        self._value_size = spec.num_kv_heads, spec.value_dim
        self._expected = (
            None if spec.latent else (self._key_size, self._value_size, *[spec.dtype] * 2)
        )

    # What models call.

    @property
    def offset(self) -> int | mx.array:
        return self.rows.offset(self.layer)

    def make_mask(
        self, N: int, return_array: bool = False, window_size: int | None = None
    ) -> CausalMask:
        if self.rows.installation.has_stock_layers:
            # Masks are made before any layer runs: the last moment when all are still unchanged.
            self.rows.check_room(N)
        return CausalMask(window_size or self.spec.window)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[CachedKeys, CachedValues]:
        self.store(keys, values)
        return CachedKeys(self, keys), CachedValues(self, values)

    def keys_and_values(self) -> tuple[CachedKeys, CachedValues]:
        """For a later layer that shares this one's keys and values."""
        keys, values = (
            mx.zeros((len(self.rows.sequences), heads, 0, size), self.spec.dtype)
            for heads, size in (self._key_size, self._value_size)
        )
        return CachedKeys(self, keys), CachedValues(self, values)

    # What adapters and our attention function call.

    def checked_mask(self, mask: Any, batch: int, heads: int, width: int) -> CausalMask | mx.array:
        """Adapters ask before they store, so that a refusal leaves the cache usable."""
        if type(mask) is CausalMask:
            return mask
        window = self.spec.window
        if (isinstance(mask, str) and mask == "causal") or (mask is None and width == 1):
            return CausalMask(window)
        before = self.held_tokens() if window is None else window - 1
        array = _masks.as_array(mask, (batch, heads, width), before + width)
        if self.rows.installation.evicts and window is None:
            refuse_positional("mlx_paged.lm", self.layer, mask=array)
        return array

    def store(self, keys: mx.array, values: mx.array | None = None) -> None:
        """Begins the layer's step. A latent layer has no `values`."""
        rows, layer = self.rows, self.layer
        batch, heads, width, size = keys.shape
        # Before the sequences grow, so that a refusal leaves the cache usable.
        if values is None or self._expected != (
            (heads, size),
            values.shape[1::2],
            keys.dtype,
            values.dtype,
        ):
            keys, values = self._checked(keys, values)
        self.step = step = rows.change(layer, "a forward pass", rows.append, batch, width)
        if step.is_decode:
            step.batch.write_decode(layer, keys, values)
        else:
            step.batch.write(layer, step.pack(keys), None if values is None else step.pack(values))

    def store_again(self, keys: mx.array, values: mx.array) -> None:
        """For a model that attends twice in a step. A 4-bit cache drops its exact copy of the new
        tokens after the first time, so they are written again.
        """
        step, stored = self.step, self.rows.installation.manager.kv_cache_dtype
        if stored in FOUR_BITS and keys.shape[2] == step.width:
            k, v = (step.pack(rounded(rows, self.spec.dtype)) for rows in (keys, values))
            step.batch.write(self.layer, k, v)

    def attend(
        self, queries: mx.array, scale: float, mask: Any, sinks: Any = None, **options: Any
    ) -> mx.array:
        """`options` are those of `BatchStep.attend`, with a row for each real token."""
        if (dtype := queries.dtype) != self.spec.dtype:
            queries = queries.astype(self.spec.dtype)
            return self.attend(queries, scale, mask, sinks, **options).astype(dtype)
        if type(mask) is not CausalMask:
            mask = self.checked_mask(mask, *queries.shape[:3])
        if (
            self.step.is_decode
            and type(mask) is CausalMask
            and options.keys() <= _FUSED_DECODE_OPTIONS
        ):
            return self.step.batch.attend_decode(
                self.layer, queries, scale=scale, sinks=sinks, window=mask.window, **options
            )
        window, mask = (mask.window, None) if type(mask) is CausalMask else (None, mask)
        step, layer, sequences = self.step, self.layer, self.rows.sequences
        batch = step.batch
        if mask is not None and options:  # MLX's attention has none of these options
            options.update(mask=_masks.by_position(mask, step, sequences), causal=False)
        elif mask is not None or (
            not options
            # A gathered copy is at full size, and only its last query has its recent tokens.
            and self.rows.installation.manager.kv_cache_dtype not in FOUR_BITS
            and _dense.is_faster(sequences, self.spec, step, queries, window, sinks is not None)
        ):
            if batch.evicts(layer):
                refuse_positional("mlx_paged.lm", layer, window=window)
                noted = batch.note_queries(layer, step.pack(queries), scale=scale, sinks=sinks)
                queries = mx.depends(queries, noted)
            return _dense.attend(sequences, layer, step, queries, mask, scale=scale, sinks=sinks)
        options.update(scale=scale, sinks=sinks, window=window)
        return step.unpack(batch.attend(layer, step.pack(queries), **options))

    def pending_writes(self) -> list[mx.array]:
        return self.rows.installation.manager.pending_writes(self.layer)

    def held_tokens(self) -> int:
        return max(map(len, self.rows.sequences), default=0)

    def note_conversion(self) -> None:
        """Only `install` needs to know that a model converts its keys."""

    # What generators call.

    @property
    def state(self) -> tuple[object, ...]:
        """mlx-lm evaluates this after each chunk of a prompt, so it gathers nothing."""
        return *self.pending_writes(), _Unsaveable()

    @property
    def nbytes(self) -> int:
        """The blocks that these sequences hold, shared or not."""
        return sum(sequence.layer_bytes(self.layer) for sequence in self.rows.sequences)

    def size(self) -> int:
        return narrowest(self.held_tokens(), self.spec.window) or 0

    def empty(self) -> bool:
        return self.held_tokens() == 0

    def is_trimmable(self) -> bool:
        """mlx-lm takes this to mean: by any amount."""
        return all(sequence.max_kv_trim == len(sequence) for sequence in self.rows.sequences)

    def trim(self, n: int) -> int:
        return self.rows.change(self.layer, f"trim({n})", self.rows.trim, n)

    def prepare(
        self,
        *,
        left_padding: Sequence[int] | None = None,
        lengths: Sequence[int] | None = None,
        right_padding: Sequence[int] | None = None,
    ) -> None:
        if left_padding is not None and any(left_padding):
            raise ValueError("[mlx_paged.lm] Paged caches take right padding, but no left_padding.")
        self.rows.change(self.layer, "prepare", self.rows.expect_padding, lengths)

    def finalize(self) -> None:
        self.rows.change(self.layer, "finalize", self.rows.expect_padding, None)

    def filter(self, batch_indices: Any) -> None:
        indices = batch_indices.tolist() if hasattr(batch_indices, "tolist") else batch_indices
        self.rows.change(self.layer, "filter", self.rows.keep, indices)

    def extend(self, other: "PagedCache") -> None:
        self.rows.change(self.layer, "extend", self.rows.extend, self._rows_of(other))

    def extract(self, idx: int) -> "PagedCache":
        def one_row() -> SequenceRows:
            self.rows.expect_in_step()
            return SequenceRows(
                self.rows.installation, [self.rows.sequences[idx].fork()], is_batch=False
            )

        return self._derive(("extract", idx), one_row)

    @classmethod
    def merge(cls, caches: Sequence["PagedCache"]) -> "PagedCache":
        first = caches[0]
        parts = [first._rows_of(cache) for cache in caches]

        def all_rows() -> SequenceRows:
            forks = [sequence for part in parts for sequence in part.forks()]
            return SequenceRows(first.rows.installation, forks, is_batch=True)

        return first._derive(("merge", *map(id, parts)), all_rows)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PagedCache":
        return self._derive("copy", self.rows.copy)

    def _checked(self, keys: mx.array, values: mx.array | None) -> tuple[mx.array, mx.array | None]:
        if self.spec.latent and values is not None:
            self.rows.installation.expect_installed()
            raise ValueError(
                "[mlx_paged.lm] The layer is latent, and only its attention module as it was at "
                "install can update this cache. Uninstall, and install again."
            )
        keys = self._as_stored("keys", keys, self._key_size)
        return keys, None if values is None else self._as_stored("values", values, self._value_size)

    def _as_stored(self, name: str, rows: mx.array, size: tuple[int, int]) -> mx.array:
        dtype, stored = rows.dtype, self.spec.dtype
        if rows.shape[1::2] != size or not is_stored_as(dtype, stored):
            raise ValueError(
                f"[mlx_paged.lm] At install the layer's {name} had {size[0]} heads of {size[1]} in "
                f"{stored}, but now they are {rows.shape} in {dtype}. Uninstall, and install again."
            )
        return rows if dtype == stored else rounded(rows, stored)

    def _derive(self, name: Any, make: Any) -> "PagedCache":
        return PagedCache(self.rows.derive(self.layer, name, make), self.layer)

    def _rows_of(self, other: Any) -> SequenceRows:
        if (
            not isinstance(other, PagedCache)
            or other.rows.installation is not self.rows.installation
        ):
            raise ValueError(
                "[mlx_paged.lm] A batch can only hold caches of one installed model, but one is a "
                f"{type(other).__name__} from elsewhere."
            )
        return other.rows


def paged_leaves(caches: Sequence[Any]) -> list[PagedCache]:
    return [cache for cache in leaves(caches) if isinstance(cache, PagedCache)]
