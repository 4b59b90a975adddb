"""`attend` with key_indices."""

from dataclasses import replace

import numpy as np
import pytest
from cpu_arrays import FORMATS, LAYOUTS, TYPES, assert_rows_close, scattered
from cpu_batches import INT_MAX, make_batch, random_mask


@pytest.mark.parametrize("seed", range(12))
def test_random_mixes_of_options(kernels, seed):
    """Some entries are negative, some lie past their sequence, and some come twice."""
    rng = np.random.default_rng(seed)
    lens, queries = [300, 0, 129, 20], [1, 1, 5, 2]
    group, span = [1, 2, 7, 24][seed % 4], [1, 1, 3, 16, 100][seed % 5]
    shape = (sum(queries), rng.integers(1, 3), 200 // span)
    choices = {
        "softcap": 3.0,
        "alibi_slopes": rng.uniform(0, 0.2, 2 * group).astype(np.float32),
        "sinks": rng.normal(size=2 * group).astype(np.float32),
        "tree_mask": rng.random((sum(queries), max(queries))) < 0.6,
        "mask": random_mask(rng, (sum(queries), 2 * group, 300), rng.choice(["bool", *TYPES])),
        "beams": 2,
        "latent": True,
        **({"window": 70} if seed % 2 else {"causal": False}),
    }
    make_batch(
        lens,
        queries,
        dtype=TYPES[seed % 3],
        cache_format=rng.choice(FORMATS),
        group=group,
        layouts=tuple(rng.choice(LAYOUTS, 2)),
        key_indices=scattered(rng.integers(-1, 300 // span + 2, shape, np.int32)),
        key_span=span,
        **{name: value for name, value in choices.items() if rng.random() < 0.6},
    ).check(kernels)


def test_whole_blocks_are_read_in_place(kernels):
    indices = np.int32([[[5, 0, 3, 3, 8, 1]]] * 2)
    shape = {"layouts": ("packed", "transposed"), "key_span": 16}
    make_batch([150, 90], key_indices=indices, **shape).check(kernels)


def test_a_query_with_more_heads_than_a_tile(host_kernels):
    indices = np.random.default_rng(0).integers(50, size=(3, 1, 20), dtype=np.int32)
    make_batch([50], [3], kv_heads=1, group=200, key_indices=indices).check(host_kernels)


def test_a_long_selection_is_split_within_entries(host_kernels):
    indices = np.random.default_rng(0).integers(-50, 100, (1, 2, 1500), np.int32)
    batch = make_batch([700], key_indices=indices, key_span=7, sinks=np.float32([0, 1, 9, 3]))
    batch.check(replace(host_kernels, threads=5))


def test_a_cyclic_window(host_kernels):
    indices = np.int32([[[0, 3, 23, 24, 30, 37, 38]], [[0, *(INT_MAX // 7 - np.arange(6))]]])
    batch = make_batch([263, INT_MAX], cyclic_window=100, key_indices=indices, key_span=7)
    batch.check(host_kernels)


@pytest.mark.parametrize("entries", [[], [-1, -(2**31), INT_MAX, 2**30, 2**28]], ids=str)
def test_a_query_that_selects_nothing_gives_zero(host_kernels, entries):
    """In 32 bits, some of these would wrap to position 0."""
    batch = make_batch([40], key_indices=np.int32([[entries]]), key_span=16)
    batch.tables[:] = INT_MAX
    out, lse = batch.attend(host_kernels)
    assert (out == 0).all() and np.isneginf(lse).all()


@pytest.mark.parametrize("fault", ["block", "beam"])
def test_a_wild_id_spoils_only_the_heads_that_select_it(host_kernels, fault):
    indices = np.tile(np.arange(16, dtype=np.int32), (3, 2, 1))
    indices[1, 0, 5] = 20
    batch = make_batch([40, 40], [2, 1], beams=2, key_indices=indices)
    expected, _ = batch.reference()
    if fault == "block":
        batch.tables[:, 1] = -1
    else:
        batch.options["cache_indirection"][..., 20] = 2
    out, lse = batch.attend(host_kernels)
    is_spoilt = np.zeros((3, 4), bool)
    is_spoilt[1, :2] = True
    assert np.isnan(out[is_spoilt]).all() and (np.isnan(lse) == is_spoilt).all()
    assert_rows_close(out[~is_spoilt], expected[~is_spoilt], "float32")


def test_a_wrong_length_spoils_its_sequence(host_kernels):
    batch = make_batch([30, 30], key_indices=np.zeros((2, 1, 1), np.int32))
    batch.lens[0] = 33
    assert np.isnan(batch.attend(host_kernels)[1]).tolist() == [[True] * 4, [False] * 4]
