"""`mlx-paged serve` and its flags."""

import re
import signal
import socket
import subprocess
import sys

import openai
import pytest
from serve_support import ENDLESS, PATIENCE, Client, paged_server, text_of

from mlx_paged import _cli
from mlx_paged._server import flags


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["mlx-paged", "serve", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            _cli.main()
        return exit.value.code, "".join(capsys.readouterr())

    return run


def test_it_serves_until_interrupted(saved, alone):
    # A process that was started in the background inherits that SIGINT is ignored.
    program = (
        "import signal, mlx_paged._cli as cli; "
        "signal.signal(signal.SIGINT, signal.default_int_handler); cli.main()"
    )
    arguments = [sys.executable, "-c", program, "serve", "--model", saved(), "--port", "0"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if "Listening" in line)
            client = Client(int(re.search(r"http://127\.0\.0\.1:(\d+)/v1", line)[1]))
            assert text_of(client.complete("w5", **ENDLESS)).split() == alone("w5", 6)
            process.send_signal(signal.SIGINT)
            log = process.communicate(timeout=PATIENCE)[1]
        finally:
            process.kill()
    assert process.returncode == 130 and "Traceback" not in log


def test_each_of_mlx_lms_flags_is_offered_or_refused(command):
    code, text = command("--help")
    assert code == 0 and "--kv-cache-dtype" in text and "--kv-cache-bytes" in text
    refused = [flag for flag in flags._stock_parser()._option_string_actions if flag not in text]
    assert refused == ["--kv-bits", "--kv-group-size", "--quantized-kv-start", "--pipeline"]
    for flag in refused:
        code, text = command(flag, *[8] * (flag != "--pipeline"))
        assert code == 2 and f"{flag} is not supported: " in text


@pytest.mark.parametrize(
    ("text", "size"), [("4096", 4096), ("500MB", 5 * 10**8), ("1.1g", 11 * 10**8)]
)
def test_sizes(text, size):
    assert flags.parse(["--kv-cache-bytes", text]).kv_cache_bytes == size


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--kv-cache-bytes", "0", "such as 500MB"),
        ("--kv-cache-bytes", "plenty", "such as 500MB"),
        ("--prompt-concurrency", "0", "at least 1, but is 0"),
    ],
)
def test_bad_values(command, flag, value, message):
    code, text = command(flag, value)
    assert code == 2 and message in text


def test_what_keeps_it_from_starting(command, tmp_path):
    code, text = command("--model", tmp_path, "--port", 0)
    assert code == 1 and f"Cannot load the model {tmp_path}" in text
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, text = command("--port", taken.getsockname()[1])
    assert code == 1 and "Cannot listen on 127.0.0.1" in text


def test_without_a_model_requests_name_one(saved, alone):
    with paged_server("--max-tokens", 3) as client:
        with pytest.raises(openai.NotFoundError, match="must name a model"):
            client.complete("w5")
        reply = client.complete("w5", openai.omit, model=saved(), **ENDLESS)
    assert text_of(reply).split() == alone("w5", 3)
