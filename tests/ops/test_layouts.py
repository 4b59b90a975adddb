"""Every input is read, and every cache written, where it lies."""

import dataclasses

import mlx.core as mx
import numpy as np
import pytest
from support import attend, ids, reversed_in_memory, same_bits, strided

import mlx_paged as mp
from mlx_paged._testing.problems import Problem, pack_keys, random_problem, stored_as, to_numpy

pytestmark = pytest.mark.usefixtures("backend")


def offset_by_one(cache):
    flat = mx.concatenate([mx.zeros((1,), cache.dtype), cache.reshape(-1)])
    return flat[1:].reshape(cache.shape)


def halves(k, v, axis):
    both = mx.stack([k, v], axis=axis)
    return tuple(both[(slice(None),) * axis + (half,)] for half in (0, 1))


LAYOUTS = {
    "token major": lambda k, v: (stored_as(k, 1, 2), stored_as(v, 1, 2)),
    "head major": lambda k, v: (stored_as(k, 0, 1), stored_as(v, 0, 1)),
    "vllm": lambda k, v: (pack_keys(k), stored_as(v, 2, 3)),
    "packed by 2": lambda k, v: (pack_keys(k, 2), v),
    "packed by 16": lambda k, v: (pack_keys(k, 16), v),
    "packed and strided": lambda k, v: (strided(pack_keys(k)), v),
    "dim major keys": lambda k, v: (stored_as(k, 2, 3), v),
    "halves by block": lambda k, v: halves(k, v, 1),
    "halves by row": lambda k, v: halves(k, v, 3),
    "misaligned": lambda k, v: (offset_by_one(k), offset_by_one(v.swapaxes(2, 3)).swapaxes(2, 3)),
    "strided dims": lambda k, v: (strided(k), strided(v)),
    "reversed": lambda k, v: (reversed_in_memory(k, 0), reversed_in_memory(v, 2)),
    "reversed dims": lambda k, v: (reversed_in_memory(k, 3), reversed_in_memory(v, 3)),
}


def unpacked(k_cache):
    return k_cache.swapaxes(2, 3).flatten(3) if k_cache.ndim == 5 else k_cache


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "head_dim", "block_size", "queries", "window"),
    [
        (mx.bfloat16, 80, 8, None, None),
        (mx.float32, 64, 16, [1, 20], 70),
        (mx.float16, 64, None, None, 38),
    ],
    ids=ids,
)
def test_attention_reads(layout, dtype, head_dim, block_size, queries, window):
    problem = random_problem(
        [6, 141], queries, dtype=dtype, head_dim=head_dim, block_size=block_size, window=window
    )
    k_cache, v_cache = LAYOUTS[layout](problem.k_cache, problem.v_cache)
    problem.compare(*attend(dataclasses.replace(problem, k_cache=k_cache, v_cache=v_cache)))


@pytest.mark.parametrize("held", [False, True], ids=["donated", "held"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_writes_and_copies(layout, held):
    rng = np.random.default_rng(0)
    before = rng.standard_normal((2, 5, 2, 8, 32)).astype(np.float16)
    rows = rng.standard_normal((2, 4, 2, 32)).astype(np.float16)
    slots = np.array([39, 0, 17, 18])

    caches = LAYOUTS[layout](mx.array(before[0]), mx.array(before[1]))
    originals = caches if held else None
    caches = mp.reshape_and_cache(*mx.array(rows), *caches, mx.array(slots))
    caches = mp.copy_blocks(caches, mx.array([2, 4]), mx.array([1, 3]))

    for i, cache in enumerate(caches):
        expected = before[i].copy()
        expected[slots // 8, :, slots % 8] = rows[i]
        expected[[1, 3]] = expected[[2, 4]]
        np.testing.assert_array_equal(to_numpy(unpacked(cache)), expected)
        if held:
            np.testing.assert_array_equal(to_numpy(unpacked(originals[i])), before[i])


@pytest.mark.parametrize("evaluated", [False, True])
@pytest.mark.parametrize("index", [slice(None), slice(1, None), slice(None, None, -1)], ids=str)
def test_tiny_index_arrays(index, evaluated):
    """CUDA passes these by value."""
    q, k_cache, v_cache, tables, lengths = random_problem([5, 9]).arrays
    batch = [mx.array([[block] for block in tables[:, 0].tolist()])[index], lengths[index]]
    if evaluated:
        mx.eval(batch)
    out = mp.paged_attention(q[index], k_cache, v_cache, *batch)
    mx.eval(out)
    Problem(q[index], k_cache, v_cache, *batch, {}).compare(out)


def test_one_array_as_every_head():
    problem = random_problem([50], kv_heads=1)
    shape = (problem.k_cache.shape[0], 2, 16, 64)
    broadcast = [mx.broadcast_to(cache, shape) for cache in (problem.k_cache, problem.v_cache)]
    problem.compare(mp.paged_attention(problem.q, *broadcast, *problem.arrays[3:]))


def test_queries_cut_from_a_fused_projection():
    problem = random_problem([9, 200])
    fused = mx.concatenate([mx.ones((2, 2, 64)), problem.q, mx.ones((2, 2, 64))], axis=1)
    assert same_bits(attend(dataclasses.replace(problem, q=fused[:, 2:6]))[0], attend(problem)[0])


@pytest.mark.parametrize("view", [strided, lambda array: reversed_in_memory(array, 0)])
def test_every_other_input_as_a_view(view):
    problem = random_problem([9, 300, 40], [3, 2, 1], alibi_slopes=True, sinks=True, tree_mask=True)
    arrays = [view(array) for array in problem.arrays]
    options = {name: view(array) for name, array in problem.options.items()}
    splits = view(mx.array([1, 3, 1]))
    problem.compare(*mp.paged_attention(*arrays, **options, num_splits=splits, return_lse=True))


@pytest.mark.parametrize(
    "dtype", [mx.uint8, mx.int8, mx.int16, mx.uint16, mx.uint32, mx.int64, mx.uint64], ids=ids
)
def test_index_types(dtype):
    problem = random_problem([9, 100], [2, 1])
    tables, lengths = (array.astype(dtype) for array in problem.arrays[3:])
    offsets = problem.options["cu_seqlens_q"].astype(dtype)
    problem.compare(mp.paged_attention(*problem.arrays[:3], tables, lengths, cu_seqlens_q=offsets))
