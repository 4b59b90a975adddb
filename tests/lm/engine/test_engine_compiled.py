"""Decode passes that replay a trace give what the model's own Python gives."""

import gc
import logging
import weakref

import mlx.core as mx
import numpy as np
import pytest
from engine_support import (
    KINDS,
    assert_no_leak,
    drain,
    greedy,
    record_passes,
    reply,
    shared_model,
    tokens_of,
)
from lm_support import make_model, make_prompt
from support import memory_baseline

from mlx_paged import lm


def decodes(passes):
    return [rows for rows, width in passes if width == 1]


@pytest.mark.parametrize(
    ("kind", "stored"), [*((kind, "auto") for kind in KINDS), ("dense", "int8")]
)
def test_replies_are_the_same(fast_backend, make_engine, compiling, monkeypatch, kind, stored):
    """The longest outgrows the padding of its table, and the pools grow on the way."""
    monkeypatch.setattr("mlx_paged.lm._engine.paged_model._MIN_GROWTH", 16)
    model, requests = shared_model(KINDS[kind]), [(50, 30), (1, 12), (9, 20)]

    def replies():
        engine = make_engine(model, kv_cache_dtype=stored, block_size=4)
        passes = record_passes(monkeypatch, model)
        added = [engine.add(make_prompt(n, n), max_tokens=count) for n, count in requests]
        updates = drain(engine)
        assert_no_leak(engine)
        logprobs = [p for request in added for u in updates[request] for p in u.logprobs]
        return [tokens_of(updates[request]) for request in added], logprobs, len(decodes(passes))

    with monkeypatch.context() as patch:
        patch.setattr("mlx_paged.lm._engine.compiled.pays", lambda: False)
        expected, expected_logprobs, all_passes = replies()
    with compiling(passes=1):
        tokens, logprobs, passes_in_python = replies()
    assert tokens == expected
    np.testing.assert_allclose(logprobs, expected_logprobs, atol=1e-4)
    assert passes_in_python < all_passes / 2


def test_only_a_batch_that_lasts_is_compiled(make_engine, compiling, monkeypatch):
    """A trace that exists already changes nothing in that, so equal requests round alike."""
    model = shared_model("llama")
    with compiling(passes=3):
        engine, passes = make_engine(model), record_passes(monkeypatch, model)
        reply(engine, make_prompt(5), max_tokens=10)
        assert decodes(passes) == [1] * 4  # the last is the trace
        passes.clear()
        reply(engine, make_prompt(5), max_tokens=10)
        assert decodes(passes) == [1] * 3


def test_a_shared_prefix_is_still_read_once(make_engine, compiling, calls):
    model, prefix = shared_model("llama"), make_prompt(530)
    prompts = [[*prefix, 1], [*prefix, 2]]
    with compiling():
        completions = make_engine(model).generate(prompts, max_tokens=3)
    assert calls["attend_shared_prefix"]
    assert [c.tokens for c in completions] == [greedy(model, prompt, 3) for prompt in prompts]


@pytest.mark.parametrize(
    "look", [lambda cache: mx.array(cache.offset).tolist(), lambda cache: cache.size()]
)
def test_a_model_that_reads_its_position_runs_as_it_is(
    make_engine, compiling, monkeypatch, caplog, look
):
    model, prompt, seen = shared_model("llama"), make_prompt(5), []
    expected, call = greedy(model, prompt, 4), type(model).__call__

    def looking(self, tokens, cache):
        seen.append(look(cache[0]))
        return call(self, tokens, cache)

    with compiling(), caplog.at_level(logging.INFO):
        engine = make_engine(model)
        monkeypatch.setattr(type(model), "__call__", looking)
        assert reply(engine, prompt, max_tokens=4).tokens == expected
    assert len(seen) == 5  # the prompt, and each token
    assert caplog.text.count("cannot be compiled") == 1


def test_an_interrupted_trace_is_made_again(make_engine, compiling, monkeypatch):
    model, prompt, interrupts = shared_model("falcon_h1"), make_prompt(5), [KeyboardInterrupt]
    expected = greedy(model, prompt, 6)

    def interrupt(tokens):
        if tokens.shape[1] == 1 and interrupts:
            raise interrupts.pop()

    with compiling():
        engine = make_engine(model)
        record_passes(monkeypatch, model, interrupt)
        request = engine.add(prompt, max_tokens=6)
        with pytest.raises(KeyboardInterrupt):
            drain(engine)
        assert tokens_of(drain(engine)[request]) == expected


def test_a_trace_that_cannot_be_evaluated_is_given_up(make_engine, compiling, monkeypatch):
    model, prompt = shared_model("llama"), make_prompt(5)

    def refuse(*_):
        raise RuntimeError("Failed to compile.")

    with compiling(passes=2):
        engine = make_engine(model)
        # It stands for a failure that comes only after the trace, and in each replay.
        monkeypatch.setattr(engine._models[0].runner.compiled, "decode", refuse)
        assert reply(engine, prompt, max_tokens=9).tokens == greedy(model, prompt, 9)


def test_no_trace_outlasts_the_prefixes(make_engine, compiling):
    model, other, prompt = make_model(), make_model(seed=1), make_prompt(5)
    with compiling(passes=1):
        engine = make_engine(model)
        before = reply(engine, prompt, max_tokens=6).tokens
        model.update(other.parameters())
        engine.prefixes.clear()
        assert reply(engine, prompt, max_tokens=6).tokens == greedy(other, prompt, 6) != before


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_traces_hold_no_cache(fast_backend, compiling, kind):
    model = shared_model(KINDS[kind])

    def serve():
        with lm.Engine(model, None, warm_up=False) as engine:
            reply(engine, make_prompt(5), max_tokens=6)
            assert_no_leak(engine)
            engine.rest()
            mx.synchronize()
            return weakref.ref(engine.manager), mx.get_active_memory()

    with compiling():
        mx.eval(model.parameters())
        before = memory_baseline()
        manager, at_rest = serve()
    assert at_rest - before < 4096
    gc.collect()
    assert manager() is None
