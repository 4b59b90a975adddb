"""One step of a batch, as its caller sees it."""

import copy
from functools import cached_property
from typing import Any, Literal, NoReturn, TypeAlias, Unpack, overload

import mlx.core as mx

from .._base.checks import expect_array
from .._base.options import OPTIONS, BatchOptions, supported_by
from .._base.types import Arguments, Stream
from .group_step import GroupStep, TokenRows, as_indices
from .layer_spec import LayerSpec
from .recent import TieredStep

_OPTIONS = frozenset(supported_by("batch"))
_NO_ROWS = TokenRows([], [])

Part: TypeAlias = GroupStep | TieredStep


class BatchStep:
    """The new tokens of a batch, from :meth:`BlockManager.append`.

    For each layer, call :meth:`write` and then :meth:`attend`. Rows are the new tokens of the first
    sequence, then those of the second, and so on. The step ends with the manager's next ``append``,
    ``restore`` or ``shrink``.
    """

    def __init__(self, parts: list[Part], *, rows: TokenRows = _NO_ROWS) -> None:
        """@private Left out of the reference, since users call `BlockManager.append`."""
        self._groups, self._rows = parts, rows
        self._parts: dict[int, Part] = {}
        for part in parts:
            self._parts |= dict.fromkeys(part.group.layer_bytes, part)
        self._has_ended = False

    @cached_property
    def positions(self) -> mx.array:
        """Each new token's position in its sequence, int32 ``[T]``."""
        return as_indices(self._rows.positions(self._rows.starts))

    @cached_property
    def cu_seqlens_q(self) -> mx.array:
        """Where each sequence's rows begin, and then their total: int32 ``[S + 1]``."""
        return mx.array(self._rows.offsets)

    def slot_mapping(self, layer: int) -> mx.array:
        """Each new token's slot in the layer's pool, int32 ``[T]``."""
        return copy.copy(self._part("BatchStep.slot_mapping", layer).slots)

    def block_tables(self, layer: int) -> mx.array:
        """The blocks that each sequence holds in the layer, int32 ``[S, max_blocks]``."""
        return copy.copy(self._part("BatchStep.block_tables", layer).batch[0])

    def context_lens(self, layer: int) -> mx.array:
        """The tokens in those blocks, int32 ``[S]``. Those that were freed do not count."""
        return copy.copy(self._part("BatchStep.context_lens", layer).batch[1])

    def write(self, layer: int, k: mx.array, v: mx.array | None) -> None:
        """Stores the new keys and values, ``[T, Hkv, D]``. A latent layer takes ``v=None``."""
        self._part("BatchStep.write", layer).write(layer, k, v)

    @overload
    def attend(
        self,
        layer: int,
        q: mx.array,
        *,
        window: int | None = None,
        return_lse: Literal[False] = False,
        **options: Unpack[BatchOptions],
    ) -> mx.array: ...
    @overload
    def attend(
        self,
        layer: int,
        q: mx.array,
        *,
        window: int | None = None,
        return_lse: Literal[True],
        **options: Unpack[BatchOptions],
    ) -> tuple[mx.array, mx.array]: ...
    @overload
    def attend(
        self,
        layer: int,
        q: mx.array,
        *,
        window: int | None = None,
        return_lse: bool,
        **options: Unpack[BatchOptions],
    ) -> mx.array | tuple[mx.array, mx.array]: ...
    def attend(
        self,
        layer: int,
        q: mx.array,
        *,
        window: int | None = None,
        return_lse: bool = False,
        **options: Unpack[BatchOptions],
    ) -> mx.array | tuple[mx.array, mx.array]:
        """:func:`paged_attention` of the new tokens' queries, ``[T, H, D]``, over their sequences.

        A long prefix that neighbours in the batch share is read once for them all.

        Args:
            window: Narrows the layer's own window, if it has one.
            options: As in :func:`paged_attention`. The step supplies those that describe the
                batch, the cache and the plan. ``mask``, ``key_indices`` and ``cache_indirection``
                count positions from a sequence's first token, even if a window has freed it.
        """
        part = self._ready("BatchStep.attend", layer, q)
        given = _without_defaults("BatchStep.attend", dict(options))
        if part.deferred:
            part.flush()
        result: mx.array | tuple[mx.array, mx.array] = part.attend(
            layer, q, window, {**given, "return_lse": return_lse}
        )
        return result

    def index_scores(
        self, layer: int, q: mx.array, weights: mx.array, *, stream: Stream = None
    ) -> mx.array:
        """:func:`paged_index_scores` of the new queries, ``[T, H, D]``, after :meth:`write`.

        Column ``j`` is position ``j``, and is ``-inf`` too where the layer's window hides it.
        """
        part = self._ready("BatchStep.index_scores", layer, q)
        if part.deferred:
            part.flush()
        return part.index_scores(layer, q, weights, stream)

    def write_decode(self, layer: int, k: mx.array, v: mx.array | None) -> None:
        """:meth:`write` for a step of one token each, in MLX's layout: ``[S, Hkv, 1, D]``.

        :meth:`attend_decode` then writes and attends in one call, which saves time on the host.
        """
        part = self._part("BatchStep.write_decode", layer)
        # The write may be put off, and then it would be too late to refuse it.
        spec, rows = part.group.pools.specs[layer], self._rows
        start = len(rows.counts), spec.num_kv_heads, 1
        if not (
            rows.is_decode
            and isinstance(k, mx.array)
            and (k.shape, k.dtype) == ((*start, spec.head_dim), spec.dtype)
            and (
                v is None
                if spec.latent
                else isinstance(v, mx.array)
                and (v.shape, v.dtype) == ((*start, spec.value_dim), spec.dtype)
            )
        ):
            _refuse_decode(layer, spec, rows.counts, k, v)
        if part.fuses:
            part.deferred[layer] = k, v
        else:
            part.write_decode(layer, k, v)

    def attend_decode(
        self,
        layer: int,
        q: mx.array,
        *,
        scale: float | None = None,
        sinks: mx.array | None = None,
        window: int | None = None,
        softcap: float | None = None,
    ) -> mx.array:
        """:meth:`attend` after :meth:`write_decode`, from and to ``[S, H, 1, D]``."""
        part = self._ready("BatchStep.attend_decode", layer, q)
        options = {"scale": scale, "sinks": sinks, "softcap": softcap}
        if layer in part.deferred:
            out: mx.array = part.decode(layer, q, window, options)
            return out
        return mx.expand_dims(part.attend(layer, q.squeeze(2), window, options), 2)

    def evicts(self, layer: int) -> bool:
        """Whether the layer evicts, so that a token's slot says nothing of its position."""
        return self._part("BatchStep.evicts", layer).group.evicts

    def note_queries(
        self, layer: int, q: mx.array, *, scale: float | None = None, sinks: mx.array | None = None
    ) -> mx.array:
        """Lets eviction score with queries, ``[T, H, D]``, that do not go through :meth:`attend`.

        Attend with the result, which equals ``q``.
        """
        part = self._ready("BatchStep.note_queries", layer, q)
        return part.note_queries(layer, q, {"scale": scale, "sinks": sinks})

    def _flush(self) -> None:
        for part in self._groups:
            if part.deferred:
                part.flush()

    def _end(self) -> None:
        self._flush()
        self._groups, self._parts, self._has_ended = [], {}, True

    def _ready(self, operation: str, layer: int, q: mx.array) -> Part:
        part, total = self._part(operation, layer), self._rows.offsets[-1]
        if expect_array(operation, "q", q).shape[:1] != (total,):
            raise ValueError(
                f"[{operation}] q must have a row for each of the step's {total} tokens, but has "
                f"shape {q.shape}."
            )
        if layer not in part.deferred and layer not in part.results:
            raise ValueError(
                f"[{operation}] Layer {layer} has not been written in this step, so its new slots "
                "hold other tokens. Call write first."
            )
        return part

    def _part(self, operation: str, layer: int) -> Part:
        if layer in self._parts:
            return self._parts[layer]
        if self._has_ended:
            raise RuntimeError(
                f"[{operation}] This step has ended, and its blocks may have moved. Finish all "
                "layers of a step before the manager's next append, restore or shrink."
            )
        raise ValueError(
            f"[{operation}] layer must be 0 to {len(self._parts) - 1}, but is {layer!r}."
        )


