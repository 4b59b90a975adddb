"""The library's errors and warnings, reworded for someone who typed flags and called no Python."""

import argparse
import contextlib
import re
import sys
import warnings
from collections.abc import Iterator

# The keywords of `lm.Engine` in its messages whose flags have other names.
_RENAMED = {"max_bytes": "kv_cache_bytes"}
# As in "[lm.install] ", at the start of a message or of one that it quotes.
_OPERATION = re.compile(r"(?:^|(?<=: ))\[[A-Za-z_.]+\] ")
# Only names with an underscore, since others are also plain words. A path may hold one too.
_KEYWORD = re.compile(r"(?<!\S)[a-z]+(?:_[a-z]+)+(?=[ =,]|\.?$|\. )")


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def report(command: str, message: object, arguments: argparse.Namespace) -> None:
    """Prints the message with each keyword that the command has a flag for as that flag."""

    def as_flag(match: re.Match[str]) -> str:
        name = _RENAMED.get(match[0], match[0])
        return flag_of(name) if name in arguments else match[0]

    text = _KEYWORD.sub(as_flag, _OPERATION.sub("", str(message)))
    print(f"mlx-paged {command}: {text}", file=sys.stderr)


@contextlib.contextmanager
def reporting_warnings(command: str, arguments: argparse.Namespace) -> Iterator[None]:
    """Python would show each warning with a file name and a line of our source."""

    def show(message: Warning | str, *_: object, **__: object) -> None:
        report(command, f"warning: {message}", arguments)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield
