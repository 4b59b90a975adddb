"""Pools of four bits, against the float64 reference on the bytes that they hold."""

import mlx.core as mx
import numpy as np
import pytest
from support import DTYPES, draw_options, ids, same_bits

import mlx_paged as mp
from mlx_paged._testing import reference
from mlx_paged._testing.problems import (
    compare,
    compare_index_scores,
    in_four_bits,
    random_problem,
    stored_rows,
    to_numpy,
)

FORMATS = ["int4", "k8v4"]
DECODES, RAGGED = ([0, 1, 45, 700],), ([90, 300, 5, 41], [70, 4, 0, 1])


def make_pool(dims=64, stored="int4", dtype=mx.float32, blocks=4, **options):
    return mp.KVPool(blocks, 2, dims, dtype=dtype, kv_cache_dtype=stored, **options)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def check(stored, *batch, **given):
    pool, problem = in_four_bits(random_problem(*batch, **given), stored)
    out, lse = pool.attend(problem.q, *problem.arrays[3:], **problem.options, return_lse=True)
    # Rotated queries are rounded to their type, which moves a 16-bit lse too far to compare.
    problem.compare(out, lse if out.dtype == mx.float32 else None)


@pytest.mark.parametrize("dims", [16, 80, 128, 576])
def test_the_stored_bytes_are_those_of_the_format(backend, dims):
    rows, pool = normal(64, 2, dims) + 3, make_pool(dims)
    pool.write(mx.array(rows), mx.array(-rows), mx.arange(64))
    for sign, cache, scales in zip((1, -1), pool._arrays[:2], pool._arrays[2:], strict=True):
        expected, expected_scales = reference.encode_int4(sign * rows.astype(np.float64))
        found = np.array(cache).view(np.uint8).swapaxes(1, 2).reshape(expected.shape)
        # In float32, a rare number falls on the other side of a step.
        is_same = (found == expected).all(axis=-1)
        assert is_same.mean() > 0.97
        found_scales = np.array(scales).swapaxes(1, 2).reshape(64, 2)
        np.testing.assert_allclose(found_scales[is_same], expected_scales[is_same], rtol=1e-5)


def test_the_format_never_changes():
    """Prefixes on disk hold these bytes."""
    stored, scale = reference.encode_int4(np.arange(48.0) ** 2 % 17 - 5)
    assert (stored.tobytes().hex(), round(scale, 4)) == (
        "b5baa863958764e7bb88a4bba83b4645b96f974945a8765a",
        2.2626,
    )


@pytest.mark.parametrize("stored", FORMATS)
@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_gather_gives_unrotated_rows_of_the_same_length(backend, stored, size):
    rows, pool = normal(40, 2, 96) * np.float32(size), make_pool(96, stored, v_head_dim=32)
    rows[..., 5] *= 30  # an outlier, as real keys have
    pool.write(mx.array(rows), mx.array(rows[..., :32]), mx.arange(40))
    keys, values = map(to_numpy, pool.gather(mx.arange(40)))
    held = [cache.swapaxes(1, 2).reshape(64, 2, -1)[:40] / size for cache in stored_rows(pool)]
    rows = rows.astype(np.float64) / size
    for found, exact, given in zip((keys, values), held, (rows, rows[..., :32]), strict=True):
        assert reference.relative_error(found / size, exact) < 1e-5
        assert np.linalg.norm(exact - given) < 0.12 * np.linalg.norm(given)
    lengths = [np.linalg.norm(each, axis=-1) for each in (held[1], rows[..., :32])]
    np.testing.assert_allclose(*lengths, rtol=1e-5)


@pytest.mark.parametrize(
    ("stored", "dtype"), [*(("int4", dtype) for dtype in DTYPES), ("k8v4", mx.bfloat16)], ids=ids
)
def test_each_type(backend, stored, dtype):
    for batch in (DECODES, RAGGED):
        check(stored, *batch, dtype=dtype, head_dim=128, heads=8)


def check_head_size(dims):
    for batch, heads in [(([1, 150],), 2), (([90, 41], [20, 20]), 4)]:
        check("int4", *batch, dtype=mx.float16, head_dim=dims, heads=heads)


@pytest.mark.parametrize("dims", [16, 64, 80, 96, 112, 192, 256, 512])
def test_each_head_size(fast_backend, tiles, dims):
    check_head_size(dims)


@pytest.mark.parametrize(("make", "dims"), [("apple", 80), ("apple", 256), ("nvidia", 128)])
def test_loads_of_single_bytes_slices_and_loading_ahead(simulator, monkeypatch, make, dims):
    monkeypatch.setenv("MLX_PAGED_TILES", make)
    check_head_size(dims)


@pytest.mark.parametrize("seed", range(4))
def test_any_options_and_sizes(backend, seed):
    rng = np.random.default_rng(seed)
    dims, value_dim = (int(rng.choice([32, 48, 128, 160])) for _ in range(2))
    options = draw_options(rng) | [{}, {"mask": mx.bool_}, {"key_indices": 9}][seed % 3]
    sizes = {"head_dim": dims, "value_dim": value_dim, "block_size": int(rng.choice([5, 16, 32]))}
    check(FORMATS[seed % 2], *RAGGED, seed=seed, **sizes, **options)


