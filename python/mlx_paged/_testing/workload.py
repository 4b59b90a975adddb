"""Random batches to time, with the means to check a result first."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import mlx.core as mx
import numpy as np

from .._base.options import KVCacheDtype
from .._base.types import AttentionPlan
from .._ops import attention, planning, writes
from .problems import Problem, compare, pack_keys, stored_as, to_numpy
from .reference import Floats, relative_error
from .timing import Layer

HEADS, KV_HEADS, HEAD_DIM, BLOCK_SIZE = 32, 8, 128, 16

# Calls rotate through caches that together are this large, so no processor cache holds them.
ROTATED_BYTES = 512 * 2**20
_MOST_COPIES = 1024
_CHECKED_QUERIES = 6
_SELECTIONS = 32

# Loose, since peers round scores to 16 bits or caches to 8. It only shows that both sides compute
# the same thing.
PEER_TOLERANCE = 0.2

Pair = tuple[mx.array, mx.array]

_LAYOUTS: dict[str, Callable[[mx.array, mx.array], Pair]] = {
    "paged": lambda k, v: (k, v),
    "FlashAttention": lambda k, v: (stored_as(k, 1, 2), stored_as(v, 1, 2)),
    "vLLM": lambda k, v: (pack_keys(k), stored_as(v, 2, 3)),
}


def draw(shape: Sequence[int], dtype: mx.Dtype) -> mx.array:
    return mx.random.normal(shape).astype(dtype)


def release_memory() -> None:
    mx.synchronize()
    mx.clear_cache()
    mx.synchronize()  # CUDA gives freed memory back only now


@dataclasses.dataclass
class Workload:
    q: mx.array
    tables: mx.array
    lengths: mx.array
    options: dict[str, Any]
    floats: Pair  # K and V as drawn. Of a latent cache, both are K
    stored: tuple[mx.array, ...]  # the same, or 8-bit K and V and their scales
    layout: str
    copies: int  # 0 for as many as fill ROTATED_BYTES

    def __post_init__(self) -> None:
        if self.layout == "dense":
            rotated = _rotated([_gather(x, self.tables) for x in self.stored], self.copies)
            self.caches = [(k, v) for k, v, *_ in rotated]
        elif self.is_latent:
            keys = _rotated(self.stored[::2], self.copies)
            rotated = [[x for x in arrays for _ in "kv"] for arrays in keys]
            self.caches = [(k, v) for k, v, *_ in rotated]
        else:
            rotated = _rotated(self.stored, self.copies)
            self.caches = [_LAYOUTS[self.layout](k, v) for k, v, *_ in rotated]
        self.scales = [self._named_scales(arrays) for arrays in rotated]
        mx.eval(self.caches, self.scales)

    @property
    def is_latent(self) -> bool:
        return "v_head_dim" in self.options

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.stored[:: 2 if self.is_latent else 1])

    def paged(self, **options: Any) -> Layer:
        batch = None if self.layout == "dense" else self.tables, self.lengths
        keywords = [{**self.options, **scales, **options} for scales in self.scales]
        selections = self._selections()

        def layer(q: mx.array, call: int) -> mx.array:
            copy = call % len(self.caches)
            k, v = self.caches[copy]
            given: dict[str, Any] = keywords[copy] | selections[call % len(selections)]
            out: mx.array = attention.paged_attention(
                _as_queries(q, k.shape[-1]) if self.is_latent else q,
                k,
                None if self.is_latent else v,
                *batch,
                **given,
            )
            return out

        return layer

    def plan(self) -> AttentionPlan:
        tables = None if self.layout == "dense" else self.tables
        k_cache, dims = self.caches[0][0], self.options.get("v_head_dim")
        return planning.plan_attention(self.q, k_cache, tables, self.lengths, v_head_dim=dims)

    def dense_caches(self, copies: int | None = None) -> list[Pair]:
        """`[S, Hkv, tokens, D]` copies of an even batch, in the type of q."""
        length = int(self.lengths[0])
        dense = [mx.contiguous(_gather(x, self.tables)[:, :, :length]) for x in self.floats]
        caches = [(k, v) for k, v in _rotated(dense, self.copies if copies is None else copies)]
        mx.eval(caches)
        return caches

    def dense_q(self) -> mx.array:
        return mx.contiguous(mx.unflatten(self.q, 0, (self.lengths.size, -1)).swapaxes(1, 2))

    def check_exactly(self, out: mx.array) -> None:
        """Compares some rows with the float64 reference, which would take minutes over all."""
        for sequence, head in [(0, 0), (self.lengths.size - 1, self.q.shape[1] - 1)]:
            rows, problem = self._sample(sequence, head)
            compare(mx.stack([out[row, head : head + 1] for row in rows]), problem.expected()[0])

    def error_of_peer(self, dense_out: mx.array) -> float:
        """In the last row of a peer's `[S, H, queries, D]`."""
        _, problem = self._sample(self.lengths.size - 1, self.q.shape[1] - 1)
        return relative_error(to_numpy(dense_out[-1, -1, -1]), problem.expected()[0][-1, 0])

    def _selections(self) -> list[dict[str, mx.array]]:
        """Calls take turns with these. The keys of one would stay in a processor cache."""
        if (indices := self.options.get("key_indices")) is None:
            return [{}]
        ends = indices.max(axis=2, keepdims=True) + 1
        count = _SELECTIONS if self.q.shape[0] == self.lengths.size else 1
        shifted = [{"key_indices": (indices + shift) % ends} for shift in range(count)]
        mx.eval(shifted)
        return shifted

    def _named_scales(self, stored: Sequence[mx.array]) -> dict[str, mx.array]:
        names = ("k_scale",) if self.is_latent else ("k_scale", "v_scale")
        return dict(zip(names, stored[2:], strict=False))

    def _sample(self, sequence: int, head: int) -> tuple[list[int], Problem]:
        """Rows of q from a sequence's first to its last, each as a decode of what it may see."""
        options = dict(self.options)
        offsets = np.array(options.pop("cu_seqlens_q", range(self.lengths.size + 1)))
        first, last = offsets[sequence], offsets[sequence + 1] - 1
        rows = np.unique(np.linspace(first, last, _CHECKED_QUERIES).round().astype(int))
        lengths = np.array(self.lengths)[sequence] - (last - rows)
        kv_head = head * self.stored[0].shape[1] // self.q.shape[1]
        table = self.tables[sequence : sequence + 1]
        k, v, *scales = (_gather(x, table)[:, kv_head : kv_head + 1] for x in self.stored)
        q = mx.stack([self.q[row, head : head + 1] for row in rows.tolist()])
        batch = mx.zeros((rows.size, 1), mx.int32), mx.array(lengths.tolist())
        for name in options.keys() & {"mask", "key_indices"}:
            options[name] = mx.stack([options[name][row] for row in rows.tolist()])
        options |= self._named_scales([k, v, *scales])
        return rows.tolist(), Problem(q, k, None if self.is_latent else v, *batch, options)


