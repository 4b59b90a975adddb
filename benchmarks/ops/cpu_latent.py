"""On the CPU: latent decode against torch's dense forms, and what selections and masks cost."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
import torch

import mlx_paged as mp
from mlx_paged._testing.problems import Problem, quantised, random_problem, to_numpy
from mlx_paged._testing.timing import wall_seconds
from mlx_paged._testing.workload import expect_close

from ..harness import HEAD_DIM, HEADS, KV_HEADS, duration, header, print_device, row

KEY_DIM, VALUE_DIM = 576, 512
SCALE = KEY_DIM**-0.5
LATENT: dict[str, Any] = {
    "kv_heads": 1,
    "head_dim": KEY_DIM,
    "value_dim": VALUE_DIM,
    "latent": True,
}
GROUPED: dict[str, Any] = {"heads": HEADS, "kv_heads": KV_HEADS, "head_dim": HEAD_DIM}
SEQUENCES, TOKENS = 8, 4096
SELECTED, LONG_CONTEXT, SELECTING_QUERIES = 2048, 65536, 8
PROMPT = 2048
ROUNDS = 11
SETTLE_SECONDS = 0.02  # torch's threads spin for a while after a call

sdpa: Any = torch.nn.functional.scaled_dot_product_attention


def matmuls(q: Any, k: Any) -> Any:
    return (q * SCALE @ k.mT).softmax(-1) @ k[..., :VALUE_DIM]


def matmuls_keys_first(q: Any, k: Any) -> Any:
    return (k @ (q * SCALE).mT).mT.softmax(-1) @ k[..., :VALUE_DIM]


def one_by_one(form: Callable[[Any, Any], Any], q: Any, k: Any) -> Any:
    """A sequence's keys may then still be cached for the second product."""
    return torch.stack([form(*pair) for pair in zip(q, k, strict=True)])


def sdpa_on(dims: int, q: Any, k: Any) -> Any:
    """The heads stand for queries. Only values as wide as the keys get the fused kernel."""
    return sdpa(q[:, None], k[:, None], k[:, None, :, :dims])[:, 0, :, :VALUE_DIM]


# Each takes `[S, H, D]` and `[S, tokens, D]`.
TORCH_FORMS: dict[str, Callable[[Any, Any], Any]] = {
    "SDPA": partial(sdpa_on, VALUE_DIM),
    "SDPA, whole keys as values": partial(sdpa_on, KEY_DIM),
    "matmuls": matmuls,
    "matmuls, keys first": matmuls_keys_first,
    "matmuls by sequence": partial(one_by_one, matmuls),
    "matmuls by sequence, keys first": partial(one_by_one, matmuls_keys_first),
}


def least_seconds(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The calls take turns, since a shared CPU's speed drifts."""
    least = dict.fromkeys(calls, np.inf)
    for _ in range(ROUNDS):
        for name, call in calls.items():
            time.sleep(SETTLE_SECONDS)
            least[name] = min(least[name], wall_seconds(call))
    return least


def attend(problem: Problem) -> mx.array:
    out: mx.array = mp.paged_attention(*problem.arrays, **problem.options)
    mx.eval(out)
    return out


def checked(problem: Problem) -> Callable[[], mx.array]:
    """Checks the last query alone, since the reference is slow."""
    options = {
        name: value[-1:] if name in ("mask", "key_indices") else value
        for name, value in problem.options.items()
        if name != "cu_seqlens_q"
    }
    assert problem.block_tables is not None
    last = replace(
        problem,
        q=problem.q[-1:],
        block_tables=problem.block_tables[-1:],
        context_lens=problem.context_lens[-1:],
        options=options,
    )
    last.compare(attend(problem)[-1:])
    return partial(attend, problem)


def with_options(problem: Problem, **options: Any) -> Problem:
    return replace(problem, options=problem.options | options)


def compare_with_torch(heads: int, dtype: str) -> None:
    problem = random_problem([TOKENS] * SEQUENCES, dtype=getattr(mx, dtype), heads=heads, **LATENT)
    ours = {dtype: checked(problem), f"{dtype}, int8 cache": checked(quantised(problem, "int8"))}

    assert problem.block_tables is not None
    blocks = to_numpy(problem.k_cache)[np.array(problem.block_tables)[:, :-1]]
    q, k = (
        torch.from_numpy(x).to(getattr(torch, dtype))
        for x in (to_numpy(problem.q), blocks.reshape(SEQUENCES, TOKENS, KEY_DIM))
    )
    for form in TORCH_FORMS.values():
        expect_close(form(q, k).double().numpy(), to_numpy(attend(problem)))

    seconds = least_seconds(ours | {name: partial(x, q, k) for name, x in TORCH_FORMS.items()})
    best = min(TORCH_FORMS, key=seconds.__getitem__)
    for name in ours:
        times = duration(seconds[name]), duration(seconds[best])
        row(heads, name, *times, best, f"{seconds[best] / seconds[name]:.2f}")


def compare_with_plain(name: str, problem: Problem, plain: Problem) -> None:
    seconds, plain_seconds = least_seconds({"": checked(problem), "plain": checked(plain)}).values()
    row(name, duration(seconds), duration(plain_seconds), f"{seconds / plain_seconds:.2f}")


def time_selection(name: str, spans: list[int], shape: dict[str, Any]) -> None:
    """Each query selects keys of its own, so that neither side reads a token twice."""
    queries = SELECTING_QUERIES
    long = random_problem([LONG_CONTEXT], [queries], dtype=mx.bfloat16, **shape)
    short = random_problem([SELECTED] * queries, dtype=mx.bfloat16, **shape)
    for span in spans:
        entries = np.random.default_rng(0).permutation((LONG_CONTEXT - queries) // span)
        indices = mx.array(entries[: queries * SELECTED // span].reshape(queries, 1, -1), mx.int32)
        selecting = with_options(long, key_indices=indices, key_span=span)
        compare_with_plain(f"{name}, spans of {span}", selecting, short)


def main() -> None:
    mx.set_default_device(mx.Device(mx.cpu))
    print_device()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    header(
        "Heads", f"{SEQUENCES} x {TOKENS}", "Time", "torch", "Its best form", "Our speed over it"
    )
    for heads in (20, 128):
        for dtype in ("float32", "bfloat16"):
            compare_with_torch(heads, dtype)

    header(f"{SELECTED} keys of {LONG_CONTEXT}", "Time", f"A context of {SELECTED}", "Ratio")
    for heads in (20, 128):
        time_selection(f"Latent, {heads} heads", [1], LATENT | {"heads": heads})
    time_selection("Grouped heads", [1, 16], GROUPED)

    header(f"A prompt of {PROMPT}", "Time", "Without a mask", "Ratio")
    prompt = random_problem([PROMPT], [PROMPT], dtype=mx.bfloat16, **GROUPED)
    mask = mx.random.bernoulli(0.6, (PROMPT, 1, PROMPT), key=mx.random.key(0))
    compare_with_plain("A boolean mask for all heads", with_options(prompt, mask=mask), prompt)


if __name__ == "__main__":
    main()
