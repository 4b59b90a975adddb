import numpy as np
import pytest
from cpu_arrays import assert_rows_close, decode, dequantised, scattered
from cpu_batches import Batch, make_batch

from mlx_paged._testing import reference


def weights_for(batch: Batch) -> np.ndarray:
    return scattered(np.random.default_rng(0).normal(size=batch.q.shape[:2]).astype(np.float32))


def expected_scores(batch: Batch) -> np.ndarray:
    k = dequantised(batch.k, batch.cache_format, batch.k_scales)
    offsets = batch.options["cu_seqlens_q"]
    return reference.index_scores(
        decode(batch.q), weights_for(batch), k, batch.tables, batch.lens, offsets
    )


def assert_scores_close(actual: np.ndarray, expected: np.ndarray) -> None:
    is_hidden = np.isneginf(expected)
    np.testing.assert_array_equal(np.isneginf(actual), is_hidden)
    assert_rows_close(np.where(is_hidden, 0, actual), np.where(is_hidden, 0, expected), "float32")


@pytest.mark.parametrize(
    "options",
    [
        {"group": 1, "dims": (24, 8), "dense": True},
        {"group": 7, "dtype": "float16", "cache_format": "fp8", "layouts": ("packed", "plain")},
        {"group": 30, "dtype": "bfloat16", "cache_format": "int8"},
        {"group": 194, "dtype": "bfloat16"},
    ],
    ids=str,
)
def test_index_scores(kernels, options):
    """The first context is more than one task, and the last is shorter than its queries."""
    batch = make_batch([2100, 70, 9, 2], [1, 5, 0, 3], kv_heads=1, **options)
    assert_scores_close(batch.index_scores(kernels, weights_for(batch)), expected_scores(batch))


def test_nan_passes_the_relu_to_the_queries_that_see_it(kernels):
    batch = make_batch([40], [3], kv_heads=1, group=3)
    batch.k[batch.slots(0, 38)] = np.nan
    scores = batch.index_scores(kernels, weights_for(batch))
    assert np.argwhere(np.isnan(scores)).tolist() == [[1, 38], [2, 38]]


@pytest.mark.parametrize("fault", ["length", "block", "offsets"])
def test_wrong_contents_give_nan(host_kernels, fault):
    batch = make_batch([30, 40, 9], [1, 2, 1], kv_heads=1)
    expected, spoilt = expected_scores(batch), [1, 2]
    if fault == "length":
        batch.lens[1] = 49
    elif fault == "block":
        batch.tables[1, 2] = -1
    else:
        batch.options["cu_seqlens_q"][-1], spoilt = 5, [0, 1, 2, 3]
    scores = batch.index_scores(host_kernels, weights_for(batch))
    assert np.isnan(scores[spoilt]).all()
    assert_scores_close(np.delete(scores, spoilt, 0), np.delete(expected, spoilt, 0))
