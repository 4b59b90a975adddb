"""Anthropic's /v1/messages, through its own client."""

import anthropic
import jsonschema
import pydantic
import pytest
from scripted import WEATHER, call
from serve_support import BLOCK_BYTES, ENDLESS, MODEL, user, words

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
TOOLS = [{"name": name, "input_schema": WEATHER} for name in ("weather", "traffic")]


def create(client, messages="Hello", stream=False, max_tokens=200, **options):
    messages = [user(messages)] if isinstance(messages, str) else messages
    options |= {"model": MODEL, "messages": messages, "max_tokens": max_tokens}
    if not stream:
        return client.anthropic.messages.create(**options)
    with client.anthropic.messages.stream(**options) as events:
        return events.get_final_message()


def text(content):
    return {"type": "text", "text": content}


def prompt_length(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


@both_ways
def test_an_exchange_of_many_turns_as_claude_code_has_them(scripted, stream):
    messages, previous = [user("Weather?")], None
    for turn, cities in enumerate((["Paris", "Zürich"], ["Paris"], [])):
        header = text(f"x-anthropic-billing-header: cc_version=2.1; cch={turn};")
        system = [header, text("Be brief.") | {"cache_control": {"type": "ephemeral"}}, text("Go.")]
        options = {"system": system, "tools": TOOLS, "thinking": {"type": "adaptive"}}
        scripted.say("<think>Look.</think>\n" + ("\n".join(map(call, cities)) or "Sunny."))
        reply = create(scripted, messages, stream, **options)
        thinking, *blocks = reply.content
        assert thinking.thinking == "Look." and thinking.signature
        count = scripted.anthropic.messages.count_tokens(model=MODEL, messages=messages, **options)
        assert count.input_tokens == prompt_length(reply.usage)
        assert not previous or reply.usage.cache_read_input_tokens >= prompt_length(previous.usage)
        if cities:
            assert [(b.name, b.input) for b in blocks] == [("weather", {"city": c}) for c in cities]
            assert reply.stop_reason == "tool_use"
            results = [
                {"type": "tool_result", "tool_use_id": block.id, "content": [text("Sun")]}
                for block in blocks
            ]
            messages += [{"role": "assistant", "content": reply.content}, user(results)]
            messages.append({"role": "system", "content": f"{turn} left"})
        previous = reply
    assert ([block.text for block in blocks], reply.stop_reason) == (["\nSunny."], "end_turn")
    assert "<|end|><|system|>Be brief.\n\nGo.<|end|><|user|>Weather?" in scripted.script.prompt
    assert scripted.script.prompt.endswith(
        '<think>Look.</think><tool_call>{"name": "weather", "arguments": {"city": "Paris"}}'
        "</tool_call><|end|><|tool|>Sun\n\n1 left<|end|><|assistant|>"
    )


@both_ways
def test_why_a_reply_ends(scripted, stream):
    for options, expected in (
        ({"stop_sequences": ["France"]}, ("Of ", "stop_sequence", "France", 3)),
        ({"max_tokens": 2}, ("Of", "max_tokens", None, 2)),
    ):
        scripted.say("Of France is")
        reply = create(scripted, stream=stream, **options)
        ending = reply.stop_reason, reply.stop_sequence, reply.usage.output_tokens
        assert (reply.content[0].text, *ending) == expected
    assert scripted.script.prompt.endswith("<think></think>")  # thinking was not asked for


def test_a_reply_that_fills_the_budget_and_a_prompt_that_cannot_fit(serve):
    client = serve("--kv-cache-bytes", 2 * BLOCK_BYTES)
    reply = create(client, words(20), max_tokens=20_000, extra_body=ENDLESS)
    assert reply.stop_reason == "model_context_window_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 43 tokens > 32 max"):
        create(client, words(40), stream=True)
    count = client.anthropic.messages.count_tokens(model=MODEL, messages=[user(words(40))])
    assert count.input_tokens == 43


def test_the_order_of_events(scripted):
    scripted.say("a" + call("Paris"))
    body = {"messages": [user("Hi")], "max_tokens": 99, "stream": True, "tools": TOOLS}
    answer = scripted.ask(body, "/v1/messages?beta=true")
    kinds = [event["type"] for event in answer.events]
    assert [line[7:] for line in answer.text.split("\n") if line.startswith("event: ")] == kinds
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    expected = ["message_start", *block, *block, "message_delta", "message_stop"]
    assert [kind for kind in kinds if kind != "ping"] == expected


def test_a_last_message_of_the_assistants_is_continued(scripted):
    scripted.say(" Paris")
    reply = create(scripted, [user("Where?"), {"role": "assistant", "content": "In"}])
    assert reply.content[0].text == " Paris" and scripted.script.prompt.endswith("<|assistant|>In")
    scripted.say(" yes</think>Paris")
    begun = {"role": "assistant", "content": "<think>So"}
    thinking, answer = create(scripted, [user("Where?"), begun]).content
    assert (thinking.thinking, answer.text) == (" yes", "Paris")


def test_documents_and_failed_tools_reach_the_model(scripted):
    source = {"type": "text", "media_type": "text/plain", "data": "Body"}
    use = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "No city", "is_error": True}
    messages = [
        user([{"type": "document", "source": source, "title": "Title"}]),
        {"role": "assistant", "content": [use]},
        user([result, text("Again")]),
    ]
    scripted.say("")
    assert create(scripted, messages).content == []
    assert scripted.script.prompt.startswith("<|user|>Title\nBody<|end|>")
    assert "<|tool|>The tool failed.\n\nNo city<|end|><|user|>Again" in scripted.script.prompt


@pytest.mark.parametrize(
    "tool_choice",
    [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "traffic"}],
)
def test_tool_choice(scripted, tool_choice):
    (block,) = create(scripted, tools=TOOLS, tool_choice=tool_choice).content
    assert block.name == tool_choice.get("name", block.name)
    jsonschema.validate(block.input, WEATHER)


def test_a_schema(scripted):
    class Verdict(pydantic.BaseModel):
        is_true: bool

    reply = scripted.anthropic.messages.parse(
        model=MODEL, messages=[user("Well?")], max_tokens=99, output_format=Verdict
    )
    assert isinstance(reply.parsed_output, Verdict)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"messages": [user([{"type": "container_upload"}])]}, "container_upload"),
        ({"messages": [user([{"type": "text"}])]}, "messages.0.content.0.text"),
    ],
)
def test_errors_have_anthropics_shape(scripted, options, message):
    with pytest.raises(anthropic.BadRequestError, match=message) as caught:
        create(scripted, extra_body=options)
    error = anthropic.types.ErrorResponse.model_validate(caught.value.body).error
    assert error.type == "invalid_request_error"
