"""`paged_index_scores`."""

import dataclasses

import mlx.core as mx
import numpy as np
import pytest
from support import same_bits, strided

import mlx_paged as mp
from mlx_paged._testing.problems import (
    WILD_BLOCK,
    compare_index_scores,
    pack_keys,
    quantised,
    random_problem,
    to_numpy,
)

pytestmark = pytest.mark.usefixtures("backend")

RAGGED = [90, 200, 5, 3], [1, 70, 0, 5]


def indexer(lengths, queries=None, **given):
    sizes = {"dtype": mx.bfloat16, "heads": 20, "kv_heads": 1, "head_dim": 128} | given
    problem = random_problem(lengths, queries, **sizes)
    return problem, mx.random.normal(problem.q.shape[:2], key=mx.random.key(0))


def score(problem, weights):
    q, k_cache, _, *batch = problem.arrays
    return mp.paged_index_scores(q, weights, k_cache, *batch, **problem.score_options)


def check(problem, weights):
    compare_index_scores(score(problem, weights), problem.expected_index_scores(weights))


@pytest.mark.parametrize("heads", [1, 20, 64])
def test_decodes_and_chunks(tiles, heads):
    check(*indexer([0, 1, 300], heads=heads))
    check(*indexer(*RAGGED, heads=heads))


def test_a_dense_cache_of_another_size():
    check(*indexer(*RAGGED, dtype=mx.float32, head_dim=40, block_size=None))


def test_any_layout_and_type_of_weights():
    problem, weights = indexer(*RAGGED)
    packed = dataclasses.replace(problem, q=strided(problem.q), k_cache=pack_keys(problem.k_cache))
    for given in (strided(weights), weights.astype(mx.bfloat16)):
        compare_index_scores(score(packed, given), problem.expected_index_scores(given))


def test_a_negative_scale_comes_before_the_relu():
    problem, weights = indexer(*RAGGED)
    problem = quantised(problem, "int8")
    problem.options["k_scale"] = -problem.options["k_scale"]
    check(problem, weights)


@pytest.mark.parametrize("latent", [False, True])
@pytest.mark.parametrize("stored", ["auto", "int8"])
def test_a_pool_scores_the_keys_that_it_holds(latent, stored):
    problem, weights = indexer([40], [3], block_size=None)
    keys = problem.k_cache[0, 0, :40, None]
    pool = mp.KVPool(3, 1, 128, dtype=mx.bfloat16, latent=latent, kv_cache_dtype=stored)
    pool.write(keys, None if latent else keys, mx.arange(40))
    batch = mx.arange(3)[None], problem.context_lens
    scores = pool.index_scores(problem.q, weights, *batch, **problem.options)
    pool.write(keys * 0, None if latent else keys, mx.arange(40))
    pool.eval()
    expected = problem.expected_index_scores(weights)
    # The scores are of size 30, and 8 bits keep a key to about a hundredth.
    np.testing.assert_allclose(
        to_numpy(scores[:, :43]), expected, atol=1e-3 if stored == "auto" else 1.5
    )


def test_a_nan_key_shows_where_it_is_seen():
    problem, weights = indexer([40], [3])
    problem.k_cache[problem.block_tables[0, 2], 0, 39 % 16] = mx.nan
    assert np.argwhere(np.isnan(to_numpy(score(problem, weights)))).tolist() == [[2, 39]]


@pytest.mark.parametrize("fault", ["block", "length", "offsets"])
def test_wrong_contents_give_nan(fault):
    problem, weights = indexer([140, 40], [2, 3])
    expected = problem.expected_index_scores(weights)
    if fault == "block":
        problem.block_tables[0, 8] = WILD_BLOCK
    elif fault == "length":
        problem.context_lens[0] = 10**6
    else:
        problem.options["cu_seqlens_q"] = mx.array([0, 9, 5])
    scores, spoilt = score(problem, weights), 5 if fault == "offsets" else 2
    assert mx.isnan(scores[:spoilt]).all()
    compare_index_scores(scores[spoilt:], expected[spoilt:])


def test_pieces_change_no_bit(monkeypatch):
    problem, weights = indexer(*RAGGED)
    whole = score(problem, weights)
    mx.eval(whole)
    monkeypatch.setenv("MLX_PAGED_PIECE_MFLOP", "20")
    assert same_bits(score(problem, weights), whole)


def test_bad_arguments():
    problem, weights = indexer([9])
    with pytest.raises(ValueError, match="weights and q must have the same number of heads"):
        score(problem, weights[:, :3])
    with pytest.raises(ValueError, match="weights must be float32, float16 or bfloat16"):
        score(problem, weights.astype(mx.int32))
    with pytest.raises(ValueError, match="k_cache must have one head"):
        score(*indexer([9], kv_heads=2))