@pytest.mark.parametrize("stored", FORMATS)
def test_masses_and_index_scores(backend, stored):
    pool, problem = in_four_bits(random_problem(*RAGGED), stored)
    q, _, _, *batch = problem.arrays
    lse = mx.array(problem.expected()[1]).astype(mx.float32)
    compare(pool.scores(q, *batch, lse, **problem.options), problem.expected_masses(lse))

    pool, problem = in_four_bits(random_problem(*RAGGED, kv_heads=1), stored)
    found = pool.index_scores(q, q[..., 0], *problem.arrays[3:], **problem.options)
    problem.q = q
    compare_index_scores(found, problem.expected_index_scores(q[..., 0]))


@pytest.mark.parametrize("stored", FORMATS)
def test_the_fused_step_equals_a_write_and_attention(backend, stored):
    q, k, v = mx.array(normal(3, 2, 2, 64)).astype(mx.bfloat16)
    old = mx.array(normal(64, 2, 64, seed=1)).astype(mx.bfloat16)
    fused, apart = (make_pool(64, stored, mx.bfloat16) for _ in range(2))
    for pool in (fused, apart):
        pool.write(old, -old, mx.arange(64))
    batch = mx.array([[2, 0], [1, 3]]), mx.array([20, 7])
    apart.write(k, v, mx.array([3, 22]))
    assert same_bits(fused.step(q, k, v, *batch), apart.attend(q, *batch))
    assert all(map(same_bits, fused._arrays, apart._arrays))


@pytest.mark.parametrize("stored", FORMATS)
def test_a_shared_prefix(backend, stored):
    pool, rows = make_pool(64, stored), mx.array(normal(64, 2, 64))
    pool.write(rows, rows[::-1], mx.arange(64))
    own = mx.array([[2], [3]]), mx.array([5, 16])
    shared = pool.attend_shared_prefix(rows[:2], mx.array([[0, 1]]), mx.array([32]), *own)
    whole = pool.attend(rows[:2], mx.array([[0, 1, 2], [0, 1, 3]]), mx.array([37, 48]))
    compare(shared, to_numpy(whole))


@pytest.mark.parametrize("stored", FORMATS)
@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_token_that_is_not_finite_spoils_only_those_who_see_it(backend, stored, queries, bad):
    rows, q = normal(64, 2, 64), mx.array(normal(2 * queries, 4, 64, seed=1))
    batch = mx.array([[0, 1], [2, 3]]), mx.array([30, 30])

    def attend(k, v):
        (pool := make_pool(64, stored)).write(mx.array(k), mx.array(v), mx.arange(64))
        return np.array(pool.attend(q, *batch, cu_seqlens_q=mx.array([0, 1, 2]) * queries))

    spoilt = rows.copy()
    spoilt[[29, 31, 62], :, 7] = bad  # the first sequence's last token, and two unused slots
    clean, is_spoilt = attend(rows, rows), np.arange(2 * queries) == queries - 1
    for out in (attend(spoilt, rows), attend(rows, spoilt)):
        assert not np.isfinite(out[is_spoilt]).all(axis=-1).any()
        assert reference.relative_error(out[~is_spoilt], clean[~is_spoilt]) < 1e-5


@pytest.mark.parametrize("stored", FORMATS)
def test_zeros_stay_zeros(backend, stored):
    pool, rows = make_pool(64, stored), mx.array(normal(2, 2, 64))
    rows[0] = 0
    pool.write(rows, rows, mx.arange(2))
    assert not any(each.any() for each in pool.gather(mx.array([0, 2, -1])))
    out = pool.attend(mx.zeros((2, 2, 64)), mx.array([[0], [0]]), mx.array([1, 2]))
    assert not out[0].any()
    compare(out[1:], to_numpy(pool.gather(mx.array([1]))[1]) / 2)


@pytest.mark.parametrize("queries", [1, 20])
def test_padding_of_zeros_under_a_huge_bias_counts_for_nothing(backend, queries):
    pool, rows = (
        make_pool(64, "int4", mx.float16, 16),
        mx.array(normal(256, 2, 64)).astype(mx.float16),
    )
    rows[:128] = 0
    pool.write(rows, rows, mx.arange(256))
    q, is_seen = rows[-queries:], mx.arange(256) >= 128
    batch, offsets = (mx.arange(16)[None], mx.array([256])), mx.array([0, queries])
    out = pool.attend(q, *batch, cu_seqlens_q=offsets, mask=mx.where(is_seen, 0, -1e9))
    compare(out, to_numpy(pool.attend(q, *batch, cu_seqlens_q=offsets, mask=is_seen)))


def test_sizes():
    plain = make_pool(128, "auto", mx.bfloat16).nbytes
    assert [make_pool(128, stored).nbytes / plain for stored in FORMATS] == [17 / 64, 25 / 64]


@pytest.mark.parametrize("stored", FORMATS)
def test_what_cannot_work_is_refused_by_name(stored):
    with pytest.raises(ValueError, match=f"'{stored}' cannot store a latent cache"):
        make_pool(64, stored, latent=True, v_head_dim=32)
    for sizes in ({"dims": 72}, {"v_head_dim": 8}):
        with pytest.raises(ValueError, match=f"'{stored}' needs head sizes .* multiples of 16"):
            make_pool(stored=stored, **sizes)
    k_cache, v_cache, k_scale, v_scale = make_pool(64, stored)._arrays
    with pytest.raises(ValueError, match=f"'{stored}', which only a KVPool can store"):
        mp.paged_attention(
            mx.zeros((1, 2, 64)),
            *(k_cache, v_cache, mx.array([[0]]), mx.array([1])),
            kv_cache_dtype=stored,
            k_scale=k_scale,
            v_scale=v_scale,
        )
