"""Serves a model over OpenAI's and Anthropic's protocols, on paged caches."""

import argparse
import functools
import json
import logging
import math
import os
from collections.abc import Callable
from typing import Any, NoReturn

import mlx.core as mx

from .._server.settings import Settings
from .engine_flags import (
    add_engine_flags,
    at_least,
    check_engine_flags,
    engine_options,
    number_up_to,
    size,
)
from .messages import report, reporting_warnings, with_flags

_LOG_FORMAT = "%(asctime)s - %(levelname)s - %(message)s"
_USE_DTYPE = "paged caches are quantised by --kv-cache-dtype, from the first token and in batches"
# Flags of mlx_lm.server.
_REFUSED = {
    "--kv-bits": _USE_DTYPE,
    "--kv-group-size": _USE_DTYPE,
    "--quantized-kv-start": _USE_DTYPE,
    "--pipeline": "its ranks would run out of blocks at different times. Shard by heads",
}


def add_command(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", help="A folder, or a name on Hugging Face. Without it, each request names one")
    add(
        "--served-model-name",
        action="append",
        default=[],
        metavar="NAME",
        help="Another name for --model; may be repeated. '*' gives it every name",
    )
    add("--trust-remote-code", action="store_true", help="Run the Python files of a model")
    add("--no-wired-limit", action="store_true", help="Leave macOS's limit on wired memory alone")
    add(
        "--log-level",
        default="INFO",
        choices=["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"],
        help="Default: INFO",
    )

    add = parser.add_argument_group("access").add_argument
    add("--host", default="127.0.0.1", help="Default: 127.0.0.1")
    add("--port", type=int, default=8080, help="Default: 8080")
    add(
        "--allowed-origins",
        type=lambda text: text.split(","),
        default=[],
        metavar="ORIGINS",
        help="Web origins to serve besides the local ones, with commas between them, or '*'",
    )
    add(
        "--api-key",
        type=_key,
        default=os.environ.get("MLX_PAGED_API_KEY") or None,
        help="What clients must send. Default: $MLX_PAGED_API_KEY, or none",
    )

    add = parser.add_argument_group("defaults for requests").add_argument
    add("--max-tokens", type=at_least(1), help="Default: 512, and 32,768 for /v1/responses")
    add("--temp", type=number_up_to(math.inf), help="Default: 0, which is greedy")
    add("--top-p", type=number_up_to(1), help="Default: 1")
    add("--top-k", type=at_least(0), help="Default: 0, which is off")
    add("--min-p", type=number_up_to(1), help="Default: 0")
    add("--chat-template", help="Replaces the model's own")
    add(
        "--chat-template-args",
        type=_json_object,
        default={},
        metavar="JSON",
        help="Variables for the template, such as '{\"enable_thinking\": false}'",
    )
    add(
        "--use-default-chat-template",
        action="store_true",
        help="Changes nothing: a model without a template always gets mlx-lm's plain format",
    )

    add_engine_flags(parser)
    add = parser.add_argument_group("the batch and idle prefixes").add_argument
    add("--decode-concurrency", type=at_least(1), default=32, help="Most running. Default: 32")
    add("--prompt-concurrency", type=at_least(1), default=8, help="Most prompts. Default: 8")
    add("--prompt-cache-size", type=at_least(0), default=1024, help="Most idle. Default: 1,024")
    add(
        "--prompt-cache-bytes",
        type=lambda text: size(text, least=0),
        metavar="SIZE",
        help="Idle prefixes are dropped while the caches hold more",
    )
    for flag in _REFUSED:
        parser.add_argument(flag, action=_Refuse, nargs="?", help=argparse.SUPPRESS)
    parser.set_defaults(run=run)


def settings_of(arguments: argparse.Namespace) -> Settings:
    request_options = {
        "max_tokens": arguments.max_tokens,
        "temperature": arguments.temp,
        "top_p": arguments.top_p,
        "top_k": arguments.top_k,
        "min_p": arguments.min_p,
    }
    batch_options = {
        "max_running": arguments.decode_concurrency,
        "max_prompts": arguments.prompt_concurrency,
        "max_prefixes": arguments.prompt_cache_size,
        "max_idle_bytes": arguments.prompt_cache_bytes,
    }
    if arguments.served_model_name and arguments.model is None:
        raise ValueError("--served-model-name needs --model.")
    check_engine_flags(arguments)
    return Settings(
        host=arguments.host,
        port=arguments.port,
        allowed_origins=arguments.allowed_origins,
        api_key=arguments.api_key,
        model=arguments.model,
        adapter_path=arguments.adapter_path,
        draft_model=arguments.draft_model,
        served_model_names=arguments.served_model_name,
        trust_remote_code=arguments.trust_remote_code,
        wires_memory=not arguments.no_wired_limit,
        engine_options=engine_options(arguments) | batch_options,
        with_flags=functools.partial(with_flags, arguments=arguments),
        chat_template=arguments.chat_template,
        chat_template_args=arguments.chat_template_args,
        request_options={name: one for name, one in request_options.items() if one is not None},
    )


def run(arguments: argparse.Namespace) -> int:
    logging.basicConfig(level=arguments.log_level, format=_LOG_FORMAT)
    try:
        with reporting_warnings(arguments, _LOG_FORMAT):
            # Before the slow imports, since a rank soon gives up waiting for its neighbour.
            group = mx.distributed.init()
            settings = settings_of(arguments)
            return _import_serve()(settings, group if group.size() > 1 else None)
    except (ImportError, ValueError) as error:
        report("serve", error, arguments)
        return 1


def _import_serve() -> Callable[[Settings, mx.distributed.Group | None], int]:
    from .. import lm  # noqa: F401  Without mlx-lm, its error says what to install.

    try:
        from .._server.server import serve
    except ModuleNotFoundError as error:
        raise ImportError(f"{error}. Install it with: pip install 'mlx-paged[lm]'") from None
    return serve


class _Refuse(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        flag = self.option_strings[0]
        parser.error(f"{flag} is not supported: {_REFUSED[flag]}")


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"must be a JSON object: {error} of {text!r}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"must be a JSON object, but is {text!r}")
    return value


def _key(text: str) -> str:
    if not text:  # as from a variable that is not set; the server would be open to all
        raise argparse.ArgumentTypeError("must not be empty")
    return text
