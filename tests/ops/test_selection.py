"""`key_indices` and `key_span`, alone and among all other options."""

import dataclasses

import mlx.core as mx
import numpy as np
import pytest
from support import attend, attention_launches, check, draw_options, in_any_layout, same_bits

import mlx_paged as mp
from mlx_paged._testing.problems import WILD_BLOCK, compare, quantised, random_problem

pytestmark = pytest.mark.usefixtures("backend")

GROUPED = {"dtype": mx.bfloat16, "head_dim": 128}
LATENT = {"dtype": mx.float16, "head_dim": 104, "value_dim": 72, "kv_heads": 1, "latent": True}
# On a GPU the first is streamed, and the second staged.
each_kind = pytest.mark.parametrize("sizes", [GROUPED, LATENT], ids=["grouped", "latent"])
RAGGED = [90, 200, 5, 7], [1, 4, 0, 9]
INT32 = np.iinfo(np.int32)


def selecting(problem, indices, **options):
    options = problem.options | {"key_indices": mx.array(indices), **options}
    return dataclasses.replace(problem, options=options)


@each_kind
@pytest.mark.parametrize("span", [1, 3, 16])
def test_decodes_and_chunks(sizes, span):
    check(random_problem([0, 1, 300], key_indices=37, key_span=span, **sizes))
    check(random_problem(*RAGGED, key_indices=21, key_span=span, **sizes))


def test_heads_that_take_several_tiles(tiles):
    sizes = {"dtype": mx.bfloat16, "head_dim": 576, "value_dim": 512, "kv_heads": 1, "heads": 20}
    check(random_problem([60, 9], [2, 1], key_indices=40, latent=True, **sizes))


@each_kind
def test_a_long_selection_is_split(sizes, backend, launches):
    problem = random_problem([900, 3], [2, 1], key_indices=700, sinks=True, **sizes)
    check(problem)
    assert any("reduce" in launch.function for launch in launches()) == (backend != "cpu")
    check(problem, num_splits=1)


def test_one_row_for_all_heads_in_any_type_and_strides():
    problem = random_problem(*RAGGED, key_indices=42, **GROUPED)
    indices = problem.options["key_indices"]
    for view in (indices[:, :1], indices[..., ::-2], indices.astype(mx.int64)):
        check(selecting(problem, view))


@each_kind
def test_an_index_that_comes_twice_counts_twice(sizes):
    problem = random_problem([30], **sizes)
    bias = np.full(30, -np.inf, np.float32)
    bias[[4, 20]] = np.log([2, 1])
    weighted = dataclasses.replace(problem, options=problem.options | {"mask": mx.array(bias)})
    weighted.compare(*attend(selecting(problem, [[[4, 20, 4]]])))


@each_kind
@pytest.mark.parametrize("span", [1, 4])
def test_wild_indices_are_skipped(sizes, span):
    """Times the span, 2^30 and 2^30 + 1 would wrap around into the sequence."""
    problem = random_problem([30], key_span=span, **sizes)
    wild = [-1, INT32.min, INT32.max, 2**30, 2**30 + 1, 30, 10**6]
    selecting(problem, [[[2, 5]]]).compare(*attend(selecting(problem, [[[2, *wild, 5]]])))
    for nothing in (np.array(wild), np.array([2**32, -(2**32)]), np.zeros(0, np.int32)):
        indices = mx.array(nothing, mx.int64)[None, None]
        out, lse = attend(selecting(problem, indices))
        assert (out == 0).all()
        assert (lse == -mx.inf).all()


@each_kind
def test_keys_that_are_not_selected_may_hold_anything(sizes):
    problem = selecting(random_problem([100], **sizes), [[[-1, 17, 18, 500, 70]]])
    expected = problem.expected()[0]
    blocks = np.array(problem.block_tables[0])
    is_selected = np.zeros((len(problem.k_cache), 1, 16, 1), bool)
    is_selected[blocks[[1, 1, 4]], 0, [1, 2, 6]] = True
    for name in ("k_cache", "v_cache"):
        if (cache := getattr(problem, name)) is not None:
            setattr(problem, name, mx.where(mx.array(is_selected), cache, mx.nan))
    problem.block_tables[0, mx.array([0, 2, 3, 5, 6])] = WILD_BLOCK
    compare(attend(problem)[0], expected)


