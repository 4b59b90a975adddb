"""`mlx-paged serve` and `mlx_lm.server`, each in a process of its own on loopback."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from . import client

COMMANDS = {"serve": ["mlx_paged", "serve"], "stock": ["mlx_lm", "server"]}
NAMES = {"engine": "lm.Engine", "serve": "mlx-paged serve", "stock": "mlx_lm.server"}
START_SECONDS = 600  # a first start compiles every kernel
STOP_SECONDS = 30


class Server:
    """Starts at once and loads meanwhile, so that several can load side by side."""

    def __init__(self, contender: str, flags: list[str], log: Path) -> None:
        self._command = [sys.executable, "-m", *COMMANDS[contender], *flags]
        self._log = log
        self._start()

    def _start(self) -> None:
        with socket.create_server((client.HOST, 0)) as unused:
            self.port: int = unused.getsockname()[1]
        address = ["--host", client.HOST, "--port", str(self.port)]
        with self._log.open("ab") as log:
            self._process = subprocess.Popen([*self._command, *address], stdout=log, stderr=log)

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not client.is_healthy(self.port):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The server did not start: {' '.join(self._command)}")
            time.sleep(0.05)

    def stop(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def restart(self) -> None:
        self.stop()
        self._start()
        self.wait_until_ready()


@contextlib.contextmanager
def serving(contender: str, model: str, budget: int | None, *flags: str) -> Iterator[Server]:
    """Only our server has a budget. After a failure, the end of the server's log is printed."""
    if budget and contender == "serve":
        flags += ("--kv-cache-bytes", str(budget))
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        server = Server(contender, ["--model", model, *flags], log)
        try:
            yield server
        except Exception:
            ending = log.read_text(errors="replace")[-2000:]
            print(f"The log of {NAMES[contender]} ends:\n{ending}", file=sys.stderr)
            raise
        finally:
            server.stop()
