"""`mlx-paged bench`, and the workloads and timing under it. No test judges a speed."""

import json
import sys
import time

import mlx.core as mx
import pytest

from mlx_paged import _cli
from mlx_paged._cli import bench as _bench
from mlx_paged._ops import attention
from mlx_paged._testing import timing, workload
from mlx_paged._testing.cases import Case, checked_layers

CASES = [Case(2, 48, group=2, head_dim=64), Case(1, 32, cache="int8")]


@pytest.fixture
def bench(small_measurements, monkeypatch, capsys):
    monkeypatch.setattr(_bench, "CASES", CASES)

    def run(*options):
        monkeypatch.setattr(sys, "argv", ["mlx-paged", "bench", *options])
        with pytest.raises(SystemExit) as stop:
            _cli.main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_json_is_all_that_goes_to_standard_output(bench, fast_backend):
    code, out, err = bench("--json")
    report = json.loads(out)
    assert code == 0 and "[3/3] 1 x 32, int8" in err
    assert report["bandwidth"] == max(report["bandwidth_by_method"].values()) > 0
    # K and V in 2 bytes; and in 1, with a float32 scale each.
    assert [x["bytes"] for x in report["results"]] == [2 * 48 * 8 * 2 * 128, 32 * 8 * 2 * 132]
    for result in report["results"]:
        assert result["speed_up"] == result["sdpa_seconds"] / result["seconds"]
        rate = result["bandwidth_share"] * report["bandwidth"]
        assert rate == pytest.approx(result["bytes"] / result["seconds"])


def test_a_megabyte_is_a_million_bytes(bench):
    report = json.loads(bench("--json")[1])
    report["results"][0]["bytes"] = 500_000_000
    assert " 500.0 MB " in _bench._as_text(report)


def test_a_wrong_result_is_not_timed_and_the_rest_are(bench, monkeypatch):
    attend = attention.paged_attention

    def skips_keys_of_int8(q, k, v, tables, lengths, **options):
        return attend(q, k, v, tables, lengths // (2 if options else 1), **options)

    monkeypatch.setattr(attention, "paged_attention", skips_keys_of_int8)
    code, out, _ = bench()
    assert code == 1 and "FAIL 1 x 32, int8: AssertionError: relative error" in out
    rows = [line for line in out.splitlines() if line.startswith("|")]
    assert len(rows) == 3 and "2 x 48, 16 heads, head size 64" in rows[2] and "%" in rows[2]


def test_prompts_chunks_and_drafts(bench, fast_backend, monkeypatch):
    small = {"group": 2, "head_dim": 64, "kv_heads": 1}
    shapes = [(1, 320, 320), (1, 640, 320), (2, 37, 3)]
    monkeypatch.setattr(_bench, "CASES", [Case(s, t, queries=q, **small) for s, t, q in shapes])
    code, out, _ = bench("--json")
    prompt, chunk, drafts = json.loads(out)["results"]
    assert code == 0 and "prompt" in prompt["name"] and chunk["tokens"] == 2 * chunk["queries"]
    assert drafts["operations"] == 2 * (35 + 36 + 37) * 2 * 4 * 64


@pytest.mark.parametrize("fault", [{"causal": False}, {"window": 30}])
def test_the_check_sees_a_prompt_whose_first_or_last_rows_are_wrong(fault):
    drawn = Case(2, 45, head_dim=64, queries=45, ragged=True).workload(copies=1)
    drawn.check_exactly(drawn.paged()(drawn.q, 0))
    with pytest.raises(AssertionError, match="relative error"):
        drawn.check_exactly(drawn.paged(**fault)(drawn.q, 0))


def test_refuses_the_simulator(bench, monkeypatch):
    monkeypatch.setenv("MLX_PAGED_SIMULATE", "1")
    with mx.stream(mx.cpu):
        code, out, err = bench()
    assert (code, out) == (1, "") and "MLX_PAGED_SIMULATE" in err


@pytest.mark.parametrize("layout", ["paged", "vLLM", "FlashAttention", "dense"])
@pytest.mark.parametrize("cache", ["float32", "float16", "uint8", "fp8"])
def test_every_copy_holds_the_same_cache(cache, layout, small_measurements):
    with mx.stream(mx.cpu):
        drawn = Case(2, 32, head_dim=64, cache=cache, layout=layout).workload()
        ours, _ = checked_layers(drawn)
        assert len(drawn.caches) * drawn.nbytes >= workload.ROTATED_BYTES > drawn.nbytes
        assert mx.array_equal(ours(drawn.q, 0), ours(drawn.q, len(drawn.caches) - 1))


def test_the_check_sees_one_block_in_16_missing_from_a_long_context():
    drawn = Case(1, 8192, group=1, head_dim=64).workload(copies=1)
    out = attention.paged_attention(drawn.q, *drawn.caches[0], drawn.tables, drawn.lengths - 512)
    with pytest.raises(AssertionError, match="relative error"):
        drawn.check_exactly(out)


@pytest.mark.parametrize("pipelined", [False, True])
def test_a_time_is_per_call_and_leaves_out_the_warm_up(pipelined, monkeypatch):
    """On this clock only evaluation takes time: 3 s a call, and 100 s at first."""
    monkeypatch.setattr(timing, "on_gpu", lambda: pipelined)
    evaluate, done = mx.eval, []
    monkeypatch.setattr(mx, "eval", lambda x: (evaluate(x), done.append(int(x[0]))))
    monkeypatch.setattr(time, "perf_counter", lambda: 3.0 * done[-1] + 100 if done else 0.0)
    turns = []

    def layer(x, call):
        turns.append(call)
        return x + 1

    assert timing.time_layer(layer, mx.zeros(1), calls=4) == 3
    assert turns == list(range(len(turns)))
