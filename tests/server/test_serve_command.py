"""`mlx-paged serve`: its flags, and how it starts and ends."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import types

import openai
import pytest
from mlx_lm import server
from serve_support import (
    ENDLESS,
    PATIENCE,
    Client,
    cached,
    paged_server,
    settings_of,
    text_of,
    user,
    words,
)
from support import free_ports
from vision_model import data_url, png

from mlx_paged import _cli

# A process that was started in the background inherits that SIGINT is ignored.
PROGRAM = """
import signal, sys, threading, huggingface_hub, mlx_paged._cli as cli

def download(*_, **__):
    print("Downloading", file=sys.stderr)
    threading.Event().wait()

huggingface_hub.snapshot_download = download
signal.signal(signal.SIGINT, signal.default_int_handler)
cli.main()
"""


@pytest.fixture
def command(monkeypatch, capsys, cleanup):
    cleanup.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["mlx-paged", "serve", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            _cli.main()
        return exit.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def start(saved, cleanup):
    def start(*flags, first=""):
        command = [sys.executable, "-c", f"{first}\n{PROGRAM}", "serve"]
        arguments = [*command, "--model", saved(), "--port", 0, *flags]
        process = subprocess.Popen(list(map(str, arguments)), stderr=subprocess.PIPE, text=True)
        cleanup.enter_context(process)
        cleanup.callback(process.kill)
        return process

    return start


def client_of(process):
    line = next(line for line in process.stderr if "Listening" in line)
    return contextlib.closing(Client(int(re.search(r"http://127\.0\.0\.1:(\d+)/v1", line)[1])))


def end_of(process):
    assert "Traceback" not in process.communicate(timeout=PATIENCE)[1]
    return process.returncode


def test_says_what_it_waits_for(serve, saved, caplog, monkeypatch):
    logged = []
    monkeypatch.setattr("mlx_paged._base.device.runs_kernels", lambda: True)
    monkeypatch.setattr("mlx_paged.lm.Engine._warm_up", lambda *_: logged.append(caplog.text))
    with caplog.at_level("INFO"):
        serve()
    assert f"Loading {saved()}, and compiling its kernels" in logged[0]


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 0)])
def test_a_signal_does_not_wait_for_the_start(start, number, code):
    endless = "lambda *_: print('Compiling', file=sys.stderr) or threading.Event().wait()"
    process = start(first=f"import mlx_paged.lm; mlx_paged.lm.Engine._warm_up = {endless}")
    assert any("Compiling" in line for line in process.stderr)
    process.send_signal(number)
    assert end_of(process) == code


def test_sigterm_ends_a_stream_with_an_error_and_flushes_the_disk_cache(
    start, serve, tmp_path, cleanup
):
    process = start("--cache-dir", tmp_path)
    with client_of(process) as client:
        chunks = client.complete(words(100), 10**6, stream=True, **ENDLESS)
        next(chunks)
        # Nor does it wait for a download that never ends.
        cleanup.enter_context(contextlib.closing(client.send({"prompt": "w5", "model": "a/b"})))
        assert any("Downloading" in line for line in process.stderr)
        process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(chunks)
    assert end_of(process) == 0
    assert cached(serve("--cache-dir", tmp_path).complete(words(100))) >= 96


def test_two_ranks_give_the_replies_of_one_process(
    start, vision, vision_folder, saved, tmp_path, monkeypatch
):
    hosts = tmp_path / "hosts.json"
    hosts.write_text(json.dumps([[f"127.0.0.1:{port}"] for port in free_ports(2)]))
    monkeypatch.setenv("MLX_HOSTFILE", str(hosts))
    processes = []
    for rank in "01":
        monkeypatch.setenv("MLX_RANK", rank)
        processes.append(start("--model", vision_folder, "--trust-remote-code"))

    def replies(client):
        options = {"ignore_eos": True, "logprobs": 0}
        with client.complete(words(9, 1), 10**6, stream=True, **options) as left:
            next(left)
            first = client.complete([words(12), words(3)], 8, **options)
        client.wait_for(running=0)
        sampled = client.complete(words(12), 8, n=2, temperature=1, seed=3, **options)
        stop = next(letter for letter in text_of(first) if letter.isascii())
        stopped = client.complete(words(12), 8, stop=stop, **options)
        assert stopped.choices[0].finish_reason == "stop"
        image = [{"type": "image_url", "image_url": data_url(png(0))}]
        seen = client.chat([user(image)], max_tokens=8, ignore_eos=True, logprobs=True)
        choices = [c for reply in (first, sampled, stopped, seen) for c in reply.choices]
        entries = [dict(entry) for choice in choices for entry in choice.logprobs.content]
        return [entry["id"] for entry in entries], [entry["logprob"] for entry in entries]

    with client_of(processes[0]) as sharded:
        (tokens, logprobs), expected = replies(sharded), replies(vision)
        assert (tokens, logprobs) == (expected[0], pytest.approx(expected[1], abs=1e-4))
        with pytest.raises(openai.NotFoundError, match="only the model that it was started with"):
            sharded.complete("w5", model=saved("qwen3"))
    processes[0].send_signal(signal.SIGINT)
    assert [end_of(process) for process in processes] == [130, 0]


def test_each_of_mlx_lms_flags_is_offered_or_refused(command, monkeypatch):
    code, text = command("--help")
    assert code == 0
    flags = []
    recorder = types.SimpleNamespace(
        add_argument=lambda flag, **_: flags.append(flag), parse_args=sys.exit
    )
    stand_in = types.SimpleNamespace(ArgumentParser=lambda **_: recorder)
    monkeypatch.setattr(server, "argparse", stand_in)
    with pytest.raises(SystemExit):
        server.main()
    refused = [flag for flag in flags if not re.search(flag + r"\s", text)]
    assert refused == ["--kv-bits", "--kv-group-size", "--quantized-kv-start", "--pipeline"]
    for flag in refused:
        code, text = command(flag, *[8] * (flag != "--pipeline"))
        assert code == 2 and f"{flag} is not supported: " in text


def test_the_flags_reach_the_engine():
    flags = "--decode-concurrency 3 --prompt-concurrency 2 --kv-cache-bytes 1.1g --no-wired-limit"
    settings = settings_of(*flags.split())
    expected = {"max_running": 3, "max_prompts": 2, "max_bytes": 11 * 10**8, "max_prefixes": 1024}
    assert expected.items() <= settings.engine_options.items() and not settings.wires_memory


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--kv-cache-bytes", "plenty", "such as 500MB"),
        ("--prompt-concurrency", "0", "at least 1"),
        ("--top-p", "1.5", "from 0 to 1"),
        ("--temp", "nan", "finite and at least 0"),
        ("--chunk-seconds", "-1", "--chunk-seconds: must be from 0"),
        ("--chat-template-args", "[]", "a JSON object"),
        ("--api-key", "", "must not be empty"),
    ],
)
def test_bad_values(command, flag, value, message):
    code, text = command(flag, value)
    assert code == 2 and message in text


def test_what_keeps_it_from_starting(command, saved, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, message in (
            (("--model", tmp_path), f"Cannot load the model {tmp_path}"),
            (("--model", saved(), "--adapter-path", tmp_path), "Cannot load the adapter"),
            (("--model", saved(), "--cache-dir-bytes", "1GB"), "needs --cache-dir"),
            (("--model", saved(), "--kv-cache-dtype", "int4"), ": --kv-cache-dtype='int4' needs"),
            (("--token-budget", 1), "serve: --token-budget must be at least 42 "),
            (("--token-budget", 64, "--kv-cache-dtype", "int4"), "--token-budget must be at least"),
            (("--cache-dir", "/dev/null/x"), "serve: --cache-dir must be"),
            (("--served-model-name", "*"), "needs --model"),
            (("--port", taken.getsockname()[1]), "Cannot listen on 127.0.0.1"),
            (("--port", 70000), "Cannot listen on 127.0.0.1"),
        ):
            code, text = command("--port", 0, *flags)
            assert code == 1 and message in text


@pytest.mark.parametrize("target", ["link", "/dev/null/x"])
def test_a_link_to_no_folder_keeps_it_from_starting(target, command, tmp_path):
    (tmp_path / "link").symlink_to(target)
    code, text = command("--port", 0, "--cache-dir", tmp_path / "link")
    assert code == 1 and "--cache-dir must be a folder" in text


def test_a_folder_that_cannot_be_written_keeps_it_from_starting(command, tmp_path, monkeypatch):
    # Permissions would not stop root, as which CI may run.
    monkeypatch.setattr(os, "access", lambda path, _: path != tmp_path)
    code, text = command("--port", 0, "--cache-dir", tmp_path / "new" / "prefixes")
    assert code == 1 and f"you may not write in {tmp_path}." in text


@pytest.mark.parametrize(("level", "count"), [("WARNING", 1), ("ERROR", 0)])
def test_warnings_go_to_the_log(command, caplog, level, count):
    with caplog.at_level(level):  # pytest has set up the log, so the flag would change nothing
        _, text = command("--num-draft-tokens", 2, "--port", 70000)
    assert text.count("no effect") == text.count(" - WARNING - --num-draft-tokens") == count


def test_flags_that_make_requests_fail_are_warned_of(serve, caplog):
    client = serve("--kv-cache-bytes", 8, "--chat-template", "{% bad")
    assert "No prompt can fit: --kv-cache-bytes is 8 bytes" in caplog.text
    assert "--chat-template is not valid" in caplog.text
    with pytest.raises(openai.InternalServerError, match="server's chat template is not valid"):
        client.chat([user("w5")])


def test_a_model_that_a_flag_does_not_suit(saved):
    with (
        paged_server("--kv-cache-dtype", "int4") as client,
        pytest.raises(openai.NotFoundError, match="404 - --kv-cache-dtype="),
    ):
        client.complete("w5", model=saved())


def test_without_a_model_requests_name_one(saved, alone):
    with paged_server() as client:
        with pytest.raises(openai.NotFoundError, match="must name a model"):
            client.complete("w5")
        assert text_of(client.complete("w5", model=saved(), **ENDLESS)).split() == alone("w5", 6)
