"""`copy_blocks`, which is the same code on every instruction set."""

from dataclasses import replace

import numpy as np
import pytest
from cpu_arrays import lay_out, scattered, strides
from structs import c_type


def random_blocks(unit_bytes, shape):
    data = np.random.default_rng(0).bytes(unit_bytes * int(np.prod(shape)))
    return np.frombuffer(data, f"S{unit_bytes}").reshape(shape)


def copy_params(source, target, count):
    return c_type("CopyParams")(
        shape=source.shape[1:],
        source_strides=strides(source)[1:],
        target_strides=strides(target)[1:],
        source_block_stride=strides(source)[0],
        target_block_stride=strides(target)[0],
        block_units=source[0].size,
        num_axes=source.ndim - 1,
        count=count,
        num_blocks=len(source),
    )


@pytest.mark.parametrize("unit_bytes", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("layout", ["plain", "transposed", "reversed"])
def test_blocks_are_copied_within_a_cache(host_kernels, unit_bytes, layout):
    expected = random_blocks(unit_bytes, (8, 3, 4, 6)).copy()
    cache = lay_out(expected, layout)
    sources, targets = (
        scattered(np.int32([0, 0, 7, 8, -1, 1, 1, 6])),
        np.int32([2, 3, 4, 5, 5, 8, -1, 6]),
    )
    expected[targets[:3]] = expected[sources[:3]]
    params = copy_params(cache, cache, len(sources))
    params.source_ids_stride, params.target_ids_stride = *strides(sources), *strides(targets)
    host_kernels.call("copy_blocks", unit_bytes, params, None, sources, targets, cache)
    np.testing.assert_array_equal(cache, expected)


@pytest.mark.parametrize("layout", ["plain", "heads_inside", "transposed", "reversed"])
@pytest.mark.parametrize("mode", ["", "without_memory"])
def test_a_cache_large_enough_for_threads_is_copied_whole(host_kernels, layout, mode):
    kernels = replace(host_kernels, mode=mode)
    source = lay_out(random_blocks(4, (101, 3, 16, 64)), layout)
    target = np.zeros(source.shape, source.dtype)
    kernels.call("copy_blocks", 4, copy_params(source, target, 101), source, None, None, target)
    np.testing.assert_array_equal(target, source)
