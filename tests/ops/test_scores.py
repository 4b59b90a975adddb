"""Attention mass per key. Results are float32, and held to its tolerance in every input type."""

import dataclasses

import mlx.core as mx
import numpy as np
import pytest
from support import DTYPES, attend, ids, reversed_in_memory, same_bits, strided

import mlx_paged as mp
from mlx_paged._testing import reference
from mlx_paged._testing.problems import (
    compare,
    pack_keys,
    quantised,
    random_problem,
    stored_as,
    to_numpy,
)

pytestmark = pytest.mark.usefixtures("backend")

RAGGED = [150, 0, 37, 300, 9], [70, 0, 0, 3, 20]


def lse_of(problem):
    return mx.array(problem.expected()[1]).astype(mx.float32)


def scores(problem, lse):
    q, k_cache, _, tables, lengths = problem.arrays
    return mp.paged_attention_scores(q, k_cache, tables, lengths, lse, **problem.score_options)


def check(problem, stored=None):
    lse = lse_of(problem)
    masses, expected = scores(stored or problem, lse), problem.expected_masses(lse)
    assert masses.dtype == mx.float32
    compare(masses, expected)
    assert not to_numpy(masses)[expected == 0].any()


@pytest.mark.parametrize("dtype", DTYPES, ids=ids)
@pytest.mark.parametrize("head_dim", [64, 80, 128, 256])
def test_types_and_sizes(dtype, head_dim):
    check(random_problem(*RAGGED, dtype=dtype, head_dim=head_dim))


@pytest.mark.parametrize(("head_dim", "block_size"), [(8, 5), (24, None), (576, 544)])
def test_unusual_sizes(head_dim, block_size):
    check(
        random_problem([70, 9], [18, 1], dtype=mx.float16, head_dim=head_dim, block_size=block_size)
    )


@pytest.mark.parametrize(("heads", "queries"), [(2, None), (12, None), (6, [130, 90])])
def test_grouped_heads(heads, queries):
    check(random_problem([700, 90], queries, heads=heads, dtype=mx.float16))


@pytest.mark.parametrize(
    "options",
    [
        {"causal": False, "scale": 0.3},
        {"window": 1},
        {"window": 2**31 - 1},
        {"window": 33, "softcap": 2.0, "alibi_slopes": True, "sinks": True, "tree_mask": True},
    ],
    ids=str,
)
def test_score_rules(options):
    check(random_problem(*RAGGED, dtype=mx.float16, **options))


@pytest.mark.parametrize(
    ("stored", "dtype", "head_dim", "shared_axes"),
    [
        ("int8", mx.bfloat16, 128, ()),
        ("int8", mx.float16, 80, (0, 2)),
        ("uint8", mx.float32, 64, ()),
        ("fp8", mx.bfloat16, 96, ()),
    ],
    ids=ids,
)
def test_8bit_caches(stored, dtype, head_dim, shared_axes):
    check(quantised(random_problem(*RAGGED, dtype=dtype, head_dim=head_dim), stored, shared_axes))


def test_a_float_scale():
    problem = quantised(random_problem(*RAGGED, dtype=mx.float16), "int8", (0, 1, 2))
    problem.options["k_scale"] = problem.options["k_scale"].item()
    check(problem)


@pytest.mark.parametrize("view", [pack_keys, strided, lambda k: stored_as(k, 1, 2)])
def test_cache_layouts(view):
    problem = random_problem(*RAGGED, dtype=mx.float16)
    check(problem, dataclasses.replace(problem, k_cache=view(problem.k_cache)))


def test_views_give_the_same_bits():
    problem = random_problem(*RAGGED, dtype=mx.float16)
    lse = lse_of(problem)
    views = dataclasses.replace(
        problem,
        q=reversed_in_memory(strided(problem.q), 0),
        block_tables=strided(problem.block_tables.astype(mx.int64)),
        context_lens=strided(problem.context_lens),
    )
    assert same_bits(scores(problem, lse), scores(views, stored_as(lse, 0, 1)))
    shifted = dataclasses.replace(problem, q=mx.pad(problem.q, [(0, 0), (0, 0), (1, 0)])[..., 1:])
    assert same_bits(scores(problem, lse), scores(shifted, strided(lse)))


