"""The command `mlx-paged`."""

import argparse
import json
import os
import sys

from .._base.version import __version__
from . import bench, check, generate, serve, tune
from .abbreviations import expand_abbreviations
from .messages import flag_of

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
    arguments = parser.parse_args(expand_abbreviations(sys.argv[1:]))
    if option := _not_text(arguments):
        flag, encoding = flag_of(option), sys.getfilesystemencoding().upper()
        parser.error(f"{flag} must be {encoding} text, but is in another encoding, such as Latin-1")
    sys.exit(_run(arguments))


def _run(arguments: argparse.Namespace) -> int:
    """A Ctrl-C or a closed pipe ends any command quietly, with the status that a shell gives."""
    try:
        status: int = arguments.run(arguments)
        print(end="", flush=True)  # a closed pipe must show here, and not at exit
        return status
    except KeyboardInterrupt:
        if sys.stderr.isatty():  # a pipe's reader got the Ctrl-C too, and may be gone
            print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # as under `| head`. Python would flush into the pipe again at exit
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 141


def _not_text(arguments: argparse.Namespace) -> str | None:
    """Python passes on bytes that it cannot decode, and tokenizers and MLX then fail obscurely."""
    for name, value in vars(arguments).items():
        try:
            json.dumps(value, ensure_ascii=False, default=str).encode()
        except UnicodeEncodeError:
            return name
    return None
