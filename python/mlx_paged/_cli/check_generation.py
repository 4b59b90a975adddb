"""The last item of `mlx-paged check`: the engine runs a tiny random model."""

from typing import Any

import mlx.core as mx
import numpy as np

from .._base.host import on_host

# The prompts take the staged kernel, and the replies run on into another block.
_PROMPTS, _PROMPT_TOKENS, _REPLY_TOKENS = 2, 28, 8
_VOCABULARY = 128
# Of a log probability. Some GPUs round the model's float32 products to 10 bits.
_TOLERANCE = 0.02


def sharp_llama(factor: float, **sizes: int) -> Any:
    """Two random layers, whose attention is made sharp and strong so that a wrong one shows."""
    from mlx_lm.models import llama

    mx.random.seed(0)
    model = llama.Model(
        llama.ModelArgs(
            "llama", num_hidden_layers=2, rms_norm_eps=1e-5, tie_word_embeddings=False, **sizes
        )
    )
    for layer in model.layers:
        layer.self_attn.q_proj.weight *= factor
        layer.self_attn.o_proj.weight *= factor
    return model


def generate() -> None:
    """Raises AssertionError unless mlx-lm's own attention finds the same log probabilities."""
    # First, since it says what is wrong with the mlx-lm that is installed.
    from .. import lm  # isort: skip

    sizes = {"hidden_size": 128, "intermediate_size": 64, "vocab_size": _VOCABULARY}
    model = sharp_llama(4, num_attention_heads=2, **sizes)
    prompts = np.random.default_rng(0).integers(_VOCABULARY, size=(_PROMPTS, _PROMPT_TOKENS))

    with lm.Engine(model, None, warm_up=False) as engine:
        if engine.handle.stock_layers:
            raise AssertionError(f"not all layers are paged: {engine.handle.stock_layers}")
        replies = engine.generate(prompts.tolist(), max_tokens=_REPLY_TOKENS)
    for prompt, reply in zip(prompts.tolist(), replies, strict=True):
        if reply.error:
            raise reply.error
        logits = model(mx.array([prompt + reply.tokens]))[0, _PROMPT_TOKENS - 1 : -1]
        expected = on_host(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
        # A near tie may go either way, so the drawn token need only be as likely as the best.
        for wanted in (expected[range(_REPLY_TOKENS), reply.tokens], expected.max(axis=-1)):
            np.testing.assert_allclose(reply.logprobs, wanted, rtol=0, atol=_TOLERANCE)
