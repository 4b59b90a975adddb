"""One query's reply, while it is generated. It lives on the event loop."""

import asyncio
import time
from collections.abc import Callable
from http import HTTPStatus

from .. import lm
from . import limits
from .errors import RequestError, generation_failed
from .metrics import Metrics
from .prompts.prompt import Prepared
from .protocols.writer import Writer
from .query import Json
from .replies.choice import Choice

# A tool call is sent only when it is complete, and a client could time out in those minutes.
_KEEP_ALIVE_SECONDS = 5.0


class Reply:
    """Updates are written as they come, however slowly the client reads.

    So `on_end` is called as soon as the engine has finished, and no client holds up another.
    """

    def __init__(
        self,
        prepared: Prepared,
        writer: Writer,
        metrics: Metrics,
        arrival: float,
        on_end: Callable[[list[lm.Request]], None],
    ) -> None:
        self._writer, self._metrics, self._arrival, self._on_end = writer, metrics, arrival, on_end
        requests = [submission.request for submission in prepared.submissions]
        n = requests[0].options.n
        self._choices = {
            request: [Choice(number * n + index, prepared.form, writer.usage) for index in range(n)]
            for number, request in enumerate(requests)
        }
        self._echoes = [text for text in prepared.texts or [""] * len(requests) for _ in range(n)]
        self._unfinished = len(self._echoes)
        self._started: set[lm.Request] = set()
        self._write_time = 0.0
        writer.usage.prompt_tokens = sum(request.prompt_length for request in requests)
        # Set when there is something to send, or the reply is over.
        self.has_news = asyncio.Event()
        self.is_over = False
        self.error: RequestError | None = None
        self.body: Json = {}

    def add(self, update: lm.Update) -> None:
        if update.finish_reason == "error":
            self.end(_failure(update))
            return
        writer, request, now = self._writer, update.request, time.monotonic()
        size = len(writer.output)
        if request not in self._started:
            writer.usage.cached_tokens += request.cached_tokens
            if not self._started:
                writer.start(self._echoes)
            self._started.add(request)
        if update.tokens and not writer.usage.completion_tokens:
            self._metrics.first_token_seconds.observe(now - self._arrival)
        if is_generated := update.tokens or update.finish_reason:
            writer.add(self._choices[request][update.index].add(update))
        is_due = not is_generated or now > self._write_time + _KEEP_ALIVE_SECONDS
        if writer.is_streamed and is_due and len(writer.output) == size:
            writer.keep_alive(update.prompt_read, request.prompt_length)
        if len(writer.output) > size:
            self._write_time = now
            self.has_news.set()

        self._unfinished -= update.finish_reason is not None
        if self._unfinished == 0:
            self._metrics.request_seconds.observe(now - self._arrival)
            self.body = writer.finish()
            self.end()
        elif len(writer.output) > limits.UNREAD_BYTES:
            message = f"The client has fallen {limits.UNREAD_BYTES:,} bytes behind the reply."
            self.end(RequestError(message, HTTPStatus.REQUEST_TIMEOUT))

    def end(self, error: RequestError | None = None) -> None:
        """Cancels whatever is still being generated. Only the first call counts."""
        if not self.is_over:
            self.is_over, self.error = True, error
            self._on_end(list(self._choices))
            self._choices.clear()
            self._started.clear()
            self.has_news.set()


def _failure(update: lm.Update) -> RequestError:
    biases = (update.request.options.logit_bias or {}).values()
    if isinstance(update.error, FloatingPointError) and any(abs(bias) > 1e30 for bias in biases):
        return RequestError("logit_bias leaves no token that can be drawn.", param="logit_bias")
    return generation_failed(update.error)
