"""mlx-lm's generators give on paged caches what they give on their own."""

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from lm_support import (
    FAMILIES,
    SPARSE,
    UNSERVED,
    WINDOW,
    alone,
    assert_agree,
    batched,
    feed,
    make_model,
    make_prompt,
    stock_alone,
    stream,
)
from mlx_lm.generate import speculative_generate_step
from mlx_lm.models import gemma3_text
from mlx_lm.models.base import create_causal_mask, scaled_dot_product_attention
from mlx_lm.models.cache import make_prompt_cache

LENGTHS = [37, 1, 12, 21]
COUNTS = [8, 3, 8, 5]


def expected_of(family):
    return [stock_alone(family, n)[:count] for n, count in zip(LENGTHS, COUNTS, strict=True)]


def assert_all_ways_agree(model, expected):
    prompts = [make_prompt(length) for length in LENGTHS]
    assert_agree(alone(model, prompts[0], prefill_step_size=16), expected[0])
    for arrivals in ({0: prompts}, {0: prompts[:1], 2: prompts[1:3], 6: prompts[3:]}):
        results = batched(model, arrivals, COUNTS, prefill_step_size=16)
        for actual, wanted in zip(results, expected, strict=True):
            assert_agree(actual, wanted)


@pytest.mark.parametrize("family", FAMILIES | SPARSE)
def test_alone_batched_and_joining_late(fast_backend, install, calls, family):
    expected = expected_of(family)
    model = make_model(family)
    handle = install(model, block_size=4)
    calls.clear()
    assert_all_ways_agree(model, expected)
    assert calls["attend"] > 0
    assert calls["gather"] == calls["sdpa"] == calls["copy_blocks"] == 0
    assert handle.used_bytes == 0
    assert handle.paged_layers == ([1] if family == "lfm2" else [0, 1])
    recurrent = {"lfm2": [0], "falcon_h1": [0, 1]}.get(family, [])
    reason = "it holds a recurrent state, not keys and values"
    assert handle.stock_layers == dict.fromkeys(recurrent, reason)


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_long_chunks_on_dense_attention(fast_backend, install, calls, gather_from, family):
    expected = expected_of(family)
    gather_from(2)
    model = make_model(family)
    install(model, block_size=4)
    assert_all_ways_agree(model, expected)
    assert calls["gather"] > 0 and calls["attend"] > 0


def test_decode_launches_our_kernels_and_no_gather(kernel_backend, install, launches):
    model = make_model()
    expected = feed(model, None, [5, 6, 7])
    install(model)
    cache = make_prompt_cache(model)
    steps = []
    for position, token in enumerate([5, 6, 7]):
        assert_agree(feed(model, cache, [token])[0], expected[position])
        mx.eval([layer.state for layer in cache])
        steps.append([launch.function for launch in launches()])
    assert steps == [["store_tokens", "paged_attention"] * 2] * 3


@pytest.mark.parametrize("family", UNSERVED)
def test_unserved_models_stay_on_stock(install, family):
    expected = stock_alone(family, 12)
    model = make_model(family)
    with pytest.warns(UserWarning, match="No layer can be paged"):
        handle = install(model)
    assert handle.paged_layers == [] and list(handle.stock_layers) == [0, 1]
    assert handle.stock_layers[0].startswith("the model computes with the cache's contents itself")
    assert_agree(alone(model, make_prompt(12)), expected)


def test_unsupported_head_size_is_named(install):
    with pytest.warns(UserWarning, match="head_dim must be a multiple of 8, up to 576, but is 12"):
        install(make_model(head_dim=12))


@pytest.mark.parametrize("window", [3, 9])
def test_a_mask_with_another_window_than_the_cache(fast_backend, install, window):
    model, prompt = make_model("gemma3_text"), make_prompt(20)
    model.model.window_size = window
    expected = alone(model, prompt)
    reasons = {0: "its mask reaches further back than its cache"} if window > WINDOW else {}
    assert install(model).stock_layers == reasons
    assert_agree(alone(model, prompt), expected)


def test_stock_and_paged_attention_in_one_model(fast_backend, install):
    class ReadsItsKeys(gemma3_text.Attention):
        def __call__(self, x, mask=None, cache=None):
            if not hasattr(cache, "keys"):
                cache.update_and_fetch(*[x.reshape(1, 1, -1, 32)] * 2)[0] * 2
            return super().__call__(x, mask, cache)

    expected = expected_of("gemma3_text")
    model = make_model("gemma3_text")
    object.__setattr__(model.layers[0].self_attn, "__class__", ReadsItsKeys)
    handle = install(model)
    assert (list(handle.stock_layers), handle.paged_layers) == ([0], [1])
    assert "computes with the cache's contents itself (TypeError" in handle.stock_layers[0]
    assert_all_ways_agree(model, expected)


