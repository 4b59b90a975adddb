"""Several continuations of one prompt, on forks that share its blocks."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.generate import wired_limit
from mlx_lm.sample_utils import make_sampler

from .._base.checks import expect_count
from ._engine import Completion, Engine, PromptTooLongError
from ._engine.intake import encode
from ._engine.paged_model import learned_positions
from ._hooks import handle_of

Progress = Callable[[int, int], None]


class _Path(NamedTuple):
    tokens: list[int]
    logprob: float

    def then(self, token: int, logprob: float) -> "_Path":
        return _Path([*self.tokens, token], self.logprob + logprob)

    def complete(self, tokenizer: Any) -> Completion:
        has_stopped = bool(self.tokens) and self.tokens[-1] in tokenizer.eos_token_ids
        tokens = self.tokens[:-1] if has_stopped else self.tokens
        reason = "stop" if has_stopped else "length"
        return Completion(tokenizer.decode(tokens), tokens, self.logprob, reason)


class _Progress:
    """Reports the start of each chunk and then the total, once, though all samples pass them."""

    def __init__(self, callback: Progress | None, total: int) -> None:
        self._callback, self._total, self._done = callback, total, -1

    def report(self, done: int) -> None:
        # The chunks end one token short of the total, since the first decode reads that one.
        if self._callback and done > self._done and done != self._total - 1:
            self._done = done
            self._callback(done, self._total)


class _Forks:
    """A batch that starts as one prompt. `logprobs` is `[rows, vocabulary]`, for the next token."""

    def __init__(
        self, model: Any, prompt: list[int], chunk: int, progress: Progress | None
    ) -> None:
        self._model = model
        self._cache = [layer.merge([layer]) for layer in model.make_cache()]
        for begin in range(0, len(prompt) - 1, chunk):
            if progress:
                progress(begin, len(prompt))
            model(mx.array([prompt[:-1][begin : begin + chunk]]), cache=self._cache)
            mx.eval([layer.state for layer in self._cache])
        self.advance([0], prompt[-1:])
        mx.eval(self.logprobs)
        if progress:
            progress(len(prompt), len(prompt))

    def advance(self, parents: list[int], tokens: list[int]) -> None:
        """Row `i` becomes row `parents[i]` followed by `tokens[i]`."""
        for layer in self._cache:
            layer.filter(parents)
        logits = self._model(mx.array(tokens)[:, None], cache=self._cache)[:, -1].astype(mx.float32)
        self.logprobs: mx.array = logits - mx.logsumexp(logits, axis=-1, keepdims=True)


def _checked_prompt(operation: str, model: Any, tokenizer: Any, prompt: Any, **counts: int) -> Any:
    if not handle_of(model):
        raise ValueError(f"[{operation}] The model is not paged. Call lm.install(model) first.")
    for name, value in counts.items():
        expect_count(operation, name, value, least=1)
    if isinstance(prompt, str):
        prompt = encode(tokenizer, prompt)
    tokens = prompt.tolist() if hasattr(prompt, "tolist") else list(prompt)
    if not tokens or not all(isinstance(token, int) for token in tokens):
        raise ValueError(f"[{operation}] prompt must be a text or a list of tokens, and not empty.")
    return tokens


def generate_samples(
    model: Any,
    tokenizer: Any,
    prompt: str | Sequence[int],
    num_samples: int,
    *,
    max_tokens: int = 256,
    sampler: Callable[[mx.array], mx.array] | None = None,
    prefill_step_size: int = 2048,
    prompt_progress_callback: Progress | None = None,
) -> list[Completion]:
    """Draws ``num_samples`` continuations. The prompt is computed and stored once.

    Args:
        model: One that :func:`install` has paged.
        sampler: From ``mlx_lm.sample_utils.make_sampler``. Default: temperature 1.
        prompt_progress_callback: Takes the prompt tokens done, and their total.

    Example:
        >>> model, tokenizer = mlx_lm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> with lm.install(model):
        ...     samples = lm.generate_samples(model, tokenizer, "Once upon a time", 3, max_tokens=4)
        >>> len(samples)
        3
    """
    counts = {"max_tokens": max_tokens, "prefill_step_size": prefill_step_size}
    tokens = _checked_prompt(
        "lm.generate_samples", model, tokenizer, prompt, num_samples=num_samples, **counts
    )
    paths = [_Path([], 0.0)] * num_samples
    progress = _Progress(prompt_progress_callback, len(tokens))
    limits = {"max_running": num_samples, "prefill_step_size": prefill_step_size}
    with Engine(model, None, max_prefixes=0, warm_up=False, **limits) as engine, wired_limit(model):  # type: ignore[arg-type]
        try:
            engine.add(
                tokens,
                n=num_samples,
                max_tokens=max_tokens,
                sampler=sampler or make_sampler(temp=1.0),
                stop_tokens=[token for token in tokenizer.eos_token_ids if token is not None],
            )
        except PromptTooLongError:
            _expect_room(engine, len(tokens))
            raise
        while engine.has_work:
            for update in engine.step():
                if update.error:
                    raise update.error
                progress.report(update.prompt_read)
                for token, logprob in zip(update.tokens, update.logprobs, strict=True):
                    paths[update.index] = paths[update.index].then(token, logprob)
                count = len(paths[update.index].tokens)
                if update.finish_reason == "length" and count < max_tokens:
                    _expect_room(engine, len(tokens) + count)
    return [path.complete(tokenizer) for path in paths]


def _expect_room(engine: Engine, length: int) -> None:
    """Where the budget stops a sample, callers expect the manager's own error."""
    engine.manager.check_append([engine.manager.new_sequence()], length)


