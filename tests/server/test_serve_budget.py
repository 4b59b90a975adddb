"""What a client sees of the engine: sharing, waiting, and clients that leave or do not read."""

import importlib
import json
import logging
import shutil
import socket

import architectures
import mlx_lm
import openai
import pytest
from serve_support import (
    BLOCK_BYTES,
    ENDLESS,
    PATIENCE,
    cached,
    read,
    text_of,
    user,
    wait_until,
    words,
)

from mlx_paged._server import limits, server


def budget(blocks):
    return "--kv-cache-bytes", blocks * BLOCK_BYTES


def request(prompt, max_tokens=6, **body):
    return {"prompt": prompt, "max_tokens": max_tokens, **ENDLESS, **body}


def test_16_requests_store_and_read_their_shared_tokens_once(serve, brake, alone):
    client = serve()
    held, prompts = brake(client), [f"{words(1024)} w{n} {words(7, n)}" for n in range(16)]
    sent = [client.send(request(prompt, 8)) for prompt in prompts]
    client.wait_for(running=0, waiting=16)
    held.release()
    answers = list(map(read, sent))
    hits = [answer.json["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers]
    assert sorted(hits) == [0] + [1024] * 15
    assert client.engine.manager.peak_used_bytes <= 1.1 * (1024 + 16 * 16) * BLOCK_BYTES / 16
    assert answers[-1].words == alone(prompts[-1], 8)


@pytest.mark.parametrize(
    "limit", [("--prompt-cache-size", 1), ("--prompt-cache-bytes", 4 * BLOCK_BYTES)]
)
def test_mlx_lms_limits_on_idle_prefixes(serve, limit):
    client = serve(*limit)
    a, b = (f"w{n} {words(39)}" for n in range(2))
    assert [cached(client.complete(prompt)) for prompt in (a, a, b, a)] == [0, 39, 0, 0]


def test_a_large_max_tokens_reserves_nothing(serve, brake, caplog):
    caplog.set_level(logging.INFO, "mlx_paged.serve")
    client = serve(*budget(16))
    client.complete("w9 " + words(39))
    held = brake(client)
    sent = [client.send(request(f"w{n} {words(9)}", 32_000)) for n in range(6)]
    client.wait_for(running=0, waiting=6)
    held.step(2)
    client.wait_for(running=6)
    for connection in sent:
        connection.close()
    client.wait_for(running=0)
    held.release()
    assert cached(client.complete("w9 " + words(39))) == 39
    wait_until(lambda: "prefix hits 1 of 8, 39 tokens; 0 running, 0 waiting" in caplog.text)


def test_a_reply_that_fills_the_budget_ends_and_a_longer_prompt_is_refused(serve, alone):
    client = serve(*budget(4))
    choice = client.complete(words(50), 10**30, **ENDLESS).choices[0]
    assert (choice.text.split(), choice.finish_reason) == (alone(words(50), 15), "length")
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match="65 tokens > 64 maximum") as caught:
            client.complete(words(65), stream=stream)
        assert caught.value.code == "context_length_exceeded"


def test_a_window_admits_what_full_layers_could_not(serve, alone):
    # A block of one of its two layers is half the size: 6 for the full layer, and 4 for the window.
    client = serve(*budget(5), family="gemma3_text")
    reply = client.complete(words(10), 80, **ENDLESS)
    assert text_of(reply).split() == alone(words(10), 80, "gemma3_text")


def test_a_system_prompt_outlives_a_long_chat(serve):
    client, system = serve("--prompt-cache-size", 6, family="lfm2"), words(100)
    chat, hits = [{"role": "system", "content": system}], []
    for turn in range(7):
        chat.append(user(words(9, turn)))
        reply = client.chat(chat, max_tokens=4, **ENDLESS)
        chat.append({"role": "assistant", "content": reply.choices[0].message.content})
        hits.append(cached(reply))
    assert hits == sorted(set(hits))
    assert cached(client.chat([chat[0], user(words(9, 99))], max_tokens=1)) >= 102


@pytest.mark.parametrize("family", ["lfm2", "gemma3_text"])
def test_prompts_that_differ_near_their_ends(serve, alone, family):
    client, hits = serve("--prefill-step-size", 16, family=family), []
    for number in range(3):
        prompt = f"{words(100)} w{number} {words(60, number)}"
        reply = client.complete(prompt, **ENDLESS)
        assert text_of(reply).split() == alone(prompt, 6, family)
        hits.append(cached(reply))
    assert hits == [0, 0, 100]


def test_a_seeded_request_runs_beside_a_stream_and_gets_its_own_reply(client):
    options = {"seed": -5, "temperature": 1, **ENDLESS}
    expected = text_of(client.complete(words(9), **options))
    with client.complete("w5", 10**6, stream=True, **ENDLESS) as chunks:
        next(chunks)
        assert text_of(client.complete(words(9), **options)) == expected
    client.wait_for(running=0)


# Attention in chunks, which can resume only at some lengths, and a state that padding would spoil.
@pytest.mark.parametrize("name", ["llama4", "olmo_hybrid"])
def test_neither_a_neighbour_nor_a_prefix_changes_a_reply(saved, serve, brake, tmp_path, name):
    folder = shutil.copytree(saved(), tmp_path / name)
    architectures.build(name).save_weights(str(folder / "model.safetensors"))
    config = architectures.configuration(name, importlib.import_module(f"mlx_lm.models.{name}"))
    (folder / "config.json").write_text(json.dumps(config))
    prompts = [words(60), words(5), " ".join([*words(60).split()[:52], words(8)])]
    stock = mlx_lm.load(folder)
    expected = [mlx_lm.generate(*stock, prompt, max_tokens=4).split() for prompt in prompts]
    client = serve("--model", folder)
    held = brake(client)
    sent = [client.send({"prompt": prompt, "max_tokens": 4}) for prompt in prompts[:2]]
    client.wait_for(running=0, waiting=2)
    held.release()
    replies = [read(one).words for one in sent]
    assert [*replies, text_of(client.complete(prompts[2], 4)).split()] == expected


def test_prompts_are_not_padded(serve, brake):
    client = serve()
    held = brake(client)
    sent = [client.send(request(f"w{n} {words(19 if n else 499, n)}", 1)) for n in range(8)]
    client.wait_for(running=0, waiting=8)
    held.release()
    assert {read(one).status for one in sent} == {200}
    assert client.metric("prompt_tokens_total") == 500 + 7 * 20


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("last_words", [b"", b"\r\n"], ids=["", "late CRLF"])
@pytest.mark.parametrize("steps", [0, 3], ids=["waiting", "running"])
def test_a_client_that_leaves_frees_its_place(client, brake, steps, last_words, stream):
    held, left = brake(client), client.metric("responses_total", status="499")
    connection = client.send(request(words(50), 500, stream=stream))
    client.wait_for(running=0, waiting=1)
    held.step(steps)
    connection.sock.sendall(last_words)
    client.wait_for_open(1)
    connection.sock.shutdown(socket.SHUT_WR)
    client.wait_for(running=0)
    connection.close()
    assert client.metric("responses_total", status="499") == left + 1
    usage = client.engine.manager.usage
    assert usage.blocks == usage.idle_blocks


def test_a_thousand_wait_and_one_too_many_is_refused(serve, brake, alone, monkeypatch):
    server._allow_more_files()
    client = serve("--decode-concurrency", 1)
    monkeypatch.setattr(limits, "OPEN_REQUESTS", 1001)
    first = client.send(request(words(9), 10**6, stream=True))
    client.wait_for(running=1)
    held = brake(client)  # its tokens would only cost time
    sent = [client.send(request(f"w{n % 96}", 1)) for n in range(1000)]
    client.wait_for(running=1, waiting=1000)
    held.release()
    refusal = client.ask(request("w5"))
    assert (refusal.status, refusal.headers["retry-after"]) == (429, "1")
    generated = client.metric("generated_tokens_total")
    wait_until(lambda: client.metric("generated_tokens_total") > generated + 20)
    for connection in sent[3:]:
        connection.close()
    client.wait_for(running=1, waiting=3)
    first.close()
    assert [read(one).words for one in sent[:3]] == [alone(f"w{n}", 1) for n in range(3)]


def test_a_client_that_does_not_read_holds_up_nobody(saved, serve, alone, monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_BYTES", 2**16)
    client = serve()
    # Small buffers and large chunks fill the connection soon.
    client.server._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**12)
    options = {"stream": True, "logprobs": 20, "n": 4}
    stalled = client.send(request("w5", 10**6, **options))
    client.wait_for_open(1)
    # Even a change of model, which waits for all that are running.
    reply = client.complete("w5", model=saved("qwen3"), **ENDLESS)
    assert text_of(reply).split() == alone("w5", 6, "qwen3")
    stalled.sock.settimeout(PATIENCE)
    *chunks, last = read(stalled).events
    assert "bytes behind" in last["error"]["message"]
    offsets = [c["choices"][0]["logprobs"]["text_offset"][0] for c in chunks[::4]]
    assert offsets == sorted(set(offsets))
