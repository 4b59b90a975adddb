"""No request can end the generating thread, or take another with it."""

import concurrent.futures
import logging
from time import sleep

import anthropic
import mlx.core as mx
import openai
import pytest
from serve_support import ENDLESS, MODEL, read, text_of, user, words

BAD_BODIES = [
    ({"prompt": ""}, "prompt is empty"),
    ({"prompt": []}, "prompt is empty"),
    ({"prompt": None}, "prompt: Field required"),
    ({"prompt": [1, "w2"]}, "prompt."),
    ({"prompt": [1, 97]}, "token 97"),
    ({"prompt": [10**30]}, "the model's are 0 to 96"),
    ({"prompt": ["w1"] * 65, "n": 2}, "at most 128"),
    ({"max_tokens": 0}, "max_tokens must be at least 1"),
    ({"temperature": -1}, "temperature must be at least 0"),
    ({"temperature": "1"}, "temperature must be a valid number"),
    ({"xtc_probability": 0.5, "xtc_threshold": 0.9}, "xtc_threshold"),
    ({"logit_bias": {"97": 1}}, "logit_bias has token 97"),
    ({"logit_bias": {"1": None}}, "logit_bias.1"),
    ({"logit_bias": {"a": 1}}, "logit_bias"),
    ({"logit_bias": {"1": 10**400}}, "logit_bias"),
    ({"repetition_penalty": 10**400}, "repetition_penalty"),
    ({"repetition_penalty": 1e-40}, "repetition_penalty must be at least"),
    ({"stop": [["w1"]]}, "stop.0 must be a valid string"),
    ({"logprobs": 21}, "logprobs must be at most 20"),
    ({"stream": True, "stream_options": 1}, "stream_options"),
    ({"draft_model": []}, "draft_model"),
    # Options that would change the reply, and that we cannot honour.
    ({"suffix": "w6"}, "suffix is not supported"),
    ({"best_of": 3}, "best_of is not supported"),
    ({"echo": True, "logprobs": 1}, "echo is not supported"),
    ({"guided_regex": "a"}, "guided_regex is not supported"),
    ({"messages": [user("w5")], "audio": {"voice": "a"}}, "audio is not supported"),
    ({"messages": [user("w5")], "modalities": ["audio"]}, "modalities"),
    ({"messages": [user("w5")], "web_search_options": {}}, "web_search_options"),
    ({"messages": [user("w5")], "functions": [{"name": "a"}]}, "functions is not supported"),
    ({"messages": [user([{"type": "input_audio"}])]}, "input_audio"),
    ({"messages": []}, "messages"),
    ({"messages": [user("w5")], "chat_template_kwargs": {"tokenize": 1}}, "tokenize"),
]


def test_bad_requests_leave_a_running_one_alone(client, brake, alone):
    held = brake(client)
    good = client.send({"prompt": words(9), "max_tokens": 20, **ENDLESS})
    client.wait_for(running=0, waiting=1)
    held.step(3)
    for body, message in BAD_BODIES:
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        answer = client.ask({"prompt": "w5", **body}, path)
        assert answer.status == 400 and message in answer.message, (body, answer.text)
    held.release()
    assert read(good).words == alone(words(9), 20)


def test_a_bias_that_forbids_every_token(client):
    with pytest.raises(openai.BadRequestError, match="leaves no token"):
        client.complete("w5", logit_bias={str(token): "-inf" for token in range(97)})


def test_a_template_says_why_it_refuses(serve):
    client = serve("--chat-template", "{{ raise_exception('never') }}")
    with pytest.raises(openai.BadRequestError, match="TemplateError: never"):
        client.chat([user("w5"), {"role": "system", "content": "w6"}])


def test_a_table_of_positions_is_not_overrun(serve):
    client = serve(family="gpt2")
    with pytest.raises(openai.BadRequestError, match="maximum context length is 256 tokens"):
        client.complete(words(257))
    reply = client.complete(words(250), 99, **ENDLESS)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (7, "length")


