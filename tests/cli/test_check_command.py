"""`mlx-paged check`."""

import argparse
import subprocess
import sys

import pytest
from support import ROOT, parse_launches

from mlx_paged._cli import check
from mlx_paged._ops import attention
from mlx_paged._testing.families import FAMILIES
from mlx_paged._toolchain import translate


def test_passes_and_launches_every_kernel(backend, monkeypatch):
    monkeypatch.setenv("MLX_PAGED_LOG", "1")
    device = "gpu" if backend == "gpu" else "cpu"
    command = [sys.executable, "-m", "mlx_paged", "check", "--device", device]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    for expected in ("mlx-paged 0.", "MLX 0.", " cores", f"{len(FAMILIES)} passed, 0 failed"):
        assert expected in result.stdout

    sources = [header.read_text() for header in (ROOT / "metal").rglob("*.h")]
    kernels = {kernel.name for source in sources for kernel in translate.find_kernels(source)}
    launched = {launch.function for launch in parse_launches(result.stderr)}
    assert launched == (set() if backend == "cpu" else kernels)


def refuse(*arguments):
    raise RuntimeError("no pipeline")


@pytest.mark.parametrize(
    ("merge", "reason"),
    [(lambda outs, lses: (outs[0], lses[0]), "relative error"), (refuse, "no pipeline")],
)
def test_reports_a_failure_and_goes_on(merge, reason, monkeypatch, capsys):
    monkeypatch.setattr(attention, "merge_attention_states", merge)
    assert check.run(argparse.Namespace(device=None)) == 1
    printed = capsys.readouterr().out
    assert "FAIL" in next(line for line in printed.splitlines() if "merging" in line)
    assert reason in printed
    assert f"{len(FAMILIES) - 1} passed, 1 failed" in printed
