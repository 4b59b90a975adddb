"""In metal/ and cpp/, a folder includes only the folders below it."""

import re

import pytest
from support import ROOT

# From the bottom up. Folders of one layer do not include each other.
LAYERS = {
    "metal": [{"shared"}, {"simd"}, {"plan", "kv"}, {"attention", "write"}, {"instantiations"}],
    "cpp": [{"cpu", "gpu"}, {"launchers"}, {"ops"}, {"bindings"}],
}


@pytest.mark.parametrize("tree", LAYERS)
def test_includes_point_down(tree):
    height = {folder: i for i, layer in enumerate(LAYERS[tree]) for folder in layer}
    assert {path.name for path in (ROOT / tree).iterdir() if path.is_dir()} == height.keys()
    upward = [
        f"{path.relative_to(ROOT)} includes {included}/"
        for folder in height
        for path in (ROOT / tree / folder).rglob("*.*")
        for included in re.findall(r'#include "(\w+)/', path.read_text())
        if included != folder and height.get(included, -1) >= height[folder]
    ]
    assert not upward
