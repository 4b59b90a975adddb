"""What a request asks for, in terms that belong to no protocol."""

from dataclasses import dataclass, field
from typing import Any, Self

from . import limits
from .errors import RequestError

Json = dict[str, Any]

# The name of whatever the command line has named.
DEFAULT_MODEL = "default_model"

SYSTEM_ROLES = ("system", "developer")


@dataclass(frozen=True)
class ModelNames:
    """For the adapter and the draft model, None is the server's default, and "" is none."""

    model: str = DEFAULT_MODEL
    adapter: str | None = None
    draft_model: str | None = None


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None
    parameters: Json | None
    is_strict: bool = False
    # As the client wrote it, if that was in the form which templates take.
    original: Json | None = None

    @property
    def definition(self) -> Json:
        """As chat templates and tool parsers take it."""
        function = {
            "name": self.name,
            "description": self.description or "",
            "parameters": self.parameters or {"type": "object", "properties": {}},
        }
        return self.original or {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolUse:
    """The tools that the model is shown, and what it may do with them."""

    tools: list[Tool] = field(default_factory=list)
    # The names of those that it may call. None allows all.
    allowed: list[str] | None = None
    is_required: bool = False
    is_parallel: bool = True

    def __post_init__(self) -> None:
        if len(self.tools) > limits.TOOLS:  # counted here, since one namespace may hold many
            raise RequestError(f"A request may have {limits.TOOLS:,} tools.", param="tools")
        names = {tool.name for tool in self.tools}
        if unknown := [name for name in self.allowed or () if name not in names]:
            message = f"tool_choice names {unknown[0]!r}, which is not among the tools."
            raise RequestError(message, param="tool_choice")
        if self.is_required and not self.callable:
            message = "tool_choice requires a call, but there is no tool to call."
            raise RequestError(message, param="tool_choice")

    @classmethod
    def named(cls, tools: list[Tool], name: str) -> Self:
        """Exactly one call, to this tool."""
        return cls(tools, [name], is_required=True, is_parallel=False)

    @classmethod
    def of_mode(
        cls, tools: list[Tool], mode: str, is_parallel: bool, allowed: list[str] | None = None
    ) -> Self:
        """`mode` is auto, none or required."""
        return cls(tools, [] if mode == "none" else allowed, mode == "required", is_parallel)

    @property
    def callable(self) -> list[Tool]:
        return [tool for tool in self.tools if self.allowed is None or tool.name in self.allowed]


@dataclass(frozen=True, kw_only=True)
class Conversation:
    # As chat templates take them. `protocols/history.py` builds them.
    messages: list[Json]
    tool_use: ToolUse = field(default_factory=ToolUse)
    template_args: Json = field(default_factory=dict)
    # The prefixes of the roles, for a model without a chat template.
    role_mapping: dict[str, str] | None = None

    @property
    def image_urls(self) -> list[str]:
        contents = (message["content"] for message in self.messages)
        parts = (part for content in contents if isinstance(content, list) for part in content)
        return [part["image_url"]["url"] for part in parts if "image_url" in part]


@dataclass(frozen=True, kw_only=True)
class Query:
    names: ModelNames
    # A conversation, or prompts that take no template: each is text or tokens.
    source: Conversation | list[str] | list[list[int]]
    # Those options of `lm.Engine.prepare` that the request has set.
    options: Json
    # The JSON schema of the answer.
    schema: Json | None = None
    wants_logprobs: bool = False
    # Whether each choice begins with its prompt.
    echoes_prompt: bool = False
    # Whether a space that begins the reply is kept. mlx-lm drops it.
    keeps_first_space: bool = False
    # Unless the request or the command line has set `max_tokens`.
    default_max_tokens: int = 512
