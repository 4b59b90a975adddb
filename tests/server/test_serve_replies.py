"""The `openai` client gets what it gets from mlx-lm's own server."""

import json

import mlx.core as mx
import mlx_lm
import pytest
from serve_support import ENDLESS, cached, read, stock_server, text_of, words

from mlx_paged import lm


def converse(client, stream):
    messages, replies = [{"role": "system", "content": words(40)}], []
    for turn in range(3):
        messages.append({"role": "user", "content": words(9, turn)})
        replies.append(client.chat(messages, stream))
        messages.append({"role": "assistant", "content": replies[-1][0]})
    return replies


# Plain, with a window, with a recurrent state, latent and sparse, and with no paged layer.
@pytest.mark.filterwarnings("ignore:.*No layer can be paged")
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "lfm2", "deepseek_v32", "plamo"])
def test_chats(saved, serve, hold, family):
    with stock_server("--model", saved(family)) as stock:
        expected = converse(stock, stream=False)
        assert converse(stock, stream=True) == expected
    assert any(text for text, _ in expected)
    client = serve(family=family)
    assert converse(client, stream=False) == expected
    assert converse(client, stream=True) == expected
    hold(client)
    assert "prefix hits 5 of 6" in client.scheduler.engine.describe()


def test_options(saved, serve):
    prompt = words(50)
    with stock_server("--model", saved()) as stock:
        reply = text_of(stock.complete(prompt, 8, **ENDLESS)).split()
        bodies = [
            {},
            {"stop": [" ".join(reply[3:5])]},
            {"logit_bias": {"96": 1000}},
            {"repetition_penalty": 3.0, "presence_penalty": 1.0},
            {"seed": 5, "temperature": 1.0},
            {"seed": 5, "repetition_penalty": 3.0},
        ]
        expected = [stock.complete(prompt, 8, **body) for body in bodies]
    assert [reply.choices[0].finish_reason for reply in expected[1:3]] == ["stop", "stop"]
    client = serve()
    for body, theirs in zip(bodies, expected, strict=True):
        ours = client.complete(prompt, 8, **body)
        assert (ours.choices, ours.usage.total_tokens) == (
            theirs.choices,
            theirs.usage.total_tokens,
        )
        assert (cached(ours) > 0) == bool(body)


@pytest.mark.parametrize("kv_cache_dtype", ["int8", "fp8"])
def test_8_bit_caches_run_in_a_batch(saved, serve, hold, kv_cache_dtype):
    prompts = [words(20 + 7 * n) for n in range(4)]
    model, tokenizer = mlx_lm.load(saved())
    endless = mlx_lm.sample_utils.make_logits_processors({96: -1000})
    with lm.install(model, kv_cache_dtype=kv_cache_dtype):
        expected = [
            mlx_lm.generate(model, tokenizer, text, max_tokens=6, logits_processors=endless).split()
            for text in prompts
        ]
    client = serve("--kv-cache-dtype", kv_cache_dtype)
    stepper = hold(client)
    sent = [stepper.send(text, 6, **ENDLESS) for text in prompts]
    stepper.turn(3)
    assert len(stepper.running) == 4
    # A block has 16 tokens of 8 heads in all, each of 8 bytes and a scale.
    assert client.scheduler.engine.manager.used_bytes == stepper.busy_blocks * 16 * 8 * 12
    stepper.finish()
    assert [read(one)["choices"][0]["text"].split() for one in sent] == expected


@pytest.mark.parametrize("draft_seed", [0, 1], ids=["agrees", "disagrees"])
def test_a_draft_model(saved, serve, alone, draft_seed):
    client, prompt = serve("--draft-model", saved(seed=draft_seed)), words(30)
    for count in (4, 5, 6, 7):
        completion = client.complete(prompt, count, **ENDLESS)
        assert text_of(completion).split() == alone(prompt, count)
        assert count == 4 or cached(completion) >= 30
        prompt += f" {text_of(completion)} w7"


def test_prefixes_do_not_cross_models_or_adapters(saved, serve, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"fine_tune_type": "full"}))
    weights = {"model.layers.0.self_attn.v_proj.weight": mx.eye(16, 32)}
    mx.save_safetensors(str(tmp_path / "adapters.safetensors"), weights)
    client, prompt = serve(), words(40)
    first = client.complete(prompt)
    assert cached(client.complete(prompt, model=saved())) == 39  # one model by two names

    for model, adapter in ((saved(), str(tmp_path)), (saved(seed=1), None)):
        reply = client.complete(prompt, model=model, adapters=adapter)
        expected = mlx_lm.generate(*mlx_lm.load(model, adapter_path=adapter), prompt, max_tokens=6)
        assert cached(reply) == 0
        assert text_of(reply).split() == expected.split() != text_of(first).split()


def test_another_model_and_a_seed_wait_for_the_batch(saved, serve, hold, alone):
    stepper = hold(serve())
    bodies = [{}, {"seed": 1}, {}, {"model": saved("qwen3")}, {}]
    sent = [stepper.send(words(9), 4, **ENDLESS, **body) for body in bodies]
    stepper.turn()
    assert stepper.waiting == [one.job for one in sent[1:]]
    stepper.finish()
    expected = [alone(words(9), 4, "qwen3" if "model" in body else "llama") for body in bodies]
    assert [read(one)["choices"][0]["text"].split() for one in sent] == expected
