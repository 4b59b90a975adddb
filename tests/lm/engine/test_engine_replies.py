"""A reply is the one that mlx-lm gives to the prompt alone, whatever else the engine is doing."""

import collections

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from engine_support import (
    KINDS,
    drain,
    greedy,
    logprobs_after,
    record_passes,
    reply,
    shared_model,
    tokens_of,
)
from lm_support import VOCABULARY, make_model, make_prompt
from mlx_lm.sample_utils import make_logits_processors

import mlx_paged as mp
from mlx_paged import lm
from mlx_paged.lm._engine.text import Text


class Cycle:
    """A constraint that allows every third token, starting one further each time."""

    def __init__(self):
        self.count = 0

    def allowed(self):
        bits = np.arange(128) % 3 == self.count % 3
        return np.packbits(bits, bitorder="little").view(np.int32)

    def accept(self, token):
        self.count += 1


VARIED = [
    {},
    {"temperature": 1.0, "seed": 1},
    {"temperature": 1.0, "seed": 2, "top_p": 0.8, "top_logprobs": 2},
    {"temperature": 0.7, "seed": -3, "top_k": 5, "min_p": 0.1, "frequency_penalty": 1.0},
    {"temperature": 1.0, "seed": 4, "xtc_probability": 0.5, "xtc_threshold": 0.02},
    {"repetition_penalty": 3.0, "repetition_context_size": 0, "logit_bias": {7: 1.0}},
    {"temperature": 1.0, "seed": 5, "constraint": Cycle},
]


@pytest.mark.parametrize("family", KINDS.values())
def test_neighbours_change_no_reply(fast_backend, make_engine, family):
    model = shared_model(family)
    prompts = [make_prompt(length) for length in (40, 1, 17, 17, 5, 33, 2)]
    alone = make_engine(model, max_prefixes=0)
    expected = [reply(alone, p, max_tokens=9, **o) for p, o in zip(prompts, VARIED, strict=True)]
    assert expected[0].tokens == greedy(model, prompts[0], 9)

    engine, requests, updates = make_engine(model, prefill_step_size=32), [], []
    for prompt, options in zip(prompts, VARIED, strict=True):
        requests.append(engine.add(prompt, max_tokens=9, **options))
        updates += engine.step() if len(requests) % 2 else []
    while engine.has_work:
        updates += engine.step()
    assert engine.stats.decode_passes < 20  # of 63 tokens
    for request, completion in zip(requests, expected, strict=True):
        own = [update for update in updates if update.request is request]
        assert tokens_of(own) == completion.tokens and request.is_finished
        assert sum(sum(u.logprobs) for u in own) == pytest.approx(completion.logprob, abs=1e-3)
        assert [u.finish_reason for u in own if u.finish_reason] == ["length"]


def test_no_prompt_is_padded(make_engine, monkeypatch):
    engine = make_engine(model := shared_model("llama"), prefill_step_size=4096)
    shapes = record_passes(monkeypatch, model)
    engine.generate([make_prompt(2048), *(make_prompt(20, s) for s in range(7))], max_tokens=1)
    assert shapes == [(7, 19), (1, 2047), (8, 1)]
    assert engine.stats.prompt_tokens == 2188


def test_draws_follow_the_distribution(make_engine):
    model, prompt = shared_model("llama"), make_prompt(5)
    engine = make_engine(model, max_running=500, max_prefixes=0)
    options = {"temperature": 0.5, "top_k": 6, "max_tokens": 1}
    samples = engine.generate([prompt], n=1500, seed=0, **options)
    counts = np.bincount([sample.tokens[0] for sample in samples], minlength=VOCABULARY)
    chances = np.exp(logprobs_after(model, prompt)[-1] / 0.5)
    chances[np.argsort(chances)[:-6]] = 0
    expected = 1500 * chances / chances.sum()
    assert (abs(counts - expected) <= 4 * expected**0.5).all()


