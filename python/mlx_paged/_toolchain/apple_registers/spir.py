"""Turns the LLVM IR that clang makes for NVIDIA's target into what llvm-spirv takes.

Clang compiles plain C++ for that target, and LLVM can infer its address spaces. Neither holds for
SPIR, and the two differ in little but names.
"""

import re

_NOTE = re.compile(r"^@\S*__note_(?P<name>\w+) = .* i32 (?P<value>\d+)", re.M)

_REWRITES = (
    (r"^target datalayout.*", ""),
    (r"^target triple.*", 'target triple = "spir64-unknown-unknown"'),
    # Constant memory has another number.
    (r"addrspace\(4\)", "addrspace(2)"),
    (r"\.p4\b", ".p2"),
    # OpenCL's functions, the only ones left, have a calling convention of their own.
    (r"(^declare| call) (?=[^@\n]*@_Z)", r"\1 spir_func "),
    # The notes have been read.
    (r"^@(\S*__note_\w+|llvm\.(compiler\.)?used) = .*", ""),
    # What llvm-spirv or Mesa cannot take, and the code does not depend on.
    (r"= freeze (<[^>]*>|ptr addrspace\(\d\)|\S+) ([^\s,]+)", r"= bitcast \1 \2 to \1"),
    (r"addrspacecast \(ptr null to ptr addrspace\(\d\)\)", "null"),
    (r"addrspacecast ptr null to (ptr addrspace\(\d\))", r"getelementptr i8, \1 null, i64 0"),
    (r".*@llvm\.experimental\.noalias\.scope\.decl.*", ""),
    (r", !(alias\.scope|noalias|llvm\.loop|tbaa|tbaa\.struct) !\d+", ""),
)

_ZERO_FILL = re.compile(
    r"(?:tail )?call void @llvm\.memset\.p[13]\.i64\((?P<type>ptr addrspace\(\d\))[^%@]*"
    r"(?P<address>[%@][\w.]+), i8 0, i64 (?P<bytes>8|16|32|64),.*"
)


def notes(ir: str) -> dict[str, int]:
    """Returns the numbers that the source left with __MSL_NOTE."""
    return {note["name"]: int(note["value"]) for note in _NOTE.finditer(ir)}


def from_nvptx(ir: str, threads: int) -> str:
    for pattern, replacement in _REWRITES:
        ir = re.sub(pattern, replacement, ir, flags=re.M)
    ir = _ZERO_FILL.sub(_store_of_zeros, ir)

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


def _store_of_zeros(fill: re.Match[str]) -> str:
    """llvm-spirv would copy the zeros from a table in constant memory."""
    words = int(fill["bytes"]) // 4
    return f"store <{words} x i32> zeroinitializer, {fill['type']} {fill['address']}, align 4"
