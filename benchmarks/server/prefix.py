"""Requests that come at once and share a prefix: their first tokens, and their caches' bytes."""

import contextlib
import statistics
from pathlib import Path

from mlx_paged import lm

from ..harness import header, row
from ..lm.lm_decode import run_batch
from ..lm.models import BUDGETS, Shape, make_model, make_parser, running, saved_model
from ..lm.streams import Body, run_engine
from ..lm.words import RandomText
from .client import run_server
from .process import COMMANDS, NAMES, serving

REQUESTS, OWN, REPLY = 16, 8, 16


def sharing(words: RandomText, prefix: str) -> list[Body]:
    return [{"prompt": prefix + words.text(OWN), "max_tokens": REPLY} for _ in range(REQUESTS)]


def first_token_seconds(port: int, bodies: list[Body]) -> float:
    return statistics.median(stream.first_token_seconds for stream in run_server(port, bodies))


def compare_times(shape: Shape, models: Path, shared: int, rounds: int) -> None:
    folder, words = saved_model(shape, models), shape.random_text()
    with contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(serving(name, folder, BUDGETS[shape.size]))
            for name in COMMANDS
        }
        for server in servers.values():
            server.wait_until_ready()
        header("Median first token, ms", "The prefix is new", "It is cached")
        for name, server in servers.items():
            results = []
            for _ in range(rounds + 1):
                prefix = words.text(shared)
                new = first_token_seconds(server.port, sharing(words, prefix))
                results.append((new, first_token_seconds(server.port, sharing(words, prefix))))
            medians = map(statistics.median, zip(*results[1:], strict=True))
            row(NAMES[name], *(f"{seconds * 1e3:.0f}" for seconds in medians))


def compare_bytes(shape: Shape, shared: int) -> None:
    """A server does not tell its peak, so this runs what each one runs on, in this process."""
    model, words = make_model(shape), shape.random_text()
    needed = (shared + REQUESTS * (OWN + REPLY)) * shape.token_bytes
    header("Caches of running requests", "Bytes held / needed")
    with lm.Engine(model, None, max_bytes=BUDGETS[shape.size], warm_up=False) as engine:
        prefix = words.tokens(shared)
        prompts = [prefix + words.tokens(OWN) for _ in range(REQUESTS)]
        run_engine(engine, [{"prompt": prompt, "max_tokens": REPLY} for prompt in prompts])
        row("lm.Engine", f"{engine.manager.peak_used_bytes / needed:.2f}")
    stock = run_batch(model, None, 1, [shared + OWN] * REQUESTS)
    row("BatchGenerator", f"{stock.used / needed:.2f}")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=["times", "bytes"])
    parser.add_argument("--prefix-tokens", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=3, help="each with a new prefix")
    arguments = parser.parse_args()
    shape, cases = Shape("dense", arguments.size), arguments.cases or ["times", "bytes"]
    with running(arguments) as models:
        if "times" in cases:
            compare_times(shape, models, arguments.prefix_tokens, arguments.rounds)
        if "bytes" in cases:
            compare_bytes(shape, arguments.prefix_tokens)


if __name__ == "__main__":
    main()
