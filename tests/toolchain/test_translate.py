"""The translator, and the script that embeds its output."""

import subprocess
import sys

import pytest
from metal_snippets import ROOT, mlx_source
from support import reads_recent_mlx_kernels

from mlx_paged._toolchain import embed, translate

SOURCE = """\
#include <metal_stdlib>
constant bool has_y [[function_constant(7)]];
constant bool lacks_y = !has_y;
constant int kSize = 4;

// Not a [[kernel]] void comment(), nor threadgroup float variable;
template <typename T, int N>
[[kernel, max_total_threads_per_threadgroup(2 * (N + 1))]] void
f(device vec<T, 2>* out [[buffer(3)]], // the result, last
  const constant Params& params [[buffer(0)]],
  const device int* y
  [[buffer(1), function_constant(has_y)]],
  const uint3 g [[threadgroup_position_in_grid]]) {
  threadgroup Pair<T, (N > 1)> pairs[N]
                                    [2];
  threadgroup float* pointer = cast<float>(pairs);
  last_line();
}
"""


def line_of(text: str, source: str) -> str:
    return translate.locate(source, source.index(text))


def test_cuda():
    lines = translate.to_cuda(SOURCE).splitlines()
    assert [line.strip() for line in lines if line.strip() and not line.startswith("//")] == [
        "#ifndef FUNCTION_CONSTANT_7",
        "#define FUNCTION_CONSTANT_7 0",
        "#endif",
        "constexpr bool has_y = FUNCTION_CONSTANT_7;",
        "constexpr bool lacks_y = !has_y;",
        "constant int kSize = 4;",
        "template <typename T, int N>",
        "__global__ MSL_LAUNCH_BOUNDS(2 * (N + 1)) void f(const __grid_constant__ Params params,"
        " const device int* __restrict__ y, const void*, device vec<T, 2>* __restrict__ out) {"
        " const uint3 g = msl::builtin<uint3>(msl::threadgroup_position_in_grid());"
        " MSL_BIND(out, 3) MSL_BIND(y, 1)",
        "__shared__ Pair<T, (N > 1)> pairs[N] [2];",
        "threadgroup float* pointer = cast<float>(pairs);",
        "last_line();",
        "}",
    ]


@pytest.mark.parametrize("target", [translate.to_cuda, translate.to_clang])
def test_lines_keep_their_numbers(target):
    assert line_of("last_line", target('#line 1 "f.h"\n' + SOURCE)) == "f.h:17"


def test_flatten_inlines_once_and_prefers_the_first_directory(tmp_path):
    files = {
        "metal/top.h": '#pragma once\n#include "tile.h"\n#include "common.h"\nint top;',
        "metal/common.h": "#pragma once\nint common;",
        "metal/tile.h": "int metal_tile;",
        "cuda/tile.h": '#include "common.h"\nint cuda_tile;',
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    source = translate.flatten("top.h", [tmp_path / "cuda", tmp_path / "metal"])
    code = [line for line in source.splitlines() if line and not line.startswith("#line")]
    assert code == ["int common;", "int cuda_tile;", "int top;"]
    places = [line_of(line, source) for line in code]
    assert places == ["metal/common.h:2", "cuda/tile.h:2", "metal/top.h:4"]
    with pytest.raises(translate.TranslationError, match=r"common\.h is not in"):
        translate.flatten("tile.h", [tmp_path / "cuda"])


def test_error_names_the_kernel_and_its_line():
    with pytest.raises(translate.TranslationError, match=r":8: f: buffer slot 0 is used twice"):
        translate.to_cuda(SOURCE.replace("buffer(3)", "buffer(0)"))


@pytest.mark.parametrize(
    "header",
    [
        "sdpa_vector.h",
        pytest.param("steel/attn/kernels/steel_attention.h", marks=reads_recent_mlx_kernels),
    ],
)
def test_translates_mlx_kernels(header):
    source = mlx_source(header)
    code = translate.blank_comments(translate.to_cuda(source))
    assert code.count("__global__") == source.count("[[kernel") > 1
    assert "[[buffer" not in code and "[[function_constant" not in code


def test_embed_runs_by_its_path_alone(tmp_path):
    output = tmp_path / "sources.cpp"
    script = ROOT / "python/mlx_paged/_toolchain/embed.py"
    command = [sys.executable, "-BS", script, "--output", output, "--targets", "metal"]
    subprocess.run(command, cwd=tmp_path, check=True)
    generated = output.read_text()
    assert "metal_source(" in generated and "cuda_source(" not in generated
    assert 'header == "attention/attention.h"' in generated
    assert 'header == "shared/params.h"' not in generated
    assert embed.target_source(ROOT, "attention/attention.h", "metal") in generated
