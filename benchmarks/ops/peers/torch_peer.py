"""torch's attention. Only the benchmarks need torch."""

import contextlib
import math
import statistics
import sys
import time
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from mlx_paged._testing.cases import SHARPNESS, Case
from mlx_paged._testing.timing import WARM_UP_ROUNDS
from mlx_paged._testing.workload import ROTATED_BYTES, expect_close

from ...harness import ON_GPU, time_call

sdpa: Any = torch.nn.functional.scaled_dot_product_attention

FLASH = "FLASH_ATTENTION"
CALLS_PER_GRAPH = 32
# Prompts get rounds about as short as ours, so that a GPU's clock sinks no further for the peer.
LONG_CALLS_PER_GRAPH = 8
# Our three turns of eight rounds take about so long.
TIMED_SECONDS = 0.2
LEAST_REPLAYS = WARM_UP_ROUNDS + 3


class Form(NamedTuple):
    """One way to ask torch for a case. It takes and gives `[S, H, tokens, D]`, unless packed."""

    call: Callable[[Any, Any, Any], Any]
    is_masked: bool = False  # if not, only a sequence's last query has the causal result
    is_packed: bool = False  # `[tokens, H, D]`


def device() -> str:
    return "cuda" if ON_GPU else "cpu"


def time_torch(function: Callable[[int], object], copies: int, calls: int = 0) -> float:
    """Seconds per call. On a GPU a graph is replayed, so that no cost of the host's counts."""
    if not ON_GPU:
        return time_call(function, 1 if calls else copies)
    calls = calls or math.ceil(CALLS_PER_GRAPH / copies) * copies
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        function(0)  # nothing may be set up while a graph is captured
        graph.capture_begin()
        try:
            for call in range(calls):
                function(call)
        finally:
            graph.capture_end()
    torch.cuda.synchronize()

    def replay() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy while the timed one is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000 / calls

    # For as long as ours is timed: at its power limit a GPU slows within a tenth of a second.
    start, times = time.perf_counter(), [replay() for _ in range(LEAST_REPLAYS)]
    while time.perf_counter() - start < TIMED_SECONDS:
        times.append(replay())
    return statistics.median(times[WARM_UP_ROUNDS:])


def copy_bandwidth() -> float:
    source = torch.rand(ROTATED_BYTES // 4, device=device())
    target = torch.empty_like(source)
    return 2 * ROTATED_BYTES / time_torch(lambda _: target.copy_(source), 1)


def even_forms(case: Case) -> dict[str, Form]:
    if case.kind == "prompt":
        causal = Form(lambda q, k, v: sdpa(q, k, v, is_causal=True, enable_gqa=True), True)
        return {"causal": causal}

    def heads_as_rows(q: Any, k: Any, v: Any) -> Any:
        return sdpa(q.view(*k.shape[:2], -1, q.shape[3]), k, v)

    # The mask hides few keys from a chunk, so the peer may leave it out where that is faster.
    forms = {"heads as rows": Form(heads_as_rows)}  # far the best on a CPU
    if ON_GPU:
        forms["grouped heads"] = Form(lambda q, k, v: sdpa(q, k, v, enable_gqa=True))
    if case.queries > 1:
        from torch.nn.attention.bias import causal_lower_right  # slow to import

        mask = causal_lower_right(case.queries, case.tokens)
        forms["causal"] = Form(lambda q, k, v: sdpa(q, k, v, mask, enable_gqa=True), True)
    return forms


def ragged_forms(case: Case, backend: str | None) -> dict[str, Form]:
    """For prompts only."""
    lengths = case.lengths()
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device())

    def one_by_one(*arrays: Any) -> Any:
        for prompt in zip(*(x.split(lengths) for x in arrays), strict=True):
            out = sdpa(*(x.transpose(0, 1)[None] for x in prompt), is_causal=True, enable_gqa=True)
        return out[0].transpose(0, 1)

    def together(q: Any, k: Any, v: Any) -> Any:
        batch = offsets, offsets, case.tokens, case.tokens
        dropout, is_causal, debug = 0.0, True, False
        kernel = torch.ops.aten._flash_attention_forward
        return kernel(q, k, v, *batch, dropout, is_causal, debug)[0]

    calls = {"one by one": one_by_one} | ({"together": together} if backend == FLASH else {})
    return {name: Form(call, is_masked=True, is_packed=True) for name, call in calls.items()}


def check(case: Case, form: Form, q: Any, k: Any, v: Any) -> None:
    """Compares one row of the last head of the last sequence with float64."""
    hidden = case.queries // 2 if form.is_masked else 0
    arrays = form.call(q, k, v), q, k, v
    out, q, k, v = (x[-case.tokens :, -1] if form.is_packed else x[-1, -1] for x in arrays)
    k, v = (x[: case.tokens - hidden].double() for x in (k, v))
    scores = (k * q[-1 - hidden].double()).sum(1) * case.head_dim**-0.5
    expected = (scores.softmax(0)[:, None] * v).sum(0)
    expect_close(out[-1 - hidden].double().cpu().numpy(), expected.cpu().numpy())


def attention(case: Case, timed: bool, backend: str | None) -> float:
    """Seconds for the best form that runs. `backend` names a member of `SDPBackend`."""

    def draw(heads: int, tokens: int) -> Any:
        shape = (sum(case.lengths()), heads) if case.ragged else (case.sequences, heads, tokens)
        return torch.randn(*shape, case.head_dim, dtype=getattr(torch, case.cache), device=device())

    q = SHARPNESS * draw(case.heads, case.queries)
    k, v = (draw(case.kv_heads, case.tokens) for _ in "kv")
    copies = math.ceil(ROTATED_BYTES / (2 * k.nbytes))
    caches = [(k, v), *((k.clone(), v.clone()) for _ in range(copies - 1))]
    calls = LONG_CALLS_PER_GRAPH if case.kind in ("prompt", "chunk") else 0

    def run(form: Form) -> float:
        check(case, form, q, k, v)
        if not timed:
            return 0
        return time_torch(lambda call: form.call(q, *caches[call % copies]), copies, calls)

    times, errors = [], []
    forms = ragged_forms(case, backend) if case.ragged else even_forms(case)
    with sdpa_kernel(getattr(SDPBackend, backend)) if backend else contextlib.nullcontext():
        for name, form in forms.items():
            try:
                times.append(run(form))
            except RuntimeError as error:
                errors.append(f"{name}: {error}")
    if not times:
        raise RuntimeError("; ".join(errors))
    if errors and timed:
        print(f"Forms left out of {case}: {'; '.join(errors)}", file=sys.stderr)
    return min(times)
