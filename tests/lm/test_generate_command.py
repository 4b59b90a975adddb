"""`mlx-paged generate`, on a tiny model in a folder."""

import io
import json
import re
import signal
import sys

import mlx.core as mx
import mlx_lm
import pytest
from lm_support import make_model, save_model
from mlx.utils import tree_flatten
from mlx_lm import generate
from mlx_lm.tuner.utils import linear_to_lora_layers

import mlx_paged as mp
from mlx_paged import _cli, lm

PROMPTS = ["w5 w6 w7 " * 200, "w9"]


@pytest.fixture
def command(folder, monkeypatch, capsys):
    def run(*arguments, stdin=b""):
        argv = ["mlx-paged", "generate", "--model", folder, "--max-tokens", "6", *arguments]
        monkeypatch.setattr(sys, "argv", argv)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            _cli.main()
        return exit.value.code, *capsys.readouterr()

    return run


def stock_reply(folder, prompt):
    return generate(*mlx_lm.load(folder), f"w1 {prompt} w2", max_tokens=6)


def test_one_prompt(folder, command):
    code, out, err = command("--prompt", "w9")
    assert (code, out) == (0, stock_reply(folder, "w9") + "\n")
    pattern = r"Prompt 3 tokens at [\d.]+/s; generated 6 tokens at [\d.]+/s; cache .*\n"
    assert re.fullmatch(pattern, err)


def test_a_megabyte_is_that_of_the_budget_s_flag(command, monkeypatch):
    monkeypatch.setattr(mp.BlockManager, "peak_used_bytes", property(lambda _: 500_000_000))
    assert "cache 500.0 MB at most" in command("--prompt", "w9")[2]


def test_replies_come_in_order_after_progress(folder, command):
    code, out, err = command("--prompt", PROMPTS[0], "--prompt", PROMPTS[1])
    replies = [f"[{n}] {stock_reply(folder, prompt)}" for n, prompt in enumerate(PROMPTS, 1)]
    assert (code, out.splitlines()) == (0, replies)
    assert re.match(r"Prompt: 3 of 605 tokens\nPrompt: \d+ of 605", err)


def test_beams_on_int8(folder, command):
    model, tokenizer = mlx_lm.load(folder)
    with lm.install(model, kv_cache_dtype="int8"):
        best, *_ = lm.beam_search(model, tokenizer, "w1 w9 w2", 3, max_tokens=6)
    code, out, _ = command("--prompt", "w9", "--beams", "3", "--kv-cache-dtype", "int8")
    assert (code, out) == (0, best.text + "\n")


def test_beams_show_the_progress_of_every_prompt(command):
    _, out, err = command("--prompt", PROMPTS[0], "--prompt", PROMPTS[1], "--beams", "2")
    assert re.fullmatch(r"\[1\] .*\n\[2\] .*\n", out) and "Prompt: 605 of 605 tokens" in err


@pytest.mark.parametrize("dtype", ["auto", "int4"])
def test_the_least_token_budget_is_the_one_that_is_named(command, tmp_path, dtype):
    folder = save_model(tmp_path, make_model(head_dim=64), None)
    flags = "--model", folder, "--prompt", "w1", "--kv-cache-dtype", dtype, "--token-budget"
    least = int(re.search(r"--token-budget must be at least (\d+)", command(*flags, "1")[2])[1])
    assert [command(*flags, str(budget))[0] for budget in (least - 1, least)] == [1, 0]


def test_token_budget(folder, command):
    model, tokenizer = mlx_lm.load(folder)
    with lm.install(model, eviction=mp.Eviction(64)):
        reply = generate(
            model, tokenizer, f"w1 {PROMPTS[0]} w2", max_tokens=6, prefill_step_size=512
        )
    assert reply != stock_reply(folder, PROMPTS[0])
    assert command("--prompt", PROMPTS[0], "--token-budget", "64")[:2] == (0, reply + "\n")


def test_sampling(folder, command):
    options = {"max_tokens": 6, "temperature": 0.9, "top_p": 0.9, "seed": 3}
    with lm.Engine(*mlx_lm.load(folder)) as engine:
        (expected,) = engine.generate(["w1 w9 w2"], **options)
    assert expected.text != stock_reply(folder, "w9")
    result = command("--prompt", "w9", "--temp", "0.9", "--top-p", "0.9", "--seed", "3")
    assert result[:2] == (0, expected.text + "\n")


