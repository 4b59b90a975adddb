"""The benchmarks' parts, on tiny shapes. No test judges a speed."""

import json
import os
import sys

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.tokenizer_utils import BPEStreamingDetokenizer
from support import reads_recent_mlx_kernels

from benchmarks import harness
from benchmarks.kv import formats, latent_formats
from benchmarks.lm import gaps, generators, models, speculation, streams, trace
from benchmarks.ops import contenders, sweep, sweep_cases, sweep_report
from benchmarks.server import agent, pressure, throughput
from mlx_paged import _ext
from mlx_paged._testing.cases import Case
from mlx_paged._testing.problems import compare, to_numpy
from mlx_paged._testing.reference import attention
from mlx_paged._toolchain import translate

TINY = Case(2, 32, head_dim=64)

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs the Linux toolchain")


def fails(case, timed):
    raise RuntimeError("no plan")


def crashes(case, timed):
    os._exit(1)


def answers(case, timed):
    return {"seconds": 2.0} if timed else {}


def test_a_failing_or_crashing_job_does_not_stop_the_sweep(tmp_path):
    jobs = [sweep.Job("cases", job, TINY, "one") for job in (fails, crashes, answers)]
    report = sweep.sweep(jobs, True, tmp_path / "sweep.json")
    assert json.loads((tmp_path / "sweep.json").read_text()) == report
    assert report["cases"] == {str(TINY): {**TINY._asdict(), "seconds": 2.0}}
    assert report["failures"][0] == f"fails: {TINY}: RuntimeError: no plan"
    assert report["failures"][1].startswith(f"crashes: {TINY}: BrokenProcessPool")


def test_contenders_give_what_the_report_reads(small_measurements):
    figures = contenders.paged(TINY, True) | contenders.mlx_lm_8_bit(TINY, True)
    report = make_report({TINY: figures})
    report["host"][str(TINY)] = contenders.host_cost(TINY, True)
    assert figures["working_bytes"] >= 2 * 32 * 64 * 2  # the output
    text = sweep_report.as_text(report)
    for target in ("Over mx.fast SDPA, each", "int8 over mlx-lm", "Host's time over"):
        assert target in text and f"not measured: {target}" not in text


def test_a_ratio_that_was_timed_interleaved_counts(small_measurements):
    int8 = TINY._replace(cache="int8")
    assert sweep.baseline_of(sweep.Case(8, 512, cache="int8")) == sweep.Case(8, 512)
    interleaved = sweep.do(sweep.Job("cases", contenders.interleaved, int8, "one", TINY), True)
    apart = {"bytes": 1, "working_bytes": 1, "seconds": 1}
    share = contenders.beside_bandwidth(int8, True)
    report = make_report({TINY: apart, int8: apart | interleaved | share})
    assert sweep_report.bandwidth_shares(report) == {str(TINY): 0.01, str(int8): share["share"]}
    targets = sweep_report.targets(report)
    (ratios,) = [x.ratios for x in targets if x.what == "int8 over our bfloat16"]
    assert ratios == {str(int8): 1 / interleaved["over_baseline"]}


def make_report(cases):
    return {
        "device": "GPU",
        "mlx_version": "0",
        "on_gpu": True,
        "large_bytes": 100,
        "tenfold": {"base": "1 x 10", "context": "1 x 100", "batch": "10 x 10"},
        "bandwidth": {"slow": 50, "fast": 100},
        "cases": {str(case): case._asdict() | figures for case, figures in cases.items()},
        "shapes": {},
        "host": {},
        "failures": [],
    }


