"""`attend` with a mask."""

import numpy as np
import pytest
from cpu_arrays import LARGEST, TYPES, assert_rows_close, encode, scattered
from cpu_batches import make_batch, random_mask

# Every width of panel, on whole and partial tiles.
LENS, QUERIES = [150, 64, 37, 131, 200], [1, 2, 3, 7, 70]


@pytest.mark.parametrize("mask_type", ["bool", *TYPES])
def test_mask_types(kernels, mask_type):
    mask = random_mask(np.random.default_rng(0), (sum(QUERIES), 2, 200), mask_type)
    rules = {"softcap": 2.0, "alibi_slopes": np.float32([0.1, 0.01])}
    make_batch(LENS, QUERIES, group=1, mask=mask, **rules).check(kernels)


@pytest.mark.parametrize("shape", [(83, 1, 200), (1, 6, 210), (1, 1, 200)], ids=str)
def test_broadcast_and_strided_masks(kernels, shape):
    mask = scattered(random_mask(np.random.default_rng(0), shape, "float16"))
    options = {"dtype": "bfloat16", "layouts": ("packed", "transposed"), "window": 90}
    make_batch(LENS, QUERIES, group=3, mask=mask, **options).check(kernels)


def test_tiles_and_rows_that_are_wholly_hidden_or_seen(kernels):
    mask = np.ones((31, 1, 300), bool)
    mask[..., 64:192] = mask[[1, 9]] = False
    make_batch([300, 290, 280], [1, 1, 29], mask=mask).check(kernels)


@pytest.mark.parametrize("latent", [False, True])
@pytest.mark.parametrize("cache_format", ["plain", "int8", "fp8"])
def test_a_hidden_key_may_hold_anything(kernels, cache_format, latent):
    mask = random_mask(np.random.default_rng(0), (23, 4, 128), "bfloat16")
    mask[..., [3, 70]] = encode(-np.inf, "bfloat16")
    shape = {"dtype": "bfloat16", "cache_format": cache_format, "layouts": ("plain", "transposed")}
    batch = make_batch([128, 100], [2, 21], mask=mask, causal=False, latent=latent, **shape)
    expected, _ = batch.reference()
    for sequence in range(2):
        for token, value in [(3, np.nan), (70, np.inf)]:
            slots = batch.slots(sequence, token)
            if cache_format == "plain":
                batch.k[slots] = batch.v[slots] = encode(value, "bfloat16")
            else:
                batch.k_scales[slots] = batch.v_scales[slots] = value
    assert_rows_close(batch.attend(kernels)[0], expected, "bfloat16")


def test_a_bias_does_not_reveal_a_later_key(host_kernels):
    batch = make_batch([30], [30])
    expected, _ = batch.reference()
    batch.options["mask"] = np.triu(np.full((30, 30), np.nan, np.float32), 1)[:, None]
    assert_rows_close(batch.attend(host_kernels)[0], expected, "float32")


def test_keys_with_the_lowest_bias_are_averaged(kernels):
    batch = make_batch([100, 70], [1, 21], scale=0.0)
    expected, _ = batch.reference()
    batch.options |= {"scale": 1e29, "mask": np.full(100, -LARGEST["float32"], np.float32)}
    out, lse = batch.attend(kernels)
    assert_rows_close(out, expected, "float32")
    assert np.isfinite(lse).all()


def test_a_sequence_longer_than_the_mask_is_nan(host_kernels):
    batch = make_batch([40, 41, 9], mask=np.ones(41, bool))
    expected, _ = batch.reference()
    batch.options["mask"] = np.ones(40, bool)
    out, lse = batch.attend(host_kernels)
    assert np.isnan(out[1]).all() and np.isnan(lse[1]).all()
    assert_rows_close(out[[0, 2]], expected[[0, 2]], "float32")