def test_beams():
    problem = random_problem([40] * 4, [2] * 4, dtype=mx.float16)
    problem.options["cache_indirection"] = mx.array(
        np.random.default_rng(0).integers(0, 2, (2, 2, 40))
    )
    check(problem)


def test_each_query_gives_out_a_mass_of_one():
    problem = random_problem([200, 50], [31, 50], dtype=mx.bfloat16)
    totals = scores(problem, attend(problem)[1]).sum(axis=-1)
    np.testing.assert_allclose(to_numpy(totals), [[31] * 4, [50] * 4], rtol=1e-5)


def test_a_nan_reaches_only_the_keys_that_its_query_sees():
    problem = random_problem([60], [60], dtype=mx.float16)
    lse = lse_of(problem)
    problem.q[20, 1], lse[30, 2] = mx.nan, mx.nan
    spoiled = mx.isnan(scores(problem, lse))[0]
    assert spoiled.sum(axis=-1).tolist() == [0, 21, 31, 0]
    assert spoiled[1, :21].all() and spoiled[2, :31].all()


@pytest.mark.parametrize(
    ("name", "index", "value"),
    [("block_tables", (3, 18), -1), ("context_lens", 3, -1), ("context_lens", 3, 2**31 - 1)],
)
def test_wrong_contents_spoil_one_sequence(name, index, value, monkeypatch):
    problem = random_problem(*RAGGED, dtype=mx.float16)
    lse = lse_of(problem)
    expected = problem.expected_masses(lse)
    getattr(problem, name)[index] = value
    masses = scores(problem, lse)
    assert mx.isnan(masses[3]).all()
    compare(masses[mx.array([0, 1, 2, 4])], expected[[0, 1, 2, 4]])
    monkeypatch.setenv("MLX_PAGED_VALIDATE", "1")
    with pytest.raises(ValueError, match=r"\[paged_attention_scores\] Sequence 3"):
        scores(problem, lse)


@pytest.mark.parametrize("offsets", [[1, 3, 5], [0, 6, 5], [0, 2, 4], [0, -(2**31), 5]])
def test_malformed_offsets_spoil_all(offsets):
    problem = random_problem([20, 20], [2, 3], dtype=mx.float16)
    lse = lse_of(problem)
    problem.options["cu_seqlens_q"] = mx.array(offsets)
    assert mx.isnan(scores(problem, lse)).all()


def test_empty_arrays():
    check(random_problem([20, 5], [0, 0], dtype=mx.float16))
    check(random_problem([], dtype=mx.float16))
    q, no_blocks = mx.ones((2, 2, 64), mx.float16), mx.zeros((0, 1, 16, 64), mx.float16)
    tables, lse = mx.zeros((2, 3), mx.int32), mx.zeros((2, 2))
    masses = mp.paged_attention_scores(q, no_blocks, tables, mx.array([0, 1]), lse)
    assert masses.shape == (2, 2, 48)
    assert not masses[0].any() and mx.isnan(masses[1]).all()


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8", "fp8"])
def test_a_pool_scores_its_keys_before_a_later_write(kv_cache_dtype):
    rng = np.random.default_rng(0)
    q, k = (mx.array(rng.standard_normal((n, 2, 96), np.float32)) for n in (5, 40))
    pool = mp.KVPool(3, 2, 96, dtype=mx.float32, kv_cache_dtype=kv_cache_dtype)
    batch, offsets = (mx.arange(3)[None], mx.array([40])), mx.array([0, 5])
    pool.write(k, k, mx.arange(40))
    stored = to_numpy(pool.gather(mx.arange(48))[0]).reshape(3, 16, 2, 96).swapaxes(1, 2)
    _, lse = pool.attend(q, *batch, cu_seqlens_q=offsets, return_lse=True)
    masses = pool.scores(q, *batch, lse, cu_seqlens_q=offsets)
    pool.write(-k, k, mx.arange(40))
    pool.eval()
    arrays = map(to_numpy, (*batch, lse))
    compare(masses, reference.masses(to_numpy(q), stored, *arrays, cu_seqlens_q=to_numpy(offsets)))


