"""One layer's cache, written in place."""

import functools
from typing import Any, Literal, NoReturn, Unpack, overload

import mlx.core as mx

from .._base import validation
from .._base.checks import expect_count, outside_tracing
from .._base.errors import argument_error
from .._base.extension import _ext
from .._base.options import (
    FOUR_BITS,
    CacheFormat,
    PoolAttentionOptions,
    PoolDtype,
    PoolPrefixOptions,
    PoolScoresOptions,
    PoolStepOptions,
)
from .._base.types import Arguments, Stream
from .._base.validation import USUAL_NAMES, BatchNames
from . import attention, decode_step, scores, shared_prefix, writes

_FLOAT_TYPES = (mx.float32, mx.float16, mx.bfloat16)
# The types in which each format stores keys and values.
_STORAGE_TYPES = {
    "int8": (mx.int8, mx.int8),
    "fp8": (mx.uint8, mx.uint8),
    "k8v4": (mx.int8, mx.uint32),
    "int4": (mx.uint32, mx.uint32),
}
_STORAGE_NAMES = ("k_cache", "v_cache", *CacheFormat.__annotations__)
_MOST_SLOTS = 2**31 - 2


class KVPool:
    """One layer's paged cache, which no write ever copies.

    Calls take effect in program order, in whatever order their results are evaluated. Methods
    raise inside ``mx.compile``. A call that raises leaves the pool as it was.

    Args:
        num_blocks: Blocks in the pool. They start as zeros.
        num_kv_heads: Heads of K and V.
        head_dim: The head size of K: a multiple of 8, up to 576.
        dtype: float32, float16 or bfloat16.
        block_size: Tokens per block.
        v_head_dim: The head size of V. Default: ``head_dim``.
        kv_cache_dtype: ``"auto"`` stores ``dtype``. ``"int8"`` and ``"fp8"`` store a byte per
            element and a scale per token and head. ``"int4"`` stores four bits, and ``"k8v4"``
            int8 keys and 4-bit values; both take head sizes that are multiples of 16, and no
            ``latent``. No format needs calibration.
        latent: Stores only keys, whose first ``v_head_dim`` dims are the values. Writes then
            take ``v=None``.

    Example:
        >>> pool = mp.KVPool(8, 2, 64, dtype=mx.float16, kv_cache_dtype="int8")
        >>> k, v = mx.random.normal((2, 20, 2, 64), mx.float16)
        >>> pool.write(k, v, mx.arange(20))  # blocks 0 and 1
        >>> q = mx.random.normal((1, 8, 64), mx.float16)
        >>> pool.attend(q, mx.array([[0, 1]]), mx.array([20])).shape
        (1, 8, 64)
    """

    # Writes change the arrays' buffers in place, so a write must wait for earlier reads. Each read
    # therefore returns aliases of the arrays as extra outputs, and the pool keeps those instead:
    # in MLX's graph, the next write then depends on the read.

    def __init__(
        self,
        num_blocks: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        dtype: mx.Dtype,
        block_size: int = 16,
        v_head_dim: int | None = None,
        kv_cache_dtype: PoolDtype = "auto",
        latent: bool = False,
    ) -> None:
        operation = outside_tracing("KVPool")
        if not isinstance(dtype, mx.Dtype) or dtype not in _FLOAT_TYPES:
            raise argument_error(
                "KVPool", f"dtype must be mx.float32, mx.float16 or mx.bfloat16, but is {dtype}."
            )
        if kv_cache_dtype not in ("auto", *_STORAGE_TYPES):
            raise argument_error(
                "KVPool",
                f"kv_cache_dtype must be 'auto', 'int8', 'fp8', 'k8v4' or 'int4', "
                f"but is {kv_cache_dtype!r}.",
            )
        block_size = expect_count(operation, "block_size", block_size, least=1)
        shape = (
            _block_count(operation, num_blocks, block_size),
            expect_count(operation, "num_kv_heads", num_kv_heads, least=1),
            block_size,
        )
        head_dim = _head_size("head_dim", head_dim)
        v_head_dim = head_dim if v_head_dim is None else _head_size("v_head_dim", v_head_dim)
        if not isinstance(latent, bool):
            raise argument_error("KVPool", f"latent must be True or False, but is {latent!r}.")
        if latent and v_head_dim > head_dim:
            raise argument_error(
                "KVPool",
                f"The values of a latent pool are part of its keys, so v_head_dim must be at most "
                f"head_dim, {head_dim}, but is {v_head_dim}.",
            )
        if kv_cache_dtype in FOUR_BITS:
            _check_four_bits(kv_cache_dtype, head_dim, v_head_dim, latent)
        self._dtype, self._kv_cache_dtype = dtype, kv_cache_dtype
        self._latent_dims = v_head_dim if latent else None
        stored = dict(zip("kv", _STORAGE_TYPES.get(kv_cache_dtype, (dtype, dtype)), strict=True))
        sizes = {"k": head_dim} if latent else {"k": head_dim, "v": v_head_dim}
        planes = {
            f"{name}_cache": _cache(shape, dims, stored[name]) for name, dims in sizes.items()
        }
        if kv_cache_dtype != "auto":
            planes |= {f"{name}_scale": mx.zeros(shape, mx.float32) for name in sizes}
        self._names, self._arrays = tuple(planes), list(planes.values())

    @property
    def num_blocks(self) -> int:
        """The blocks in the pool."""
        return self._arrays[0].shape[0]

    @property
    def block_size(self) -> int:
        """Tokens per block."""
        return self._arrays[0].shape[2]

    @property
    def dtype(self) -> mx.Dtype:
        """The type of the keys, values and queries that it takes."""
        return self._dtype

    @property
    def kv_cache_dtype(self) -> PoolDtype:
        """The format in which it stores them."""
        return self._kv_cache_dtype

    @property
    def latent(self) -> bool:
        """Whether it stores only keys."""
        return self._latent_dims is not None

    @property
    def nbytes(self) -> int:
        """The memory of all its blocks, with their scales."""
        return sum(array.nbytes for array in self._arrays)

    def write(
        self, k: mx.array, v: mx.array | None, slot_mapping: mx.array, *, stream: Stream = None
    ) -> None:
        """Stores ``k`` and ``v``, ``[T, Hkv, D]``, as :func:`reshape_and_cache` does."""
        operation = outside_tracing("KVPool.write")
        arguments = {"k": k, "v": v, "slot_mapping": slot_mapping, "stream": stream}
        self._arrays = writes.write(operation, self._with_caches(operation, arguments), pooled=True)

    @overload
    def attend(
        self,
        q: mx.array,
        block_tables: mx.array | None,
        context_lens: mx.array,
        *,
        return_lse: Literal[False] = False,
        **options: Unpack[PoolAttentionOptions],
    ) -> mx.array: ...
    @overload
    def attend(
        self,
        q: mx.array,
        block_tables: mx.array | None,
        context_lens: mx.array,
        *,
        return_lse: Literal[True],
        **options: Unpack[PoolAttentionOptions],
    ) -> tuple[mx.array, mx.array]: ...
    @overload
    def attend(
        self,
        q: mx.array,
        block_tables: mx.array | None,
        context_lens: mx.array,
        *,
        return_lse: bool,
        **options: Unpack[PoolAttentionOptions],
    ) -> mx.array | tuple[mx.array, mx.array]: ...
    def attend(
        self,
        q: mx.array,
        block_tables: mx.array | None,
        context_lens: mx.array,
        *,
        return_lse: bool = False,
        **options: Unpack[PoolAttentionOptions],
    ) -> mx.array | tuple[mx.array, mx.array]:
        """:func:`paged_attention` over this pool, with its options and its result."""
        arguments: Any = options
        arguments["q"], arguments["return_lse"] = q, return_lse
        arguments["block_tables"], arguments["context_lens"] = block_tables, context_lens
        results = self._attend(outside_tracing("KVPool.attend"), arguments)
        return (results[0], results[1]) if return_lse else results[0]

    def step(
        self,
        q: mx.array,
        k: mx.array,
        v: mx.array | None,
        block_tables: mx.array | None,
        context_lens: mx.array,
        **options: Unpack[PoolStepOptions],
    ) -> mx.array:
        """:func:`masked_multihead_attention` on this pool, with its options; returns the output."""
        operation = outside_tracing("KVPool.step")
        batch = {"q": q, "k": k, "v": v, "block_tables": block_tables, "context_lens": context_lens}
        arguments = self._with_caches(operation, {**batch, **options})
        out, *self._arrays = decode_step.step(operation, arguments, pooled=True)
        return out

    @overload
    def attend_shared_prefix(
        self,
        q: mx.array,
        prefix_tables: mx.array,
        prefix_lens: mx.array,
        block_tables: mx.array,
        context_lens: mx.array,
        *,
        cu_seqlens_prefix: mx.array | None = None,
        return_lse: Literal[False] = False,
        **options: Unpack[PoolPrefixOptions],
    ) -> mx.array: ...
    @overload
    def attend_shared_prefix(
        self,
        q: mx.array,
        prefix_tables: mx.array,
        prefix_lens: mx.array,
        block_tables: mx.array,
        context_lens: mx.array,
        *,
        cu_seqlens_prefix: mx.array | None = None,
        return_lse: Literal[True],
        **options: Unpack[PoolPrefixOptions],
    ) -> tuple[mx.array, mx.array]: ...
    @overload
    def attend_shared_prefix(
        self,
        q: mx.array,
        prefix_tables: mx.array,
        prefix_lens: mx.array,
        block_tables: mx.array,
        context_lens: mx.array,
        *,
        cu_seqlens_prefix: mx.array | None = None,
        return_lse: bool,
        **options: Unpack[PoolPrefixOptions],
    ) -> mx.array | tuple[mx.array, mx.array]: ...
    def attend_shared_prefix(
        self,
        q: mx.array,
        prefix_tables: mx.array,
        prefix_lens: mx.array,
        block_tables: mx.array,
        context_lens: mx.array,
        *,
        cu_seqlens_prefix: mx.array | None = None,
        return_lse: bool = False,
        **options: Unpack[PoolPrefixOptions],
    ) -> mx.array | tuple[mx.array, mx.array]:
        """:func:`shared_prefix_attention` over this pool, with its options and its result."""
        operation = outside_tracing("KVPool.attend_shared_prefix")
        return shared_prefix.attend_with_prefixes(
            operation,
            functools.partial(self._attend, operation),
            shared_prefix.Prefixes(prefix_tables, prefix_lens, cu_seqlens_prefix),
            {"q": q, "block_tables": block_tables, "context_lens": context_lens},
            return_lse,
            options,
        )

    def scores(
        self,
        q: mx.array,
        block_tables: mx.array | None,
        context_lens: mx.array,
        lse: mx.array,
        **options: Unpack[PoolScoresOptions],
    ) -> mx.array:
        """:func:`paged_attention_scores` over this pool, with its options."""
        operation = outside_tracing("KVPool.scores")
        batch = {"q": q, "block_tables": block_tables, "context_lens": context_lens, "lse": lse}
        arguments = self._with_caches(operation, {**batch, **options})
        masses, *self._arrays = scores.sum_masses(operation, arguments, pooled=True)
        return masses

    def index_scores(
        self,
        q: mx.array,
        weights: mx.array,
        block_tables: mx.array | None,
        context_lens: mx.array,
        *,
        cu_seqlens_q: mx.array | None = None,
        stream: Stream = None,
    ) -> mx.array:
        """:func:`paged_index_scores` over this pool's keys."""
        operation = outside_tracing("KVPool.index_scores")
        batch = {"q": q, "block_tables": block_tables, "context_lens": context_lens}
        others = {"weights": weights, "cu_seqlens_q": cu_seqlens_q, "stream": stream}
        arguments = self._with_caches(operation, batch | others)
        result, *self._arrays = scores.score_index(operation, arguments, pooled=True)
        return result

    def gather(self, slot_mapping: mx.array, *, stream: Stream = None) -> tuple[mx.array, mx.array]:
        """Returns the keys and values in the slots, ``[T, Hkv, D]``; zeros outside the pool."""
        operation = outside_tracing("KVPool.gather")
        arguments = {"slot_mapping": slot_mapping, "stream": stream}
        k, *arrays = _ext.gather(operation, self._with_caches(operation, arguments), self._dtype)
        if self.latent:
            with mx.stream(_ext.stream(operation, {"stream": stream})):
                v = k[..., : self._latent_dims]
        else:
            v = arrays.pop(0)
        if validation.is_enabled():
            validation.check_slots(operation, slot_mapping, arrays[0])
        self._arrays = arrays
        return k, v

    def copy_blocks(self, src: mx.array, dst: mx.array, *, stream: Stream = None) -> None:
        """Copies block ``src[i]`` to block ``dst[i]``, as :func:`copy_blocks` does."""
        arguments = {"caches": self._arrays, "src": src, "dst": dst, "stream": stream}
        self._arrays = writes.copy(outside_tracing("KVPool.copy_blocks"), arguments, pooled=True)

    def resize(self, num_blocks: int, *, stream: Stream = None) -> None:
        """Keeps the blocks that still fit, and adds blocks of zeros. This copies the pool."""
        operation = outside_tracing("KVPool.resize")
        num_blocks = _block_count(operation, num_blocks, self.block_size)
        if num_blocks != self.num_blocks:
            with mx.stream(_ext.stream(operation, {"stream": stream})):
                self._arrays = [_resized(array, num_blocks) for array in self._arrays]

    def eval(self) -> None:
        """Evaluates pending writes."""
        outside_tracing("KVPool.eval")
        mx.eval(self._arrays)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            "[KVPool] A pool cannot be copied or pickled: both copies would write to one buffer. "
            "Move its contents with gather and write."
        )

    def _with_caches(self, operation: str, arguments: Arguments) -> Arguments:
        """Checks `arguments`, and adds the pool's arrays and format to that same dict."""
        for name in _STORAGE_NAMES:
            if name in arguments:
                raise ValueError(f"[{operation}] A pool keeps its own {name}, so it takes none.")
        # The kernels check types against a float cache, but a quantised one would take any.
        name = "q" if "q" in arguments else "k"
        rows = arguments.get(name)
        if isinstance(rows, mx.array) and rows.dtype != self._dtype:
            raise ValueError(
                f"[{operation}] {name} must have the pool's type, {self._dtype}, "
                f"but is {rows.dtype}."
            )
        return self._add_storage(arguments)

    def _on_arrays(self, arrays: list[mx.array]) -> "KVPool":
        """A pool of the same format, for a trace's placeholders."""
        pool = object.__new__(KVPool)
        vars(pool).update(vars(self), _arrays=arrays)
        return pool

    def _add_storage(self, arguments: Arguments) -> Arguments:
        arguments["kv_cache_dtype"] = self._kv_cache_dtype
        for index, name in enumerate(self._names):  # `zip` and `update` take twice as long
            arguments[name] = self._arrays[index]
        if self._latent_dims is not None:
            arguments["v_head_dim"] = self._latent_dims
        return arguments

    def _decode(self, q: mx.array, arguments: Arguments) -> list[mx.array]:
        """`step` on `[S, heads, 1, D]`, for the block manager, whose indices need no checks.

        With `write_lens`, those lengths place the new tokens, and the results are `_attend`'s two.
        """
        arguments["q"] = q
        self._add_storage(arguments)
        results: list[mx.array] = _ext.step(
            "KVPool.step", arguments, pooled=True, has_token_axis=True
        )
        count = len(self._arrays)
        self._arrays = results[-count:]
        return results[:-count]

    def _move_tokens(self, sources: mx.array, targets: mx.array) -> None:
        """Copies stored bytes between `[Hkv, moves]` slots, each head its own.

        A negative target is skipped, and no target may be a source.
        """
        heads, size = self._arrays[0].shape[1:3]
        # One head of one token is a block of its own to these views.
        views = [array.flatten(0, 2) for array in self._arrays]
        slots = mx.stack([sources, targets])
        rows = (slots // size * heads + mx.arange(heads)[:, None]) * size + slots % size
        src, dst = mx.where(targets < 0, -1, rows).reshape(2, -1)
        arguments = {"caches": views, "src": src, "dst": dst, "stream": None}
        moved = _ext.copy("KVPool", arguments, pooled=True)
        self._arrays = [
            new.reshape(old.shape) for new, old in zip(moved, self._arrays, strict=True)
        ]

    def _attend(
        self, operation: str, arguments: Arguments, names: BatchNames = USUAL_NAMES
    ) -> list[mx.array]:
        """Returns the output, and then lse if `return_lse` asks for it."""
        arguments = self._with_caches(operation, arguments)
        results = attention.attend(operation, arguments, pooled=True, names=names)
        count = len(self._arrays)
        self._arrays = results[-count:]
        return results[:-count]


def _cache(shape: tuple[int, ...], dims: int, stored: mx.Dtype) -> mx.array:
    dims_per_item = 2 * stored.size if stored == mx.uint32 else 1  # four bits put two in a byte
    return mx.zeros((*shape, dims // dims_per_item), stored)


def _check_four_bits(name: str, head_dim: int, v_head_dim: int, latent: bool) -> None:
    if latent:
        raise argument_error(
            "KVPool",
            f"kv_cache_dtype={name!r} cannot store a latent cache: four bits need a rotation, "
            "which would mix its values with its other dims. Use 'fp8'.",
        )
    if head_dim % _ext.INT4_DIMS or v_head_dim % _ext.INT4_DIMS:
        raise argument_error(
            "KVPool",
            f"kv_cache_dtype={name!r} needs head sizes that are multiples of {_ext.INT4_DIMS}, but "
            f"those of K and V are {head_dim} and {v_head_dim}. Use 'int8'.",
        )


def _resized(cache: mx.array, num_blocks: int) -> mx.array:
    if num_blocks < cache.shape[0]:
        return mx.contiguous(cache[:num_blocks])
    added = (num_blocks - cache.shape[0], *cache.shape[1:])
    return mx.concatenate([cache, mx.broadcast_to(mx.array(0, cache.dtype), added)])


def _block_count(operation: str, num_blocks: int, block_size: int) -> int:
    num_blocks = expect_count(operation, "num_blocks", num_blocks, least=0)
    if num_blocks * block_size > _MOST_SLOTS:
        raise argument_error(
            operation,
            f"num_blocks times block_size must be at most {_MOST_SLOTS}, "
            f"but they are {num_blocks} and {block_size}.",
        )
    return num_blocks


def _head_size(name: str, value: int) -> int:
    size = expect_count("KVPool", name, value, least=8)
    if size % 8 or size > _ext.MAX_HEAD_SIZE:
        raise argument_error(
            "KVPool", f"{name} must be a multiple of 8, up to {_ext.MAX_HEAD_SIZE}, but is {size}."
        )
    return size
