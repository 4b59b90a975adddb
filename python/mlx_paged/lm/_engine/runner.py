"""Forward passes of a paged model over any set of its sequences."""

import copy
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache

from ..._kv.sequence import PagedSequence
from .. import _sharding
from .._cache import PagedCache, paged_leaves
from .._handle import Handle
from .._rows import SequenceRows
from .._survey import takes_batches
from .._trees import leaves, map_leaves
from . import compiled

# Models that take a row's position from the shape of its keys, so a batch runs, but is wrong.
_WRONG_IN_A_BATCH = frozenset({"mlx_lm.models.afm7"})


class _Batch:
    """The caches that are not paged, of sequences that last ran together."""

    def __init__(self, stock: list[Any], size: int) -> None:
        self.stock, self.size = stock, size

    def shapes(self) -> Hashable:
        """A new sequence has no states yet, and a short one may have shorter states."""
        states = (state for leaf in self.stock for state in leaf.cache)
        return tuple(None if s is None else (s.shape[1:], s.dtype) for s in states)


class Context:
    """All that a model remembers of one sequence: its blocks, and a row of the other caches."""

    def __init__(self, sequence: PagedSequence, stock: list[Any]) -> None:
        self.sequence, self.batch, self.row = sequence, _Batch(stock, 1), 0

    def __len__(self) -> int:
        return len(self.sequence)

    def stock(self) -> list[Any]:
        """Its own copy of the caches that are not paged. The arrays are shared, not copied."""
        return _joined([self])

    @property
    def max_trim(self) -> int:
        return 0 if self.batch.stock else self.sequence.max_trim

    def fork(self, length: int) -> "Context":
        """`length` must be within `max_trim` of its own."""
        twin = Context(self.sequence.fork(), self.stock())
        twin.sequence.trim(len(self) - length)
        return twin

    def roll_back(self, length: int, stock: list[Any]) -> None:
        """`stock` is what `stock()` gave at that length."""
        self.sequence.trim(len(self) - length, kv_only=True)
        if stock:
            self.batch, self.row = _Batch(stock, 1), 0

    def free(self) -> None:
        self.sequence.free()
        self.batch = _Batch([], 1)


class _Caller:
    """Calls the model with a list of caches that is made of the given ones."""

    def __init__(self, model: Any, blank: list[Any]) -> None:
        self._model, self._blank, self.paged = model, blank, paged_leaves(blank)

    def __call__(
        self, rows: SequenceRows, stock: list[Any], tokens: mx.array, **extra: Any
    ) -> mx.array:
        for layer in self.paged:
            layer.rows = rows
        cache, others = self._blank, iter(stock)
        if stock:
            cache = map_leaves(cache, lambda _, c: c if isinstance(c, PagedCache) else next(others))
        logits: mx.array = self._model(tokens, cache=cache, **extra)
        return logits


