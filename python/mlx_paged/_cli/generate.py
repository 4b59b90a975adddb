"""Answers prompts with an mlx-lm model, on paged caches."""

import argparse
import codecs
import os
import sys
import time
from collections.abc import Iterator
from typing import Any, get_args

from .._base.options import PoolDtype
from .._kv.budget import OutOfBlocksError
from .._kv.eviction import Eviction

# Prompt tokens per forward pass, and so between two reports of progress.
_CHUNK = 512


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a folder, or a Hugging Face repository")
    parser.add_argument(
        "--prompt",
        required=True,
        action="append",
        help="repeat it for a batch; - reads standard input",
    )
    parser.add_argument("--max-tokens", type=_positive, default=256, help="default: %(default)s")
    parser.add_argument("--kv-cache-dtype", choices=get_args(PoolDtype), default="auto")
    parser.add_argument("--beams", type=_positive, default=1, help="default: greedy decoding")
    parser.add_argument(
        "--token-budget",
        type=_positive,
        help="evict down to this many cached tokens per sequence; default: keep all",
    )
    parser.set_defaults(run=run)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, but is {text!r}")
    return int(text)


def run(arguments: argparse.Namespace) -> int:
    try:
        _generate(arguments)
    except (ImportError, OutOfBlocksError, ValueError) as error:
        print(f"mlx-paged generate: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # as under `| head`. Python would flush into the pipe again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _generate(arguments: argparse.Namespace) -> None:
    from .. import lm  # mlx-lm is an extra, and slow to import

    texts = _read_prompts(arguments.prompt)
    model, tokenizer = _load(arguments.model)
    prompts = [_encode(tokenizer, text) for text in texts]
    meter = _Meter(sum(map(len, prompts)))
    eviction = Eviction(arguments.token_budget) if arguments.token_budget else None
    with lm.install(model, kv_cache_dtype=arguments.kv_cache_dtype, eviction=eviction) as handle:
        answer = _search if arguments.beams > 1 else _stream
        for piece in _in_order(answer(model, tokenizer, prompts, arguments, meter), len(prompts)):
            print(piece, end="", flush=True)
        cache = f"cache {handle.manager.peak_used_bytes / 2**20:.1f} MB at most"
        if handle.stock_layers:
            cache += f", and {len(handle.stock_layers)} layers on mlx-lm's own"
    print(f"{meter.summary()}; {cache}", file=sys.stderr)


def _read_prompts(given: list[str]) -> list[str]:
    piped = ""
    if "-" in given:
        data = sys.stdin.buffer.read()
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            piped = data.decode("utf-16" if is_wide else "utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError as error:
            raise ValueError(f"Standard input must be UTF-8 text: {error}.") from None
    texts = [piped if text == "-" else text for text in given]
    for number, text in enumerate(texts, 1):
        if not text.strip():
            raise ValueError(f"Prompt {number} is empty.")
    return texts


def _load(name: str) -> Any:
    import mlx_lm

    try:
        return mlx_lm.load(name)
    except Exception as error:  # the hub, the file readers and the tokenizers each have their own
        raise ValueError(f"Cannot load the model {name}: {error}") from error


def _encode(tokenizer: Any, text: str) -> Any:
    if not tokenizer.has_chat_template:
        return tokenizer.encode(text)
    messages = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)


class _Meter:
    """Counts tokens and seconds, and shows how far a long prompt has come."""

    def __init__(self, prompt_tokens: int) -> None:
        self._prompt_tokens = prompt_tokens
        self.generated_tokens = 0
        self.prompt_seconds = self.generation_seconds = 0.0

    def show_progress(self, done: int) -> None:
        # Once a reply is on the screen, progress would be written into it.
        if self._prompt_tokens > _CHUNK and not self.generated_tokens:
            end = "\r" if sys.stderr.isatty() else "\n"
            print(f"Prompt: {done} of {self._prompt_tokens} tokens", end=end, file=sys.stderr)

    def count(self, tokens: int) -> None:
        if self._prompt_tokens > _CHUNK and not self.generated_tokens and sys.stderr.isatty():
            print("\033[K", end="", file=sys.stderr, flush=True)
        self.generated_tokens += tokens

    def summary(self) -> str:
        def rate(tokens: int, seconds: float) -> str:
            return f"{tokens} tokens at {tokens / max(seconds, 1e-9):.1f}/s"

        prompt = rate(self._prompt_tokens, self.prompt_seconds)
        return f"Prompt {prompt}; generated {rate(self.generated_tokens, self.generation_seconds)}"


# A prompt's number, more of its reply, and whether that is the end of it.
_Piece = tuple[int, str, bool]


def _stream(
    model: Any, tokenizer: Any, prompts: list[Any], arguments: argparse.Namespace, meter: _Meter
) -> Iterator[_Piece]:
    from mlx_lm.generate import BatchGenerator

    generator = BatchGenerator(
        model,
        max_tokens=arguments.max_tokens,
        stop_tokens=[[token] for token in tokenizer.eos_token_ids],
        prefill_step_size=_CHUNK,
    )
    detokenizers = {uid: tokenizer.detokenizer for uid in generator.insert(prompts)}
    done: dict[int, int] = {}
    with generator.stats() as stats:
        while detokenizers:
            read, generated = generator.next()
            if read:
                done.update((response.uid, response.progress[0]) for response in read)
                meter.show_progress(sum(done.values()))
            for response in generated:
                meter.count(1)
                detokenizer = detokenizers[response.uid]
                if response.finish_reason != "stop":
                    detokenizer.add_token(response.token)
                if response.finish_reason:
                    detokenizers.pop(response.uid).finalize()
                yield response.uid, detokenizer.last_segment, bool(response.finish_reason)
    meter.prompt_seconds, meter.generation_seconds = stats.prompt_time, stats.generation_time
    generator.close()


def _search(
    model: Any, tokenizer: Any, prompts: list[Any], arguments: argparse.Namespace, meter: _Meter
) -> Iterator[_Piece]:
    """The best beam is known only at the end, so each reply comes whole."""
    from .. import lm

    times = []

    def on_progress(done: int, total: int) -> None:
        times.append(time.perf_counter())
        meter.show_progress(done)

    for number, prompt in enumerate(prompts):
        start = time.perf_counter()
        best, *_ = lm.beam_search(
            model,
            tokenizer,
            prompt,
            arguments.beams,
            max_tokens=arguments.max_tokens,
            prefill_step_size=_CHUNK,
            prompt_progress_callback=on_progress,
        )
        meter.prompt_seconds += times[-1] - start
        meter.generation_seconds += time.perf_counter() - times[-1]
        meter.count(len(best.tokens) + (best.finish_reason == "stop"))
        yield number, best.text, True


def _in_order(pieces: Iterator[_Piece], count: int) -> Iterator[str]:
    """Streams the first unfinished reply, and holds the later ones back until their turn."""
    held = [f"[{number + 1}] " if count > 1 else "" for number in range(count)]
    finished = set()
    current = 0
    for number, text, is_last in pieces:
        held[number] += text + "\n" * is_last
        if is_last:
            finished.add(number)
        while current < count:
            yield held[current]
            held[current] = ""
            if current not in finished:
                break
            current += 1
