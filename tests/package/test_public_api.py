"""Code that was written for an earlier release still finds its names and parameters."""

import importlib
import inspect
import json
import typing
from pathlib import Path

import pytest

# Each public name, with its parameters as `name` or `name=default`. Add to it; never take away.
PUBLISHED = json.loads(Path(__file__).with_name("public_api.json").read_text())
MODULES = ["mlx_paged", "mlx_paged.lm"]


def public_objects():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{module.__name__}.{name}", value
            for member, attribute in vars(value).items() if inspect.isclass(value) else ():
                if not member.startswith("_"):
                    yield f"{module.__name__}.{name}.{member}", attribute


def parameters_of(value):
    """Those that can go by position, in order; then `*`; then those that go by keyword."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return []
    parameters = inspect.signature(value).parameters.values()

    def spelt(kind):
        bare = (x.replace(annotation=x.empty) for x in parameters if x.kind is kind)
        return list(map(str, bare))

    kinds = inspect.Parameter
    return [*spelt(kinds.POSITIONAL_OR_KEYWORD), "*", *spelt(kinds.KEYWORD_ONLY)]


OBJECTS = dict(public_objects())


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_name_keeps_its_parameters(name):
    old, new = PUBLISHED[name].split(), parameters_of(OBJECTS[name])
    by_position = old.index("*") if old else 0
    assert new[:by_position] == old[:by_position]
    assert set(old) <= set(new)
    assert all("=" in added for added in set(new) - set(old))


@pytest.mark.parametrize("name", OBJECTS)
def test_nothing_returns_any(name):
    function = getattr(OBJECTS[name], "fget", OBJECTS[name])
    if inspect.isfunction(function):
        for variant in [function, *typing.get_overloads(function)]:
            assert variant.__annotations__["return"] is not typing.Any
