"""What `mlx-paged check` runs. A test sees to it that these launch every kernel in metal/.

A GPU takes a second or more to compile attention for each shape and set of options. So families
share those where they can, and that test also bounds their number.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from .._base.extension import _ext
from .._base.options import PoolDtype
from .._ops import attention as _attention
from .._ops import decode_step, planning, scores, writes
from .._ops import pool as _pool
from .._ops.shared_prefix import shared_prefix_attention
from . import reference
from .problems import (
    Problem,
    compare,
    compare_index_scores,
    compare_lse,
    in_four_bits,
    pack_keys,
    quantised,
    random_problem,
    to_numpy,
)


def attention(lengths: Sequence[int], queries: Sequence[int] | None = None, **given: Any) -> None:
    _check(random_problem(lengths, queries, **given))


def _check(problem: Problem, **options: Any) -> None:
    options |= problem.options
    problem.compare(*_attention.paged_attention(*problem.arrays, **options, return_lse=True))


def decode(*groups: int, **given: Any) -> None:
    """One or two query heads per KV head may take a variant of their own."""
    for group in groups:
        attention(_DECODES, heads=2 * group, head_dim=128, **given)


def beams() -> None:
    sources = np.random.default_rng(0).integers(0, 2, (1, 2, 300), np.int32)
    attention([300, 300], dtype=mx.float16, block_size=None, cache_indirection=mx.array(sources))


def planned_batch() -> None:
    problem = random_problem([700] + [3] * 130, dtype=mx.float16, heads=6)
    _check(problem)
    _check(problem, num_splits=[3] + [1] * 130)


def prefill() -> None:
    problem = random_problem(*_RAGGED, **_USUAL)
    problem.compare(_attention.paged_attention(*problem.arrays, **problem.options))


def in_place() -> None:
    """The result takes the memory of queries that nothing else holds."""
    problem = random_problem(*_RAGGED, **_USUAL)
    q = problem.q * 1
    mx.eval(q)
    mx.synchronize()
    out = _attention.paged_attention(q, *problem.arrays[1:], **problem.options)
    del q
    problem.compare(out)


def other_sizes() -> None:
    attention([70, 9], dtype=mx.float16, head_dim=80, block_size=8)
    attention([70, 9], dtype=mx.bfloat16, head_dim=576, value_dim=512, block_size=5)


def wide_heads() -> None:
    attention([300, 9], dtype=mx.bfloat16, heads=8, head_dim=256, block_size=32)
    for head_dim in (256, 512):
        attention([45], [35], dtype=mx.bfloat16, head_dim=head_dim)


def _set_values(problem: Problem, sequence: int, position: int, value: float) -> None:
    assert problem.v_cache is not None and problem.block_tables is not None
    column, slot = divmod(position, problem.v_cache.shape[2])
    problem.v_cache[problem.block_tables[sequence, column], :, slot] = value


def hidden_values() -> None:
    """Infinities are where a compiler's fast math would show. Only a last query sees these."""
    problem = random_problem(*_RAGGED, **_USUAL)
    expected = problem.expected()[0]
    for sequence in (0, 1):
        _set_values(problem, sequence, _RAGGED[0][sequence] - 1, np.inf)
    out = _attention.paged_attention(*problem.arrays, **problem.options)
    lasts = np.cumsum(_RAGGED[1][:2]) - 1
    others = np.delete(np.arange(len(out)), lasts)
    compare(out[mx.array(others)], expected[others])
    np.testing.assert_array_equal(to_numpy(out)[lasts], np.inf)


def boolean_masks() -> None:
    problem = random_problem(*_RAGGED, mask=mx.bool_, **_USUAL)
    # A query of the prompt and a decode see no key at all.
    problem.options["mask"][mx.array([5, -1])] = False
    _check(problem)
    # A NaN that the mask hides makes a prompt take its keys a second time.
    problem.options["mask"][..., 3] = False
    expected = problem.expected()[0]
    _set_values(problem, 0, 3, np.nan)
    out, _ = _attention.paged_attention(*problem.arrays, **problem.options, return_lse=True)
    compare(out, expected)


