"""A job that mlx-lm serves by itself: one with a seed, a draft model or images."""

from typing import Any

from ..lm._trees import leaves
from .engine import Cache, Engine, Match
from .jobs import Job


class _CancelledError(Exception):
    pass


class Unbatched:
    """Stands for both the reply queue and the prompt cache in mlx-lm's `_serve_single`."""

    def __init__(self, job: Job, match: Match, engine: Engine) -> None:
        self._job, self._match, self._engine = job, match, engine
        self.failure: str | None = None

    def put(self, reply: Any) -> None:
        if isinstance(reply, _CancelledError):
            return
        if isinstance(reply, Exception):
            self.failure = f"{type(reply).__name__}: {reply}"
        elif self._job.is_cancelled:
            raise _CancelledError  # mlx-lm itself would read the rest of the prompt first
        else:
            self._job.replies.put(reply)

    def fetch_nearest_cache(self, model: object, tokens: list[int]) -> tuple[Any, list[int]]:
        return self._match.cache, tokens[self._match.length :]

    def insert_cache(self, model: object, tokens: list[int], cache: Cache) -> None:
        if self._engine.draft_model is not None:
            # Speculation leaves each model's cache a few tokens before or past the reply's end.
            layers = list(leaves(cache))
            if not all(layer.is_trimmable() for layer in layers):
                return
            tokens = tokens[: min(layer.offset for layer in layers)]
            for layer, excess in [(layer, layer.offset - len(tokens)) for layer in layers]:
                layer.trim(excess)
        self._engine.keep(tokens, cache)
