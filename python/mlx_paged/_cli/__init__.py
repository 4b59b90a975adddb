"""The command `mlx-paged`."""

import argparse
import sys

from . import __version__, _bench, _check, _generate, _serve, _tune

_COMMANDS = {
    "check": _check,
    "bench": _bench,
    "tune": _tune,
    "generate": _generate,
    "serve": _serve,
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
