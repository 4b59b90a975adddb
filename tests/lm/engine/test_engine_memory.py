"""The budget: admission, preemption, and what is refused."""

import gc
import random

import mlx.core as mx
import pytest
from engine_support import (
    KINDS,
    assert_no_leak,
    bytes_for,
    drain,
    greedy,
    reply,
    shared_model,
    tokens_of,
)
from lm_support import make_model, make_prompt
from support import memory_baseline

from mlx_paged import lm
from mlx_paged.lm._engine import startup


def test_a_large_max_tokens_reserves_nothing(make_engine):
    model = shared_model("llama")
    engine = make_engine(model, max_bytes=bytes_for(model, 760))
    reply(engine, idle := make_prompt(150), max_tokens=1)
    requests = [engine.add(make_prompt(9, seed), max_tokens=64_000) for seed in range(6)]
    updates = drain(engine, 20)
    assert engine.stats.running == 6 and all(len(tokens_of(updates[r])) == 20 - 1 for r in requests)
    assert reply(engine, idle, max_tokens=1).cached_tokens == 149


@pytest.mark.parametrize("family", ["llama", "falcon_h1"])
def test_a_reply_that_fills_the_budget_ends_by_length(make_engine, family):
    model, prompt = shared_model(family), make_prompt(20)
    engine = make_engine(model, max_bytes=bytes_for(model, 48))
    completion = reply(engine, prompt, max_tokens=10**12)
    assert (completion.finish_reason, completion.tokens) == ("length", greedy(model, prompt, 29))

    assert engine.max_prompt_length == 48
    assert len(reply(engine, make_prompt(48)).tokens) == 1
    with pytest.raises(lm.PromptTooLongError, match=r"can never fit.* holds 48 tokens") as raised:
        engine.add(make_prompt(49))
    assert (raised.value.length, raised.value.max_length) == (49, 48)
    assert_no_leak(engine)


def test_a_window_needs_only_its_own_length(make_engine):
    model = make_model("gemma3_text", sliding_window=32)
    engine = make_engine(model, max_bytes=70_000)  # 410 tokens of both layers would take 106,496
    assert len(reply(engine, make_prompt(10), max_tokens=400).tokens) == 400
    # A whole chunk would not fit, so the chunks get shorter.
    prompt = make_prompt(400)
    assert reply(engine, prompt, max_tokens=3).tokens == greedy(model, prompt, 3)


def test_learned_positions(install, make_engine):
    model, prompt = make_model("gpt2"), make_prompt(250)
    engine = make_engine(model)
    assert reply(engine, prompt, max_tokens=99).tokens == greedy(model, prompt, 7)
    with pytest.raises(lm.PromptTooLongError, match="257 tokens, but the model has only 256"):
        engine.add(make_prompt(257))


def test_a_preempted_request_resumes_from_what_is_left(make_engine):
    model, prompts = shared_model("llama"), [make_prompt(15), make_prompt(250)]
    engine = make_engine(model, max_bytes=bytes_for(model, 320))
    completions = engine.generate(prompts, max_tokens=45)
    assert [each.tokens for each in completions] == [greedy(model, p, 45) for p in prompts]
    assert engine.stats.preemptions == 1
    assert 0 < engine.stats.prompt_tokens - 265 < 64


