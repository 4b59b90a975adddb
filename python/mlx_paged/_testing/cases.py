"""A batch with a name, checked and then timed beside `mx.fast` SDPA."""

import statistics
from collections.abc import Sequence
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
# The same for prompts and chunks, and their queries. MLX's CPU attention takes long over them.
_CPU_PROMPT_SHRINK = 16
_GPU_TURNS = 3
_MOST_DRAFTS = 16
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
    kv_heads: int = KV_HEADS
    queries: int = 1  # of each sequence. As many as `tokens` make a prompt
    ragged: bool = False  # lengths then rise evenly to `tokens`
    decodes: int = 0  # further sequences of `tokens`, with one query each
    latent_dims: int = 0  # like the next two, as in `make_workload`
    selected: int = 0
    mask: str = ""

    def __str__(self) -> str:
        """Stored results are matched by this name, so it must not change."""
        heads = f"{self.heads}" if self.kv_heads == KV_HEADS else f"{self.heads}/{self.kv_heads}"
        rows = "prompt" if self.queries == self.tokens else f"{self.queries} queries"
        details = {
            "queries": rows,
            "ragged": "ragged",
            "decodes": f"beside {self.decodes} decodes",
            "group" if self.kv_heads == KV_HEADS else "kv_heads": f"{heads} heads",
            "head_dim": f"head size {self.head_dim}",
            "latent_dims": "latent",
            "selected": f"{self.selected} selected",
            "mask": f"{self.mask} mask",
            "cache": self.cache,
            "layout": f"{self.layout} layout",
        }
        unusual = [x for name, x in details.items() if getattr(self, name) != getattr(_USUAL, name)]
        return ", ".join([name_of(self.sequences, self.tokens), *unusual])

    @property
    def heads(self) -> int:
        return self.group * self.kv_heads

    @property
    def kind(self) -> str:
        if self.decodes:
            return "mixed"
        if self.queries == 1:
            return "decode"
        if self.queries == self.tokens:
            return "prompt"
        return "drafts" if self.queries <= _MOST_DRAFTS else "chunk"

    @property
    def is_variant(self) -> bool:
        """Whether it is a latent, sparse or masked one, which has no dense peer."""
        return bool(self.latent_dims or self.selected or self.mask)

    def lengths(self) -> list[int]:
        shares = range(1, self.sequences + 1) if self.ragged else [self.sequences] * self.sequences
        return [self.tokens] * self.decodes + [self.tokens * x // self.sequences for x in shares]

    def query_counts(self) -> list[int]:
        return [1] * self.decodes + [min(self.queries, x) for x in self.lengths()[self.decodes :]]

    def operations(self) -> int:
        """Multiplies and adds of both products, over the keys that the causal mask shows."""
        batch = zip(self.lengths(), self.query_counts(), strict=True)
        pairs = sum(count * length - count * (count - 1) // 2 for length, count in batch)
        pairs = self.selected * sum(self.query_counts()) or pairs
        return 2 * self.heads * (self.head_dim + (self.latent_dims or self.head_dim)) * pairs

    def for_device(self) -> "Case":
        if on_gpu():
            return self
        if self.queries > _MOST_DRAFTS:
            tokens, queries = (x // _CPU_PROMPT_SHRINK for x in (self.tokens, self.queries))
            return self._replace(tokens=tokens, queries=queries)
        shorter = max(self.tokens // CPU_SHRINK, min(self.tokens, _SHORTEST_CONTEXT))
        return self._replace(tokens=shorter)

    def workload(self, copies: int = 0) -> Workload:
        is_8_bit = self.cache in EIGHT_BIT
        workload = make_workload(
            self.lengths(),
            self.query_counts(),
            dtype=mx.bfloat16 if is_8_bit else getattr(mx, self.cache),
            copies=copies,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            kv_cache_dtype=self.cache if is_8_bit else "auto",
            layout=self.layout,
            latent_dims=self.latent_dims,
            selected=self.selected,
            mask=self.mask,
        )
        if self.cache != "float32":
            workload.q = workload.q * SHARPNESS
        return workload


_USUAL = Case(0, 0)


def checked_layers(workload: Workload) -> tuple[Layer, Layer]:
    """Ours, and `mx.fast` SDPA on a dense cache. The batch must be even."""
    mask = "causal" if workload.q.shape[0] > workload.lengths.size else None
    ours, sdpa = workload.paged(), dense_sdpa(workload.dense_caches(), mask)
    out = ours(workload.q, 0)
    workload.check_exactly(out)
    expect_close(to_numpy(out), to_numpy(sdpa(workload.dense_q(), 0).swapaxes(1, 2).flatten(0, 1)))
    return ours, sdpa


def time_in_turns(calls: Sequence[tuple[Layer, mx.array]]) -> list[float]:
    """In turns, since the host's speed drifts, and a GPU's short calls are bound by the host."""
    turns = [[time_layer(*call) for call in calls] for _ in range(_GPU_TURNS if on_gpu() else 1)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def measure(workload: Workload) -> dict[str, Any]:
    ours, sdpa = checked_layers(workload)
    seconds, sdpa_seconds = time_in_turns([(ours, workload.q), (sdpa, workload.dense_q())])
    return {"bytes": workload.nbytes, "seconds": seconds, "sdpa_seconds": sdpa_seconds}
