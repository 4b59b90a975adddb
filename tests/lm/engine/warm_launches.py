"""Logs the launches of an engine's start, and then those of varied requests.

Empty kernels run in the simulator. It is a program of its own because a process keeps its kernels.
"""

import random
import sys

import mlx.core as mx
from lm_support import make_model, make_prompt
from support import ROOT

from mlx_paged import lm
from mlx_paged._toolchain.apple_registers.dry_run import empty_the_kernels
from mlx_paged.lm._engine import depth, sampling

MARK = "The engine has started."

if __name__ == "__main__":
    mx.set_default_device(mx.cpu)
    mx.disable_compile()
    empty_the_kernels(ROOT / "metal")
    rng = random.Random(0)
    # Empty kernels give no logits, so the tokens and the depths are made up.
    sampling.Draws.read = lambda _, rows: [(rng.randrange(3), 0.0, []) for _ in rows]
    depth.Depth.choose = lambda *_: rng.randrange(9)
    family, heads, kv_heads, stored = sys.argv[1:]
    sizes = {"num_attention_heads": int(heads), "num_key_value_heads": int(kv_heads)}
    model = make_model(family, head_dim=64, hidden_size=8, **sizes)
    model.set_dtype(mx.bfloat16)
    engine = lm.Engine(model, None, speculate="ngram", kv_cache_dtype=stored)
    print(MARK, file=sys.stderr, flush=True)
    common = make_prompt(600)
    for seed in range(24):
        lengths = [rng.choice([1, 2, 7, 12, 30, 50, 100, 200, 700]) for _ in range(3)]
        prompts = [
            common * (seed % 3 == 0) + make_prompt(rng.choice(lengths), 99 * seed + row)
            for row in range(rng.choice([1, 1, 2, 5]))
        ]
        engine.generate(prompts, max_tokens=14)
    engine.generate([make_prompt(500, row) for row in range(16)], max_tokens=20)
    engine.generate([common[:300]], max_tokens=2)  # a hit that ends inside a prefix
    engine.generate([make_prompt(9000)], max_tokens=20)
