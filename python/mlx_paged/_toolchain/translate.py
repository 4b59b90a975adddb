"""Rewrites what is Metal's alone in a kernel source, for NVRTC, for clang and for Mesa.

That is little: kernel signatures, threadgroup variables, function constants and instantiations.
A prelude supplies the rest. Every rewrite keeps its number of lines, so diagnostics name the
original file and line. The build runs this module, so it needs only the standard library.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

GRID_BUILTINS = (
    "thread_position_in_grid",
    "thread_position_in_threadgroup",
    "threadgroup_position_in_grid",
    "threadgroups_per_grid",
    "threads_per_grid",
    "threads_per_threadgroup",
)
SCALAR_BUILTINS = (
    "simdgroup_index_in_threadgroup",
    "simdgroups_per_threadgroup",
    "thread_index_in_simdgroup",
    "thread_index_in_threadgroup",
    "threads_per_simdgroup",
)
_BUILTINS = GRID_BUILTINS + SCALAR_BUILTINS

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|(?P<string>"(?:\\.|[^"\\\n])*")', re.S)
_LOCAL_INCLUDE = re.compile(r'\s*#\s*include\s*"([^"]+)"')
_METAL_INCLUDE = re.compile(r"#\s*include\s*<metal_\w+>")
_LINE_DIRECTIVE = re.compile(r'^#line (\d+) "(.*)"\n', re.M)
_KERNEL = re.compile(r"\[\[\s*kernel\b(?P<attributes>[^\]]*)\]\]\s*void\s+(?P<name>\w+)\s*\(")
_PARAMETER = re.compile(r"(?P<type>.+?)\s*\b(?P<name>\w+)\s*\[\[(?P<attributes>.*)\]\]")
_PARAMETER_ATTRIBUTE = re.compile(rf"\[\[\s*(buffer\(\d+\)|{'|'.join(_BUILTINS)})\s*\]\]")
_THREADGROUP_VARIABLE = re.compile(
    r"(?<=[;{}\n]) *(?P<declaration>threadgroup\s+(?P<type>[\w:\s]+?(?:<[^;{}=]*>)?)"
    r"\s*\b(?P<name>\w+)\s*(?P<extents>(?:\[[^;\]]*\]\s*)*);)"
)
_CONSTANT = re.compile(
    r"^ *constant\s+(?P<type>\w+)\s+(?P<name>\w+)\s*"
    r"(?:\[\[\s*function_constant\(\s*(?P<index>\d+)\s*\)\s*\]\]\s*|=(?P<value>[^;]*));",
    re.M,
)
# Usually the body of a macro, so its white space may hold line continuations.
_INSTANTIATION = re.compile(
    r"template~\[\[~host_name\((?P<host_name>[^\]]*)\)~\]\]~\[\[~kernel~\]\]~"
    r"decltype\([^;]*>~\)~(?P<function>\w+~<[^;]*>)~;".replace("~", r"[\s\\]*")
)


class TranslationError(ValueError):
    """The source is not valid Metal, or not of a form that can be translated."""


@dataclass(frozen=True)
class Buffer:
    type: str
    name: str
    slot: int
    condition: str | None  # the function constant that enables it


@dataclass(frozen=True)
class Builtin:
    type: str
    name: str
    attribute: str


@dataclass(frozen=True)
class FunctionConstant:
    type: str
    name: str
    index: int


@dataclass(frozen=True)
class Kernel:
    name: str
    max_threads: str | None
    buffers: tuple[Buffer, ...]
    builtins: tuple[Builtin, ...]
    start: int  # offset of the signature
    body: slice  # between the braces


def flatten(name: str, search_path: Sequence[Path]) -> str:
    """Returns the file with each `#include "..."` inlined once. The first directory to hold a
    name wins, which lets a target replace a header."""
    seen: set[Path] = set()

    def expand(name: str) -> Iterator[str]:
        directory = next((d for d in search_path if (d / name).is_file()), None)
        if directory is None:
            raise TranslationError(f"{name} is not in {', '.join(map(str, search_path))}")
        path = (directory / name).resolve()
        if path in seen:
            return
        seen.add(path)
        label = f'"{directory.name}/{name}"'
        yield f"#line 1 {label}"
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), start=1):
            if include := _LOCAL_INCLUDE.match(line):
                yield from expand(include[1])
                yield f"#line {number + 1} {label}"
            else:
                yield "" if line.strip() == "#pragma once" else line

    return "\n".join(expand(name)) + "\n"


def blank_comments(source: str) -> str:
    """Replaces comments by spaces, so that offsets and lines stay valid."""
    return _COMMENT_OR_STRING.sub(lambda m: m["string"] or re.sub(r"[^\n]", " ", m[0]), source)


def locate(source: str, offset: int) -> str:
    """Returns `file:line` for an offset into flattened source."""
    file, line, start = "<source>", 1, 0
    for directive in _LINE_DIRECTIVE.finditer(source, 0, offset):
        file, line, start = directive[2], int(directive[1]), directive.end()
    line += source.count("\n", start, offset)
    return f"{file}:{line}"


def find_kernels(source: str) -> list[Kernel]:
    code = blank_comments(source)
    return [_parse_kernel(code, match) for match in _KERNEL.finditer(code)]


def find_function_constants(source: str) -> list[FunctionConstant]:
    declarations = _CONSTANT.finditer(blank_comments(source))
    return [
        FunctionConstant(m["type"], m["name"], int(m["index"])) for m in declarations if m["index"]
    ]


def to_cuda(source: str) -> str:
    """Translates flattened source for NVRTC. It must follow cpp/launchers/cuda/prelude.h."""
    indices = {constant.index for constant in find_function_constants(source)}
    defaults = "".join(
        f"#ifndef FUNCTION_CONSTANT_{index}\n#define FUNCTION_CONSTANT_{index} 0\n#endif\n"
        for index in sorted(indices)
    )
    return defaults + _METAL_INCLUDE.sub("", _translate(source, _Cuda()))


def to_clang(source: str) -> str:
    """Translates flattened source for the simulator and the strict check."""
    return _translate(source, _Clang())


def to_mesa(source: str, constants: Mapping[int, int]) -> str:
    """Translates flattened source for scripts/apple-registers. `constants` has the values of
    function constants by index, and the others are 0."""
    return _translate(source, _Mesa(constants))


class _Target(Protocol):
    def signature(self, kernel: Kernel) -> str:
        """Everything from the kernel attribute to the opening brace, and any locals after it."""

    def threadgroup_variable(self, type: str, name: str, extents: str) -> str: ...

    def sole_threadgroup_struct(self, type: str, name: str) -> str:
        """A threadgroup variable that is no array, and its kernel's only one."""

    def function_constant(self, type: str, name: str, index: int) -> str: ...

    def derived_constant(self, type: str, name: str, value: str) -> str:
        """A constant whose value depends on a function constant."""

    def instantiation(self, host_name: str, function: str) -> str: ...