def latent_caches() -> None:
    _check(random_problem(_DECODES, **_LATENT))
    _check(quantised(random_problem([90, 41], [3, 1], **_LATENT), "int8"))


def selected_keys() -> None:
    attention([90, 700, 5, 41], [9, 4, 0, 1], key_indices=5, key_span=16, **_USUAL)
    attention([900, 1], key_indices=600, **_LATENT)


def index_scores() -> None:
    problem = random_problem(*_RAGGED, heads=20, kv_heads=1, **_USUAL)
    q, k_cache, _, tables, lengths = problem.arrays
    weights = q[..., 0]
    found = scores.paged_index_scores(q, weights, k_cache, tables, lengths, **problem.options)
    compare_index_scores(found, problem.expected_index_scores(weights))


def in_pieces() -> None:
    """The table's width makes a small call look as if it could meet the watchdog."""
    problem = random_problem([90], [90], dtype=mx.float16, heads=8)
    assert problem.block_tables is not None
    tables = mx.pad(problem.block_tables, [(0, 0), (0, _WIDE_TABLE)])
    _check(dataclasses.replace(problem, block_tables=tables))


def vllm_layouts() -> None:
    problem = random_problem([30, 1100], dtype=mx.float16, head_dim=128, alibi_slopes=True)
    q, k_cache, v_cache, tables, lengths = problem.arrays
    assert v_cache is not None
    caches = pack_keys(k_cache), mx.contiguous(v_cache.swapaxes(2, 3))
    for operation in (_attention.paged_attention_v1, _attention.paged_attention_v2):
        problem.compare(operation(q, *caches, tables, lengths, **problem.options))


def eight_bit_caches() -> None:
    for stored in ("int8", "fp8"):
        for batch in ([_DECODES], _CHUNK):
            _check(quantised(random_problem(*batch, heads=8, **_USUAL), stored))
    # With one query head per KV head.
    _check(quantised(random_problem(_DECODES, heads=2, **_USUAL), "uint8"))


def int8_pool() -> None:
    rows = np.random.default_rng(0).standard_normal((2, 9, 2, 96), np.float32)
    pool = _pool.KVPool(1, 2, 96, dtype=mx.float32, kv_cache_dtype="int8")
    pool.write(mx.array(rows[0]), mx.array(rows[1]), mx.arange(9))
    np.testing.assert_allclose(to_numpy(mx.stack(list(pool.gather(mx.arange(9))))), rows, atol=0.05)


def four_bit_pools(stored: PoolDtype, heads: int) -> None:
    for batch in ([_DECODES], _CHUNK):
        plain = random_problem(*batch, heads=heads, **_USUAL)
        pool, problem = in_four_bits(plain, stored)
        q, _, _, tables, lengths = problem.arrays
        out, lse = pool.attend(q, tables, lengths, **problem.options, return_lse=True)
        # Merging the result with itself launches the kernel that adds a prompt's recent tokens.
        stream = mx.default_stream(mx.default_device())
        problem.compare(_ext.merge_two("check", [out, lse], [out, lse], stream)[0])
    rows = mx.array(np.random.default_rng(0).standard_normal((9, 2, 128))).astype(pool.dtype)
    pool.write(rows, rows, mx.arange(9))
    for gathered in pool.gather(mx.arange(9)):
        # Four bits lose about a tenth of a row.
        np.testing.assert_array_less(
            reference.relative_error(to_numpy(gathered), to_numpy(rows)), 0.16
        )


