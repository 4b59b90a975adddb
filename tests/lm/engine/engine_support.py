"""References for the engine's replies, and ways to drive it."""

import collections
import functools

import mlx.core as mx
import numpy as np
from lm_support import alone, make_model

KINDS = {
    "dense": "llama",
    "windowed": "gemma3_text",
    "hybrid": "falcon_h1",
    "latent": "deepseek_v3",
}

# Tests that share these must not change them.
shared_model = functools.cache(make_model)


def greedy(model, prompt, count, **options):
    """By mlx-lm's own generator, on its own caches."""
    return alone(model, prompt, count, **options).argmax(axis=1).tolist()


def drain(engine, steps=None):
    """Each request's updates, from stepping so often or until nothing is left."""
    updates = collections.defaultdict(list)
    while engine.has_work and steps != 0:
        steps = steps and steps - 1
        for update in engine.step():
            updates[update.request].append(update)
    return updates


def tokens_of(updates):
    return [token for update in updates for token in update.tokens]


def reply(engine, prompt, **options):
    (completion,) = engine.generate([prompt], **options)
    assert completion.error is None
    return completion


def assert_no_leak(engine):
    assert engine.manager.used_bytes == engine.manager.usage.idle_bytes
    engine.prefixes.clear()
    assert engine.manager.used_bytes == 0


def bytes_for(model, tokens):
    """A budget in which a sequence of so many tokens fits."""
    from mlx_paged import lm

    with lm.Engine(model, None, max_bytes=2**30, warm_up=False) as engine:
        return engine.manager.max_growth(0, tokens, 16)


def record_passes(monkeypatch, model, check=lambda tokens: None):
    """The shape of each forward pass from now on. `check` sees its tokens first."""
    shapes, call = [], type(model).__call__

    def recording(self, tokens, *args, **kwargs):
        if self.layers[0] is model.layers[0]:
            shapes.append(tokens.shape)
            check(tokens)
        return call(self, tokens, *args, **kwargs)

    monkeypatch.setattr(type(model), "__call__", functools.wraps(call)(recording))
    return shapes


def logprobs_after(model, tokens):
    logits = np.array(model(mx.array([tokens]))[0], np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
