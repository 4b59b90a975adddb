"""Takes one instantiation from Metal source to a listing for an M1: clang, SPIR-V, and Mesa."""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .. import clang
from . import source, spir
from .debian import Tools

_HERE = Path(__file__).parent
_DEFAULT_THREADS = 128

# Sinking would move the reads of parameters into branches, and so out of uniform registers.
_NO_SINKING = "-instcombine-code-sinking=0"

_CLANG_FLAGS = (
    "-cc1",
    "-triple=nvptx64",
    *("-target-cpu", "sm_80"),
    "-std=c++17",
    "-O2",
    "-w",
    "-D__METAL__",
    "-D__METAL_VERSION__=310",
    "-cl-single-precision-constant",
    "-fconvergent-functions",
    "-fdeclspec",
    "-ffp-contract=on",
    *("-mllvm", "-inline-threshold=100000"),
    *("-mllvm", _NO_SINKING),
    "-emit-llvm",
)
_PASSES = (
    "infer-address-spaces",
    "instcombine<no-verify-fixpoint>",
    "sroa",
    # As in a GPU's back end. Else addresses that differ by constants each keep a register.
    "separate-const-offset-from-gep",
    "early-cse",
    "dce",
)


@dataclass(frozen=True)
class Compiled:
    listing: str
    threadgroup_bytes: int
    keys_per_iteration: int


def compile_kernel(tools: Tools, metal: Path, instantiation: source.Instantiation) -> Compiled:
    with tempfile.TemporaryDirectory() as directory:
        cpp, text, bitcode, spirv = (
            Path(directory, f"kernel.{suffix}") for suffix in ("cpp", "ll", "bc", "spv")
        )
        cpp.write_text(source.program(metal, instantiation))
        includes = f"-I{_HERE / 'include'}", f"-I{_stand_in(metal)}"
        tools.llvm("clang", *_CLANG_FLAGS, *includes, cpp, "-o", text)
        tools.llvm("opt", _NO_SINKING, f"-passes={','.join(_PASSES)}", "-S", text, "-o", text)

        ir = text.read_text()
        notes = spir.notes(ir)
        threads = instantiation.threads or notes.get("threads", _DEFAULT_THREADS)
        text.write_text(spir.from_nvptx(ir, threads))
        tools.llvm("llvm-as", text, "-o", bitcode)
        tools.llvm("llvm-spirv", bitcode, "-o", spirv)
        listing = _run_mesa(tools, spirv)
    return Compiled(listing, spir.threadgroup_bytes(ir), notes["keys"])


def _stand_in(metal: Path) -> Path:
    """The kernels of another checkout may use more of Metal's library than ours declares."""
    theirs = metal.parent / "python/mlx_paged/_toolchain/include"
    return theirs if theirs.is_dir() else clang.INCLUDE


def _run_mesa(tools: Tools, spirv: Path) -> str:
    """The shim answers the driver as an M1's kernel would, and runs nothing."""
    vendor = spirv.with_name("mesa.icd")
    vendor.write_text(f"{tools.opencl_driver}\n")
    return tools.run(
        Path(sys.executable).resolve(),
        *("-I", "-S", _HERE / "opencl.py", spirv),
        preload=tools.libraries / "libasahi_noop_drm_shim.so",
        environment={
            "OCL_ICD_VENDORS": str(vendor.parent),
            "RUSTICL_ENABLE": "asahi",
            "AGX_MESA_DEBUG": "shaders,shaderdb",
            "MESA_SHADER_CACHE_DISABLE": "true",  # a kernel from the cache prints nothing
        },
    )