def make_workload(
    lengths: Sequence[int],
    queries: int | Sequence[int] = 1,
    dtype: mx.Dtype = mx.bfloat16,
    copies: int = 0,
    *,
    heads: int = HEADS,
    kv_heads: int = KV_HEADS,
    head_dim: int = HEAD_DIM,
    kv_cache_dtype: str = "auto",
    layout: str = "paged",
    latent_dims: int = 0,
    selected: int = 0,
    mask: str = "",
) -> Workload:
    """Blocks are shuffled. An 8-bit cache has a scale per token and head.

    Each query selects `selected` random tokens, if that is not 0. A `mask`, "bool" or "float",
    hides a random half of the keys. The heads share both.
    """
    counts = [math.ceil(length / BLOCK_SIZE) for length in lengths]
    shuffled = np.random.default_rng(0).permutation(sum(counts))
    tables = np.zeros((len(lengths), max(counts)), np.int32)
    tables[np.arange(max(counts)) < np.array(counts)[:, None]] = shuffled

    mx.random.seed(0)
    shape = (sum(counts), kv_heads, BLOCK_SIZE, head_dim)
    # An output is the next call's query. A mean per head keeps it as large as a real one.
    k, v = draw(shape, dtype), draw(shape, dtype) + draw((kv_heads, 1, head_dim), dtype)
    k = v if latent_dims else k
    offsets = np.cumsum([0, *np.broadcast_to(queries, len(lengths))], dtype=np.int32)
    q = draw((int(offsets[-1]), heads, head_dim), dtype)
    for array in (k, v, q):
        mx.eval(array)
    mx.clear_cache()

    options: dict[str, Any] = {}
    stored: tuple[mx.array, ...] = (k, v)
    if q.shape[0] > len(lengths):
        options["cu_seqlens_q"] = mx.array(offsets)
    if kv_cache_dtype != "auto":
        options["kv_cache_dtype"] = kv_cache_dtype
        stored = _quantise(k, v, kv_cache_dtype)
    if latent_dims:
        options["v_head_dim"] = latent_dims
    if selected:
        ends = np.repeat(np.array(lengths) - offsets[1:], np.diff(offsets)) + np.arange(len(q)) + 1
        indices = np.random.default_rng(0).integers(0, ends[:, None], (len(q), selected), np.int32)
        options["key_indices"] = mx.array(indices[:, None])
    if mask:
        is_seen = mx.array(np.random.default_rng(0).integers(0, 2, (len(q), 1, max(lengths)), bool))
        options["mask"] = is_seen if mask == "bool" else mx.log(is_seen.astype(dtype))
    batch = mx.array(tables), mx.array(list(lengths))
    return Workload(q, *batch, options, (k, v), stored, layout, copies)