def beam_search(
    model: Any,
    tokenizer: Any,
    prompt: str | Sequence[int],
    num_beams: int,
    *,
    max_tokens: int = 256,
    length_penalty: float = 1.0,
    prefill_step_size: int = 2048,
    prompt_progress_callback: Progress | None = None,
) -> list[Completion]:
    """Returns the ``num_beams`` best continuations that the search finds, best first.

    They are ranked by ``logprob / length ** length_penalty``, the stop token counted. The search
    ends when that many have stopped and no running beam, at its present length, ranks above them.

    Args:
        model: One that :func:`install` has paged.
        prompt_progress_callback: Takes the prompt tokens done, and their total.

    Example:
        >>> model, tokenizer = mlx_lm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> with lm.install(model):
        ...     beams = lm.beam_search(model, tokenizer, "Once upon a time", 3, max_tokens=4)
        >>> len(beams)
        3
    """
    operation = "lm.beam_search"
    counts = {"max_tokens": max_tokens, "prefill_step_size": prefill_step_size}
    tokens = _checked_prompt(operation, model, tokenizer, prompt, num_beams=num_beams, **counts)
    if positions := learned_positions(model):
        if len(tokens) > positions:
            raise ValueError(
                f"[{operation}] The prompt has {len(tokens):,} tokens, but the model has only "
                f"{positions:,} positions."
            )
        max_tokens = min(max_tokens, positions + 1 - len(tokens))
    if not math.isfinite(length_penalty):
        raise ValueError(f"[{operation}] length_penalty must be finite, but is {length_penalty}.")

    def score(path: _Path) -> float:
        return path.logprob / math.pow(len(path.tokens), length_penalty)

    def best(paths: list[_Path]) -> list[_Path]:
        return sorted(paths, key=score, reverse=True)[:num_beams]

    beams = [_Path([], 0.0)]
    finished: list[_Path] = []
    with wired_limit(model):
        forks = _Forks(model, tokens, prefill_step_size, prompt_progress_callback)
        for length in range(1, max_tokens + 1):
            stopped, parents, beams = _extend_beams(
                beams, forks.logprobs, num_beams, tokenizer.eos_token_ids
            )
            finished = best(finished + stopped + (beams if length == max_tokens else []))
            if length == max_tokens or not beams:
                break
            if len(finished) == num_beams and score(beams[0]) <= score(finished[-1]):
                break
            forks.advance(parents, [beam.tokens[-1] for beam in beams])
    return [path.complete(tokenizer) for path in finished]


def _extend_beams(
    beams: list[_Path], logprobs: mx.array, width: int, stops: Any
) -> tuple[list[_Path], list[int], list[_Path]]:
    """The paths that stop among the best `width`; and the best that go on, with their parents."""
    vocabulary = logprobs.shape[1]
    totals = (logprobs + mx.array([beam.logprob for beam in beams])[:, None]).reshape(-1)
    # Enough that `width` go on even if every stop token of every beam is among them.
    count = min(width + len(stops) * len(beams), totals.size)
    places = mx.argpartition(-totals, count - 1)[:count]
    candidates = zip(_list(totals[places]), _list(places), strict=True)

    stopped: list[_Path] = []
    parents: list[int] = []
    going: list[_Path] = []
    for rank, (total, place) in enumerate(sorted(candidates, key=lambda c: (-c[0], c[1]))):
        parent, token = divmod(place, vocabulary)
        path = _Path([*beams[parent].tokens, token], total)
        if token in stops:
            if rank < width:
                stopped.append(path)
        elif len(going) < width:
            parents.append(parent)
            going.append(path)
    return stopped, parents, going


def _list(values: mx.array) -> Any:
    return values.tolist()
