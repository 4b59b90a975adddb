"""Answers prompts with an mlx-lm model, on paged caches."""

import argparse
import codecs
import contextlib
import math
import signal
import sys
import time
from collections.abc import Generator, Iterator
from typing import Any, Literal

from .._base import signals
from .._base.sizes import readable_size
from .._kv.budget import OutOfBlocksError
from .engine_flags import (
    add_engine_flags,
    at_least,
    check_engine_flags,
    engine_options,
    number_up_to,
)
from .messages import flag_of, report, reporting_warnings

# Prompt tokens per forward pass, and so between two reports of progress.
_CHUNK = 512

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "seed")
_NOT_FOR_BEAMS = (*_SAMPLING, "cache_dir", "cache_dir_bytes", "speculate", "draft_model")


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a folder, or a Hugging Face repository")
    parser.add_argument(
        "--prompt",
        required=True,
        action="append",
        help="repeat it for a batch; - reads standard input",
    )
    parser.add_argument("--system-prompt", help="comes before each prompt; - as for --prompt")
    parser.add_argument("--max-tokens", type=at_least(1), default=256, help="default: %(default)s")
    parser.add_argument("--beams", type=at_least(1), default=1, help="default: no beam search")
    sampling = parser.add_argument_group("sampling")
    sampling.add_argument(
        "--temperature", "--temp", type=number_up_to(math.inf), help="default: 0, which is greedy"
    )
    sampling.add_argument(
        "--top-p", type=number_up_to(1), help="keep the likeliest tokens up to this mass"
    )
    sampling.add_argument("--top-k", type=at_least(0), help="keep so many of the likeliest")
    sampling.add_argument(
        "--min-p", type=number_up_to(1), help="keep those this likely, relative to the best"
    )
    sampling.add_argument("--seed", type=int, help="the same one gives the same replies")
    add_engine_flags(parser)
    parser.set_defaults(run=run, prefill_step_size=_CHUNK)


def run(arguments: argparse.Namespace) -> int:
    try:
        with reporting_warnings(arguments, "mlx-paged generate: warning: %(message)s"):
            _generate(arguments)
    except BrokenPipeError:  # an OSError, but no fault
        raise
    except (ImportError, OSError, OutOfBlocksError, ValueError) as error:
        report("generate", error, arguments)
        return 1
    return 0


def _generate(arguments: argparse.Namespace) -> None:
    from .. import lm  # noqa: F401  mlx-lm is an extra, and this says so if it is missing

    for name in _NOT_FOR_BEAMS if arguments.beams > 1 else ():
        if getattr(arguments, name) is not None:
            raise ValueError(f"{flag_of(name)} cannot be used with --beams.")
    check_engine_flags(arguments)
    system, *texts = _read_prompts([arguments.system_prompt or "", *arguments.prompt])
    model, tokenizer = _load("model", arguments.model, arguments.adapter_path)
    prompts = [_encode(tokenizer, system, text) for text in texts]
    meter = _Meter(sum(map(len, prompts)))
    answer = _search if arguments.beams > 1 else _stream
    with contextlib.closing(answer(model, tokenizer, prompts, arguments, meter)) as pieces:
        for piece in _in_order(pieces, len(prompts)):
            meter.end_progress()
            print(piece, end="", flush=True)
    print(meter.summary(), file=sys.stderr)


