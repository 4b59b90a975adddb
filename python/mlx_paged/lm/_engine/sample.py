"""One reply in the making."""

import math
from array import array

import mlx.core as mx
import numpy as np

from ..._base.errors import argument_error
from ..._kv.tokens import Tokens
from .options import OPERATION
from .requests import FinishReason, Request, TopLogprobs, Update
from .runner import Context
from .sampling import Rule
from .scheduler import Job
from .text import Text


class Sample(Job):
    """`keys` stand for `tokens` in the prefix cache. Both hold the prompt, then the reply."""

    context: Context  # while it runs

    def __init__(
        self,
        request: Request,
        index: int,
        prompt: list[int],
        keys: Tokens | None,
        final_length: int,
        rule: Rule,
        stop_tokens: frozenset[int],
        text: Text | None,
    ) -> None:
        super().__init__(len(prompt), final_length)
        self.request, self.index, self.rule = request, index, rule
        self.tokens = array("q", prompt)
        self.keys = self.tokens if keys is None else array("q", keys.tobytes())
        self.is_finished = False
        self.has_failed_before = False  # if so it gets passes of its own, so that it fails alone
        self._stop_tokens = stop_tokens
        self._text = text
        self._embeddings: mx.array | None = None  # of the prompt's last tokens

    def first_keys(self, count: int) -> Tokens:
        return np.frombuffer(self.keys[:count], np.int64)

    def first_tokens(self, count: int) -> Tokens:
        return np.frombuffer(self.tokens[:count], np.int64)

    @property
    def needs_embeddings(self) -> bool:
        """Whether its next token to be computed comes as an embedding."""
        request = self.request
        return (
            self.computed < request.prompt_length and request.options.input_embeddings is not None
        )

    def embeddings(self, count: int) -> mx.array:
        """Of its next tokens. A function is asked only once, since it may encode images."""
        given, rest = (
            self.request.options.input_embeddings,
            self.request.prompt_length - self.computed,
        )
        if self._embeddings is None or len(self._embeddings) < rest:
            assert given is not None
            rows = given[self.computed :] if isinstance(given, mx.array) else given(self.computed)
            if not isinstance(rows, mx.array) or rows.ndim != 2 or len(rows) != rest:
                found = getattr(rows, "shape", type(rows).__name__)
                detail = (
                    f"input_embeddings({self.computed}) must give [{rest}, D], but gave {found}."
                )
                raise argument_error(OPERATION, detail)
            # MLX reports a failed evaluation once, and then takes the garbage for a result. So
            # such a failure gets no second try.
            had_failed, self.has_failed_before = self.has_failed_before, True
            mx.eval(rows)
            self._embeddings, self.has_failed_before = rows, had_failed
        rows = self._embeddings[-rest:][:count]
        if count == rest:
            self._embeddings = None
        return rows

    def new_update(self) -> Update:
        request = self.request
        has_begun = len(self.tokens) > request.prompt_length
        read = request.prompt_length if has_begun else min(self.computed, request.prompt_length)
        return Update(request, self.index, read)

    def extend(self, update: Update, token: int, logprob: float, top: TopLogprobs) -> None:
        """Takes a token that was read back, and adds it to the update."""
        if math.isnan(logprob):
            error = self.rule.failure or FloatingPointError("The model's logits are not finite.")
            self.finish(update, "error", error)
            return
        self.tokens.append(token)
        if self.keys is not self.tokens:
            self.keys.append(token)
        update.tokens.append(token)
        update.logprobs.append(logprob)
        update.top_logprobs.append(top)
        if token in self._stop_tokens:
            self.finish(update, "stop")
            return
        if self._text:
            try:
                update.text += self._text.add(token)
            except Exception as error:  # such as a token of a padded vocabulary
                self.finish(update, "error", error)
                return
            if self._text.stop is not None:
                self.finish(update, "stop")
                return
        if len(self.tokens) == self.final_length:
            self.finish(update, "length")
        elif self.rule.constraint:
            self.rule.accept(token)

    def finish(self, update: Update, reason: FinishReason, error: Exception | None = None) -> None:
        self.is_finished, self._embeddings = True, None
        if self._text and error is None:
            try:
                update.text += self._text.finish()
                update.stop = self._text.stop
            except Exception as raised:
                reason, error = "error", raised
        update.finish_reason = reason if update.stop is None else "stop"
        update.error = error
