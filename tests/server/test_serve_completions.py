"""OpenAI's chat and text completions: stops, logprobs, `n`, reasoning, and the shape of streams."""

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from scripted import Script
from serve_support import ENDLESS, MODEL, paged_server, text_of, user, words

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
CAPITAL = "The capital of France is Paris."


@both_ways
@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("France", "The capital of "),  # inside the token " France is"
        (["x", "", "is Par"], "The capital of France "),
        ("Paris!", CAPITAL),
    ],
)
def test_stop_strings(scripted, stream, stop, text):
    scripted.say(CAPITAL)
    choice = scripted.chat(stream=stream, stop=stop).choices[0]
    assert (choice.message.content, choice.finish_reason) == (text, "stop")


@pytest.fixture(scope="module")
def logprobs_after(saved):
    model, _ = mlx_lm.load(saved())

    def logprobs_after(tokens):
        logits = model(mx.array([tokens]))[0, -1]
        return np.array(logits - mx.logsumexp(logits))

    return logprobs_after


@both_ways
def test_chat_logprobs(client, logprobs_after, stream):
    options = {"logprobs": True, "top_logprobs": 20, "temperature": 2, "seed": 3, "max_tokens": 4}
    choice = client.chat("w5 w6", stream, **options).choices[0]
    entries, tokens = choice.logprobs.content, [1, 5, 6, 4, 2]
    assert "".join(entry.token for entry in entries).split() == choice.message.content.split()
    assert len(entries) == 4 and any(e.token != e.top_logprobs[0].token for e in entries)
    for entry in entries:
        expected = logprobs_after(tokens)
        assert entry.logprob == pytest.approx(expected[entry.id], abs=1e-4)
        assert (entry.token, bytes(entry.bytes)) == (f" w{entry.id}", b" w%d" % entry.id)
        assert [top.id for top in entry.top_logprobs] == np.argsort(-expected)[:20].tolist()
        best = pytest.approx(np.sort(expected)[::-1][:20], abs=1e-4)
        assert [top.logprob for top in entry.top_logprobs] == best
        tokens.append(entry.id)


@both_ways
def test_logprobs_of_parts_of_a_character(scripted, stream):
    scripted.say("né€")
    choice = scripted.chat(stream=stream, logprobs=True).choices[0]
    assert bytes(b for entry in choice.logprobs.content for b in entry.bytes) == "né€".encode()
    assert choice.message.content == "né€"


def test_an_impossible_token_has_a_number_as_its_logprob(client):
    bias = {str(token): "-inf" for token in range(1, 97)}
    entry = client.chat("w5", logit_bias=bias, top_logprobs=2, max_tokens=1).choices[0].logprobs
    assert [top.logprob for top in entry.content[0].top_logprobs] == [0, -9999]


def test_text_logprobs(scripted):
    scripted.say("a France is b")
    whole = scripted.complete("x", logprobs=2).choices[0].logprobs
    assert (whole.tokens, whole.text_offset) == (["a", " France is", " ", "b"], [0, 1, 11, 12])
    assert [len(top) for top in whole.top_logprobs] == [2] * 4
    assert [max(top.values()) for top in whole.top_logprobs] == whole.token_logprobs
    chunks = [
        chunk.choices[0].logprobs for chunk in scripted.complete("x", stream=True, logprobs=0)
    ]
    assert [offset for chunk in chunks for offset in chunk.text_offset] == whole.text_offset
    scripted.say(" éa")
    choice = scripted.complete("x", logprobs=0).choices[0]
    assert (choice.text, choice.logprobs.text_offset) == (" éa", [0, 1, 1, 2])


def test_n_choices_differ_and_repeat_with_a_seed(client):
    options = {"n": 3, "temperature": 1, "seed": 7, "max_tokens": 8, **ENDLESS}
    whole, streamed = (client.chat(words(20), stream, **options) for stream in (False, True))
    texts = [choice.message.content for choice in whole.choices]
    assert len(set(texts)) == 3 and [choice.index for choice in whole.choices] == [0, 1, 2]
    assert [choice.message.content for choice in streamed.choices] == texts
    for usage in (whole.usage, streamed.usage):
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (23, 24, 47)


@pytest.mark.parametrize(
    "prompts", [["w5 w6", "w7"], [[5, 6], [7]], [5, 6]], ids=["texts", "lists", "tokens"]
)
def test_prompts_as_lists_and_as_tokens(client, alone, prompts):
    reply = client.complete(prompts, 3, n=2, echo=True, **ENDLESS)
    texts = ["w5 w6"] * 2 + ["w7"] * 2 * (prompts != [5, 6])
    expected = [(index, " ".join([text, *alone(text, 3)])) for index, text in enumerate(texts)]
    assert [(choice.index, choice.text) for choice in reply.choices] == expected


