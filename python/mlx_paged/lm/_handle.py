"""Putting a model on paged caches, and taking it off."""

import contextlib
import copy
import functools
import os
import warnings
import weakref
from typing import Any, Literal, overload

import mlx.core as mx
from mlx.nn.layers.base import Module

from .._base.errors import argument_error, detail_of
from .._base.options import FOUR_BITS, PoolDtype
from .._kv.eviction import Eviction
from .._kv.layer_spec import LayerSpec
from .._kv.manager import BlockManager
from . import _files, _hooks, _sharding
from ._cache import paged_leaves
from ._namespace import model_namespace
from ._rows import Installation
from ._survey import Survey, survey
from ._trees import leaves

# A draft model takes its tokens back after several steps, which may have moved its window on.
TRIM_MARGIN = 16

_installed: "weakref.WeakSet[Handle]" = weakref.WeakSet()


def install(
    model: Any,
    *,
    kv_cache_dtype: PoolDtype = "auto",
    block_size: int = 16,
    max_bytes: int | None = None,
    eviction: Eviction | None = None,
) -> "Handle":
    """Makes mlx-lm's own generators and server run ``model`` on paged caches.

    Layers that the kernels cannot serve keep mlx-lm's caches; see :attr:`Handle.stock_layers`.
    If the model is sharded by heads, every rank must make this call.

    Args:
        model: From ``mlx_lm.load``, in the type that it will run in.
        kv_cache_dtype: ``"auto"`` for the model's type, ``"int8"``, ``"fp8"``, ``"k8v4"`` or
            ``"int4"``. Latent and sparse attention take no 4 bits, and are best with ``"fp8"``.
        block_size: Tokens per block.
        max_bytes: The most that the paged layers and recurrent states may hold together. Past it,
            :class:`OutOfBlocksError` is raised. Default: as for :class:`BlockManager`.
        eviction: Holds each sequence to a budget of tokens. Default: all tokens stay.

    Example:
        >>> model, tokenizer = mlx_lm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> with lm.install(model, kv_cache_dtype="int8") as handle:
        ...     text = mlx_lm.generate(model, tokenizer, "Once upon a time", max_tokens=4)
        >>> handle.stock_layers  # every layer was paged
        {}
    """
    return install_with(
        model,
        "",
        kv_cache_dtype=kv_cache_dtype,
        block_size=block_size,
        max_bytes=max_bytes,
        eviction=eviction,
    )


DEFAULTS: dict[str, Any] = install.__kwdefaults__ or {}


def manager_options(**given: Any) -> dict[str, Any]:
    """Completes `install`'s options. A made-up layer shows those that no model could take."""
    options = {**DEFAULTS, **given, "trim_margin": TRIM_MARGIN}
    try:
        BlockManager([LayerSpec(1, 16, dtype=mx.float32)], **options)
    except (TypeError, ValueError) as error:
        raise argument_error("lm.install", detail_of(error), type(error)) from None
    return options


def install_with(model: Any, warning_prefix: str, **given: Any) -> "Handle":
    """Takes the options of `install`. The prefix tells apart the two models of an engine."""
    if not isinstance(model, Module) or not hasattr(model, "layers"):
        raise TypeError(
            f"[lm.install] model must be an mlx-lm model, but is {type(model).__name__}. It is the "
            "first of the two things that mlx_lm.load returns."
        )
    if _hooks.handle_of(model):
        raise ValueError("[lm.install] The model is installed already. Call uninstall first.")
    _sharding.refuse_pipeline(model)
    options = manager_options(**given)
    kv_cache_dtype, eviction = options["kv_cache_dtype"], options["eviction"]

    blank, evicts = _hooks.stock.make_prompt_cache(model), eviction is not None
    _hooks.attach(model)
    try:
        found = survey(model, blank, evicts)
        options["states"] = found.states
        if found.has_indexer and kv_cache_dtype in FOUR_BITS:
            detail = f"Sparse attention takes no kv_cache_dtype={kv_cache_dtype!r}. Use 'fp8'."
            raise argument_error("lm.install", detail)
        try:
            manager = _sharding.make_manager(model, list(found.specs.values()), options)
        except ValueError as error:  # a format that does not suit these layers
            raise argument_error("lm.install", detail_of(error)) from None
        handle = Handle(model, blank, found, manager, evicts)
        handle._manager_options = options
    finally:
        if not _installed:
            _hooks.detach(model)

    def warn(detail: str) -> None:
        warnings.warn(f"[lm.install] {warning_prefix}{detail}", stacklevel=4)

    if not found.specs:
        reasons = "; ".join(dict.fromkeys(found.reasons.values()))
        has_options = evicts or kv_cache_dtype != "auto"
        effect = ", so the options have no effect" if has_options else ""
        warn(f"No layer can be paged{effect}: {reasons}.")
    elif eviction and all(spec.window for spec in found.specs.values()):
        warn("Every paged layer has a window, so eviction has no effect.")
    if kv_cache_dtype == "int8" and handle._installation.has_rotary_latents:
        warn(
            "int8 gives a token's latent and its rotary dims one scale, so attention is "
            "inaccurate where either is much the larger. Use kv_cache_dtype='fp8'."
        )
    return handle


