"""One decode of an even batch, checked and then timed beside `mx.fast` SDPA."""

import statistics
from typing import Any, NamedTuple

import mlx.core as mx

from .problems import to_numpy
from .report import name_of
from .timing import Layer, on_gpu, time_layer
from .workload import HEAD_DIM, HEADS, KV_HEADS, Workload, dense_sdpa, expect_close, make_workload

EIGHT_BIT = ("int8", "uint8", "fp8")
# A CPU is given contexts this many times shorter than a GPU.
CPU_SHRINK = 4
_SHORTEST_CONTEXT = 128
_GPU_TURNS = 3
# Under queries of size 1, a long context's output is the mean of V to within 16 bits' tolerance.
# Larger ones pick out a few keys, so that a check sees which were read.
SHARPNESS = 3


class Case(NamedTuple):
    sequences: int
    tokens: int
    group: int = HEADS // KV_HEADS  # query heads per KV head
    head_dim: int = HEAD_DIM
    cache: str = "bfloat16"  # with an 8-bit cache, queries are bfloat16
    layout: str = "paged"

    def __str__(self) -> str:
        details = {
            "group": f"{self.group * KV_HEADS} heads",
            "head_dim": f"head size {self.head_dim}",
            "cache": self.cache,
            "layout": f"{self.layout} layout",
        }
        unusual = [x for name, x in details.items() if getattr(self, name) != getattr(_USUAL, name)]
        return ", ".join([name_of(self.sequences, self.tokens), *unusual])

    def for_device(self) -> "Case":
        shorter = max(self.tokens // CPU_SHRINK, min(self.tokens, _SHORTEST_CONTEXT))
        return self if on_gpu() else self._replace(tokens=shorter)

    def workload(self, copies: int = 0) -> Workload:
        is_8_bit = self.cache in EIGHT_BIT
        workload = make_workload(
            [self.tokens] * self.sequences,
            dtype=mx.bfloat16 if is_8_bit else getattr(mx, self.cache),
            copies=copies,
            heads=self.group * KV_HEADS,
            head_dim=self.head_dim,
            kv_cache_dtype=self.cache if is_8_bit else "auto",
            layout=self.layout,
        )
        if self.cache != "float32":
            workload.q = workload.q * SHARPNESS
        return workload


_USUAL = Case(0, 0)


def checked_layers(workload: Workload) -> tuple[Layer, Layer]:
    """Ours, and `mx.fast` SDPA on a dense cache."""
    ours, sdpa = workload.paged(), dense_sdpa(workload.dense_caches())
    out = ours(workload.q, 0)
    workload.check_exactly(out)
    expect_close(to_numpy(out), to_numpy(sdpa(workload.dense_q(), 0)[:, :, 0]))
    return ours, sdpa


def measure(workload: Workload) -> dict[str, Any]:
    ours, sdpa = checked_layers(workload)
    # Interleaved, since the host's speed drifts, and a GPU's short calls are bound by the host.
    repeats = [
        (time_layer(ours, workload.q), time_layer(sdpa, workload.dense_q()))
        for _ in range(_GPU_TURNS if on_gpu() else 1)
    ]
    seconds, sdpa_seconds = map(statistics.median, zip(*repeats, strict=True))
    return {"bytes": workload.nbytes, "seconds": seconds, "sdpa_seconds": sdpa_seconds}
