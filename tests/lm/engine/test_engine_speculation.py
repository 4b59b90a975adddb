"""Drafts save passes, and change no reply."""

from array import array

import mlx.core as mx
import numpy as np
import pytest
from engine_support import KINDS, assert_no_leak, drain, greedy, reply, shared_model, tokens_of
from lm_support import make_model, make_prompt
from mlx.utils import tree_map

import mlx_paged as mp
from mlx_paged.lm._engine import ngrams
from mlx_paged.lm._engine.depth import Depth

OPTIONS = [
    {},
    {"temperature": 0.5, "seed": 1, "top_k": 20},
    {"presence_penalty": 0.1, "top_logprobs": 2},
]


def noisy_twin(family):
    """It agrees with the model on most tokens, but not on all."""
    twin = make_model(family)
    twin.update(tree_map(lambda w: w * (1 + 0.1 * mx.random.normal(w.shape)), twin.parameters()))
    return twin


def assert_same(actual, expected):
    assert [each.tokens for each in actual] == [each.tokens for each in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-3)
        assert [[t for t, _ in top] for top in ours.top_logprobs] == [
            [t for t, _ in top] for top in theirs.top_logprobs
        ]


@pytest.mark.filterwarnings("ignore:.*No layer can be paged")
@pytest.mark.parametrize("family", [*KINDS.values(), "gemma4_text", "gemma3n", "plamo"])
def test_a_draft_model(fast_backend, make_engine, free_drafts, family):
    model, prompts = shared_model(family), [make_prompt(length) for length in (40, 3, 17)]
    plain = make_engine(model)
    engine = make_engine(model, draft_model=noisy_twin(family), prefill_step_size=16)
    is_recurrent = family in ("falcon_h1", "plamo")
    for options in OPTIONS if family in KINDS.values() else OPTIONS[:1]:
        for batch in (prompts[:1], prompts):
            before = engine.stats.accepted_tokens
            actual = engine.generate(batch, max_tokens=16, **options)
            assert_same(actual, plain.generate(batch, max_tokens=16, **options))
            assert engine.stats.accepted_tokens > before or (is_recurrent and len(batch) > 1)
    assert engine.stats.accepted_tokens < engine.stats.drafted_tokens
    assert_no_leak(engine)
    draft_manager = engine._models[1].handle.manager
    assert draft_manager.used_bytes == draft_manager.usage.idle_bytes


@pytest.mark.parametrize("family", ["llama", "falcon_h1"])
def test_a_perfect_draft_model_is_right_even_when_sampling(make_engine, free_drafts, family):
    model = shared_model(family)
    engine = make_engine(model, draft_model=model, num_draft_tokens=4)
    reply(engine, make_prompt(9), max_tokens=20, temperature=1.0, top_p=0.9, seed=0)
    assert (engine.stats.decode_passes, engine.stats.accepted_tokens) == (4, 16)
    reply(engine, make_prompt(9), max_tokens=20, num_draft_tokens=0)
    assert engine.stats.decode_passes == 24


@pytest.mark.parametrize(
    "draft",
    [
        {"family": "lfm2"},
        {"family": "gemma3_text"},
        {"family": "gpt2", "n_positions": 70},
        {"vocab_size": 50},
        {"vocab_size": 200},
    ],
    ids=str,
)
def test_a_draft_model_of_another_kind(make_engine, free_drafts, draft):
    model, prompts = shared_model("llama"), [make_prompt(length) for length in (30, 5)]
    engine = make_engine(model, draft_model=make_model(**draft))
    completions = engine.generate(prompts, max_tokens=12)
    assert [each.tokens for each in completions] == [greedy(model, p, 12) for p in prompts]
    assert engine.stats.drafted_tokens > 10


def test_a_draft_model_that_fails_costs_no_reply(make_engine, free_drafts, caplog):
    model, draft, prompt = shared_model("llama"), make_model(), make_prompt(9)
    engine = make_engine(model, draft_model=draft)
    draft.model.norm.weight = mx.zeros(3)
    assert reply(engine, prompt, max_tokens=6).tokens == greedy(model, prompt, 6)
    assert "go on without the draft model" in caplog.text


