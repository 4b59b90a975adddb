"""A command that is stopped says nothing more, and neither does a process that it started."""

import os
import signal
import subprocess
import sys

import pytest

# A process that was started in the background inherits that SIGINT is ignored.
COMMAND = [
    sys.executable,
    "-c",
    "import signal, mlx_paged._cli as cli\n"
    "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    "cli.main()",
]


@pytest.mark.parametrize("command", ["check", "tune", "bench"])
def test_a_closed_pipe(command, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    read, write = os.pipe()
    os.close(read)
    with open(write, "wb") as closed:
        arguments = [*COMMAND, command, "--device", "cpu"]
        log = closed if command == "bench" else subprocess.PIPE  # its progress goes there
        done = subprocess.run(arguments, stdout=closed, stderr=log, check=False)
    assert done.returncode == 141 and not done.stderr


@pytest.mark.parametrize(
    ("send", "number", "status"),
    [(os.killpg, signal.SIGINT, 130), (os.kill, signal.SIGTERM, -signal.SIGTERM)],
)
def test_a_signal_to_the_check(send, number, status):
    pipe = subprocess.PIPE
    with subprocess.Popen([*COMMAND, "check"], stdout=pipe, stderr=pipe, process_group=0) as check:
        next(line for line in check.stdout if b"  pass " in line)  # the workers have begun
        send(check.pid, number)
        _, log = check.communicate()  # it would wait for any process that shares these pipes
    assert (check.returncode, log.strip()) == (status, b"")
