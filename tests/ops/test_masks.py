"""`mask`, boolean and additive."""

import dataclasses

import mlx.core as mx
import numpy as np
import pytest
from support import DTYPES, attend, check, ids, reversed_in_memory, same_bits, strided

from mlx_paged._testing.problems import compare, quantised, random_problem, to_numpy

pytestmark = pytest.mark.usefixtures("backend")

SIZES = {"dtype": mx.bfloat16, "head_dim": 128}
DECODES, PROMPT = ([90, 0, 41], None), ([150], [40])
each_batch = pytest.mark.parametrize("batch", [DECODES, PROMPT], ids=["decodes", "prompt"])


def with_mask(problem, mask):
    return dataclasses.replace(problem, options=problem.options | {"mask": mask})


@each_batch
@pytest.mark.parametrize("dtype", [mx.bool_, *DTYPES], ids=ids)
def test_each_type(batch, dtype):
    check(random_problem(*batch, mask=dtype, **SIZES))


def test_a_ragged_batch_with_each_make_s_tiles(tiles):
    check(random_problem([90, 200, 5, 60], [1, 150, 3, 12], mask=mx.bool_, **SIZES))


@each_batch
@pytest.mark.parametrize("dtype", [mx.bool_, mx.float32], ids=ids)
def test_any_shape_that_broadcasts_and_any_strides(batch, dtype):
    problem = random_problem(*batch, mask=dtype, **SIZES)
    mask = problem.options["mask"]
    wide = mx.pad(mask, [(0, 0), (0, 0), (0, 333)])
    views = mask[:, :1], mask[0], mask[0, 0], mask[..., :1], mask[0, 0, 1], wide
    for view in (*views, strided(mask), reversed_in_memory(mask, 2)):
        check(with_mask(problem, view))


def test_a_mask_for_each_row_is_not_spread_over_the_keys(launches):
    check(with_mask(random_problem(*PROMPT, **SIZES), mx.arange(40)[:, None, None] % 3 > 0))
    assert "pack_mask" not in [launch.function for launch in launches()]


def test_a_bias_comes_after_the_cap_and_alibi():
    check(random_problem(*PROMPT, mask=mx.float32, softcap=0.5, alibi_slopes=True, **SIZES))


def test_runs_of_hidden_and_of_seen_keys(tiles):
    """A prompt skips steps that are hidden whole, and does not mask those that are seen whole."""
    documents = np.repeat([0, 1, 2], [70, 130, 100])
    mask = mx.array(documents[-120:, None, None] == documents)
    check(with_mask(random_problem([300], [120], **SIZES), mask))


@each_batch
@pytest.mark.parametrize("nothing", [mx.array(False), mx.array(-mx.inf)], ids=["bool", "float"])
def test_a_row_that_sees_nothing_is_zero(batch, nothing):
    out, lse = attend(with_mask(random_problem(*batch, **SIZES), nothing))
    assert (out == 0).all()
    assert (lse == -mx.inf).all()


@each_batch
def test_the_most_negative_float_is_a_bias_like_any_other(batch):
    problem = random_problem(*batch, mask=mx.bool_, **SIZES)
    is_seen = problem.options["mask"] | (mx.arange(problem.options["mask"].shape[2]) == 0)
    lowest = mx.finfo(mx.float32).min
    out = attend(with_mask(problem, mx.where(is_seen, 0.0, lowest)))[0]
    with_mask(problem, is_seen).compare(out)
    # It swallows every score, as it does in MLX's attention.
    out = attend(with_mask(problem, mx.array(lowest)))[0]
    with_mask(dataclasses.replace(problem, q=problem.q * 0), None).compare(out)


@each_batch
def test_a_nan_in_the_mask_shows(batch):
    problem = random_problem(*batch, mask=mx.float32, **SIZES)
    expected = problem.expected()[0]
    problem.options["mask"][0, :, 7] = mx.nan
    out = attend(problem)[0]
    assert mx.isnan(out[0]).all()
    compare(out[1:], expected[1:])


@each_batch
@pytest.mark.parametrize("dtype", [mx.bool_, mx.float32], ids=ids)
@pytest.mark.parametrize("stored", [None, "int8"])
def test_what_a_hidden_key_holds_does_not_matter(batch, dtype, stored):
    problem = random_problem(*batch, mask=dtype, **SIZES)
    problem.options["mask"][..., 20] = False if dtype == mx.bool_ else -mx.inf
    problem = quantised(problem, stored) if stored else problem
    expected = problem.expected()[0]
    names = ("k_scale", "v_scale") if stored else ()
    for array in [problem.options[x] for x in names] or (problem.k_cache, problem.v_cache):
        array[problem.block_tables[0, 1], :, 4] = mx.nan
    compare(attend(problem)[0], expected)


def test_an_infinite_value_reaches_just_the_rows_that_see_it():
    problem = random_problem(*PROMPT, mask=mx.bool_, **SIZES)
    expected = problem.expected()[0]
    problem.v_cache[problem.block_tables[0, 1], :, 4, 9] = mx.inf
    out, is_seen = to_numpy(attend(problem)[0]), np.array(problem.options["mask"][..., 20])
    np.testing.assert_array_equal(np.isinf(out[..., 9]), is_seen)
    out[is_seen, 9] = expected[is_seen, 9]
    compare(mx.array(out).astype(mx.bfloat16), expected)


@pytest.mark.parametrize("queries", [None, [30, 30]])
def test_too_few_columns_spoil_that_sequence_alone(queries, monkeypatch):
    problem = random_problem([90, 41], queries, mask=mx.bool_, **SIZES)
    narrow = with_mask(problem, mx.contiguous(problem.options["mask"][..., :89]))
    out, half = attend(narrow)[0], len(problem.q) // 2
    assert mx.isnan(out[:half]).all()
    compare(out[half:], problem.expected()[0][half:])
    monkeypatch.setenv("MLX_PAGED_VALIDATE", "1")
    with pytest.raises(ValueError, match="Sequence 0: mask needs 90 columns, but has 89"):
        attend(narrow)


def test_pieces_change_no_bit(monkeypatch):
    problem = random_problem([300], [300], mask=mx.bool_, heads=2, **SIZES)
    whole = attend(problem)
    mx.eval(whole)
    monkeypatch.setenv("MLX_PAGED_PIECE_MFLOP", "20")
    assert all(map(same_bits, attend(problem), whole))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (mx.zeros(90, mx.int32), "mask must be bool, float32, float16 or bfloat16, but is int32"),
        (mx.zeros((3, 90)), r"here \(3, 4, N\), but has shape \(3, 90\).*\[T, 1, N\]"),
        (mx.zeros((2, 4, 90)), "mask must broadcast"),
        (mx.zeros((1, 3, 4, 90)), "mask must broadcast"),
    ],
)
def test_bad_masks(mask, message):
    with pytest.raises(ValueError, match=message):
        attend(with_mask(random_problem(*DECODES), mask))
