"""Attention modules that run through an adapter: latent, sparse, and Gemma 2's."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from lm_support import (
    SPARSE,
    alone,
    assert_agree,
    batched,
    feed,
    make_model,
    make_prompt,
    stock_alone,
)
from mlx_lm.models import deepseek_v3, deepseek_v32, gemma2
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers

import mlx_paged as mp
from benchmarks.harness import with_peak_bytes
from benchmarks.lm import latent as benchmark

pytestmark = pytest.mark.filterwarnings("ignore:.*int8 gives a token's latent")

PIECE_BYTES = "mlx_paged.lm._adapters.latent._PIECE_BYTES"


@pytest.mark.parametrize(
    ("family", "kv_cache_dtype", "token_bytes"),
    [
        ("deepseek_v3", "auto", 24 * 4),
        ("deepseek_v3", "int8", 24 + 4),
        ("deepseek_v32", "auto", (24 + 16) * 4),
    ],
)
def test_a_token_is_stored_once(install, family, kv_cache_dtype, token_bytes):
    handle = install(model := make_model(family), kv_cache_dtype=kv_cache_dtype)
    feed(model, cache := make_prompt_cache(model), make_prompt(16))
    assert handle.used_bytes == sum(layer.nbytes for layer in cache) == 2 * 16 * token_bytes


@pytest.mark.parametrize("piece_bytes", [1, 2**20])
def test_long_chunks_expand_their_keys(fast_backend, install, calls, monkeypatch, piece_bytes):
    """This model's sizes repay that from 17 queries."""
    monkeypatch.setattr(PIECE_BYTES, piece_bytes)
    lengths = [90, 3, 37]
    expected = [stock_alone("deepseek_v3", length) for length in lengths]
    install(model := make_model("deepseek_v3"))
    results = batched(model, {0: list(map(make_prompt, lengths))}, [8] * 3, prefill_step_size=20)
    assert_agree(results, expected)
    for count, gathers in ((16, 0), (17, 2)):
        calls.clear()
        feed(model, make_prompt_cache(model), make_prompt(count))
        assert calls["gather"] == gathers


def test_expanded_keys_are_never_held_whole(install, monkeypatch):
    monkeypatch.setattr(PIECE_BYTES, 2**16)
    heads, length = 32, 2000
    model = make_model("deepseek_v3", num_hidden_layers=1, num_attention_heads=heads)
    handle = install(model)
    (layer,) = cache = make_prompt_cache(model)
    layer.rows.sequences = [handle.manager.restore(length, [(mx.ones((length, 1, 24)), None)])]
    _, peak = with_peak_bytes(lambda: feed(model, cache, make_prompt(20)))
    assert peak < length * heads * (16 + 8) * 4 / 2


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma2", *SPARSE])
def test_8bit_caches(fast_backend, install, family):
    """So short a prompt is selected whole, or a rounded score could select other tokens."""
    exact = stock_alone(family, 7)[0]
    handle = install(model := make_model(family), kv_cache_dtype="int8")
    short, long = batched(model, {0: [make_prompt(7), make_prompt(30)]}, [1, 4])
    assert handle.stock_layers == {} and 1e-4 < abs(short[0] - exact).max() < 0.08 * exact.std()
    assert abs(long - alone(model, make_prompt(30), 4)).max() < 0.01


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
def test_quantised_weights_and_lora(fast_backend, install, family):
    size = 32 if fast_backend == "cpu" else 128  # on CUDA, MLX has no product for smaller weights
    sizes = dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_nope_head_dim"], size)
    model, prompt = make_model(family, **sizes, index_topk=50), make_prompt(70)
    nn.quantize(model, 32, 4)
    linear_to_lora_layers(model, 2, {"rank": 2, "scale": 1.0, "dropout": 0.5})
    projection = model.layers[0].self_attn.q_b_proj
    projection.lora_b = mx.random.normal(projection.lora_b.shape)
    assert "Quantized" in type(model.layers[0].self_attn.embed_q).__name__
    handle = install(model)
    assert handle.stock_layers == {} and projection.dropout.training
    model.eval()
    actual = alone(model, prompt, 3, prefill_step_size=60)
    handle.uninstall()
    assert_agree(actual, alone(model, prompt, 3))


