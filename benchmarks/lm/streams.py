"""When the tokens of replies arrived, the speeds that follow, and replies from an `lm.Engine`."""

import dataclasses
import itertools
import time
from collections.abc import Mapping, Sequence
from typing import Any

from mlx_paged import lm

# A request's `prompt`, and options that `lm.Engine` and `/v1/completions` name alike.
Body = dict[str, Any]


@dataclasses.dataclass
class Stream:
    start: float = dataclasses.field(default_factory=time.perf_counter)
    times: list[float] = dataclasses.field(default_factory=list)  # one for each token
    tokens: list[int] = dataclasses.field(default_factory=list)  # only an engine tells them

    def record(self, count: int) -> None:
        self.times += [time.perf_counter()] * count

    @property
    def first_token_seconds(self) -> float:
        return self.times[0] - self.start

    def speed(self, start: float, end: float) -> float:
        return sum(start < moment <= end for moment in self.times) / (end - start)

    def longest_gap(self, start: float, end: float) -> float:
        """Of the waits for a token that overlap that time. One that is not over counts too."""
        waits = itertools.pairwise([self.start, *self.times, max([end, *self.times[-1:]])])
        return max(later - earlier for earlier, later in waits if later > start and earlier < end)


def overall_speed(streams: Sequence[Stream]) -> float:
    """Tokens a second, from the first request to the last token, so with the prompts' time."""
    seconds = max(s.times[-1] for s in streams) - min(s.start for s in streams)
    return sum(len(s.times) for s in streams) / seconds


def decode_speed(streams: Sequence[Stream]) -> float:
    """Tokens a second, from when every stream has its first."""
    start, end = max(s.times[0] for s in streams), max(s.times[-1] for s in streams)
    return sum(s.speed(start, end) for s in streams)


def add(engine: lm.Engine, bodies: Sequence[Body]) -> dict[lm.Request, Stream]:
    streams = {}
    for body in bodies:
        stream, options = Stream(), dict(body)
        streams[engine.add(options.pop("prompt"), **options)] = stream
    return streams


def step(engine: lm.Engine, streams: Mapping[lm.Request, Stream]) -> None:
    updates = engine.step()
    now = time.perf_counter()
    for update in updates:
        if update.error:
            raise update.error
        stream = streams[update.request]
        stream.times += [now] * len(update.tokens)
        stream.tokens += update.tokens


def run_engine(engine: lm.Engine, bodies: Sequence[Body], read: int | None = None) -> list[Stream]:
    """Sends all at once. A reply that would go on after `read` tokens is cancelled there."""
    streams = add(engine, bodies)
    while engine.has_work:
        step(engine, streams)
        for request, stream in streams.items():
            if read is not None and len(stream.times) >= read and not request.is_finished:
                engine.cancel(request)
    return list(streams.values())
