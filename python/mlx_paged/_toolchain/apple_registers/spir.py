"""Turns the LLVM IR that clang makes for NVIDIA's target into what llvm-spirv takes.

Clang compiles plain C++ for that target, and LLVM can infer its address spaces. Neither holds for
SPIR, and the two differ in little but names.
"""

import math
import re

_NOTE = re.compile(r"^@\S*__note_(?P<name>\w+) = .* i32 (?P<value>\d+)", re.M)

_THREADGROUP_VARIABLE = re.compile(
    r"(?:tail )?call .*@__threadgroup_variable\(i32 (?:noundef )?(?P<bytes>\d+)\).*"
)

_LANE = "@_Z22get_sub_group_local_idv"
_NVIDIA_LANE = "@llvm.nvvm.read.ptx.sreg.laneid"

_REWRITES = (
    (r"^target datalayout.*", ""),
    (r"^target triple.*", 'target triple = "spir64-unknown-unknown"'),
    # Constant memory has another number.
    (r"addrspace\(4\)", "addrspace(2)"),
    (r"\.p4\b", ".p2"),
    # The lane's index has OpenCL's name, which may be declared already.
    (rf"^declare .*({_LANE}|{_NVIDIA_LANE}).*", ""),
    (_NVIDIA_LANE, _LANE),
    (r"\Z", f"declare i32 {_LANE}() nounwind memory(none)\n"),
    # OpenCL's functions, the only ones left, have a calling convention of their own.
    (r"(^declare| call) (?=[^@\n]*@_Z)", r"\1 spir_func "),
    # What only carried numbers to this module.
    (r"^declare .*@__threadgroup_variable.*", ""),
    (r"^@(\S*__note_\w+|llvm\.(compiler\.)?used) = .*", ""),
    # What llvm-spirv or Mesa cannot take, and the code does not depend on.
    (r"= freeze (<[^>]*>|ptr addrspace\(\d\)|\S+) ([^\s,]+)", r"= bitcast \1 \2 to \1"),
    (r"addrspacecast \(ptr null to ptr addrspace\(\d\)\)", "null"),
    (r"addrspacecast ptr null to (ptr addrspace\(\d\))", r"getelementptr i8, \1 null, i64 0"),
    (r".*@llvm\.experimental\.noalias\.scope\.decl.*", ""),
    (r", !(alias\.scope|noalias|llvm\.loop|tbaa|tbaa\.struct) !\d+", ""),
)

# A pointer to device, constant or threadgroup memory, as an argument.
_POINTER = r"(ptr addrspace\(\d\))[^%,]*?(?:align (\d+)[^%,]*)?(%[\w.]+)"
_COPY = re.compile(
    rf"(?:tail )?call void @llvm\.mem(?:cpy|move|set)[\w.]+\({_POINTER}, (?:i8 0|{_POINTER}), "
    r"i64 (\d+),.*"
)
_WIDEST_ACCESS = 16


def notes(ir: str) -> dict[str, int]:
    """Returns the numbers that the source left with __MSL_NOTE."""
    return {note["name"]: int(note["value"]) for note in _NOTE.finditer(ir)}


def threadgroup_bytes(ir: str) -> int:
    """Metal rounds each variable up to 16 bytes."""
    return sum(-(-int(call["bytes"]) // 16) * 16 for call in _THREADGROUP_VARIABLE.finditer(ir))


def from_nvptx(ir: str, threads: int) -> str:
    ir = _define_threadgroup_variables(ir)
    for pattern, replacement in _REWRITES:
        ir = re.sub(pattern, replacement, ir, flags=re.M)
    ir = _COPY.sub(_as_loads_and_stores, ir)
    ir = _name_upper_halves(ir)

    # Mesa allows a thread fewer registers in a larger threadgroup.
    size, version = (max(map(int, re.findall(r"!(\d+)", ir)), default=0) + n for n in (1, 2))
    ir = re.sub(
        r"^define [^@\n]*(@entry\(.*) \{$",
        rf"define spir_kernel void \1 !reqd_work_group_size !{size} {{",
        ir,
        flags=re.M,
    )
    return (
        f"{ir}\n!{size} = !{{i32 {threads}, i32 1, i32 1}}\n"
        f"!opencl.ocl.version = !{{!{version}}}\n!{version} = !{{i32 2, i32 0}}\n"
    )


def _define_threadgroup_variables(ir: str) -> str:
    definitions: list[str] = []

    def define(call: re.Match[str]) -> str:
        name, words = f"@threadgroup.{len(definitions)}", -(-int(call["bytes"]) // 4)
        definitions.append(
            f"{name} = internal addrspace(3) global [{words} x i32] undef, align 16\n"
        )
        return f"getelementptr i8, ptr addrspace(3) {name}, i64 0"

    return _THREADGROUP_VARIABLE.sub(define, ir) + "".join(definitions)


def _as_loads_and_stores(copy: re.Match[str]) -> str:
    """Clang copies and clears the stand-in's vectors as structs. A real vector takes one access,
    and llvm-spirv would fetch the zeros from a table."""
    to_type, to_alignment, to, from_type, from_alignment, source, size = copy.groups()
    alignments = [int(to_alignment or 1), *([int(from_alignment or 1)] if source else [])]
    width = math.gcd(_WIDEST_ACCESS, int(size), *alignments)
    type = f"<{width // 4} x i32>" if width > 4 else f"i{width * 8}"
    lines = []
    for offset in range(0, int(size), width):
        name = f"%copy.{copy.start()}.{offset}"
        if source:
            lines += [
                f"{name}.from = getelementptr i8, {from_type} {source}, i64 {offset}",
                f"{name} = load {type}, {from_type} {name}.from, align {width}",
            ]
        value = name if source else "zeroinitializer"
        lines += [
            f"{name}.to = getelementptr i8, {to_type} {to}, i64 {offset}",
            f"store {type} {value}, {to_type} {name}.to, align {width}",
        ]
    return "\n  ".join(lines)


def _name_upper_halves(ir: str) -> str:
    """Each half of a register is a register too. LLVM takes the upper by a shift, whose result Mesa
    would keep in 32 more bits, so that a matrix of halves would cost half as much again."""
    # Where the word is computed, Mesa sees through the shift by itself.
    held = set(re.findall(r"(%[\w.]+) = (?:load|phi|select|extractelement) ", ir))
    shifted = dict(re.findall(r"(%[\w.]+) = lshr (?:exact )?i32 (%[\w.]+), 16$", ir, re.M))

    def extract(cut: re.Match[str]) -> str:
        if shifted.get(cut["word"]) not in held:
            return cut[0]
        pair = f"%pair.{cut.start()}"
        return (
            f"{pair} = bitcast i32 {shifted[cut['word']]} to <2 x i16>\n"
            f"  {cut['half']} = extractelement <2 x i16> {pair}, i32 1"
        )

    return re.sub(
        r"(?P<half>%[\w.]+) = trunc (?:n[us]w )*i32 (?P<word>%[\w.]+) to i16", extract, ir
    )
