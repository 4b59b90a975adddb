"""`attend` at the ends of float32's range, and beside infinities that a row must not see."""

from dataclasses import replace
from typing import Any

import numpy as np
import pytest
from cpu_arrays import FORMATS, LARGEST, TYPES, assert_rows_close, decode, encode
from cpu_batches import make_batch
from cpu_builds import Kernels

from mlx_paged._testing.reference import encode_bytes

# Some processors take bfloat16 in pairs, from 4 rows of 8 bits or 5 of 16.
every_product = pytest.mark.parametrize("group", [1, 8, 21])
wide_types = pytest.mark.parametrize("dtype", LARGEST)


@every_product
@wide_types
@pytest.mark.parametrize(("length", "threads"), [(40, 1), (9000, 1), (9000, 5)])
def test_equal_weights_give_the_value(
    kernels: Kernels, group: int, dtype: str, length: int, threads: int
) -> None:
    """Over tiles, chunks and threads' parts. Each dim counts, even beside far larger ones."""
    batch = make_batch([length], dtype=dtype, kv_heads=1, group=group)
    row = encode(np.tile([1e37, -LARGEST[dtype], 1e33, 1], 8), dtype)
    batch.q[:], batch.v[:] = 0, row
    out, _ = batch.attend(replace(kernels, threads=threads))
    assert_rows_close(out[..., None], decode(row)[:, None], dtype)


@every_product
@wide_types
def test_rounding_does_not_lift_the_largest_number_to_infinity(
    kernels: Kernels, group: int, dtype: str
) -> None:
    batch = make_batch([5] * 40, dtype=dtype, group=group)
    batch.v[:] = encode(LARGEST[dtype], dtype)
    batch.check(kernels)


@every_product
@wide_types
@pytest.mark.parametrize("huge", [slice(0, 70), slice(-70, None), slice(None)], ids=str)
@pytest.mark.parametrize("size", [1e25, 5e37])
def test_huge_values_in_some_parts_with_sinks(
    kernels: Kernels, group: int, dtype: str, huge: slice, size: float
) -> None:
    sinks = np.linspace(-3, 12, group, dtype=np.float32)
    length = 45_000 // (4 + group)  # work for three parts
    batch = make_batch([length], dtype=dtype, kv_heads=1, group=group, sinks=sinks)
    values = np.abs(decode(batch.v)) * 1e22
    values[batch.slots(0, np.arange(length)[huge])] *= size / 1e22
    batch.v = encode(values, dtype)
    batch.check(replace(kernels, threads=5))


@every_product
@wide_types
@pytest.mark.parametrize("cache_format", FORMATS[1:])
def test_the_largest_scales(kernels: Kernels, group: int, dtype: str, cache_format: str) -> None:
    """A few of the values are themselves beyond float32, but their mean is not."""
    length = 5000 if group == 1 else 2500  # work for at least two parts
    batch = make_batch([length], dtype=dtype, cache_format=cache_format, kv_heads=1, group=group)
    batch.q[:], batch.v[:] = 0, encode_bytes(np.zeros(1), cache_format)
    batch.v[batch.slots(0, np.arange(20))] = encode_bytes(np.full(1, 120.0), cache_format)
    batch.v_scales = LARGEST["float32"]
    batch.check(kernels)


@every_product
@wide_types
@pytest.mark.parametrize("cache_format", FORMATS)
def test_tiny_values_stay_accurate(
    kernels: Kernels, group: int, dtype: str, cache_format: str
) -> None:
    batch = make_batch([300], dtype=dtype, cache_format=cache_format, group=group)
    if cache_format == "plain":
        batch.v = encode(decode(batch.v) * 1e-30, dtype)
    else:
        batch.v_scales *= np.float32(1e-30)
    assert_rows_close(batch.attend(kernels)[0] * 1e30, batch.reference()[0] * 1e30, dtype)


def test_a_mean_beyond_the_range_is_infinite(kernels: Kernels) -> None:
    batch = make_batch([40], cache_format="int8")
    batch.v[:], batch.v_scales = 2, 3e38
    assert np.isposinf(batch.attend(kernels)[0]).all()


@pytest.mark.parametrize("dtype", TYPES)
def test_an_infinite_last_value_reaches_only_the_last_query(kernels: Kernels, dtype: str) -> None:
    batch = make_batch([10], [3], dtype=dtype)
    batch.q[:] = batch.k[:] = batch.v[:] = encode(1, dtype)
    batch.v[batch.slots(0, 9)] = encode(np.inf, dtype)
    out, _ = batch.attend(kernels)
    assert_rows_close(out[:2], np.ones_like(out[:2]), dtype)
    assert np.isposinf(out[2]).all()


@pytest.mark.parametrize("queries", [3, 6, 110])
@pytest.mark.parametrize("mask", ["causal", "window", "tree"])
@pytest.mark.parametrize(
    ("dtype", "cache_format"),
    [("float32", "plain"), ("bfloat16", "plain"), ("float16", "int8"), ("bfloat16", "fp8")],
)
def test_a_hidden_token_reaches_no_row(
    kernels: Kernels, queries: int, mask: str, dtype: str, cache_format: str
) -> None:
    length, window = 200, 70
    rows = np.arange(queries)
    tree = (rows[:, None] % 2 == 1) | (rows != 1)
    cases: dict[str, tuple[dict[str, Any], int, np.ndarray]] = {
        "causal": ({}, length - 1, rows == queries - 1),
        "window": ({"window": window}, length - queries - window + 1, rows == 0),
        "tree": ({"tree_mask": tree}, length - queries + 1, rows % 2 == 1),
    }
    options, token, sees = cases[mask]
    shape = {"dtype": dtype, "cache_format": cache_format, "layouts": ("plain", "transposed")}
    batch = make_batch([length], [queries], **shape, **options)
    expected, _ = batch.reference()
    for bad in (np.inf, np.nan):
        if cache_format == "plain":
            batch.v[batch.slots(0, token)] = encode(bad, dtype)
        else:
            batch.v_scales[batch.slots(0, token)] = bad
        out, _ = batch.attend(kernels)
        assert not np.isfinite(out[sees]).any()
        assert_rows_close(out[~sees], expected[~sees], dtype)


@every_product
@pytest.mark.parametrize("softcap", [3e38, 1e-40])
def test_extreme_softcaps(kernels: Kernels, group: int, softcap: float) -> None:
    batch = make_batch([150], group=group, softcap=softcap)
    batch.q[0, 0] = 0
    batch.check(kernels)


@every_product
def test_a_huge_sink_takes_all_the_weight(kernels: Kernels, group: int) -> None:
    sinks = np.tile(np.float32([3e38, -3e38]), group)
    make_batch([9000, 0, 40], group=group, sinks=sinks).check(kernels)
