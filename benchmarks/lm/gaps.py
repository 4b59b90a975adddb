"""What a long prompt and running streams cost each other in `lm.Engine`."""

import functools
import statistics
from typing import NamedTuple

from mlx_paged import lm

from ..harness import Target, header, print_targets, row, take_turns
from .models import BUDGETS, KINDS, Shape, make_model, make_parser, running
from .streams import add, run_engine, step
from .words import RandomText

STREAM_PROMPT = 500
SETTLING_TOKENS = 8


class Reading(NamedTuple):
    seconds: float  # until the prompt's first token
    longest_gap: float = 0
    steps: float = 0  # tokens that each stream got meanwhile


def read_alone(engine: lm.Engine, words: RandomText, length: int) -> Reading:
    (stream,) = run_engine(engine, [{"prompt": words.tokens(length), "max_tokens": 1}])
    return Reading(stream.first_token_seconds)


def read_beside(engine: lm.Engine, words: RandomText, length: int, count: int) -> Reading:
    body = {"prompt": words.tokens(length), "max_tokens": 1}
    endless = [{"prompt": words.tokens(STREAM_PROMPT), "max_tokens": 10**6} for _ in range(count)]
    others = add(engine, endless)
    while min(len(stream.times) for stream in others.values()) < SETTLING_TOKENS:
        step(engine, others)
    streams = others | add(engine, [body])
    *_, long = streams.values()
    while not long.times:
        step(engine, streams)
    # The gap in which the prompt ends is over only with the streams' next tokens.
    step(engine, streams)
    for request in others:
        engine.cancel(request)
    start, end = long.start, long.times[0]
    return Reading(
        end - start,
        max(stream.longest_gap(start, end) for stream in others.values()),
        statistics.mean(stream.speed(start, end) * (end - start) for stream in others.values()),
    )


def compare(shape: Shape, length: int, count: int, chunk: float, rounds: int) -> list[Target]:
    words = shape.random_text()
    header(
        f"A prompt of {length:,}",
        "Alone, s",
        f"Beside {count} streams, s",
        "Their longest gap, ms",
        "Their tokens, each",
    )
    gaps, ratios = [], []
    budget = BUDGETS[shape.size]
    with lm.Engine(make_model(shape), None, max_bytes=budget, chunk_seconds=chunk) as engine:
        readings = [
            functools.partial(read_beside, engine, words, length, count),
            functools.partial(read_alone, engine, words, length),
        ]
        for number in range(rounds + 1):
            beside, alone = take_turns(number, readings)
            row(
                f"Round {number}" if number else "Warm-up",
                f"{alone.seconds:.3f}",
                f"{beside.seconds:.3f}",
                f"{beside.longest_gap * 1e3:.0f}",
                f"{beside.steps:.0f}",
            )
            if number:
                gaps.append(beside.longest_gap * 1e3)
                ratios.append(beside.seconds / alone.seconds)
    return [
        Target("The longest gap of any round, ms", max(gaps), most=2 * chunk * 1e3),
        Target("The prompt's time over its time alone", statistics.median(ratios), most=1.3),
    ]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--kind", choices=KINDS, default="dense")
    parser.add_argument("--prompt-tokens", type=int, default=32768)
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--chunk-seconds", type=float, default=0.05)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    shape = Shape(arguments.kind, arguments.size)
    length = arguments.prompt_tokens
    with running(arguments):
        print_targets(
            compare(shape, length, arguments.streams, arguments.chunk_seconds, arguments.rounds)
        )


if __name__ == "__main__":
    main()
