"""Finds a kernel template in a `metal` folder, and makes a C++ program of one instantiation."""

import functools
from dataclasses import dataclass
from pathlib import Path

from .. import translate
from ..clang import ToolchainError

KEYS_PER_STEP = 16

# A kernel whose loop takes another number of keys says so with a constant of this name in its
# body, which then hides the default.
_KEYS = "kKeysPerIteration"


@dataclass(frozen=True)
class Instantiation:
    template_id: str  # such as `paged_attention<half, 128>`
    constants: tuple[tuple[str, int], ...] = ()  # function constants, by name or by index
    threads: int | None = None  # by default, the most that the kernel declares

    @property
    def name(self) -> str:
        return self.template_id.partition("<")[0].strip()


@functools.cache
def find_kernel(metal: Path, name: str) -> tuple[str, translate.Kernel]:
    """Returns the flattened header that defines the kernel, and the kernel in it."""
    for header in sorted(metal.rglob("*.h")):
        if any(k.name == name for k in translate.find_kernels(header.read_text("utf-8"))):
            source = translate.flatten(str(header.relative_to(metal)), [metal])
            return source, next(k for k in translate.find_kernels(source) if k.name == name)
    raise ToolchainError(f"No header in {metal} defines the kernel {name}")


def program(metal: Path, instantiation: Instantiation) -> str:
    """Returns source whose function `entry` takes the kernel's buffers and runs it."""
    source, kernel = find_kernel(metal, instantiation.name)
    end = kernel.body.stop
    source = f"{source[:end]}__MSL_NOTE(keys, {_KEYS}){source[end:]}"

    # In NVIDIA's numbering, constant memory is address space 4 and device memory is 1.
    parameters = ", ".join(
        f"__attribute__((address_space({4 if 'constant' in b.type.split() else 1}))) char* {b.name}"
        for b in kernel.buffers
    )
    arguments = ", ".join(f"(char*){buffer.name}" for buffer in kernel.buffers)
    call = f"[[clang::always_inline]] {instantiation.template_id}({arguments});"
    return (
        f'#include "mesa.h"\nconstexpr int {_KEYS} = {KEYS_PER_STEP};\n'
        + translate.to_mesa(source, _constants_by_index(source, instantiation))
        + f'#line 1 "entry"\nextern "C" void entry({parameters}) {{ {call} }}\n'
    )


def _constants_by_index(source: str, instantiation: Instantiation) -> dict[int, int]:
    indices = {c.name: c.index for c in translate.find_function_constants(source)}
    for key, _ in instantiation.constants:
        if not key.isdigit() and key not in indices:
            raise ToolchainError(
                f"{instantiation.name} has no function constant {key}, only {', '.join(indices)}"
            )
    return {int(indices.get(key, key)): value for key, value in instantiation.constants}
