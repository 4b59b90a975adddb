"""Tool calls and schemas over chat completions."""

import json

import jsonschema
import openai
import pydantic
import pytest
from scripted import WEATHER, Script, call, save_byte_model
from serve_support import MODEL, paged_server, user

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def tool(name, **fields):
    return {"type": "function", "function": {"name": name, "parameters": WEATHER, **fields}}


def named(name):
    return {"type": "function", "function": {"name": name}}


TOOLS = [tool("weather"), tool("traffic")]


def calls_of(reply):
    calls = reply.choices[0].message.tool_calls or []
    return [(one.function.name, json.loads(one.function.arguments)) for one in calls]


@both_ways
def test_an_exchange_of_many_turns(scripted, stream):
    messages = [{"role": "system", "content": f"Be brief, {stream}."}, user("Weather?")]
    for cities in (["Paris", "Zürich"], ["Paris"]):
        scripted.say("<think>Look.</think>One moment." + "\n".join(map(call, cities)))
        reply = scripted.chat(messages, stream, tools=TOOLS)
        message = reply.choices[0].message
        assert calls_of(reply) == [("weather", {"city": city}) for city in cities]
        assert (message.content, message.reasoning) == ("One moment.", "Look.")
        assert reply.choices[0].finish_reason == "tool_calls"
        assert len({one.id for one in message.tool_calls}) == len(cities)
        messages.append(message.model_dump())
        messages += [
            {"role": "tool", "tool_call_id": one.id, "content": "Sun"} for one in message.tool_calls
        ]
    scripted.say("Sunny.")
    last = scripted.chat(messages, stream, tools=TOOLS)
    assert (last.choices[0].message.content, last.choices[0].finish_reason) == ("Sunny.", "stop")
    assert last.usage.prompt_tokens_details.cached_tokens >= reply.usage.prompt_tokens
    assert scripted.script.prompt.startswith("<|system|>" + json.dumps(TOOLS, ensure_ascii=False))
    assert scripted.script.prompt.endswith(
        '<think>Look.</think>One moment.<tool_call>{"name": "weather", "arguments": '
        '{"city": "Paris"}}</tool_call><|end|><|tool|>Sun<|end|><|assistant|>'
    )


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call>not JSON</tool_call>",
        '<tool_call>{"name": 1}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": {"city": "\\ud800"}}</tool_call>',
    ],
)
def test_a_call_that_cannot_be_read_comes_as_text(scripted, text):
    scripted.say(text)
    choice = scripted.chat(tools=TOOLS).choices[0]
    assert (choice.message.content, choice.finish_reason) == (text, "stop")


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_call_that_is_cut_short_is_no_call(scripted, tool_choice):
    scripted.say(call("Paris"))
    reply = scripted.chat(tools=TOOLS, tool_choice=tool_choice, max_tokens=20)
    assert (calls_of(reply), reply.choices[0].finish_reason) == ([], "length")


def test_a_stream_is_kept_alive_while_a_call_is_written(scripted, monkeypatch):
    monkeypatch.setattr("mlx_paged._server.reply._KEEP_ALIVE_SECONDS", -1)
    scripted.say(call("Paris"))
    answer = scripted.ask({"messages": [user("Hi")], "stream": True}, "/v1/chat/completions")
    assert answer.text.partition("data: ")[0].count(": keepalive") > 40


def test_parallel_calls_can_be_turned_off(scripted):
    scripted.say(call("Paris") + call("Zürich"))
    reply = scripted.chat(tools=TOOLS, parallel_tool_calls=False)
    assert calls_of(reply) == [("weather", {"city": "Paris"})]


ALLOWED = {"mode": "required", "tools": [named("traffic")]}


@both_ways
@pytest.mark.parametrize(
    ("tool_choice", "names"),
    [
        ("required", {"weather", "traffic"}),
        (named("traffic"), {"traffic"}),
        ({"type": "allowed_tools", "allowed_tools": ALLOWED}, {"traffic"}),
    ],
    ids=["required", "named", "allowed"],
)
def test_a_call_is_forced_after_the_reasoning(scripted, stream, tool_choice, names):
    scripted.say("<think>No.</think>I will not.")
    reply = scripted.chat(stream=stream, tools=TOOLS, tool_choice=tool_choice)
    ((name, arguments),) = calls_of(reply)
    jsonschema.validate(arguments, WEATHER)
    message = reply.choices[0].message
    assert name in names and (message.reasoning, message.content) == ("No.", None)


def test_tool_choice_none_keeps_the_prompt_and_forbids_calls(scripted):
    scripted.say("Well" + call("Paris"))
    reply = scripted.chat(tools=TOOLS, tool_choice="none")
    text = reply.choices[0].message.content
    assert calls_of(reply) == [] and text.startswith("Well") and "<tool_call>" not in text
    assert "traffic" in scripted.script.prompt


def test_a_strict_tool_need_not_be_called_but_is_held_to_its_schema(scripted):
    tools = [tool("weather", strict=True)]
    scripted.say("No.")
    assert scripted.chat(tools=tools).choices[0].message.content == "No."
    scripted.say("So:" + call("Rome"))
    reply = scripted.chat(tools=tools, parallel_tool_calls=False)
    assert reply.choices[0].message.content == "So:"
    jsonschema.validate(calls_of(reply)[0][1], WEATHER)


