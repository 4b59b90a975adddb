"""A reply's text, as far as it is safe to show."""

from collections.abc import Sequence
from typing import Any


class Text:
    """Holds back whatever could be the beginning of a stop string.

    `stop` is the one that ended the text, if any has.
    """

    def __init__(self, tokenizer: Any, stops: Sequence[str]) -> None:
        self._tokenizer, self._detokenizer, self._stops = tokenizer, tokenizer.detokenizer, stops
        self._held, self._has_begun = "", False
        self.stop: str | None = None

    def add(self, token: int) -> str:
        self._detokenizer.add_token(token)
        return self._release(self._segment())

    def finish(self) -> str:
        if self.stop is not None:
            return ""
        self._detokenizer.finalize()
        return self._release(self._segment()) + self._held

    def _segment(self) -> str:
        """mlx-lm's detokenizers drop a space that begins the text, even where `decode` keeps it."""
        segment: str = self._detokenizer.last_segment
        if segment and not self._has_begun:
            self._has_begun = True
            if self._tokenizer.decode(self._detokenizer.tokens).startswith(" " + segment):
                return " " + segment
        return segment

    def _release(self, new: str) -> str:
        if not self._stops:
            return new
        text = self._held + new
        # The stop that is complete first wins, so the result does not depend on where tokens end.
        found = [(at + len(s), at, s) for s in self._stops if (at := text.find(s)) >= 0]
        if found:
            _, at, self.stop = min(found)
            self._held = ""
            return text[:at]
        at = min(_overlap_start(text, stop) for stop in self._stops)
        self._held = text[at:]
        return text[:at]


def _overlap_start(text: str, stop: str) -> int:
    """Where the longest end of the text starts that `stop` begins with."""
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
