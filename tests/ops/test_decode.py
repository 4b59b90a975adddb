"""Attention with one query per sequence."""

import mlx.core as mx
import numpy as np
import pytest
from support import DTYPES, attend, check, ids, same_bits

import mlx_paged as mp
from mlx_paged._testing.problems import pack_keys, random_problem

pytestmark = pytest.mark.usefixtures("backend")


HEAD_SIZES = [64, 80, 96, 112, 128, 192, 256]


@pytest.mark.parametrize("head_dim", HEAD_SIZES)
@pytest.mark.parametrize("dtype", DTYPES, ids=ids)
def test_tuned_matrix(backend, dtype, head_dim):
    block_sizes = [16, 8, 32]
    if backend == "simulator":
        # Each kernel takes it seconds to compile. Every pair of the three sizes still meets.
        block_sizes = [block_sizes[(DTYPES.index(dtype) + HEAD_SIZES.index(head_dim)) % 3]]
    for block_size in block_sizes:
        sizes = {"head_dim": head_dim, "block_size": block_size}
        check(random_problem([1, 45, 530], dtype=dtype, heads=3, kv_heads=1, **sizes))


@pytest.mark.parametrize(
    ("dtype", "head_dim", "value_dim", "block_size"),
    [
        (mx.float16, 8, 8, 1),
        (mx.float32, 24, 40, 5),
        (mx.bfloat16, 72, 136, 12),
        (mx.float32, 64, 64, 544),
        (mx.float16, 512, 512, 64),
        (mx.bfloat16, 576, 512, 16),
    ],
    ids=ids,
)
def test_other_sizes(dtype, head_dim, value_dim, block_size):
    sizes = {"head_dim": head_dim, "value_dim": value_dim, "block_size": block_size}
    check(random_problem([3, 600], dtype=dtype, heads=3, kv_heads=1, **sizes))


@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (9, 3), (8, 1), (22, 2), (71, 1)])
def test_grouped_heads(heads, kv_heads):
    for lengths in ([19, 150], [19, 600], [600]):
        check(random_problem(lengths, heads=heads, kv_heads=kv_heads, alibi_slopes=True))


def test_every_length_around_the_steps():
    check(random_problem([*range(36), 63, 64, 65, 127, 128, 129, 257], heads=1, kv_heads=1))


@pytest.mark.parametrize("num_splits", [None, 1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.4},
        {"scale": -0.2},
        {"scale": 0.0},
        {"softcap": 1.0},
        {"softcap": 0},
        {"alibi_slopes": True},
        {"alibi_slopes": True, "softcap": 2.5, "scale": 0.3},
    ],
    ids=str,
)
def test_score_options(options, num_splits):
    check(random_problem([7, 400], **options), num_splits=num_splits)


@pytest.mark.parametrize("dtype", DTYPES, ids=ids)
def test_scores_that_keep_rising(dtype):
    problem = random_problem([500], dtype=dtype, alibi_slopes=mx.array([0.01, 0.1, 0.5, 3.0]))
    check(problem, num_splits=1)


@pytest.mark.parametrize("num_splits", [1, 2, 7, 10**6, [1, 4, 2], np.int64(2)], ids=str)
def test_num_splits_changes_no_meaning(num_splits):
    check(random_problem([5, 900, 300]), num_splits=num_splits)


def test_requested_splits_out_of_range_are_clamped():
    check(random_problem([700, 900, 300]), num_splits=mx.array([0, 2**31 - 1, -5]))


@pytest.mark.parametrize("dtype", DTYPES, ids=ids)
def test_dense_cache(dtype):
    check(random_problem([0, 33, 300], dtype=dtype, block_size=None))


def test_lse_is_returned_only_on_request():
    problem = random_problem([20])
    assert same_bits(mp.paged_attention(*problem.arrays), attend(problem)[0])


def test_empty_batch():
    out, lse = attend(random_problem([]))
    mx.eval(out, lse)
    assert (out.shape, lse.shape) == ((0, 4, 64), (0, 4))


@pytest.mark.parametrize(("blocks", "columns"), [(0, 2), (2, 0)])
def test_cache_without_room(blocks, columns):
    cache = mx.zeros((blocks, 2, 16, 64))
    tables = mx.zeros((2, columns), mx.int32)
    out = mp.paged_attention(mx.ones((2, 4, 64)), cache, cache, tables, mx.array([0, 1]))
    assert (out[0] == 0).all()
    assert mx.isnan(out[1]).all()


@pytest.mark.parametrize("operation", [mp.paged_attention_v1, mp.paged_attention_v2])
@pytest.mark.parametrize("dtype", DTYPES, ids=ids)
def test_vllm_entry_points(operation, dtype):
    problem = random_problem(
        [0, 30, 512, 1100], dtype=dtype, heads=2, kv_heads=1, alibi_slopes=True, softcap=5.0
    )
    q, k_cache, v_cache, *batch = problem.arrays
    by_dim = mx.contiguous(v_cache.swapaxes(2, 3))
    problem.compare(operation(q, pack_keys(k_cache), by_dim, *batch, **problem.options))
