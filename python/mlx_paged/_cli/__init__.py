"""The command `mlx-paged`."""

import argparse
import sys

from .._base.version import __version__
from . import bench, check, generate, serve, tune

_COMMANDS = {
    "check": check,
    "bench": bench,
    "tune": tune,
    "generate": generate,
    "serve": serve,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="mlx-paged", description="Paged attention for MLX.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, module in _COMMANDS.items():
        module.add_command(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    arguments = parser.parse_args()
    sys.exit(arguments.run(arguments))
