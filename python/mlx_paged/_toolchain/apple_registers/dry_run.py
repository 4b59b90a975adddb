"""A program that makes the named families' calls in the simulator, for their launches' log.

An empty kernel runs in place of each real one, which takes one compilation instead of dozens.
"""

import sys
from pathlib import Path
from typing import Any

import mlx.core as mx

import mlx_paged as mp

from .. import simulator, translate
from .families import FAMILIES, Family
from .launches import HEADING

_KV_HEADS, _BLOCK_SIZE, _CONTEXT = 4, 16, 4096

_EMPTY_KERNEL = """
template <int N>
[[kernel]] void empty() {}
instantiate_kernel("empty", empty, 0)
"""


def empty_the_kernels(metal: Path) -> None:
    empty = translate.to_clang(translate.flatten("common.h", [metal]) + _EMPTY_KERNEL)
    build = simulator.build
    simulator.build = lambda source, checked, extension: build(empty, checked, extension)


def attend(family: Family) -> mx.array:
    """Calls attention on a pool. Only the arrays' shapes matter to the host."""
    shape = family.shape
    dtype = mx.float32 if family.format == "float32" else mx.float16
    stored: Any = "auto" if family.format.startswith("float") else family.format
    pool = mp.KVPool(
        2,
        _KV_HEADS,
        family.head_size,
        dtype=dtype,
        block_size=_BLOCK_SIZE,
        v_head_dim=family.latent_dims,
        kv_cache_dtype=stored,
        latent=family.latent_dims is not None,
    )
    tokens = shape.sequences * shape.queries

    def array(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
        return mx.contiguous(mx.zeros(shape, dtype))

    options: dict[str, Any] = {}
    if mask_type := {"bool mask": mx.bool_, "float mask": dtype}.get(shape.option):
        options["mask"] = array((tokens, 1, _CONTEXT), mask_type)
    if shape.option == "key_indices":
        options["key_indices"] = array((tokens, 1, _CONTEXT // 2), mx.int32)
    if shape.queries > 1:
        options["cu_seqlens_q"] = mx.arange(0, tokens + 1, shape.queries)
    out: mx.array = pool.attend(
        array((tokens, _KV_HEADS * shape.group, family.head_size), dtype),
        array((shape.sequences, _CONTEXT // _BLOCK_SIZE), mx.int32),
        mx.array([_CONTEXT] * shape.sequences),
        **options,
    )
    return out


if __name__ == "__main__":
    mx.set_default_device(mx.Device(mx.cpu))
    empty_the_kernels(Path(sys.argv[1]))
    for name in sys.argv[2:]:
        print(f"{HEADING}{name}", file=sys.stderr, flush=True)
        mx.eval(attend(FAMILIES[name]))
