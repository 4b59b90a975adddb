"""The bytes of a model's tokens, as llguidance reads them from its tokenizer."""

import re
from typing import Any

import llguidance
import llguidance.hf
import transformers


class Vocabulary:
    """Takes about a second to make for a large tokenizer."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        self._tokenizer = tokenizer
        self.stop_tokens: list[int] = sorted(tokenizer.eos_token_ids)
        self.guidance = _read(tokenizer, max(size, len(tokenizer)), self.stop_tokens or [0])
        self._special: dict[str, int] = {
            text: token
            for text, token in tokenizer.get_added_vocab().items()
            if self.guidance.is_special_token(token)
        }
        longest_first = sorted(self._special, key=len, reverse=True)
        self._any_special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def bytes_of(self, token: int) -> bytes:
        return self.guidance.decode_bytes([token])

    def split(self, text: str) -> list[str | int]:
        """The special tokens in a text, which a grammar names by id, and the text between them."""
        parts: list[str] = self._any_special.split(text)
        return [self._special.get(part, part) for part in parts if part]


def _read(tokenizer: Any, size: int, stop_tokens: list[int]) -> llguidance.LLTokenizer:
    try:
        fast: Any = transformers.PreTrainedTokenizerFast
        plain = fast(tokenizer_object=tokenizer.backend_tokenizer)
        return llguidance.hf.from_tokenizer(plain, size, stop_tokens)
    except (AttributeError, ValueError):
        # llguidance reads only the byte-level and SentencePiece tokenizers of `tokenizers`.
        decoded = llguidance.TokenizerWrapper(_Decoded(tokenizer, stop_tokens[0]))
        return llguidance.LLTokenizer(decoded, size, stop_tokens)


class _Decoded:
    """Any other tokenizer, such as Kimi's, described by the text that each token decodes to."""

    bos_token_id = None

    def __init__(self, tokenizer: Any, stop_token: int) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, stop_token
        # A token that begins a text may lose its leading space, so each one follows another.
        start = len(tokenizer.decode([stop_token]))
        texts = [tokenizer.decode([stop_token, token])[start:] for token in range(len(tokenizer))]
        self.tokens = [text.encode() for text in texts]
        # The bytes of a part of a character are unknown, so no grammar may take such a token.
        partial = [token for token, text in enumerate(texts) if "\ufffd" in text]
        self.special_token_ids = [*tokenizer.get_added_vocab().values(), *partial]

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):  # llguidance tries bytes first
            raise TypeError("The tokenizer takes text.")
        return list(self._tokenizer.encode(text, add_special_tokens=False))
