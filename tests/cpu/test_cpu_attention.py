"""`attend` on every instruction set. Few rows take one score product, and many take another."""

from dataclasses import replace

import numpy as np
import pytest
from cpu_arrays import FORMATS, LAYOUTS, TYPES, assert_rows_close, decode, encode, scattered
from cpu_batches import make_batch

both_products = pytest.mark.parametrize("queries", [1, 21], ids=["few_rows", "many_rows"])


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_types_and_layouts(kernels, dtype, layout):
    shape = {"dtype": dtype, "layouts": (layout, layout), "dims": (64, 40)}
    make_batch([150, 37, 90], [1, 3, 21], **shape).check(kernels)


@pytest.mark.parametrize("layouts", [("plain", "plain"), ("packed", "transposed")], ids="-".join)
@pytest.mark.parametrize(
    ("dtype", "cache_format"),
    [*((x, "plain") for x in TYPES), *(("bfloat16", x) for x in FORMATS[1:])],
)
def test_decodes_read_the_cache_in_place(kernels, layouts, dtype, cache_format):
    """Every width of panel, on whole and partial tiles. Some processors take bfloat16 in pairs."""
    shape = {"dtype": dtype, "cache_format": cache_format, "layouts": layouts, "dims": (96, 160)}
    lens, queries = [80, 97, 150, 64, 131], [1, 2, 3, 5, 8]
    make_batch(lens, queries, group=1, causal=False, **shape).check(kernels)


@pytest.mark.parametrize("cache_format", FORMATS)
def test_many_rows_of_bfloat16(kernels, cache_format):
    """Where they go in pairs, masks and odd lengths leave a last key without a partner."""
    shape = {"dtype": "bfloat16", "cache_format": cache_format, "group": 1, "dims": (96, 160)}
    make_batch([65, 130, 77, 141], [13, 16, 45, 101], window=70, **shape).check(kernels)


@pytest.mark.parametrize(
    "options",
    [
        {"dims": (576, 512), "dtype": "bfloat16", "cache_format": "int8"},
        {"dims": (96, 64), "dtype": "bfloat16"},
        {"dims": (96, 64), "dtype": "float16", "layouts": ("packed", "packed")},
        {"dims": (40, 24), "cache_format": "fp8", "window": 50},
        {"dims": (64, 8), "layouts": ("transposed", "transposed")},
    ],
    ids=str,
)
def test_latent_values_are_the_first_dims_of_the_keys(kernels, options):
    make_batch([150, 65, 131], [1, 5, 70], group=1, latent=True, **options).check(kernels)


@both_products
@pytest.mark.parametrize("size", [2.0**62, 2.0**-63])
def test_scale_keeps_bfloat16_products_in_range(kernels, queries, size):
    batch = make_batch([70], [queries], dtype="bfloat16", group=8, scale=size**-2 / 4)
    batch.q, batch.k = (encode(decode(x) * size, "bfloat16") for x in (batch.q, batch.k))
    batch.check(kernels)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("kv_heads", [3, 11])
def test_heads_that_share_a_task_keep_apart(kernels, kv_heads, threads):
    """With three threads, the long context is split too."""
    slopes, sinks = np.linspace([0, -2], [0.01, 5], 3 * kv_heads, dtype=np.float32).T
    shape = {"kv_heads": kv_heads, "group": 3, "dims": (16, 16), "cache_format": "int8"}
    batch = make_batch([4200, 70, 9, 30], [1, 5, 2, 6], alibi_slopes=slopes, sinks=sinks, **shape)
    batch.check(replace(kernels, threads=threads))


@pytest.mark.parametrize("group", [1, 3])
def test_every_count_of_rows(kernels, group):
    queries = [*range(11), 12, 13, 16, 17, 20, 21, 33, 49, 64, 65]
    make_batch([70] * len(queries), queries, kv_heads=1, group=group).check(kernels)


@pytest.mark.parametrize("dims", [(8, 8), (24, 120), (128, 128), (248, 72), (576, 512), (8, 576)])
@pytest.mark.parametrize("dtype", TYPES[1:])
def test_head_sizes(kernels, dims, dtype):
    make_batch([66, 10, 30], [1, 6, 21], dtype=dtype, group=1, dims=dims).check(kernels)


@pytest.mark.parametrize(
    "shape", [{"block_size": n} for n in (1, 7, 544)] + [{"dense": True}], ids=str
)
def test_block_sizes(kernels, shape):
    make_batch([600, 0, 70], [1, 1, 9], layouts=("packed", "transposed"), **shape).check(kernels)


@pytest.mark.parametrize("seed", range(24))
def test_random_mixes_of_options(kernels, seed):
    rng = np.random.default_rng(seed)
    queries = rng.choice([0, 1, 2, 5, 30, 110], 4).tolist()
    lens = rng.choice([0, 1, 20, 64, 129, 300], 4).tolist()
    group = int(rng.integers(1, 6))
    choices = {
        "scale": 0.3,
        "softcap": float(rng.choice([1.0, 30.0, 1e4])),
        "alibi_slopes": scattered(rng.uniform(0, 0.2, 2 * group).astype(np.float32)),
        "sinks": scattered(rng.choice(np.float32([-np.inf, -1, 4]), 2 * group)),
        "tree_mask": scattered(rng.random((sum(queries), max(queries) + 1)) < 0.6),
        **({"window": int(rng.choice([1, 17, 100]))} if seed % 2 else {"causal": False}),
    }
    options = {name: value for name, value in choices.items() if rng.random() < 0.6}
    shape = {"dtype": TYPES[seed % 3], "group": group, "layouts": tuple(rng.choice(LAYOUTS, 2))}
    make_batch(lens, queries, **shape, **options).check(kernels)


