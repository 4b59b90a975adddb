"""Makes the tuned calls in the simulator, with an empty kernel in place of each real one.

That takes one compilation instead of hundreds. It is a program of its own because a process keeps
the kernels that it has loaded.
"""

import contextlib
import itertools

import mlx.core as mx
from support import DTYPES, ROOT, attend

import mlx_paged as mp
from mlx_paged._testing.families import FAMILIES
from mlx_paged._testing.problems import Problem, pack_keys, random_problem
from mlx_paged._toolchain.apple_registers.dry_run import empty_the_kernels

HEAD_SIZES = (64, 80, 96, 112, 128, 192, 256, 512)
BLOCK_SIZES = (8, 16, 32, None)


def call_the_matrix():
    for dtype, head_dim, block_size in itertools.product(DTYPES, HEAD_SIZES, BLOCK_SIZES):
        sizes = {"dtype": dtype, "head_dim": head_dim, "block_size": block_size, "kv_heads": 1}
        mx.eval(attend(random_problem([40, 9], [40, 1], **sizes)))
        q, k_cache, v_cache, *batch = random_problem([600], **sizes).arrays
        for heads in (1, 2, 4):
            out, lse = mp.paged_attention(q[:, :heads], k_cache, v_cache, *batch, return_lse=True)
            mx.eval(out, mp.paged_attention_scores(q[:, :heads], k_cache, *batch, lse))
            vllm = q[:, :heads], pack_keys(k_cache), v_cache.swapaxes(2, 3), *batch
            if block_size:
                mx.eval(mp.paged_attention_v1(*vllm), mp.paged_attention_v2(*vllm))


def call_the_families():
    Problem.compare = lambda _, *results: mx.eval(results)
    for name, family in FAMILIES.items():
        if "other sizes" not in name:
            with contextlib.suppress(AssertionError):  # empty kernels give wrong results
                family()


if __name__ == "__main__":
    mx.set_default_device(mx.cpu)
    empty_the_kernels(ROOT / "metal")
    call_the_matrix()
    call_the_families()
