"""The Python samples of each page run, in order, as one program."""

import re

import pytest
from support import ROOT

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
PROGRAMS = {
    name: "\n".join(samples)
    for name, page in PAGES.items()
    if (samples := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))
}
WITH_MODEL = [name for name, program in PROGRAMS.items() if "mlx_lm.load" in program]


def run_samples(name):
    assert "assert " in PROGRAMS[name]
    names = {}
    try:
        exec(compile(PROGRAMS[name], name, "exec"), names)
    finally:
        if "handle" in names:
            names["handle"].uninstall()


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name not in WITH_MODEL])
def test_samples(name, backend):
    run_samples(name)


@pytest.mark.download
@pytest.mark.parametrize("name", WITH_MODEL)
def test_samples_with_a_model(name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    run_samples(name)


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", PAGES[name].read_text())
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []
