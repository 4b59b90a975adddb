"""How far each cache format moves a real model's predictions, on texts that come with Python."""

import argparse
import contextlib
import functools
import platform
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, get_args

import mlx.core as mx
import mlx_lm
from mlx_lm.models.cache import QuantizedKVCache, make_prompt_cache

from mlx_paged import lm
from mlx_paged._base.options import PoolDtype

from ..harness import Target, header, print_targets, row

STOCK_BITS = {"mlx-lm-8": 8, "mlx-lm-4": 4}
CACHES = [*get_args(PoolDtype), *STOCK_BITS]
MOST_KL = {"int4": 0.007, "k8v4": 0.0015}
CHUNK = 512

PHRASES = {
    "lighthouse": "violet anchor seven",
    "bakery": "copper meadow nine",
    "library": "silent walnut four",
    "harbour": "amber falcon two",
    "garden": "frozen candle eight",
    "museum": "hollow maple five",
    "station": "purple river three",
    "theatre": "golden spider six",
}


def read_texts(path: Path | None) -> dict[str, str]:
    if path:
        return {path.name: path.read_text(encoding="utf-8-sig")}
    code = Path(argparse.__file__)
    return {
        "Licence": code.with_name("LICENSE.txt").read_text(encoding="utf-8"),
        "Manual": topics["specialnames"],
        "Code": code.read_text(encoding="utf-8"),
    }


def divergence(exact: mx.array, logits: mx.array) -> mx.array:
    """KL of each position's prediction from the exact one, in nats."""
    p, q = (x - mx.logsumexp(x, axis=-1, keepdims=True) for x in (exact, logits))
    return (mx.exp(p) * (p - q)).sum(axis=-1)


def logits_of(model: Any, name: Any, tokens: list[int], first: int = 0) -> mx.array:
    """From position `first` on, with the cache of that name. None is mlx-lm's own, unquantised."""
    is_ours = name in get_args(PoolDtype)
    with lm.install(model, kv_cache_dtype=name) if is_ours else contextlib.nullcontext():
        cache = make_prompt_cache(model)
        if name in STOCK_BITS:
            cache = [QuantizedKVCache(group_size=64, bits=STOCK_BITS[name]) for _ in cache]
        chunks = []
        for start in range(0, len(tokens), CHUNK):
            logits = model(mx.array([tokens[start : start + CHUNK]]), cache=cache)[0]
            if start + CHUNK > first:
                chunks.append(logits[max(first - start, 0) :])
            mx.eval(chunks, [layer.state for layer in cache])
    return mx.concatenate(chunks)


def compare_predictions(model: Any, texts: dict[str, list[int]], caches: list[str]) -> list[Target]:
    exact = [logits_of(model, None, tokens) for tokens in texts.values()]
    header("Cache", *(f"KL, {name}" for name in texts), "Mean", "Worst token", "Same top token")
    targets = []
    for name in caches:
        kls, same = [], []
        for tokens, right in zip(texts.values(), exact, strict=True):
            logits = logits_of(model, name, tokens)
            kls.append(divergence(right, logits))
            same.append(logits.argmax(-1) == right.argmax(-1))
            mx.eval(kls, same)
        every = mx.concatenate(kls)
        means = [f"{kl.mean().item():.5f}" for kl in (*kls, every)]
        row(name, *means, f"{every.max().item():.3f}", f"{mx.concatenate(same).mean().item():.1%}")
        if name in MOST_KL:
            mean = float(every.mean()) * 1e3
            targets.append(Target(f"Mean KL of {name}, x 1,000", mean, most=MOST_KL[name] * 1e3))
    return targets


def find_phrases(model: Any, tokenizer: Any, filler: list[int], caches: list[str]) -> None:
    """Each phrase is planted at another depth of one prompt, and asked for after it."""
    encode = functools.partial(tokenizer.encode, add_special_tokens=False)
    tokens, length = [], len(filler) // (len(PHRASES) + 1)
    for number, (place, phrase) in enumerate(PHRASES.items()):
        tokens += filler[number * length :][:length]
        tokens += encode(f"\n\nThe password of the {place} is: {phrase}.\n\n")
    tokens += filler[-length:]
    first, answers = len(tokens), []
    for place, phrase in PHRASES.items():
        tokens += encode(f"\n\nThe password of the {place} is:")
        answers.append((len(tokens) - 1 - first, mx.array(encode(f" {phrase}"))))
        tokens += encode(f" {phrase}.")
    header(f"Cache, {first} tokens", "Phrases that greedy decoding finds", "Their mean logprob")
    for name in caches:
        logits = logits_of(model, name, tokens, first)
        logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
        found, total = 0, 0.0
        for start, answer in answers:
            own = logprobs[start : start + len(answer)]
            found += bool(mx.array_equal(own.argmax(-1), answer))
            total += float(mx.take_along_axis(own, answer[:, None], axis=1).sum())
        row(name, f"{found} of {len(answers)}", f"{total / len(answers):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to read instead")
    parser.add_argument("--tokens", type=int, default=2048, help="of each text; 0 skips them")
    parser.add_argument("--filler-tokens", type=int, default=4096, help="around the phrases, or 0")
    parser.add_argument("--caches", nargs="+", choices=CACHES, default=CACHES)
    args = parser.parse_args()

    model, tokenizer = mlx_lm.load(args.model)
    model.set_dtype(mx.float32)
    texts = {n: tokenizer.encode(text, verbose=False) for n, text in read_texts(args.text).items()}
    print(f"{args.model} in float32, texts of Python {platform.python_version()}")
    if args.tokens:
        starts = {name: tokens[: args.tokens] for name, tokens in texts.items()}
        print_targets(compare_predictions(model, starts, args.caches))
    if args.filler_tokens:
        filler = [token for tokens in texts.values() for token in tokens][: args.filler_tokens]
        find_phrases(model, tokenizer, filler, args.caches)


if __name__ == "__main__":
    main()
