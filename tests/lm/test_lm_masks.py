"""Masks other than the cache's own, in attention modules that run through an adapter."""

import mlx.core as mx
import numpy as np
import pytest
from lm_support import SPARSE, assert_agree, make_model
from mlx_lm.models.cache import make_prompt_cache

import mlx_paged as mp

FAMILIES = ["gemma2", "deepseek_v3", *SPARSE]


def model_of(family):
    """With so many index heads, no scores tie."""
    return make_model(family, index_n_heads=32)


def attend(model, cache, x, mask):
    """The last layer's attention, which is sparse if any is. The others keep the cache in step."""
    pairs = zip(model.layers[::-1], cache[::-1], strict=True)
    last, *_ = (layer.self_attn(x, mask, own) for layer, own in pairs)
    return last


def inputs(count, seed=0):
    return mx.random.normal((1, count, 32), key=mx.random.key(100 * seed + count))


def random_mask(count, keys):
    """It shows later tokens too, and always a query's own."""
    shown = mx.random.uniform(shape=(1, 1, count, keys), key=mx.random.key(keys)) < 0.7
    return shown | mx.eye(count, keys, keys - count, mx.bool_)


def outputs(model, make_mask):
    cache, keys, parts = make_prompt_cache(model), 0, []
    for count in (5, 15, 1):
        keys += count
        parts.append(attend(model, cache, inputs(count), make_mask(count, keys))[0])
    return np.concatenate(parts)


@pytest.mark.parametrize("family", FAMILIES)
def test_masks_work_as_on_stock_caches(fast_backend, install, family):
    model = model_of(family)

    def causal(count, keys):
        return mx.tri(count, keys, keys - count, mx.bool_)[None, None]

    def everything(count, keys):
        return mx.ones((1, 1, count, keys), mx.bool_)

    def additive(count, keys):
        return mx.where(random_mask(count, keys), 0, -mx.inf)

    cases = [
        (random_mask, random_mask),
        (random_mask, additive),
        (causal, lambda *_: "causal"),
        (everything, lambda *_: None),
    ]
    expected = [outputs(model, on_stock) for on_stock, _ in cases]
    install(model)
    assert_agree([outputs(model, given) for _, given in cases], expected)


def test_a_bias_for_each_head(fast_backend, install):
    model = make_model("gemma2", num_key_value_heads=4)

    def biases(count, keys):
        return mx.random.normal((1, 4, count, keys), key=mx.random.key(keys))

    expected = outputs(model, biases)
    install(model)
    assert_agree(outputs(model, biases), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_ragged_batch_has_its_masks_aligned_at_the_end(fast_backend, install, family):
    model = model_of(family)
    lengths, counts = [14, 3], [2, 4]
    x = mx.concatenate([inputs(4, row + 1) for row in range(2)])
    mask = mx.concatenate([random_mask(4, 18), random_mask(4, 18)[:, :, ::-1]])

    def prefilled(length):
        attend(
            model,
            cache := make_prompt_cache(model),
            inputs(length),
            mx.tri(length, length, 0, mx.bool_),
        )
        return cache

    expected = [
        attend(
            model, prefilled(old), x[row, None, :new], mask[row, None, :, :new, 14 - old : 14 + new]
        )
        for row, (old, new) in enumerate(zip(lengths, counts, strict=True))
    ]
    install(model)
    batch = [pair[0].merge(pair) for pair in zip(*map(prefilled, lengths), strict=True)]
    for layer in batch:
        layer.prepare(lengths=counts)
    actual = attend(model, batch, x, mask)
    for row, count in enumerate(counts):
        assert_agree(np.array(actual[row, :count]), np.array(expected[row][0]))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_refused_mask_stores_nothing(install, family):
    model = model_of(family)
    handle = install(model)
    cache = make_prompt_cache(model)
    shapes = [(4, 5), (5, 4), (3, 5, 5), (1, 1, 1, 5, 5)] + [(4, 5, 5)] * (family in SPARSE)
    for mask in ("full", *map(mx.ones, shapes)):
        with pytest.raises(ValueError, match="mask must"):
            attend(model, cache, inputs(5), mask)
    assert handle.used_bytes == 0


def test_eviction_refuses_an_array_before_it_stores(install):
    model = model_of("gemma2")
    handle = install(model, eviction=mp.Eviction(128))
    with pytest.raises(ValueError, match="mask cannot apply"):
        attend(model, make_prompt_cache(model), inputs(5), random_mask(5, 5))
    assert handle.used_bytes == 0