class _Cuda:
    def signature(self, kernel: Kernel) -> str:
        by_slot = {buffer.slot: self._parameter(buffer) for buffer in kernel.buffers}
        slots = range(max(by_slot, default=-1) + 1)
        parameters = ", ".join(by_slot.get(slot, "const void*") for slot in slots)
        bounds = f" MSL_LAUNCH_BOUNDS({kernel.max_threads})" if kernel.max_threads else ""
        builtins = "".join(
            f" const {b.type} {b.name} = msl::builtin<{b.type}>(msl::{b.attribute}());"
            for b in kernel.builtins
        )
        pointers = (b for b in kernel.buffers if b.type.endswith("*"))
        bindings = "".join(f" MSL_BIND({b.name}, {b.slot})" for b in pointers)
        return f"__global__{bounds} void {kernel.name}({parameters}) {{{builtins}{bindings}"

    def _parameter(self, buffer: Buffer) -> str:
        if buffer.type.endswith("*"):
            return f"{buffer.type} __restrict__ {buffer.name}"
        if "constant" not in buffer.type.split():
            raise TranslationError(f"{buffer.name} must be a pointer or a constant reference")
        value_type = re.sub(r"\b(const|constant)\b|&", "", buffer.type).strip()
        return f"const __grid_constant__ {value_type} {buffer.name}"

    def threadgroup_variable(self, type: str, name: str, extents: str) -> str:
        return f"__shared__ {type} {name}{extents};"

    def sole_threadgroup_struct(self, type: str, name: str) -> str:
        return f"MSL_SOLE_THREADGROUP({name}, {type})"

    def function_constant(self, type: str, name: str, index: int) -> str:
        return self.derived_constant(type, name, f"FUNCTION_CONSTANT_{index}")

    def derived_constant(self, type: str, name: str, value: str) -> str:
        return f"constexpr {type} {name} = {value};"

    def instantiation(self, host_name: str, function: str) -> str:
        return f"template __global__ decltype({function}) {function};"