def test_seeds_and_positions_have_their_own_noise(make_engine):
    engine, options = make_engine(shared_model("llama")), {"temperature": 1e4, "max_tokens": 12}
    replies = [reply(engine, [1], seed=s, **options).tokens for s in (0, 1, 2**64, None, None)]
    assert len({tuple(tokens) for tokens in replies}) == 5
    assert len(set(replies[0])) > 6 and replies[0][1:] != replies[1][:-1]
    assert reply(engine, [1], seed=0, **options).tokens == replies[0]


def test_penalties_are_those_of_mlx_lm_and_see_cached_tokens(make_engine):
    model, prompt = shared_model("llama"), make_prompt(30)
    settings = {"repetition_penalty": 4.0, "presence_penalty": 0.5, "presence_context_size": 3}
    settings |= {"frequency_penalty": 0.3, "logit_bias": {5: 0.5}}
    expected = greedy(model, prompt, 20, logits_processors=make_logits_processors(**settings))
    engine = make_engine(model)
    assert reply(engine, prompt, max_tokens=20).tokens != expected
    again = reply(engine, prompt, max_tokens=20, **settings)
    assert (again.tokens, again.cached_tokens) == (expected, 29)


def test_logprobs(make_engine):
    model, prompt = shared_model("llama"), make_prompt(9)
    options = {"temperature": 2.0, "seed": 0, "top_logprobs": 20, "constraint": Cycle}
    completion = reply(make_engine(model), prompt, max_tokens=6, **options)
    assert [token % 3 for token in completion.tokens] == [0, 1, 2] * 2
    expected = logprobs_after(model, prompt + completion.tokens)[8:-1]
    np.testing.assert_allclose(
        completion.logprobs, expected[range(6), completion.tokens], atol=1e-4
    )
    for row, top in zip(expected, completion.top_logprobs, strict=True):
        assert [token for token, _ in top] == np.argsort(-row)[:20].tolist()
        np.testing.assert_allclose([value for _, value in top], -np.sort(-row)[:20], atol=1e-4)


@pytest.mark.parametrize("family", KINDS.values())
def test_samples_compute_their_prompt_once(make_engine, family):
    model, prompt = shared_model(family), make_prompt(50)
    options = {"temperature": 1.0, "seed": 7, "max_tokens": 5}
    engine = make_engine(model, max_prefixes=0, prefill_step_size=16)
    samples = engine.generate([prompt], n=4, **options)
    assert engine.stats.prompt_tokens == 49 + 4 and samples[3].cached_tokens == 0
    assert len({tuple(sample.tokens) for sample in samples}) == 4
    assert make_engine(model, max_running=1).generate([prompt], n=4, **options)[2].tokens == (
        samples[2].tokens
    )


def test_text_and_stops(folder, make_engine):
    model, tokenizer = mlx_lm.load(folder)
    engine = make_engine(model, tokenizer)
    whole = reply(engine, "w1 w9 w2", max_tokens=8)
    assert whole.text == mlx_lm.generate(model, tokenizer, "w1 w9 w2", max_tokens=8)
    words = whole.text.split()
    stop = f"{words[3][1:]} {words[4][:2]}"  # from inside one token to inside the next
    request = engine.add("w1 w9 w2", max_tokens=8, stop=["never", stop])
    updates = drain(engine)[request]
    assert "".join(update.text for update in updates) == whole.text[: whole.text.index(stop)]
    assert (updates[-1].finish_reason, updates[-1].stop) == ("stop", stop)

    ended = reply(engine, "w1 w9 w2", stop_tokens=[whole.tokens[3]])
    count = whole.tokens.index(whole.tokens[3])
    assert (ended.tokens, ended.text) == (whole.tokens[:count], " ".join(words[:count]))
    assert ended.logprob == pytest.approx(sum(whole.logprobs[: count + 1]), abs=1e-4)


class Pieces:
    """A tokenizer whose tokens are their own text. As mlx-lm's, it streams no leading space."""

    def __init__(self):
        self.detokenizer, self.tokens, self.decode = self, [], "".join

    def add_token(self, token):
        self.last_segment = token if self.tokens else token.removeprefix(" ")
        self.tokens.append(token)

    def finalize(self):
        self.last_segment = ""


