"""`store_tokens`, `gather_tokens` and `write_int8_cache`, on every instruction set."""

import numpy as np
import pytest
from cpu_arrays import (
    FORMATS,
    LAYOUTS,
    TYPES,
    assert_rows_close,
    decode,
    encode,
    scattered,
    strides,
)
from cpu_batches import INT_MAX
from cpu_tokens import BLOCK_SIZE, BLOCKS, HEADS, Store, random_rows, rope_params
from numpy.testing import assert_array_equal
from structs import c_type

from mlx_paged._testing import reference as _reference
from mlx_paged._testing.reference import decode_bytes, encode_bytes

every_format = pytest.mark.parametrize("cache_format", FORMATS[1:])
SLOTS = scattered(np.int32([39, -1, 0, 40, 7, INT_MAX, 8]))
INSIDE = (SLOTS >= 0) & (SLOTS < BLOCKS * BLOCK_SIZE)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", TYPES[:2])
def test_plain_rows_keep_their_bits(kernels, dtype, layout):
    store = Store(dtype, (24, 600), layout=layout)
    bits = f"u{np.dtype(dtype).itemsize}"
    rng = np.random.default_rng(0)
    k, v = (rng.integers(np.iinfo(bits).max, size=(7, HEADS, n), dtype=bits) for n in store.dims)
    expected = [store.by_slot(index).view(bits) for index in range(2)]
    store.write(kernels, None, scattered(k), v, SLOTS)
    for index, (rows, gathered) in enumerate(
        zip((k, v), store.gather(kernels, SLOTS), strict=True)
    ):
        expected[index][SLOTS[INSIDE]] = rows[INSIDE]
        assert_array_equal(store.by_slot(index).view(bits), expected[index])
        assert_array_equal(gathered.view(bits), rows * INSIDE[:, None, None])


@every_format
@pytest.mark.parametrize(
    ("dtype", "layout", "finds_scales"),
    [("float32", "pack_4", False), ("float16", "transposed", True), ("bfloat16", "plain", True)],
)
def test_rows_are_encoded_and_decoded(kernels, cache_format, dtype, layout, finds_scales):
    by_head = np.broadcast_to(np.float32([[0.01], [0.03]]), (BLOCKS, HEADS, BLOCK_SIZE))
    store = Store(dtype, (72, 576), cache_format, layout, [by_head, 0.003], finds_scales)
    k, v = (random_rows(dtype, 7, HEADS, size) for size in store.dims)
    k[0, 1] = 0
    expected = [store.by_slot(index) for index in range(2)]
    store.write(kernels, None, k, scattered(v), SLOTS)

    for index, (rows, gathered) in enumerate(
        zip((k, v), store.gather(kernels, SLOTS), strict=True)
    ):
        values = np.float32(decode(rows[INSIDE]))
        scales = np.broadcast_to(np.float32(store.scales[index]), by_head.shape)
        scales = scales.swapaxes(1, 2).reshape(-1, HEADS, 1)[SLOTS[INSIDE]]
        if finds_scales:
            found = np.abs(values).max(-1, keepdims=True) / (448 if cache_format == "fp8" else 127)
            assert_array_equal(scales, np.where(found == 0, 1, found))
            assert (store.scales[index] != 1).sum() == np.count_nonzero(found)
        expected[index][SLOTS[INSIDE]] = codes = encode_bytes(values / scales, cache_format)
        assert_array_equal(store.by_slot(index), expected[index])
        decoded = np.float32(decode_bytes(codes, cache_format)) * scales
        assert_array_equal(gathered[INSIDE], encode(decoded, dtype))
        assert not gathered[~INSIDE].any()


@every_format
def test_ties_their_neighbours_and_extremes_round_as_specified(kernels, cache_format):
    sizes = decode_bytes(np.arange(127), "fp8") if cache_format == "fp8" else np.arange(129)
    ties = np.float32(sizes[:-1] + sizes[1:]) / 2
    values = np.r_[sizes, ties, np.nextafter(ties, 0), np.nextafter(ties, 999), 1e-40, 465, 3e38]
    rows = np.resize(np.float32([values, -values]), (1, HEADS, 576))
    special = np.resize(np.float32([np.nan, np.inf, -np.inf, 0]), (1, HEADS, 8))
    store = Store("float32", (576, 8), cache_format, scales=[1.0, 1.0])
    store.write(kernels, None, rows, special, np.int32([0]))
    assert_array_equal(store.by_slot(0)[:1], encode_bytes(rows, cache_format))
    expected = [np.nan, 448, -448, 0] if cache_format == "fp8" else [0, 127, -127, 0]
    assert_array_equal(decode_bytes(store.by_slot(1)[0, 0, :4], cache_format), expected)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_row_that_is_not_finite_reads_as_nan_and_spoils_no_other(kernels, value):
    store = Store("float32", (24, 24), "int8", finds_scales=True)
    rows = np.full((2, HEADS, 24), 127, np.float32)
    rows[0, 0, 21] = value
    store.write(kernels, None, rows, rows, np.int32([0, 1]))
    rows[0, 0] = np.nan
    assert_array_equal(store.gather(kernels, np.int32([0, 1])), [rows, rows])


