"""A small engine on the block manager: continuous batching, and prefixes that survive a restart.

Each step is one ragged batch of decodes and chunks of prompts. Run it twice with the same
--cache-dir, and the second run computes only the last token of each prompt.
"""

import argparse
import collections
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from decode_loop import PROMPTS, add_model_options, load, to_logits

import mlx_paged as mp
from mlx_paged import lm


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then the reply so far
    prompt_length: int
    max_tokens: int

    @property
    def reply(self) -> list[int]:
        return self.tokens[self.prompt_length :]


def make_manager(model: Any, **options: Any) -> mp.BlockManager:
    layer, dtype = model.layers[0].self_attn, model.model.norm.weight.dtype
    spec = mp.LayerSpec(layer.n_kv_heads, layer.head_dim, dtype=dtype)
    return mp.BlockManager([spec] * len(model.layers), **options)


def forward(model: Any, step: mp.BatchStep, tokens: list[int]) -> Any:
    """The greedy token that follows each sequence of the step."""
    x = model.model.embed_tokens(mx.array(tokens))
    for index, block in enumerate(model.layers):
        layer, normed = block.self_attn, block.input_layernorm(x)
        q, k, v = (
            mx.unflatten(projection(normed), 1, (-1, layer.head_dim))
            for projection in (layer.q_proj, layer.k_proj, layer.v_proj)
        )
        q, k = (layer.rope(rows[:, :, None], offset=step.positions).squeeze(2) for rows in (q, k))
        step.write(index, k, v)
        x = x + layer.o_proj(step.attend(index, q, scale=layer.scale).flatten(1))
        x = x + block.mlp(block.post_attention_layernorm(x))
    return to_logits(model, x[step.cu_seqlens_q[1:] - 1]).argmax(axis=-1).tolist()


class Engine:
    """Requests may be added between any two steps."""

    def __init__(
        self,
        model: Any,
        manager: mp.BlockManager,
        prefixes: mp.PrefixCache,
        stop: Collection[int] = (),
        chunk: int = 512,
    ) -> None:
        self.model, self.manager, self.prefixes = model, manager, prefixes
        self.stop, self.chunk = stop, chunk
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: dict[Request, mp.PagedSequence] = {}
        self.computed_tokens = self.preemptions = 0

    def add(self, prompt: list[int], max_tokens: int) -> Request:
        self.waiting.append(request := Request(list(prompt), len(prompt), max_tokens))
        return request

    def run(self) -> None:
        while self.waiting or self.running:
            self.step()

    def step(self) -> None:
        self._admit()
        while len(self.running) > 1 and not self.manager.can_append(*self._batch()):
            # The newest request makes way, and later resumes from what is left of its prefix.
            self.waiting.appendleft(newest := next(reversed(self.running)))
            self._retire(newest)
            self.preemptions += 1
        sequences, counts = self._batch()
        tokens = [
            token
            for (request, sequence), count in zip(self.running.items(), counts, strict=True)
            for token in request.tokens[len(sequence) : len(sequence) + count]
        ]
        chosen = forward(self.model, self.manager.append(sequences, counts), tokens)
        self.computed_tokens += len(tokens)
        for (request, sequence), token in zip(list(self.running.items()), chosen, strict=True):
            if len(sequence) < len(request.tokens):
                continue
            if not request.reply:  # so that others can share the prompt at once
                self.prefixes.insert(request.tokens, sequence)
            request.tokens.append(token)
            if token in self.stop or len(request.reply) == request.max_tokens:
                self._retire(request)

    def _admit(self) -> None:
        """A request starts when there is room for its prompt. Nothing is reserved for its reply."""
        while self.waiting:
            request = self.waiting[0]
            # The last token is always computed, for its logits.
            batch = self.running | {request: self.prefixes.match(request.tokens[:-1])}
            counts = [len(each.tokens) - len(sequence) for each, sequence in batch.items()]
            if self.running and not self.manager.can_append(list(batch.values()), counts):
                return
            self.running = batch
            self.waiting.popleft()

    def _batch(self) -> tuple[list[mp.PagedSequence], list[int]]:
        left = (len(request.tokens) - len(sequence) for request, sequence in self.running.items())
        return list(self.running.values()), [min(count, self.chunk) for count in left]

    def _retire(self, request: Request) -> None:
        sequence = self.running.pop(request)
        self.prefixes.insert(request.tokens[: len(sequence)], sequence)
        sequence.free()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_options(parser)
    parser.add_argument("--prompt", action="append", help="may be given several times")
    parser.add_argument("--cache-dir", help="where prefixes are kept between runs")
    args = parser.parse_args()
    texts = args.prompt or PROMPTS
    model, tokenizer, prompts = load(parser, args, texts)
    with lm.install(model) as handle:
        namespace = handle.namespace
    manager = make_manager(model, kv_cache_dtype=args.kv_cache_dtype)
    with mp.PrefixCache(manager, directory=args.cache_dir, namespace=namespace) as prefixes:
        engine = Engine(model, manager, prefixes, tokenizer.eos_token_ids)
        requests = [engine.add(prompt, args.max_tokens) for prompt in prompts]
        engine.run()

    for text, request in zip(texts, requests, strict=True):
        print(f"> {text}\n{tokenizer.decode(request.reply, skip_special_tokens=True)}\n")
    read = engine.computed_tokens - sum(len(request.reply) - 1 for request in requests)
    print(f"Computed {read} of the prompts' {sum(map(len, prompts))} tokens")


if __name__ == "__main__":
    main()
