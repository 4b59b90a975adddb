"""Names of models, and changing from one to another."""

import gc
import json
import shutil
import weakref

import huggingface_hub.constants
import mlx.core as mx
import mlx_lm
import openai
import pytest
from serve_support import ENDLESS, cached, read, text_of, words

PROMPT = words(40)


@pytest.fixture
def adapter(tmp_path):
    (folder := tmp_path / "adapter").mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"fine_tune_type": "full"}))
    weights = {"model.layers.0.self_attn.v_proj.weight": mx.eye(16, 32)}
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    return str(folder)


def stock_reply(folder, adapter=None):
    return mlx_lm.generate(*mlx_lm.load(folder, adapter_path=adapter), PROMPT, max_tokens=6).split()


def test_prefixes_do_not_cross_models_or_adapters(saved, serve, adapter):
    client = serve()
    first = client.complete(PROMPT)
    for model, adapters, folder in (
        ("default_model", adapter, saved()),
        (saved(seed=1), None, saved(seed=1)),
    ):
        reply = client.complete(PROMPT, model=model, adapters=adapters)
        assert cached(reply) == 0
        assert text_of(reply).split() == stock_reply(folder, adapters) != text_of(first).split()
    assert client.metric("requests_total") == 3


def test_the_flags_adapter_applies_under_every_name(saved, serve, adapter):
    client = serve(
        "--adapter-path", adapter, "--served-model-name", "a", "--served-model-name", "b"
    )
    names = [model.id for model in client.openai.models.list()]
    assert names[:3] == ["a", "b", saved()]
    replies = [client.complete(PROMPT, model=name) for name in (*names[:3], saved() + "/.")]
    assert [text_of(one).split() for one in replies] == [stock_reply(saved(), adapter)] * 4
    assert list(map(cached, replies)) == [0, 39, 39, 39]
    assert text_of(client.complete(PROMPT, adapters="")).split() == stock_reply(saved())


def test_a_name_that_fails_loses_nothing(saved, serve, tmp_path, monkeypatch):
    client = serve()
    client.complete(PROMPT)
    broken = shutil.copytree(saved(), tmp_path / "broken")
    shutil.copy(f"{saved('gpt2')}/model.safetensors", broken)
    for body in (
        *({"model": name} for name in ("no/such-model", "", "\0", str(tmp_path), str(broken))),
        {"adapters": str(tmp_path)},
        {"draft_model": str(broken)},
        {"draft_model": "./typo"},
    ):
        with pytest.raises(openai.NotFoundError, match="Cannot load") as raised:
            client.complete(PROMPT, **body)
        assert [raised.value.param] == list(body)
    for name, ending in ((f"{saved()}x", r"\."), ("./typo", r"\."), ("models/typo", ", and no")):
        with pytest.raises(openai.NotFoundError, match=f"{name}: there is no such folder{ending}"):
            client.complete(PROMPT, model=name)
    with pytest.raises(openai.NotFoundError, match="--served-model-name"):
        client.complete(PROMPT, model="an-agents-own")
    assert cached(client.complete(PROMPT, model=saved() + "/")) == 39
    monkeypatch.setenv("HOME", saved())
    assert cached(client.complete(PROMPT, model="~/")) == 39


def test_a_star_gives_the_model_every_name(saved, serve):
    client = serve("--served-model-name", "*")
    replies = [client.complete(PROMPT, model=name) for name in ("any", saved("qwen3"))]
    assert (replies[0].model, cached(replies[1])) == ("any", 39)
    assert client.openai.models.retrieve("any").id == "any"


def test_the_list_of_models(saved, client, monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    assert [model.id for model in client.openai.models.list()] == [saved()]
    repository = tmp_path / "hub/models--owner--name"
    (shutil.copytree(saved(), repository / "snapshots/1") / "model.safetensors.index.json").touch()
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("1")
    assert [model.id for model in client.anthropic.models.list()] == [saved(), "owner/name"]
    assert client.get("/v1/models/owner/name").json["data"][0]["id"] == "owner/name"
    with pytest.raises(openai.NotFoundError):
        client.openai.models.retrieve("other")
    assert client.get("/v1/models/other").json["data"] == []


def test_a_model_that_is_swapped_out_is_freed_and_finds_its_prefixes_on_disk(
    saved, serve, tmp_path
):
    client = serve("--cache-dir", tmp_path)
    first, engine = client.complete(words(100)), weakref.ref(client.engine)
    assert cached(client.complete(words(100), model=saved(seed=1))) == 0
    gc.collect()
    assert engine() is None
    again = client.complete(words(100))
    assert cached(again) >= 96 and again.choices == first.choices


def test_requests_for_another_model_keep_their_turn(saved, serve, brake, alone):
    client = serve()
    held, sent, families = brake(client), [], ["llama", "qwen3", "llama"]
    for count, family in enumerate(families, 1):
        sent.append(
            client.send({"prompt": PROMPT, "max_tokens": 4, "model": saved(family), **ENDLESS})
        )
        client.wait_for_open(count)
        client.wait_for(running=0, waiting=1)
    held.release()
    assert [read(one).words for one in sent] == [alone(PROMPT, 4, family) for family in families]
