"""Another handler of signals, for the length of a block."""

import contextlib
import signal
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def handling(handler: Callable[[int, object], None], *numbers: int) -> Iterator[None]:
    earlier = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, own in earlier.items():
            signal.signal(number, own)
