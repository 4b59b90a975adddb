"""torch's attention. Only the benchmarks need torch."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from mlx_paged._testing.decode import SHARPNESS, Case
from mlx_paged._testing.problems import type_name
from mlx_paged._testing.workload import ROTATED_BYTES, expect_close

from ...harness import KV_HEADS, ON_GPU, median_seconds, time_call

sdpa: Any = torch.nn.functional.scaled_dot_product_attention

CALLS_PER_GRAPH = 32

# Each takes `[S, H, 1, D]`. Passing a KV head's query heads as query rows is far the best on a CPU.
FORMS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "heads as rows": lambda q, k, v: sdpa(q.view(*k.shape[:2], -1, q.shape[3]), k, v),
}
if ON_GPU:
    FORMS["grouped heads"] = lambda q, k, v: sdpa(q, k, v, enable_gqa=True)


def to_torch(array: mx.array) -> Any:
    values = torch.from_numpy(np.array(array.astype(mx.float32)))
    return values.to(getattr(torch, type_name(array.dtype)))


def from_torch(tensor: Any) -> mx.array:
    return mx.array(tensor.float().numpy())


def device() -> str:
    return "cuda" if ON_GPU else "cpu"


def time_torch(function: Callable[[int], object], copies: int) -> float:
    """Seconds per call. On a GPU a graph is replayed, so that no cost of the host's counts."""
    if not ON_GPU:
        return time_call(function, copies)
    calls = math.ceil(CALLS_PER_GRAPH / copies) * copies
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

    return median_seconds(replay, rounds=3)


def copy_bandwidth() -> float:
    source = torch.rand(ROTATED_BYTES // 4, device=device())
    target = torch.empty_like(source)
    return 2 * ROTATED_BYTES / time_torch(lambda _: target.copy_(source), 1)


def decode(case: Case, timed: bool) -> float:
    """Seconds for the best form that runs: with cuDNN on a GPU, and else as torch chooses."""
    options = {"dtype": getattr(torch, case.cache), "device": device()}
    q = SHARPNESS * torch.randn(case.sequences, KV_HEADS * case.group, 1, case.head_dim, **options)
    k, v = (
        torch.randn(case.sequences, KV_HEADS, case.tokens, case.head_dim, **options) for _ in "kv"
    )
    copies = math.ceil(ROTATED_BYTES / (2 * k.nbytes))
    caches = [(k, v), *((k.clone(), v.clone()) for _ in range(copies - 1))]
    scores = (k[-1, -1].double() * q[-1, -1].double()).sum(1) * case.head_dim**-0.5
    expected = (scores.softmax(0)[:, None] * v[-1, -1].double()).sum(0).cpu().numpy()

    def run(form: Callable[[Any, Any, Any], Any]) -> float:
        expect_close(form(q, k, v)[-1, -1, -1].double().cpu().numpy(), expected)
        return time_torch(lambda call: form(q, *caches[call % copies]), copies) if timed else 0

    times, errors = [], []
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if ON_GPU else contextlib.nullcontext():
        for name, form in FORMS.items():
            try:
                times.append(run(form))
            except RuntimeError as error:
                errors.append(f"{name}: {error}")
    if not times:
        raise RuntimeError("; ".join(errors))
    return min(times)
