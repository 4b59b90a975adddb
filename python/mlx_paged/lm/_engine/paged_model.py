"""A model as an engine holds it: paged, with a budget and a prefix cache."""

import copy
import os
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module

from ..._base.errors import argument_error, detail_of
from ..._kv.prefixes import PrefixCache
from .._handle import install_with
from .._hooks import handle_of
from .checkpoints import Checkpoints
from .options import OPERATION
from .runner import Runner

# Idle prefixes make an engine's pools grow all the time, and each growth stalls every stream.
_MIN_GROWTH = 4096

_INHERITED = ("kv_cache_dtype", "block_size", "eviction")


class PagedModel:
    """A shallow copy is installed, so the caller's model stays as it is and shares its weights.

    A model that is installed already keeps its manager, unless there are `options` for another.
    That one takes the rest of its options from the first.
    """

    checkpoints: Checkpoints

    def __init__(self, name: str, model: Any, options: dict[str, Any]) -> None:
        if not isinstance(model, Module):
            detail = f"{name} must be a model from mlx_lm.load, but is {type(model).__name__}."
            raise argument_error(OPERATION, detail, TypeError)
        installed = handle_of(model)
        self.is_borrowed = bool(installed) and not options
        if installed:
            options = {name: installed._manager_options[name] for name in _INHERITED} | options
        self._model: Any = model if self.is_borrowed else copy.copy(model)
        whose = "" if name == "model" else f"In the {name.replace('_', ' ')}: "
        try:
            self.handle = handle_of(self._model) or install_with(self._model, whose, **options)
        except (TypeError, ValueError) as error:
            raise argument_error(OPERATION, whose + detail_of(error), type(error)) from None
        self.options = self.handle._manager_options
        self._prefixes: PrefixCache | None = None
        self.vocabulary: int = self._model(mx.zeros((1, 1), mx.int32)).shape[-1]  # never evaluated
        self.positions = learned_positions(model)
        self.runner = Runner(self._model, self.handle)

    def set_budget(self, max_bytes: int | None) -> None:
        """It takes a new manager, so nothing that ran before counts."""
        if not self.is_borrowed:
            self.handle._renew_manager(max_bytes=max_bytes, min_growth=_MIN_GROWTH)
            self.runner = Runner(self._model, self.handle)

    def open_prefixes(
        self, directory: str | os.PathLike[str] | None, max_disk_bytes: int | None, most: int | None
    ) -> None:
        namespace = "" if directory is None else self.handle.namespace
        try:
            self._prefixes = PrefixCache(
                self.handle.manager,
                directory=directory,
                max_disk_bytes=max_disk_bytes,
                namespace=namespace,
                max_prefixes=most,
            )
        except OSError as error:
            detail = f"cache_dir cannot be opened: {error}"
            raise argument_error(OPERATION, detail, type(error)) from error
        is_on = most != 0 or directory is not None
        self.checkpoints = Checkpoints(self.runner, self._prefixes, is_on)

    def close(self) -> None:
        if self._prefixes:
            self._prefixes.close()
        if not self.is_borrowed:
            self.handle.uninstall()


def learned_positions(model: Any) -> int | None:
    """The length of the model's table of position embeddings. MLX would read past its end."""
    tables = (part for path, part in model.named_modules() if path.split(".")[-1] == "wpe")
    return min((len(table.weight) for table in tables), default=None)
