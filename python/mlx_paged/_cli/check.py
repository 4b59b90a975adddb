"""Runs every kernel family here against a float64 reference, and a tiny model."""

import argparse
import contextlib
import os
import platform
import re
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from importlib import metadata
from importlib.util import find_spec

import mlx.core as mx

from .._base import device, tuning
from .._base.version import __version__
from .._build import MLX_VERSION
from .._testing.families import FAMILIES

GENERATION = "generation by the engine"
_WORKER_COMMAND = [sys.executable, "-P", "-m", f"{__package__}.check_worker"]


def add_command(parser: argparse.ArgumentParser) -> None:
    device.add_option(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    print(
        f"mlx-paged {__version__}, MLX {MLX_VERSION}, {_describe_mlx_lm()}, "
        f"Python {platform.python_version()}"
    )
    print(f"System: {platform.platform()}")
    print(f"Environment: {' '.join(_settings()) or 'no MLX_ variables'}")
    try:
        device.select(arguments)
        print(f"Device: {device.describe()}")
        print(f"Tuning: {tuning.describe()}\n")
    except (RuntimeError, ValueError) as error:
        print(f"Device: FAIL\n{error}")
        return 1

    # A first run mostly waits for compilers, which use one core, so workers take some items.
    names, half = list(FAMILIES), len(FAMILIES) // 2
    has_mlx_lm = find_spec("mlx_lm") is not None
    shares = [names[half:], [GENERATION] if has_mlx_lm else []]
    with contextlib.ExitStack() as stack:
        workers = [(stack.enter_context(_worker(share)), share) for share in shares if share]
        results = [passes(name, FAMILIES[name]) for name in names[:half]]
        for worker, share in workers:
            results += _results_of(worker, share)
    if not has_mlx_lm:
        print(f"{_label(GENERATION)}skipped: it needs mlx-lm. pip install 'mlx-paged[lm]'")
    print(f"\n{results.count(True)} passed, {results.count(False)} failed")
    return 0 if all(results) else 1


@contextlib.contextmanager
def _worker(names: list[str]) -> Iterator["subprocess.Popen[str]"]:
    command = [*_WORKER_COMMAND, "--device", mx.default_device().type.name, *names]
    # It must import the same copies of the packages as this process did.
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    # All that it prints waits for its turn, so it is silent if the check is stopped.
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=env, stdout=pipe, stderr=pipe, errors="replace") as worker:
        try:
            yield worker
        finally:
            worker.kill()


def _results_of(worker: "subprocess.Popen[str]", names: list[str]) -> list[bool]:
    """Prints the worker's lines. If it died, the items after the fatal one go to a new worker."""
    printed, log = worker.communicate()
    print(log, end="", file=sys.stderr)
    ending = f"    Its process ended with status {worker.returncode}.\n"
    results = []
    for name in names:
        # An item's line, and the indented or empty ones that explain a failure.
        found = re.search(re.escape(_label(name)) + r"((?:pass|FAIL).*\n( .*\n|\n)*)", printed)
        verdict = found[1] if found else ""
        # A crash on the way out counts against the last item.
        if not found or (name == names[-1] and worker.returncode != 0):
            verdict = (verdict if verdict.startswith("FAIL") else "FAIL\n") + ending
        print(_label(name) + verdict, end="", flush=True)
        results.append(verdict.startswith("pass"))
        if not found:
            break
    if rest := names[len(results) :]:
        with _worker(rest) as successor:
            results += _results_of(successor, rest)
    return results


def _describe_mlx_lm() -> str:
    try:
        return f"mlx-lm {metadata.version('mlx-lm')}"
    except metadata.PackageNotFoundError:
        return "no mlx-lm"


def _settings() -> list[str]:
    """The output is made for bug reports, so it must not show the server's API key."""
    return [
        f"{name}={'(hidden)' if name.endswith('_KEY') else value}"
        for name, value in sorted(os.environ.items())
        if name.startswith("MLX_")
    ]


def _label(name: str) -> str:
    """The start of an item's line, by which it is also found in what a worker printed."""
    return f"{name:28}"


def passes(name: str, check: Callable[[], None]) -> bool:
    """Runs one item, and prints its line."""
    # The name goes out first, in case the GPU takes the process down.
    print(_label(name), end="", flush=True)
    start = time.perf_counter()
    try:
        check()
    except Exception as error:  # whatever it is, a bug report wants it and the other families
        print(f"FAIL\n{textwrap.indent(f'{type(error).__name__}: {error}', '    ')}", flush=True)
        return False
    print(f"pass  {time.perf_counter() - start:4.1f} s", flush=True)
    return True