class Stop(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=4)
    minutes: int = pydantic.Field(ge=1, le=60)


class Trip(pydantic.BaseModel):
    stops: list[Stop] = pydantic.Field(min_length=1, max_length=2)
    is_direct: bool | None


def test_a_random_model_is_held_to_a_schema(scripted):
    reply = scripted.openai.chat.completions.parse(
        model=MODEL,
        messages=[user("A trip")],
        response_format=Trip,
        reasoning_effort="none",
        n=3,
        temperature=1,
        seed=0,
    )
    trips = [choice.message.parsed for choice in reply.choices]
    assert len({trip.model_dump_json() for trip in trips}) == 3


@both_ways
def test_json_comes_after_the_reasoning_and_may_quote_a_marker(scripted, stream):
    answer = '{"a": "<think>"}'
    tokens = scripted.script.tokenizer.encode
    scripted.say("Hm.</think>\n\n")
    # Letter by letter, since a grammar takes no special token for text.
    scripted.script.reply[-1:] = [token for letter in answer for token in tokens(letter)]
    options = {"chat_template_kwargs": {"opens_thinking": True}}
    reply = scripted.chat(stream=stream, response_format={"type": "json_object"}, **options)
    assert (reply.choices[0].message.reasoning, reply.choices[0].message.content) == ("Hm.", answer)


def test_a_schema_leaves_tools_callable_and_holds_text_completions_too(scripted):
    response_format = {"type": "json_schema", "json_schema": {"name": "w", "schema": WEATHER}}
    scripted.say(call("Paris"))
    reply = scripted.chat(tools=TOOLS, response_format=response_format)
    assert calls_of(reply) == [("weather", {"city": "Paris"})]
    scripted.say(None)
    text = scripted.complete("x", 99, response_format=response_format).choices[0].text
    jsonschema.validate(json.loads(text), WEATHER)


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (schema_format({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema_format({"type": "integer", "minimum": 2, "maximum": 1}), "cannot be enforced"),
        (schema_format({"$ref": "#/nowhere"}), "cannot be enforced"),
        (schema_format({"enum": list(range(10_000))}), "more than 10,000 values"),
        (schema_format({}) | {"ignore_eos": True}, "ignore_eos"),
        ({"tool_choice": "required"}, "no tool to call"),
        ({"tool_choice": named("rain"), "tools": TOOLS}, "'rain', which is not among"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools.0.type"),
    ],
)
def test_what_cannot_be_enforced_is_refused(scripted, body, message):
    with pytest.raises(openai.BadRequestError, match=message):
        scripted.chat(**body)


def test_a_long_chain_of_references_does_not_overflow_the_stack(scripted):
    links = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(3300)}
    scripted.say("[[]]")
    reply = scripted.chat(**schema_format({"$ref": "#/$defs/0", "$defs": links | {"3300": {}}}))
    assert reply.choices[0].message.content == "[[]]"


def test_a_model_whose_template_knows_no_tools_is_told_of_them(tmp_path):
    template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}<|assistant|>"
    script = Script()
    with paged_server("--model", save_byte_model(tmp_path, template), processor=script) as client:
        script.say(call("Paris"))
        message = client.chat(tools=TOOLS).choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Sun"}
        script.say("</think>")
        messages = [user("Hello"), message.model_dump(), result]
        reply = client.chat(messages, tools=TOOLS, tool_choice=named("traffic"))
        assert json.dumps(TOOLS[1]["function"], ensure_ascii=False) in script.prompt
        assert call("Paris") in script.prompt
        script.say("")
        client.chat(messages)
    assert calls_of(reply)[0][0] == "traffic"
    assert call("Paris") + "<|user|><tool_response>\nSun\n" in script.prompt


def test_a_function_that_is_not_wrapped_reaches_the_template_as_it_is(scripted):
    scripted.say(call("Paris"))
    reply = scripted.chat(tools=[{"name": "weather"}])
    assert calls_of(reply) == [("weather", {"city": "Paris"})]
    assert scripted.script.prompt.startswith('<|system|>[{"name": "weather"}]')


@pytest.mark.parametrize("arguments", ['{"a":', '{"a": "\\ud83d"}'])
def test_an_earlier_call_that_is_no_json_is_refused(scripted, arguments):
    calls = [{"function": {"name": "weather", "arguments": arguments}}]
    with pytest.raises(openai.BadRequestError, match="earlier call to weather"):
        scripted.chat([{"role": "assistant", "tool_calls": calls}])


def test_a_pattern_that_cannot_be_enforced_is_passed_over_unless_the_tool_is_strict(scripted):
    def ask(city, strict=False):
        parameters = {"properties": {"city": city}, "required": ["city"]}
        tools = [tool("weather", parameters=parameters, strict=strict)]
        scripted.say(call("Paris"))
        return calls_of(scripted.chat(tools=tools, tool_choice=named("weather")))[0][1]

    ahead = {"type": "string", "pattern": "^(?!x)", "maxLength": 2}
    assert ask(ahead) == {"city": "Pa"}
    assert ask({"$ref": "#/nowhere"}) == {"city": "Paris"}
    with pytest.raises(openai.BadRequestError, match="look-ahead"):
        ask(ahead, strict=True)
