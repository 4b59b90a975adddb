"""The sweep's suites: plain decode; many rows or wide heads; latent, sparse and masked."""

from typing import Any

from mlx_paged._testing.cases import EIGHT_BIT, Case

from ..harness import ON_GPU

K = 1024

TENFOLD = {"base": Case(8, 2560), "context": Case(8, 25600), "batch": Case(80, 2560)}
DECODES = [
    *(Case(1, tokens) for tokens in (128, K, 8 * K, 32 * K, 128 * K)),
    *(Case(*shape) for shape in [(8, 512), (8, 8 * K), (8, 16 * K), (32, 128), (64, 2 * K)]),
    *(Case(256, tokens) for tokens in (128, K)),
    *TENFOLD.values(),
    *(Case(8, 16 * K, group) for group in (1, 2, 8, 16)),
    Case(1, 4 * K, group=1),
    Case(16, 16 * K, head_dim=64),
    Case(4, K, group=8, head_dim=64),
    Case(8, 8 * K, head_dim=256),
    Case(4, K, group=2, head_dim=256),
    *(Case(8, 16 * K, cache=cache) for cache in ("float16", "float32", *EIGHT_BIT)),
    *(Case(*shape, cache=x) for shape in [(8, 8 * K), (64, 2 * K)] for x in ("int8", "fp8")),
    *(Case(8, 16 * K, layout=layout) for layout in ("vLLM", "FlashAttention", "dense")),
]
# On a GPU, one launch and the most that a call makes. On a CPU, next to no arithmetic.
HOST_CASES = [Case(1, 128), Case(8, 512)] if ON_GPU else [Case(1, 16, group=1, head_dim=64)]


def shape(
    sequences: int, tokens: int, queries: int, heads: tuple[int, int, int], **fields: Any
) -> Case:
    """`heads` are the query heads, the KV heads and their size."""
    query_heads, kv_heads, size = heads
    group = query_heads // kv_heads
    return Case(sequences, tokens, group, size, kv_heads=kv_heads, queries=queries, **fields)


def prompt(tokens: int, heads: tuple[int, int, int] = (32, 8, 128), **fields: Any) -> Case:
    return shape(1, tokens, tokens, heads, **fields)


PROMPTS = [prompt(6000), prompt(6000, (64, 8, 64)), prompt(6000, (16, 2, 256))]
# The targets are set for these. The rest show whether they carry over.
CORE_SHAPES = [
    *PROMPTS,
    *(shape(1, 30000, queries, (32, 4, 128)) for queries in (512, 128)),
    *(case._replace(cache="int8") for case in PROMPTS),
    shape(12, 21000, 4, (16, 2, 256)),
    shape(12, 21000, 8, (32, 4, 128)),
    shape(3, 21000, 1, (32, 4, 512)),
    Case(1, 8 * K, queries=512, decodes=32),
]
# The one shape that peers/steel_peer.py is launched for.
STEEL_SHAPE = prompt(4 * K)
FURTHER_SHAPES = [
    prompt(K),
    prompt(2 * K),
    STEEL_SHAPE,
    prompt(4 * K, (32, 32, 128)),
    prompt(4 * K, (24, 4, 256)),
    Case(8, 3000, queries=3000, ragged=True),
    shape(1, 30000, 512, (64, 8, 64)),
    shape(1, 30000, 512, (16, 2, 256)),
    prompt(4 * K, (32, 4, 512)),
    prompt(6000, cache="fp8"),
    prompt(6000, layout="vLLM"),
    shape(6, 21000, 4, (24, 4, 256)),
    shape(12, 21000, 1, (16, 2, 256)),
    shape(6, 21000, 1, (24, 4, 256)),
    shape(1, 64 * K, 1, (32, 4, 512)),
    shape(16, 8 * K, 1, (16, 2, 512)),
    shape(1, 8 * K, 512, (16, 2, 256), decodes=32),
]
# A CPU would take minutes over those above.
CPU_SHAPES = [
    prompt(4 * K, cache="float32"),
    prompt(K),
    prompt(K, cache="int8"),
    shape(1, 8 * K, 128, (32, 4, 128)),
    shape(4, 4 * K, 4, (16, 2, 256)),
    shape(3, 4 * K, 1, (32, 4, 512)),
    Case(1, 2 * K, queries=128, decodes=8),
]


def latent(sequences: int, tokens: int, queries: int, heads: int, **fields: Any) -> Case:
    return shape(sequences, tokens, queries, (heads, 1, 576), latent_dims=512, **fields)


CORE_VARIANTS = [
    *(latent(24, 21000, 1, heads) for heads in (20, 128)),
    *(latent(sequences, 64 * K, 1, 128, selected=2 * K) for sequences in (1, 24)),
    Case(8, 64 * K, selected=2 * K),
    latent(1, 64 * K, 2 * K, 128, selected=2 * K),
    prompt(6000, mask="bool"),
]
FURTHER_VARIANTS = [
    *(latent(24, 21000, 1, heads) for heads in (16, 32, 64)),
    latent(1, 128 * K, 1, 20),
    latent(24, 21000, 1, 20, cache="int8"),
    latent(12, 21000, 4, 20),
    latent(1, 30000, 128, 20),
    latent(8, 64 * K, 1, 64, selected=2 * K),
    shape(1, 64 * K, 2 * K, (64, 4, 128), selected=2 * K),
    *(case._replace(mask="bool") for case in PROMPTS[1:]),
    shape(1, 30000, 512, (32, 4, 128), mask="bool"),
    prompt(6000, mask="float"),
    Case(8, 16 * K, mask="bool"),
]
CPU_VARIANTS = [
    latent(4, 4 * K, 1, 20),
    latent(4, 16 * K, 1, 20, selected=K),
    prompt(K, mask="bool"),
]

SUITES = {
    "decode": list(dict.fromkeys(map(Case.for_device, DECODES))),
    "shapes": CORE_SHAPES + FURTHER_SHAPES if ON_GPU else CPU_SHAPES,
    "variants": CORE_VARIANTS + FURTHER_VARIANTS if ON_GPU else CPU_VARIANTS,
}
