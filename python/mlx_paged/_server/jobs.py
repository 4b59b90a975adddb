"""A request on its way between its connection's thread and the generating one."""

import itertools
import queue
from http import HTTPStatus
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm import server

from .._kv.tokens import Tokens


class RequestError(Exception):
    """What a client is told in place of a reply."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class Job:
    """Its connection reads `replies` and sets `is_cancelled`. The rest is the generating thread's.

    The replies are mlx-lm's: a context, progress and tokens, and then None or a `RequestError`.
    """

    def __init__(self, request: Any, args: Any) -> None:
        self.request, self.args = request, args
        self.replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.is_cancelled = False
        # The prompt and then the reply so far. Empty until `prepare`.
        self.tokens: list[int] = []
        # Of those, how many are in its cache, and how many it found there.
        self.length = self.reused = 0
        self.was_in_failed_batch = False
        self._has_started = False

    def prepare(self, stock: Any, vocabulary: int) -> None:
        """Does all that could fail for this request alone, before it can meet others in a batch."""
        provider, args = stock.model_provider, self.args
        self._tokenizer = tokenizer = provider.tokenizer
        _check_options(args, vocabulary)
        if not isinstance(self.request.prompt, str):  # a tokenizer takes a list as a batch
            kind = type(self.request.prompt).__name__
            raise ValueError(f"prompt must be one string, but is {kind}.")
        prompt, segments, _, state, vision = stock._tokenize(tokenizer, self.request, args)
        if not prompt:
            raise ValueError("The prompt is empty.")
        if max(prompt) >= vocabulary and vision is None:  # a tokenizer may have added tokens
            raise ValueError(f"The prompt has token {max(prompt)}, which the model lacks.")
        stops, text_states = stock._make_state_machine(
            provider.model_key, tokenizer, args.stop_words
        )
        self.sampler = server._make_sampler(args, tokenizer)
        self.processors = server._make_logits_processors(args)
        self._rehearse(prompt, vocabulary)

        self.has_images = vision is not None
        self.is_batchable = stock._is_batchable(args) and not self.has_images
        self.prompt_length = len(prompt)
        self.final_length: int = len(prompt) + args.max_tokens
        self.segment_ends = list(itertools.accumulate(map(len, segments[:-1])))
        self._stops, self._detokenizer = stops.matcher(), tokenizer.detokenizer
        self._context = server.GenerationContext(
            has_tool_calling=tokenizer.has_tool_calling,
            has_thinking=tokenizer.has_thinking,
            tool_parser=tokenizer.tool_parser,
            text_sm=text_states,
            initial_state=state,
            prompt=prompt,
        )
        self.tokens = list(vision.cache_key if vision else prompt)
        self._prompt = np.array(self.tokens, np.int64)

    def first_tokens(self, count: int) -> Tokens:
        """Each admission compares these, so the prompt is converted only once."""
        reply = np.array(self.tokens[self.prompt_length : count], np.int64)
        return np.concatenate([self._prompt[:count], reply])

    @property
    def most_reusable(self) -> int:
        """The last token must be run for its logits."""
        fresh, options = 1, self.args.logits
        if not self.is_batchable and not self.has_images:
            # Outside a batch, mlx-lm's penalties see only the tokens that were not cached.
            for kind in ("repetition", "presence", "frequency"):
                if getattr(options, f"{kind}_penalty"):
                    fresh = max(fresh, getattr(options, f"{kind}_context_size") or len(self.tokens))
        return max(len(self.tokens) - fresh, 0)

    def start(self, reused: int) -> None:
        self.length = self.reused = reused
        if not self._has_started:
            self._has_started, self._context.prompt_cache_count = True, reused
            self.replies.put(self._context)

    def add_token(self, token: int, logprobs: mx.array) -> bool:
        """Sends it to the client. Returns whether the reply is complete."""
        logprob = logprobs[token].item()
        top = server._format_top_logprobs(logprobs, self.args.top_logprobs, self._tokenizer)
        reason = "length" if len(self.tokens) + 1 == self.final_length else None
        if self._stops.advance(token):
            reason = "stop"
        else:
            self._detokenizer.add_token(token)
        if reason:
            self._detokenizer.finalize()
        self.tokens.append(token)
        self.length = len(self.tokens)
        self.replies.put(
            server.Response(self._detokenizer.last_segment, token, logprob, reason, top)
        )
        return reason is not None

    def fail(self, status: HTTPStatus, message: str) -> None:
        # A new exception, since the traceback of a caught one would hold on to caches.
        self.replies.put(RequestError(status, message))

    def _rehearse(self, prompt: list[int], vocabulary: int) -> None:
        """Samplers check their options only when they are called."""
        logits = mx.zeros((1, vocabulary))
        for processor in self.processors:
            logits = processor(mx.array(prompt), logits)
        self.sampler(logits)


def _check_options(args: Any, vocabulary: int) -> None:
    # MLX does not check indices, so a wild one would write outside the logits.
    for token in args.logits.logit_bias or ():
        if not 0 <= token < vocabulary:
            raise ValueError(f"logit_bias takes tokens 0 to {vocabulary - 1}, but has {token}.")
    if args.seed is not None and not 0 <= args.seed < 2**64:
        raise ValueError(f"seed must be 0 to 2**64 - 1, but is {args.seed}.")
    stops = args.stop_words
    if not isinstance(stops, list) or not all(isinstance(word, str) for word in stops):
        raise ValueError(f"stop must be a string or a list of strings, but is {stops!r}.")