def paddle_cache() -> None:
    rows = np.random.default_rng(0).standard_normal((2, 2, 3, 20, 80), np.float32)
    k, v = mx.array(rows).astype(mx.float16)
    empty = mx.zeros((2, 2, 3, 24, 80), mx.uint8)
    cache, scales = reference.write_int8_cache_kv(to_numpy(k), to_numpy(v), to_numpy(empty), x=8)
    for actual, expected in zip(
        writes.write_int8_cache_kv(k, v, empty), [cache, *scales], strict=True
    ):
        np.testing.assert_array_equal(to_numpy(actual), expected)


def fused_step(periods: list[float] | None = None) -> None:
    """Far into a cyclic window, where a rotation in plain float32 would be wrong."""
    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((3, 1, 2, 64), np.float32)
    k_cache, v_cache = rng.standard_normal((2, 1, 2, 20, 64), np.float32)
    position, lengths = np.array([100_003]), np.array([100_004])
    arrays: Any = [mx.array(array) for array in (q, k, v, k_cache, v_cache)] + [
        None,
        mx.array(lengths),
    ]
    freqs = None if periods is None else mx.array(periods)
    out, *_ = decode_step.masked_multihead_attention(
        *arrays, rope_dims=64, rope_freqs=freqs, cyclic_window=20
    )
    exact = None if periods is None else np.array(periods)
    q, k = (reference.rope(rows, position, 64, freqs=exact) for rows in (q, k))
    k_cache[:, :, 3], v_cache[:, :, 3] = k, v
    compare(out, reference.attention(q, k_cache, v_cache, None, lengths, cyclic_window=20)[0])


def attention_masses() -> None:
    # Products of these queries with fp8 codes would overflow a half.
    large = quantised(random_problem(*_RAGGED, dtype=mx.float16, scale=2.0**-12), "fp8")
    large.q = large.q * 2.0**9
    for problem in (random_problem(*_RAGGED, **_USUAL), large):
        q, k_cache, _, tables, lengths = problem.arrays
        lse = mx.array(problem.expected()[1]).astype(mx.float32)
        masses = scores.paged_attention_scores(
            q, k_cache, tables, lengths, lse, **problem.score_options
        )
        compare(masses, problem.expected_masses(lse))


def merging() -> None:
    rng = np.random.default_rng(0)
    outs = mx.array(rng.standard_normal((3, 5, 6, 64), np.float32)).astype(mx.bfloat16)
    lses = mx.array(rng.standard_normal((3, 5, 6), np.float32))
    lses[1, 2] = -mx.inf
    out, lse = _attention.merge_attention_states(outs, lses)
    expected_out, expected_lse = reference.merge_states(to_numpy(outs), to_numpy(lses))
    compare(out, expected_out)
    compare_lse(lse, expected_lse)


def shared_prefix() -> None:
    """With these long tables, its halves take the kernels of a decode and of drafts."""
    problem = random_problem([700, 700], heads=8, **_USUAL)
    q, k_cache, v_cache, tables, lengths = problem.arrays
    assert tables is not None
    prefixes = tables, mx.array([32, 32])
    out = shared_prefix_attention(
        q, k_cache, v_cache, *prefixes, tables[:, 2:], lengths - 32, cu_seqlens_prefix=mx.arange(3)
    )
    problem.compare(out)


def split_counts() -> None:
    keys = np.random.default_rng(0).integers(0, 30, 300) ** 3
    sizes: dict[str, Any] = {"block_m": 64, "block_n": 128, "max_splits": 32}
    splits = planning.prepare_varlen_num_blocks(
        keys.size, num_heads=2, num_kv_heads=2, num_cores=999, seqused_k=mx.array(keys), **sizes
    )
    expected = reference.split_counts(np.ones_like(keys), keys, heads=2, cores=999, **sizes)
    np.testing.assert_array_equal(to_numpy(splits), expected)


