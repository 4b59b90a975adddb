"""The flags of `mlx_lm.server`, and ours."""

import argparse
import contextlib
import re
import types
from decimal import Decimal
from typing import NoReturn, get_args
from unittest import mock

from mlx_lm import server

from .._base.options import PoolDtype

_USE_DTYPE = "paged caches are quantised by --kv-cache-dtype, from the first token and in batches"
_REFUSED = {
    "kv_bits": _USE_DTYPE,
    "kv_group_size": _USE_DTYPE,
    "quantized_kv_start": _USE_DTYPE,
    "pipeline": "the budget and the queue are those of one process",
}
# mlx-lm takes any number for these, and then hangs or fails on each request.
_LEAST = {
    "decode_concurrency": 1,
    "prompt_concurrency": 1,
    "prefill_step_size": 1,
    "max_tokens": 1,
    "num_draft_tokens": 0,
    "prompt_cache_size": 0,
}
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9}


def parse(flags: list[str], description: str | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "mlx-paged serve", description=description, parents=[_stock_parser()], add_help=False
    )
    parser.add_argument(
        "--kv-cache-dtype",
        choices=get_args(PoolDtype),
        default="auto",
        help="How keys and values are stored (default: auto, the model's type)",
    )
    parser.add_argument(
        "--kv-cache-bytes",
        type=_size,
        help="The budget of all caches, such as 500MB or 8GB (default: 3/4 of the memory left)",
    )
    for action in parser._actions:
        if action.dest in _REFUSED:
            action.default = action.help = argparse.SUPPRESS
    parser.set_defaults(prompt_cache_size=None)

    options = parser.parse_args(flags)
    for name, reason in _REFUSED.items():
        if name in options:
            parser.error(f"{_flag(name)} is not supported: {reason}")
        setattr(options, name, None)
    for name, least in _LEAST.items():
        if (value := getattr(options, name)) is not None and value < least:
            parser.error(f"{_flag(name)} must be at least {least}, but is {value}")
    return options


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMG]?)B?", text.upper())
    if not match or (size := int(Decimal(match[1]) * _UNITS[match[2]])) < 1:
        raise argparse.ArgumentTypeError(f"must be a size such as 500MB or 8GB, but is {text!r}")
    return size


def _stock_parser() -> argparse.ArgumentParser:
    """mlx-lm builds its parser inside `main`, so that is run up to the point where it parses."""

    class Built(Exception):
        pass

    parser = argparse.ArgumentParser()

    def stop() -> NoReturn:
        raise Built

    recorder = types.SimpleNamespace(add_argument=parser.add_argument, parse_args=stop)
    stand_in = types.SimpleNamespace(ArgumentParser=lambda **_: recorder)
    with mock.patch.object(server, "argparse", stand_in), contextlib.suppress(Built):
        server.main()
    return parser
