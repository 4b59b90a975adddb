"""masked_multihead_attention, KVPool.step, and beams."""

import dataclasses

import mlx.core as mx
import numpy as np
import pytest
from support import DTYPES, attend, check, ids, same_bits

import mlx_paged as mp
from mlx_paged._testing import reference
from mlx_paged._testing.problems import (
    WILD_BLOCK,
    Problem,
    compare,
    pack_keys,
    quantised,
    random_problem,
    stored_as,
    to_numpy,
)

pytestmark = pytest.mark.usefixtures("backend")


def new_tokens(problem, seed=1):
    rng = np.random.default_rng(seed)
    shapes = [(problem.q.shape[0], c.shape[1], c.shape[3]) for c in problem.arrays[1:3]]
    return [mx.array(rng.standard_normal(s, np.float32)).astype(problem.q.dtype) for s in shapes]


def rotated(rows, lengths, rope):
    options = {name.removeprefix("rope_"): value for name, value in rope.items()}
    if "freqs" in options:
        options["freqs"] = to_numpy(options["freqs"])
    exact = reference.rope(to_numpy(rows), np.array(lengths) - 1, options.pop("dims", 0), **options)
    return mx.array(exact.astype(np.float32)).astype(rows.dtype)


def last_slots(problem):
    """The blocks and offsets of the sequences' last tokens."""
    lengths, size = np.array(problem.context_lens), problem.k_cache.shape[2]
    index = (lengths - 1) % problem.options.get("cyclic_window", 2**30)
    blocks = np.arange(lengths.size)
    if problem.block_tables is not None:
        blocks = np.array(problem.block_tables)[blocks, index // size]
    return blocks, index % size


def check_step(problem, num_splits=None, **rope):
    k, v = new_tokens(problem)
    out, k_cache, v_cache = mp.masked_multihead_attention(
        problem.q, k, v, *problem.arrays[1:], **problem.options, **rope, num_splits=num_splits
    )
    q = rotated(problem.q, problem.context_lens, rope)
    Problem(q, k_cache, v_cache, *problem.arrays[3:], problem.options).compare(out)

    blocks, offsets = last_slots(problem)
    expected_rows = rotated(k, problem.context_lens, rope), v
    for cache, before, rows in zip(
        (k_cache, v_cache), problem.arrays[1:3], expected_rows, strict=True
    ):
        after, before = to_numpy(cache), to_numpy(before)
        compare(rows, after[blocks, :, offsets])
        before[blocks, :, offsets] = after[blocks, :, offsets]
        np.testing.assert_array_equal(after, before)


ROPES = [
    {},
    {"rope_dims": 64},
    {"rope_dims": 64, "rope_traditional": True, "rope_base": 5e5},
    {"rope_dims": 20, "rope_scale": 0.3},
    {"rope_dims": 8, "rope_traditional": True, "rope_freqs": mx.array([0.7, 9.0, 1e4, mx.inf])},
]


@pytest.mark.parametrize("rope", ROPES, ids=lambda rope: ",".join(rope))
@pytest.mark.parametrize("block_size", [16, None], ids=["paged", "dense"])
@pytest.mark.parametrize("dtype", DTYPES, ids=ids)
def test_step(dtype, block_size, rope):
    check_step(random_problem([1, 17, 300], dtype=dtype, block_size=block_size), **rope)


@pytest.mark.parametrize("rope", ROPES[1:4], ids=lambda rope: ",".join(rope))
def test_the_reference_rotates_as_mlx_does(rope):
    rows = random_problem([9]).q
    theirs = mx.fast.rope(
        rows[:, :, None],
        rope["rope_dims"],
        traditional=rope.get("rope_traditional", False),
        base=rope.get("rope_base", 1e4),
        scale=rope.get("rope_scale", 1.0),
        offset=8,
    )
    compare(rotated(rows, [9], rope), to_numpy(theirs[:, :, 0]))


def test_score_options_and_other_sizes():
    options = {"alibi_slopes": True, "sinks": True, "softcap": 3.0, "window": 40, "scale": 0.3}
    check_step(
        random_problem([5, 300], head_dim=24, value_dim=40, block_size=5, **options), rope_dims=24
    )


def cyclic(lengths, cyclic_window, **options):
    problem = random_problem([min(length, cyclic_window) for length in lengths], **options)
    problem.options["cyclic_window"] = cyclic_window
    return dataclasses.replace(problem, context_lens=mx.array(lengths))


@pytest.mark.parametrize("rope", ROPES[1:], ids=lambda rope: ",".join(rope))
def test_rotation_is_exact_far_out(rope):
    check_step(cyclic([100_001, 20_000_003], 7), **rope)


@pytest.mark.parametrize("heads", [2, 32], ids=["streamed", "staged"])
def test_a_cyclic_window_that_ends_inside_a_block(heads):
    problem = cyclic([205, 248], 100, heads=heads, kv_heads=1)
    check_step(problem)
    problem.block_tables[1, 6] = WILD_BLOCK
    rows = mx.zeros((2, 1, 64))
    out, *_ = mp.masked_multihead_attention(
        problem.q, rows, rows, *problem.arrays[1:], **problem.options
    )
    assert mx.isnan(out).all(axis=(1, 2)).tolist() == [False, True]


@pytest.mark.parametrize("num_splits", [1, 3])
@pytest.mark.parametrize("block_size", [16, None], ids=["paged", "dense"])
@pytest.mark.parametrize("size", [1, 37, 320])
def test_cyclic_window(size, block_size, num_splits):
    lengths = [1, size, size + 1, 2 * size, 1000]
    check_step(
        cyclic(lengths, size, block_size=block_size, alibi_slopes=True), num_splits, rope_dims=64
    )


def test_a_window_inside_a_cyclic_one():
    problem = cyclic([5, 70, 1000], 64)
    problem.options["window"] = 20
    check_step(problem)


def test_vllm_layouts():
    problem = cyclic([5, 70], 48)
    q, k_cache, v_cache, *batch = problem.arrays
    options = {"rope_dims": 64, **problem.options}
    outs = [
        mp.masked_multihead_attention(q, *new_tokens(problem), *caches, *batch, **options)[0]
        for caches in [(k_cache, v_cache), (pack_keys(k_cache), stored_as(v_cache, 2, 3))]
    ]
    compare(outs[1], to_numpy(outs[0]))


@pytest.mark.parametrize("stored", ["int8", "uint8", "fp8"])
@pytest.mark.parametrize("block_size", [16, None], ids=["paged", "dense"])
def test_an_8bit_step_equals_the_separate_calls(stored, block_size):
    problem = quantised(
        random_problem([1, 300], dtype=mx.float16, block_size=block_size), stored, (0, 2)
    )
    k, v = new_tokens(problem)
    blocks, offsets = last_slots(problem)
    slots = mx.array(blocks * problem.k_cache.shape[2] + offsets)
    caches = mp.reshape_and_cache(k, v, *problem.arrays[1:3], slots, **problem.options)
    out = mp.paged_attention(problem.q, *caches, *problem.arrays[3:], **problem.options)
    fused = mp.masked_multihead_attention(problem.q, k, v, *problem.arrays[1:], **problem.options)
    assert all(map(same_bits, fused, (out, *caches)))


@pytest.mark.parametrize("stored", ["auto", "int8", "fp8"])
def test_a_pool_s_steps_equal_its_separate_calls(stored):
    fused, separate = (
        mp.KVPool(4, 2, 24, dtype=mx.float32, block_size=5, kv_cache_dtype=stored) for _ in range(2)
    )
    tables, rope = mx.array([[3, 0], [1, 2]]), {"rope_dims": 16}
    pairs = []
    for length in range(1, 9):
        problem = random_problem([length] * 2, head_dim=24, seed=length)
        q, (k, v), lengths = problem.q, new_tokens(problem, length), problem.context_lens
        slots = tables[:, (length - 1) // 5] * 5 + (length - 1) % 5
        separate.write(rotated(k, lengths, rope), v, slots)
        expected = separate.attend(rotated(q, lengths, rope), tables, lengths)
        pairs.append((fused.step(q, k, v, tables, lengths, **rope), expected))
    for out, expected in reversed(pairs):
        compare(out, to_numpy(expected))


@pytest.mark.parametrize(("length", "block"), [(0, 0), (-1, 0), (33, 0), (5, 2), (5, -1)])
def test_a_step_with_nowhere_to_store(length, block):
    rows, cache = mx.ones((2, 2, 64)), mx.zeros((2, 2, 16, 64))
    batch = mx.array([[block, block], [1, 1]]), mx.array([length, 1])
    out, k_cache, _ = mp.masked_multihead_attention(rows, rows, rows, cache, cache, *batch)
    assert (out[0] == 0).all() if length == 0 else mx.isnan(out[0]).all()
    assert (out[1] == 1).all()
    assert k_cache.sum().item() == 2 * 64


def test_under_compile():
    problem = random_problem([5, 40])
    arrays = (problem.q, *new_tokens(problem), *problem.arrays[1:])

    def step(*arrays):
        return mp.masked_multihead_attention(*arrays, rope_dims=64)

    assert all(map(same_bits, mx.compile(step, shapeless=True)(*arrays), step(*arrays)))


def with_beams(problem, beams, width):
    """Entries past a sequence's end are wild. Its last token is its own, as after a step."""
    lengths = problem.context_lens.tolist()
    entries = np.random.default_rng(0).integers(0, beams, (len(lengths), width))
    for sequence, length in enumerate(lengths):
        entries[sequence, length:] = 99
        entries[sequence, (length - 1) % width] = sequence % beams
    problem.options["cache_indirection"] = mx.array(entries.reshape(-1, beams, width))
    return problem


BEAM_LENGTHS = [9, 9, 9, 300, 300, 300]


@pytest.mark.parametrize("num_splits", [1, 3])
@pytest.mark.parametrize("block_size", [16, None], ids=["paged", "dense"])
def test_beams(block_size, num_splits):
    problem = with_beams(random_problem(BEAM_LENGTHS, block_size=block_size), 3, 305)
    check(problem, num_splits=num_splits)
    check(quantised(problem, "int8"), num_splits=num_splits)
    check_step(problem, num_splits, rope_dims=64)


def test_beams_with_several_queries_and_vllm_s_values():
    problem = with_beams(random_problem([60, 60], [40, 40], window=10), 2, 60)
    problem.compare(*attend(dataclasses.replace(problem, v_cache=stored_as(problem.v_cache, 2, 3))))


@pytest.mark.parametrize("num_splits", [1, 2])
@pytest.mark.parametrize("width", [200, 450], ids=["by index", "by position"])
def test_beams_in_a_cyclic_window(width, num_splits):
    check_step(with_beams(cyclic([30, 30, 450, 450], 200, alibi_slopes=True), 2, width), num_splits)


def test_a_step_does_not_read_the_new_token_s_beam():
    problem = with_beams(random_problem([9, 9]), 2, 9)
    arrays = (problem.q, *new_tokens(problem), *problem.arrays[1:])
    expected = mp.masked_multihead_attention(*arrays, **problem.options)[0]
    unset = mx.array(problem.options["cache_indirection"])
    unset[..., 8] = -1
    assert same_bits(mp.masked_multihead_attention(*arrays, cache_indirection=unset)[0], expected)


@pytest.mark.parametrize("queries", [None, [1, 1, 1, 1, 50, 1]], ids=["decode", "ragged"])
@pytest.mark.parametrize("beam", [-1, 3])
def test_a_beam_out_of_range(queries, beam, monkeypatch):
    problem = with_beams(random_problem(BEAM_LENGTHS, queries), 3, 300)
    problem.options["cache_indirection"][1, 1, 298] = beam
    spoiled = np.repeat([0, 0, 0, 0, 1, 0], queries or 1)
    out, _ = attend(problem)
    assert (
        mx.isnan(out).all(axis=(1, 2)).tolist()
        == mx.isnan(out).any(axis=(1, 2)).tolist()
        == spoiled.tolist()
    )

    monkeypatch.setenv("MLX_PAGED_VALIDATE", "1")
    with pytest.raises(
        ValueError, match=r"Sequence 4: cache_indirection\[1, 1, 298\] must be 0 to 2"
    ):
        attend(problem)


def test_a_context_longer_than_the_indirection():
    out, _ = attend(with_beams(random_problem(BEAM_LENGTHS), 3, 299))
    assert mx.isnan(out).any(axis=(1, 2)).tolist() == [False] * 3 + [True] * 3


def test_validation_passes_a_cyclic_step_with_beams(monkeypatch):
    monkeypatch.setenv("MLX_PAGED_VALIDATE", "1")
    check_step(with_beams(cyclic([30, 30, 450, 450], 200), 2, 200))
