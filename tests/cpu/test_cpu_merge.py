"""`merge_states`, and through it the conversions of each number type."""

import numpy as np
import pytest
from cpu_arrays import TYPES, assert_rows_close, decode, encode, scattered, strides
from structs import c_type

from mlx_paged._testing import reference as _reference


def merge(kernels, dtype, outs, lses):
    params = c_type("MergeParams")(strides(outs)[1:], strides(outs)[0], *strides(lses), *outs.shape)
    out, lse = np.ones(outs.shape[1:], outs.dtype), np.ones(lses.shape[1:], np.float32)
    kernels.call("merge_states", TYPES.index(dtype), params, outs, lses, out, lse)
    return decode(out), lse


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("dims", "view"), [(5, np.asarray), (72, scattered), (1203, np.asarray)])
def test_merge_leaves_out_empty_states(kernels, dtype, dims, view):
    rng = np.random.default_rng(0)
    outs = encode(rng.normal(size=(3, 20, 4, dims)), dtype)
    lses = rng.normal(200, 3, (3, 20, 4)).astype(np.float32)
    lses[rng.random(lses.shape) < 0.5] = -np.inf
    expected, expected_lse = _reference.merge_states(decode(outs), decode(lses))
    assert np.isneginf(expected_lse).any()
    outs[np.isneginf(lses)] = encode(np.nan, dtype)

    out, lse = merge(kernels, dtype, view(outs), view(lses))
    assert_rows_close(out, expected, dtype)
    np.testing.assert_allclose(lse, expected_lse, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("steps", [(0,), (0, 1), (0, 0, 0, 1), (0, 1, 1, 1)], ids=str)
def test_every_code_converts_and_rounds_to_nearest_even(kernels, dtype, steps):
    """Equal weights give the mean of a code and the next: exact, a tie, or nearer to one."""
    codes = np.arange(2**16, dtype=np.uint16).reshape(1, 256, 256)
    outs = np.stack([codes + step for step in steps]).view(encode(0, dtype).dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        mean = decode(outs).astype(np.float32).sum(0) / len(steps)
    expected = np.where(np.isnan(mean), np.nan, decode(encode(mean, dtype)))
    out, _ = merge(kernels, dtype, outs, np.zeros(outs.shape[:3], np.float32))
    np.testing.assert_array_equal(out, expected)
