"""Tokens a second of many streams at once: `lm.Engine`, our server and mlx-lm's."""

import collections
import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import mlx_lm

from mlx_paged import lm

from ..harness import Target, header, print_targets, row, take_turns
from ..lm.models import BUDGETS, KINDS, Shape, make_parser, running, saved_model
from ..lm.streams import Body, Stream, overall_speed, run_engine
from ..lm.words import RandomText
from .client import run_server
from .process import COMMANDS, NAMES, serving

CASES = {"plain": "plain", "long": "max_tokens=32000", "seeds": "seeds"}
# A random model's logits are so flat that at 1 it would also draw tokens that are not words.
TEMPERATURE = 0.25
# mlx-lm serves seeded requests one at a time, so more of them would only take longer.
STOCK_SEEDED_STREAMS = 2
OVER_STOCK = {
    ("engine", "plain"): 2.0,
    ("serve", "plain"): 1.6,
    ("serve", "long"): 1.6,
}

Run = Callable[[Sequence[Body], int], list[Stream]]
Speeds = dict[tuple[str, str], list[float]]  # by contender and case, one for each round


class Load(NamedTuple):
    streams: int = 16
    prompt_tokens: int = 500
    tokens: int = 200


def make_bodies(words: RandomText, case: str, load: Load) -> list[Body]:
    bodies: list[Body] = []
    for seed in range(load.streams):
        bodies.append({"prompt": words.text(load.prompt_tokens), "max_tokens": load.tokens})
        if case == "long":
            bodies[-1]["max_tokens"] = 32000
        elif case == "seeds":
            bodies[-1] |= {"seed": seed, "temperature": TEMPERATURE}
    return bodies


@contextlib.contextmanager
def started(
    shape: Shape, folder: str, contenders: Sequence[str], first: list[Body]
) -> Iterator[dict[str, Run]]:
    """Prints how long each contender takes over its first request."""
    budget = BUDGETS[shape.size]
    runs: dict[str, Run] = {}
    with contextlib.ExitStack() as stack:
        start = time.perf_counter()
        servers = {
            name: stack.enter_context(serving(name, folder, budget))
            for name in contenders
            if name in COMMANDS
        }
        for name, server in servers.items():
            server.wait_until_ready()
            runs[name] = functools.partial(run_server, server.port)
        if servers:
            print(f"The servers were ready after {time.perf_counter() - start:.1f} s.")
        # Made last, or a server would find the engine's kernels compiled on disk.
        if "engine" in contenders:
            engine = stack.enter_context(lm.Engine(*mlx_lm.load(folder), max_bytes=budget))
            runs["engine"] = functools.partial(run_engine, engine)
        header("The first request", "First token, ms")
        for name, run in runs.items():
            row(NAMES[name], f"{run(first, 1)[0].first_token_seconds * 1e3:.0f}")
        yield {name: runs[name] for name in contenders}


def measure(name: str, run: Run, case: str, bodies: list[Body], tokens: int) -> float:
    if (name, case) == ("stock", "seeds"):
        bodies = bodies[:STOCK_SEEDED_STREAMS]
    streams = run(bodies, tokens)
    for stream in streams:
        del stream.times[tokens:]
        # A rare token that is not a word goes uncounted. More than that is a reply cut short.
        if len(stream.times) < 0.95 * tokens:
            raise RuntimeError(f"{NAMES[name]} sent {len(stream.times)} of {tokens} tokens")
    if case == "long":
        # A server goes on until it notices the hang-ups, which would slow the next contender.
        # mlx-lm drops requests between the slices of time in which it also takes new ones.
        for _ in range(2):
            run([{"prompt": bodies[0]["prompt"][:20], "max_tokens": 1}], 1)
    return overall_speed(streams)


def compare(
    shape: Shape,
    models: Path,
    contenders: Sequence[str],
    cases: Sequence[str],
    load: Load,
    rounds: int,
) -> list[Target]:
    words = shape.random_text()
    speeds: Speeds = collections.defaultdict(list)
    first = make_bodies(words, "plain", load._replace(streams=1, tokens=1))
    with started(shape, saved_model(shape, models), contenders, first) as runs:
        title = f"Tokens/s: {load.streams} x {load.prompt_tokens} + {load.tokens}"
        header(title, *(NAMES[name] for name in runs))
        for number in range(rounds + 1):
            for case in cases:
                # One warm-up of full length grows the caches. The others only have to compile.
                is_short = number == 0 and case != cases[0]
                tokens = min(load.tokens, 8) if is_short else load.tokens
                bodies = make_bodies(words, case, load._replace(tokens=tokens))
                turns = [functools.partial(measure, *x, case, bodies, tokens) for x in runs.items()]
                found = take_turns(number, turns)
                if not is_short:
                    label = f"Round {number}" if number else "Warm-up"
                    row(f"{label}, {CASES[case]}", *(f"{speed:.0f}" for speed in found))
                if number:
                    for name, speed in zip(runs, found, strict=True):
                        speeds[name, case].append(speed)
    for case in cases:
        medians = (statistics.median(speeds[name, case]) for name in contenders)
        row(f"Median, {CASES[case]}", *(f"{speed:.0f}" for speed in medians))
    return list(targets(speeds))


def targets(speeds: Speeds) -> Iterator[Target]:
    def ratio(ours: tuple[str, str], other: tuple[str, str]) -> float:
        return statistics.median(a / b for a, b in zip(speeds[ours], speeds[other], strict=True))

    for key in speeds:
        name, case = key
        what = f"{NAMES[name]}, {CASES[case]}"
        if name != "stock" and ("stock", case) in speeds:
            yield Target(f"{what}: over stock", ratio(key, ("stock", case)), OVER_STOCK.get(key))
        if name != "stock" and case != "plain" and (name, "plain") in speeds:
            least = 0.9 if name == "engine" else None
            yield Target(f"{what}: over its plain speed", ratio(key, (name, "plain")), least)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--contenders", nargs="+", choices=NAMES, default=list(NAMES))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--kind", choices=KINDS, default="dense")
    for name, default in Load()._asdict().items():
        parser.add_argument("--" + name.replace("_", "-"), type=int, default=default)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    shape = Shape(arguments.kind, arguments.size)
    load = Load(arguments.streams, arguments.prompt_tokens, arguments.tokens)
    with running(arguments) as models:
        print_targets(
            compare(shape, models, arguments.contenders, arguments.cases, load, arguments.rounds)
        )


if __name__ == "__main__":
    main()
