"""A model with its tokenizer and its engine."""

import contextlib
import gc
from http import HTTPStatus
from typing import Any

import jinja2
import mlx.core as mx
from mlx_lm import processors, utils

from ... import lm
from ..._base import device
from ...lm._loading import apply_adapter, loading
from ..errors import RequestError, log
from ..query import Json
from ..replies.dialect import Dialect
from ..settings import Settings
from . import images
from .catalog import Source


class LoadedModel:
    """Make, start and close it on one thread. Any thread may use it in between.

    Making it checks the files but reads no weights, so the model that it replaces can stay
    until that has succeeded.
    """

    dialect: Dialect

    def __init__(
        self, source: Source, settings: Settings, group: mx.distributed.Group | None = None
    ) -> None:
        self.source, self._settings = source, settings
        self._engine: lm.Engine | None = None
        tokenizer_config: Json = {"trust_remote_code": settings.trust_remote_code}
        if settings.chat_template:
            tokenizer_config["chat_template"] = settings.chat_template
        options = {
            "tokenizer_config": tokenizer_config,
            "trust_remote_code": settings.trust_remote_code,
            "return_config": True,
        }
        if group is not None and source.adapter:
            raise ValueError("mlx-lm cannot shard a model with an adapter; fuse them first.")
        with loading("model", source.model):
            if group is None:
                loaded = utils.load(str(source.model), lazy=True, **options)
            else:
                loaded = utils.sharded_load(str(source.model), tensor_group=group, **options)
            self._model, self._tokenizer, config = loaded
            self.processor = processors.load_processor(self._model, config)
        apply_adapter(self._model, source.adapter)
        self._draft_model = None
        if source.draft_model:
            with loading("draft model", source.draft_model):
                self._draft_model, _ = utils.load_model(
                    source.draft_model, lazy=True, trust_remote_code=settings.trust_remote_code
                )
        text_config = config.get("text_config") or config
        self.context_length: int | None = text_config.get("max_position_embeddings")

    def start(self) -> None:
        wait = ", and compiling its kernels. The first time, that can take minutes."
        log.info("Loading %s%s", self.source.model, wait if device.runs_kernels() else "")
        options = dict(self._settings.engine_options)
        with loading("model", self.source.model):
            mx.eval(self._model.parameters())
        if self._draft_model is not None:
            with loading("draft model", self.source.draft_model):
                mx.eval(self._draft_model.parameters())
            options.update(draft_model=self._draft_model, speculate=None)
        # A tokenizer's first call may change its settings, which is not safe beside other calls.
        self._tokenizer.encode("")
        self._engine = lm.Engine(self._model, self._tokenizer, **options)
        self.dialect = Dialect(self._tokenizer, self._engine.vocabulary)
        self._warn_of_limits()

    @property
    def engine(self) -> lm.Engine:
        if (engine := self._engine) is None:
            raise RequestError("The model was unloaded; try again.", HTTPStatus.SERVICE_UNAVAILABLE)
        return engine

    def image_options(
        self, tokens: list[int], files: list[bytes], pixel_values: list[mx.array]
    ) -> Json:
        """The engine's options for a prompt with images."""
        image_token = self._tokenizer.convert_tokens_to_ids(self.processor.image_token)
        return images.engine_options(tokens, image_token, files, pixel_values, self._embed)

    def close(self) -> None:
        """Frees the weights, even while a reply that is still being sent refers to this."""
        try:
            if self._engine:
                self._engine.close()
        finally:
            self._engine = self._model = self._draft_model = None
            gc.collect()
            mx.clear_cache()

    def _warn_of_limits(self) -> None:
        engine = self.engine
        if layers := engine.handle.stock_layers:
            log.warning("%d layers keep mlx-lm's caches.", len(layers))
        if engine.max_prompt_length == 0:
            log.warning(
                f"No prompt can fit: --kv-cache-bytes is {engine.manager.max_bytes:,} bytes, but "
                f"one token needs {engine.manager.max_growth(0, 1, 1):,}."
            )
        if self._settings.chat_template:
            with contextlib.suppress(Exception):  # a sound template may refuse this message
                try:
                    message = {"role": "user", "content": ""}
                    self._tokenizer.apply_chat_template([message], tokenize=False)
                except jinja2.TemplateSyntaxError as error:
                    log.warning("Chats will fail, since --chat-template is not valid: %s", error)

    def _embed(self, *args: Any, **kwargs: Any) -> mx.array:
        return self._model.embed_inputs(*args, **kwargs)  # type: ignore[no-any-return]
