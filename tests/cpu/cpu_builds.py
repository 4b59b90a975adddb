"""Builds the CPU kernels with runner.cpp, and runs them on one instruction set."""

import ctypes
import os
import platform
import shutil
import struct
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds

ROOT = Path(__file__).parents[2]
ISA_SOURCES = sorted((ROOT / "cpp/cpu/isa").glob("*.cpp"))
OTHER_SOURCES = [*sorted((ROOT / "cpp/cpu").glob("*.cpp")), Path(__file__).with_name("runner.cpp")]
FLAGS = ["-std=c++20", "-O2", "-g0", "-ffp-contract=fast", "-fno-trapping-math"]
FLAGS += [f"-I{ROOT}", f"-I{ROOT / 'cpp'}", f"-I{ROOT / 'metal'}"]
HOST_IS_ARM = platform.machine() in ("arm64", "aarch64")

# CXX="c++ -fsanitize=thread", for one, runs the host's tests under a sanitizer.
HOST_COMPILER = os.environ.get("CXX", "c++").split()
ARM_COMPILER = shutil.which("aarch64-linux-gnu-g++")
ARM_EMULATOR = shutil.which("qemu-aarch64")


def build(compiler: Sequence[str], runner: Path) -> None:
    def compile_source(source: Path) -> Path:
        target = runner.with_name(f"{source.stem}.o")
        subprocess.run([*compiler, *FLAGS, "-c", source, "-o", target], check=True)
        return target

    # The small sources spend their time on the same standard headers, so they are read as one.
    others = runner.with_name("others.cpp")
    others.write_text("".join(f'#include "{source}"\n' for source in OTHER_SOURCES))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_source, [*ISA_SOURCES, others]))
    subprocess.run([*compiler, "-O2", "-pthread", *objects, "-o", runner], check=True)


def memory_of(array: np.ndarray) -> np.ndarray:
    """The bytes from a view's lowest address to its highest."""
    low, high = byte_bounds(array) if array.size else (array.ctypes.data,) * 2
    return np.frombuffer((ctypes.c_char * (high - low)).from_address(low), np.uint8)


@dataclass(frozen=True)
class Kernels:
    command: tuple[str, ...]
    isa: str
    threads: int = 3
    mode: str = ""

    def run(self, *arguments: str, request: bytes = b"", **variables: str) -> bytes:
        chosen = {"MLX_PAGED_CPU_ISA": self.isa, "MLX_PAGED_NUM_THREADS": str(self.threads)}
        return subprocess.run(
            [*self.command, *arguments],
            input=request,
            env=os.environ | chosen | variables,
            stdout=subprocess.PIPE,
            check=True,
            timeout=300,
        ).stdout

    def settings(self, **variables: str) -> tuple[str, int, str]:
        """The instruction set, the thread count and the complaint about the environment."""
        isa, threads, error = self.run("settings", **variables).decode().splitlines()
        return isa, int(threads), error

    def call(
        self, function: str, first: int, params: ctypes.Structure, *arrays: np.ndarray | None
    ) -> None:
        """Calls a function of kernels.h, with the effects that it would have in this process."""
        request = [struct.pack("2q", first, ctypes.sizeof(params)), bytes(params)]
        request.append(struct.pack("q", len(arrays)))
        memories = []
        for array in arrays:
            if array is None:
                request.append(struct.pack("2q", -1, 0))
            else:
                memory = memory_of(array)
                offset = array.ctypes.data - memory.ctypes.data
                request += [struct.pack("2q", memory.size, offset), memory.tobytes()]
                memories.append(memory)
        reply = np.frombuffer(self.run(function, self.mode, request=b"".join(request)), np.uint8)
        for memory in memories:
            memory[:], reply = reply[: memory.size], reply[memory.size :]
