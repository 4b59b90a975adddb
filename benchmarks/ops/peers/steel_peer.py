"""MLX's Metal prefill kernel on CUDA."""

import struct
import tempfile
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_paged._toolchain import translate

from ...harness import HEAD_DIM, HEADS, KV_HEADS, SCALE, Layer
from . import metal_peers

STEEL = f"{metal_peers.KERNELS}/steel"
# Headers that the kernel includes and hardly uses, with what stands in for them.
OVERLAY = {
    "attn/attn.h": "".join(f'#include "{STEEL}/attn/{n}.h"\n' for n in ("loader", "mma", "params")),
    "attn/transforms.h": "template <typename, typename> struct TransformNone;",
    "utils/type_traits.h": "template <typename> using pointer_element_t = bfloat;",
}

# MLX's choices at this head size.
QUERIES, KEYS, SIMDGROUPS = 32, 16, 4
ALIGNED_AND_CAUSAL = (200, 201, 301)

ENTRY = f"""
extern "C" __global__ __launch_bounds__({SIMDGROUPS * 32}) void entry(
    const bfloat* q, const bfloat* k, const bfloat* v, const AttnParams* params, bfloat* out) {{
  attention<bfloat, {QUERIES}, {KEYS}, {HEAD_DIM}, {HEAD_DIM}, {SIMDGROUPS}, 1, float, float>(
      q, k, v, out, params, nullptr, nullptr, nullptr, nullptr);
}}
"""


def build(architecture: int) -> bytes:
    with tempfile.TemporaryDirectory() as overlay:
        for name, text in OVERLAY.items():
            Path(overlay, STEEL, name).parent.mkdir(parents=True, exist_ok=True)
            Path(overlay, STEEL, name).write_text(text)
        header = f"{STEEL}/attn/kernels/steel_attention.h"
        source = translate.flatten(header, [Path(overlay), metal_peers.INCLUDE])
    return metal_peers.build(source, dict.fromkeys(ALIGNED_AND_CAUSAL, 1), ENTRY, architecture)


def steel_attention(q: mx.array, caches: list[tuple[mx.array, mx.array]]) -> Layer:
    """Causal attention of `[1, H, tokens, D]` in bfloat16."""
    cubin = build(metal_peers.gpu_architecture())
    tokens = q.shape[2]
    tiles = (tokens // QUERIES, tokens // KEYS)
    strides = (0, tokens * HEAD_DIM, HEAD_DIM)
    sizes = (1, HEADS, HEAD_DIM, tokens, tokens, HEADS // KV_HEADS)
    packed = struct.pack("6if7i12q", *sizes, SCALE, *tiles, *tiles, 0, 0, 0, *strides * 4)
    params = mx.array(np.frombuffer(packed, np.uint8))

    def layer(q: mx.array, call: int) -> mx.array:
        (out,) = mx.fast.precompiled_cuda_kernel(
            name="entry",
            compiled_source=cubin,
            inputs=[q, *caches[call % len(caches)], params],
            output_shapes=[q.shape],
            output_dtypes=[q.dtype],
            scalars=[],
            grid=(tiles[0] * SIMDGROUPS * 32, HEADS, 1),
            threadgroup=(SIMDGROUPS * 32, 1, 1),
        )
        return out

    return layer
