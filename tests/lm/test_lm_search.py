"""Samples and beams, against the model run without any cache."""

import types

import mlx.core as mx
import numpy as np
import pytest
from lm_support import feed, make_model, make_prompt

import mlx_paged as mp
from mlx_paged import lm

STOPS = set(range(0, 97, 8))


def make_tokenizer(stops=()):
    return types.SimpleNamespace(eos_token_ids=set(stops), decode=str)


def logprobs_of(model, tokens):
    logits = feed(model, None, tokens).astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def plain_beam_search(model, prompt, width, steps, stops, penalty):
    def rank(path):
        return -path[0] / len(path[1]) ** penalty

    beams, done = [(0.0, [])], []
    for _ in range(steps):
        paths = [
            (total + logprob, [*tokens, token])
            for total, tokens in beams
            for token, logprob in enumerate(logprobs_of(model, prompt + tokens)[-1])
        ]
        paths.sort(key=rank)
        done += [path for path in paths[:width] if path[1][-1] in stops]
        beams = [path for path in paths if path[1][-1] not in stops][:width]
        if sum(rank(path) <= rank(beams[0]) for path in done) >= width:
            break
    return sorted(done + beams, key=rank)[:width]


@pytest.mark.parametrize(
    ("family", "width", "stops", "penalty"),
    [
        ("llama", 1, (), 1.0),
        ("llama", 4, STOPS, 1.0),
        ("llama", 3, STOPS, 0.0),
        ("gpt_oss", 3, STOPS, 2.0),
        ("lfm2", 3, (), 1.0),
    ],
)
def test_beam_search(fast_backend, install, family, width, stops, penalty):
    model, prompt = make_model(family), make_prompt(11)
    expected = plain_beam_search(model, prompt, width, 7, stops, penalty)
    handle = install(model, block_size=4)
    options = {"max_tokens": 7, "length_penalty": penalty, "prefill_step_size": 4}
    found = lm.beam_search(model, make_tokenizer(stops), prompt, width, **options)
    for completion, (total, tokens) in zip(found, expected, strict=True):
        has_stopped = tokens[-1] in stops
        assert completion.tokens == tokens[: len(tokens) - has_stopped]
        assert completion.finish_reason == ("stop" if has_stopped else "length")
        assert completion.logprob == pytest.approx(total, abs=1e-4)
    assert handle.used_bytes == 0


@pytest.mark.parametrize("family", ["gemma3_text", "falcon_h1"])
def test_samples(fast_backend, install, family):
    model, prompt = make_model(family), make_prompt(9)
    install(model, block_size=4)
    samples = lm.generate_samples(model, make_tokenizer(STOPS), prompt, 8, max_tokens=8)
    assert {sample.finish_reason for sample in samples} == {"stop", "length"}
    assert len({sample.text for sample in samples}) > 4
    for sample in samples:
        logprobs = logprobs_of(model, prompt + sample.tokens)[len(prompt) - 1 :]
        total = sum(logprobs[at, token] for at, token in enumerate(sample.tokens))
        endings = logprobs[-1, list(STOPS)] if sample.finish_reason == "stop" else np.zeros(1)
        assert abs(total + endings - sample.logprob).min() < 1e-4


def test_a_long_prompt_is_stored_and_read_once(fast_backend, install, calls):
    model, prompt = make_model(), make_prompt(520)
    handle = install(model)
    samples = lm.generate_samples(model, make_tokenizer(), mx.array(prompt), 8, max_tokens=4)
    assert calls["attend_shared_prefix"] == 4 * len(model.layers)
    assert handle.manager.peak_used_bytes == (32 + 8) * 16 * 2 * (2 * 2 * 8 * 4)
    logprobs = logprobs_of(model, prompt + samples[5].tokens)[519:-1]
    total = logprobs[np.arange(4), samples[5].tokens].sum()
    assert samples[5].logprob == pytest.approx(total, abs=1e-4)


@pytest.mark.parametrize("search", [lm.beam_search, lm.generate_samples])
def test_bad_arguments(install, search):
    model, tokenizer = make_model(), make_tokenizer()
    with pytest.raises(ValueError, match=r"lm\.install\(model\) first"):
        search(model, tokenizer, [1], 2)
    install(model)
    with pytest.raises(ValueError, match=r"num_\w+ must be an int of at least 1, but is 0"):
        search(model, tokenizer, [1], 0)
    with pytest.raises(ValueError, match="max_tokens must be"):
        search(model, tokenizer, [1], 2, max_tokens=-1)
    for prompt in ([], [[1, 2]]):
        with pytest.raises(ValueError, match="prompt must be"):
            search(model, tokenizer, prompt, 2)


@pytest.mark.parametrize("search", [lm.beam_search, lm.generate_samples])
@pytest.mark.parametrize("length", [10, 100], ids=["the reply", "the prompt"])
def test_what_does_not_fit_raises(install, search, length):
    install(model := make_model(), max_bytes=3 * 4096)
    with pytest.raises(mp.OutOfBlocksError):
        search(model, make_tokenizer(), make_prompt(length), 2, max_tokens=100)