def test_a_prompt_past_the_context_length_is_served_with_a_warning(client, caplog):
    assert client.complete(words(4097), 1).usage.prompt_tokens == 4097
    assert "past the model's context length of 4096" in caplog.text


def fault(tokens, logits):
    """Fails a request that has w90 in its prompt, some tokens into its reply."""
    if 90 in tokens[:2].tolist() and len(tokens) > 7:
        raise RuntimeError("a fault")
    return logits


def test_a_fault_reaches_its_client_in_its_own_protocol_and_no_other(serve, alone):
    client = serve(processor=fault)
    good = client.send({"prompt": "w5", "max_tokens": 40, **ENDLESS})
    with pytest.raises(openai.InternalServerError, match="RuntimeError: a fault"):
        client.complete("w90", 20, **ENDLESS)
    options = {"model": MODEL, "stream": True, "extra_body": ENDLESS}
    with pytest.raises(openai.APIError, match="a fault"):
        list(client.complete("w90", 20, stream=True, **ENDLESS))
    with pytest.raises(openai.APIError, match="a fault"):
        list(client.openai.responses.create(input="w90", **options))
    with pytest.raises(anthropic.APIStatusError, match=r"a fault.*api_error"):
        list(client.anthropic.messages.create(messages=[user("w90")], max_tokens=20, **options))
    assert read(good).words == alone("w5", 40)
    assert client.metric("responses_total", status="500") == 4


def test_an_engine_that_fails_is_replaced(serve, alone, monkeypatch):
    client = serve()
    client.engine.step = lambda: mx.zeros(-1)
    # A slow log gives the client time to retry before the server is done with the failure.
    monkeypatch.setattr(logging.getLogger("mlx_paged.serve"), "exception", lambda _: sleep(0.2))
    with pytest.raises(openai.InternalServerError):
        client.complete("w5")
    assert text_of(client.complete("w5", **ENDLESS)).split() == alone("w5", 6)


def test_stopping_tells_every_client(saved, serve, brake):
    client = serve("--decode-concurrency", 1)
    held = brake(client)
    body = {"prompt": "w5", "max_tokens": 50, **ENDLESS}
    sent = [client.send(body), client.send(body)]
    client.wait_for(running=0, waiting=2)
    held.step()
    with concurrent.futures.ThreadPoolExecutor() as clients:
        sent.append(client.send(body | {"model": saved("qwen3")}))
        answers = clients.map(read, sent)
        client.wait_for_open(3)
        client.server.stop()
        assert [(one.status, one.message) for one in answers] == [
            (503, "The server is shutting down.")
        ] * 3


CITED = {"type": "document", "source": {"type": "text", "data": ""}, "citations": {"enabled": True}}


@pytest.mark.parametrize(
    ("path", "body", "name"),
    [
        ("messages", {"thread": {"type": "continue"}}, "thread"),
        ("messages", {"compaction": {"type": "summarize"}}, "compaction"),
        ("messages", {"messages": [user([CITED])]}, "citations"),
        ("messages", {"stop": ["a"]}, "stop_sequences"),
        ("responses", {"response_format": {"type": "json_object"}}, "text.format"),
        ("responses", {"max_tokens": 1}, "max_output_tokens"),
        ("chat/completions", {"continue_final_message": True}, "continue_final_message"),
        (
            "chat/completions",
            {"response_format": {"type": "json_object", "schema": CITED}},
            "schema",
        ),
    ],
)
def test_an_option_that_would_change_the_reply_is_not_passed_over(client, path, body, name):
    limit = {"max_output_tokens" if path == "responses" else "max_tokens": 1}
    answer = client.ask({"messages": [user("w5")], "input": "w5"} | limit | body, f"/v1/{path}")
    assert answer.status == 400 and name in answer.message


def test_an_option_that_is_not_in_use_may_have_any_value_that_mlx_lm_takes(client):
    assert client.complete("w5", 1, xtc_threshold=1.0).usage.completion_tokens == 1
