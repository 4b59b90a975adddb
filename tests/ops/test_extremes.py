"""Numbers at the ends of float32's range, and infinities that a row must not see."""

import dataclasses

import mlx.core as mx
import numpy as np
import pytest
from support import DTYPES, attend, check, ids, uniform_problem

import mlx_paged as mp
from mlx_paged._testing.problems import compare, quantised, random_problem, to_numpy

pytestmark = pytest.mark.usefixtures("backend")

# On a GPU one query streams K and V, and forty stage them.
both_kernels = pytest.mark.parametrize("queries", [1, 40])


def with_queries(problem, count):
    q = mx.repeat(problem.q, count, axis=0)
    options = {**problem.options, "cu_seqlens_q": mx.array([0, count])}
    return dataclasses.replace(problem, q=q, options=options)


@pytest.mark.parametrize("dtype", DTYPES, ids=ids)
def test_an_infinite_last_value_reaches_only_the_last_query(dtype):
    problem = with_queries(uniform_problem([1] * 9 + [np.inf], dtype), 3)
    problem.k_cache = mx.ones_like(problem.k_cache)
    assert attend(problem)[0][:, 0, 0].tolist() == [1, 1, np.inf]


@pytest.mark.parametrize("queries", [3, 70])
@pytest.mark.parametrize("mask", ["causal", "window", "tree"])
@pytest.mark.parametrize(
    ("dtype", "head_dim", "stored"),
    [(mx.float32, 64, None), (mx.bfloat16, 256, None), (mx.bfloat16, 128, "int8")],
    ids=ids,
)
def test_a_hidden_value_reaches_no_row(queries, mask, dtype, head_dim, stored):
    length, window = 600, 70
    rows = np.arange(queries)
    tree = mx.array((rows[:, None] % 2 == 1) | (rows != 1))
    options, token, sees = {
        "causal": ({}, length - 1, rows == queries - 1),
        "window": ({"window": window}, length - queries - window + 1, rows == 0),
        "tree": ({"tree_mask": tree}, length - queries + 1, rows % 2 == 1),
    }[mask]
    sizes = {"dtype": dtype, "head_dim": head_dim, "heads": 2, "kv_heads": 1}
    problem = random_problem([length], [queries], **sizes, **options)
    problem = quantised(problem, stored) if stored else problem
    expected = problem.expected()[0]
    spoilt = problem.options["v_scale"] if stored else problem.v_cache
    for bad in (np.inf, np.nan):
        spoilt[problem.block_tables[0, token // 16].item(), :, token % 16] = bad
        out = attend(problem)[0]
        assert not np.isfinite(to_numpy(out)[sees]).any()
        compare(out[mx.array(rows[~sees])], expected[~sees])


@pytest.mark.parametrize("heads", [1, 4])
@pytest.mark.parametrize("token", [30, 44])
def test_an_infinite_value_that_a_decode_sees_stays_infinite(heads, token):
    """The first and last keys stand in for those out of range, with the weight 0."""
    problem = uniform_problem(np.where(np.arange(45) == token, -np.inf, 1), window=15)
    problem.k_cache, problem.q = mx.zeros_like(problem.k_cache), mx.zeros((1, heads, 64))
    assert mx.isneginf(attend(problem)[0]).all()


@both_kernels
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=ids)
@pytest.mark.parametrize("length", [40, 1500])
def test_equal_weights_give_a_huge_value(queries, dtype, length):
    check(with_queries(uniform_problem(np.full(length, 1e37), dtype), queries))


@both_kernels
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=ids)
@pytest.mark.parametrize("length", [40, 1500])
@pytest.mark.parametrize("value", [1e37, 3e38, 1e-25])
def test_an_extreme_scale_of_8_bit_values(queries, dtype, length, value):
    problem = uniform_problem(np.full(length, value), dtype)
    problem.k_cache = mx.ones_like(problem.k_cache)
    check(with_queries(quantised(problem, "int8"), queries))


def test_huge_states_merge():
    out, _ = mp.merge_attention_states(mx.full((40, 1, 1, 8), 3e38), mx.zeros((40, 1, 1)))
    compare(out, np.full((1, 1, 8), 3e38))


def test_states_with_a_huge_lse_merge():
    outs = mx.arange(3.0)[:, None, None, None] * mx.ones((3, 1, 1, 8))
    out, lse = mp.merge_attention_states(outs, mx.array([-3e38, 3e38, 0])[:, None, None])
    assert (out == 1).all()
    assert lse.item() == pytest.approx(3e38)


@both_kernels
@pytest.mark.parametrize("softcap", [3e38, 1e15, 1e-40])
def test_extreme_softcaps(queries, softcap):
    problem = random_problem([150], [queries], softcap=softcap)
    problem.q[0, 0] = 0
    check(problem)


@both_kernels
def test_a_huge_sink_takes_all_the_weight(queries):
    sinks = mx.array([3e38, -3e38] * 2)
    check(random_problem([900, 0, 40], [queries] * 3, sinks=sinks))


@both_kernels
@pytest.mark.parametrize("scale", [0.0, -0.2, 1e4, 1e30])
def test_extreme_scales(queries, scale):
    problem = random_problem([150], [queries], scale=scale)
    problem.compare(attend(problem)[0])