def test_strided_and_broadcast_inputs(kernels):
    batch = make_batch([40, 70], [1, 12], dtype="bfloat16")
    batch.q, batch.tables, batch.lens = map(scattered, (batch.q, batch.tables, batch.lens))
    batch.options["cu_seqlens_q"] = scattered(batch.options["cu_seqlens_q"])
    batch.v = np.broadcast_to(batch.v[:, :1], batch.v.shape)
    batch.check(kernels)


@both_products
@pytest.mark.parametrize("threads", [1, 5])
def test_split_contexts_count_sinks_and_distances_once(kernels, queries, threads):
    options = {"sinks": np.float32([5, -np.inf]), "alibi_slopes": np.float32([1e-3, 0.7])}
    batch = make_batch([9000, 3], [queries, 1], kv_heads=1, dims=(64, 16), **options)
    batch.check(replace(kernels, threads=threads))


@pytest.mark.parametrize("group", [1, 21])
def test_float32_sums_do_not_drift_over_100k_tokens(kernels, group):
    batch = make_batch([100_000], kv_heads=1, group=group, dims=(8, 8))
    batch.q[0, 0] = 0  # equal terms round the same way each time
    batch.v[:] = np.linspace(0.1, 0.9, 8)
    batch.check(replace(kernels, threads=1))


def test_float16_sums_do_not_overflow(kernels):
    batch = make_batch([4096], dtype="float16", dims=(8, 8))
    batch.q[:], batch.v[:] = 0, 60_000
    assert (batch.attend(kernels)[0] == 60_000).all()


def test_softcap_saturates(kernels):
    batch = make_batch([2], softcap=50.0, scale=1 / 32)
    batch.q[:] = 1
    for token, (score, value) in enumerate([(5_000, 0), (10_000, 2)]):
        batch.k[batch.slots(0, token)], batch.v[batch.slots(0, token)] = score, value
    assert (batch.attend(kernels)[0] == 1).all()


@pytest.mark.parametrize("queries", [3, 21], ids=["few_rows", "many_rows"])
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("cache", ["k", "v"])
def test_nan_reaches_only_the_queries_that_see_it(kernels, queries, dtype, cache):
    batch = make_batch([100], [queries], dtype=dtype, softcap=20.0)
    expected, _ = batch.reference()
    getattr(batch, cache)[batch.slots(0, 98)] = encode(np.nan, dtype)
    out, lse = batch.attend(kernels)
    assert np.isnan(out[-2:]).all()
    assert (np.isnan(lse[-2:]) == (cache == "k")).all()
    assert_rows_close(out[:-2], expected[:-2], dtype)


def test_nan_does_not_reach_a_panel_that_ends_just_before_it(kernels):
    """The first query's 64 rows see one key of the last tile, and its partner is the next."""
    batch = make_batch([66], [2], dtype="bfloat16", kv_heads=1, group=64)
    expected, _ = batch.reference()
    batch.v[batch.slots(0, 65)] = encode(np.nan, "bfloat16")
    assert_rows_close(batch.attend(kernels)[0][:1], expected[:1], "bfloat16")


@pytest.mark.parametrize("layout", ["plain", "transposed"])
def test_a_token_that_the_tree_hides_may_hold_nan(kernels, layout):
    tree = np.tile([True, False, True, True], (4, 1))
    batch = make_batch([80], [4], layouts=(layout, layout), tree_mask=tree)
    expected, _ = batch.reference()
    batch.k[batch.slots(0, 77)] = batch.v[batch.slots(0, 77)] = np.nan
    assert_rows_close(batch.attend(kernels)[0], expected, "float32")


@pytest.mark.parametrize("fault", ["negative", "too_long", "low_block", "high_block", "tree"])
def test_wrong_contents_spoil_only_their_sequence(host_kernels, fault):
    batch = make_batch([30, 320, 50], [1, 200, 2], window=20, tree_mask=np.ones((203, 200), bool))
    expected, _ = batch.reference()
    if fault == "tree":
        batch.options["tree_mask"] = batch.options["tree_mask"][:, :199]
    elif fault.endswith("block"):  # one that only the last queries see
        batch.tables[1, -1] = -1 if fault == "low_block" else len(batch.k)
    else:
        batch.lens[1] = -1 if fault == "negative" else 321
    out, lse = batch.attend(host_kernels)
    assert np.isnan(out[1:201]).all() and np.isnan(lse[1:201]).all()
    assert_rows_close(out[[0, 201, 202]], expected[[0, 201, 202]], "float32")


@pytest.mark.parametrize(
    "offsets", [[1, 2, 4], [0, 2, 3], [0, 2, 5], [0, 5, 4], [0, -(2**31), 4]], ids=str
)
def test_malformed_offsets_spoil_every_row(host_kernels, offsets):
    batch = make_batch([9, 9], [2, 2], dtype="float16")
    batch.options["cu_seqlens_q"] = np.int32(offsets)
    assert all(np.isnan(result).all() for result in batch.attend(host_kernels))