@pytest.mark.parametrize("family", KINDS.values())
def test_ngrams(fast_backend, make_engine, free_drafts, family):
    model, prompts = shared_model(family), [make_prompt(length) for length in (30, 4)]
    # Among three tokens, every n-gram comes again, and what follows it often does not.
    options = {"logit_bias": {1: 9, 2: 9, 3: 9}, "temperature": 1.0, "seed": 0, "max_tokens": 50}
    plain, engine = make_engine(model), make_engine(model, speculate="ngram")
    for batch in (prompts[:1], prompts):
        assert_same(engine.generate(batch, **options), plain.generate(batch, **options))
    assert 5 < engine.stats.accepted_tokens < engine.stats.drafted_tokens

    # A second request joins while a recurrent state lags behind its tokens.
    expected = plain.generate(prompts, **options)
    for steps in range(20, 24):
        first = engine.add(prompts[0], **options)
        early = drain(engine, steps)[first]
        second = engine.add(prompts[1], **{**options, "max_tokens": 3})
        late = drain(engine)
        assert tokens_of(early + late[first]) == expected[0].tokens
        assert tokens_of(late[second]) == expected[1].tokens[:3]
    assert_no_leak(engine)


def test_a_reply_ends_among_its_drafts(make_engine, free_drafts):
    model, prompt = shared_model("llama"), make_prompt(12)
    expected = greedy(model, prompt, 6)
    engine = make_engine(model, draft_model=model, num_draft_tokens=8)
    assert reply(engine, prompt, stop_tokens=[expected[1]]).tokens == expected[:1]
    again = reply(engine, prompt + expected[:4], max_tokens=2)
    assert (again.tokens, again.cached_tokens) == (expected[4:], 13)


def test_drafts_stay_within_learned_positions(make_engine, free_drafts):
    model, prompts = make_model("gpt2", n_positions=64), [make_prompt(58), make_prompt(5)]
    completions = make_engine(model, draft_model=shared_model("gpt2")).generate(
        prompts, max_tokens=9
    )
    assert [c.tokens for c in completions] == [
        greedy(model, prompts[0], 7),
        greedy(model, prompts[1], 9),
    ]


def test_the_longest_and_then_the_latest_match_is_continued():
    def guess(tokens):
        search = ngrams._Search()
        search.update(array("q", tokens), 3)
        return search.guess

    assert guess([1, 2, 3, 4, 10, 11, 12, 3, 4, 20, 21, 22, 1, 2, 3, 4]) == [10, 11, 12]
    assert guess([3, 4, 10, 11, 3, 4, 20, 21, 22, 9, 3, 4]) == [20, 21, 22]
    assert guess([5, 6, 5, 6]) == [5, 6, 5]
    assert guess([1, 2, 3]) == guess([7]) == []
    assert guess([256, 512, 0, 9, 1, 2]) == []  # the bytes of 1, 2 occur, but between tokens


@pytest.mark.parametrize(
    ("cost_per_draft", "chance", "depths"),
    [(0.02, 0.9, {8}), (0.2, 0.7, {2, 3}), (0.2, 0.1, {0}), (1.0, 0.9, {0})],
)
def test_the_depth_follows_the_measured_gain(cost_per_draft, chance, depths):
    depth, chosen = Depth(), []
    for step in range(400):
        chosen.append(depth.choose(1, [(chance, 8)]))
        compiling = 100 * (chosen[-1] not in chosen[:-1])
        depth.record(1, chosen[-1], 1 + cost_per_draft * chosen[-1] + compiling + step * 1e-5)
    assert set(chosen[50:]) <= depths


def test_drafts_do_not_change_what_is_evicted(make_engine, free_drafts):
    model, options = shared_model("llama"), {"max_tokens": 90, "temperature": 1.0, "seed": 0}
    plain = make_engine(model, eviction=mp.Eviction(64, queries=8))
    engine = make_engine(
        model, eviction=mp.Eviction(64, queries=8), draft_model=noisy_twin("llama")
    )
    assert_same(*(each.generate([make_prompt(9)], **options) for each in (engine, plain)))
    assert engine.stats.accepted_tokens > 0


def test_a_callers_code_sees_no_draft(make_engine, free_drafts):
    engine, lengths = make_engine(shared_model("llama"), draft_model=noisy_twin("llama")), []
    processors = [lambda tokens, logits: lengths.append(len(tokens)) or logits]
    engine.generate([make_prompt(9)], max_tokens=8, logits_processors=processors)
    assert lengths == list(range(9, 17))


def test_a_draft_models_prefixes_do_not_pass_for_an_images(make_engine, free_drafts, tmp_path):
    small, prompt = noisy_twin("llama"), make_prompt(40)
    options = {"max_tokens": 4, "input_embeddings": mx.random.normal((40, 32))}
    with make_engine(shared_model("llama"), draft_model=small, cache_dir=tmp_path) as engine:
        engine.generate([prompt], **options)
    (completion,) = make_engine(small, cache_dir=tmp_path).generate([prompt], **options)
    assert completion.cached_tokens == 0
