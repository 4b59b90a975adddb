"""The instantiations that metal/instantiations/*.metal list."""

from functools import cache

from support import ROOT

from mlx_paged._toolchain import strict, translate

METAL = ROOT / "metal"


@cache
def listed():
    """Maps each host name to its kernel and template arguments."""
    return {
        host_name: parse(instantiation)
        for path in sorted(METAL.rglob("*.metal"))
        for host_name, instantiation in strict.instantiations(
            translate.flatten(f"instantiations/{path.name}", [METAL])
        ).items()
    }


def parse(instantiation):
    function, _, arguments = instantiation.removesuffix(">").partition("<")
    return function, tuple(argument.strip() for argument in arguments.split(","))
