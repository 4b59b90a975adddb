"""Writes to 8-bit caches, exact to the byte, and pools of them."""

import mlx.core as mx
import numpy as np
import pytest
from support import DTYPES, ids, same_bits, strided

import mlx_paged as mp
from mlx_paged._testing import reference
from mlx_paged._testing.problems import Problem, pack_keys, random_problem, to_numpy

pytestmark = pytest.mark.usefixtures("backend")
formats = pytest.mark.parametrize("stored", ["int8", "uint8", "fp8"])
pool_formats = pytest.mark.parametrize("stored", ["int8", "fp8"])


def draw(shape, dtype=mx.float32, seed=0):
    return mx.random.normal(shape, key=mx.random.key(seed), stream=mx.cpu).astype(dtype)


def empty_cache(shape, stored):
    return mx.full(shape, 3, mx.int8 if stored == "int8" else mx.uint8)


def write_flat(values, stored):
    """The bytes that float32 values get under a scale of 1."""
    rows = mx.array(np.resize(np.asarray(values, np.float32), (-(-len(values) // 8), 1, 8)))
    cache = empty_cache((1, 1, rows.shape[0], 8), stored)
    options = {"kv_cache_dtype": stored, "k_scale": 1.0, "v_scale": 1.0}
    written, _ = mp.reshape_and_cache(rows, rows, cache, cache, mx.arange(rows.shape[0]), **options)
    return written.reshape(-1)[: len(values)].tolist()


def test_integers_round_half_away_and_clamp():
    values = [0.5, -0.5, 1.5, 2.5, -2.5, 0.49999997, 126.5, 500, -500, np.inf, -np.inf, np.nan]
    expected = [1, -1, 2, 3, -3, 0, 127, 127, -127, 127, -127, 0]
    assert write_flat(values, "int8") == expected
    assert write_flat(values, "uint8") == [byte + 128 for byte in expected]


def test_fp8_rounds_as_mlx_does(backend):
    sizes = reference.decode_bytes(np.arange(127), "fp8").astype(np.float32)
    ties = (sizes[:-1] + sizes[1:]) / 2
    beside = [np.nextafter(ties, np.float32(side)) for side in (0, 1000)]
    values = np.concatenate([sizes, ties, *beside, [464, 480, 1e30, np.inf, 1e-30]])
    values = np.concatenate([values, -values]).astype(np.float32)
    assert write_flat(values, "fp8") == mx.to_fp8(mx.array(values), stream=mx.cpu).tolist()
    positive, negative = write_flat([np.nan, -np.nan], "fp8")
    assert positive == 0x7F
    # A GPU's division need not keep a NaN's sign, and NVIDIA's does not.
    assert negative == 0xFF or (backend == "gpu" and negative == 0x7F)


@formats
@pytest.mark.parametrize("scale_shape", [(), (1, 2, 1), (3, 2, 4)])
def test_given_scales(stored, scale_shape):
    k, v = draw((2, 3, 2, 16), mx.float16)
    scales = [0.002 + 0.02 * draw(scale_shape, seed=seed).abs() for seed in (1, 2)]
    cache, slots = empty_cache((3, 2, 4, 16), stored), np.array([9, 0, 7])
    options = {"kv_cache_dtype": stored, "k_scale": scales[0], "v_scale": scales[1]}
    k_cache, v_cache = mp.reshape_and_cache(
        k, v, pack_keys(cache, 8), cache, mx.array(slots), **options
    )
    for written, rows, scale in zip(
        [k_cache.swapaxes(2, 3).flatten(3), v_cache], (k, v), scales, strict=True
    ):
        divisor = np.broadcast_to(np.array(scale), (3, 2, 4))[slots // 4, :, slots % 4, None]
        expected = np.array(cache)
        expected[slots // 4, :, slots % 4] = reference.encode_bytes(
            np.array(rows) / divisor, stored
        )
        np.testing.assert_array_equal(np.array(written), expected)


@formats
@pytest.mark.parametrize("dtype", DTYPES, ids=ids)
def test_found_scales(dtype, stored):
    k, v = draw((2, 4, 2, 80), dtype)
    k[1, 0] = 0
    cache, ones = empty_cache((3, 2, 4, 80), stored), mx.ones((3, 2, 4))
    slots = np.array([9, 0, 7])
    results = mp.quantize_and_cache(
        k,
        strided(v),
        cache,
        cache,
        ones,
        ones,
        mx.array([*slots.tolist(), -1]),
        kv_cache_dtype=stored,
    )
    for rows, written, scales in zip((k, v), results[:2], results[2:], strict=True):
        values = to_numpy(rows)[:3].astype(np.float32)
        found = np.abs(values).max(-1) / np.float32(448 if stored == "fp8" else 127)
        found[found == 0] = 1
        expected, expected_scales = np.array(cache), np.array(ones)
        expected[slots // 4, :, slots % 4] = reference.encode_bytes(
            values / found[..., None], stored
        )
        expected_scales[slots // 4, :, slots % 4] = found
        np.testing.assert_array_equal(np.array(written), expected)
        np.testing.assert_array_equal(np.array(scales), expected_scales)
    assert (cache == 3).all() and (ones == 1).all()


@pytest.mark.parametrize(("head_dim", "tokens"), [(80, 100), (64, 1), (8, 0)])
@pytest.mark.parametrize("dtype", DTYPES, ids=ids)
@pytest.mark.parametrize("view", [mx.array, strided], ids=["contiguous", "strided"])
def test_paddle_cache_to_the_byte(view, dtype, head_dim, tokens):
    k, v = draw((2, 2, 3, tokens, head_dim), dtype)
    k[1, 2] = 0
    before = mx.random.randint(0, 256, (2, 3, 3, 111, head_dim), stream=mx.cpu).astype(mx.uint8)
    results = mp.write_int8_cache_kv(view(k), view(v), view(before))
    cache, scales = reference.write_int8_cache_kv(*map(to_numpy, (k, v, before)), 16 // k.itemsize)
    for actual, expected in zip(results, [cache, *scales], strict=True):
        np.testing.assert_array_equal(np.array(actual), expected)


def test_paddle_cache_of_zeros():
    zeros = mx.zeros((1, 2, 5, 64), mx.float16)
    cache, *scales = mp.write_int8_cache_kv(zeros, zeros, mx.zeros((2, 1, 2, 5, 64), mx.uint8))
    assert (cache == 128).all()
    assert all((scale == 1).all() for scale in scales)


def filled_pool(problem, stored):
    blocks, heads, size, head_dim = problem.k_cache.shape
    pool = mp.KVPool(blocks, heads, head_dim, dtype=problem.q.dtype, kv_cache_dtype=stored)
    k, v = (cache.swapaxes(1, 2).flatten(0, 1) for cache in problem.arrays[1:3])
    pool.write(k, v, mx.arange(blocks * size))
    return pool


def as_gathered(pool, problem):
    rows = pool.gather(mx.arange(pool.num_blocks * 16))
    k_cache, v_cache = (mx.unflatten(x, 0, (-1, 16)).swapaxes(1, 2) for x in rows)
    return Problem(problem.q, k_cache, v_cache, *problem.arrays[3:], problem.options)


@pool_formats
@pytest.mark.parametrize(
    ("dtype", "head_dim"), [(mx.float32, 24), (mx.float16, 64), (mx.bfloat16, 128)], ids=ids
)
def test_a_pool_attends_to_what_it_gathers(stored, dtype, head_dim):
    problem = random_problem([5, 200], dtype=dtype, head_dim=head_dim)
    pool = filled_pool(problem, stored)
    out = pool.attend(problem.q, *problem.arrays[3:])
    assert out.dtype == dtype
    as_gathered(pool, problem).compare(out)


@pytest.mark.parametrize("head_dim", [8, 64, 72, 80, 96, 112, 576])
def test_turned_keys_come_back_unturned_and_closer(head_dim):
    rows = draw((16, 1, head_dim))
    rows[..., 3] += 40  # an outlier dim, as real keys have
    pool = mp.KVPool(1, 1, head_dim, dtype=mx.float32, kv_cache_dtype="int8")
    pool.write(rows, rows, mx.arange(16))
    turned, plain = (np.linalg.norm(to_numpy(x - rows)) for x in pool.gather(mx.arange(16)))
    assert plain < 0.06 * np.linalg.norm(to_numpy(rows))
    assert turned < plain / 2


@pool_formats
@pytest.mark.parametrize("bad", [mx.nan, mx.inf])
@pytest.mark.parametrize("cache", ["k_cache", "v_cache"])
def test_a_bad_token_spoils_only_its_sequence(stored, bad, cache):
    problem = random_problem([20, 20, 20], dtype=mx.float16)
    clean = filled_pool(problem, stored).attend(problem.q, *problem.arrays[3:])
    getattr(problem, cache)[problem.block_tables[1, 0], :, 2, 7] = bad
    out = filled_pool(problem, stored).attend(problem.q, *problem.arrays[3:])
    assert mx.isnan(out[1]).all()
    assert same_bits(out[::2], clean[::2])


@pool_formats
def test_copies_and_resizes_take_the_scales_along(stored):
    rows = draw((1, 1, 64)) * 1000
    pool = mp.KVPool(2, 1, 64, dtype=mx.float32, kv_cache_dtype=stored)
    pool.write(rows, rows, mx.array([0]))
    written = pool.gather(mx.array([0]))
    pool.resize(3)
    pool.copy_blocks(mx.array([0]), mx.array([2]))
    pool.write(rows * 0, rows * 0, mx.array([0]))
    assert all(map(same_bits, pool.gather(mx.array([32])), written))


@pool_formats
@pytest.mark.parametrize("head_dim", [64, 128])
def test_a_pool_holds_little_more_than_half(stored, head_dim):
    small, plain = (
        mp.KVPool(9, 2, head_dim, dtype=mx.bfloat16, kv_cache_dtype=x) for x in (stored, "auto")
    )
    assert small.nbytes <= 0.54 * plain.nbytes
