"""The library's errors and warnings, reworded for someone who typed flags and called no Python."""

import argparse
import contextlib
import logging
import re
import sys
import warnings
from collections.abc import Iterator

# The keywords in the library's messages whose flags have other names.
_RENAMED = {
    "max_bytes": "kv_cache_bytes",
    "max_disk_bytes": "cache_dir_bytes",
    "eviction.budget": "token_budget",
}
# As in "[lm.install] ", at the start of a message or of one that it quotes.
_OPERATION = re.compile(r"(?:^|(?<=: ))\[[A-Za-z_.]+\] ")
# Only names with an underscore or a dot, since others are also plain words. Paths have those too.
_KEYWORD = re.compile(r"(?<!\S)[a-z]+(?:[_.][a-z]+)+(?=[ =,]|\.?$|\. )")


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def with_flags(message: object, arguments: argparse.Namespace) -> str:
    """The message, with each keyword that the command has a flag for as that flag."""

    def as_flag(match: re.Match[str]) -> str:
        name = _RENAMED.get(match[0], match[0])
        return flag_of(name) if name in arguments else match[0]

    return _KEYWORD.sub(as_flag, _OPERATION.sub("", str(message)))


def report(command: str, message: object, arguments: argparse.Namespace) -> None:
    print(f"mlx-paged {command}: {with_flags(message, arguments)}", file=sys.stderr)


@contextlib.contextmanager
def reporting_warnings(arguments: argparse.Namespace, line_format: str) -> Iterator[None]:
    """Shows warnings and the library's log alike. Python would add a line of our source to each."""

    class Formatter(logging.Formatter):
        def formatMessage(self, record: logging.LogRecord) -> str:
            record.message = with_flags(record.message, arguments)
            return super().formatMessage(record)

    def show(message: Warning | str, *_: object, **__: object) -> None:
        log.warning("%s", message)

    log, handler = logging.getLogger("mlx_paged"), logging.StreamHandler()
    handler.setFormatter(Formatter(line_format))
    log.addHandler(handler)
    log.propagate = False
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show
            yield
    finally:
        log.propagate = True
        log.removeHandler(handler)
