"""`mlx-paged tune`, and the file that it writes. No test judges a speed."""

import argparse
import json
import os
import subprocess
import sys

import mlx.core as mx
import pytest

from mlx_paged import _ext
from mlx_paged._base import dense, tuning
from mlx_paged._cli import check
from mlx_paged._cli import tune as _tune
from mlx_paged._testing import chunk, families
from mlx_paged._testing.problems import compare, to_numpy
from mlx_paged._testing.timing import chain
from mlx_paged._testing.workload import make_workload

WINNERS = {"simdgroups": 8, "tokens_per_split": 1024}


@pytest.fixture
def file(kernel_backend, tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_PAGED_TUNING", str(tmp_path / "new" / "tuning.json"))
    monkeypatch.setattr(families, "FAMILIES", {})
    yield tuning.path()
    monkeypatch.setenv("MLX_PAGED_TUNING", os.devnull)
    tuning.load()


@pytest.fixture
def defaults(file):
    found = _ext.tuning()
    assert not WINNERS.items() & found.items()
    return found


def tune():
    return _tune.run(argparse.Namespace(device=None))


def stored(file):
    return list(json.loads(file.read_text())["tunings"].values())


def test_runs_and_its_result_is_in_force(file, defaults, small_measurements, monkeypatch, capsys):
    monkeypatch.setattr(_tune, "REPEATS", 1)
    assert tune() == 0
    printed = capsys.readouterr().out
    assert "FAIL" not in printed and str(file) in printed
    for name, values in tuning.KERNEL_CHOICES.items():
        assert all(f"| {name}={value} " in printed for value in values)
    assert "gather_from=" in printed and tuning.in_force().items() >= stored(file)[0].items()
    assert _ext.tuning() == {name: (defaults | stored(file)[0])[name] for name in defaults}


def test_keeps_the_fastest_choice_that_is_right(file, defaults, monkeypatch, capsys):
    def seconds(layer, q, calls):
        now = _ext.tuning()
        by_split = {256: 0.9, 512: 0.1, 1024: 0.8}.get(now["tokens_per_split"], 1)
        return by_split * (0.5 if now["simdgroups"] == 8 else 1)

    def attention(*arguments, **options):
        assert _ext.tuning()["tokens_per_split"] != 512, "relative error 1"

    monkeypatch.setattr(_tune, "time_layer", seconds)
    monkeypatch.setattr(_tune, "calls_per_round", lambda layer, q: 1)
    monkeypatch.setattr(families, "attention", attention)
    monkeypatch.setattr(chunk, "can_gather", lambda workload: False)
    assert tune() == 0
    assert stored(file) == [WINNERS]
    assert "FAIL tokens_per_split=512: AssertionError: relative error 1" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["prompt_rows", "prompt_keys"])
def test_a_tile_is_checked_and_timed_on_prompts(name, monkeypatch):
    checked = []
    monkeypatch.setattr(families, "attention", lambda *batch, **_: checked.append(batch))
    trial = _tune.TRIALS[name]
    trial.check()
    assert checked and all(min(queries) > 16 for _, queries in checked)
    assert {x.queries == x.tokens for x in trial.batches if x.queries > 16} == {True, False}


@pytest.mark.parametrize(
    ("gathering_seconds", "expected"),
    [
        ([0.5, 0.6, 0.9, 1.2], 512),
        ([0.5] * 5, 128),
        ([0.99], 0),  # a tie goes to the way that copies nothing
    ],
)
def test_gathers_from_the_shortest_chunk_that_gains(gathering_seconds, expected, file, monkeypatch):
    """The times are for chunks from the longest down, where ours takes 1."""
    times = iter(gathering_seconds)
    monkeypatch.setattr(chunk, "can_gather", lambda workload: True)
    monkeypatch.setattr(chunk, "paged_and_gathered", lambda workload: (1, next(times)))
    monkeypatch.setattr(dense, "default_gather_from", lambda: 256)
    monkeypatch.setattr(families, "attention", lambda *_, **__: None)
    monkeypatch.setattr(_tune, "_choose", lambda defaults: {})
    monkeypatch.setattr(_tune, "time_layer", lambda layer, q, calls: layer)
    monkeypatch.setattr(_tune, "calls_per_round", lambda layer, q: 1)
    assert tune() == 0
    assert stored(file) == [{"gather_from": expected}] and tuning.gather_from() == expected


def test_both_ways_to_do_a_chunk_agree(fast_backend):
    workload = make_workload([70], 20, heads=4, kv_heads=2, head_dim=64, copies=1)
    paged, gathered = (chain(x, workload.q, 2) for x in chunk.paged_and_gathered(workload))
    compare(paged, to_numpy(gathered))


def test_never_gathers_if_the_two_ways_disagree(file, monkeypatch, capsys):
    monkeypatch.setattr(chunk, "can_gather", lambda workload: True)
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", lambda q, *_, **__: q)
    assert _tune._choose_gathering(512) == {"gather_from": 0}
    assert "FAIL gathering" in capsys.readouterr().out


def test_the_latest_version_up_to_this_one_applies(file, defaults, monkeypatch):
    def as_version(version):
        monkeypatch.setattr(tuning, "__version__", version)

    for version, tokens in {"0.9.0": 256, "0.10.0": 512, "0.12.0": 1024}.items():
        as_version(version)
        tuning.store({"tokens_per_split": tokens})
    for version, tokens in {"0.9.1": 256, "0.10.0": 512, "0.11.0": 512, "1.0": 1024}.items():
        as_version(version)
        tuning.load()
        assert _ext.tuning() == defaults | {"tokens_per_split": tokens}
    assert tuning.describe().endswith(f"(from {file}, tuned by 0.12.0)")
    tuning.store({})
    tuning.load()
    assert _ext.tuning() == defaults and len(stored(file)) == 4


@pytest.mark.parametrize(
    ("times", "wins"),
    [
        ([[0.9, 0.9], [0.92, 0.9], [0.9, 0.9]], True),
        ([[0.99, 0.99]] * 3, False),  # too little
        ([[0.8, 0.8], [1.0, 1.0], [0.8, 0.8]], False),  # not every time
        ([[0.5, 1.2]] * 3, False),  # at one batch's cost
    ],
)
def test_a_winner_beats_the_noise(times, wins):
    assert _tune.beats(times, [[1.0, 1.0], [1.1, 1.1], [1.0, 1.0]]) == wins


def test_stores_nothing_if_the_defaults_fail(file, monkeypatch, capsys):
    monkeypatch.setattr(families, "attention", lambda *_, **__: 1 / 0)
    assert tune() == 1
    assert "mlx-paged check" in capsys.readouterr().err and not file.exists()


def test_stores_no_winner_that_breaks_another_kernel(file, monkeypatch, capsys):
    tuning.store({"simdgroups": 2})
    monkeypatch.setattr(_tune, "_choose", lambda defaults: WINNERS)
    monkeypatch.setitem(
        families.FAMILIES, "large heads", lambda: 1 / (_ext.tuning()["simdgroups"] - 8)
    )
    assert tune() == 1
    assert "nothing is stored" in capsys.readouterr().err
    assert stored(file) == [{"simdgroups": 2}] and _ext.tuning()["simdgroups"] == 2


def test_refuses_a_path_that_is_no_file_before_it_times(file, capsys):
    file.mkdir(parents=True)
    assert tune() == 1
    error = capsys.readouterr().err
    assert "MLX_PAGED_TUNING" in error and "[1/" not in error


def test_a_cpu_has_nothing_to_tune(file, monkeypatch, capsys):
    monkeypatch.setenv("MLX_PAGED_SIMULATE", "0")
    with mx.stream(mx.cpu):
        assert tune() == 0
    assert "nothing to tune" in capsys.readouterr().out and not file.parent.exists()


def test_import_applies_it_and_check_says_so(file, defaults, kernel_backend, monkeypatch, capsys):
    if kernel_backend == "simulator" and mx.is_available(mx.gpu):
        pytest.skip("a new process starts on the GPU")
    tuning.store(WINNERS)
    code = "import json, mlx_paged; print(json.dumps(mlx_paged._ext.tuning()))"
    assert json.loads(subprocess.check_output([sys.executable, "-c", code])) == defaults | WINNERS

    tuning.load()
    monkeypatch.setattr(check, "FAMILIES", {})
    monkeypatch.setitem(sys.modules, "mlx_lm", None)
    check.run(argparse.Namespace(device=None))
    printed = capsys.readouterr().out
    assert "simdgroups=8, tokens_per_split=1024, " in printed and f"(from {file})" in printed


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("}\n}", "", "not JSON"),
        ("{", "[" * 10**5, "not JSON"),
        ('"format": 1', '"format": 2', "format 1"),
        ('"tunings": {', '"tunings": 3, "other": {', "format 1"),
        ("mlx-paged 0.", "mlx-paged 9.", "not tuned for this device and version"),
        (" cores", "0 cores", "not tuned for this device and version"),
        ("simdgroups", "simdgroup", "may hold fma_rows"),
        (": 8", ": 3", "must be one of (2, 4, 8), but is 3"),
        (": 8", ": 8.0", "but is 8.0"),
        (": 8", ': "8"', "but is '8'"),
        (": 8", f": {2**70}", "must be one of"),
        ('"simdgroups": 8', '"fma_rows": true', "but is True"),
        ('"simdgroups": 8', '"gather_from": 1', "gather_from in"),
    ],
    ids=lambda text: text[:16],
)
def test_a_bad_file_means_the_defaults(old, new, reason, file, defaults):
    tuning.store(WINNERS)
    tuning.load()
    assert _ext.tuning() == defaults | WINNERS
    file.write_text(file.read_text().replace(old, new))
    tuning.load()
    assert _ext.tuning() == defaults and reason in tuning.describe()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_survives_an_editor(encoding, file, defaults):
    tuning.store(WINNERS)
    file.write_text(file.read_text(), encoding, newline="\r\n")
    tuning.load()
    assert _ext.tuning() == defaults | WINNERS


def test_storing_loses_nothing(file):
    file.parent.mkdir()
    file.write_text("notes")
    assert tuning.store({}).read_text() == "notes"

    file.write_text(json.dumps({"format": 1, "tunings": {"another GPU": {"fma_rows": 1}}}))
    assert tuning.store({"simdgroups": 2}) is tuning.store(WINNERS) is None
    assert stored(file) == [{"fma_rows": 1}, WINNERS]
    assert len(list(file.parent.iterdir())) == 2