def test_targets():
    def figures(size, seconds, **peers):
        times = {f"{peer}_seconds": time for peer, time in peers.items()}
        return {"bytes": size, "working_bytes": 10, "seconds": seconds, **times}

    cases = {
        Case(1, 10): figures(10, 1, sdpa=0.5, metal=1),
        Case(1, 100): figures(100, 1.25, sdpa=10, torch=1.25, metal=2.5),
        Case(1, 100, group=2): figures(100, 1, metal=1),
        Case(1, 100, cache="int8"): figures(50, 0.625),
        Case(1, 100, layout="vLLM"): figures(100, 2.5),
        Case(9, 9): {"metal_seconds": 1},  # ours failed
    }
    lines = sweep_report.as_text(make_report(cases)).splitlines()
    for start, end in [
        ("MISSED in 1 of 2: Share of bandwidth", "0.80 at 1 x 100; median 0.90"),
        ("met: Over dense cuDNN", "1.00 at 1 x 100"),
        ("met: Over MLX's Metal kernel", "2.00 at 1 x 100"),
        ("met: Over mx.fast SDPA, geometric mean", "2.00 at 2 cases"),
        ("MISSED in 1 of 2: Over mx.fast SDPA, each", "0.50 at 1 x 10; median 4.25"),
        ("met: int8 over our bfloat16", "2.00 at 1 x 100, int8"),
        ("MISSED in 1 of 1: Time in vLLM's layouts", "2.00 at 1 x 100, vLLM layout"),
        ("not measured: Host's time", "(at most 2)"),
        ("met: Time for ten times", "1.25 at the context"),
        ("met: Memory for ten times", "5.50 at the context"),
    ]:
        assert any(line.startswith(start) and line.endswith(end) for line in lines), start


def test_names_are_stable_and_distinct():
    """Stored runs are compared by them."""
    cases = sweep_cases.DECODES + sweep_cases.CORE_SHAPES + sweep_cases.FURTHER_SHAPES
    cases += sweep_cases.CORE_VARIANTS + sweep_cases.FURTHER_VARIANTS
    names = set(map(str, cases))
    assert len(names) == len(set(cases))
    assert names >= {
        "8 x 16k, 64 heads",
        "1 x 6000, prompt, 64 heads, head size 64, int8",
        "12 x 21000, 4 queries, 16/2 heads, head size 256",
        "1 x 8k, 512 queries, beside 32 decodes",
        "8 x 3000, prompt, ragged",
    }


def test_jobs_without_peers_are_only_ours():
    jobs = sweep.list_jobs(sweep_cases.SUITES, 2, peers=False)
    assert {job.contender for job in jobs} == {contenders.bandwidth, contenders.paged_alone}
    assert len(jobs) == 1 + sum(map(len, sweep_cases.SUITES.values()))


def test_shapes_give_what_the_report_reads(small_measurements):
    chunk = Case(1, 50, head_dim=64, kv_heads=1, queries=20)
    mixed = chunk._replace(decodes=2)
    assert (mixed.lengths(), mixed.query_counts()) == ([50] * 3, [1, 1, 20])
    shapes = {case: contenders.paged_alone(case, True) for case in (chunk, mixed)}
    shapes[chunk] |= contenders.mlx_sdpa(chunk, True)
    text = sweep_report.as_text(make_shapes_report(shapes, core=[mixed]))
    assert "Over mx.fast SDPA" in text and f"at {mixed}" in text


def test_variants_give_what_the_report_reads(small_measurements):
    latent = Case(2, 50, group=4, head_dim=72, kv_heads=1, latent_dims=64)
    sparse = latent._replace(selected=16)
    masked = Case(1, 20, head_dim=64, kv_heads=1, queries=20, mask="bool")
    assert sweep_report.usual_of(sparse) == latent._replace(tokens=16)
    cases = latent, latent._replace(cache="int8"), sparse, masked
    shapes = {case: contenders.paged_alone(case, True) for case in cases}
    assert shapes[latent]["bytes"] == 2 * 64 * 72 * 2
    for case in (sparse, masked):
        shapes[case] |= contenders.interleaved((case, sweep_report.usual_of(case)), True)
    text = sweep_report.as_text(make_shapes_report(shapes, core=cases))
    assert all(f"at {case}" in text for case in (latent, sparse, masked))


