"""What the compile checks build from metal/ is what the library asks for at run time."""

import os
import re
import sys
from pathlib import Path

import pytest
from kernel_lists import METAL, listed, parse
from support import ROOT, parse_launches
from wheels import run

from mlx_paged._toolchain import constant_ids


@pytest.mark.skipif(sys.platform != "linux", reason="needs the simulator")
def test_tuned_launches_are_listed():
    variables = {
        "MLX_PAGED_LOG": "1",
        "MLX_PAGED_SIMULATE": "1",
        "MLX_PAGED_TILES": "apple",
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]),
    }
    program = Path(__file__).with_name("dry_launches.py")
    launched = {
        (launch.host_name, parse(f"{launch.function}<{launch.arguments}>"))
        for launch in parse_launches(run(sys.executable, program, env=os.environ | variables))
    }
    assert not launched - listed().items()
    kernels = {function for function, _ in listed().values()}
    assert {function for _, (function, _) in launched} == kernels


def test_the_host_gets_the_indices_of_the_function_constants():
    source = "".join(header.read_text() for header in METAL.rglob("*.h"))
    declared = re.findall(r"constant (\w+) (\w+) \[\[function_constant\((\d+)\)\]\];", source)
    generated = re.findall(r"ConstantId<(\w+)> (\w+){(\d+)}", constant_ids.generate(ROOT))
    assert declared
    assert sorted(declared) == sorted(generated)


def test_two_function_constants_cannot_have_one_index(tmp_path):
    (tmp_path / "metal").mkdir()
    for name in ("first", "second"):
        (tmp_path / f"metal/{name}.h").write_text(f"constant int {name} [[function_constant(7)]];")
    with pytest.raises(ValueError, match="first and second are both function constant 7"):
        constant_ids.generate(tmp_path)
