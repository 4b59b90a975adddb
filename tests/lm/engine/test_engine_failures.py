"""Bad requests are refused, and a request that fails does so alone."""

import concurrent.futures
import copy
import sys

import mlx.core as mx
import numpy as np
import pytest
from engine_support import (
    assert_no_leak,
    drain,
    greedy,
    record_passes,
    reply,
    shared_model,
    tokens_of,
)
from lm_support import make_model, make_prompt

import mlx_paged as mp
from mlx_paged import lm
from mlx_paged.lm._engine import sampling


def failing_at(call, result):
    calls = []

    def function(*args):
        calls.append(1)
        if len(calls) == call:
            raise ZeroDivisionError
        return result(*args)

    return function


class Constraint:
    def __init__(self, allowed=lambda: np.full(4, -1, np.int32), accept=lambda token: None):
        self.allowed, self.accept = allowed, accept


CULPRITS = {
    "sampler": lambda: {"sampler": failing_at(3, lambda x: x.argmax(-1))},
    "sampler's shape": lambda: {"sampler": lambda x: x},
    "processor": lambda: {"logits_processors": [failing_at(3, lambda _, x: x)]},
    "processor's result": lambda: {"logits_processors": [lambda *_: None]},
    "NaN": lambda: {"logits_processors": [lambda _, x: x * np.nan]},
    "no token allowed": lambda: {"constraint": lambda: Constraint(lambda: np.int32([0, 0, 0, 2]))},
    "accept": lambda: {"constraint": lambda: Constraint(accept=failing_at(2, lambda _: None))},
    "embeddings' size": lambda: {"input_embeddings": mx.zeros((7, 5))},
    "infinite embeddings": lambda: {"input_embeddings": mx.full((7, 32), mx.inf)},
    "embedding function": lambda: {"input_embeddings": lambda _: 3, "cache_keys": [-1] * 7},
}


def run_beside(engine, model, culprit, **options):
    """The culprit's last update. The requests around it must be unharmed."""
    prompts = [make_prompt(7, 1), make_prompt(20)]
    first = engine.add(prompts[0], max_tokens=8)
    bad = engine.add(culprit, max_tokens=8, **options)
    last = engine.add(prompts[1], max_tokens=8)
    updates = drain(engine)
    for request, prompt in zip((first, last), prompts, strict=True):
        assert tokens_of(updates[request]) == greedy(model, prompt, 8)
    assert reply(engine, prompts[1], max_tokens=8).tokens == tokens_of(updates[last])
    assert_no_leak(engine)
    return updates[bad][-1]


@pytest.mark.parametrize("family", ["llama", "lfm2"])
@pytest.mark.parametrize("name", CULPRITS)
def test_a_callers_mistake(make_engine, family, name):
    model = shared_model(family)
    update = run_beside(make_engine(model), model, make_prompt(7), **CULPRITS[name]())
    assert update.finish_reason == "error" and isinstance(update.error, Exception)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
@pytest.mark.parametrize("place", [2, 6], ids=["in a chunk", "in a decode"])
def test_a_pass_that_raises(make_engine, monkeypatch, family, place):
    model, culprit = shared_model(family), make_prompt(7)
    used = {t for p in (make_prompt(7, 1), make_prompt(20)) for t in p + greedy(model, p, 8)}
    culprit[place] = poison = min(set(range(97)) - used - set(culprit))
    engine, seen = make_engine(model), []
    record_passes(monkeypatch, model, seen.append)
    last_layer = type(model.layers[-1])
    call = last_layer.__call__

    def poisoned(self, *args, **kwargs):  # after the other layers have changed their caches
        if self is model.layers[-1] and (seen[-1] == poison).any():
            raise ZeroDivisionError
        return call(self, *args, **kwargs)

    monkeypatch.setattr(last_layer, "__call__", poisoned)
    assert isinstance(run_beside(engine, model, culprit).error, ZeroDivisionError)


