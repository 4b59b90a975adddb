"""What an engine finds out about its model, and compiles for it, before the first request."""

import contextlib
from array import array
from typing import NamedTuple

import mlx.core as mx

from ..._base import device
from ..._kv.budget import OutOfBlocksError, default_budget
from . import sampling
from .options import Options
from .runner import Context, Runner

# Activations are measured on a chunk of this length, and grow in proportion.
_MEASURED_CHUNK = {mx.gpu: 256, mx.cpu: 16}
# A decode pass holds its logits about so many times, in float32, while it filters them.
_COPIES_OF_LOGITS = 6
_LEAST_CHUNK = 128

# A draft model's budget holds as many tokens as the model's, in sequences of this length.
_TYPICAL_LENGTH = 8192

# Kernels differ by the rows of a tile, by whether the context is split, and by how a batch is
# planned. These lengths of context, and numbers of sequences and of new tokens, reach each kind.
_CONTEXTS = (16, 2048)
_WIDTHS = (1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 64, 128, 256)
_MOST_BATCHED_WIDTH = 64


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


def draft_share(runner: Runner, draft: Runner) -> float:
    """The draft model's bytes of cache for each of the model's."""
    own, drafts = (r.manager.max_growth(0, _TYPICAL_LENGTH, _LEAST_CHUNK) for r in (runner, draft))
    return drafts / own if own else 1.0


def compile_kernels(runner: Runner, max_chunk: int, positions: int | None) -> None:
    """Runs a pass of each shape that takes other kernels, on made-up caches."""
    # A CPU compiles only the model's own element-wise functions.
    lengths, widths = (_CONTEXTS, _WIDTHS) if device.runs_kernels() else ((1,), (1, 2))
    with contextlib.suppress(OutOfBlocksError):  # what does not fit now will not run later
        for length in lengths:
            for width in (width for width in widths if width <= max_chunk):
                start = min(length, positions - width) if positions else length
                if start > 0:
                    _rehearse(runner, start, width)
    runner.manager.shrink()


def _rehearse(runner: Runner, length: int, width: int) -> None:
    first = _made_up_context(runner, length)
    length = len(first)
    batches = [[first.fork(length)]]
    if runner.can_batch and width <= _MOST_BATCHED_WIDTH:
        batches.append([first.fork(length), _made_up_context(runner, length)])
        batches.append([first.fork(length), first.fork(length)])  # they share a prefix
    for contexts in batches:
        logits = runner.forward(contexts, mx.zeros((len(contexts), width), mx.uint32))
        mx.eval(runner.cache_arrays(contexts), _draws(logits[:, 0]) if width <= 2 else ())
    if len(batches) > 1 and runner.is_all_paged and width > 1:  # rows with unequal drafts
        for contexts in batches[1:]:
            for context in contexts:
                context.sequence.trim(width)
            runner.forward(contexts, mx.zeros((2, width), mx.uint32), [width, 1])
            mx.eval(runner.cache_arrays(contexts))


def _draws(logits: mx.array) -> list[sampling.Draws]:
    draws = []
    for options in (Options(), Options(temperature=0.7, top_logprobs=1)):
        row = sampling.Row(sampling.Rule(options, 0, 0, ()), 0, array("q"))
        draws.append(sampling.draw(logits, [row] * len(logits)))
    return draws


def _made_up_context(runner: Runner, length: int) -> Context:
    """Keys and values of zeros, which cost no forward pass."""
    if not runner.can_batch:  # its other caches may need the same length
        return runner.new_context()
    contents = []
    for spec in runner.manager.layers:
        sizes = spec.head_dim, spec.v_head_dim or spec.head_dim
        keys, values = (mx.zeros((length, spec.num_kv_heads, size), spec.dtype) for size in sizes)
        contents.append((keys, values))
    return Context(runner.manager.restore(length, contents), runner.blank_stock())


def _activation_bytes(runner: Runner, count: int) -> int:
    """For each token of a chunk. This resets MLX's record of its peak memory."""
    mx.eval(runner.model.parameters())
    before, contexts = mx.get_active_memory(), [runner.new_context()]
    mx.reset_peak_memory()
    runner.forward(contexts, mx.zeros((1, count), mx.uint32))
    mx.eval(runner.cache_arrays(contexts))
    peak = mx.get_peak_memory() - before - runner.manager.reserved_bytes
    contexts[0].free()
    runner.manager.shrink()
    return max(peak, 0) // count