def test_half_precision_and_float32_embeddings(fast_backend, install):
    model, prompt = make_model("deepseek_v3"), make_prompt(30)
    model.set_dtype(mx.float16)
    expected = feed(model, None, prompt)
    install(model)
    for embedding_type in (mx.float16, mx.float32):
        model.model.embed_tokens.set_dtype(embedding_type)
        cache = make_prompt_cache(model)
        parts = [feed(model, cache, part) for part in (prompt[:25], prompt[25:29], prompt[29:])]
        assert abs(np.concatenate(parts) - expected).max() < 0.01


def scaled(call):
    return lambda *args, **kwargs: call(*args, **kwargs) * 1.05


def scaled_in_decodes(call):
    return lambda self, x, *args: call(self, x, *args) * (1.05 if x.shape[1] == 1 else 1)


def selecting_nothing(call):
    def select(*args, **kwargs):
        call(*args, **kwargs)

    return select


@pytest.mark.parametrize(
    ("family", "kind", "change"),
    [
        ("gemma2", gemma2.Attention, scaled),
        ("deepseek_v3", deepseek_v3.DeepseekV3Attention, scaled_in_decodes),
        ("deepseek_v32", deepseek_v32.Indexer, selecting_nothing),
    ],
)
def test_a_module_that_differs_from_its_adapter_stays_stock(
    fast_backend, install, monkeypatch, family, kind, change
):
    monkeypatch.setattr(kind, "__call__", change(kind.__call__))
    model, prompt = make_model(family), make_prompt(20)
    expected = alone(model, prompt)
    with pytest.warns(UserWarning, match=r"model\.layers\.0\.self_attn does not match our adapter"):
        handle = install(model)
    assert handle.paged_layers == [] and "results differ by" in handle.stock_layers[1]
    assert_agree(alone(model, prompt), expected)
    handle.uninstall()


def test_the_check_leaves_the_random_state_alone(install):
    model = make_model("deepseek_v32")
    mx.random.seed(3)
    install(model)
    drawn = mx.random.normal((4,))
    mx.random.seed(3)
    assert mx.array_equal(drawn, mx.random.normal((4,)))


@pytest.mark.parametrize("family", SPARSE)
def test_sparse_models_do_not_evict(install, family):
    model = make_model(family)
    with pytest.warns(UserWarning, match="selects tokens by their positions"):
        install(model, eviction=mp.Eviction(128))
    assert_agree(alone(model, make_prompt(12)), stock_alone(family, 12))


def test_index_keys_that_nothing_reads_yet_are_written_with_their_step(install, tmp_path):
    handle = install(model := make_model("deepseek_v32", index_topk=64))
    cache = make_prompt_cache(model)
    for token in range(3):
        feed(model, cache, [token])
    mx.export_to_dot(str(graph := tmp_path / "graph"), *handle.manager.pending_writes(1))
    assert "->" not in graph.read_text()


def test_forks_read_their_latent_prefix_once(fast_backend, install, calls):
    model, prompt = make_model("deepseek_v3", num_hidden_layers=1), make_prompt(530)
    expected = [feed(model, None, [*prompt, token])[-1] for token in (1, 2)]
    install(model)
    feed(model, cache := make_prompt_cache(model), prompt)
    forks = [layer.merge([layer, layer]) for layer in cache]
    assert_agree(np.array(model(mx.array([[1], [2]]), cache=forks)[:, 0]), expected)
    assert calls["attend_shared_prefix"] == 1


def test_the_benchmark(capsys):
    benchmark.compare(benchmark.SIZES["tiny"], layers=1, steps=2)
    name, found, _ = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    # A pool this small grows by 256 tokens.
    assert name == "Bytes held over bytes needed" and 1 <= float(found) <= 1 + 256 / 700