@each_kind
def test_a_wild_block_spoils_just_the_queries_that_select_it(sizes, monkeypatch):
    problem = selecting(random_problem([60], [3], **sizes), [[[3, 40]], [[3, 20]], [[58, 59]]])
    expected = problem.expected()[0]
    problem.block_tables[0, 1] = WILD_BLOCK
    out = attend(problem)[0]
    assert mx.isnan(out[1]).all()
    compare(out[::2], expected[::2])
    monkeypatch.setenv("MLX_PAGED_VALIDATE", "1")
    with pytest.raises(ValueError, match=r"block_tables\[0, 1\] must be"):
        attend(problem)
    attend(selecting(problem, [[[3]]] * 3))


def test_wrong_lengths_and_offsets_give_nan():
    problem = random_problem([40, 40], [2, 3], key_indices=8, **GROUPED)
    out = attend(dataclasses.replace(problem, context_lens=mx.array([40, 10**6])))[0]
    compare(out[:2], problem.expected()[0][:2])
    assert mx.isnan(out[2:]).all()
    problem.options["cu_seqlens_q"] = mx.array([0, 7, 5])
    assert mx.isnan(attend(problem)[0]).all()


def test_beams():
    problem = random_problem([70, 70], key_indices=30, **GROUPED)
    problem.options["cache_indirection"] = mx.array(np.arange(140).reshape(1, 2, 70) % 3 % 2)
    check(problem)


def test_a_plan_and_pieces_change_no_bit(monkeypatch):
    problem = random_problem(*RAGGED, key_indices=700, **GROUPED)
    whole = attend(problem)
    mx.eval(whole)
    q, k_cache, _, *batch = problem.arrays
    plan = mp.plan_attention(q, k_cache, *batch, cu_seqlens_q=problem.options["cu_seqlens_q"])
    monkeypatch.setenv("MLX_PAGED_PIECE_MFLOP", "50")
    assert all(map(same_bits, attend(problem, plan=plan), whole))


def test_the_work_does_not_follow_the_context(launches):
    problem = random_problem([90], key_indices=64, **GROUPED)
    wide = mx.pad(problem.block_tables, [(0, 0), (0, 4096)])
    grids = []
    for tables in (problem.block_tables, wide):
        check(dataclasses.replace(problem, block_tables=tables))
        grids.append([launch.grid for launch in attention_launches(launches)])
    assert grids[0] == grids[1]


@each_kind
@pytest.mark.parametrize("stored", [None, "int8"])
def test_any_mix_of_options(sizes, stored):
    rng = np.random.default_rng([len(sizes), bool(stored)])
    for seed in range(10):
        options = draw_options(rng)
        if rng.random() < 0.6:
            options["mask"] = [mx.bool_, mx.bool_, mx.float32, mx.bfloat16][rng.integers(4)]
        if rng.random() < 0.6:
            options |= {
                "key_indices": int(rng.integers(1, 50)),
                "key_span": int(rng.integers(1, 6)),
            }
        lengths = rng.integers(0, 130, 2).tolist()
        queries = [None, [1, 1], [2, 25]][rng.integers(3)]
        problem = random_problem(lengths, queries, seed=seed, **sizes, **options)
        problem = quantised(problem, stored) if stored else problem
        problem.compare(*attend(in_any_layout(problem, rng), num_splits=1 + seed % 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key_span": 4}, "key_span is 4, but there are no key_indices"),
        ({"key_indices": mx.zeros((2, 1, 3), mx.int32), "key_span": 0}, "at least 1, but is 0"),
        ({"key_indices": mx.zeros((2, 1, 3))}, "must have an integer type"),
        ({"key_indices": mx.zeros((2, 3), mx.int32)}, r"must have shape \[T, 1 or Hkv, K\]"),
        ({"key_indices": mx.zeros((1, 1, 3), mx.int32)}, "same number of queries"),
        ({"key_indices": mx.zeros((2, 4, 3), mx.int32)}, "each of the 2 heads of k_cache"),
        ({"key_indices": mx.zeros((2, 1, 3), mx.int32), "key_span": 2**29}, "at most 1073741824"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        attend(random_problem([5, 9]), **options)
