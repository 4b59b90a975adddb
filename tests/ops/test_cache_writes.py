"""reshape_and_cache and copy_blocks: values that change nothing, and copy only when they must."""

import mlx.core as mx
import numpy as np
import pytest
from support import DTYPES, ids, memory_baseline, reversed_in_memory, same_bits, strided

import mlx_paged as mp
from mlx_paged._testing.problems import to_numpy

pytestmark = pytest.mark.usefixtures("backend")


def zeros():
    return mx.zeros((3, 2, 4, 8))


def rows(value):
    return mx.full((1, 2, 8), value, mx.float32)


@pytest.mark.parametrize("dtype", DTYPES, ids=ids)
def test_rows_reach_their_slots_and_others_are_skipped(dtype):
    slots = mx.array([7, -1, 0, 15, 2**32 + 1, 14, -(2**40)], mx.int64)
    k = mx.random.normal((7, 3, 200), key=mx.random.key(0)).astype(dtype)
    v = mx.random.normal((7, 3, 8), key=mx.random.key(1)).astype(dtype)
    caches = mx.ones((3, 3, 5, 200), dtype), mx.ones((3, 3, 5, 8), dtype)
    written = mp.reshape_and_cache(strided(k), reversed_in_memory(v, 0), *caches, strided(slots))
    for cache, new in zip(written, (k, v), strict=True):
        expected = np.ones(cache.shape)
        expected[[1, 0, 2], :, [2, 0, 4]] = to_numpy(new)[[0, 2, 5]]
        np.testing.assert_array_equal(to_numpy(cache), expected)


def test_a_slot_or_block_named_twice_disturbs_no_other(monkeypatch):
    monkeypatch.delenv("MLX_PAGED_SIMULATE_DEVICE_RACES")
    ones = mx.ones((3, 2, 8))
    k_cache, _ = mp.reshape_and_cache(ones, ones, zeros(), zeros(), mx.array([0, 0, 1]))
    (copied,) = mp.copy_blocks([k_cache], mx.array([0, 0]), mx.array([2, 2]))
    assert copied.sum(axis=(1, 2, 3)).tolist() == [32, 0, 32]


def test_nothing_to_do():
    nothing = mx.zeros((0,), mx.int32)
    k_cache, _ = mp.reshape_and_cache(rows(1)[:0], rows(1)[:0], zeros() + 2, zeros(), nothing)
    assert (mp.copy_blocks([k_cache], nothing, nothing)[0] == 2).all()
    assert mp.copy_blocks([], nothing, nothing) == []


def test_a_held_cache_keeps_its_contents():
    cache = zeros()
    k_cache, v_cache = mp.reshape_and_cache(rows(1), rows(2), cache, cache, mx.array([0]))
    (copied,) = mp.copy_blocks([k_cache], mx.array([0]), mx.array([1]))
    assert [a.sum().item() for a in (copied, k_cache, v_cache, cache)] == [32, 16, 32, 0]


def test_the_base_of_a_view_keeps_its_contents():
    base = mx.zeros((2, 3, 2, 4, 8))
    mx.eval(base)
    k_cache, v_cache = mp.reshape_and_cache(rows(1), rows(2), base[0], base[1], mx.array([0]))
    assert [a.sum().item() for a in (k_cache, v_cache, base)] == [16, 32, 0]


def test_a_pending_reader_sees_the_old_contents():
    cache = zeros()
    total = cache.sum()
    cache, _ = mp.reshape_and_cache(rows(1), rows(1), cache, zeros(), mx.array([0]))
    mx.eval(cache)
    assert total.item() == 0


def test_a_broadcast_cache_is_written_in_one_place():
    def broadcast():
        return mx.broadcast_to(mx.zeros((8,)), (3, 2, 4, 8))

    k_cache, _ = mp.reshape_and_cache(rows(1), rows(1), broadcast(), broadcast(), mx.array([5]))
    assert k_cache.sum().item() == 16


@pytest.mark.parametrize("layout", ["rows", "swapped"])
def test_a_plain_loop_copies_nothing(layout):
    shape = (512, 16, 16, 64)
    k_cache, v_cache = mx.zeros(shape), mx.zeros(shape)
    if layout == "swapped":
        k_cache, v_cache = k_cache.swapaxes(1, 2), v_cache.swapaxes(1, 2)
    new = mx.ones((1, 16, 64))
    mx.eval(k_cache, v_cache, new)
    before = memory_baseline()
    for step in range(10):
        k_cache, v_cache = mp.reshape_and_cache(new, new, k_cache, v_cache, mx.array([step]))
        k_cache, v_cache = mp.copy_blocks([k_cache, v_cache], mx.array([0]), mx.array([1]))
        batch = mx.array([[2]]), mx.array([step + 1])
        out, k_cache, v_cache = mp.masked_multihead_attention(
            new, new, new, k_cache, v_cache, *batch
        )
        mx.eval(out, k_cache, v_cache)
        mx.synchronize()  # on a GPU, MLX lets go of its results a moment after they are ready
    assert mx.get_peak_memory() - before < k_cache.nbytes // 8
    assert k_cache.sum().item() == 3 * 10 * new.size


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((6,), mx.int64),
        ((6, 3), mx.uint8),
        ((6, 5, 7), mx.float16),
        ((6, 2, 3), mx.float32),
        ((6, 2, 4, 16, 8), mx.bfloat16),
        ((6, 20_000), mx.int8),
    ],
    ids=ids,
)
@pytest.mark.parametrize("view", [mx.array, strided, lambda a: mx.contiguous(a.T).T])
def test_copy_blocks_of_any_array(shape, dtype, view):
    cache = mx.random.randint(0, 100, shape, key=mx.random.key(0)).astype(dtype)
    src, dst = mx.array([5, 5, -1, 6, 0, 0]), mx.array([1, 2, 3, 3, 6, -1])
    (copied,) = mp.copy_blocks([view(cache)], strided(src), strided(dst))
    assert same_bits(copied, cache[mx.array([0, 5, 5, 3, 4, 5])])
