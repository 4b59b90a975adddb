"""OpenAI's text completions: /v1/completions."""

import codecs
from typing import ClassVar

from .. import limits
from ..errors import RequestError, unsupported
from ..query import Json, Query
from ..replies.delta import Delta, Text
from .body import Positive, TopLogprobs
from .openai import CompletionBody, CompletionWriter, finish_reason, logprob_entry


class TextBody(CompletionBody):
    refused: ClassVar[dict[str, str]] = CompletionBody.refused | {
        "suffix": "write the model's own fill-in-the-middle tokens into the prompt"
    }

    prompt: str | list[str] | list[int] | list[list[int]]
    # OpenAI's number of alternatives, or mlx-lm's switch.
    logprobs: bool | TopLogprobs = False
    echo: bool = False
    best_of: Positive | None = None

    def query(self) -> Query:
        is_single = isinstance(self.prompt, str) or not self.prompt or type(self.prompt[0]) is int
        prompts: list[str] | list[list[int]] = [self.prompt] if is_single else self.prompt  # type: ignore[assignment]
        if len(prompts) * self.n > limits.CHOICES:
            message = f"The number of prompts times n must be at most {limits.CHOICES}."
            raise RequestError(message, param="prompt")
        if self.best_of not in (None, 1, self.n):
            raise unsupported("best_of", "ask for n choices with logprobs")
        if self.echo and self.wants_logprobs:
            raise unsupported("echo", "the logprobs of a prompt are not computed")
        top_logprobs = self.top_logprobs if isinstance(self.logprobs, bool) else self.logprobs
        return Query(
            names=self._names(),
            source=prompts,
            options=self._completion_options(top_logprobs),
            schema=self._answer_schema(),
            wants_logprobs=self.wants_logprobs,
            echoes_prompt=self.echo,
            # OpenAI's offsets point into the text, so it must have all that its tokens have.
            keeps_first_space=self.echo or not isinstance(self.logprobs, bool),
        )

    def writer(self) -> "_TextWriter":
        return _TextWriter(self)

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not False or self.top_logprobs > 0


class _TextWriter(CompletionWriter):
    def __init__(self, body: TextBody) -> None:
        super().__init__(body, "cmpl-", "text_completion")
        self._wants_logprobs = body.wants_logprobs

    def start(self, echoes: list[str]) -> None:
        super().start(echoes)
        # Where each choice's next token begins in its text.
        self._offsets = [0] * len(echoes)
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in echoes]
        for index, echo in enumerate(echoes):
            if echo:
                self.add(Delta(index, [Text(echo)], [], None, None))

    def _choice(self, delta: Delta) -> Json:
        return {
            "index": delta.choice,
            "text": "".join([piece.text for piece in delta.pieces if isinstance(piece, Text)]),
            "logprobs": self._logprobs(delta) if self._wants_logprobs else None,
            "finish_reason": finish_reason(delta.finish_reason),
        }

    def _logprobs(self, delta: Delta) -> Json:
        logprobs, offsets = delta.logprobs, []
        for logprob in logprobs:  # a token may be only a part of a character
            offsets.append(self._offsets[delta.choice])
            self._offsets[delta.choice] += len(self._decoders[delta.choice].decode(logprob.data))
        return {
            "tokens": [logprob.text for logprob in logprobs],
            "token_logprobs": [logprob.logprob for logprob in logprobs],
            # OpenAI lists the token that was drawn here too, even if it is not among the best.
            "top_logprobs": [{o.text: o.logprob for o in (*one.top, one)} for one in logprobs],
            "text_offset": offsets,
            # As mlx-lm gives them.
            "content": [logprob_entry(logprob) for logprob in logprobs],
        }
