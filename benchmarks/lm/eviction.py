"""How far eviction moves a real model's predictions, on texts that come with Python.

The model reads a prompt, and then the text that follows it, a few tokens a step. Its predictions of
that text are compared with those from a full cache.
"""

import argparse
import platform
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx_lm.models.cache import make_prompt_cache

import mlx_paged as mp
from mlx_paged import lm

from ..harness import header, row
from .quality import divergence, read_texts

STEP = 8  # tokens; far fewer than lie between two evictions, and quicker than one at a time


def later_logits(
    model: Any, tokens: mx.array, prompt: int, chunk: int, eviction: mp.Eviction | None
) -> mx.array:
    with lm.install(model, eviction=eviction):
        cache = make_prompt_cache(model)
        for start in range(0, prompt, chunk):
            model(tokens[None, start : min(start + chunk, prompt)], cache=cache)
            mx.eval([layer.state for layer in cache])
        logits = []
        for start in range(prompt, len(tokens), STEP):
            logits.append(model(tokens[None, start : start + STEP], cache=cache)[0])
            mx.eval(logits[-1])
    return mx.concatenate(logits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to read instead")
    parser.add_argument("--prompt-tokens", type=int, default=2048)
    parser.add_argument("--later-tokens", type=int, default=256)
    parser.add_argument("--budget", type=int, help="default: a quarter of the prompt")
    parser.add_argument("--chunk", type=int, default=256, help="for the prompt in chunks")
    args = parser.parse_args()
    prompt, length = args.prompt_tokens, args.prompt_tokens + args.later_tokens
    budget = args.budget or prompt // 4

    model, tokenizer = mlx_lm.load(args.model)
    model.set_dtype(mx.float32)
    print(f"{args.model} in float32, texts of Python {platform.python_version()}")
    print(f"{prompt} tokens of prompt, then {args.later_tokens}, with a budget of {budget}")
    header("Text", "Prompt read", "KL by score", "KL first and recent", "Same top token")
    for name, text in read_texts(args.text).items():
        tokens = mx.array(tokenizer.encode(text, verbose=False)[:length])
        if len(tokens) < length:
            parser.error(f"{name} has {len(tokens)} tokens, but {length} are needed")
        exact = later_logits(model, tokens, prompt, prompt, None)
        for reading, chunk in (("whole", prompt), (f"in chunks of {args.chunk}", args.chunk)):
            policies = mp.Eviction(budget), mp.Eviction(budget, queries=0)
            results = [later_logits(model, tokens, prompt, chunk, each) for each in policies]
            kls = [f"{divergence(exact, logits).mean().item():.3f}" for logits in results]
            same = [f"{(x.argmax(-1) == exact.argmax(-1)).mean().item():.0%}" for x in results]
            row(name, reading, *kls, ", ".join(same))


if __name__ == "__main__":
    main()
