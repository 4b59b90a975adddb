"""Wraps a few lines of Metal in a kernel, for the simulator and the strict check to judge."""

import sys
from collections.abc import Mapping
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlx_paged import _ext
from mlx_paged._toolchain import translate

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs the Linux toolchain")

ROOT = Path(__file__).parents[2]
MLX_INCLUDE = Path(mx.__file__).parent / "include"
MLX_KERNELS = "mlx/backend/metal/kernels"

COMMON = translate.flatten("common.h", [ROOT / "metal"])

# Before a source, makes the fast float functions honour infinity and NaN.
LENIENT_MATH = "#define __MSL_LENIENT_MATH\n"

PARAMETERS = """
    const device float* x [[buffer(1)]],
    device float* out [[buffer(2)]],
    uint3 group [[threadgroup_position_in_grid]],
    uint index [[thread_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]"""


def kernel(
    body: str, before: str = "", parameters: str = PARAMETERS, attribute: str = "kernel"
) -> str:
    """The source of a kernel template `test<T>`. Its body starts at body.h:1."""
    return (
        f'{COMMON}#line 1 "before.h"\n{before}\n'
        f"template <typename T>\n[[{attribute}]] void test({parameters}) {{\n"
        f'#line 1 "body.h"\n{body}\n}}\n'
    )


def mlx_source(*headers: str) -> str:
    """Headers of MLX's own kernels, from the installed wheel."""
    return "".join(translate.flatten(f"{MLX_KERNELS}/{name}", [MLX_INCLUDE]) for name in headers)


def simulate(
    source: str,
    x: mx.array | None = None,
    *,
    type: str = "float",
    threads: int = 64,
    grid: tuple[int, int, int] = (1, 1, 1),
    params: bytes = b"",
    constants: Mapping[int, bool | int] = {},
    out_size: int = 64,
) -> np.ndarray:
    """Runs a `kernel` on `x`, by default 0 to 63, and returns `out`, which starts as zeros."""
    out = mx.array(np.zeros(out_size, np.float32))
    _ext.simulate(
        translate.to_clang(source),
        function="test",
        template_arguments=type,
        constants=dict(constants),
        params=params,
        inputs={1: mx.arange(64, dtype=mx.float32) if x is None else x},
        outputs={2: out},
        grid=grid,
        threads=threads,
    )
    return np.array(out)