def test_a_reply_keeps_its_leading_space():
    assert Text(Pieces(), []).add(" Paris") == " Paris"
    text = Text(Pieces(), [" Paris"])
    assert (text.add(" Paris"), text.stop) == ("", " Paris")


def test_stops_do_not_depend_on_where_tokens_end():
    rng = np.random.default_rng(0)

    def word(most):
        return "".join(rng.choice(list("abc"), rng.integers(1, most)))

    for _ in range(500):
        pieces, stops = [word(5) for _ in range(5)], [word(5) + "a" for _ in range(2)]
        whole, text, shown = "".join(pieces), Text(Pieces(), stops), ""
        for piece in pieces:
            shown += text.add(piece) if text.stop is None else ""
        ends = ((n, s) for n in range(len(whole) + 1) for s in sorted(stops, key=len)[::-1])
        expected = next((whole[: n - len(s)] for n, s in ends if whole[:n].endswith(s)), whole)
        assert shown + text.finish() == expected


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_embeddings(make_engine, family):
    model, prompt = shared_model(family), make_prompt(30)
    first, second = mx.random.normal((2, 30, 32), key=mx.random.key(0))
    second = mx.concatenate([first[:22], second[22:]])
    engine = make_engine(model, prefill_step_size=8)
    requests = [engine.add(prompt, max_tokens=5, input_embeddings=e) for e in (first, second, None)]
    updates = drain(engine)
    for request, rows in zip(requests, (first, second, None), strict=True):
        assert tokens_of(updates[request]) == greedy(model, prompt, 5, input_embeddings=rows)
    assert [request.cached_tokens for request in requests] == [0, 22, 0]

    starts = []
    options = {"input_embeddings": lambda at: starts.append(at) or first[at:], "max_tokens": 5}
    for _ in range(2):
        completion = reply(engine, prompt, cache_keys=range(-30, 0), **options)
        assert completion.tokens == tokens_of(updates[requests[0]])
    assert starts == [0, completion.cached_tokens] and completion.cached_tokens >= 22


def test_eviction_in_a_batch(fast_backend, make_engine):
    model, prompts = make_model(), [make_prompt(length) for length in (60, 50)]
    with lm.install(model, eviction=mp.Eviction(64)):
        expected = [greedy(model, prompt, 60) for prompt in prompts]
    assert expected[0] != greedy(model, prompts[0], 60)
    engine = make_engine(model, eviction=mp.Eviction(64), max_bytes=12 * 4096)
    assert [each.tokens for each in engine.generate(prompts, max_tokens=60)] == expected
    assert engine.max_prompt_length is None and engine.stats.preemptions == 0
    assert reply(engine, make_prompt(600), max_tokens=3).finish_reason == "length"


def test_the_model_is_left_as_it_is(install, make_engine):
    model, prompt = make_model(), make_prompt(20)
    engines = [make_engine(model, kv_cache_dtype=stored) for stored in ("auto", "int8")]
    assert "make_cache" not in vars(model)
    assert reply(engines[0], prompt, max_tokens=4).tokens == greedy(model, prompt, 4)
    reply(engines[1], prompt, max_tokens=4)
    assert engines[1].manager.used_bytes < engines[0].manager.used_bytes / 2
    handle = install(model, block_size=4)
    with lm.Engine(model, None) as engine:
        assert engine.manager is handle.manager
    other = make_engine(model, max_bytes=10**6).manager
    assert other is not handle.manager and other.block_size == 4
    assert collections.Counter(map(type, model.make_cache())).popitem()[0].__name__ == "PagedCache"


def test_a_penalty_may_look_back_any_distance(make_engine):
    engine, prompt = make_engine(shared_model("llama")), make_prompt(30)
    whole, huge = (
        reply(engine, prompt, max_tokens=5, repetition_penalty=4.0, repetition_context_size=size)
        for size in (0, 10**30)
    )
    assert huge.tokens == whole.tokens and len(huge.tokens) == 5
    with pytest.raises(ValueError, match="repetition_penalty must be a number from 1e-20"):
        engine.add(prompt, repetition_penalty=1e-40)
