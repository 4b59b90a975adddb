"""A prompt and its options, checked and made into samples. Any thread may do this."""

import bisect
import functools
import secrets
from typing import Any

import mlx.core as mx
import numpy as np
import xxhash
from mlx_lm.utils import does_model_support_input_embeddings

from ..._base.errors import argument_error
from ..._kv.tokens import Tokens, as_tokens
from .options import OPERATION, Options, checked_options, checked_tokens
from .paged_model import PagedModel
from .requests import PromptTooLongError, Request
from .sample import Sample
from .sampling import Rule
from .text import Text

_LONGEST = 2**31 - 1  # positions are int32


def encode(tokenizer: Any, text: str) -> list[int]:
    """A text that a chat template made has its start token already."""
    has_start = tokenizer.bos_token is not None and text.startswith(tokenizer.bos_token)
    tokens: list[int] = tokenizer.encode(text, add_special_tokens=not has_start)
    return tokens


class Intake:
    def __init__(self, model: PagedModel, tokenizer: Any, max_chunk: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, model.vocabulary
        self._positions, self._max_bytes = model.positions, model.handle.manager.max_bytes
        self._takes_embeddings = does_model_support_input_embeddings(model.runner.model)
        manager = model.handle.manager
        # Behind a window or under eviction, short chunks let a prompt of any length through.
        shortest_chunk = min(manager.block_size, max_chunk)
        self._bytes_of = functools.partial(manager.max_growth, 0, longest_step=shortest_chunk)
        fitting = bisect.bisect_right(range(1, _LONGEST + 1), self._max_bytes, key=self._bytes_of)
        longest = min(fitting, self._positions or _LONGEST)
        self.max_prompt_length = None if longest == _LONGEST else longest

    def samples(self, prompt: Any, given: dict[str, Any]) -> list[Sample]:
        options, tokenizer = checked_options(given, self._vocabulary), self._tokenizer
        if tokenizer is None and (isinstance(prompt, str) or options.stop):
            raise argument_error(OPERATION, "A text as the prompt or the stop needs a tokenizer.")
        if isinstance(prompt, str):
            prompt = encode(tokenizer, _valid_text(prompt))
        tokens = checked_tokens("The prompt", prompt, self._vocabulary)
        self._check_length(len(tokens))
        keys = self._keys(options, len(tokens))

        stop_tokens = options.stop_tokens
        if stop_tokens is None:
            stop_tokens = () if tokenizer is None else tokenizer.eos_token_ids
        seed = secrets.randbits(64) if options.seed is None else options.seed
        spared = self._xtc_spared if options.xtc_probability else ()
        # The last token of a reply needs no position.
        final_length = min(len(tokens) + options.max_tokens, (self._positions or _LONGEST) + 1)
        request = Request(len(tokens), options)
        return [
            Sample(
                request,
                index,
                tokens,
                keys,
                final_length,
                Rule(options, seed, index, spared),
                frozenset(stop_tokens),
                None if tokenizer is None else Text(tokenizer, options.stop),
            )
            for index in range(options.n)
        ]

    @functools.cached_property
    def _xtc_spared(self) -> tuple[int, ...]:
        """The tokens that XTC sampling never removes, or lines and replies could not end."""
        if (tokenizer := self._tokenizer) is None:
            return ()
        tokens = *tokenizer.encode("\n"), *tokenizer.eos_token_ids
        return tuple(token for token in tokens if token is not None and token < self._vocabulary)

    def _check_length(self, length: int) -> None:
        if not length:
            raise argument_error(OPERATION, "The prompt is empty.")
        if self.max_prompt_length is None or length <= self.max_prompt_length:
            return
        if self._positions and length > self._positions:
            detail = (
                f"The prompt has {length:,} tokens, but the model has only {self._positions:,} "
                "positions. Shorten the prompt."
            )
        else:
            detail = (
                f"The prompt can never fit: its {length:,} tokens need {self._bytes_of(length):,} "
                f"bytes of cache, but max_bytes is {self._max_bytes:,} bytes, which holds "
                f"{self.max_prompt_length:,} tokens. Shorten the prompt, or raise max_bytes."
            )
        error = argument_error(OPERATION, detail, PromptTooLongError)
        vars(error).update(length=length, max_length=self.max_prompt_length)
        raise error

    def _keys(self, options: Options, length: int) -> Tokens | None:
        embeddings = options.input_embeddings
        if embeddings is not None and not self._takes_embeddings:
            raise argument_error(OPERATION, "This model takes no input_embeddings.")
        if isinstance(embeddings, mx.array) and (embeddings.ndim != 2 or len(embeddings) != length):
            detail = f"input_embeddings must be [{length}, D], but is {list(embeddings.shape)}."
            raise argument_error(OPERATION, detail)
        if isinstance(embeddings, mx.array):
            mx.eval(embeddings)  # a lazy array belongs to its own thread
        if options.cache_keys is not None:
            if len(options.cache_keys) != length:
                count = len(options.cache_keys)
                detail = f"cache_keys must have the prompt's length, {length}, but has {count}."
                raise argument_error(OPERATION, detail)
            return as_tokens(OPERATION, options.cache_keys)
        if isinstance(embeddings, mx.array):
            rows = np.array(embeddings.astype(mx.float32), order="C")
            return np.array([-1 - (xxhash.xxh3_64_intdigest(row.data) >> 1) for row in rows])
        if embeddings is not None:
            detail = "A function as input_embeddings needs cache_keys, to tell its images apart."
            raise argument_error(OPERATION, detail)
        return None


def _valid_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:  # tokenizers would raise a TypeError that names no cause
        detail = f"The prompt is not valid Unicode: {error}. Was it in another encoding than UTF-8?"
        raise argument_error(OPERATION, detail) from None
    return text
