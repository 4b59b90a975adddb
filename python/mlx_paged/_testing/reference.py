"""What the operations mean, in plain float64 NumPy. Tests and `mlx-paged check` compare with it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.integer[Any]]

# The bound on `relative_error`, by type.
TOLERANCES = {"float32": 2e-5, "float16": 3e-3, "bfloat16": 1.5e-2}

# An example of each rule, for `random_problem`, which draws an array in place of True.
EVERY_SCORE_RULE: dict[str, Any] = {
    "alibi_slopes": True,
    "softcap": 3.0,
    "sinks": True,
    "tree_mask": True,
    "window": 60,
}


def relative_error(actual: Floats, expected: Floats) -> float:
    """The worst row's error over its norm. A row that should be zero must be; NaN never passes."""
    error = np.linalg.norm(actual - expected, axis=-1)
    norm = np.linalg.norm(expected, axis=-1)
    return float(np.max(error / np.maximum(norm, 1e-30), initial=0.0))


def attention(
    q: Floats,
    k_cache: Floats,
    v_cache: Floats | None,
    block_tables: Ints | None,
    context_lens: Ints,
    *,
    v_head_dim: int | None = None,
    sinks: Floats | None = None,
    **options: Any,
) -> tuple[Floats, Floats]:
    """Returns out and lse. The caches are `[blocks, Hkv, block_size, D]`, and dequantised."""
    v_cache = k_cache[..., :v_head_dim] if v_cache is None else v_cache
    out, lse = np.zeros((*q.shape[:2], v_cache.shape[3])), np.zeros(q.shape[:2])
    for scored in _score(q, k_cache, block_tables, context_lens, **options):
        sums = _log_sum_exp(scored.scores, axis=-1)
        if sinks is not None:
            sums = np.logaddexp(sums, sinks[:, None])
        weights = _weights(scored.scores, sums[..., None])
        out[scored.queries] = _by_group(weights, v_cache[scored.slots].swapaxes(0, 1)).swapaxes(
            0, 1
        )
        lse[scored.queries] = sums.T
    return out, lse


def masses(
    q: Floats,
    k_cache: Floats,
    block_tables: Ints | None,
    context_lens: Ints,
    lse: Floats,
    **options: Any,
) -> Floats:
    blocks = 1 if block_tables is None else block_tables.shape[1]
    result = np.zeros((context_lens.size, q.shape[1], blocks * k_cache.shape[2]))
    for scored in _score(q, k_cache, block_tables, context_lens, **options):
        weights = _weights(scored.scores, lse[scored.queries].T[..., None])
        result[scored.sequence][:, scored.positions] = weights.sum(axis=1)
    return result


def index_scores(
    q: Floats,
    weights: Floats,
    k_cache: Floats,
    block_tables: Ints | None,
    context_lens: Ints,
    cu_seqlens_q: Ints | None = None,
) -> Floats:
    blocks = 1 if block_tables is None else block_tables.shape[1]
    result = np.full((len(q), blocks * k_cache.shape[2]), -np.inf)
    for scored in _score(
        q, k_cache, block_tables, context_lens, scale=1, cu_seqlens_q=cu_seqlens_q
    ):
        sums = np.einsum("th,htj->tj", weights[scored.queries], np.maximum(scored.scores, 0))
        is_hidden = np.isneginf(scored.scores[0])
        result[scored.queries, scored.positions] = np.where(is_hidden, -np.inf, sums)
    return result


class _Scored(NamedTuple):
    sequence: int
    queries: slice
    positions: Ints  # of the keys that its queries may see
    slots: tuple[Ints, slice, Ints]  # the same, as an index into a cache
    scores: Floats  # [H, queries, keys], -inf where hidden