def make_shapes_report(shapes, core):
    report = make_report(shapes)
    return report | {"cases": {}, "shapes": report["cases"], "core_shapes": list(map(str, core))}


def test_targets_of_shapes():
    def figures(seconds, **others):
        return {"bytes": 90, "seconds": seconds} | {f"{x}_seconds": t for x, t in others.items()}

    prompt = Case(1, 100, queries=100)
    core = {
        prompt: figures(1, flash=2, torch=0.5),
        Case(1, 100, queries=50): figures(2, flash=1, torch=1),
        prompt._replace(cache="int8"): figures(2),
        Case(1, 100, queries=4): figures(1, flash=0.9),
        Case(1, 100, head_dim=512): figures(1),
        Case(1, 100, queries=50, decodes=2): figures(3, apart=2),
    }
    further = {Case(1, 50, queries=50): figures(1, flash=0.1), Case(9, 9): {"flash_seconds": 1}}
    report = make_shapes_report(core | further, core)
    earlier = make_shapes_report({prompt: figures(3)}, core)
    lines = sweep_report.as_text(report, earlier).splitlines()
    for start, end in [
        (f"| {prompt}  ", " 3.00 |"),
        ("met: Prompts and chunks over FlashAttention-2, geometric", "1.00 at 2 cases"),
        ("MISSED in 1 of 2: Prompts and chunks", "0.50 at 1 x 100, 50 queries; median 1.25"),
        ("no target: Prompts and chunks over cuDNN", "0.50 at 2 cases"),
        ("MISSED in 1 of 1: Prompts from int8", "0.50 at 1 x 100, prompt, int8"),
        ("met: Drafts", "0.90 at 1 x 100, 4 queries"),
        ("met: Share of bandwidth, decode at head size 512", "0.90 at 1 x 100, head size 512"),
        ("MISSED in 1 of 1: A mixed batch", "1.50 at 1 x 100, 50 queries, beside 2 decodes"),
        ("MISSED in 1 of 1: Prompts and chunks", "0.10 at 1 x 50, prompt"),
    ]:
        assert any(line.startswith(start) and line.endswith(end) for line in lines), start


def simulated_kernel(launch):
    """Binds by slot what the CUDA entry point passes, in its order."""
    from benchmarks.ops.peers import vector_peer

    limits = "template <typename T> struct Limits { STATIC_CONST T finite_min = -65504; };\n"
    common = translate.flatten("common.h", [vector_peer.metal_peers.ROOT / "metal"])
    source = translate.to_clang(common + limits + vector_peer.metal_source())
    _, parameters, _, arguments = vector_peer.cuda_entry(launch).strip().splitlines()[:4]
    names = [parameter.split()[-1] for parameter in parameters.strip(" ){").split(", ")]
    buffers = vector_peer.buffers_of(launch)
    scalar_types = {"int&": np.int32, "size_t&": np.uint64, "float&": np.float32}

    def run(inputs):
        outputs = [mx.full(shape, np.nan, dtype) for shape, dtype in launch.outputs.values()]
        arrays = dict(zip(names, [*inputs, *outputs], strict=True))
        read, written = {}, {}
        for slot, text in enumerate(arguments.strip(" );").split(", ")):
            if text in arrays:
                (written if text in launch.outputs else read)[slot] = arrays[text]
            elif text != "{}":
                read[slot] = mx.array(scalar_types[buffers[slot].type.split()[-1]](text))
        _ext.simulate(
            source,
            function=launch.function,
            template_arguments=launch.template_arguments,
            constants={**dict.fromkeys(range(20, 26), False), 27: 0, **launch.constants},
            params=b"",
            inputs=read,
            outputs=written,
            grid=launch.grid,
            threads=launch.threads,
        )
        return outputs

    return run


