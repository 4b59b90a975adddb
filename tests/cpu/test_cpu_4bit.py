"""Four bits, on every instruction set."""

import dataclasses

import numpy as np
import pytest
from cpu_arrays import assert_rows_close
from cpu_batches import Batch, make_batch
from cpu_tokens import HEADS, Store, random_rows

from mlx_paged._testing import reference

INT4, K8V4, SIGNED_HADAMARD = 4, 5, 2  # as in params.h


def packed(odd_numbers):
    codes = (odd_numbers.astype(np.int64) + 15) // 2
    return (codes[..., ::2] | codes[..., 1::2] << 4).astype(np.uint8)


@pytest.mark.parametrize("stored", [INT4, K8V4])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_attention_with_any_count_of_rows(kernels, stored, dtype):
    """A level is half of an odd number, so an int8 cache of those has the same answer."""
    lens, queries = [150, 37, 64, 90, 131], [1, 2, 3, 7, 40]
    shape = {"dtype": dtype, "group": 1, "dims": (64, 80), "window": 101}
    batch = make_batch(lens, queries, cache_format="int8", scaling="token", **shape)
    batch.k, batch.v = (cache // 16 * 2 + 1 for cache in (batch.k, batch.v))
    batch.k_scales, batch.v_scales = 8 * batch.k_scales, 8 * batch.v_scales

    class Packed(Batch):
        def arguments(self):
            params, inputs = super().arguments()
            params.format, params.value_dim = stored, 2 * params.value_dim
            return params, inputs

    changes = {"v": packed(batch.v), "v_scales": 2 * batch.v_scales}
    if stored == INT4:
        changes |= {"k": packed(batch.k), "k_scales": 2 * batch.k_scales}
    out, _ = Packed(**vars(dataclasses.replace(batch, **changes))).attend(kernels)
    assert_rows_close(out, batch.reference()[0], dtype)


@pytest.mark.parametrize("dims", [16, 80, 128])
def test_rows_are_stored_in_the_format_and_come_back(kernels, dims):
    store = Store("float32", (dims, dims), "int4", finds_scales=True, rotation=SIGNED_HADAMARD)
    rows, slots = random_rows("float32", 3, HEADS, dims), np.int32([0, 1, 2])
    store.write(kernels, None, rows, rows, slots)
    stored, scales = reference.encode_int4(rows.astype(np.float64))
    np.testing.assert_array_equal(store.by_slot(0)[:3, :, : dims // 2], stored)
    expected = reference.decode_int4(stored) * scales[..., None]
    assert_rows_close(store.gather(kernels, slots)[0], expected, "float32")
