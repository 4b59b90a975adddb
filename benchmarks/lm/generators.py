"""`lm.Engine` beside mlx-lm's generators on stock caches: one stream, and a hybrid's eight."""

import functools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlx_lm
from mlx_lm.generate import BatchGenerator

from mlx_paged import lm

from ..harness import Target, header, print_targets, row, take_turns
from .models import BUDGETS, KINDS, Shape, make_parser, running, saved_model
from .streams import Body, Stream, decode_speed, overall_speed, run_engine

BATCH = 8


def run_stream_generate(model: Any, tokenizer: Any, bodies: Sequence[Body]) -> list[Stream]:
    (body,) = bodies
    stream = Stream()
    for _ in mlx_lm.stream_generate(model, tokenizer, **body):
        stream.record(1)
    return [stream]


def run_batch_generator(model: Any, bodies: Sequence[Body]) -> list[Stream]:
    streams = [Stream() for _ in bodies]
    generator = BatchGenerator(model)
    uids = generator.insert([b["prompt"] for b in bodies], [b["max_tokens"] for b in bodies])
    unfinished = dict(zip(uids, streams, strict=True))
    while unfinished:
        for response in generator.next()[1]:
            unfinished[response.uid].record(1)
            if response.finish_reason:
                del unfinished[response.uid]
    generator.close()
    return streams


def compare(
    shape: Shape, models: Path, count: int, prompt: int, tokens: int, rounds: int
) -> list[Target]:
    model, tokenizer = mlx_lm.load(saved_model(shape, models))
    if count == 1:
        name, run_stock = (
            "stream_generate",
            functools.partial(run_stream_generate, model, tokenizer),
        )
    else:
        name, run_stock = "BatchGenerator", functools.partial(run_batch_generator, model)
        tokenizer = None  # That generator makes no text, so neither does the engine.
    words = shape.random_text()
    case = f"{shape.kind}, {count} x {prompt} + {tokens}"
    header(f"Tokens/s: {case}", "Engine", name, "Engine, decoding", f"{name}, decoding")
    overall, decoding = [], []
    with lm.Engine(model, tokenizer, max_bytes=BUDGETS[shape.size]) as engine:
        for number in range(rounds + 1):
            bodies = [{"prompt": words.tokens(prompt), "max_tokens": tokens} for _ in range(count)]
            runs = [functools.partial(run_engine, engine), run_stock]
            both = take_turns(number, [functools.partial(run, bodies) for run in runs])
            speeds = [speed(found) for speed in (overall_speed, decode_speed) for found in both]
            row(f"Round {number}" if number else "Warm-up", *(f"{x:.0f}" for x in speeds))
            if number:
                overall.append(speeds[0] / speeds[1])
                decoding.append(speeds[2] / speeds[3])
    return [
        Target(f"Engine over {name}: {case}", statistics.median(overall), least=1),
        Target("The same, decoding only", statistics.median(decoding)),
    ]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=["single", "batch"])
    parser.add_argument("--kind", choices=KINDS, help="default: dense alone, hybrid in the batch")
    parser.add_argument("--prompt-tokens", type=int, default=500)
    parser.add_argument("--tokens", type=int, default=200, help="of each reply")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    lengths = arguments.prompt_tokens, arguments.tokens
    with running(arguments) as models:
        for case in arguments.cases or ["single", "batch"]:
            kind, count = ("dense", 1) if case == "single" else ("hybrid", BATCH)
            shape = Shape(arguments.kind or kind, arguments.size)
            print_targets(compare(shape, models, count, *lengths, arguments.rounds))


if __name__ == "__main__":
    main()
