"""A byte-level BPE tokenizer for a random model, and texts of an exact number of its tokens."""

import string
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import transformers

_MARKERS = ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]
_BYTES = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
# In a byte-level vocabulary a space is written Ġ, and a line feed Ċ.
_OTHER_TOKENS = [*_MARKERS, *_BYTES, "ĊĊ", "system", "user", "assistant", "tool"]
FIRST_WORD = len(_OTHER_TOKENS)

# Like Qwen3.5's with thinking off. A prompt ends with an empty thought, which stays in the chat
# while tool results follow and is taken out when the user writes again.
_CHAT_TEMPLATE = r"""
{%- set last = namespace(user=0) %}
{%- for message in messages %}
    {%- if message.role == "user" %}{% set last.user = loop.index %}{% endif %}
{%- endfor %}
{%- for message in messages %}
    {{- "<|im_start|>" + message.role + "\n" }}
    {%- if message.role == "assistant" and loop.index > last.user %}
        {{- "<think>\n\n</think>\n\n" }}
    {%- endif %}
    {{- " " + message.content | trim + "<|im_end|>\n" }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- "<|im_start|>assistant\n<think>\n\n</think>\n\n" }}
{%- endif %}
"""


def _word(token: int) -> str:
    """Four to eight letters, since the detokenizer's time goes by the letter."""
    letters = "".join(string.ascii_lowercase[token // 26**place % 26] for place in range(4))
    return letters + letters[: token % 5]


def save_tokenizer(vocabulary: int, folder: Path) -> None:
    """Each token from `FIRST_WORD` on is a space and a word. There is no token to end a reply."""
    tokens = _OTHER_TOKENS + ["Ġ" + _word(token) for token in range(FIRST_WORD, vocabulary)]
    ids = {token: n for n, token in enumerate(tokens)}
    # As in Llama 3's, a word of the vocabulary is looked up whole, so no merges are needed.
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], ignore_merges=True))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_tokens(_MARKERS)
    wrapper: Any = transformers.PreTrainedTokenizerFast
    wrapper(tokenizer_object=tokenizer, chat_template=_CHAT_TEMPLATE).save_pretrained(folder)


class RandomText:
    """Each call gives other words, so that no prompt finds its prefix in a cache by accident."""

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self._random = np.random.default_rng(0)

    def tokens(self, count: int) -> list[int]:
        tokens: list[int] = self._random.integers(FIRST_WORD, self._vocabulary, count).tolist()
        return tokens

    def text(self, tokens: int) -> str:
        return "".join(" " + _word(token) for token in self.tokens(tokens))