def dense_sdpa(caches: list[Pair], mask: str | None = None) -> Layer:
    scale = caches[0][0].shape[-1] ** -0.5
    return lambda q, call: mx.fast.scaled_dot_product_attention(
        q, *caches[call % len(caches)], scale=scale, mask=mask
    )


def expect_close(actual: Floats, expected: Floats) -> None:
    error = relative_error(actual, expected)
    if not error < PEER_TOLERANCE:
        raise AssertionError(f"the results differ by {error:.3g} of their size")


def by_slot(cache: mx.array) -> mx.array:
    """`[slots, Hkv, D]`, as writes take it."""
    return cache.swapaxes(1, 2).flatten(0, 1)


def _quantise(k: mx.array, v: mx.array, kv_cache_dtype: str) -> tuple[mx.array, ...]:
    storage = mx.int8 if kv_cache_dtype == "int8" else mx.uint8
    return writes.quantize_and_cache(
        by_slot(k),
        by_slot(v),
        mx.zeros(k.shape, storage),
        mx.zeros(v.shape, storage),
        mx.zeros(k.shape[:3]),
        mx.zeros(v.shape[:3]),
        mx.arange(k.shape[0] * BLOCK_SIZE),
        kv_cache_dtype=cast(KVCacheDtype, kv_cache_dtype),
    )


def _rotated(arrays: Sequence[mx.array], copies: int) -> list[Sequence[mx.array]]:
    needed = math.ceil(ROTATED_BYTES / sum(array.nbytes for array in arrays))
    count = copies or min(needed, _MOST_COPIES)
    return [arrays, *([_duplicate(x) for x in arrays] for _ in range(count - 1))]


def _as_queries(out: mx.array, head_dim: int) -> mx.array:
    """A latent result is narrower than its queries. Rows that overlap widen it without a kernel."""
    tokens, heads, dims = out.shape
    if dims == head_dim:
        return out
    stride = (out.size - head_dim) // (tokens * heads - 1) // 8 * 8
    return mx.as_strided(out, (tokens, heads, head_dim), (heads * stride, stride, 1))


# These two copy through an integer view: it is quick on a CPU, and CUDA then compiles one gather
# for all types.
def _gather(blocks: mx.array, tables: mx.array) -> mx.array:
    words = mx.take(blocks.view(mx.uint32), tables, axis=0)
    return mx.contiguous(words.swapaxes(1, 2).flatten(2, 3)).view(blocks.dtype)


def _duplicate(array: mx.array) -> mx.array:
    words = array.view(mx.uint32)
    return (words | words).view(array.dtype)
