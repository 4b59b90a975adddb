"""Compares an adapter with the module that it stands for, on a few tokens."""

import dataclasses
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.models.cache import KVCache

from ..._kv.layer_spec import LayerSpec
from ..._kv.manager import BlockManager
from .._cache import PagedCache
from .._rows import Installation, SequenceRows
from .._trees import first_leaf, map_leaves
from .adapter import Adapter, Forward

# Modules take one path for a chunk and another for one token.
_STEPS = (10, 1)
# Where two keys score almost alike, rounding decides which a sparse layer selects. Other tokens
# then agree, which they never do with a wrong adapter.
_ATTEMPTS = 5


class AdaptedCall(NamedTuple):
    """A module as the model calls it."""

    adapter: Adapter
    original: Forward
    module: Any
    input_size: int
    cache: Any  # only its structure counts: one cache, or a list of them


def mismatch(call: AdaptedCall, specs: list[LayerSpec]) -> str | None:
    """Says how the adapter differs from the module, if it does."""
    # Some GPUs round the operands of a float32 product to 10 bits.
    tolerance = 1e-3 if mx.default_device().type == mx.cpu else 2e-2
    modes = [(part, part.training) for part in call.module.modules()]
    call.module.eval()  # or a LoRA's dropout would differ between the two
    try:
        for seed in range(_ATTEMPTS):
            if (distance := _distance(call, specs, seed)) <= tolerance:
                return None
    finally:
        for part, was_training in modes:
            part._set_training_mode(was_training)
    return f"on a few tokens their results differ by {distance:.1%}"


def _distance(call: AdaptedCall, specs: list[LayerSpec], seed: int) -> float:
    """The largest relative error of any token. All of it runs in float32."""
    adapter, module = call.adapter, call.module
    if adapter.with_small_selection:
        module = adapter.with_small_selection(module)
    layers = [dataclasses.replace(spec, dtype=mx.float32) for spec in specs]
    manager = BlockManager(layers, max_bytes=2**30)  # the default is 0 beside a very large model
    installation = Installation(manager, adapter.layouts, False, fingerprint=str)
    rows = SequenceRows(installation, [manager.new_sequence()], is_batch=False)
    (paged,) = map_leaves([call.cache], lambda layer, _: PagedCache(rows, layer))
    (stock,) = map_leaves([call.cache], lambda *_: KVCache())

    def run(forward: Forward, x: mx.array, cache: Any) -> mx.array:
        mask = first_leaf(cache).make_mask(x.shape[1], return_array=True, window_size=None)
        return forward(module, x, *adapter.sample_arguments, mask, cache)

    distances = []
    for count in _STEPS:
        # A key of our own leaves the caller's random state alone, and is the same on every rank.
        x = mx.random.normal((1, count, call.input_size), key=mx.random.key(16 * seed + count))
        # One after the other, so that the ranks of a sharded model meet in the same collective.
        mx.eval(expected := run(call.original, x, stock))
        mx.eval(actual := run(adapter.forward, x, paged))
        error, size = (mx.linalg.norm(y, axis=-1) for y in (actual - expected, expected))
        distances.append(mx.where(error == 0, 0, error / size).max())
    return float(mx.stack(distances).max())
