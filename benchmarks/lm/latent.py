"""A model with GLM-4.7-Flash's latent attention, on mlx-lm's caches and on paged ones."""

import argparse
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.models import glm4_moe_lite

from mlx_paged import lm

from ..harness import MIB, header, print_device, row
from .lm_decode import BatchResult, run_batch

LEAST_SPEED_RATIO = 2.0
MOST_BYTES_RATIO = 1.1


class Size(NamedTuple):
    config: dict[str, int]
    layers: int
    lengths: list[int]


SIZES = {
    # A dense feed-forward layer stands for the five experts of 1,536 that a token uses.
    "flash": Size(
        {
            "vocab_size": 154880,
            "hidden_size": 2048,
            "intermediate_size": 7680,
            "num_attention_heads": 20,
            "q_lora_rank": 768,
            "kv_lora_rank": 512,
            "qk_nope_head_dim": 192,
            "qk_rope_head_dim": 64,
            "v_head_dim": 256,
        },
        16,
        [16384] + [300] * 15,
    ),
    "tiny": Size(
        {
            "vocab_size": 64,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_attention_heads": 2,
            "q_lora_rank": 16,
            "kv_lora_rank": 16,
            "qk_nope_head_dim": 8,
            "qk_rope_head_dim": 8,
            "v_head_dim": 8,
        },
        1,
        [640] + [20] * 3,
    ),
}


def make_model(config: dict[str, int], layers: int) -> Any:
    arguments = {**config, "num_hidden_layers": layers, "first_k_dense_replace": layers}
    model = glm4_moe_lite.Model(glm4_moe_lite.ModelArgs(**arguments))
    model.set_dtype(mx.bfloat16)
    model.eval()
    mx.eval(model.parameters())
    return model


def compare(size: Size, layers: int, steps: int) -> None:
    model = make_model(size.config, layers)
    token_bytes = layers * (size.config["kv_lora_rank"] + size.config["qk_rope_head_dim"]) * 2
    long, short, *_ = size.lengths
    header(
        f"{long:,} + {len(size.lengths) - 1} x {short}",
        "Tokens/s",
        "Ratio",
        "Used / needed",
        "Reserved / needed",
        "Peak beyond the weights",
        "Peak while decoding",
    )
    results: list[BatchResult] = []

    def measure(name: str, handle: lm.Handle | None) -> None:
        if handle and handle.stock_layers:
            raise SystemExit(f"Not every layer is paged: {handle.stock_layers}")
        # One prompt at a time, or stock would pad each to the longest and take minutes.
        results.append(found := run_batch(model, handle, steps, size.lengths, prefill_batch_size=1))
        row(
            name,
            f"{found.tokens_per_second:.0f}",
            f"{found.tokens_per_second / results[0].tokens_per_second:.2f}",
            *(f"{n / (found.tokens * token_bytes):.2f}" for n in (found.used, found.reserved)),
            *(f"{n / MIB:.1f} MiB" for n in (found.peak, found.decode_peak)),
        )

    measure("stock", None)
    with lm.install(model) as handle:
        measure("paged", handle)
    stock, paged = results
    header("Paged", "Found", "Target")
    speed = paged.tokens_per_second / stock.tokens_per_second
    row("Decode speed over stock's", f"{speed:.2f}", f"at least {LEAST_SPEED_RATIO}")
    held = paged.reserved / (paged.tokens * token_bytes)
    row("Bytes held over bytes needed", f"{held:.3f}", f"at most {MOST_BYTES_RATIO}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="flash", help="tiny suits a CPU")
    parser.add_argument("--layers", type=int, help="default: 16, of the model's 47")
    parser.add_argument("--steps", type=int, default=40, help="timed decode steps")
    arguments = parser.parse_args()
    print_device()
    size = SIZES[arguments.size]
    compare(size, arguments.layers or size.layers, arguments.steps)


if __name__ == "__main__":
    main()
