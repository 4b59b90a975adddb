"""Bodies drawn from each route's own schema, whole and damaged, get no 500 and no hang."""

import os
import random

import pytest
from scripted import WEATHER
from serve_support import shared_server

from mlx_paged._server.app import PROTOCOLS

# More, from other seeds: MLX_PAGED_FUZZ=5000 pytest tests/server/test_serve_fuzz.py
EXAMPLES = int(os.environ.get("MLX_PAGED_FUZZ", 120))

STRINGS = [
    "",
    " ",
    "a",
    "weather",
    "{}",
    '{"a": 1',
    "\0",
    "é€😀",
    "<think>",
    "<|end|>",
    "1",
    "none",
]
INTEGERS = [0, 1, 2, 3, 20, -1, 2**31, 2**64, 10**30]
NUMBERS = [0, 1, 0.5, 1e-300, 1e-40, 3e38, 1e308, -1.5]
SCHEMAS = [
    *({}, WEATHER, {"type": "string", "maxLength": -1}, {"properties": {"a": True, "b": 1}}),
    *({"$ref": "#"}, {"properties": [], "required": [1]}, {"type": ["a"]}, {"enum": []}),
]
JUNK = [None, True, *STRINGS, *INTEGERS, *NUMBERS, [], [[]], [None], *SCHEMAS]
# These would name files, start a process, or let a reply run long.
FIXED = {"model": "any", "adapters": None, "draft_model": None, "n": 2}
LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


class Drawer:
    """A value that fits a schema, except where it is damaged on purpose."""

    def __init__(self, schema, seed):
        self._definitions, self._random = schema.get("$defs", {}), random.Random(seed)
        self._damage = self._random.choice([0, 0, 0.03])

    def draw(self, schema):
        choose, chance = self._random.choice, self._random.random
        if chance() < self._damage:
            return choose(JUNK)
        match schema:
            case {"$ref": reference}:
                return self.draw(self._definitions[reference.rpartition("/")[2]])
            case {"anyOf": options} | {"oneOf": options}:
                return self.draw(choose(options))
            case {"const": value}:
                return value
            case {"enum": values}:
                return choose(values)
            case {"properties": fields}:
                share = min(0.5, 4 / len(fields))
                names = [n for n in fields if n in schema.get("required", ()) or chance() < share]
                return {name: self.draw(fields[name]) for name in names}
            case {"type": "object", "additionalProperties": True}:
                return choose(SCHEMAS)
            case {"type": "object"}:
                return {choose(STRINGS): choose([*NUMBERS, *STRINGS])}
            case {"type": "array"}:
                count = choose(range(schema.get("minItems", 0), 4))
                return [self.draw(schema["items"]) for _ in range(count)]
            case {"type": "integer" | "number" as kind}:
                least, most = schema.get("minimum", -2), schema.get("maximum", 1e309)
                values = INTEGERS if kind == "integer" else NUMBERS
                return choose([value for value in values if least <= value <= most])
            case {"type": "string"}:
                return choose(STRINGS[schema.get("minLength", 0) :])
            case {"type": "boolean"}:
                return chance() < 0.5
        return None


@pytest.fixture(scope="module")
def fuzzed(byte_model):
    with shared_server("--model", byte_model, "--served-model-name", "*") as client:
        yield client


@pytest.mark.parametrize("path", [path for path in PROTOCOLS if path.startswith("/v1")])
def test_fuzz(fuzzed, path, caplog):
    def good_reply():
        return fuzzed.chat(max_tokens=5).choices

    expected, schema, served = good_reply(), PROTOCOLS[path].model_json_schema(), 0
    for seed in range(EXAMPLES):
        body = Drawer(schema, f"{path} {seed}").draw(schema)
        if not isinstance(body, dict):
            continue
        body |= {name: FIXED[name] for name in FIXED if name in body}
        body |= {name: 3 for name in LIMITS if name in schema["properties"]}
        answer = fuzzed.ask(body, path)
        assert answer.status in (200, 400), (body, answer.text)
        if answer.status == 400:
            assert answer.message
        elif answer.headers["content-type"] == "text/event-stream":
            last = answer.events[-1]
            endings = ("message_stop", "response.completed", "response.incomplete")
            # That a schema such as {"$ref": "#"} allows no text shows only at the first token.
            is_dead_end = "The schema cannot be enforced" in answer.text
            assert last == "[DONE]" or last.get("type") in endings or is_dead_end, (body, last)
        served += answer.status == 200
    assert served > EXAMPLES / 6 and good_reply() == expected
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
