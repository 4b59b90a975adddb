"""The pieces of a reply, in terms that belong to no protocol."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

# "length" is `max_tokens`, and "context" the end of the budget or of the model's positions.
FinishReason = Literal["stop", "length", "context", "tool_calls"]


class Text(NamedTuple):
    text: str
    is_reasoning: bool = False


class ToolCall(NamedTuple):
    id: str
    name: str
    # A JSON object.
    arguments: str


class Logprob(NamedTuple):
    token: int
    data: bytes
    logprob: float
    # The likeliest tokens at this position, best first.
    top: tuple["Logprob", ...] = ()

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


class Delta(NamedTuple):
    """What one step has added to one choice."""

    choice: int
    pieces: list[Text | ToolCall]
    logprobs: list[Logprob]
    finish_reason: FinishReason | None
    # The stop string that ended it.
    stop: str | None


@dataclass
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
