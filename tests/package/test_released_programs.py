"""A program that was written against version 0.1.0 still works, and gets the same results."""

import contextlib
import io
import re
import types
from unittest import mock

import mlx.core as mx
import pytest
from released import calls, commands, models, names, recorded, requests
from serve_support import paged_server

from mlx_paged import _cli, lm
from mlx_paged._cli.abbreviations import expand_abbreviations
from mlx_paged._server.query import Query
from mlx_paged.lm._engine import engine


def differences(new, old, path=""):
    """Where `new` lacks something that `old` has. An object may have gained fields."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            yield from differences(new.get(key, "missing"), old[key], f"{path}/{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(new) == len(old):
        for index, pair in enumerate(zip(new, old, strict=True)):
            yield from differences(*pair, f"{path}/{index}")
    elif new != (pytest.approx(old, abs=1e-4) if isinstance(old, float) else old):
        yield f"{path}: {new!r}, but was {old!r}"


def assert_kept(new, old):
    assert not (found := list(differences(new, old))), "\n".join(found)


def test_what_counts_as_a_difference():
    old = {"a": [1.0, {"b": None}]}
    assert_kept({"a": [1.00001, {"b": None, "c": 2}]}, old)
    for changed in ([1.001, {"b": None}], [1.0, {}], [1.0], [1.0, {"b": None}, 3], None):
        assert len(list(differences({"a": changed}, old))) == 1


def test_names_keep_their_parameters_and_new_ones_have_defaults():
    today = names.signatures()
    for name, old in recorded("names").items():
        new = today[name]
        assert set(old.get("bases", ())) <= set(new.get("bases", ())), name
        before, now = old.get("by_position", []), new.get("by_position", [])
        assert now[: len(before)] == before, name
        before, now = {*before, *old.get("by_name", ())}, {*now, *new.get("by_name", ())}
        assert before <= now and all("=" in added for added in now - before), name


def test_calls_give_the_same_results():
    def outcome(call):
        try:
            with mx.stream(mx.cpu):  # as recorded. A GPU may round a tie to another 8-bit code
                return calls.digest(call())
        except (TypeError, ValueError) as error:
            return str(error)

    known, old = calls.with_each_option() | calls.PROGRAMS, recorded("calls")
    assert_kept({name: outcome(known[name]) for name in old}, old)


def test_flags_keep_their_values_and_defaults():
    def outcome(line):
        with contextlib.suppress(SystemExit), contextlib.redirect_stderr(io.StringIO()) as message:
            return commands.parse(parsers[line.split()[0]].parse_args, line)
        return message.getvalue().splitlines()[-1]

    parsers = {name: commands.parser_of(module) for name, module in _cli._COMMANDS.items()}
    old = recorded("flags")
    new = {line: outcome(line) for line in old}
    # A flag that is not given now leaves its option to the engine or the protocol.
    defaults = lm.Options()
    for flag, value in {
        "--temp": defaults.temperature,
        "--top-p": defaults.top_p,
        "--top-k": defaults.top_k,
        "--min-p": defaults.min_p,
        "--max-tokens": Query.default_max_tokens,
        "--num-draft-tokens": engine._DRAFTS_OF_A_MODEL,
        "--chat-template": "",
    }.items():
        assert new[f"serve [{flag}]"] is None
        new[f"serve [{flag}]"] = value
    # The release put in that number later. Foreign origins are refused unless they are allowed.
    assert_kept(new, old | {"serve [--prompt-cache-size]": 1024, "serve [--allowed-origins]": []})


@pytest.mark.parametrize("command", _cli._COMMANDS)
def test_abbreviations_mean_the_same_flags(command):
    old = {*re.findall(rf"^{command} \[(.*)\]$", "\n".join(recorded("flags")), re.M), "--help"}
    new = commands.parser_of(_cli._COMMANDS[command])._option_string_actions

    def meanings(start, flags):
        return [start] if start in flags else [flag for flag in flags if flag.startswith(start)]

    for start in {flag[:end] for flag in (*old, *new) for end in range(3, len(flag) + 1)}:
        (_, alone), (_, joined) = (expand_abbreviations([command, start + x]) for x in ("", "=1"))
        assert joined == f"{alone}=1"
        if len(meant := meanings(start, old)) == 1:
            assert meanings(alone, new) == meant
        else:
            assert alone == start


def test_generate_takes_the_old_abbreviations(folders):
    expected = recorded("generate")["--prompt w9 --kv-cache-dtype int8"]
    assert commands.generate("--pr w9 --kv int8 --t=64", folders) == expected


@pytest.mark.parametrize("search", [lm.beam_search, lm.generate_samples])
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "lfm2"])
def test_progress_is_reported_before_each_chunk_and_at_the_end(search, family):
    tokenizer = types.SimpleNamespace(eos_token_ids=set(), decode=str)
    with lm.install(model := models.fixed_model(family)):
        for length, expected in {1: [1], 2: [0, 2], 17: [0, 8, 17], 20: [0, 8, 16, 20]}.items():
            options = {"prefill_step_size": 8, "prompt_progress_callback": (report := mock.Mock())}
            search(model, tokenizer, [5] * length, 2, max_tokens=2, **options)
            assert report.call_args_list == [mock.call(done, length) for done in expected]


@pytest.mark.parametrize("line", commands.GENERATE)
def test_generate_prints_the_same(folders, line):
    assert commands.generate(line, folders) == recorded("generate")[line]


def corrected(replies):
    """Where the release's replies were wrong by OpenAI's protocol, the right ones."""

    def entries(name):
        return replies[name]["body"]["choices"][0]["logprobs"]["content"]

    # A token has its text, and not its name in the vocabulary. A stop token has no entry.
    for entry in entries("top_logprobs"):
        for one in (entry, *entry["top_logprobs"]):
            one["token"] = " " + one["token"]
    entries("logprobs up to a stop token").pop()
    # The reply ends just where the stop string begins.
    replies["stop"]["body"]["choices"][0]["text"] += " "
    # One model is no list, though it keeps the list's `data`.
    replies["one model"]["body"]["object"] = "model"
    replies["one model that is not there"] = {"status": 404}
    return replies


@pytest.mark.parametrize("flags", requests.SERVERS, ids=["defaults", "flags"])
def test_the_server_gives_the_same_replies(folders, flags, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with paged_server(*models.split(flags, folders)) as client:
        sent = requests.SERVERS[flags]
        new = {name: requests.ask(client.port, *one, folders) for name, one in sent.items()}
    old = corrected(recorded("replies"))
    assert_kept(new, {name: old[name] for name in sent})