def _refuse_decode(layer: int, spec: LayerSpec, counts: list[int], k: Any, v: Any) -> NoReturn:
    operation = "BatchStep.write_decode"
    if spec.latent and v is not None:
        raise ValueError(f"[{operation}] Layer {layer} is latent, so v must be None.")
    given = [expect_array(operation, "k", k)]
    if not spec.latent:
        given.append(expect_array(operation, "v", v))
    sizes = (spec.head_dim, spec.value_dim)[: len(given)]
    expected = tuple((len(counts), spec.num_kv_heads, 1, size) for size in sizes)
    raise ValueError(
        f"[{operation}] k and v must have the shapes {expected} in {spec.dtype}, in a step of one "
        f"token each, but have {tuple(rows.shape for rows in given)} in "
        f"{' and '.join(str(rows.dtype) for rows in given)}, in a step of {counts}."
    )


def _without_defaults(operation: str, options: Arguments) -> Arguments:
    """Refuses what a step does not take. An option at its default would only cost a fast path."""
    given = {}
    for name, value in options.items():
        if name not in OPTIONS:
            raise TypeError(f"[{operation}] There is no option {name}.")
        default = OPTIONS[name].default
        if type(value) is type(default) and value == default:
            continue
        if name not in _OPTIONS:
            if name == "plan":  # version 0.1.0 took one, and a step makes its own
                continue
            raise TypeError(
                f"[{operation}] A step takes no {name}. Its options are "
                f"{', '.join(supported_by('batch'))}."
            )
        given[name] = value
    return given
