"""Index arrays that hold nonsense: NaN for the sequence at fault, or an error on request."""

import dataclasses

import mlx.core as mx
import numpy as np
import pytest
from support import attend

import mlx_paged as mp
from mlx_paged._testing.problems import compare, random_problem

pytestmark = pytest.mark.usefixtures("backend")

LENGTHS = [40, 300, 17]
batches = pytest.mark.parametrize("queries", [None, [2, 50, 1]], ids=["decode", "ragged"])


def changed(problem, name, index, value):
    array = getattr(problem, name).astype(mx.int64)
    array[index] = mx.array(value, mx.int64)
    return dataclasses.replace(problem, **{name: array})


def assert_only_the_second_is_nan(problem, broken, **options):
    out, lse = attend(broken, **options)
    offsets = problem.options.get("cu_seqlens_q", mx.arange(4)).tolist()
    rows = slice(offsets[1], offsets[2])
    assert mx.isnan(out[rows]).all()
    assert mx.isnan(lse[rows]).all()
    others = np.delete(np.arange(offsets[3]), rows)
    compare(out[mx.array(others)], problem.expected()[0][others])


@batches
@pytest.mark.parametrize("num_splits", [1, 3])
@pytest.mark.parametrize(("column", "block"), [(0, -1), (9, 25), (18, 2**31 - 1), (18, 2**32 + 1)])
def test_block_out_of_range(queries, num_splits, column, block):
    problem = random_problem(LENGTHS, queries, sinks=True)
    assert problem.k_cache.shape[0] == 25
    broken = changed(problem, "block_tables", (1, column), block)
    assert_only_the_second_is_nan(problem, broken, num_splits=num_splits)


@batches
@pytest.mark.parametrize("block_size", [16, None])
@pytest.mark.parametrize("length", [-1, -(2**31), 321, 2**31 - 1, 2**32 + 5])
def test_length_out_of_range(queries, block_size, length):
    problem = random_problem(LENGTHS, queries, block_size=block_size)
    assert_only_the_second_is_nan(problem, changed(problem, "context_lens", 1, length))


@batches
@pytest.mark.parametrize("cache", ["k_cache", "v_cache"])
def test_nan_in_a_visible_token_shows(queries, cache):
    problem = random_problem(LENGTHS, queries, softcap=4.0)
    spoiled = mx.array(getattr(problem, cache))
    spoiled[problem.block_tables[1, 3]] = mx.nan
    out, _ = attend(dataclasses.replace(problem, **{cache: spoiled}))
    counts = queries or [1, 1, 1]
    assert mx.isnan(out).all(axis=(1, 2)).tolist() == np.repeat([0, 1, 0], counts).tolist()


def test_tree_mask_too_narrow():
    problem = random_problem(LENGTHS, [2, 5, 1], tree_mask=True)
    narrow = {**problem.options, "tree_mask": problem.options["tree_mask"][:, :4]}
    assert_only_the_second_is_nan(problem, dataclasses.replace(problem, options=narrow))


MALFORMED = [[1, 2, 52, 53], [0, 2, 52, 52], [0, 2, 52, 54], [0, 9, 2, 53], [0, -4, 2**31 - 1, 53]]


@pytest.mark.parametrize("offsets", MALFORMED, ids=str)
def test_malformed_offsets(offsets, monkeypatch):
    problem = random_problem(LENGTHS, [2, 50, 1])
    problem.options["cu_seqlens_q"] = mx.array(offsets)
    assert all(mx.isnan(result).all() for result in attend(problem))

    monkeypatch.setenv("MLX_PAGED_VALIDATE", "1")
    with pytest.raises(ValueError, match=r"\[paged_attention\] Sequence \d: cu_seqlens_q"):
        attend(problem)


@pytest.mark.parametrize("offsets", [[1, 50], [0, 49], [0, 51]], ids=str)
def test_malformed_offsets_of_a_lone_sequence(offsets):
    problem = random_problem([300], [50])
    problem.options["cu_seqlens_q"] = mx.array(offsets)
    assert all(mx.isnan(result).all() for result in attend(problem))


class TestValidation:
    @pytest.fixture(autouse=True)
    def validate(self, monkeypatch):
        monkeypatch.setenv("MLX_PAGED_VALIDATE", "1")

    def test_unseen_entries_pass(self):
        problem = random_problem([0, 300, 17], [1, 20, 0], window=33)
        problem.compare(*attend(problem))

    @pytest.mark.parametrize(
        ("name", "index", "value", "message"),
        [
            ("block_tables", (1, 9), 25, r"Sequence 1: block_tables\[1, 9\] .* 0 to 24, but is 25"),
            ("context_lens", 2, -3, "Sequence 2: context_lens must be 0 to 320, but is -3"),
        ],
    )
    def test_names_the_sequence(self, name, index, value, message):
        with pytest.raises(ValueError, match=message):
            attend(changed(random_problem(LENGTHS), name, index, value))

    def test_is_off_inside_compile(self):
        broken = changed(random_problem(LENGTHS), "context_lens", 1, -1)
        assert mx.isnan(mx.compile(mp.paged_attention)(*broken.arrays)[1]).all()

    def test_writes_and_copies_leave_the_pool_as_it_was(self):
        pool = mp.KVPool(2, 1, 8, dtype=mx.float32)
        rows = mx.ones((3, 1, 8))
        with pytest.raises(ValueError, match=r"slot_mapping\[2\] must be below 32, but is 32"):
            pool.write(rows, rows, mx.array([0, -1, 32]))
        with pytest.raises(ValueError, match=r"dst\[0\] must be 0 to 1, but is 2"):
            pool.copy_blocks(mx.array([0]), mx.array([2]))
        assert (pool.gather(mx.arange(32))[0] == 0).all()
