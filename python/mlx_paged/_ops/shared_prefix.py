"""Attention for sequences that begin with the same tokens."""

import functools
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from .._base.checks import expect_array
from .._base.extension import _ext
from .._base.types import Arguments, Stream
from .attention import attend

# The options that are not here hang on positions, which differ between the two halves.
_BOTH_HALVES = ("scale", "softcap", "kv_cache_dtype", "k_scale", "v_scale")
_OPTIONS = (*_BOTH_HALVES, "sinks", "cu_seqlens_q", "causal", "tree_mask", "return_lse")
_PREFIX_NAMES = {
    "block_tables": "prefix_tables",
    "context_lens": "prefix_lens",
    "cu_seqlens_q": "cu_seqlens_prefix",
}


@functools.lru_cache(maxsize=8)
def _all_queries(count: int) -> mx.array:
    return mx.array([0, count])


def attend_in_halves(
    operation: str,
    attend_half: Callable[[Arguments], list[mx.array]],
    arguments: Arguments,
    options: Arguments,
) -> mx.array | tuple[mx.array, mx.array]:
    """`attend_half` adds the caches to the arguments of `paged_attention`, and attends."""
    if unknown := sorted(set(options) - {*_OPTIONS, "stream"}):
        raise ValueError(
            f"[{operation}] A shared prefix does not support {', '.join(unknown)}. "
            f"Its options are {', '.join(_OPTIONS)}."
        )
    stream = _ext.stream(operation, options)
    own = {name: arguments[name] for name in ("q", "block_tables", "context_lens")}
    own_result = attend_half({**own, **options})

    shared = {name: arguments[public] for name, public in _PREFIX_NAMES.items()}
    expect_array(operation, "prefix_tables", shared["block_tables"])
    if shared["cu_seqlens_q"] is None:
        lengths = expect_array(operation, "prefix_lens", shared["context_lens"])
        if lengths.shape != (1,):
            raise ValueError(
                f"[{operation}] Without cu_seqlens_prefix there is one prefix, so prefix_lens "
                f"must have shape (1,), but has shape {lengths.shape}."
            )
        shared["cu_seqlens_q"] = _all_queries(own_result[0].shape[0])
    scoring = {name: options[name] for name in _BOTH_HALVES if name in options}
    try:
        shared_result = attend_half(
            {"q": arguments["q"], "causal": False, "stream": stream, **shared, **scoring}
        )
    except (TypeError, ValueError) as error:
        message = str(error)
        for name, public in _PREFIX_NAMES.items():
            message = message.replace(name, public)
        raise type(error)(message) from None

    out, lse = _ext.merge_two(operation, shared_result, own_result, stream)
    return (out, lse) if options.get("return_lse") else out


def shared_prefix_attention(
    q: mx.array,
    k_cache: mx.array,
    v_cache: mx.array,
    prefix_tables: mx.array,
    prefix_lens: mx.array,
    block_tables: mx.array,
    context_lens: mx.array,
    *,
    cu_seqlens_prefix: mx.array | None = None,
    stream: Stream = None,
    **options: Any,
) -> Any:
    """:func:`paged_attention` over a prefix followed by each sequence's own tokens.

    All the queries that share a prefix attend to it together, so it is read once for them.

    Args:
        prefix_tables: ``[P, max_blocks]`` blocks of each prefix.
        prefix_lens: ``[P]`` tokens of each prefix; 0 for sequences that have none.
        block_tables: ``[S, max_blocks]`` blocks of the tokens after the prefix.
        context_lens: ``[S]`` tokens after the prefix, the queries' own included.
        cu_seqlens_prefix: ``[P + 1]`` offsets into ``q``: the queries that share each prefix.
            Default: all share one.
        stream: The stream or device to run on.
        options: ``scale``, ``softcap``, ``sinks``, ``cu_seqlens_q``, ``causal``, ``tree_mask``,
            ``kv_cache_dtype``, ``k_scale``, ``v_scale`` and ``return_lse``, which like the result
            are as in :func:`paged_attention`.
    """
    arguments = dict(locals())
    operation = "shared_prefix_attention"

    def attend_half(half: Arguments) -> list[mx.array]:
        return attend(operation, {**half, "k_cache": k_cache, "v_cache": v_cache})

    return attend_in_halves(operation, attend_half, arguments, {**options, "stream": stream})