class Runner:
    """Recurrent states stay batched from pass to pass, and are regrouped when members change.

    Attributes:
        is_all_paged: Whether rows can be padded and trimmed, each by its own amount.
        can_always_trim: Whether a context can also go back by any number of tokens.
        can_batch: Whether one pass can take several sequences.
        compiled: The model's traces, where it can have any.
    """

    def __init__(
        self, model: Any, handle: Handle, layer_type: type[PagedCache] = PagedCache
    ) -> None:
        self.model, self.manager = model, handle.manager
        self._installation = handle._installation
        blank = map_leaves(
            model.make_cache(),
            lambda _, c: layer_type(c.rows, c.layer) if isinstance(c, PagedCache) else c,
        )
        self._call = _Caller(model, blank)
        self._paged = self._call.paged
        self._stock = [leaf for leaf in leaves(blank) if not isinstance(leaf, PagedCache)]
        self.is_all_paged = not self._stock
        forgets = self._installation.evicts or any(layer.window for layer in self.manager.layers)
        self.can_always_trim = self.is_all_paged and not forgets
        # mlx-lm's own batches of keys and values are padded, which is what the engine avoids.
        self.can_batch = (
            all(isinstance(leaf, ArraysCache) for leaf in self._stock)
            and type(model).__module__ not in _WRONG_IN_A_BATCH
            and takes_batches(model, handle._blank, handle._survey)
        )
        self.compiled: compiled.CompiledModel | None = None
        # Ranks must all make the same calls, which one that fails to trace would not.
        if self.can_batch and self._paged and compiled.pays() and not _sharding.group_of(model):
            self.compiled = compiled.CompiledModel(self._installation, self._call, self._stock)

    def blank_stock(self) -> list[Any]:
        return list(map(_copied, self._stock))

    def new_context(self) -> Context:
        return Context(self.manager.new_sequence(), self.blank_stock())

    def kinds(self, contexts: Sequence[Context]) -> list[Hashable]:
        """Contexts of the same kind can share a pass."""
        if not self.can_batch:
            return list(range(len(contexts)))
        batches = {context.batch for context in contexts}
        if self.is_all_paged or len(batches) == 1:
            return [None] * len(contexts)
        shapes = {batch: batch.shapes() for batch in batches}
        return [shapes[context.batch] for context in contexts]

    def forward(
        self,
        contexts: Sequence[Context],
        tokens: mx.array,
        counts: list[int] | None = None,
        embeddings: mx.array | None = None,
    ) -> mx.array:
        """The logits of `tokens`, `[contexts, width]`, where `counts` of each row are real."""
        sequences = [context.sequence for context in contexts]
        stock = [] if self.is_all_paged else self._stock_of(contexts)
        is_decode = tokens.shape[1] == 1 and counts is None and embeddings is None
        if is_decode and self.compiled and self.compiled.is_due(sequences):
            return self.compiled.decode(sequences, stock, tokens)
        rows = SequenceRows(self._installation, sequences, is_batch=len(contexts) > 1)
        rows.expect_padding(counts)
        if not self._paged:
            self.manager.append(sequences, tokens.shape[1])
        extra = {} if embeddings is None else {"input_embeddings": embeddings}
        return self._call(rows, stock, tokens, **extra)

    def read_chunk(
        self, contexts: Sequence[Context], tokens: mx.array, embeddings: mx.array | None = None
    ) -> None:
        """Adds `tokens` to the caches, without their logits, and leaves no activations behind."""
        self.forward(contexts, tokens, embeddings=embeddings)
        mx.eval(self.writes(), [leaf.state for leaf in contexts[0].batch.stock])
        # MLX frees a GPU's temporaries on another thread, after `mx.eval` has returned. On a busy
        # host the next chunk would get ahead of that, and the budget leaves room for only one.
        # The long wait stays in `mx.eval`, since this call holds the GIL in MLX 0.32.2.
        mx.synchronize()

    def writes(self) -> list[list[mx.array]]:
        return [layer.pending_writes() for layer in self._paged]

    def _stock_of(self, contexts: Sequence[Context]) -> list[Any]:
        batch = contexts[0].batch
        if batch.size != len(contexts) or any(
            context.batch is not batch or context.row != row for row, context in enumerate(contexts)
        ):
            batch = _Batch(_joined(contexts), len(contexts))
            for row, context in enumerate(contexts):
                context.batch, context.row = batch, row
        return batch.stock


def _joined(contexts: Sequence[Context]) -> list[Any]:
    """New stock caches, with a row for each context."""
    first = contexts[0].batch
    joined = list(map(_copied, first.stock))
    if len(contexts) == first.size == 1 or not joined:
        return joined
    # Neighbours from the same batch are taken together, so few operations are needed.
    runs = []
    for batch, members in itertools.groupby(contexts, lambda context: context.batch):
        rows = [context.row for context in members]
        runs.append((batch, None if rows == list(range(batch.size)) else mx.array(rows)))
    for number, leaf in enumerate(joined):
        for slot in [slot for slot, state in enumerate(leaf.cache) if state is not None]:
            states = [(batch.stock[number].cache[slot], rows) for batch, rows in runs]
            leaf.cache[slot] = mx.concatenate(
                [s if rows is None else s[rows] for s, rows in states]
            )
    return joined


def _copied(leaf: Any) -> Any:
    if not isinstance(leaf, ArraysCache):
        return copy.deepcopy(leaf)
    twin = copy.copy(leaf)  # a deep copy takes ten times as long
    twin.cache = list(map(copy.copy, leaf.cache))
    return twin