def test_a_system_prompt_and_an_adapter(command, tmp_path, monkeypatch):
    template = "{% for m in messages %}w{{ m.role | length }} {{ m.content }} {% endfor %}"
    folder, config = save_model(tmp_path, model := make_model(), template), {"rank": 2}
    config |= {"scale": 99.0, "dropout": 0.0}
    model.freeze()
    linear_to_lora_layers(model, 1, config)
    weights = {name: w + 0.1 for name, w in tree_flatten(model.trainable_parameters())}
    (adapter := tmp_path / "adapter").mkdir()
    mx.save_safetensors(str(adapter / "adapters.safetensors"), weights)
    settings = {"num_layers": 1, "lora_parameters": config}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    base, adapted = (
        generate(*mlx_lm.load(folder, adapter_path=path), "w6 w8 w4 w9", max_tokens=6)
        for path in (None, str(adapter))
    )
    flags = "--model", folder, "--system-prompt", "w8", "--prompt", "w9"
    assert command(*flags)[1] == base + "\n" != adapted + "\n"
    monkeypatch.setenv("HOME", str(tmp_path))
    assert command(*flags, "--model=~", "--adapter-path=~/adapter")[1] == adapted + "\n"
    (adapter / "adapters.safetensors").unlink()
    assert "Cannot load the adapter" in command(*flags, "--adapter-path", str(adapter))[2]


def test_speculation(folder, command, free_drafts):
    expected = 0, stock_reply(folder, "w9") + "\n"
    assert command("--prompt", "w9", "--speculate", "ngram")[:2] == expected
    *result, err = command("--prompt", "w9", "--draft-model", folder)
    assert tuple(result) == expected and "4 of 4 drafts accepted" in err


def test_sigterm_flushes_the_cache_folder(folder, command, tmp_path, monkeypatch):
    flags, received = ("--prompt", PROMPTS[0], "--cache-dir", str(tmp_path)), []
    before = signal.signal(
        signal.SIGTERM, lambda *_: received.append(len(list(tmp_path.rglob("*"))))
    )
    with monkeypatch.context() as patch:
        patch.setattr(_cli.generate._Meter, "show_progress", lambda *_: signal.raise_signal(15))
        command(*flags)
    signal.signal(signal.SIGTERM, before)
    assert received[0] > 3
    code, out, err = command(*flags)
    assert (code, out) == (0, stock_reply(folder, PROMPTS[0]) + "\n") and "after 512 cached" in err