@linux_only
@reads_recent_mlx_kernels
def test_mlx_prefill_kernel_compiles():
    from benchmarks.ops.peers import steel_peer

    assert b"entry" in steel_peer.build(80)


@linux_only
@pytest.mark.parametrize(
    ("sequences", "group", "tokens", "kernel"),
    [(2, 2, 70, ""), (2, 2, 1030, "_2pass_1"), (1, 8, 8192, "_2pass_1_gqa")],
)
def test_mlx_decode_kernels_are_launched_rightly(sequences, group, tokens, kernel, monkeypatch):
    from benchmarks.ops.peers import vector_peer

    monkeypatch.setenv("MLX_PAGED_SIMULATE_UNCHECKED", "1")
    with mx.stream(mx.cpu):
        mx.random.seed(0)
        kv_heads = sequences
        q = 2 * mx.random.normal((sequences, kv_heads * group, 1, 64)).astype(mx.bfloat16)
        k, v = mx.random.normal((2, sequences, kv_heads, tokens, 64)).astype(mx.bfloat16)
        launches = vector_peer.launches(q.shape, k.shape)
        assert launches[0].function == f"sdpa_vector{kernel}"
        for launch in launches:
            constants = tuple(launch.constants.items())
            assert b"entry" in vector_peer.build(vector_peer.cuda_entry(launch), constants, 80)

        out = vector_peer.vector_attention(q, [(k, v)], simulated_kernel)(q, 0)
        arrays = map(to_numpy, (q[:, :, 0], k, v))
        compare(out[:, :, 0], attention(*arrays, None, np.full(sequences, tokens))[0])


DENSE = models.Shape("dense", "tiny")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture
def cpu(monkeypatch):
    """Elsewhere, compiling kernels would take longer than these tests."""
    monkeypatch.setenv("MLX_PAGED_SIMULATE", "0")
    with mx.stream(mx.cpu):
        yield


def test_targets_are_judged_and_ways_take_turns(capsys):
    bounds = [{"least": 2}, {"least": 3}, {"most": 2}, {"most": 1}, {}]
    harness.print_targets(harness.Target("x", 2, **bound) for bound in bounds)
    verdicts = [line.split()[-2] for line in capsys.readouterr().out.splitlines()[3:]]
    assert verdicts == ["met", "MISSED", "met", "MISSED", "|"]
    order = iter(range(4))
    ways = [lambda: ("a", next(order)), lambda: ("b", next(order))]
    assert harness.take_turns(0, ways) == [("a", 0), ("b", 1)]
    assert harness.take_turns(1, ways) == [("a", 3), ("b", 2)]


def test_speeds_and_gaps_of_streams():
    early, late = streams.Stream(0, [1, 2, 2, 5]), streams.Stream(1, [3, 4, 7, 8])
    assert streams.overall_speed([early, late]) == 8 / 8
    assert streams.decode_speed([early, late]) == 4 / 5
    assert [early.longest_gap(*span) for span in [(0, 2), (3, 4), (4, 9)]] == [1, 3, 4]