def _score(
    q: Floats,
    k_cache: Floats,
    block_tables: Ints | None,
    context_lens: Ints,
    *,
    scale: float | None = None,
    cu_seqlens_q: Ints | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Floats | None = None,
    tree_mask: NDArray[np.bool_] | None = None,
    cache_indirection: Ints | None = None,
    cyclic_window: int | None = None,
    mask: NDArray[Any] | None = None,
    key_indices: Ints | None = None,
    key_span: int = 1,
) -> Iterator[_Scored]:
    if cyclic_window:
        window = min(window or cyclic_window, cyclic_window)
    total, heads, head_dim = q.shape
    block_size = k_cache.shape[2]
    offsets = np.arange(total + 1) if cu_seqlens_q is None else cu_seqlens_q

    for sequence, length in enumerate(context_lens.tolist()):
        begin, end = offsets[sequence : sequence + 2].tolist()
        count = end - begin
        if count == 0:
            continue
        i = np.arange(length - count, length)[:, None]
        j = np.arange(max(length - count - window + 1, 0) if window else 0, length)
        visible = j <= i if causal else np.ones((count, j.size), bool)
        if window:
            visible &= j > i - window
        if tree_mask is not None:
            drafts = j >= length - count
            visible[:, drafts] &= tree_mask[begin:end, j[drafts] - (length - count)]

        index = j % cyclic_window if cyclic_window else j
        holder = np.full(j.size, sequence)
        if cache_indirection is not None:
            _, beams, width = cache_indirection.shape
            entries = cache_indirection[sequence // beams, sequence % beams]
            holder = sequence // beams * beams + entries[index if width == cyclic_window else j]
        blocks = holder if block_tables is None else block_tables[holder, index // block_size]
        slots = blocks, slice(None), index % block_size
        scores = _by_group(q[begin:end].swapaxes(0, 1), k_cache[slots].transpose(1, 2, 0))
        scores *= head_dim**-0.5 if scale is None else scale
        if softcap:
            scores = softcap * np.tanh(scores / softcap)
        if alibi_slopes is not None:
            scores -= alibi_slopes[:, None, None] * np.abs(i - j)
        if mask is not None:
            columns = length if mask.shape[-1:] in ((), (1,)) else mask.shape[-1]
            own = np.broadcast_to(mask, (total, heads, columns))[begin:end, :, j].swapaxes(0, 1)
            scores += np.where(own, 0, -np.inf) if own.dtype == bool else own
        if key_indices is not None:
            times = _times_selected(key_indices[begin:end], j // key_span).swapaxes(0, 1)
            with np.errstate(divide="ignore"):
                scores += np.log(times).repeat(heads // len(times), axis=0)
        yield _Scored(sequence, slice(begin, end), j, slots, np.where(visible, scores, -np.inf))


def _by_group(rows: Floats, matrices: Floats) -> Floats:
    """`[H, T, a]` times `[Hkv, a, b]`, each head by the matrix of its KV head."""
    heads, count, inner = rows.shape
    products = rows.reshape(len(matrices), heads // len(matrices) * count, inner) @ matrices
    return products.reshape(heads, count, matrices.shape[2])


def _times_selected(key_indices: Ints, wanted: Ints) -> Ints:
    """How often each row of `key_indices` holds each of `wanted`."""
    times = np.zeros((*key_indices.shape[:2], wanted.size), np.int64)
    for row in np.ndindex(key_indices.shape[:2]):
        entries = np.sort(key_indices[row])
        times[row] = np.searchsorted(entries, wanted, "right") - np.searchsorted(entries, wanted)
    return times


def merge_states(outs: Floats, lses: Floats) -> tuple[Floats, Floats]:
    lse = _log_sum_exp(lses, axis=0)
    live = np.where(np.isneginf(lses)[..., None], 0.0, outs)
    return (_weights(lses, lse)[..., None] * live).sum(axis=0), lse


def split_counts(
    rows: Ints, keys: Ints, *, heads: int, block_m: int, block_n: int, max_splits: int, cores: int
) -> Ints:
    m, n = -(-rows // block_m), -(-keys // block_n)
    f32 = np.float32
    per_core = max(1, int(np.ceil(f32((m * n).sum()) * f32(1.1) * f32(heads) / f32(cores))))
    counts: Ints = np.clip(-(-n // per_core), 1, max_splits)
    return counts


def rope(
    rows: Floats,
    positions: Ints,
    dims: int,
    *,
    base: float = 10000.0,
    traditional: bool = False,
    scale: float = 1.0,
    freqs: Floats | None = None,
) -> Floats:
    """Rotates the first `dims` of `[T, H, D]`."""
    pairs = np.arange(dims // 2)
    periods = base ** (2 * pairs / max(dims, 1)) if freqs is None else freqs
    angles = positions[:, None, None] * scale / periods
    first, second = (2 * pairs, 2 * pairs + 1) if traditional else (pairs, pairs + dims // 2)
    x, y, result = rows[..., first], rows[..., second], rows.copy()
    result[..., first] = x * np.cos(angles) - y * np.sin(angles)
    result[..., second] = x * np.sin(angles) + y * np.cos(angles)
    return result


def decode_bytes(stored: Ints, kv_cache_dtype: str) -> Floats:
    """The numbers that an 8-bit cache's bytes stand for, before their scales."""
    codes = stored.astype(np.int64)
    if kv_cache_dtype != "fp8":
        return (codes - (128 if kv_cache_dtype == "uint8" else 0)).astype(np.float64)
    exponent, fraction = codes >> 3 & 15, codes & 7
    size = (fraction + 8.0 * (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - 10)
    return np.where(codes & 127 == 127, np.nan, np.where(codes < 128, size, -size))


def encode_bytes(values: Floats, kv_cache_dtype: str) -> Ints:
    """The bytes for finite values that have been divided by their scales."""
    if kv_cache_dtype == "fp8":
        sizes = decode_bytes(np.arange(127), "fp8")
        halfway = (sizes[:-1] + sizes[1:]) / 2
        low, high = (np.searchsorted(halfway, np.abs(values), side) for side in ("left", "right"))
        codes: Ints = np.where(low % 2 == 0, low, high) + 128 * np.signbit(values)
        return codes.astype(np.uint8)
    codes = np.sign(values) * np.minimum(np.floor(np.abs(values.astype(np.float64)) + 0.5), 127)
    return (codes + 128).astype(np.uint8) if kv_cache_dtype == "uint8" else codes.astype(np.int8)


def rotation(dims: int, is_signed: bool) -> Floats:
    """The matrix that a pool multiplies a row by, from the right, before it stores integers."""
    size, places = 2 ** (dims.bit_length() - 1), np.arange(dims, dtype=np.uint32)
    hadamard = np.ones((1, 1))
    while len(hadamard) < size:
        hadamard = np.kron([[1, 1], [1, -1]], hadamard) / np.sqrt(2)
    mixed = (places + 1) * np.uint32(2654435761)
    is_flipped = (mixed ^ mixed >> 15) * np.uint32(2246822519) >> 31
    matrix = np.diag(1 - 2.0 * is_flipped * is_signed)
    matrix[:, :size] = matrix[:, :size] @ hadamard
    if size < dims:
        matrix *= 1 - 2.0 * (places * places * np.uint32(2654435761) >> 31)
        matrix[:, -size:] = matrix[:, -size:] @ hadamard
    return matrix


def encode_int4(rows: Floats) -> tuple[Ints, Floats]:
    """The bytes and the scales of rows that are finite and not zero."""
    rotated = rows @ rotation(rows.shape[-1], is_signed=True)
    steps = 0.3352 * np.sqrt(np.mean(rotated**2, axis=-1, keepdims=True))
    codes = np.clip(np.floor(rotated / steps) + 8, 0, 15).astype(np.uint8)
    scales = np.linalg.norm(rows, axis=-1) / np.linalg.norm(codes - 7.5, axis=-1)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales


def decode_int4(stored: Ints) -> Floats:
    """The rows that those bytes stand for, before their scales."""
    levels = np.stack([stored & 15, stored >> 4], axis=-1).reshape(*stored.shape[:-1], -1) - 7.5
    rows: Floats = levels @ rotation(levels.shape[-1], is_signed=True).T
    return rows


def write_int8_cache_kv(
    k: Floats, v: Floats, cache_kv: Ints, x: int
) -> tuple[Ints, list[NDArray[np.float32]]]:
    """Returns the cache, and quant and dequant scales in the operation's order."""
    sequences, heads, tokens, dims = k.shape
    rows = np.stack([k, v]).astype(np.float32)
    with np.errstate(divide="ignore", over="ignore"):
        quant = np.float32(127) / np.abs(rows).max(axis=(3, 4), initial=0)
    quant[~np.isfinite(quant)] = 1
    k_bytes, v_bytes = encode_bytes(rows * quant[..., None, None], "uint8")

    cache = np.array(cache_kv, order="C")
    packed = cache[0].reshape(cache.shape[1], heads, dims // x, cache.shape[3], x)
    by_pack = k_bytes.reshape(sequences, heads, tokens, dims // x, x).swapaxes(2, 3)
    packed[:sequences, :, :, :tokens] = by_pack
    cache[1, :sequences, :, :tokens] = v_bytes
    return cache, [*quant, *(1 / quant)]


def _log_sum_exp(scores: Floats, axis: int) -> Floats:
    highest = scores.max(axis=axis, keepdims=True, initial=-np.inf)
    with np.errstate(divide="ignore"):
        result: Floats = np.log(_weights(scores, highest).sum(axis=axis)) + highest.squeeze(axis)
    return result


def _weights(scores: Floats, reference: Floats) -> Floats:
    weights: Floats = np.exp(scores - np.where(np.isneginf(reference), 0.0, reference))
    return weights