@pytest.mark.parametrize("flags", [[], ["--beams", "2"]])
def test_learned_positions(command, tmp_path, flags):
    folder = save_model(tmp_path, make_model("gpt2", n_positions=8), None)
    code, out, err = command("--model", folder, "--prompt", "w5 " * 9, *flags)
    assert (code, out) == (1, "") and "9 tokens, but the model has only 8 positions" in err
    code, out, err = command("--model", folder, "--prompt", "w5 " * 6, *flags)
    assert (code, len(out.split())) == (0, 3) and (flags or "was cut short" in err)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_standard_input(folder, command, encoding):
    code, out, _ = command("--prompt", "-", stdin="w9\r\nw4".encode(encoding))
    assert (code, out) == (0, stock_reply(folder, "w9 w4") + "\n")


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--prompt", "w1", "--prompt", " "], 1, "Prompt 2 is empty"),
        (["--prompt", "-"], 1, "must be UTF-8"),
        (["--prompt", "w1", "--system-prompt", "-"], 1, "Standard input must be UTF-8"),
        (["--prompt", "w1", "--top-p", "2"], 2, "--top-p: must be from 0 to 1"),
        (
            ["--prompt", "w1", "--chunk-seconds", "4000"],
            2,
            "--chunk-seconds: must be from 0 to 3600",
        ),
        (["--prompt", "w1", "--kv-cache-dtype", "int4"], 1, "generate: --kv-cache-dtype='int4'"),
        (["--prompt", "w1", "--beams", "2", "--kv-cache-bytes", "1KiB"], 1, "-bytes is 1,024,"),
        (["--prompt", "w1", "--cache-dir", ""], 1, "generate: --cache-dir must be a path"),
        (["--prompt", "w1", "--cache-dir", f"{__file__}/x"], 1, "command.py is not a folder"),
        (["--prompt", "w1", "--cache-dir", "~no-such-user/x"], 1, "user/x leads nowhere"),
        (["--prompt", "w1", "--model", "./cache_dir"], 1, "./cache_dir: there is no such"),
        (["--prompt", "w1", "--beams", "2", "--seed", "1"], 1, "--seed cannot be used with"),
        (
            ["--prompt", "w1", "--kv-cache-bytes", "1KB"],
            1,
            "--kv-cache-bytes is 1,000 bytes, which",
        ),
        (["--prompt", "w1", "--beams", "0"], 2, "at least 1, but is '0'"),
        (["--prompt", "w1", "--max-tokens", "many"], 2, "whole number"),
        (["--prompt", "w1", "--token-budget", "20"], 1, "--token-budget must be at least 42 tok"),
        (["--prompt", "w1", "--temp", "inf"], 2, "must be finite and at least 0"),
        (["--prompt", "w1", "--model", "a/b/c"], 1, "the model a/b/c: there is no such folder."),
        (["--prompt", "w1", "--draft-model", "a/b/c"], 1, "draft model a/b/c: there is no such"),
        (["--prompt", "w1", "--adapter-path", "./no"], 1, "adapter ./no: there is no such folder"),
        (["--prompt", "w1", "--cache-dir", "/dev/null/x"], 1, "--cache-dir must be a folder that"),
        (["--prompt", "w1", "--beams", "2", "--kv-cache-bytes", "8"], 1, "use. Raise --kv-cache-b"),
        (["--prompt", "w1", "--model", "./absent"], 1, "./absent: there is no such folder"),
        (["--prompt", "w1", "--draft-model", "./absent"], 1, "./absent: there is no such folder"),
        (["--prompt", "w1", "--cache-dir", __file__], 1, "--cache-dir must be a folder"),
        (["--prompt", "w1", "--cache-dir-bytes", "1GB"], 1, "needs --cache-dir"),
        (["--prompt", "w1", "--speculate", "ngram", "--draft-model", "m"], 1, "Give either"),
    ],
)
def test_bad_arguments(command, arguments, code, message):
    result = command(*arguments, stdin=b"caf\xe9")
    assert result[:2] == (code, "") and message in result[2]


def test_a_warning_names_the_flag(command, tmp_path):
    folder = save_model(tmp_path, make_model("deepseek_v3"), None)
    code, _, err = command("--model", folder, "--prompt", "w1", "--kv-cache-dtype", "int8")
    assert code == 0
    assert re.search(r"generate: warning: int8 .* Use --kv-cache-dtype='fp8'\.\nPrompt", err)


def test_warnings_of_what_has_no_effect(command, tmp_path):
    flags = "--cache-dir", str(tmp_path), "--cache-dir-bytes", "1KB", "--num-draft-tokens", "2"
    code, _, err = command("--prompt", PROMPTS[0], *flags)
    drafts, disk = re.findall("mlx-paged generate: warning: (.*)", err)
    assert code == 0 and drafts.startswith("--num-draft-tokens has no effect")
    assert disk.endswith("--cache-dir-bytes is 1,000.")
    assert re.search(r"cache [1-9][\d.]+ KB at most", err)


@pytest.mark.parametrize(("chunk", "is_kept"), [("2048", True), ("32", False)])
def test_only_a_prefix_that_is_whole_is_kept_on_disk(command, tmp_path, chunk, is_kept):
    """A prompt that is read in one chunk is evicted from only afterwards."""
    flags = "--cache-dir", str(tmp_path), "--token-budget", "64", "--prefill-step-size", chunk
    for _ in range(2):
        code, _, err = command("--prompt", "w5 w6 w7 " * 50, *flags)
    assert code == 0 and "warning: --cache-dir keeps only prefixes from which --token-budget" in err
    assert (" cached" in err) == is_kept


def test_a_warning_says_which_model_it_means(command, tmp_path):
    folder = save_model(tmp_path, make_model("plamo"), None)
    err = command("--prompt", "w1", "--draft-model", folder)[2]
    assert "warning: In the draft model: No layer can be paged: " in err


def test_a_folder_without_a_model(command, tmp_path):
    code, _, err = command("--prompt", "w1", "--model", str(tmp_path))
    assert code == 1 and f"Cannot load the model {tmp_path}" in err