def test_ignore_eos(client):
    replies = [client.complete("w5", logit_bias={"96": 1000}, ignore_eos=x) for x in (False, True)]
    assert [reply.usage.completion_tokens for reply in replies] == [1, 6]


@both_ways
@pytest.mark.parametrize("opens", [False, True], ids=["the model opens it", "the template does"])
def test_reasoning(scripted, stream, opens):
    scripted.say("<think>" * (not opens) + "Hm.</think>Yes.")
    reply = scripted.chat(stream=stream, chat_template_kwargs={"opens_thinking": opens})
    message = reply.choices[0].message
    assert (message.reasoning, message.content) == ("Hm.", "Yes.")
    assert reply.usage.completion_tokens_details.reasoning_tokens == 4


def test_a_marker_that_a_user_quotes_opens_no_reasoning(scripted):
    scripted.say("A tag.")
    assert scripted.chat("What is <think>?").choices[0].message.content == "A tag."


def test_reasoning_goes_back_to_the_template_and_can_be_turned_off(scripted):
    scripted.say("")
    earlier = {"role": "assistant", "content": "b", "reasoning": "hm"}
    scripted.chat([{"role": "developer", "content": "s"}, earlier], reasoning_effort="none")
    expected = (
        "<|system|>s<|end|><|assistant|><think>hm</think>b<|end|><|assistant|><think></think>"
    )
    assert scripted.script.prompt == expected


def test_a_request_for_reasoning_overrules_the_flag_and_a_template_may_begin_it(byte_model):
    template = "{{ messages[0].content }}{% if enable_thinking %}<think>Well,{% endif %}"
    flags = "--chat-template", template, "--chat-template-args", '{"enable_thinking": false}'
    with paged_server("--model", byte_model, *flags, processor=(script := Script())) as client:
        script.say("a")
        assert client.chat().choices[0].message.content == "a"
        script.say("a")
        assert client.chat(reasoning_effort="low").choices[0].message.reasoning == "a"
        script.say("a")
        body = {"messages": [user("Hello")], "max_tokens": 9, "thinking": {"type": "adaptive"}}
        reply = client.ask(body, "/v1/messages").json
        assert reply["content"][0]["thinking"] == "a"
        assert reply["usage"]["output_tokens_details"]["thinking_tokens"] > 0


def test_several_system_messages_suit_a_template_that_takes_one(scripted):
    scripted.say("")
    roles = "system", "system", "user", "developer", "assistant", "system"
    scripted.chat([{"role": role, "content": str(place)} for place, role in enumerate(roles)])
    assert scripted.script.prompt.replace("<|end|>", "") == (
        "<|system|>0\n\n1<|user|>2\n\n3<|assistant|>4<|user|>5<|assistant|>"
    )


@pytest.mark.parametrize("text", ["<think>a</think>b<tool_call>", "\n", "a <"])
def test_no_text_is_lost(scripted, text):
    scripted.say(text)
    assert text_of(scripted.complete("x", 20)) == text
    if "think" not in text:
        scripted.say(text)
        assert scripted.chat().choices[0].message.content == text


def test_the_events_of_a_stream(serve):
    body = {"prompt": words(40), "max_tokens": 2, "stream": True, **ENDLESS}
    client = serve("--prefill-step-size", 16)
    answer = client.ask(body | {"stream_options": {"include_usage": True}})
    assert answer.headers["content-type"] == "text/event-stream"
    assert ": keepalive 16/40\n\n: keepalive 32/40\n\n" in answer.text
    *chunks, usage, done = answer.events
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None, "length"]
    assert (usage["choices"], usage["usage"]["total_tokens"], done) == ([], 42, "[DONE]")
    assert len(client.ask(body).events) == 3


@pytest.mark.download
def test_a_real_model():
    mx.disable_compile()
    with paged_server("--model", "HuggingFaceTB/SmolLM2-135M-Instruct") as client:
        question = [user("What is the capital of France?")]
        choice = client.chat(question, stop=["France"]).choices[0]
        assert (choice.message.content, choice.finish_reason) == ("The capital of ", "stop")
        schema = {"properties": {"city": {"type": "string"}}, "required": ["city"]}
        schema |= {"type": "object", "additionalProperties": False}
        text = {"format": {"type": "json_schema", "name": "capital", "schema": schema}}
        reply = client.openai.responses.create(model=MODEL, input=question, text=text)
        assert reply.output_text == '{"city": "Paris"}'