def cache_writes() -> None:
    rows = mx.arange(3 * 2 * 64).reshape(3, 2, 64).astype(mx.float16)
    empty = mx.zeros((4, 2, 16, 64), mx.float16)
    caches = writes.reshape_and_cache(rows, -rows, empty, empty, mx.array([17, -1, 2]))
    k_cache, v_cache = writes.copy_blocks(caches, mx.array([1]), mx.array([3]))
    expected = np.zeros(empty.shape)
    expected[[1, 3, 0], :, [1, 1, 2]] = to_numpy(rows)[[0, 0, 2]]
    for actual, factor in [(k_cache, 1), (v_cache, -1), (empty, 0)]:
        np.testing.assert_array_equal(to_numpy(actual), factor * expected)


def pool_order() -> None:
    """Each read is long, so that a later write that did not wait for it would land first."""
    blocks, steps = 64, 40
    length = blocks * 16
    # Large enough to be bound through an alias, as real pools are.
    pool = _pool.KVPool(8 * blocks, 1, 64, dtype=mx.float32)
    zeros, last = mx.zeros((1, 1, 64)), mx.array([length - 1])
    reads = []
    for step in range(steps):
        pool.write(zeros, zeros + step * length, last)
        reads.append(pool.attend(zeros, mx.arange(blocks)[None], last + 1, num_splits=1))
    latest = pool.gather(last)[1] / length
    expected = np.broadcast_to(
        np.minimum(np.arange(steps + 1), steps - 1)[:, None], (steps + 1, 64)
    )
    compare(mx.concatenate([*reads, latest])[:, 0], expected.astype(np.float64))


def _attention_with(*batch: Sequence[int], **given: Any) -> Callable[[], None]:
    return functools.partial(attention, *batch, **given)


_DECODES = [0, 1, 45, 700]
_WIDE_TABLE = 2**20
_RAGGED = [90, 700, 5, 41], [70, 4, 0, 1]
_CHUNK = [50], [35]
_USUAL: dict[str, Any] = {"dtype": mx.bfloat16, "head_dim": 128}
_LATENT: dict[str, Any] = {
    "dtype": mx.bfloat16,
    "heads": 20,
    "kv_heads": 1,
    "head_dim": 576,
    "value_dim": 512,
    "latent": True,
}
FAMILIES: dict[str, Callable[[], None]] = {
    "decode, float32": functools.partial(decode, 4, dtype=mx.float32),
    "decode, float16": functools.partial(decode, 1, dtype=mx.float16),
    "decode, bfloat16": functools.partial(decode, 1, 2, 4, dtype=mx.bfloat16),
    "decode, dense cache, beams": beams,
    "decode, other sizes": other_sizes,
    "decode, vLLM's layouts": vllm_layouts,
    "decode, planned batch": planned_batch,
    "prefill": prefill,
    "drafts": _attention_with([700, 45], [4, 4], heads=8, **_USUAL),
    "wide heads": wide_heads,
    "a long call in pieces": in_pieces,
    "results in the memory of q": in_place,
    "hidden infinite values": hidden_values,
    "score rules, additive masks": _attention_with(
        *_RAGGED, dtype=mx.float16, head_dim=128, mask=mx.float16, **reference.EVERY_SCORE_RULE
    ),
    "boolean masks": boolean_masks,
    "selected keys": selected_keys,
    "index scores": index_scores,
    "latent caches": latent_caches,
    "8-bit caches": eight_bit_caches,
    "int8 pool": int8_pool,
    "int4 pool": functools.partial(four_bit_pools, "int4", heads=8),
    "k8v4 pool": functools.partial(four_bit_pools, "k8v4", heads=2),
    "Paddle's int8 cache": paddle_cache,
    "fused decode step": fused_step,
    "infinite rotary periods": functools.partial(fused_step, [3.0, 700.0, np.inf, np.inf] * 8),
    "attention mass per key": attention_masses,
    "merging states": merging,
    "shared prefixes": shared_prefix,
    "split counts": split_counts,
    "cache writes and copies": cache_writes,
    "pool read and write order": pool_order,
}
