"""Prompt tokens computed for a coding agent's chat, over those that were never seen before.

The counts do not depend on a model's size, so `--size tiny` gives them in full on a CPU.
"""

import contextlib
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import mlx_lm

from mlx_paged import lm

from ..harness import Target, header, print_targets, row
from ..lm.models import KINDS, Shape, make_parser, running, saved_model
from ..lm.trace import EVENTS, Assistant, Message, Replay, Reply, common_length
from . import client
from .process import NAMES, Server, serving


class EngineAssistant:
    def __init__(self, model: Any, tokenizer: Any, cache_dir: str) -> None:
        self._model, self._tokenizer, self._cache_dir = model, tokenizer, cache_dir
        self._engine = self._start()

    def _start(self) -> lm.Engine:
        return lm.Engine(self._model, self._tokenizer, cache_dir=self._cache_dir, warm_up=False)

    def reply(self, messages: list[Message], prompt: list[int], max_tokens: int) -> Reply:
        # The engine is told where the system prompt ends, found as mlx-lm's server finds it.
        empty = self._tokenizer.apply_chat_template([messages[0], {"role": "user", "content": ""}])
        options: dict[str, Any] = {"checkpoints": (common_length(empty, prompt),)}
        before = self._engine.stats.prompt_tokens
        (completion,) = self._engine.generate([prompt], max_tokens=max_tokens, **options)
        if completion.error:
            raise completion.error
        computed = self._engine.stats.prompt_tokens - before
        return Reply(completion.text, list(completion.tokens), computed)

    def restart(self) -> None:
        self.close()
        self._engine = self._start()

    def close(self) -> None:
        self._engine.close()


class ServerAssistant:
    def __init__(self, server: Server, tokenizer: Any) -> None:
        self._server, self._tokenizer = server, tokenizer

    def reply(self, messages: list[Message], prompt: list[int], max_tokens: int) -> Reply:
        answer = client.chat(self._server.port, {"messages": messages, "max_tokens": max_tokens})
        text, usage = answer["choices"][0]["message"]["content"], answer["usage"]
        tokens = self._tokenizer.encode(" " + text.strip())  # Servers drop the first space.
        if (usage["prompt_tokens"], usage["completion_tokens"]) != (len(prompt), len(tokens)):
            raise RuntimeError(f"Counted {len(prompt)} and {len(tokens)}, but the server {usage}")
        return Reply(text, tokens, len(prompt) - usage["prompt_tokens_details"]["cached_tokens"])

    def restart(self) -> None:
        self._server.restart()


@contextlib.contextmanager
def assistant(contender: str, folder: str, model: Any, tokenizer: Any) -> Iterator[Assistant]:
    with tempfile.TemporaryDirectory() as cache_dir:
        if contender == "engine":
            with contextlib.closing(EngineAssistant(model, tokenizer, cache_dir)) as engine:
                yield engine
        else:
            # mlx-lm's server keeps nothing on disk.
            flags = ["--cache-dir", cache_dir] if contender == "serve" else []
            with serving(contender, folder, None, *flags) as server:
                server.wait_until_ready()
                yield ServerAssistant(server, tokenizer)


def compare(
    shapes: Sequence[Shape], models: Path, contenders: Sequence[str], scale: float
) -> list[Target]:
    print("\nUnder each event: the tokens that were computed though they had been seen.")
    header("Model", "Run by", "Sent", "Never seen", "Computed", *EVENTS, "Seconds")
    targets = []
    for shape in shapes:
        folder = saved_model(shape, models)
        model, tokenizer = mlx_lm.load(folder, lazy="engine" not in contenders)
        for name in contenders:
            with assistant(name, folder, model, tokenizer) as replier:
                start = time.perf_counter()
                counts = Replay(replier, tokenizer, shape.random_text(), scale).run()
                seconds = time.perf_counter() - start
            again = (counts.computed[event] - counts.new[event] for event in EVENTS)
            row(shape.kind, NAMES[name], *(x.total() for x in counts), *again, f"{seconds:.1f}")
            what = f"{NAMES[name]}, {shape.kind}: computed over never seen"
            ratio = counts.computed.total() / counts.new.total()
            targets.append(Target(what, ratio, most=None if name == "stock" else 1.1))
    return targets


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--contenders", nargs="+", choices=NAMES, default=list(NAMES))
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS[:3])
    parser.add_argument("--scale", type=float, default=1, help="multiplies the trace's lengths")
    arguments = parser.parse_args()
    shapes = [Shape(kind, arguments.size) for kind in arguments.kinds]
    with running(arguments) as models:
        print_targets(compare(shapes, models, arguments.contenders, arguments.scale))


if __name__ == "__main__":
    main()
