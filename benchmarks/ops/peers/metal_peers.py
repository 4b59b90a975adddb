"""MLX's own Metal kernels, read from the installed wheel and translated for CUDA as ours are."""

import re
from pathlib import Path

import mlx.core as mx

from mlx_paged._toolchain import nvrtc, translate

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
INCLUDE = Path(mx.__file__).parent / "include"
KERNELS = "mlx/backend/metal/kernels"


def gpu_architecture() -> int:
    info = mx.device_info(mx.gpu)
    return int(info["compute_capability_major"]) * 10 + int(info["compute_capability_minor"])


def build(metal: str, constants: dict[int, int], entry: str, architecture: int) -> bytes:
    """MLX's CUDA launcher takes inputs first, so kernels become functions that `entry` calls."""
    functions = re.sub(
        r"__global__( MSL_LAUNCH_BOUNDS\(.*?\))?", "METAL_FUNC", translate.to_cuda(metal)
    )
    source = "".join(f"#define FUNCTION_CONSTANT_{i} {value}\n" for i, value in constants.items())
    source += translate.flatten("prelude.h", [ROOT / "cpp" / "launchers" / "cuda"])
    source += translate.flatten("peer_prelude.h", [HERE])
    source += functions.replace("__grid_constant__", "").replace(
        "clang loop unroll(full)", "unroll"
    )
    return nvrtc.compile_source(source + entry, architecture)
