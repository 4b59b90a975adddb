"""MLX's Metal decode kernels on CUDA, chosen and sized as MLX 0.32.5 does on a Max chip."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from mlx_paged._toolchain import translate

from ...harness import Layer
from . import metal_peers

LANES = 32
BLOCKS_CONSTANT = 26
# By query heads per KV head and head size: how many heads share a simdgroup's read of a key.
HEADS_PER_SIMDGROUP = {(8, 64): 8, (8, 128): 4, (12, 128): 4, (16, 128): 2}


class Launch(NamedTuple):
    """Arguments go by their names in the kernel."""

    function: str
    template_arguments: str
    inputs: tuple[str, ...]
    outputs: dict[str, tuple[tuple[int, ...], mx.Dtype]]
    scalars: dict[str, float]
    grid: tuple[int, int, int]  # in threadgroups
    threads: int
    constants: dict[int, int]


Kernel = Callable[[list[mx.array]], list[mx.array]]


def count_blocks(group: int, tokens: int) -> int:
    if tokens <= 1024 or group <= 4:
        return 64
    limits = {8192: 128, 32768: 256, 65536: 512}
    return next((blocks for limit, blocks in limits.items() if tokens <= limit), 1024)


def launches(q_shape: tuple[int, ...], k_shape: tuple[int, ...]) -> list[Launch]:
    """Each takes the outputs of the one before."""
    sequences, kv_heads, tokens, dims = k_shape
    group, rows = q_shape[1] // kv_heads, sequences * q_shape[1]
    inputs, out = ("queries", "keys", "values"), {"out": (q_shape, mx.bfloat16)}
    scalars = {"N": tokens, "scale": dims**-0.5}
    for cache in "kv":
        scalars |= {f"{cache}_head_stride": tokens * dims, f"{cache}_seq_stride": dims}
    per_row, sizes = ((rows, 1, 1), LANES * LANES), f"bfloat, {dims}"
    if tokens < 1024:
        scalars["gqa_factor"] = group
        return [Launch("sdpa_vector", sizes, inputs, out, scalars, *per_row, {})]

    blocks = count_blocks(group, tokens)
    first = "sdpa_vector_2pass_1", sizes
    if tokens >= 8192 and (sharing := HEADS_PER_SIMDGROUP.get((group, dims))):
        first = "sdpa_vector_2pass_1_gqa", f"{sizes}, {dims}, {group}, {sharing}"
    state = (rows, blocks), mx.float32
    parts = {"out": ((rows, blocks, dims), mx.bfloat16), "sums": state, "maxs": state}
    per_block = (kv_heads, sequences, blocks), LANES * group
    second = "sdpa_vector_2pass_2", sizes, ("partials", "sums", "maxs")
    return [
        Launch(*first, inputs, parts, scalars, *per_block, {BLOCKS_CONSTANT: blocks}),
        Launch(*second, out, {"blocks": blocks}, *per_row, {}),
    ]


@functools.cache
def metal_source() -> str:
    """MLX has a row of a threadgroup for each simdgroup. Our threadgroups have one dimension."""
    source = translate.flatten(f"{metal_peers.KERNELS}/sdpa_vector.h", [metal_peers.INCLUDE])
    for name, builtin, depth in (
        ("tptg", "simdgroups_per_threadgroup", "1"),
        ("tidtg", "simdgroup_index_in_threadgroup", "0"),
    ):
        source = re.sub(rf"uint3 {name} \[\[\w+\]\]", f"uint {name} [[{builtin}]]", source)
        source = source.replace(f"{name}.y", name).replace(f"{name}.z", depth)
    return source


def buffers_of(launch: Launch) -> dict[int, translate.Buffer]:
    (kernel,) = (k for k in translate.find_kernels(metal_source()) if k.name == launch.function)
    return {buffer.slot: buffer for buffer in kernel.buffers}


def cuda_entry(launch: Launch) -> str:
    """Sizes become constants, which can only favour the peer."""
    buffers = buffers_of(launch)
    types = {x.name: re.sub(r"\bT\b", "bfloat", x.type) for x in buffers.values()}
    arrays = [*launch.inputs, *launch.outputs]
    given = {name: name for name in arrays} | {name: repr(x) for name, x in launch.scalars.items()}
    names = (buffers[slot].name if slot in buffers else "" for slot in range(max(buffers) + 1))
    return f"""
extern "C" __global__ __launch_bounds__({launch.threads}) void entry(
    {", ".join(f"{types[name]} __restrict__ {name}" for name in arrays)}) {{
  {launch.function}<{launch.template_arguments}>(
      {", ".join(given.get(name, "{}") for name in names)});
}}
"""


@functools.cache
def build(entry: str, constants: tuple[tuple[int, int], ...], architecture: int) -> bytes:
    rows = r"\b(queries|keys|values|partials|[qkv]p)\["
    source = re.sub(rows, r"WideLoad<D / 32>(\1)[", metal_source())
    return metal_peers.build(source, dict(constants), entry, architecture)


def cuda_kernel(launch: Launch) -> Kernel:
    constants = tuple(launch.constants.items())
    cubin = build(cuda_entry(launch), constants, metal_peers.gpu_architecture())
    return lambda inputs: mx.fast.precompiled_cuda_kernel(
        name="entry",
        compiled_source=cubin,
        inputs=list(inputs),
        output_shapes=[shape for shape, _ in launch.outputs.values()],
        output_dtypes=[dtype for _, dtype in launch.outputs.values()],
        scalars=[],
        grid=(launch.grid[0] * launch.threads, *launch.grid[1:]),
        threadgroup=(launch.threads, 1, 1),
    )


def vector_attention(
    q: mx.array,
    caches: list[tuple[mx.array, mx.array]],
    make_kernel: Callable[[Launch], Kernel] = cuda_kernel,
) -> Layer:
    """Decode of `[S, H, 1, D]` over contiguous `[S, Hkv, tokens, D]`, in bfloat16."""
    kernels = [make_kernel(launch) for launch in launches(q.shape, caches[0][0].shape)]

    def layer(q: mx.array, call: int) -> mx.array:
        arrays = [q, *caches[call % len(caches)]]
        for kernel in kernels:
            arrays = kernel(arrays)
        return arrays[0]

    return layer
