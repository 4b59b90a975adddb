"""Runs every kernel family on this machine, and compares it with a float64 reference."""

import argparse
import os
import platform
import textwrap
import time

from .._base import device, tuning
from .._base.version import __version__
from .._build import MLX_VERSION
from .._testing.families import FAMILIES


def add_command(parser: argparse.ArgumentParser) -> None:
    device.add_option(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    print(f"mlx-paged {__version__}, MLX {MLX_VERSION}, Python {platform.python_version()}")
    print(f"System: {platform.platform()}")
    settings = [f"{name}={value}" for name, value in os.environ.items() if name.startswith("MLX_")]
    print(f"Environment: {' '.join(sorted(settings)) or 'no MLX_ variables'}")
    try:
        device.select(arguments)
        print(f"Device: {device.describe()}")
        print(f"Tuning: {tuning.describe()}\n")
    except (RuntimeError, ValueError) as error:
        print(f"Device: FAIL\n{error}")
        return 1

    failures = sum(not run_family(name) for name in FAMILIES)
    print(f"\n{len(FAMILIES) - failures} passed, {failures} failed")
    return 1 if failures else 0


def run_family(name: str) -> bool:
    # The name goes out first, in case the GPU takes the process down.
    print(f"{name:28}", end="", flush=True)
    start = time.perf_counter()
    try:
        FAMILIES[name]()
    except Exception as error:  # whatever it is, a bug report wants it and the other families
        print(f"FAIL\n{textwrap.indent(f'{type(error).__name__}: {error}', '    ')}")
        return False
    print(f"pass  {time.perf_counter() - start:4.1f} s")
    return True
