"""`mlx-paged check`."""

import argparse
import re
import sys

import mlx_lm
import pytest
from kernel_lists import METAL, listed
from lm_support import uncompiled_fixture  # noqa: F401
from support import parse_launches

import mlx_paged as mp
from mlx_paged._cli import check, check_generation
from mlx_paged._ops import attention
from mlx_paged._testing.families import FAMILIES
from mlx_paged._toolchain import translate

# A GPU compiles one for each instantiation and set of function constants. These keep a cold check
# near a minute.
MOST_PIPELINES, MOST_OF_ATTENTION = 80, 40


def run():
    return check.run(argparse.Namespace(device=None))


def variants(host_names):
    """The paths through the attention kernel that these instantiations take."""
    found = set()
    for name in host_names:
        if match := re.fullmatch(r"paged_attention_(float|half|bfloat)(_hs.*)", name):
            size = {label: int(value) for label, value in re.findall(r"([a-z]+)(\d+)", match[2])}
            loop = "staged" if size["sk"] else "streamed"
            products = "plain FMA" if size["fma"] else loop
            found |= {(label, size[label]) for label in ("bs", "ps", "sb", "kv")}
            found |= {(products, match[1]), (loop, "sliced", size["ds"] > 1)}
            # uint8 differs from int8 only by an offset.
            found.add((loop, "latent" if size["lt"] else "kv", {2: 1}.get(size["kv"], size["kv"])))
    return found


def test_passes_and_launches_every_kernel(backend, monkeypatch, capfd):
    monkeypatch.setenv("MLX_PAGED_LOG", "1")
    status, (printed, log) = run(), capfd.readouterr()
    assert status == 0, printed
    for expected in ("mlx-paged 0.", "MLX 0.", " cores", f"{len(FAMILIES) + 1} passed, 0 failed"):
        assert expected in printed

    source = "".join(header.read_text() for header in METAL.rglob("*.h"))
    kernels = {kernel.name for kernel in translate.find_kernels(source)}
    launches = parse_launches(log)
    assert {launch.function for launch in launches} == (set() if backend == "cpu" else kernels)
    if backend != "simulator":  # it has Apple's sizes, as the lists do, and always as many cores
        return

    assert variants(launch.host_name for launch in launches) == variants(listed())
    pipelines = set(re.findall(r"(\w+) = (\w+)<.* threads(?:, constants([^,]*))?", log))
    turned_on = {n for *_, values in pipelines for n in re.findall(r"(\d+)=[1-9]", values)}
    constants = re.findall(r"constant \w+ (\w+) \[\[function_constant\((\d+)\)", source)
    assert [name for name, number in constants if number not in turned_on] == []
    assert len(pipelines) <= MOST_PIPELINES
    assert sum(function == "paged_attention" for _, function, _ in pipelines) <= MOST_OF_ATTENTION


def choose_families(monkeypatch, *names):
    monkeypatch.setattr(check, "FAMILIES", {name: FAMILIES[name] for name in names})


def start_workers_with(code, monkeypatch):
    program = f"import os\nfrom mlx_paged._cli import check_worker as w\n{code}\nw.main()"
    monkeypatch.setattr(check, "_WORKER_COMMAND", [sys.executable, "-c", program])


@pytest.fixture
def few_families(monkeypatch):
    choose_families(monkeypatch, "merging states", "split counts")
    start_workers_with("w.generate = lambda: None", monkeypatch)


def refuse(*arguments):
    raise RuntimeError("no pipeline")


@pytest.mark.parametrize(
    ("merge", "reason"),
    [(lambda outs, lses: (outs[0], lses[0]), "relative error"), (refuse, "no pipeline")],
)
def test_reports_a_failure_and_goes_on(merge, reason, few_families, monkeypatch, capsys):
    monkeypatch.setattr(attention, "merge_attention_states", merge)
    assert run() == 1
    printed = capsys.readouterr().out
    assert re.search(r"merging states +FAIL", printed) and reason in printed
    assert "2 passed, 1 failed" in printed


@pytest.mark.parametrize("method", ["attend", "_decode"])
def test_the_generation_notices_lost_tokens(method, monkeypatch):
    def attend(*arguments, **options):
        return original(*arguments, **options | {"window": 20})

    def decode(*arguments):
        return original(*arguments[:-1], arguments[-1] | {"window": 32})

    original = getattr(mp.KVPool, method)
    monkeypatch.setattr(mp.KVPool, method, attend if method == "attend" else decode)
    with pytest.raises(AssertionError, match="Not equal"):
        check_generation.generate()


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (r"""exec('assert 0, "one\\n\\ntwo"')""", "AssertionError: one\n\n    two"),
        ("os.kill(os.getpid(), 9)", "Its process ended with status -9."),
        ("os._exit(0)", "Its process ended with status 0."),
    ],
)
def test_reports_a_failure_in_a_worker_and_goes_on(fault, reason, monkeypatch, capsys):
    choose_families(monkeypatch, "merging states", "shared prefixes", "split counts")
    code = f"w.FAMILIES['shared prefixes'] = w.generate = lambda: {fault}"
    start_workers_with(code, monkeypatch)
    assert run() == 1
    lines = (
        rf"\nshared prefixes +FAIL\s+{reason}\nsplit counts +pass.*"
        rf"\ngeneration by the engine +FAIL\s+{reason}\n\n2 passed, 2 failed\n$"
    )
    assert re.search(lines, capsys.readouterr().out)


def test_reports_a_worker_that_crashes_on_its_way_out(few_families, monkeypatch, capsys):
    code = "w.generate = lambda: os.write(2, b'\\xe9') / 0"
    start_workers_with(f"import atexit; atexit.register(os._exit, 3); {code}", monkeypatch)
    assert run() == 1
    printed = capsys.readouterr().out
    assert printed.count("ended with status 3.") == 2 and "1 passed, 2 failed" in printed
    assert re.search(r"engine +FAIL\s+ZeroDivisionError.*\s+Its process ended", printed)


def test_workers_import_what_the_check_would(few_families, monkeypatch, tmp_path):
    (tmp_path / "only_here.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    start_workers_with("import only_here; w.generate = lambda: None", monkeypatch)
    assert run() == 0


def test_says_that_the_generation_needs_mlx_lm(few_families, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mlx_lm", None)
    assert run() == 0
    printed = capsys.readouterr().out
    assert "skipped: it needs mlx-lm" in printed and "2 passed, 0 failed" in printed


def test_names_the_version_of_mlx_lm(few_families, capsys):
    run()
    assert f"mlx-lm {mlx_lm.__version__}," in capsys.readouterr().out.splitlines()[0]


def test_shows_the_environment_without_the_api_key(few_families, monkeypatch, capsys):
    monkeypatch.setenv("MLX_PAGED_API_KEY", "a secret")
    run()
    printed = capsys.readouterr().out
    assert "MLX_PAGED_API_KEY=(hidden)" in printed and "secret" not in printed
    assert "MLX_PAGED_TUNING=/dev/null" in printed
