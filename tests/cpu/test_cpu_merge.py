"""`merge_states`, and through it the conversions of each number type."""

import numpy as np
import pytest
from cpu_arrays import LARGEST, TYPES, assert_rows_close, decode, encode, scattered, strides
from cpu_builds import Kernels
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
    with np.errstate(invalid="ignore"):
        mean = decode(outs).mean(0)
    expected = np.where(np.isnan(mean), np.nan, decode(encode(mean, dtype)))
    out, _ = merge(kernels, dtype, outs, np.zeros(outs.shape[:3], np.float32))
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("dtype", LARGEST)
@pytest.mark.parametrize("states", [2, 41])
def test_the_mean_of_the_largest_numbers_is_finite(
    kernels: Kernels, dtype: str, states: int
) -> None:
    row = encode(np.array([1, -1, 0.03, 1e-38]) * LARGEST[dtype], dtype)
    lses = np.random.default_rng(0).normal(size=(states, 50, 1)).astype(np.float32)
    out, _ = merge(kernels, dtype, np.tile(row, (states, 50, 1, 1)), lses)
    assert_rows_close(out[..., None], decode(row)[:, None], dtype)


@pytest.mark.parametrize(
    ("lses", "mean"), [((3e38, 2.5e38), 1), ((-3e38, 3e38), 3), ((3e38, 3e38), 2)], ids=str
)
def test_huge_lse(kernels: Kernels, lses: tuple[float, float], mean: float) -> None:
    outs = np.float32([1, 3]).reshape(2, 1, 1, 1)
    out, lse = merge(kernels, "float32", outs, np.float32(lses).reshape(2, 1, 1))
    assert (out.item(), lse.item()) == (mean, np.float32(3e38))