@pytest.mark.parametrize("kind", models.KINDS)
def test_a_random_model_replies_in_words_that_encode_to_its_tokens(kind, saved):
    shape = models.Shape(kind, "tiny")
    model, tokenizer = mlx_lm.load(models.saved_model(shape, saved))
    assert isinstance(tokenizer.detokenizer, BPEStreamingDetokenizer)
    assert len(tokenizer) == shape.config["vocab_size"] and not tokenizer.eos_token_ids
    assert tokenizer.encode(shape.random_text().text(50)) == shape.random_text().tokens(50)
    chat = [{"role": "user", "content": shape.random_text().text(3)}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
    pieces = list(mlx_lm.stream_generate(model, tokenizer, prompt, max_tokens=4))
    chat.append({"role": "assistant", "content": "".join(piece.text for piece in pieces)})
    seen = prompt + [piece.token for piece in pieces]

    def kept_before(role):
        later = tokenizer.apply_chat_template([*chat, {"role": role, "content": ""}])
        return trace.common_length(seen, later)

    assert kept_before("tool") == len(prompt) + 4
    assert kept_before("user") == len(prompt) - 4  # the empty thought is gone


def test_the_trace_counts_what_a_perfect_cache_computes(saved):
    class Perfect:
        def __init__(self):
            self.trie, self.restarts = {}, 0

        def reply(self, messages, prompt, max_tokens):
            text = words.text(max_tokens)
            tokens, node, computed = tokenizer.encode(text), self.trie, 0
            for position, token in enumerate(prompt + tokens):
                computed += position < len(prompt) and token not in node
                node = node.setdefault(token, {})
            return trace.Reply(text, tokens, computed)

        def restart(self):
            self.restarts += 1

    _, tokenizer = mlx_lm.load(models.saved_model(DENSE, saved))
    words, perfect = DENSE.random_text(), Perfect()
    counts = trace.Replay(perfect, tokenizer, words, scale=0.01).run()
    assert counts.new == counts.computed and set(counts.new) == set(trace.EVENTS)
    assert counts.new["First"] == counts.sent["First"] and perfect.restarts == 1


def test_the_engine_replays_the_trace(saved, cpu):
    (target,) = agent.compare([DENSE], saved, ["engine"], scale=0.02)
    assert 1 <= target.found <= 1.1


def test_the_engine_is_timed_beside_generators_and_a_long_prompt(saved, cpu):
    targets = gaps.compare(DENSE, 600, 2, 0.05, rounds=1)
    for shape, count in [(DENSE, 1), (models.Shape("hybrid", "tiny"), 2)]:
        targets += generators.compare(shape, saved, count, 10, 5, rounds=1)
    assert len(targets) == 6 and all(target.found > 0 for target in targets)


def test_cache_formats_are_timed_and_weighed(small_measurements, cpu):
    for queries in (1, 40):
        shape = formats.Shape(2, 200, queries, (2, 1, 64))
        times = formats.time_formats(shape, ["auto", "int4"], rounds=1)
        assert formats.speed_targets("decode", times)[0].found == times["auto"] / times["int4"]
    held, _ = formats.compare_memory(["auto", "int4"], 512, 256)
    assert held.found == 17 / 64 + 144 / 512


def test_large_rotary_dims_spoil_int8_latents_and_not_fp8_ones(cpu):
    (int8, fp8), (large_int8, large_fp8) = (latent_formats.errors(x, 64, draws=2) for x in (1, 50))
    assert 0 < int8 < fp8 < 0.06 and large_fp8 < 0.06 and large_int8 > 10 * int8


def test_a_foretold_reply_is_drafted_from_its_prompt(cpu):
    words = DENSE.random_text()
    with speculation.make_engines(models.make_model(DENSE), None, 10**7) as engines:
        bodies = speculation.with_reply_in_prompt(engines.plain, words, 2, 30)
        result = speculation.compare("", engines, bodies.copy, rounds=1)
        # How deep it drafts depends on times, but it always tries at first.
        assert engines.drafting.stats.accepted_tokens > 0 and result.equal_replies == 1


def test_both_servers_stream_all_that_is_asked(saved):
    load = throughput.Load(streams=2, prompt_tokens=10, tokens=4)
    targets = throughput.compare(DENSE, saved, ["serve", "stock"], ["plain", "seeds"], load, 1)
    assert [target.least for target in targets] == [1.6, None, None]
    assert all(target.found > 0 for target in targets)


def test_a_stream_is_timed_under_pressure(saved, capsys):
    load = pressure.Load(seconds=0.1, waiting=3, oversized_bytes=600_000)
    targets = pressure.compare(DENSE, saved, ["waiting", "oversized"], load, rounds=1)
    assert [target.least for target in targets] == [None, 0.9, 0.9]
    assert "| 400 after " in capsys.readouterr().out
