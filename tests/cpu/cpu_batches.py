"""Attention problems for the CPU kernels, and their float64 answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from cpu_arrays import (
    FORMATS,
    TYPES,
    array_or_null,
    assert_rows_close,
    cache_layout,
    decode,
    dequantised,
    encode,
    lay_out,
    scale_layout,
    scattered,
    strides,
    unpacked,
)
from cpu_builds import Kernels
from structs import c_type

from mlx_paged._testing import reference as _reference

INT_MAX = 2**31 - 1
MASK_TYPES = [None, np.bool_, np.float32, np.float16, np.uint16]  # in the order of MaskType


@dataclass
class Batch:
    dtype: str
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    tables: np.ndarray | None
    lens: np.ndarray
    options: dict[str, Any]
    cache_format: str = "plain"
    k_scales: np.ndarray | float = np.nan
    v_scales: np.ndarray | float = np.nan
    owns_last: bool = False

    def slots(self, sequence: int, tokens: Any) -> tuple[Any, slice, Any]:
        """An index into a plain cache."""
        blocks, slots = np.divmod(tokens, self.k.shape[2])
        return self.tables[sequence, blocks], slice(None), slots

    def arguments(self) -> tuple[Any, tuple[np.ndarray | None, ...]]:
        tokens, heads, head_dim = self.q.shape
        blocks, kv_heads, block_size, value_dim = unpacked(self.v).shape
        names = ("cu_seqlens_q", "alibi_slopes", "sinks", "tree_mask")
        offsets, slopes, sinks, tree = (self.options.get(name) for name in names)
        entries, cycle = self.options.get("cache_indirection"), self.options.get("cyclic_window", 0)
        capacity = block_size * (1 if self.tables is None else self.tables.shape[1])
        batch = c_type("BatchParams")(
            num_sequences=len(self.lens),
            num_queries=tokens,
            num_kv_heads=kv_heads,
            group=heads // kv_heads,
            capacity=INT_MAX if cycle else capacity,
            causal=self.options.get("causal", True),
            window=self.options.get("window", cycle),
            lens_stride=strides(self.lens)[0],
            offsets_stride=strides(offsets)[0],
        )
        params = c_type("AttentionParams")(
            q=strides(self.q),
            k=cache_layout(self.k),
            v=cache_layout(self.v),
            k_scale=scale_layout(self.k_scales),
            v_scale=scale_layout(self.v_scales),
            format=FORMATS.index(self.cache_format),
            cyclic_window=cycle,
            is_latent=self.v.ctypes.data == self.k.ctypes.data,
            batch=batch,
            head_dim=head_dim,
            value_dim=value_dim,
            num_blocks=blocks,
            block_size=block_size,
            tree_width=0 if tree is None else tree.shape[1],
            slopes_stride=strides(slopes)[0],
            sinks_stride=strides(sinks)[0],
            score=(self.options.get("scale", head_dim**-0.5), self.options.get("softcap", 0)),
        )
        params.table_row_stride, params.table_stride = strides(self.tables, 2)
        params.tree_row_stride, params.tree_stride = strides(tree, 2)
        if entries is not None:
            _, beams, width = entries.shape
            params.beams = (*strides(entries), beams, width, width == cycle, self.owns_last)
        mask, indices = self.options.get("mask"), self.options.get("key_indices")
        if mask is not None:
            mask = np.broadcast_to(mask, (tokens, heads, mask.shape[-1]))
            params.mask = (*strides(mask), mask.shape[2], MASK_TYPES.index(mask.dtype.type))
        if indices is not None:
            indices = np.broadcast_to(indices, (tokens, kv_heads, indices.shape[2]))
            span = self.options.get("key_span", 1)
            params.selection = (*strides(indices), indices.shape[2], span)
        inputs = (self.q, self.k, self.v, self.lens, self.tables, offsets)
        inputs += (array_or_null(self.k_scales), array_or_null(self.v_scales))
        inputs += (slopes, sinks, tree, entries, mask, indices)
        return params, inputs

    def attend(self, kernels: Kernels) -> tuple[np.ndarray, np.ndarray]:
        params, inputs = self.arguments()
        out = encode(np.full((*self.q.shape[:2], params.value_dim), 123), self.dtype)
        lse = np.full(self.q.shape[:2], 123, np.float32)
        kernels.call("attend", TYPES.index(self.dtype), params, *inputs, out, lse)
        return decode(out), lse

    def check_masses(self, kernels: Kernels) -> None:
        attention, inputs = self.arguments()
        lse = self.reference()[1].astype(np.float32)
        width = attention.batch.capacity
        params = c_type("ScoreParams")(attention, *strides(lse, 2), width)
        masses = np.full((len(self.lens), self.q.shape[1], width), 123, np.float32)
        kernels.call(
            "sum_masses", TYPES.index(self.dtype), params, *inputs, None, None, lse, masses
        )
        k = dequantised(self.k, self.cache_format, self.k_scales)
        expected = _reference.masses(decode(self.q), k, self.tables, self.lens, lse, **self.options)
        assert_rows_close(masses, expected, "float32")

    def index_scores(self, kernels: Kernels, weights: np.ndarray) -> np.ndarray:
        attention, inputs = self.arguments()
        width = attention.batch.capacity
        params = c_type("ScoreParams")(attention, *strides(weights), width)
        scores = np.full((len(self.q), width), 123, np.float32)
        kernels.call(
            "score_index", TYPES.index(self.dtype), params, *inputs, None, None, weights, scores
        )
        return scores

    def reference(self) -> tuple[np.ndarray, np.ndarray]:
        k = dequantised(self.k, self.cache_format, self.k_scales)
        v = dequantised(self.v, self.cache_format, self.v_scales)
        options = dict(self.options)
        if "mask" in options and options["mask"].dtype != bool:
            options["mask"] = decode(options["mask"])
        if self.owns_last:
            entries = options["cache_indirection"] = options["cache_indirection"].copy()
            groups, beams = np.divmod(np.arange(len(self.lens)), entries.shape[1])
            entries[groups, beams, (self.lens - 1) % entries.shape[2]] = beams
        return _reference.attention(decode(self.q), k, v, self.tables, self.lens, **options)

    def check(self, kernels: Kernels) -> None:
        (out, lse), (expected_out, expected_lse) = self.attend(kernels), self.reference()
        assert_rows_close(out, expected_out, self.dtype)
        np.testing.assert_allclose(lse, expected_lse, rtol=1e-5, atol=1e-5, equal_nan=False)


def random_mask(rng: np.random.Generator, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    is_seen = rng.random(shape) < 0.6
    biases = np.where(is_seen, rng.normal(size=shape), -np.inf)
    return is_seen if dtype == "bool" else encode(biases, dtype)


def quantise(
    values: np.ndarray, cache_format: str, scaling: str, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray | float]:
    """Bytes and scales for a cache. Where it holds NaN, so do they, as far as they can."""
    empty = np.isnan(values)
    size = 80 if cache_format == "fp8" else 40
    stored = _reference.encode_bytes(np.where(empty, 0, values * size), cache_format)
    stored[empty] = 0x7F
    if scaling == "value":
        return stored, float(np.float32(1 / size))
    blocks, heads, slots, _ = values.shape
    shape = {"head": (1, heads, 1), "block": (blocks, heads, 1)}.get(scaling, values.shape[:3])
    scales = (rng.uniform(0.5, 1.5, shape) / size).astype(np.float32)
    if scaling in ("head", "block"):
        return stored, np.broadcast_to(scales, (blocks, heads, slots))
    scales[empty[..., 0]] = np.nan
    return stored, scattered(scales) if scaling == "scattered" else scales


def make_batch(
    lens: Sequence[int],
    queries: Sequence[int] | None = None,
    *,
    dtype: str = "float32",
    cache_format: str = "plain",
    scaling: str = "token",
    kv_heads: int = 2,
    group: int = 2,
    dims: tuple[int, int] = (32, 32),
    block_size: int = 16,
    layouts: tuple[str, str] = ("plain", "plain"),
    dense: bool = False,
    beams: int = 0,
    by_cyclic_index: bool = False,
    owns_last: bool = False,
    latent: bool = False,
    **options: Any,
) -> Batch:
    """Random data in shuffled blocks. What no query sees holds NaN, or a wild block id or beam."""
    rng = np.random.default_rng(0)
    if queries is not None:
        options["cu_seqlens_q"] = np.cumsum([0, *queries], dtype=np.int32)
    queries = queries or [1] * len(lens)
    span = options.get("cyclic_window", max(*lens, 1))
    block_size = span + 1 if dense else block_size
    width = -(-span // block_size)
    ids = np.arange(len(lens)) if dense else rng.permutation(len(lens) * width)
    ids = ids.reshape(len(lens), width)
    tables = np.full(ids.shape, INT_MAX, np.int32)
    caches = [np.full((ids.size, kv_heads, block_size, size), np.nan) for size in dims]
    if beams:
        shape = (len(lens) // beams, beams, span if by_cyclic_index else max(lens))
        options["cache_indirection"] = scattered(np.full(shape, INT_MAX, np.int32))

    for sequence, (length, count) in enumerate(zip(lens, queries, strict=True)):
        first = max(0, length - count + 1 - options.get("window", span))
        tokens = np.arange(first, length if count else 0)
        holders = np.full(len(tokens), sequence)
        if beams:  # in runs of about three tokens
            runs = np.cumsum(rng.random(len(tokens)) < 0.5)
            chosen = rng.integers(beams, size=len(tokens) + 1)[runs]
            read = slice(-1 if owns_last else None)
            columns = tokens % span if by_cyclic_index else tokens
            options["cache_indirection"][divmod(sequence, beams)][columns[read]] = chosen[read]
            holders[read] = sequence // beams * beams + chosen[read]
        entries, slots = np.divmod(tokens % span, block_size)
        blocks = tables[holders, entries] = ids[holders, entries]
        for cache, size in zip(caches, dims, strict=True):
            cache[blocks, :, slots] = rng.normal(size=(len(slots), kv_heads, size))

    q = encode(rng.normal(size=(sum(queries), kv_heads * group, dims[0])), dtype)
    (k, k_scales), (v, v_scales) = (
        (encode(cache, dtype), np.nan)
        if cache_format == "plain"
        else quantise(cache, cache_format, scaling, rng)
        for cache in caches
    )
    k, v = lay_out(k, layouts[0]), lay_out(v, layouts[1])
    if latent:
        v, v_scales = (
            (k[..., : dims[1]] if k.ndim == 4 else k[:, :, : dims[1] // k.shape[4]]),
            k_scales,
        )
    arrays = (q, k, v, None if dense else tables)
    return Batch(
        dtype, *arrays, np.int32(lens), options, cache_format, k_scales, v_scales, owns_last
    )
