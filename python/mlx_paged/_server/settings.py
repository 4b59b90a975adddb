"""What the command line tells the server."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str
    port: int
    allowed_origins: Sequence[str]
    api_key: str | None

    model: str | None
    adapter_path: str | None
    draft_model: str | None
    served_model_names: Sequence[str]
    trust_remote_code: bool
    wires_memory: bool
    # Keywords of `lm.Engine`.
    engine_options: Mapping[str, Any]
    # Rewords an error that names those keywords, so that it names their flags.
    with_flags: Callable[[object], str]

    chat_template: str | None
    chat_template_args: Mapping[str, Any]
    # Defaults for the options of `lm.Engine.prepare`. They come before a protocol's own.
    request_options: Mapping[str, Any]
