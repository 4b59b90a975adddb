"""Eviction under mlx-lm."""

import copy
import sys

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from lm_support import FAMILIES, alone, assert_agree, batched, feed, make_model, make_prompt, stream
from mlx_lm.generate import speculative_generate_step
from mlx_lm.models.base import create_causal_mask, scaled_dot_product_attention
from mlx_lm.models.cache import (
    KVCache,
    RotatingKVCache,
    can_trim_prompt_cache,
    make_prompt_cache,
    trim_prompt_cache,
)

import mlx_paged as mp
from benchmarks.lm import eviction as benchmark
from mlx_paged import lm
from mlx_paged.lm._cache import PagedCache
from mlx_paged.lm._trees import leaves, map_leaves

EVICTING = {"block_size": 4, "eviction": mp.Eviction(24, first=2, recent=6, queries=4)}


class Sieve(KVCache):
    """A stock cache that keeps every token, and shows each head those that `paged` holds."""

    def __init__(self, paged):
        super().__init__()
        self.paged = paged

    def make_mask(self, N, return_array=False, window_size=None):
        if not return_array:
            return super().make_mask(N, return_array=False, window_size=window_size)
        (sequence,) = self.paged.rows.sequences
        return create_causal_mask(N, len(sequence) - sequence.evicted - N)

    def update_and_fetch(self, keys, values):
        super().update_and_fetch(keys, values)
        return self.keys_and_values()

    def keys_and_values(self):
        held = self.paged.rows.sequences[0].positions(self.paged.layer).T[None, :, :, None]
        return tuple(mx.take_along_axis(rows, held, axis=2) for rows in (self.keys, self.values))


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_those_of_stock_on_the_kept_tokens(fast_backend, install, family):
    model = make_model(family)
    blank = make_prompt_cache(model)
    install(model, **EVICTING)
    cache = make_prompt_cache(model)
    paged = list(leaves(cache))
    stock = map_leaves(blank, lambda n, own: Sieve(paged[n]) if type(own) is KVCache else own)
    for seed, count in enumerate([30, 17, *[1] * 7, 3, 1]):
        tokens = make_prompt(count, seed)
        assert_agree(feed(model, cache, tokens), feed(model, stock, tokens))
    (sequence,) = next(leaf for leaf in paged if isinstance(leaf, PagedCache)).rows.sequences
    assert len(sequence) == 58 and sequence.evicted >= 58 - 24


def test_under_the_budget_nothing_changes(fast_backend, install):
    model, prompt = make_model(), make_prompt(15)
    expected = alone(model, prompt)
    install(model, **EVICTING)
    assert_agree(alone(model, prompt), expected)


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "gemma4_text"])
@pytest.mark.parametrize("is_dense", [False, True])
def test_a_batch_is_as_each_alone(fast_backend, install, gather_from, family, is_dense):
    model, prompts = make_model(family), [make_prompt(length) for length in (70, 3, 41)]
    full = alone(model, prompts[0], 12)
    handle = install(model, **EVICTING)
    expected = [alone(model, prompt, 12, prefill_step_size=16) for prompt in prompts]
    assert abs(expected[0] - full).max() > 0.01
    gather_from(2 if is_dense else 0)
    results = batched(model, {0: prompts[:2], 7: prompts[2:]}, [12] * 3, prefill_step_size=16)
    for actual, wanted in zip(results, expected, strict=True):
        assert_agree(actual, wanted)
    assert handle.used_bytes == 0


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8", "fp8"])
def test_a_prompt_that_fits_only_with_eviction(fast_backend, install, kv_cache_dtype):
    model = make_model()
    token_bytes = 2 * 2 * 2 * (32 if kv_cache_dtype == "auto" else 12)
    install(model, kv_cache_dtype=kv_cache_dtype, max_bytes=40 * token_bytes, **EVICTING)
    assert np.isfinite(alone(model, make_prompt(200), 30, prefill_step_size=16)).all()
    with pytest.raises(mp.OutOfBlocksError):
        alone(model, make_prompt(200), prefill_step_size=64)


