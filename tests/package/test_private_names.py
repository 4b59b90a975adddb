"""What the package takes from mlx-lm beyond its public names can break with any release."""

import ast
import collections
from pathlib import Path

import mlx_lm
from support import ROOT

OURS = {path: ast.parse(path.read_text()) for path in (ROOT / "python").rglob("*.py")}


def is_private(name):
    return isinstance(name, str) and name.startswith("_") and not name.endswith("__")


def defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.id if isinstance(node, ast.Name) else node.attr


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None) or ""
            yield from (f"{module}.{alias.name}".strip(".").split(".") for alias in node.names)


def looked_up(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            yield getattr(node.args[1], "value", None)


def test_at_most_five_private_names_of_mlx_lm_and_all_in_one_file():
    """A name counts if it is imported from mlx-lm, or is in its source and defined nowhere here."""
    theirs = "".join(path.read_text() for path in Path(mlx_lm.__file__).parent.rglob("*.py"))
    own = {name for tree in OURS.values() for name in defined(tree)}
    own |= set(dir(collections.namedtuple("Any", ())))
    users = collections.defaultdict(set)
    for path, tree in OURS.items():
        names = {n for n in looked_up(tree) if is_private(n) and n not in own and n in theirs}
        names |= {n for parts in imported(tree) if parts[0] == "mlx_lm" for n in parts}
        for name in filter(is_private, names):
            users[name].add(path.name)
    assert len(users) <= 5 and len(set().union(*users.values())) <= 1, dict(users)


def test_no_mock_outside_the_tests():
    programs = [path for name in ("benchmarks", "examples") for path in (ROOT / name).rglob("*.py")]
    trees = OURS | {path: ast.parse(path.read_text()) for path in programs}
    assert [path for path, tree in trees.items() if any("mock" in n for n in imported(tree))] == []
