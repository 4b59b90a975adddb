"""Models of random weights, in the shapes of real ones, and the folders that they are saved in."""

import argparse
import contextlib
import importlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten

from ..harness import print_device, time_limit
from .words import FIRST_WORD, RandomText, save_tokenizer

SIZES = ("1b", "tiny")
# Either holds about 61,000 tokens of the dense model.
BUDGETS = {"1b": 2 * 10**9, "tiny": 16 * 10**6}

_CONFIGS: dict[str, dict[str, Any]] = {
    # Llama 3.2 1B
    "dense": {
        "model_type": "llama",
        "vocab_size": 128256,
        "num_hidden_layers": 16,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
    },
    # Gemma 3 1B
    "windowed": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "num_hidden_layers": 26,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
        "sliding_window_pattern": 6,
    },
    # LFM2 1.2B, whose recurrent layers are short convolutions.
    "hybrid": {
        "model_type": "lfm2",
        "vocab_size": 65536,
        "num_hidden_layers": 16,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
        "norm_eps": 1e-5,
        "conv_bias": False,
        "conv_L_cache": 3,
        "block_dim": 2048,
        "block_multiple_of": 256,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": False,
    },
    # A small Qwen3-Next without experts. mlx-lm has Gated DeltaNet kernels only for Metal, and
    # elsewhere reads a prompt token by token in Python. So this is not the default hybrid.
    "deltanet": {
        "model_type": "qwen3_next",
        "vocab_size": 248320,
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "full_attention_interval": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "num_experts": 0,
        "num_experts_per_tok": 0,
        "decoder_sparse_step": 1,
        "moe_intermediate_size": 0,
        "shared_expert_intermediate_size": 0,
        "mlp_only_layers": [],
    },
}
KINDS = tuple(_CONFIGS)

# These replace the entries of the same name, and leave one layer of each kind.
_TINY = {
    "vocab_size": 1024,
    "num_hidden_layers": 2,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "sliding_window_pattern": 2,
    "full_attn_idxs": [1],
    "block_dim": 16,
    "full_attention_interval": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}


class Shape(NamedTuple):
    kind: str
    size: str

    @property
    def config(self) -> dict[str, Any]:
        config = _CONFIGS[self.kind]
        if self.size == "tiny":
            config = {name: _TINY.get(name, value) for name, value in config.items()}
        return config | {"tie_word_embeddings": True, "max_position_embeddings": 131072}

    @property
    def dtype(self) -> mx.Dtype:
        return mx.float32 if self.size == "tiny" else mx.bfloat16

    @property
    def token_bytes(self) -> int:
        """Of one token's keys and values, in a dense model."""
        config = self.config
        heads: int = config["num_hidden_layers"] * config["num_key_value_heads"]
        return 2 * heads * int(config["head_dim"]) * self.dtype.size

    def random_text(self) -> RandomText:
        return RandomText(self.config["vocab_size"])


def make_model(shape: Shape) -> Any:
    module = importlib.import_module(f"mlx_lm.models.{shape.config['model_type']}")
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(shape.config))
    model.sanitize({})  # Gemma ties its embeddings when it is given no weights for its head.
    # The logits of all but words are then 0, far below the best. So a reply is made of words: a
    # client can count its tokens, and its text encodes to the same tokens again.
    model.model.embed_tokens.weight[:FIRST_WORD] = 0
    model.set_dtype(shape.dtype)
    model.eval()
    mx.eval(model.parameters())
    return model


def saved_model(shape: Shape, models: Path) -> str:
    """The model's folder under `models`. It is made only if it is not there yet."""
    folder = models / f"{shape.kind}-{shape.size}"
    if not folder.exists():
        # Renamed when complete, so that an interrupted run leaves nothing for the next to trust.
        partial = folder.with_suffix(".partial")
        partial.mkdir(parents=True, exist_ok=True)
        weights = dict(tree_flatten(make_model(shape).parameters()))
        mx.save_safetensors(str(partial / "model.safetensors"), weights)
        (partial / "config.json").write_text(json.dumps(shape.config))
        save_tokenizer(shape.config["vocab_size"], partial)
        partial.rename(folder)
    return str(folder)


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """With the flags that `running` reads, and the size."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--size", choices=SIZES, default="1b", help="tiny suits a CPU")
    parser.add_argument("--models", type=Path, help="a folder that keeps the models between runs")
    parser.add_argument("--timeout", type=int, default=600, help="seconds for the whole run")
    return parser


@contextlib.contextmanager
def running(arguments: argparse.Namespace) -> Iterator[Path]:
    """Surrounds a benchmark: names the device, limits the time and gives the folder for models."""
    print_device()
    with tempfile.TemporaryDirectory() as temporary, time_limit(arguments.timeout):
        yield (arguments.models or Path(temporary)).resolve()