class _Clang:
    """Emits macros, which the simulator and the strict check each define in their own way."""

    def signature(self, kernel: Kernel) -> str:
        statements = [f"__MSL_MAX_THREADS({kernel.max_threads})"] if kernel.max_threads else []
        statements += [
            f"__MSL_BUFFER({b.name}, {b.slot}, {b.condition or 'true'}, {b.type})"
            for b in kernel.buffers
        ]
        statements += [f"__MSL_BUILTIN({b.name}, {b.attribute}, {b.type})" for b in kernel.builtins]
        return f"void {kernel.name}() {{ {' '.join(statements)}"

    def threadgroup_variable(self, type: str, name: str, extents: str) -> str:
        return f"__MSL_THREADGROUP({name}, {type}{extents})"

    def sole_threadgroup_struct(self, type: str, name: str) -> str:
        return self.threadgroup_variable(type, name, "")

    def function_constant(self, type: str, name: str, index: int) -> str:
        return f"__MSL_FUNCTION_CONSTANT({name}, {index}, {type})"

    def derived_constant(self, type: str, name: str, value: str) -> str:
        return f"__MSL_DERIVED_CONSTANT({name}, {type}, {value})"

    def instantiation(self, host_name: str, function: str) -> str:
        return f"__MSL_INSTANTIATE({host_name}, {function})"


class _Mesa(_Clang):
    """A kernel becomes a function of its buffers' addresses, for an OpenCL kernel to call."""

    def __init__(self, constants: Mapping[int, int]) -> None:
        self._constants = constants

    def signature(self, kernel: Kernel) -> str:
        addresses = ", ".join(f"void* __buffer_{buffer.slot}" for buffer in kernel.buffers)
        return super().signature(kernel).replace("()", f"({addresses})", 1)

    def function_constant(self, type: str, name: str, index: int) -> str:
        return self.derived_constant(type, name, str(self._constants.get(index, 0)))

    def derived_constant(self, type: str, name: str, value: str) -> str:
        return f"constexpr {type} {name} = {value};"

    def instantiation(self, host_name: str, function: str) -> str:
        return ""


class _Edit(NamedTuple):
    start: int
    end: int
    text: str


def _translate(source: str, target: _Target) -> str:
    pieces, position = [], 0
    for start, end, text in sorted(_edits(blank_comments(source), target)):
        if start < position:
            continue  # an attribute of a signature that is already rewritten
        line_ends = "".join(re.findall(r"\\?\n", source[start:end]))
        pieces += [source[position:start], _one_line(text), line_ends]
        position = end
    return "".join(pieces) + source[position:]