@pytest.mark.parametrize("kind", KINDS)
def test_soak(fast_backend, make_engine, free_drafts, kind):
    """500 requests, of a few conversations that are cut at many places."""
    model, rng = shared_model(KINDS[kind]), random.Random(kind)
    texts = [make_prompt(24) + make_prompt(26, seed) for seed in range(3)]
    prompts = [text[:length] for text in texts for length in (1, 9, 27, 38, 50)]
    expected = [greedy(model, prompt, 24) for prompt in prompts]
    budget = bytes_for(model, 64) * (2 if kind == "windowed" else 3)  # windows give blocks back
    # With no limit on a chunk's time, a kernel that compiles meanwhile changes no count below.
    limits = {"max_bytes": budget, "block_size": 2, "prefill_step_size": 64, "chunk_seconds": 3600}
    engine = make_engine(model, speculate="ngram", **limits)
    requests, updates, cancelled = {}, [], set()
    while len(requests) < 500 or engine.has_work:
        while len(requests) < 500 and engine.stats.waiting < 6:
            number, count = rng.randrange(len(prompts)), rng.choice([1, 2, 3, 5, 24])
            requests[engine.add(prompts[number], max_tokens=count)] = expected[number][:count]
        victim = rng.choice(list(requests)[-12:])
        if rng.random() < 0.2 and not victim.is_finished:
            engine.cancel(victim)
            cancelled.add(victim)
        new = engine.step()
        assert not any(update.request in cancelled for update in new)
        assert engine.manager.reserved_bytes <= budget
        updates += new
    replies = {request: [] for request in requests}
    for update in updates:
        replies[update.request] += update.tokens
    for request, tokens in requests.items():
        assert replies[request] == tokens[: len(replies[request]) if request in cancelled else None]
    assert engine.stats.preemptions >= 10 and len(cancelled) > 20
    assert_no_leak(engine)


def test_limits_on_idle_prefixes(make_engine):
    model, prompts = shared_model("llama"), [make_prompt(30, seed) for seed in range(5)]
    engine = make_engine(model, max_prefixes=2)
    engine.generate(prompts, max_tokens=2)
    assert len(engine.prefixes) == 2
    engine = make_engine(model, max_idle_bytes=bytes_for(model, 100))
    engine.generate(prompts, max_tokens=2)
    assert len(engine.prefixes) == 3
    engine.prefixes.clear()
    engine.rest()
    assert engine.manager.reserved_bytes == 0


def test_the_default_budget_leaves_room_for_activations(fast_backend, make_engine, monkeypatch):
    model, free = make_model(intermediate_size=4096), 24 * 2**20
    monkeypatch.setattr(startup, "default_budget", lambda: free)
    engine = make_engine(model, draft_model=make_model(num_hidden_layers=1))
    budgets = [each.handle.manager.max_bytes for each in engine._models]
    assert budgets[0] == pytest.approx(2 * budgets[1], abs=2)
    before = memory_baseline()
    reply(engine, make_prompt(2048), max_tokens=1)  # in one chunk, it would take 100 MB
    assert free // 2 <= sum(budgets) <= free - (mx.get_peak_memory() - before) / 2


@pytest.mark.parametrize("has_draft", [False, True])
def test_a_chunk_leaves_no_activations_to_the_next(fast_backend, make_engine, has_draft):
    model = make_model(intermediate_size=4096)
    engine = make_engine(model, draft_model=model if has_draft else None, prefill_step_size=32)
    engine.add(make_prompt(1024), max_tokens=1)
    for _ in range(30):
        engine.step()
        held = mx.get_active_memory()
        mx.synchronize()
        assert held - mx.get_active_memory() < 32 * 4096 * mx.float32.size
    assert engine.stats.prompt_tokens == 30 * 32


def test_memory_that_is_freed_meanwhile_hides_no_activations(
    fast_backend, make_engine, monkeypatch
):
    model, free = make_model(intermediate_size=4096), 24 * 2**20
    monkeypatch.setattr(startup, "default_budget", lambda: free)
    mx.eval(garbage := [mx.zeros(free, mx.uint8)])
    reset = mx.reset_peak_memory
    monkeypatch.setattr(mx, "reset_peak_memory", lambda: (garbage.clear(), reset()))
    # Even the shortest chunk has 128 tokens, and each needs two rows of the feed-forward layer.
    assert free - make_engine(model).manager.max_bytes >= 128 * 2 * 4096 * mx.float32.size
    assert not garbage


def test_a_dropped_engine_frees_its_memory():
    engine = lm.Engine(shared_model("llama"), None, warm_up=False)
    reply(engine, make_prompt(300), max_tokens=2)
    gc.disable()
    try:
        before, reserved = memory_baseline(), engine.manager.reserved_bytes
        del engine
        assert before - mx.get_active_memory() >= reserved
    finally:
        gc.enable()