class Handle:
    """A model that runs on paged caches. :func:`install` makes it."""

    _manager_options: dict[str, Any]

    def __init__(
        self,
        model: Any,
        blank: list[Any],
        found: Survey,
        manager: BlockManager,
        evicts: bool = False,
    ) -> None:
        """@private Left out of the reference, since users call `install`."""
        # The model holds the handle. Without a cycle, dropping the model frees it at once.
        self._model = weakref.ref(model)
        self._blank, self._survey = blank, found
        self._layers = {leaf: layer for layer, leaf in enumerate(found.specs)}
        self._owners = [index for index, cache in enumerate(blank) for _ in leaves([cache])]
        fingerprint = functools.partial(_fingerprint, self._model)
        self._installation = Installation(
            manager,
            found.layouts,
            bool(found.reasons),
            fingerprint,
            evicts=evicts,
            has_indexer=found.has_indexer,
            handles_contents=found.handles_contents,
        )

        def make_cache() -> list[Any]:
            return self._adopt(copy.deepcopy(blank))

        make_cache.paged_handle = self  # type: ignore[attr-defined]
        # Python asks `__getstate__` what a copy of the model gets, which must be none of ours.
        added = {"make_cache": make_cache, "__getstate__": self._state_of_a_copy}
        self._replaced = {name: vars(model).get(name) for name in added}
        vars(model).update(added)
        _installed.add(self)

    @property
    def manager(self) -> BlockManager:
        """The block manager that holds all paged layers."""
        return self._installation.manager

    @property
    def used_bytes(self) -> int:
        """The blocks and recurrent states in use, a shared one counted once."""
        return self.manager.used_bytes

    @property
    def reserved_bytes(self) -> int:
        """What the pools hold, and the recurrent states."""
        return self.manager.reserved_bytes

    @property
    def namespace(self) -> str:
        """For a :class:`PrefixCache`. It changes with any weight, setting or adapter of the model.

        Each use reads all the weights, so keep the result.
        """
        return model_namespace(_alive(self._model))

    @property
    def paged_layers(self) -> list[int]:
        """The layers whose attention runs on paged caches."""
        return sorted({self._owners[leaf] for leaf in self._layers})

    @property
    def stock_layers(self) -> dict[int, str]:
        """The layers that keep one of mlx-lm's caches, each with the reason."""
        return {self._owners[leaf]: reason for leaf, reason in sorted(self._survey.reasons.items())}

    def save_prompt_cache(
        self,
        file_name: str | os.PathLike[str],
        cache: list[Any],
        metadata: dict[str, str] | None = None,
    ) -> None:
        """Writes one sequence's cache to a file that stock mlx-lm can load too."""
        _files.save(_hooks.stock.save_prompt_cache, file_name, cache, metadata)

    @overload
    def load_prompt_cache(
        self, file_name: str | os.PathLike[str], return_metadata: Literal[False] = False
    ) -> list[Any]: ...
    @overload
    def load_prompt_cache(
        self, file_name: str | os.PathLike[str], return_metadata: Literal[True]
    ) -> tuple[list[Any], dict[str, str]]: ...
    @overload
    def load_prompt_cache(
        self, file_name: str | os.PathLike[str], return_metadata: bool
    ) -> list[Any] | tuple[list[Any], dict[str, str]]: ...
    def load_prompt_cache(
        self, file_name: str | os.PathLike[str], return_metadata: bool = False
    ) -> list[Any] | tuple[list[Any], dict[str, str]]:
        """As mlx-lm's function of this name, but the cache is checked and paged.

        Raises:
            ValueError: If the file is damaged, or from another model.
        """
        caches, metadata = _files.load(file_name, self._installation)
        cache = self._adopt(caches, f"[load_prompt_cache] {os.fspath(file_name)}")
        return (cache, metadata) if return_metadata else cache

    def uninstall(self) -> None:
        """Gives the model its own caches back. Paged ones can still be saved, but not continued."""
        if not self._installation.is_installed:
            return
        self._installation.is_installed = False
        _installed.discard(self)
        if (model := self._model()) is not None:
            self._put_back(vars(model))
        if not _installed:
            _hooks.detach(model)
        # This evaluates what a pass left, whose failure must not hide the caller's own exception.
        with contextlib.suppress(RuntimeError):
            self.manager.shrink()

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *exception: object) -> None:
        self.uninstall()

    def _renew_manager(self, **changes: Any) -> None:
        """An empty manager takes the place of the present one, whose caches must not go on."""
        options = self._manager_options | changes
        layers = list(self.manager.layers)
        self._installation.manager = _sharding.make_manager(_alive(self._model), layers, options)

    def _put_back(self, attributes: dict[str, Any]) -> None:
        """Undoes what `install` did to the model's attributes."""
        for name, own in self._replaced.items():
            attributes.pop(name, None)
            if own is not None:
                attributes[name] = own

    def _state_of_a_copy(self) -> object:
        model = _alive(self._model)
        kind: Any = type(model)
        state = kind.__getstate__(model)
        if isinstance(state, dict):
            self._put_back(state := dict(state))
        return state

    def _adopt(self, caches: list[Any], subject: str = "[mlx_paged.lm] The cache") -> list[Any]:
        """A paged cache with the tokens of `caches`, which may be mlx-lm's own."""
        if paged := paged_leaves(caches):
            if paged[0].rows.installation is not self._installation:
                raise ValueError(f"{subject} is from another model, or from before uninstall.")
            return caches
        try:
            return _files.from_stock(self._installation, self._layers, self._blank, caches)
        except ValueError as error:
            detail = detail_of(error).rstrip(".")
            raise ValueError(
                f"{subject} does not fit this model: {detail[0].lower()}{detail[1:]}."
            ) from None


def _fingerprint(model: "weakref.ref[Any]") -> str:
    return _files.fingerprint(_alive(model))


def _alive(model: "weakref.ref[Any]") -> Any:
    if (alive := model()) is None:
        raise RuntimeError("[mlx_paged.lm] The model no longer exists.")
    return alive