def _edits(code: str, target: _Target) -> Iterator[_Edit]:
    for kernel in find_kernels(code):
        yield _Edit(kernel.start, kernel.body.start, target.signature(kernel))
        variables = [*_THREADGROUP_VARIABLE.finditer(code, kernel.body.start, kernel.body.stop)]
        for m in variables:
            if len(variables) == 1 and not m["extents"]:
                text = target.sole_threadgroup_struct(m["type"], m["name"])
            else:
                text = target.threadgroup_variable(m["type"], m["name"], m["extents"])
            yield _Edit(*m.span("declaration"), text)

    specialised: set[str] = set()
    for m in _CONSTANT.finditer(code):
        if m["index"]:
            yield _Edit(*m.span(), target.function_constant(m["type"], m["name"], int(m["index"])))
        elif specialised.intersection(re.findall(r"\w+", m["value"])):
            yield _Edit(*m.span(), target.derived_constant(m["type"], m["name"], m["value"]))
        else:
            continue
        specialised.add(m["name"])

    for m in _INSTANTIATION.finditer(code):
        yield _Edit(*m.span(), target.instantiation(m["host_name"], m["function"]))

    # Metal allows these on the parameters of any function, and ignores them there.
    for m in _PARAMETER_ATTRIBUTE.finditer(code):
        yield _Edit(*m.span(), "")


def _parse_kernel(code: str, match: re.Match[str]) -> Kernel:
    def error(message: str) -> TranslationError:
        return TranslationError(f"{locate(code, match.start())}: {match['name']}: {message}")

    parameters_end = closing_bracket(code, match.end() - 1)
    brace = re.compile(r"\s*\{").match(code, parameters_end + 1)
    if not brace:
        raise error("a kernel must be defined where it is declared")

    kernel_attributes = _attributes(match["attributes"])
    max_threads = kernel_attributes.pop("max_total_threads_per_threadgroup", None)
    if kernel_attributes:
        raise error(f"unknown attribute {', '.join(kernel_attributes)}")

    buffers: list[Buffer] = []
    builtins: list[Builtin] = []
    for text in _split(code[match.end() : parameters_end]):
        parameter = _PARAMETER.fullmatch(text)
        if not parameter:
            raise error(f"parameter '{text}' needs a name and an attribute")
        type, name = parameter["type"], parameter["name"]
        match _attributes(parameter["attributes"]):
            case {"buffer": slot, **rest} if slot.isdigit() and set(rest) <= {"function_constant"}:
                if any(buffer.slot == int(slot) for buffer in buffers):
                    raise error(f"buffer slot {slot} is used twice")
                buffers.append(Buffer(type, name, int(slot), rest.get("function_constant")))
            case attributes if len(attributes) == 1 and set(attributes) <= set(_BUILTINS):
                builtins.append(Builtin(type.removeprefix("const "), name, *attributes))
            case _:
                raise error(f"unknown attribute [[{parameter['attributes']}]]")

    body = slice(brace.end(), closing_bracket(code, brace.end() - 1))
    return Kernel(match["name"], max_threads, tuple(buffers), tuple(builtins), match.start(), body)


def _attributes(text: str) -> dict[str, str]:
    """Parses `a, b(1)` to {"a": "", "b": "1"}."""
    parts = (attribute.partition("(") for attribute in _split(text))
    return {name.strip(): argument.removesuffix(")").strip() for name, _, argument in parts}


def _split(text: str) -> list[str]:
    """Splits at the commas outside any brackets. Inside parentheses, < and > are operators."""
    parts, start, depth, angle_depth = [], 0, 0, 0
    for index, character in enumerate(text + ","):
        depth += (character in "([") - (character in ")]")
        if depth == 0:
            angle_depth += (character == "<") - (character == ">")
            if character == "," and angle_depth == 0:
                parts.append(_one_line(text[start:index]))
                start = index + 1
    return [part for part in parts if part]


def closing_bracket(code: str, opening: int) -> int:
    """Returns the offset of the bracket that closes the one at `opening`."""
    brackets = re.compile(r"[()]" if code[opening] == "(" else r"[{}]")
    depth = 0
    for bracket in brackets.finditer(code, opening):
        depth += 1 if bracket[0] == code[opening] else -1
        if depth == 0:
            return bracket.start()
    raise TranslationError(f"{locate(code, opening)}: '{code[opening]}' is never closed")


def _one_line(text: str) -> str:
    return " ".join(text.replace("\\\n", " ").split())