def dense_problem(queries, keys, causal, dtype=mx.float16):
    rng = np.random.default_rng(0)
    q = mx.array(rng.standard_normal((2, queries, 6, 64), np.float32)).astype(dtype)
    k = mx.array(rng.standard_normal((2, keys, 2, 64), np.float32)).astype(dtype)
    logits = np.einsum("bqhd,bkhd->bhqk", to_numpy(q), to_numpy(k).repeat(3, axis=2)) / 8
    weights = np.exp(logits) * (np.tri(queries, keys, keys - queries) if causal else 1)
    sums = weights.sum(axis=-1, keepdims=True)
    with np.errstate(divide="ignore"):
        lse = mx.array(np.log(sums[..., 0])).astype(mx.float32)
    return q, k, lse, (weights / np.maximum(sums, 1e-300)).sum(axis=2, keepdims=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(70, 90), (1, 300), (40, 7), (0, 5), (5, 0)])
def test_dense_form(queries, keys, causal):
    q, k, lse, expected = dense_problem(queries, keys, causal)
    padded = mx.pad(lse, [(0, 0), (0, 0), (0, 128 - queries)], constant_values=mx.nan)
    masses = mp.calc_reduced_attn_scores(q, k, padded, causal=causal)
    compare(masses, expected)
    views = stored_as(q, 1, 2), stored_as(k, 1, 2), lse
    assert same_bits(masses, mp.calc_reduced_attn_scores(*views, causal=causal, scale=0.125))


def test_compiled():
    q, k, lse, expected = dense_problem(20, 30, False)
    compare(mx.compile(mp.calc_reduced_attn_scores)(q, k, lse), expected)
    shapeless = mx.compile(mp.calc_reduced_attn_scores, shapeless=True)
    compare(shapeless(q, k, lse), expected)
    with pytest.raises(ValueError, match="must keep their shapes"):
        shapeless(*dense_problem(20, 31, False)[:3])

    shapeless = mx.compile(mp.paged_attention_scores, shapeless=True)
    for lengths in ([20, 3], [70, 9, 1]):
        problem = random_problem(lengths, dtype=mx.float16)
        q, k_cache, _, *batch = problem.arrays
        lse = lse_of(problem)
        compare(shapeless(q, k_cache, *batch, lse), problem.expected_masses(lse))


def zeros(*shape, dtype=mx.float32):
    return mx.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": zeros(3, 4, 64)}, r"q must .*\[B, Lq, H, D\]"),
        ({"k": zeros(2, 5, 2, 64, dtype=mx.float16)}, "k .*float16"),
        ({"k": zeros(1, 5, 2, 64)}, "batch size"),
        ({"k": zeros(2, 5, 2, 32)}, "head size"),
        ({"k": zeros(2, 5, 3, 64)}, "q has 4 and k has 3"),
        ({"softmax_lse": zeros(2, 4, 2)}, "each of the 3 queries"),
        ({"softmax_lse": zeros(2, 2, 3)}, "number of heads"),
        ({"softmax_lse": zeros(2, 4, 3, dtype=mx.float16)}, "softmax_lse must be float32"),
        ({"scale": float("nan")}, "scale must be finite"),
    ],
)
def test_bad_dense_arguments(changes, message):
    good = {"q": zeros(2, 3, 4, 64), "k": zeros(2, 5, 2, 64), "softmax_lse": zeros(2, 4, 3)}
    with pytest.raises(ValueError, match=rf"\[calc_reduced_attn_scores\].*{message}"):
        mp.calc_reduced_attn_scores(**good | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lse": zeros(3, 4)}, "number of queries"),
        ({"lse": zeros(2, 2)}, "number of heads"),
        ({"lse": zeros(2, 4, dtype=mx.float16)}, "lse must be float32"),
        ({"k_cache": zeros(2, 2, 16, 64, dtype=mx.int8)}, "k_scale is None"),
        ({"k_scale": 2.0}, "only for 8-bit caches"),
        ({"window": 4, "causal": False}, "window needs causal"),
        ({"block_tables": zeros(2, 2**27, dtype=mx.int32)}, "room for at most"),
    ],
)
def test_bad_paged_arguments(changes, message):
    good = {"q": zeros(2, 4, 64), "k_cache": zeros(2, 2, 16, 64), "lse": zeros(2, 4)}
    good |= {"block_tables": None, "context_lens": mx.array([1, 2])}
    with pytest.raises(ValueError, match=rf"\[paged_attention_scores\].*{message}"):
        mp.paged_attention_scores(**good | changes)
