"""Every kernel in metal/ passes the strict check, at every instantiation that is listed."""

import pytest
from metal_snippets import ROOT, linux_only

from mlx_paged._toolchain import embed, strict, translate

pytestmark = linux_only

METAL = ROOT / "metal"
LISTS = sorted(f"instantiations/{path.name}" for path in METAL.rglob("*.metal"))


# A group starts first. Otherwise these long tests would come last, while other workers are idle.
@pytest.mark.xdist_group("strict")
@pytest.mark.parametrize("name", LISTS)
def test_is_valid_metal(name):
    findings = strict.check(translate.flatten(name, [METAL]))
    assert not findings, "\n".join(findings)


@pytest.mark.parametrize("header", embed.kernel_headers(ROOT))
def test_header_stands_alone(header):
    """The launchers compile one header at a time."""
    findings = strict.check(translate.flatten(header, [METAL]))
    assert not findings, "\n".join(findings)


def test_every_kernel_is_instantiated():
    defined = {
        kernel.name
        for header in embed.kernel_headers(ROOT)
        for kernel in translate.find_kernels((METAL / header).read_text())
    }
    instantiated = {
        function.partition("<")[0]
        for name in LISTS
        for function in strict.instantiations(translate.flatten(name, [METAL])).values()
    }
    assert defined and defined == instantiated
