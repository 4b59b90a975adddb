"""Drafts from the context: what followed its last tokens when they came before."""

from array import array

from .depth import Acceptance
from .sample import Sample
from .speculation import Drafter

# Lengths of a match, each with a first guess of the chance that its next token comes again.
_PRIORS = {2: 0.3, 4: 0.6, 8: 0.8}
_TOKEN_BYTES = 4


class _Search:
    """One sample's tokens as bytes, which Python searches in microseconds. So it needs no index."""

    def __init__(self) -> None:
        self._bytes = bytearray()
        self._acceptance = {length: Acceptance(prior) for length, prior in _PRIORS.items()}
        self.acceptance = self._acceptance[min(_PRIORS)]  # of matches as long as the latest
        self.guess: list[int] = []  # of the tokens that follow those in `_bytes`

    def update(self, tokens: "array[int]", most: int) -> None:
        new = tokens[len(self._bytes) // _TOKEN_BYTES :]
        if not new:
            return
        # A guess is scored whether or not it was drafted, so learning the chances costs no pass.
        if tried := list(zip(self.guess, new, strict=False)):
            hits = next((at for at, (a, b) in enumerate(tried) if a != b), len(tried))
            self.acceptance.record(hits, min(hits + 1, len(tried)))
        self._bytes += array("i", new).tobytes()
        self.guess, end = [], len(tokens) - 1
        for length in _PRIORS:
            if (found := self._latest(length, end)) is None:
                break
            self.acceptance, end = self._acceptance[length], found
            # A match close to the end means that the text is repeating with that period.
            self.guess = (tokens[end : end + most].tolist() * most)[:most]

    def _latest(self, length: int, end: int) -> int | None:
        """The end of the latest copy of the last `length` tokens that ends by `end`."""
        pattern, limit = self._bytes[-length * _TOKEN_BYTES :], end * _TOKEN_BYTES
        while (at := self._bytes.rfind(pattern, 0, limit)) > 0 and at % _TOKEN_BYTES:
            limit = at + len(pattern) - 1
        return None if at < 0 else at // _TOKEN_BYTES + length


class Ngrams(Drafter):
    def __init__(self) -> None:
        self._searches: dict[Sample, _Search] = {}

    def chance(self, sample: Sample, most: int) -> float:
        if (search := self._searches.get(sample)) is None:
            search = self._searches[sample] = _Search()
        search.update(sample.tokens, most)
        return search.acceptance.chance if search.guess else 0.0

    def draft(self, counts: dict[Sample, int]) -> dict[Sample, list[int]]:
        return {sample: self._searches[sample].guess[:count] for sample, count in counts.items()}

    def release(self, sample: Sample) -> None:
        self._searches.pop(sample, None)
