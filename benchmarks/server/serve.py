"""mlx-lm's server and ours, on requests that share a prefix: first tokens and cache bytes."""

import argparse
import concurrent.futures
import contextlib
import functools
import http.client
import json
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from http.server import ThreadingHTTPServer
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import tokenizers
import transformers
from mlx_lm import server

from mlx_paged._server import flags
from mlx_paged._server.http import Server

from ..harness import header, print_device, row
from ..lm.lm_decode import SIZES, Size, make_model

REQUESTS, SHARED, OWN, REPLY = 16, 2048, 8, 16

# A server that is bound to a port, and a function that returns the most its caches have held.
Served = tuple[ThreadingHTTPServer, Callable[[], int]]


def save_model(size: Size, folder: Path) -> None:
    """Token `n` is the word `wn`, and none ends a reply."""
    model = make_model(size)
    model.save_weights(str(folder / "model.safetensors"))
    config = {**vars(model.args), "max_position_embeddings": 2 * SHARED}
    (folder / "config.json").write_text(json.dumps(config))
    vocabulary = {f"w{n}": n for n in range(size.vocabulary)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    wrapper: Any = transformers.PreTrainedTokenizerFast
    wrapper(tokenizer_object=tokenizer, eos_token="end").save_pretrained(folder)


@contextlib.contextmanager
def stock(folder: str) -> Iterator[Served]:
    """Only the running requests' caches are counted, and not its prompt cache."""
    sizes = []

    class Measured(server.BatchGenerator):  # type: ignore[misc]
        def next(self) -> Any:
            sizes.append(self.prompt_cache_nbytes)
            return super().next()

    class Quiet(server.APIHandler):  # type: ignore[misc]
        def log_message(self, *_: object) -> None:
            pass

    class Listener(ThreadingHTTPServer):
        request_queue_size = Server.request_queue_size

    provider = server.ModelProvider(flags._stock_parser().parse_args(["--model", folder]))
    generator = server.ResponseGenerator(provider, server.LRUPromptCache())
    try:
        with (
            mock.patch.object(server, "BatchGenerator", Measured),
            Listener(("127.0.0.1", 0), functools.partial(Quiet, generator)) as httpd,
        ):
            yield httpd, lambda: max(sizes)
    finally:
        generator.stop_and_join()


@contextlib.contextmanager
def paged(folder: str) -> Iterator[Served]:
    with Server(flags.parse(["--model", folder, "--port", "0"])) as httpd:
        assert httpd.scheduler and httpd.scheduler.engine
        manager = httpd.scheduler.engine.manager
        yield httpd, lambda: manager.peak_used_bytes


def first_token_seconds(port: int, tokens: list[int], max_tokens: int = REPLY) -> float:
    body = {"prompt": " ".join(f"w{n}" for n in tokens), "max_tokens": max_tokens, "stream": True}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        start = time.perf_counter()
        connection.request("POST", "/v1/completions", json.dumps(body))
        times = [time.perf_counter() for line in connection.getresponse() if b"choices" in line]
    return times[0] - start


def measure(served: Served, size: Size, is_cached: bool) -> tuple[float, int]:
    """The requests' median time to the first token, and the bytes."""
    httpd, peak_bytes = served
    shared = np.random.default_rng(0).integers(1, size.vocabulary, SHARED).tolist()
    ask = functools.partial(first_token_seconds, httpd.server_port)
    threading.Thread(target=httpd.serve_forever).start()
    try:
        ask([*shared, 0] if is_cached else [0, 0], 1)  # either way, the model is loaded after it
        with concurrent.futures.ThreadPoolExecutor(REQUESTS) as clients:
            times = list(clients.map(ask, [shared + [n + 1] * OWN for n in range(REQUESTS)]))
    finally:
        httpd.shutdown()
    return statistics.median(times), peak_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="1b", help="tiny suits a CPU")
    parser.add_argument("--rounds", type=int, default=3, help="each on a new server")
    arguments = parser.parse_args()
    print_device()
    size = SIZES[arguments.size]
    token_bytes = 2 * size.layers * size.kv_heads * size.hidden // size.heads * size.dtype.size
    needed = (SHARED + REQUESTS * (OWN + REPLY)) * token_bytes
    header("Prefix", "Server", "First token, ms", "Held / needed")
    with tempfile.TemporaryDirectory() as folder:
        save_model(size, Path(folder))
        for is_cached in (False, True):
            for name, serve in (("Stock", stock), ("Paged", paged)):
                results = []
                for _ in range(arguments.rounds):
                    with serve(folder) as served:
                        results.append(measure(served, size, is_cached))
                seconds, held = map(statistics.median, zip(*results, strict=True))
                prefix = "Cached" if is_cached else "New"
                row(prefix, name, f"{seconds * 1e3:.0f}", f"{held / needed:.2f}")


if __name__ == "__main__":
    main()