@pytest.mark.parametrize("options", [{}, {"presence_penalty": 1e-9}], ids=["late", "early"])
def test_a_failure_of_the_device_that_does_not_recur(make_engine, monkeypatch, options):
    model = shared_model("lfm2")
    monkeypatch.setattr(sampling.Draws, "read", failing_at(3, sampling.Draws.read))
    assert (
        run_beside(make_engine(model), model, make_prompt(7), **options).finish_reason == "length"
    )


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_ctrl_c_anywhere_in_a_step(make_engine, family):
    model, prompts = shared_model(family), [make_prompt(12), make_prompt(3)]
    expected, engine = [greedy(model, p, 3) for p in prompts], make_engine(model, max_prefixes=2)
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        if "_engine" not in frame.f_code.co_filename:
            return None
        if event == "line" and (lines := lines - 1) == 0:
            raise KeyboardInterrupt
        return trace

    for lines in range(1, 2000, 13):  # noqa: B007
        sys.settrace(trace)
        try:
            engine.generate(prompts, max_tokens=3)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        assert [each.tokens for each in engine.generate(prompts, max_tokens=3)] == expected
        assert not engine.has_work
        assert_no_leak(engine)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "prompt is empty"),
        ([1, 97], {}, "has token 97"),
        ([-1], {}, "has token -1"),
        ([1.0], {}, "list of integers, but has a float"),
        (5, {}, "list of integers, but is int"),
        ("text", {}, "needs a tokenizer"),
        ([1], {"max_tokens": 0}, "max_tokens must be an int of at least 1"),
        ([1], {"temp": 1}, "no option temp"),
        ([1], {"temperature": float("nan")}, "temperature must be a number"),
        ([1], {"top_p": 1.5}, "top_p must be a number from 0 to 1"),
        ([1], {"seed": 0.5}, "seed must be an int"),
        ([1], {"logit_bias": {97: 1}}, "logit_bias has token 97"),
        ([1], {"logit_bias": {1: float("inf")}}, "logit_bias must be a number"),
        ([1], {"stop": [1]}, "list of strings"),
        ([1], {"sampler": 1}, "must be a function"),
        ([1], {"input_embeddings": mx.zeros((2, 32))}, r"must be \[1, D\]"),
        ([1], {"input_embeddings": print}, "needs cache_keys"),
        ([1], {"cache_keys": [1, 2]}, "prompt's length"),
    ],
)
def test_a_bad_request(make_engine, prompt, options, message):
    engine = make_engine(shared_model("llama"))
    with pytest.raises((ValueError, TypeError), match=rf"^\[lm.Engine\] .*{message}"):
        engine.generate([[2], prompt], **options) if not options else engine.add(prompt, **options)
    assert not engine.has_work


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculate": "yes"}, "speculate must be 'ngram'"),
        ({"speculate": "ngram", "draft_model": 1}, "but both are given"),
        ({"draft_model": "name"}, "draft_model must be a model"),
        ({"kv_cache_dtype": "int3"}, "int3"),
        ({"max_bytes": 0}, "max_bytes must be"),
        ({"max_running": 0}, "max_running must be"),
        ({"cache_dir_bytes": 5}, "needs a cache_dir"),
        ({"chunk_seconds": -1}, "chunk_seconds must be"),
    ],
)
def test_a_bad_engine(options, message):
    with pytest.raises((ValueError, TypeError), match=rf"^\[lm.Engine\] .*{message}"):
        lm.Engine(make_model(), None, **options)


def test_the_life_of_a_request(make_engine):
    model, prompt = shared_model("llama"), make_prompt(5)
    engine, other = make_engine(model), make_engine(model)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        request = pool.submit(engine.prepare, np.array(prompt), max_tokens=9, top_p=None).result()
    with pytest.raises(ValueError, match="not from this engine"):
        other.add(request)
    engine.add(request)
    with pytest.raises(ValueError, match="added already"):
        engine.add(request)
    reply(engine, [1, 2], max_tokens=4)  # it must not swallow the other's updates
    assert tokens_of(drain(engine)[request]) == greedy(model, prompt, 9)
    engine.cancel(request)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(engine)
    engine.close()
    with pytest.raises(ValueError, match="closed"):
        engine.add(prompt)


def test_embeddings_that_failed_to_evaluate_get_no_second_try(make_engine):
    model = shared_model("llama")
    with mx.stream(mx.cpu):
        rows = mx.nan_to_num(mx.linalg.inv(mx.zeros((32, 32))))[:7]
    options = {"input_embeddings": lambda at: rows[at:], "cache_keys": [-1] * 7}
    update = run_beside(make_engine(model), model, make_prompt(7), **options)
    assert update.finish_reason == "error" and "inv" in str(update.error).lower()


def test_a_shared_sampler_fails_one_request(make_engine):
    engine, sampler = make_engine(shared_model("llama")), failing_at(3, lambda x: x.argmax(-1))
    replies = engine.generate([make_prompt(5), make_prompt(6)], max_tokens=4, sampler=sampler)
    assert sorted(each.finish_reason for each in replies) == ["error", "length"]


def test_after_a_failure_of_the_device_no_cache_is_trusted(make_engine, monkeypatch):
    model, prompt = shared_model("llama"), make_prompt(20)
    engine = make_engine(model)
    reply(engine, make_prompt(40), max_tokens=1)
    running = engine.add(prompt, max_tokens=8)
    updates, errors = drain(engine, 3)[running], [RuntimeError("The command buffer failed.")]

    def check(tokens):
        if tokens.shape[1] > 1 and errors:
            raise errors.pop()

    record_passes(monkeypatch, model, check)
    engine.add(make_prompt(9), max_tokens=1)
    updates += drain(engine, 1)[running]
    assert engine.manager.used_bytes == 0
    assert tokens_of(updates + drain(engine)[running]) == greedy(model, prompt, 8)


def test_a_budget_that_others_hold(install):
    model = make_model()
    handle = install(model, max_bytes=4 * 4096)
    held = handle.manager.new_sequence()
    handle.manager.append([held], 64)
    with lm.Engine(model, None, warm_up=False) as engine:
        (completion,) = engine.generate([make_prompt(5)])
    assert isinstance(completion.error, mp.OutOfBlocksError)