def _read_prompts(given: list[str]) -> list[str]:
    """The first is the system prompt, which may be empty."""
    piped = ""
    if "-" in given:
        data = sys.stdin.buffer.read()
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            piped = data.decode("utf-16" if is_wide else "utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError as error:
            raise ValueError(f"Standard input must be UTF-8 text: {error}.") from None
    texts = [piped if text == "-" else text for text in given]
    for number, text in enumerate(texts[1:], 1):
        if not text.strip():
            raise ValueError(f"Prompt {number} is empty.")
    return texts


def _load(role: Literal["model", "draft model"], name: str, adapter_path: str | None = None) -> Any:
    import mlx_lm

    from ..lm import _loading

    adapter = _loading.adapter_folder(adapter_path)
    with _loading.loading(role, name):
        model, tokenizer = mlx_lm.load(str(_loading.local_folder(name) or _loading.download(name)))
    _loading.apply_adapter(model, adapter)
    return model, tokenizer


def _encode(tokenizer: Any, system: str, text: str) -> Any:
    if not tokenizer.has_chat_template:
        return tokenizer.encode(f"{system}\n\n{text}" if system else text)
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": text})
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    except Exception as error:  # as from one that takes no system prompt
        raise ValueError(f"The model's chat template refuses the prompt: {error}") from error


class _Meter:
    """Counts tokens and seconds, and shows how far a long prompt has come."""

    def __init__(self, prompt_tokens: int) -> None:
        self._prompt_tokens = prompt_tokens
        self.start_progress()
        self.generated_tokens = self.cached_tokens = 0
        self.prompt_seconds = self.generation_seconds = 0.0
        self.remarks: list[str] = []

    def start_progress(self) -> None:
        self._shows_progress = self._prompt_tokens > _CHUNK

    def show_progress(self, done: int) -> None:
        if self._shows_progress:
            end = "\r" if sys.stderr.isatty() else "\n"
            print(f"Prompt: {done} of {self._prompt_tokens} tokens", end=end, file=sys.stderr)

    def end_progress(self) -> None:
        """Once a reply is on the screen, progress would be written into it."""
        if self._shows_progress and sys.stderr.isatty():
            print("\033[K", end="", file=sys.stderr, flush=True)
        self._shows_progress = False

    def summary(self) -> str:
        def rate(tokens: int, seconds: float) -> str:
            return f"{tokens} tokens" + (f" at {tokens / seconds:.1f}/s" if seconds > 0 else "")

        prompt = rate(self._prompt_tokens - self.cached_tokens, self.prompt_seconds)
        cached = f", after {self.cached_tokens} cached" if self.cached_tokens else ""
        generated = rate(self.generated_tokens, self.generation_seconds)
        return "; ".join([f"Prompt {prompt}{cached}", f"generated {generated}", *self.remarks])

    def note_cache(self, handle: Any) -> None:
        cache = f"cache {readable_size(handle.manager.peak_used_bytes)} at most"
        if handle.stock_layers:
            count = len(handle.stock_layers)
            cache += f", and {count} layer{'s' * (count > 1)} on mlx-lm's own"
        self.remarks.insert(0, cache)


# A prompt's number, more of its reply, and whether that is the end of it.
_Piece = tuple[int, str, bool]


def _stream(
    model: Any, tokenizer: Any, prompts: list[Any], arguments: argparse.Namespace, meter: _Meter
) -> Generator[_Piece, None, None]:
    from mlx_lm.generate import wired_limit

    from .. import lm

    draft_model = _load("draft model", arguments.draft_model)[0] if arguments.draft_model else None
    options = {name: getattr(arguments, name) for name in ("max_tokens", *_SAMPLING)}
    engine = lm.Engine(
        model,
        tokenizer,
        draft_model=draft_model,
        max_prefixes=len(prompts) if arguments.cache_dir else 0,  # no later prompt will come
        warm_up=False,
        **engine_options(arguments),
    )
    # The engine closes before a signal takes effect, so that its prefixes reach the disk.
    with _deferred_signals() as signals, engine, wired_limit(model):
        numbers = {engine.add(prompt, **options): n for n, prompt in enumerate(prompts)}
        done, lengths = [0] * len(prompts), [0] * len(prompts)
        started = time.perf_counter()
        while engine.has_work and not signals:
            updates, before = engine.step(), sum(done)
            for update in updates:
                done[numbers[update.request]] = update.prompt_read
            if sum(done) > before:
                meter.show_progress(sum(done))
            for update in (update for update in updates if update.tokens or update.finish_reason):
                number = numbers[update.request]
                if update.error:
                    raise ValueError(f"Reply {number + 1} failed: {update.error}")
                meter.generated_tokens += len(update.tokens)
                lengths[number] += len(update.tokens)
                if update.finish_reason == "length" and lengths[number] < arguments.max_tokens:
                    cause = "the cache's budget or the model's positions ran out"
                    meter.remarks.append(f"reply {number + 1} was cut short: {cause}")
                yield number, update.text, bool(update.finish_reason)
        stats = engine.stats
        meter.cached_tokens, meter.prompt_seconds = stats.cached_tokens, stats.prompt_seconds
        meter.generation_seconds = time.perf_counter() - started - stats.prompt_seconds
        meter.note_cache(engine.handle)
        if stats.drafted_tokens:
            meter.remarks.append(
                f"{stats.accepted_tokens} of {stats.drafted_tokens} drafts accepted"
            )


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """The first Ctrl-C or SIGTERM waits for the end of the block. A second one does not."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        received.append(number)
        deferring.close()

    with contextlib.ExitStack() as deferring:
        deferring.enter_context(signals.handling(note, signal.SIGINT, signal.SIGTERM))
        yield received
    for number in received:
        signal.raise_signal(number)


def _search(
    model: Any, tokenizer: Any, prompts: list[Any], arguments: argparse.Namespace, meter: _Meter
) -> Generator[_Piece, None, None]:
    """The best beam is known only at the end, so each reply comes whole."""
    from .. import lm

    times = []

    def on_progress(done: int, total: int) -> None:
        times.append(time.perf_counter())
        meter.show_progress(sum(map(len, prompts[:number])) + done)

    given = engine_options(arguments)
    options = {name: given[name] for name in ("kv_cache_dtype", "max_bytes", "eviction")}
    with lm.install(model, **options) as handle:
        for number, prompt in enumerate(prompts):
            meter.start_progress()  # the last reply has ended its line
            start = time.perf_counter()
            best, *_ = lm.beam_search(
                model,
                tokenizer,
                prompt,
                arguments.beams,
                max_tokens=arguments.max_tokens,
                prefill_step_size=arguments.prefill_step_size,
                prompt_progress_callback=on_progress,
            )
            meter.prompt_seconds += times[-1] - start
            meter.generation_seconds += time.perf_counter() - times[-1]
            meter.generated_tokens += len(best.tokens) + (best.finish_reason == "stop")
            yield number, best.text, True
        meter.note_cache(handle)


def _in_order(pieces: Iterator[_Piece], count: int) -> Iterator[str]:
    """Streams the first unfinished reply, and holds the later ones back until their turn."""
    held = [f"[{number + 1}] " if count > 1 else "" for number in range(count)]
    has_ended: dict[int, bool] = {}  # of the replies that have begun
    current = 0
    for number, text, is_last in pieces:
        held[number] += text + "\n" * is_last
        has_ended[number] = is_last
        while number <= current and current in has_ended:
            yield held[current]
            held[current] = ""
            if not has_ended[current]:
                break
            current += 1
