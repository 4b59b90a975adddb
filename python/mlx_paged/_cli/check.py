"""Runs every kernel family here against a float64 reference, and a tiny model."""

import argparse
import contextlib
import os
import platform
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
_GENERATION_COMMAND = [sys.executable, "-P", "-m", f"{__package__}.check_generation"]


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

    with _started_generation() if find_spec("mlx_lm") else contextlib.nullcontext() as generation:
        results = [passes(name, family) for name, family in FAMILIES.items()]
        if generation:
            results.append(_generation_passes(generation))
        else:
            print(f"{GENERATION:28}skipped: it needs mlx-lm. pip install 'mlx-paged[lm]'")
    print(f"\n{results.count(True)} passed, {results.count(False)} failed")
    return 0 if all(results) else 1


@contextlib.contextmanager
def _started_generation() -> Iterator["subprocess.Popen[str]"]:
    """In a process of its own, since it mostly waits for imports and for MLX's own compiler."""
    command = [*_GENERATION_COMMAND, "--device", mx.default_device().type.name]
    # All that it prints waits for its turn, so it is silent if the check is stopped.
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def _generation_passes(process: "subprocess.Popen[str]") -> bool:
    printed, log = process.communicate()
    print(log, end="", file=sys.stderr)
    has_passed = process.returncode == 0 and "pass" in printed
    if not has_passed and "FAIL" not in printed:  # it did not live to give its result
        printed = f"{GENERATION:28}FAIL\n    Its process ended with status {process.returncode}.\n"
    print(printed, end="")
    return has_passed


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


def passes(name: str, check: Callable[[], None]) -> bool:
    """Runs one item, and prints its line."""
    # The name goes out first, in case the GPU takes the process down.
    print(f"{name:28}", end="", flush=True)
    start = time.perf_counter()
    try:
        check()
    except Exception as error:  # whatever it is, a bug report wants it and the other families
        print(f"FAIL\n{textwrap.indent(f'{type(error).__name__}: {error}', '    ')}")
        return False
    print(f"pass  {time.perf_counter() - start:4.1f} s")
    return True
