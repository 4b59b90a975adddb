"""The stand-in library declares nothing that Metal lacks."""

import re

from metal_snippets import MLX_INCLUDE, MLX_KERNELS, linux_only
from support import reads_recent_mlx_kernels

from mlx_paged._toolchain import clang, syntax_tree, translate

pytestmark = linux_only

# From the Metal Shading Language Specification, for names that MLX's kernels do not use.
VECTOR_ELEMENTS = "bool char uchar short ushort int uint long ulong half bfloat float"
SPECIFIED = {
    # Scalar and vector data types
    "uchar",
    *(f"{element}{n}" for element in VECTOR_ELEMENTS.split() for n in (2, 3, 4)),
    # Integer functions
    "ctz",
    # Math functions: their fast and precise variants
    "fast::log2",
    "fast::rsqrt",
    "fast::sqrt",
    "fast::tanh",
    "precise::exp2",
    "precise::max",
    "precise::min",
}

# In neither, but in published Metal kernels.
IN_USE = {"FLT_MAX"}

FLAGS = (*clang.METAL_FLAGS, "-xc++", "-I", clang.INCLUDE)
STAND_IN = '#include "stand_in/strict.h"\n'


def declared_names() -> set[str]:
    source = "struct __start;\n" + STAND_IN
    dump = clang.run("clang", *FLAGS, "-fsyntax-only", "-Xclang=-ast-dump", "-", source=source)
    names = set()
    for node in syntax_tree.parse(dump, source, after="__start"):
        scopes = list(node.ancestors())
        is_named = re.fullmatch(
            r"(CXXRecord|CXXMethod|Enum|EnumConstant|Field|Function|Namespace"
            r"|TypeAlias|Typedef|Var)Decl",
            node.kind,
        )
        if is_named and not any(scope.kind == "CompoundStmt" for scope in scopes):
            namespaces = [s.name for s in scopes if s.kind == "NamespaceDecl" and s.name != "metal"]
            names.add("::".join([*namespaces, node.name]))
    return {name for name in names if not name.startswith(("__", "operator"))}


def defined_macros() -> set[str]:
    def macros(source: str) -> set[str]:
        output = clang.run("clang", *FLAGS, "-E", "-dM", "-", source=source)
        return set(re.findall(r"^#define (?!__)(\w+)", output, re.M))

    return macros(STAND_IN) - macros("")


@reads_recent_mlx_kernels
def test_every_name_has_evidence():
    headers = (MLX_INCLUDE / MLX_KERNELS).rglob("*.h")
    code = "".join(translate.blank_comments(path.read_text("utf-8")) for path in headers)
    used_by_mlx = {*re.findall(r"\w+", code), *re.findall(r"(?:fast|precise)::\w+", code)}

    names = declared_names() | defined_macros()
    assert {"simd_sum", "float4", "thread_elements", "fast::exp2", "INFINITY"} <= names
    assert names - used_by_mlx - SPECIFIED - IN_USE == set()
