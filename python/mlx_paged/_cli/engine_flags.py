"""The flags that `generate` and `serve` share, which set up an `lm.Engine`."""

import argparse
import contextlib
import math
import re
import warnings
from collections.abc import Callable
from decimal import Decimal
from typing import Any, get_args

from .._base.options import PoolDtype
from .._kv.disk.folder import expect_writable
from .._kv.eviction import Eviction

_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_UNITS |= {"KI": 2**10, "MI": 2**20, "GI": 2**30, "TI": 2**40}


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--adapter-path", help="a folder with a trained adapter, such as LoRA")
    caches = parser.add_argument_group("caches")
    caches.add_argument(
        "--kv-cache-dtype",
        choices=get_args(PoolDtype),
        default="auto",
        help="how keys and values are stored; default: auto, the model's type",
    )
    caches.add_argument(
        "--kv-cache-bytes",
        type=size,
        metavar="SIZE",
        help="their budget, such as 500MB or 8GB; default: most of the free memory",
    )
    caches.add_argument(
        "--token-budget",
        type=at_least(1),
        metavar="N",
        help="evict down to this many cached tokens per sequence; default: keep all",
    )
    caches.add_argument("--cache-dir", help="keep prefixes in this folder too, for later runs")
    caches.add_argument(
        "--cache-dir-bytes",
        type=size,
        metavar="SIZE",
        help="the most that those files hold; default: 16 GiB, or half of the free space",
    )
    drafts = parser.add_argument_group("speculation")
    drafts.add_argument("--speculate", choices=["ngram"], help="draft tokens from the context")
    drafts.add_argument("--draft-model", help="draft tokens with this smaller model")
    drafts.add_argument(
        "--num-draft-tokens",
        type=at_least(0),
        metavar="N",
        help="the most in one step; default: 3 of a draft model, or 8 of n-grams",
    )
    prompts = parser.add_argument_group("reading prompts")
    prompts.add_argument(
        "--prefill-step-size",
        type=at_least(1),
        default=2048,
        metavar="N",
        help="the most tokens in one step; default: %(default)s",
    )
    prompts.add_argument(
        "--chunk-seconds",
        type=number_up_to(3600),
        default=0.5,
        metavar="S",
        help="how long such a step takes while others decode; default: %(default)s",
    )


def check_engine_flags(arguments: argparse.Namespace) -> None:
    """The engine would refuse these too, but only after a model loads, which can be much later."""
    if arguments.draft_model and arguments.speculate:
        raise ValueError("Give either --draft-model or --speculate.")
    if arguments.cache_dir_bytes and arguments.cache_dir is None:
        raise ValueError("--cache-dir-bytes needs --cache-dir.")
    if arguments.cache_dir is not None:
        try:
            expect_writable("lm.Engine", "cache_dir", arguments.cache_dir)
        except OSError as error:
            raise ValueError(error) from None
    if arguments.token_budget:
        from ..lm._handle import manager_options  # mlx-lm is an extra

        eviction = Eviction(arguments.token_budget)
        manager_options(kv_cache_dtype=arguments.kv_cache_dtype, eviction=eviction)
        if arguments.cache_dir:
            message = "--cache-dir keeps only prefixes from which --token-budget evicted nothing."
            warnings.warn(message, stacklevel=1)
    if arguments.num_draft_tokens and not (arguments.draft_model or arguments.speculate):
        message = "--num-draft-tokens has no effect without --speculate or a draft model."
        warnings.warn(message, stacklevel=1)


def engine_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `lm.Engine`, except the draft model, which the caller loads."""
    return {
        "kv_cache_dtype": arguments.kv_cache_dtype,
        "max_bytes": arguments.kv_cache_bytes,
        "eviction": Eviction(arguments.token_budget) if arguments.token_budget else None,
        "cache_dir": arguments.cache_dir,
        "cache_dir_bytes": arguments.cache_dir_bytes,
        "speculate": arguments.speculate,
        "num_draft_tokens": arguments.num_draft_tokens,
        "prefill_step_size": arguments.prefill_step_size,
        "chunk_seconds": arguments.chunk_seconds,
    }


def size(text: str, least: int = 1) -> int:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([KMGT]I?|)B?", text.strip().upper())
    if not match or (count := int(Decimal(match[1]) * _UNITS[match[2]])) < least:
        raise argparse.ArgumentTypeError(f"must be a size such as 500MB or 8GB, but is {text!r}")
    return count


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        with contextlib.suppress(ValueError):
            if (number := int(text)) >= least:
                return number
        detail = f"must be a whole number of at least {least}, but is {text!r}"
        raise argparse.ArgumentTypeError(detail)

    return whole_number


def number_up_to(most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 <= (value := float(text)) <= most or math.isinf(value):
            allowed = "finite and at least 0" if math.isinf(most) else f"from 0 to {most}"
            raise argparse.ArgumentTypeError(f"must be {allowed}, but is {text}")
        return value

    return number
