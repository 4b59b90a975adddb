"""A 16-bit model that does some of its work in float32."""

import mlx.core as mx
import numpy as np
import pytest
from lm_support import batched, feed, make_model, make_prompt
from mlx_lm.models.base import scaled_dot_product_attention
from mlx_lm.models.cache import load_prompt_cache, make_prompt_cache, save_prompt_cache


def assert_within_rounding(actual, expected, dtype):
    """A few roundings of the largest value."""
    assert abs(actual - expected).max() < 4 * mx.finfo(dtype).eps * abs(expected).max()


def prompt_then_token(model, **inputs):
    cache, prompt = make_prompt_cache(model), make_prompt(20)
    first = model(mx.array([prompt]), cache=cache, **inputs)
    return first.dtype, np.concatenate([first[0].astype(mx.float32), feed(model, cache, [5])])


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
@pytest.mark.parametrize("family", ["phi", "stablelm"])
def test_queries_and_keys_that_the_model_widens(fast_backend, install, family, dtype):
    model = make_model(family)
    model.set_dtype(dtype)
    _, expected = prompt_then_token(model)
    handle = install(model)
    assert handle.paged_layers == [0, 1] and handle.manager.layers[0].dtype == dtype
    found_type, actual = prompt_then_token(model)
    assert found_type == dtype
    assert_within_rounding(actual, expected, dtype)


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "lfm2"])
def test_float32_embeddings(fast_backend, install, family, kv_cache_dtype):
    model = make_model(family)
    model.set_dtype(mx.bfloat16)
    embeddings = mx.random.normal((1, 20, 32))
    _, expected = prompt_then_token(model, input_embeddings=mx.array(embeddings))
    install(model, kv_cache_dtype=kv_cache_dtype)
    found_type, actual = prompt_then_token(model, input_embeddings=embeddings)
    assert found_type == mx.float32
    assert_within_rounding(actual, expected, mx.bfloat16)


def test_a_float32_mask(fast_backend, install):
    model = make_model()
    model.set_dtype(mx.bfloat16)
    (q, k, v), mask = mx.random.normal((3, 1, 2, 9, 8)), mx.random.normal((9, 9))
    expected = mx.fast.scaled_dot_product_attention(q, k, v, scale=0.5, mask=mask)
    install(model)
    cache = make_prompt_cache(model)[0]
    actual = scaled_dot_product_attention(q, *cache.update_and_fetch(k, v), cache, 0.5, mask)
    assert_within_rounding(np.array(actual), np.array(expected), mx.bfloat16)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "deepseek_v3"])
def test_stock_caches_of_float32_embeddings_are_rounded(install, tmp_path, family):
    model, path = make_model(family), str(tmp_path / "cache.safetensors")
    model.set_dtype(mx.bfloat16)
    model.model.embed_tokens.set_dtype(mx.float32)
    feed(model, stock := make_prompt_cache(model), make_prompt(10))
    assert stock[0].keys.dtype == mx.float32
    save_prompt_cache(path, stock)
    model.set_dtype(mx.bfloat16)
    expected = feed(model, load_prompt_cache(path), [5])
    handle = install(model)
    assert_within_rounding(feed(model, handle.load_prompt_cache(path), [5]), expected, mx.bfloat16)
    (logprobs,) = batched(model, {0: [[5]]}, [1], [stock])
    assert_within_rounding(logprobs, expected - np.log(np.exp(expected).sum()), mx.bfloat16)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_files_of_a_model_in_another_type_are_refused(install, tmp_path, family):
    model, half, full = (make_model(family) for _ in range(3))
    model.set_dtype(mx.bfloat16)
    half.set_dtype(mx.float16)
    handle, path = install(model), str(tmp_path / "cache.safetensors")
    install(full)
    for other, message in (half, r"bfloat16, but are .*\.float16"), (full, "from another model"):
        feed(other, cache := make_prompt_cache(other), [1, 2])
        save_prompt_cache(path, cache)
        with pytest.raises(ValueError, match=message):
            handle.load_prompt_cache(path)
