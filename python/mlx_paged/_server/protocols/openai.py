"""What OpenAI's protocols have in common."""

import abc
import time
from typing import Annotated, ClassVar, Literal

import mlx.core as mx
import mlx_lm
from pydantic import Field

from ..._base.version import __version__
from .. import limits
from ..errors import RequestError
from ..query import Json
from ..replies.delta import Delta, FinishReason, Logprob
from .body import Body, Fields, Positive, Stop, Stops
from .writer import Writer, new_id

_FINGERPRINT = f"{__version__}-{mlx_lm.__version__}-{mx.__version__}"  # type: ignore[attr-defined]


def error_body(error: RequestError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


def logprob_entry(logprob: Logprob) -> Json:
    """OpenAI's fields, and mlx-lm's `id`."""

    def entry(one: Logprob) -> Json:
        return {"id": one.token, "token": one.text, "bytes": list(one.data), "logprob": one.logprob}

    return entry(logprob) | {"top_logprobs": [entry(other) for other in logprob.top]}


def finish_reason(reason: FinishReason | None) -> str | None:
    return "length" if reason == "context" else reason


class PlainFormat(Fields):
    refused: ClassVar[dict[str, str]] = {"schema": "use the type json_schema"}

    type: Literal["text", "json_object"]

    def answer_schema(self) -> Json | None:
        return {"type": "object"} if self.type == "json_object" else None


class NamedSchema(Fields):
    value: Json = Field(default_factory=dict, alias="schema")


class _SchemaFormat(Fields):
    type: Literal["json_schema"]
    json_schema: NamedSchema

    def answer_schema(self) -> Json | None:
        return self.json_schema.value


class _StreamOptions(Fields):
    include_usage: bool = False


class CompletionBody(Body):
    """The fields of both chat and text completions."""

    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] = 1
    stop: Stop | Stops = Field(default_factory=list)
    # -1 is mlx-lm's way to ask for none.
    top_logprobs: Annotated[int, Field(ge=-1, le=limits.TOP_LOGPROBS)] = 0
    response_format: Annotated[PlainFormat | _SchemaFormat, Field(discriminator="type")] | None = (
        None
    )
    stream_options: _StreamOptions = Field(default_factory=_StreamOptions)

    def _completion_options(self, top_logprobs: int) -> Json:
        return self._options(
            [self.stop] if isinstance(self.stop, str) else self.stop,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            n=self.n,
            top_logprobs=max(top_logprobs, 0),
        )

    def _answer_schema(self) -> Json | None:
        return self.response_format.answer_schema() if self.response_format else None


class CompletionWriter(Writer):
    """A streamed choice has one delta, and one that is not streamed has them all, joined."""

    def __init__(self, body: CompletionBody, id_prefix: str, kind: str) -> None:
        super().__init__(body.model, body.stream)
        self._includes_usage = body.stream_options.include_usage
        self._head = {
            "id": new_id(id_prefix),
            "object": kind,
            "created": int(time.time()),
            "model": body.model,
            "system_fingerprint": _FINGERPRINT,
        }
        self._whole: list[Delta] = []

    @abc.abstractmethod
    def _choice(self, delta: Delta) -> Json: ...

    def start(self, echoes: list[str]) -> None:
        self._whole = [Delta(index, [], [], None, None) for index in range(len(echoes))]

    def add(self, delta: Delta) -> None:
        if not self.is_streamed:
            whole = self._whole[delta.choice]
            whole.pieces.extend(delta.pieces)
            whole.logprobs.extend(delta.logprobs)
            if delta.finish_reason:
                self._whole[delta.choice] = whole._replace(finish_reason=delta.finish_reason)
        elif delta.pieces or delta.logprobs or delta.finish_reason:
            self.write({**self._head, "choices": [self._choice(delta)]})

    def keep_alive(self, prompt_read: int, prompt_length: int) -> None:
        self.output += b": keepalive %d/%d\n\n" % (prompt_read, prompt_length)

    def finish(self) -> Json:
        usage = self.usage
        counts = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
        choices = [] if self.is_streamed else [self._choice(whole) for whole in self._whole]
        body = {**self._head, "choices": choices, "usage": counts}
        if self._includes_usage:
            self.write(body)
        if self.is_streamed:
            self.output += b"data: [DONE]\n\n"
        return body

    def fail(self, error: RequestError) -> None:
        self.write(error_body(error))
