"""Batches with any number of queries per sequence, and masks."""

import dataclasses

import mlx.core as mx
import numpy as np
import pytest
from support import DTYPES, attend, check, ids, same_bits

from mlx_paged._testing.problems import pack_keys, random_problem, stored_as

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("dtype", DTYPES, ids=ids)
def test_prompt_chunk_drafts_and_decodes(dtype, head_dim):
    lengths, queries = [90, 300, 5, 0, 41, 1], [70, 4, 0, 0, 1, 1]
    check(random_problem(lengths, queries, dtype=dtype, head_dim=head_dim))


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (6, 2), (40, 1)])
def test_every_way_to_fill_a_tile(heads, kv_heads):
    queries = [1, 2, 3] if heads == 40 else [1, 3, 8, 9, 16, 17, 33, 65]
    check(random_problem([n + 20 for n in queries], queries, heads=heads, kv_heads=kv_heads))


@pytest.mark.parametrize("causal", [True, False])
def test_more_queries_than_keys(causal):
    check(random_problem([3, 0, 20], [40, 2, 21], causal=causal, alibi_slopes=True))


def test_cross_attention():
    check(random_problem([200, 17], [30, 5], causal=False))


@pytest.mark.parametrize("window", [1, 5, 16, 17, 150, 10**9])
@pytest.mark.parametrize("queries", [None, [2, 45, 1]], ids=["decode", "ragged"])
def test_window(queries, window):
    check(random_problem([3, 333, 160], queries, window=window), num_splits=2)


@pytest.mark.parametrize("num_splits", [1, 3])
def test_sinks(num_splits):
    sinks = mx.array([-float("inf"), 0.0, 4.0, 30.0])
    check(random_problem([0, 9, 400], [1, 3, 2], sinks=sinks), num_splits=num_splits)


def test_a_tree_equals_its_branches():
    # Draft 0 is the root, and 1 and 2 are its children.
    tree = mx.array([[1, 0, 0], [1, 1, 0], [1, 0, 1]], mx.bool_)
    problem = random_problem([23], [3], block_size=None, tree_mask=tree)
    out, _ = attend(problem)

    kept = mx.array([*range(21), 22])
    q, k_cache, v_cache, *_ = problem.arrays
    branch = dataclasses.replace(
        problem,
        q=q[2:],
        k_cache=k_cache[:, :, kept],
        v_cache=v_cache[:, :, kept],
        context_lens=mx.array([22]),
        options={},
    )
    branch.compare(out[2:])
    problem.compare(out)


def test_a_query_that_its_tree_hides_everything_from():
    problem = random_problem([2], [2], tree_mask=mx.zeros((2, 2), mx.bool_))
    out, lse = attend(problem)
    assert (out == 0).all()
    assert mx.isneginf(lse).all()


def test_latent_attention_reads_values_from_the_keys():
    sizes = {"heads": 16, "kv_heads": 1, "head_dim": 576, "value_dim": 512}
    problem = random_problem([70], [3], dtype=mx.bfloat16, **sizes)
    check(dataclasses.replace(problem, v_cache=problem.k_cache[..., :512]))


def draw_problem(rng):
    """Few kernel shapes, since each costs a compile, and any mix of everything else."""
    dtype, head_dim, value_dim, block_size = [
        (mx.float32, 64, 64, 16),
        (mx.float16, 64, 64, None),
        (mx.bfloat16, 80, 80, 8),
        (mx.float32, 24, 40, int(rng.integers(1, 50))),
    ][rng.integers(4)]
    sequences = rng.integers(1, 6)
    lengths = (rng.integers(0, 22, sequences) ** 2).tolist()
    queries = (rng.integers(0, 6, sequences) ** 2).tolist() if rng.random() < 0.7 else None
    kv_heads = int(rng.integers(1, 3))
    options = {"alibi_slopes": True, "sinks": True, "tree_mask": True, "softcap": 3.0, "scale": 0.2}
    options.update(
        {"causal": False} if rng.random() < 0.4 else {"window": int(rng.integers(1, 200))}
    )
    return random_problem(
        lengths,
        queries,
        dtype=dtype,
        heads=kv_heads * int(rng.choice([1, 2, 3, 5, 9])),
        kv_heads=kv_heads,
        head_dim=head_dim,
        value_dim=value_dim,
        block_size=block_size,
        seed=int(rng.integers(2**31)),
        **{name: value for name, value in options.items() if rng.random() < 0.5},
    )


@pytest.mark.parametrize("seed", range(40))
def test_random_shapes_and_options(seed):
    rng = np.random.default_rng(seed)
    problem = given = draw_problem(rng)
    if rng.random() < 0.3:
        k_cache, v_cache = pack_keys(problem.k_cache), stored_as(problem.v_cache, 2, 3)
        given = dataclasses.replace(problem, k_cache=k_cache, v_cache=v_cache)
    requested = rng.integers(1, 5, problem.context_lens.size).tolist()
    num_splits = [None, None, 1, 3, requested][rng.integers(5)]

    first, second = (attend(given, num_splits=num_splits) for _ in range(2))
    problem.compare(*first)
    assert all(map(same_bits, first, second))
