"""How many tokens of a prompt can be read in a given time, from the chunks so far."""

# At about this length of context, attention takes as long as the rest of a pass. An error in it
# matters little, since each chunk corrects the estimate for the next.
_ATTENTION_PARITY = 8192

# Until a chunk has been timed.
_FIRST_CHUNK = 128

# Chunks are multiples of this, which fill the tiles of matrix products.
_GRAIN = 32


def work(start: int, count: int) -> float:
    """Of reading `count` tokens after `start` others, in tokens at the start of a prompt."""
    return count * (1 + (start + count / 2) / _ATTENTION_PARITY)


def tokens_within(allowance: float, start: int) -> int:
    """The reverse of `work`, rounded down. It is never 0, so that every prompt advances."""
    offset = _ATTENTION_PARITY + start
    count = int((offset**2 + 2 * _ATTENTION_PARITY * max(allowance, 0)) ** 0.5 - offset)
    return max(count - count % _GRAIN, _GRAIN)


class Pace:
    """`allowance` is the work that takes about `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.allowance = work(0, _FIRST_CHUNK + 1)

    def record(self, work_done: float, seconds: float) -> None:
        measured = work_done * self._seconds / max(seconds, 1e-9)
        # A short chunk's time is mostly fixed costs, so it cannot show that long ones are slow.
        if measured > self.allowance or seconds > self._seconds / 2:
            self.allowance = measured
