"""How far 8-bit caches move a real model's predictions, on the text of Python's own licence."""

import argparse
import sys
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx_lm.models.cache import QuantizedKVCache

from mlx_paged._base.options import PoolDtype

from ..harness import header, row

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
import decode_loop

LICENCE = Path(argparse.__file__).with_name("LICENSE.txt")


def paged_logits(model: Any, tokens: list[int], kv_cache_dtype: PoolDtype) -> mx.array:
    pools = decode_loop.make_pools(model, [tokens], 0, kv_cache_dtype)
    step = decode_loop.Step([decode_loop.Sequence(tokens, blocks=list(range(pools[0].num_blocks)))])
    return decode_loop.to_logits(model, decode_loop.hidden_states(model, pools, step))


def divergence(exact: mx.array, logits: mx.array) -> mx.array:
    """KL of each position's prediction from the exact one, in nats."""
    p, q = (x - mx.logsumexp(x, axis=-1, keepdims=True) for x in (exact, logits))
    return (mx.exp(p) * (p - q)).sum(axis=-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to read instead")
    parser.add_argument("--tokens", type=int, default=512)
    args = parser.parse_args()

    model, tokenizer = mlx_lm.load(args.model)
    model.set_dtype(mx.float32)
    tokens = tokenizer.encode((args.text or LICENCE).read_text(encoding="utf-8-sig"))[: args.tokens]
    exact = model(mx.array([tokens]))[0]

    their_cache = [QuantizedKVCache(group_size=64, bits=8) for _ in model.layers]
    results = {f"KVPool, {x}": paged_logits(model, tokens, x) for x in ("auto", "int8", "fp8")}
    results["mlx-lm, 8 bits in groups of 64"] = model(mx.array([tokens]), cache=their_cache)[0]

    print(f"{args.model} in float32, {len(tokens)} tokens")
    header("Cache", "Mean KL", "Worst KL", "Same top token")
    for name, logits in results.items():
        kl, same = divergence(exact, logits), (logits.argmax(-1) == exact.argmax(-1)).mean()
        row(name, f"{kl.mean().item():.5f}", f"{kl.max().item():.4f}", f"{same.item():.1%}")


if __name__ == "__main__":
    main()