def turned(rows):
    """hadamard.h, in the same float32 steps."""

    def hadamard(part):
        for span in 2 ** np.arange(size.bit_length() - 1):
            a, b = np.moveaxis(part.reshape(-1, 2, span), 1, 0)
            part = np.stack([a + b, a - b], 1) * np.float32(0.5**0.5)
        return part.reshape(*rows.shape[:-1], size)

    rows, dims = rows.copy(), rows.shape[-1]
    size = 2 ** (dims.bit_length() - 1)
    rows[..., :size] = hadamard(rows[..., :size])
    if size < dims:
        rows[..., np.arange(dims) ** 2 * 2654435761 >> 31 & 1 == 1] *= -1
        rows[..., -size:] = hadamard(rows[..., -size:])
    return rows


@pytest.mark.parametrize("dims", [8, 24, 80, 128, 256, 576])
def test_q_and_k_are_turned_and_k_comes_back(kernels, dims):
    store = Store("float32", (dims, dims), "int8", finds_scales=True, rotation=1)
    q, rows = random_rows("float32", 3, 5, dims), random_rows("float32", 3, HEADS, dims)
    assert_array_equal(store.write(kernels, q, None, None, None), turned(q))
    store.write(kernels, None, rows, rows, np.int32([0, 1, 2]))
    k, v = store.gather(kernels, np.int32([0, 1, 2]))
    for index, (values, gathered) in enumerate([(turned(rows), turned(k)), (rows, v)]):
        scales = np.abs(values).max(-1, keepdims=True) / 127
        codes = encode_bytes(values / scales, "int8")
        assert_array_equal(store.by_slot(index)[:3], codes)
        assert_rows_close(gathered, codes * scales, "float32")


@pytest.mark.parametrize(
    ("dtype", "rope"),
    [
        ("float32", {"dims": 72}),
        ("float32", {"dims": 22, "traditional": True, "base": 5e5, "scale": 0.25}),
        ("float32", {"dims": 40, "freqs": scattered(np.float32([*range(1, 20), np.inf]))}),
        ("float16", {"dims": 72, "traditional": True}),
        ("bfloat16", {"dims": 36}),
    ],
)
def test_a_step_rotates_q_and_k_and_stores_the_last_token(kernels, dtype, rope):
    lens = scattered(np.int32([1, 100_006, 9, 0, -(2**31), 200_001, 3, 4]))
    tables = scattered(np.int32([[3, -1], [-1, 0], [-1, 7], *[[1, 2]] * 3, [BLOCKS, 1], [-1, 1]]))
    slots = [15, 1, 38]  # of the first three; the others have a wrong length or block
    store = Store(dtype, (72, 8))
    q, k, v = (random_rows(dtype, 8, *shape) for shape in [(3, 72), (HEADS, 72), (HEADS, 8)])
    expected_k, expected_v = decode(store.by_slot(0)), store.by_slot(1)
    step = {"is_step": 1, "cyclic_window": 9, "capacity": 200_000, "tables": tables}
    step["freqs"] = rope.get("freqs")

    q_out = store.write(kernels, scattered(q), k, v, lens, rope=rope_params(**rope), **step)
    positions = np.maximum(lens, 1) - 1
    assert_rows_close(decode(q_out), _reference.rope(decode(q), positions, **rope), dtype)
    expected_k[slots], expected_v[slots] = _reference.rope(decode(k), positions, **rope)[:3], v[:3]
    assert_rows_close(decode(store.by_slot(0)), expected_k, dtype)
    assert_array_equal(store.by_slot(1), expected_v)


def test_a_step_rounds_rotated_keys_before_it_turns_and_encodes_them(kernels):
    rows, lens = random_rows("bfloat16", 3, HEADS, 80), np.int32([5, 2, 3])
    step = {"is_step": 1, "capacity": BLOCK_SIZE, "rope": rope_params(64)}
    rotated = Store("bfloat16", (80, 80)).write(kernels, rows, None, None, lens, **step)
    fused, apart = (
        Store("bfloat16", (80, 80), "fp8", finds_scales=True, rotation=1) for _ in range(2)
    )
    assert_array_equal(
        fused.write(kernels, rows, rows, rows, lens, **step),
        apart.write(kernels, rotated, rotated, rows, np.int32([4, 6, 12])),
    )
    assert_array_equal(fused.caches, apart.caches)
    assert_array_equal(fused.scales, apart.scales)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("tokens", "dims", "view"), [(100, 80, np.copy), (7, 24, scattered), (0, 8, np.copy)]
)
def test_paddles_cache_is_exact_to_the_byte(kernels, dtype, tokens, dims, view):
    k, v = random_rows(dtype, 2, 2, 3, tokens, dims)
    k[1, 2] = 0
    cache = np.random.default_rng(0).integers(256, size=(2, 3, 3, tokens + 3, dims), dtype=np.uint8)
    expected = _reference.write_int8_cache_kv(decode(k), decode(v), cache, 16 // k.itemsize)
    k, cache = view(k), view(cache)
    if view is scattered:  # lines that do not follow each other
        cache = scattered(cache.swapaxes(3, 4)).swapaxes(3, 4)
    half, *cache_strides = strides(cache)
    params = c_type("Int8CacheParams")(
        strides(k), strides(v), tuple(cache_strides), half, *k.shape, tokens + 3
    )
    scales = np.zeros((4, 2, 3), np.float32)
    kernels.call("write_int8_cache", TYPES.index(dtype), params, k, v, cache, *scales)
    assert_array_equal(cache, expected[0])
    assert_array_equal(scales, expected[1])
