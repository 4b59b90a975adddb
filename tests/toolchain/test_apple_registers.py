"""The light parts of scripts/apple-registers, on made-up input. Its workflow job runs the rest."""

from pathlib import Path

import pytest

from mlx_paged._toolchain.apple_registers import launches, limits, listing, report, source, spir
from mlx_paged._toolchain.apple_registers.families import FAMILIES
from mlx_paged._toolchain.apple_registers.source import Instantiation
from mlx_paged._toolchain.clang import ToolchainError

SIZE = 6  # of every made-up instruction


def mesa_output(program: str) -> str:
    """Lays out instructions as Mesa prints them. Brackets enclose a loop."""
    lines: list[str] = []
    starts = []
    for word in program.replace("[", " [ ").replace("]", " ] ").split():
        address = len(lines) * SIZE
        if word == "[":
            starts.append(address)
        else:
            text = f"jmp_any  {starts.pop() - address}" if word == "]" else f"{word} r0, r1"
            lines.append(f"{address:4x}: {'0e' * SIZE}           {text}")
    preamble = ["   0: 0e0e   stack_store r0", "   2: 0e0e   ffma r0", "   4: 0e0e   jmp_any  -4"]
    statistics = "CS shader: 9 instrs, 255 gprs, 192 uniforms"
    return "\n".join(["block0 {", "   r2 = ffma r0, r1", "}", *lines, *preamble, statistics])


def measured(program: str, keys: int = 16, threadgroup_bytes: int = 0) -> report.Measurement:
    return report.Measurement(listing.parse(mesa_output(program)), threadgroup_bytes, keys)


def test_only_the_key_loop_counts():
    program = "stack_store [ffma stack_load jmp_none stack_store stack_load] stack_load"
    cells = report.cells(measured(program, keys=32, threadgroup_bytes=64))
    assert cells == ["128", "1, 2", "0.5, 1", "6", "36", "64"]


@pytest.mark.parametrize(
    ("program", "first_instruction"),
    [
        ("[iadd iadd iadd iadd iadd] [ffma]", 6),  # not the longest
        ("[ffma] [ffma ffma ffma]", 2),
        ("mov [[iadd] barrier [ffma.sat hfma]]", 1),  # not an inner one
        ("[ffma ffma] [ffma ffma ffma]", 0),  # not a cold copy after it
        ("ffma [iadd]", None),
        ("ffma", None),
    ],
)
def test_the_choice_of_the_key_loop(program: str, first_instruction: int | None):
    loop = measured(program).listing.key_loop
    assert (loop.start // SIZE if loop else None) == first_instruction


def test_output_without_a_listing_is_an_error():
    with pytest.raises(ToolchainError, match="no listing"):
        listing.parse("CS shader: 255 gprs")


@pytest.mark.parametrize(
    ("family", "stores", "keys", "passes"),
    [
        ("float16 128 decode x4", 0, 16, True),
        ("float16 512 prefill", 1, 64, False),
        ("int8 256 decode x1", 8, 16, True),
        ("fp8 64 drafts", 9, 16, False),
        ("int8 128 prefill", 16, 32, True),
        ("float32 128 prefill", 99, 16, True),
        ("float16 576 decode x20", 1, 16, False),
        ("float16 128 prefill, biased", 99, 16, True),
    ],
)
def test_limits_on_spills(family: str, stores: int, keys: int, passes: bool):
    measurement = measured(f"[ffma stack_load {'stack_store ' * stores}]", keys)
    assert any(limits.violations(measurement, FAMILIES[family].most_stores)) != passes


def test_what_cannot_be_counted_fails():
    assert list(limits.violations(measured("ffma"), None)) == ["no key loop"]
    assert any(limits.violations(measured("[ffma [stack_store]]"), 8))


def test_the_limit_on_threadgroup_memory():
    assert not any(limits.violations(measured("[ffma]", threadgroup_bytes=32768), None))
    assert any(limits.violations(measured("[ffma]", threadgroup_bytes=32784), None))


def test_the_log_gives_each_family_its_launches():
    attention = (
        "[mlx_paged] a_half_hs64 = a<half, 64>, grid 8 x 1, 256 threads, "
        "constants 10=1 41=16, buffers 1:read 11:write\n"
    )
    plan = "[mlx_paged] plan_nt32 = plan<32>, grid 1 x 1, 32 threads, constants, buffers 1:read\n"
    log = f"{launches.HEADING}one\n{plan}{attention}{attention}{launches.HEADING}two\n"
    assert launches.parse_log(log) == {
        "one": [
            Instantiation("plan<32>", (), 32),
            Instantiation("a<half, 64>", (("10", 1), ("41", 16)), 256),
        ],
        "two": [],
    }


def test_function_constants_are_set_by_name_or_index(tmp_path: Path):
    constants = (f"constant int c{i} [[function_constant({i})]];\n" for i in (1, 2, 3))
    (tmp_path / "k.h").write_text("".join(constants) + "template <int N> [[kernel]] void k() {}")
    program = source.program(tmp_path, Instantiation("k<1>", (("c1", 7), ("2", 8))))
    assert "constexpr int c1 = 7;\nconstexpr int c2 = 8;\nconstexpr int c3 = 0;" in program
    with pytest.raises(ToolchainError, match="no function constant c4"):
        source.program(tmp_path, Instantiation("k<1>", (("c4", 1),)))
    with pytest.raises(ToolchainError, match="defines the kernel other"):
        source.program(tmp_path, Instantiation("other<1>"))


def test_threadgroup_variables_add_up_as_in_metal():
    call = "  %v = tail call noalias ptr addrspace(3) @__threadgroup_variable(i32 noundef {}) #4\n"
    assert spir.threadgroup_bytes(call.format(4) + call.format(32)) == 48
