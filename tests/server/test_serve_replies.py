"""The `openai` client gets what it gets from mlx-lm's own server."""

import concurrent.futures
import contextlib
import functools
import http.server
import sys
import threading

import mlx_lm
import pytest
from mlx_lm import server
from serve_support import ENDLESS, Client, cached, text_of, user, wait_until, words

from mlx_paged import lm


@pytest.fixture
def stock(saved, cleanup, monkeypatch):
    def start(family="llama"):
        providers = []
        monkeypatch.setattr(server, "run", lambda host, port, provider: providers.append(provider))
        monkeypatch.setattr(sys, "argv", ["", "--model", saved(family), "--log-level", "ERROR"])
        server.main()
        # Nothing is kept, so that each reply is the one that the request gets alone.
        generator = server.ResponseGenerator(providers[0], server.LRUPromptCache(max_size=0))
        cleanup.callback(generator.stop_and_join)
        wait_until(lambda: providers[0].is_batchable)
        handler = functools.partial(server.APIHandler, generator)
        httpd = cleanup.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        cleanup.callback(httpd.shutdown)
        return cleanup.enter_context(contextlib.closing(Client(httpd.server_port)))

    return start


def converse(client, stream):
    messages, replies = [{"role": "system", "content": words(40)}], []
    for turn in range(3):
        messages.append(user(words(9, turn)))
        choice = client.chat(messages, stream, max_tokens=8).choices[0]
        replies.append((choice.message.content or "", choice.finish_reason))
        messages.append({"role": "assistant", "content": replies[-1][0]})
    return replies


# Plain, with a window, with a recurrent state, latent and sparse, and with no paged layer.
@pytest.mark.filterwarnings("ignore:.*No layer can be paged")
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "lfm2", "deepseek_v32", "plamo"])
def test_chats(stock, serve, family):
    expected = converse(stock(family), stream=False)
    assert any(text for text, _ in expected)
    client = serve(family=family)
    assert converse(client, stream=False) == expected
    assert converse(client, stream=True) == expected
    assert (client.metric("prefix_hits_total"), client.metric("requests_total")) == (5, 6)


def fields(value, path=""):
    """The path of each value in a body."""
    if isinstance(value, list):
        return {field for item in value for field in fields(item, path)}
    if isinstance(value, dict):
        return {field for key, item in value.items() for field in fields(item, f"{path}.{key}")}
    return {path}


def test_options_and_the_fields_of_replies(stock, client):
    theirs = stock()
    bodies = [
        {},
        {"logit_bias": {"96": 1000}},
        {"repetition_penalty": 3.0, "repetition_context_size": 5, "presence_penalty": 1.0},
        {"frequency_penalty": 2, "frequency_context_size": 60, "presence_context_size": 0},
        {"temperature": 1.0, "top_k": 1, "top_p": 0.9, "min_p": 0.1, "seed": 5},
        {"max_completion_tokens": 3, "num_draft_tokens": 0, "draft_model": "default_model"},
        {"logprobs": True, "top_logprobs": -1, "xtc_probability": 0.0, "xtc_threshold": 0.2},
        {"top_logprobs": 3, **ENDLESS},
    ]
    for path, source in (
        ("/v1/completions", {"prompt": words(50)}),
        ("/chat/completions", {"messages": [user([{"type": "text", "text": words(9)}] * 2)]}),
    ):
        for body in bodies:
            request = {"max_tokens": 8, **source, **body}
            expected, actual = theirs.ask(request, path).json, client.ask(request, path).json
            assert fields(expected) <= fields(actual)
            assert actual["usage"]["total_tokens"] == expected["usage"]["total_tokens"]
            for key in ("finish_reason", "text", "message"):
                assert actual["choices"][0].get(key) == expected["choices"][0].get(key)


def test_the_flags_are_the_defaults_and_null_means_the_default(serve, alone):
    client = serve("--max-tokens", 3, "--temp", 5, "--top-k", 1)
    names = "model max_tokens temperature top_p top_k n stop stream logprobs seed stream_options"
    answer = client.ask({"prompt": "w5", **ENDLESS, **dict.fromkeys(names.split())})
    assert answer.words == alone("w5", 3)
    hot = {text_of(client.complete("w5", top_k=0, seed=seed)) for seed in range(4)}
    assert len(hot) > 1


def test_a_model_without_a_template(saved, serve, tmp_path, alone):
    mlx_lm.utils.save_model(tmp_path, (loaded := mlx_lm.load(saved(), return_config=True))[0])
    mlx_lm.utils.save_config(loaded[2], tmp_path / "config.json")
    loaded[1].chat_template = None
    loaded[1].save_pretrained(tmp_path)
    client = serve("--model", tmp_path, "--use-default-chat-template")
    mapping = {"user": "w7 ", "assistant": "w8", "stop": " w9 "}
    reply = client.chat("w5", max_tokens=4, role_mapping=mapping, **ENDLESS)
    assert reply.choices[0].message.content.split() == alone("w7 w5 w9 w8", 4)


def test_templates_from_the_flags_and_from_a_request(serve, alone):
    template = "{{ first }} {{ messages[0].content }} {{ last }}"
    args = '{"first": "w7", "last": "w8"}'
    client = serve("--chat-template", template, "--chat-template-args", args)
    for kwargs, prompt in (
        ({}, "w7 w5 w8"),
        ({"last": "w9"}, "w7 w5 w9"),
        ({"chat_template": "{{ last }} {{ eos_token }} {{ messages[0].content }}"}, "w8 w96 w5"),
    ):
        reply = client.chat("w5", max_tokens=4, chat_template_kwargs=kwargs, **ENDLESS)
        assert reply.choices[0].message.content.split() == alone(prompt, 4)


@pytest.mark.parametrize("kv_cache_dtype", ["int8", "fp8"])
def test_8_bit_caches_run_in_a_batch(saved, serve, brake, kv_cache_dtype):
    prompts = [words(20 + 7 * n) for n in range(4)]
    model, tokenizer = mlx_lm.load(saved())
    endless = mlx_lm.sample_utils.make_logits_processors({96: -1000})
    with lm.install(model, kv_cache_dtype=kv_cache_dtype):
        expected = [
            mlx_lm.generate(model, tokenizer, text, max_tokens=6, logits_processors=endless).split()
            for text in prompts
        ]
    client = serve("--kv-cache-dtype", kv_cache_dtype)
    held = brake(client)
    with concurrent.futures.ThreadPoolExecutor(4) as clients:
        replies = clients.map(lambda text: client.complete(text, **ENDLESS), prompts)
        client.wait_for(running=0, waiting=4)
        held.step(2)
        client.wait_for(running=4)
        held.release()
        assert [text_of(reply).split() for reply in replies] == expected


# Gemma 4 has fewer caches than layers.
@pytest.mark.parametrize(
    ("family", "drafts"), [("llama", "ngram"), ("llama", "model"), ("gemma4_text", "model")]
)
def test_speculation_changes_no_reply(saved, serve, alone, family, drafts):
    flags = ("--speculate", "ngram") if drafts == "ngram" else ("--draft-model", saved(family))
    client, prompt = serve(*flags, family=family), " ".join([words(4)] * 8)
    for count in (12, 13):
        completion = client.complete(prompt, count, **ENDLESS)
        assert text_of(completion).split() == alone(prompt, count, family)
        prompt += f" {text_of(completion)} w7"
    assert cached(completion) >= 31
    assert client.metric("drafted_tokens_total") > 0