def test_a_mask_that_appears_only_later(fast_backend, install):
    """As a vision model's, whose image tokens see each other."""
    model = make_model()
    q, k, v = mx.random.normal((3, 1, 2, 9, 8))
    mask = create_causal_mask(9) | (mx.arange(9) < 5)
    expected = mx.fast.scaled_dot_product_attention(q, k, v, scale=0.5, mask=mask)
    install(model)
    cache = make_prompt_cache(model)[0]
    actual = scaled_dot_product_attention(q, *cache.update_and_fetch(k, v), cache, 0.5, mask)
    assert_agree(np.array(actual), np.array(expected))


def test_a_token_that_nothing_attended_to_is_kept(fast_backend, install):
    model = make_model(num_hidden_layers=1)
    install(model)
    k, v = mx.random.normal((2, 1, 2, 3, 8))
    (cache,), (other,) = make_prompt_cache(model), make_prompt_cache(model)
    for at in range(3):
        other.update_and_fetch(v[:, :, :1], k[:, :, :1])
        cache.update_and_fetch(k[:, :, at : at + 1], v[:, :, at : at + 1])
    keys, values = cache.rows.sequences[0].read(0)
    assert mx.array_equal(keys, k[0].swapaxes(0, 1))
    assert mx.array_equal(values, v[0].swapaxes(0, 1))


def test_even_batch_without_a_generator(fast_backend, install):
    model = make_model("gemma3_text")
    tokens = mx.array([make_prompt(12, seed) for seed in range(3)])
    expected = np.array(model(tokens))
    install(model)
    cache = make_prompt_cache(model)
    parts = [model(tokens[:, :9], cache=cache), model(tokens[:, 9:], cache=cache)]
    assert_agree(np.array(mx.concatenate(parts, axis=1)), expected)
    with pytest.raises(ValueError, match="holds 3 sequences, but the model was given 2"):
        model(tokens[:2], cache=cache)


@pytest.mark.parametrize(("kv_cache_dtype", "bound"), [("int8", 0.05), ("fp8", 0.3)])
def test_8bit_batches(fast_backend, install, kv_cache_dtype, bound):
    exact = stock_alone("llama", LENGTHS[0])
    model = make_model()
    handle = install(model, kv_cache_dtype=kv_cache_dtype)
    prompts = [make_prompt(length) for length in LENGTHS]
    results = batched(model, {0: prompts[:2], 3: prompts[2:]}, COUNTS)
    assert 1e-4 < abs(results[0][0] - exact[0]).max() < bound
    for actual, prompt, count in zip(results, prompts, COUNTS, strict=True):
        # Not equal: a value that rounds the other way moves by a whole step.
        assert abs(actual[0] - alone(model, prompt, count)[0]).max() < bound / 5
    cache = make_prompt_cache(model)
    feed(model, cache, make_prompt(16))
    assert handle.used_bytes == 2 * 16 * 2 * (8 + 8 + 4 + 4)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "deepseek_v32"])
@pytest.mark.parametrize("draft_seed", [0, 1], ids=["right drafts", "wrong drafts"])
def test_speculative_decoding(fast_backend, install, family, draft_seed):
    expected = stock_alone(family, 30, 24)
    model, draft = make_model(family), make_model(family, draft_seed)
    handles = [install(each, block_size=4) for each in (model, draft)]
    prompt = mx.array(make_prompt(30))
    steps = list(
        speculative_generate_step(prompt, model, draft, stream(), max_tokens=24, num_draft_tokens=5)
    )
    assert_agree(np.array([logprobs.tolist() for _, logprobs, _ in steps]), expected)
    accepted = sum(from_draft for _, _, from_draft in steps)
    assert accepted == 20 if draft_seed == 0 else accepted < 10
    assert [handle.used_bytes for handle in handles] == [0, 0]


@pytest.mark.download
@pytest.mark.xdist_group("model")
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_models(fast_backend, install, calls, name):
    model, tokenizer = mlx_lm.load(name)
    model.set_dtype(mx.float32)
    prompts = [tokenizer.encode(text) for text in ("The capital of France is", "Once upon")]
    expected = [alone(model, prompt, 5).argmax(axis=1).tolist() for prompt in prompts]
    install(model, block_size=8)
    calls.clear()
    text = mlx_lm.generate(model, tokenizer, prompts[0], max_tokens=5, stream=stream())
    assert text.strip() == tokenizer.decode(expected[0]).strip()
    batch = mlx_lm.batch_generate(
        model, tokenizer, prompts, max_tokens=5, return_token_ids=True, stream=stream()
    )
    assert batch.token_ids == expected
    assert calls["attend"] > 0 and calls["gather"] == calls["sdpa"] == 0
