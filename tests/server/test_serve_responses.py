"""OpenAI's /v1/responses, through its own client."""

import json

import jsonschema
import openai
import pytest
from scripted import WEATHER, call
from serve_support import BLOCK_BYTES, MODEL, user, words

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
TOOLS = [{"type": "function", "name": n, "parameters": WEATHER} for n in ("weather", "traffic")]


def create(client, items="Hello", stream=False, **options):
    if not stream:
        return client.openai.responses.create(model=MODEL, input=items, **options)
    with client.openai.responses.stream(model=MODEL, input=items, **options) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert [item.id for item in done] == [item.id for item in response.output]
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == response.output_text
    return response


@both_ways
def test_an_exchange_of_many_turns(scripted, stream):
    items = [{"role": "developer", "content": "Go."}, user([{"type": "input_text", "text": "Hi"}])]
    options = {"instructions": "Be brief.", "tools": TOOLS, "store": False}
    for cities in (["Paris", "Zürich"], ["Paris"]):
        scripted.say("<think>Look.</think>Wait." + "".join(map(call, cities)))
        reply = create(scripted, items, stream, **options)
        reasoning, _, *calls = reply.output
        assert (reasoning.content[0].text, reply.output_text) == ("Look.", "Wait.")
        assert [json.loads(one.arguments)["city"] for one in calls] == cities
        items += reply.output
        items += [
            {"type": "function_call_output", "call_id": c.call_id, "output": "Sun"} for c in calls
        ]
    scripted.say("Sunny.")
    last = create(scripted, items, stream, **options)
    assert (last.output_text, last.status, last.usage.output_tokens) == ("Sunny.", "completed", 7)
    assert last.usage.input_tokens_details.cached_tokens >= reply.usage.input_tokens
    assert reply.usage.output_tokens_details.reasoning_tokens == 6
    assert "<|system|>Be brief.\n\nGo.<|end|><|user|>Hi" in scripted.script.prompt
    assert scripted.script.prompt.endswith(
        '<think>Look.</think>Wait.<tool_call>{"name": "weather", "arguments": {"city": "Paris"}}'
        "</tool_call><|end|><|tool|>Sun<|end|><|assistant|>"
    )


@both_ways
def test_the_tools_that_codex_offers(scripted, stream):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "namespace", "name": "maps", "description": "", "tools": TOOLS[:1]},
        {"type": "web_search"},
    ]
    options = {"tools": tools, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "1"}
    patch = '<tool_call>{"name": "patch", "arguments": {"input": "+a\\n"}}</tool_call>'
    scripted.say(patch + call("Paris", "maps__weather"))
    custom, function = create(scripted, stream=stream, **options).output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "+a\n")
    assert (function.namespace, function.name) == ("maps", "weather")
    result = {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Done"}
    scripted.say("")
    create(scripted, [user("Hello"), custom, function, result], **options)
    prompt = scripted.script.prompt
    assert patch + '<tool_call>{"name": "maps__weather"' in prompt and "<|tool|>Done" in prompt
    assert "start: /.+/" in prompt and "web_search" not in prompt


@both_ways
def test_a_reply_is_cut_short_only_if_asked(scripted, stream):
    scripted.say("abc")
    reply = create(scripted, stream=stream, max_output_tokens=2, top_logprobs=1)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [entry.token for entry in reply.output[0].content[0].logprobs] == ["a", "b"]
    if not stream:
        scripted.say("a" * 520)
        assert create(scripted).output_text == "a" * 520


def test_a_schema_and_tool_choice(scripted):
    options = {"reasoning": {"effort": "none"}}
    text = {"format": {"type": "json_schema", "name": "w", "schema": WEATHER, "strict": True}}
    jsonschema.validate(json.loads(create(scripted, text=text, **options).output_text), WEATHER)
    choice = {"type": "function", "name": "traffic"}
    (item,) = create(scripted, tools=TOOLS, tool_choice=choice, **options).output
    assert item.name == "traffic"
    jsonschema.validate(json.loads(item.arguments), WEATHER)


def test_a_prompt_that_cannot_fit_is_reported_where_codex_looks(serve):
    client = serve("--kv-cache-bytes", 2 * BLOCK_BYTES)
    with pytest.raises(openai.BadRequestError) as caught:
        create(client, words(40))
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.APIError, match="maximum context length is 32 tokens"):
        create(client, words(40), stream=True)
    last = client.ask({"input": words(40), "stream": True}, "/v1/responses").events[-1]
    assert last["type"] == "response.failed"
    assert last["response"]["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        ({"input": []}, "empty"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [*TOOLS, {"type": "file_search"}]}, "file_search"),
    ],
)
def test_what_needs_stored_state_or_a_hosted_tool_is_refused(scripted, body, message):
    with pytest.raises(openai.BadRequestError, match=message):
        create(scripted, extra_body=body)


def test_tools_that_come_as_an_item(scripted):
    items = [{"type": "additional_tools", "role": "developer", "tools": TOOLS}, user("Hi")]
    scripted.say(call("Paris"))
    assert create(scripted, items).output[0].name == "weather"
    assert '"traffic"' in scripted.script.prompt
    with pytest.raises(openai.BadRequestError, match="1,024 tools"):
        create(scripted, items, tools=TOOLS * 512)