def test_beams_and_samples_score_as_each_alone(fast_backend, install, folder):
    model, tokenizer = mlx_lm.load(folder)
    install(model, **EVICTING)
    prompt = make_prompt(40)
    for search in (lm.beam_search, lm.generate_samples):
        for completion in search(model, tokenizer, prompt, 3, max_tokens=12):
            cache, total = make_prompt_cache(model), 0
            feed(model, cache, prompt[:-1])
            tokens = completion.tokens + [96] * (completion.finish_reason == "stop")
            for last, token in zip([prompt[-1], *tokens], tokens, strict=False):
                logits = feed(model, cache, [last])[0]
                total += logits[token] - np.logaddexp.reduce(logits)
            assert_agree(completion.logprob, total)


@pytest.mark.parametrize("draft_seed", [0, 1], ids=["right drafts", "wrong drafts"])
def test_drafts_are_taken_back(fast_backend, install, draft_seed):
    model, draft = make_model(), make_model(seed=draft_seed)
    for each in (model, draft):
        install(each, **EVICTING)
    cache = make_prompt_cache(model) + make_prompt_cache(draft)
    steps = speculative_generate_step(
        mx.array(make_prompt(30)),
        model,
        draft,
        stream(),
        max_tokens=24,
        num_draft_tokens=4,
        prompt_cache=cache,
    )
    tokens = make_prompt(30) + [token for token, _, _ in steps]
    # A first layer's keys depend only on the token and its position.
    for each, layer in ((model, cache[0]), (draft, cache[2])):
        (sequence,), stock = layer.rows.sequences, [Sieve(layer), KVCache()]
        assert sequence.evicted and len(sequence) >= len(tokens) - 2
        each(mx.array([tokens]), cache=stock)
        keys = stock[0].keys_and_values()[0][0].swapaxes(0, 1)
        assert_agree(np.array(sequence.read(0)[0]), np.array(keys))


def test_what_an_evicted_cache_cannot_do(fast_backend, install, tmp_path):
    model = make_model()
    handle = install(model, **EVICTING)
    cache, path = make_prompt_cache(model), tmp_path / "cache.safetensors"
    feed(model, cache, make_prompt(42))
    handle.save_prompt_cache(path, cache)
    feed(model, cache, [5])
    expected = feed(model, copy.deepcopy(cache), [6])

    assert not can_trim_prompt_cache(cache)
    for trim in (lambda: trim_prompt_cache(cache, 8), lambda: cache[0].trim(8)):
        with pytest.raises(ValueError, match=r"8 tokens cannot be trimmed.*take back 7"):
            trim()
    with pytest.raises(ValueError, match="has evicted 24 of its 43 tokens"):
        handle.save_prompt_cache(path, cache)
    assert_agree(feed(model, cache, [6]), expected)
    assert handle.load_prompt_cache(path)[0].offset == 42


def test_a_mask_of_the_models_own_is_refused(fast_backend, install):
    model = make_model()
    install(model, **EVICTING)
    q, k, v = mx.random.normal((3, 1, 2, 9, 8))
    cache = make_prompt_cache(model)[0]
    cached = cache.update_and_fetch(k, v)
    with pytest.raises(ValueError, match="mask cannot apply to layer 0, which evicts"):
        scaled_dot_product_attention(q, *cached, cache, 0.5, create_causal_mask(9))


def test_install_checks_the_option(install):
    with pytest.raises(TypeError, match=r"\[lm.install\] eviction must be an mp.Eviction"):
        install(make_model(), eviction=512)
    with pytest.raises(ValueError, match=r"\[lm.install\] eviction.budget must be at least 42"):
        install(make_model(), eviction=mp.Eviction(8))
    windowed = make_model()
    windowed.make_cache = lambda: [RotatingKVCache(6) for _ in windowed.layers]
    with pytest.warns(UserWarning, match="eviction has no effect"):
        install(windowed, **EVICTING)


def test_the_benchmark_measures_eviction_alone(folder, monkeypatch, capsys, tmp_path):
    (tmp_path / "text").write_text(" ".join(f"w{token}" for token in make_prompt(112)))

    def divergences(budget):
        sizes = ["--prompt-tokens", "96", "--later-tokens", "16", "--budget", budget]
        argv = ["eviction", "--model", folder, "--text", str(tmp_path / "text"), "--chunk", "40"]
        monkeypatch.setattr(sys, "argv", argv + sizes)
        benchmark.main()
        rows = capsys.readouterr().out.splitlines()[-2:]
        return [float(cell) for row in rows for cell in row.split("|")[3:5]]

    assert divergences("128") == [0] * 4
    assert min(divergences("48")) > 0
