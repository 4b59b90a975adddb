"""What an engine finds out about its model, and compiles for it, before the first request."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ..._base import device
from ..._base.options import FOUR_BITS
from ..._kv.budget import OutOfBlocksError, default_budget
from .._cache import PagedCache
from .._stand_ins import CachedKeys, CachedValues
from . import compiled
from .paged_model import PagedModel
from .runner import Context, Runner

# Activations are measured on a chunk of this length, and grow in proportion.
_MEASURED_CHUNK = {mx.gpu: 256, mx.cpu: 16}
# A decode pass holds its logits about so many times, in float32, while it filters them.
_COPIES_OF_LOGITS = 6
_LEAST_CHUNK = 128

# A draft model's budget holds as many tokens as the model's, in sequences of this length.
_TYPICAL_LENGTH = 8192

# Kernels differ by the rows of a tile, by the parts of a split context, and by how a batch is
# planned. These lengths of context, and numbers of sequences and of new tokens, reach each kind.
_CONTEXTS: tuple[int, ...] = (20, 650, 2500, 4500, 8500)
_WIDTHS = (1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 64, 128, 256)
_MOST_BATCHED_WIDTH = 64
_OWN_TOKENS = 600  # after a shared prefix: enough to be split
_BATCH_SIZES: tuple[int, ...] = (2,)
if mx.cuda.is_available():
    # On CUDA a kernel also differs by which of its arrays fit in 8 bytes: see the CUDA launcher.
    _CONTEXTS, _BATCH_SIZES = (20, 70, *_CONTEXTS[1:]), (2, 3)


class Room(NamedTuple):
    cache_bytes: int
    activation_bytes: int
    max_chunk: int


def divide_memory(runner: Runner, vocabulary: int, max_chunk: int, max_rows: int) -> Room:
    """The default budget, less a step's activations. Chunks shrink to keep those to half."""
    per_token = _activation_bytes(runner, min(_MEASURED_CHUNK[mx.default_device().type], max_chunk))
    logits = max_rows * vocabulary * mx.float32.size * _COPIES_OF_LOGITS
    free = default_budget()
    while max_chunk > _LEAST_CHUNK and per_token * max_chunk > free // 2:
        max_chunk //= 2
    activations = min(max(per_token * max_chunk, logits), free // 2)
    return Room(max(free - activations, 1), activations, max_chunk)


def draft_bytes_ratio(runner: Runner, draft: Runner) -> float:
    """The draft model's bytes of cache for each of the model's."""
    own, drafts = (r.manager.max_growth(0, _TYPICAL_LENGTH, _LEAST_CHUNK) for r in (runner, draft))
    return drafts / own if own else 1.0


class _WarmUpCache(PagedCache):
    """It takes zeros for what the model computes. So attention runs, and none of the model does."""

    _outputs: tuple[mx.array, ...] = ()

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[CachedKeys, CachedValues]:
        return super().update_and_fetch(_zeros(keys), _zeros(values))

    def store(self, keys: mx.array, values: mx.array | None = None) -> None:
        super().store(_zeros(keys), None if values is None else _zeros(values))

    def attend(self, queries: mx.array, *args: Any, **options: Any) -> mx.array:
        self._outputs += (out := super().attend(_zeros(queries), *args, **options),)
        return out

    def pending_writes(self) -> list[mx.array]:
        """Includes attention's outputs, which would not run otherwise: no logits are evaluated."""
        outputs, self._outputs = self._outputs, ()
        return [*super().pending_writes(), *outputs]


def compile_kernels(model: PagedModel, max_chunk: int) -> None:
    """Runs attention in each shape that takes other kernels, on made-up caches."""
    if not device.runs_kernels() or not model.handle.paged_layers:
        return
    if model.handle._installation.has_indexer:
        return  # its caches wait for real index scores, so all of the model would run
    runner = Runner(model.runner.model, model.handle, _WarmUpCache)
    widths = [width for width in _WIDTHS if width <= max_chunk]
    longest = (model.positions or math.inf) - _OWN_TOKENS - widths[-1]
    for length in (length for length in _CONTEXTS if length <= longest):
        with contextlib.suppress(OutOfBlocksError):  # what does not fit now will not run later
            _attend_in_each_way(runner, length, widths)


def warm_up_requests() -> Iterator[tuple[list[int], dict[str, Any]]]:
    """Requests that leave a batch one by one and draw in each way, for MLX's own kernels."""
    sampled = {"temperature": 0.7, "seed": 0}
    ways: list[dict[str, Any]] = [
        {},
        sampled,
        sampled | {"top_p": 0.9, "top_k": 2, "min_p": 0.1, "top_logprobs": 1},
        {"repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.1},
        {"logit_bias": {0: 1.0}, "constraint": _OnlyZero},
        {},
    ]
    # Each batch lasts until its passes are compiled.
    passes = compiled.PASSES_BEFORE_A_TRACE + 2 if compiled.pays() else 1
    # A CPU would take seconds over each of mlx-lm's filters, which most requests do not use.
    for number, options in enumerate(ways if device.runs_kernels() else ways[:2]):
        yield [0] * (4 + number), options | {"max_tokens": 3 + number * passes}


class _OnlyZero:
    def allowed(self) -> NDArray[np.int32]:
        return np.ones(1, np.int32)

    def accept(self, token: int) -> None:
        pass


def _zeros(like: mx.array) -> mx.array:
    return mx.zeros(like.shape, like.dtype)


def _attend_in_each_way(runner: Runner, length: int, widths: list[int]) -> None:
    for batch in _made_up_batches(runner, length):
        for width in widths:
            if len(batch) == 1 or width <= _MOST_BATCHED_WIDTH:
                _attend(runner, batch, width)


def _attend(runner: Runner, batch: list[Context], width: int) -> None:
    is_ragged = len(batch) > 1 and width > 1 and runner.is_all_paged  # as rows with drafts are
    for counts in [None, [width] + [1] * (len(batch) - 1)] if is_ragged else [None]:
        contexts = [context.fork(len(context)) for context in batch]
        runner.forward(contexts, mx.zeros((len(batch), width), mx.uint32), counts)
        mx.eval(runner.writes())


def _made_up_batches(runner: Runner, length: int) -> Iterator[list[Context]]:
    """A lone context; and batches that share all, a part, and nothing. Each takes more room."""
    yield [first := _made_up_context(runner, length)]
    if runner.manager.kv_cache_dtype in FOUR_BITS and runner.is_all_paged:
        yield from _partial_hits(runner, first)
    for size in _BATCH_SIZES if runner.can_batch else ():
        yield [first] * size
        parted = [first.fork(length) for _ in range(size)]
        runner.forward(parted, mx.zeros((size, _OWN_TOKENS), mx.uint32))
        yield parted
        parted.clear()
        yield [first, *(_made_up_context(runner, length) for _ in range(size - 1))]


def _partial_hits(runner: Runner, context: Context) -> Iterator[list[Context]]:
    """Contexts trimmed past their recent tokens, which the next step rebuilds from four bits."""
    hit = context.fork(len(context))
    runner.forward([hit], mx.zeros((1, _OWN_TOKENS), mx.uint32))
    hit.roll_back(len(context), [])
    yield [hit]
    if runner.can_batch:
        yield [hit, context]


def _made_up_context(runner: Runner, length: int) -> Context:
    """Keys and values of zeros, which cost no forward pass."""
    if not runner.can_batch:  # its other caches may need the same length
        return runner.new_context()
    contents = []
    for spec in runner.manager.layers:
        sizes = spec.head_dim, spec.value_dim
        keys, values = (mx.zeros((length, spec.num_kv_heads, size), spec.dtype) for size in sizes)
        contents.append((keys, values))
    return Context(runner.manager.restore(length, contents), runner.blank_stock())


def _activation_bytes(runner: Runner, count: int) -> int:
    """For each token of a chunk. This resets MLX's record of its peak memory."""
    mx.eval(runner.model.parameters())
    before, contexts = _settled_memory(), [runner.new_context()]
    mx.reset_peak_memory()
    runner.read_chunk(contexts, mx.zeros((1, count), mx.uint32))
    peak = mx.get_peak_memory() - runner.manager.reserved_bytes
    contexts[0].free()
    runner.manager.shrink()
    # What something else freed meanwhile, such as the garbage collector, would hide activations.
    return max(peak - min(before, _settled_memory()), 0) // count


def _settled_memory() -> int:
    """Without the temporaries that MLX has yet to free."""
    mx.synchronize()
    return mx.get_active_memory()
