"""mlx-lm's own generators on its caches and on paged ones: decode speed and memory."""

import argparse
import contextlib
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.generate import BatchGenerator, generate_step

from mlx_paged import lm

from ..harness import MIB, header, print_device, row
from .models import SIZES, Shape, make_model

RAGGED = [8192] + [300] * 15
WARM_UP = 8


class BatchResult(NamedTuple):
    tokens_per_second: float
    tokens: int  # in the cache when the bytes were read
    used: int
    reserved: int
    peak: int
    decode_peak: int


@contextlib.contextmanager
def caches(model: Any, name: str) -> Iterator[lm.Handle | None]:
    if name == "stock":
        yield None
    else:
        with lm.install(model, kv_cache_dtype="int8" if "int8" in name else "auto") as handle:
            yield handle


def make_prompt(model: Any, length: int) -> Any:
    return np.random.default_rng(length).integers(model.args.vocab_size, size=length).tolist()


def run_batch(
    model: Any, handle: lm.Handle | None, steps: int, lengths: list[int], **options: int
) -> BatchResult:
    """`options` go to the `BatchGenerator`."""
    mx.synchronize()
    mx.clear_cache()
    mx.reset_peak_memory()
    weights = mx.get_active_memory()
    generator = BatchGenerator(model, max_tokens=10**6, **options)
    generator.insert([make_prompt(model, length) for length in lengths])
    generated = 0
    while len(responses := generator.next()[1]) < len(lengths):
        generated += len(responses)
    for _ in range(WARM_UP):
        generator.next()
    mx.synchronize(generator.stream)
    peak = mx.get_peak_memory()
    mx.reset_peak_memory()

    start = time.perf_counter()
    for _ in range(steps):
        generator.next()
    seconds = time.perf_counter() - start
    mx.synchronize(generator.stream)

    decode_peak = mx.get_peak_memory()
    held = generator.prompt_cache_nbytes
    generator.close()
    return BatchResult(
        steps * len(lengths) / seconds,
        sum(lengths) + generated + (1 + WARM_UP + steps) * len(lengths),
        handle.used_bytes if handle else held,
        handle.reserved_bytes if handle else held,
        max(peak, decode_peak) - weights,
        decode_peak - weights,
    )


def run_single(model: Any, length: int, steps: int) -> float:
    tokens = generate_step(mx.array(make_prompt(model, length)), model, max_tokens=WARM_UP + steps)
    for _ in range(WARM_UP):
        next(tokens)
    start = time.perf_counter()
    return sum(1 for _ in tokens) / (time.perf_counter() - start)


def compare_single(model: Any, steps: int, rounds: int) -> None:
    header("One sequence", "Stock, tokens/s", "Paged, tokens/s", "Ratio")
    for length in (300, 4096):
        speeds: dict[str, list[float]] = {"stock": [], "paged": []}
        # Interleaved, so that both meet the same noise. The first round compiles, and is dropped.
        for count in [1] + [steps] * rounds:
            for name, found in speeds.items():
                with caches(model, name):
                    found.append(run_single(model, length, count))
        stock, paged = (statistics.median(found[1:]) for found in speeds.values())
        row(f"{length} tokens", f"{stock:.0f}", f"{paged:.0f}", f"{paged / stock:.2f}")


def compare_batch(model: Any, token_bytes: int, steps: int) -> None:
    header(
        "8,192 + 15 x 300",
        "Tokens/s",
        "Ratio",
        "Used / needed",
        "Reserved / needed",
        "Reserved",
        "Peak beyond the weights",
        "Peak while decoding",
    )
    results = {}
    for name in ("stock", "paged", "paged, int8"):
        with caches(model, name) as handle:
            results[name] = result = run_batch(model, handle, steps, RAGGED)
        needed = result.tokens * token_bytes
        row(
            name,
            f"{result.tokens_per_second:.0f}",
            f"{result.tokens_per_second / results['stock'].tokens_per_second:.2f}",
            f"{result.used / needed:.2f}",
            f"{result.reserved / needed:.2f}",
            *(f"{n / MIB:.1f} MiB" for n in (result.reserved, result.peak, result.decode_peak)),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="1b", help="tiny suits a CPU")
    parser.add_argument("--only", choices=["single", "batch"])
    parser.add_argument("--steps", type=int, default=40, help="timed decode steps")
    parser.add_argument("--rounds", type=int, default=5, help="of the single sequence")
    arguments = parser.parse_args()
    print_device()
    shape = Shape("dense", arguments.size)
    model = make_model(shape)
    if arguments.only != "batch":
        compare_single(model, arguments.steps, arguments.rounds)
    if arguments.only != "single":
        compare_batch(model, shape.token_bytes, arguments.steps)


if __name__ == "__main__":
    main()
