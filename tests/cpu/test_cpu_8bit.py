"""`attend` on 8-bit caches, on every instruction set."""

import numpy as np
import pytest
from cpu_arrays import FORMATS, LAYOUTS, TYPES, assert_rows_close
from cpu_batches import make_batch

from mlx_paged._testing.reference import decode_bytes

every_format = pytest.mark.parametrize("cache_format", FORMATS[1:])


@every_format
@pytest.mark.parametrize("scaling", ["value", "head", "block", "token", "scattered"])
def test_formats_and_scales_with_any_count_of_rows(kernels, cache_format, scaling):
    shape = {"dtype": TYPES[len(scaling) % 3], "group": 1, "dims": (72, 136), "window": 101}
    lens, queries = [150, 37, 64, 90, 131], [1, 2, 3, 7, 40]
    make_batch(lens, queries, cache_format=cache_format, scaling=scaling, **shape).check(kernels)


@pytest.mark.parametrize("layout", [*LAYOUTS[1:], "pack_4", "pack_8"])
@pytest.mark.parametrize("shape", [{"block_size": 8}, {"dense": True}], ids=str)
def test_layouts(kernels, layout, shape):
    shape = {"layouts": (layout, layout), "dims": (96, 32 if layout == "packed" else 40), **shape}
    make_batch([155, 37], [1, 20], cache_format="uint8", **shape).check(kernels)


def test_scales_come_before_the_cap_and_split_with_the_keys(kernels):
    options = {"softcap": 2.0, "sinks": np.float32([5, 0]), "alibi_slopes": np.float32([1e-3, 0.7])}
    make_batch([9000], cache_format="int8", kv_heads=1, dims=(64, 16), **options).check(kernels)


@every_format
@pytest.mark.parametrize(
    ("group", "dtype"),
    [(1, "float32"), (4, "bfloat16"), (21, "float32"), (21, "bfloat16")],
    ids=["few_rows", "few_pairs", "many_rows", "many_pairs"],
)
def test_every_code_converts_exactly(kernels, cache_format, group, dtype):
    """Two tokens with one value and equal weights give that value."""
    shape = {"dtype": dtype, "kv_heads": 1, "group": group, "dims": (32, 256)}
    batch = make_batch([2], cache_format=cache_format, **shape)
    batch.q[:] = 0
    batch.v[batch.slots(0, np.arange(2))] = codes = np.arange(256).astype(batch.v.dtype)
    batch.v_scales = 0.5
    out, _ = batch.attend(kernels)
    np.testing.assert_array_equal(
        out[0], np.tile(decode_bytes(codes, cache_format) / 2, (group, 1))
    )


@pytest.mark.parametrize("queries", [3, 21], ids=["few_rows", "many_rows"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("array", ["k", "v", "k_scales", "v_scales"])
def test_nan_reaches_only_the_queries_that_see_it(kernels, queries, dtype, array):
    batch = make_batch([100], [queries], dtype=dtype, cache_format="fp8")
    expected, _ = batch.reference()
    getattr(batch, array)[batch.slots(0, 98)] = np.nan if array.endswith("scales") else 0xFF
    out, _ = batch.attend(kernels)
    assert np.isnan(out[-2:]).all()
    assert_rows_close(out[:-2], expected[:-2], dtype)
