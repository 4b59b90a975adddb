"""Writes the grammar of a reply, in llguidance's dialect of Lark.

Reasoning comes first and is free. A tool call is held to the syntax that the model was trained on.
"""

import json
from collections.abc import Iterable
from typing import Any

import llguidance

from ..errors import unsupported
from ..query import Json, Tool, ToolUse
from ..replies.call_syntax import INDEX, KEY, NAME, Argument, arguments_of
from ..replies.dialect import Dialect

# With free white space, a weak model can write it until `max_tokens`.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# What an object's schema may say if its arguments are written one by one.
_PLAIN_OBJECT = {
    *("type", "properties", "required", "additionalProperties", "title", "description"),
    *("$defs", "definitions", "$schema", "$id", "$comment", "default", "examples"),
}
_ANY = "/(?s:.*)/"


class LarkWriter:
    """Each method returns an expression, and adds the rules that it uses."""

    def __init__(self, dialect: Dialect) -> None:
        self._tokenizer, self._syntax = dialect.tokenizer, dialect.syntax
        self._vocabulary = dialect.vocabulary()
        self._names: dict[str, str] = {}
        # Free text may not spell these, or the reply would be split where the grammar is not.
        self._markers = [self._syntax.start, *filter(None, [self._tokenizer.think_start])]

    def write(self, schema: Json | None, use: ToolUse, state: str | None, may_think: bool) -> str:
        if state is None:
            start = self._json(schema)
        elif state == "header":
            start = self._addressed_reply(schema, use)
        else:
            start = f"{self._reasoning(state, may_think)} {self._reply(schema, use)}"
        rules = (f"{name}{body}" for body, name in self._names.items())
        return "\n".join([f"start: {start}", *rules])

    def _reasoning(self, state: str, may_think: bool) -> str:
        tokenizer = self._tokenizer
        if state == "reasoning":
            return self._text_until(tokenizer.think_end, self._markers)
        if tokenizer.has_thinking and may_think:
            thought = self._text_until(tokenizer.think_end, self._markers)
            return f"({self._literal(tokenizer.think_start)} {thought})?"
        return ""

    def _reply(self, schema: Json | None, use: ToolUse) -> str:
        framing = ""
        if markers := self._tokenizer.structural_markers:
            framing = _either(map(self._literal, markers)) + "{0,2}"
        space, start = r"/[ \n]{1,2}/?", self._syntax.start
        is_free = schema is None and not use.is_required
        options = []
        if is_free:
            options.append(f"{self._text(self._markers)} {framing}")
        elif not use.is_required:
            options.append(f"{space} {self._json(schema)}")
        if use.callable and is_free and not framing:
            options.append(f"{self._text_until(start, self._markers)} {self._calls(use)}")
        elif use.callable:
            lead = f"{self._text(self._markers)} {framing}" if is_free else space
            options.append(f"{lead} {self._literal(start)} {self._calls(use)}")
        return f"{framing} {_either(options)}"

    def _addressed_reply(self, schema: Json | None, use: ToolUse) -> str:
        """Muse Spark's replies are messages, each with a header that names its recipient."""

        def header(recipients: Iterable[str]) -> str:
            names = _either(map(self._literal, recipients))
            return f'" "? "to=" {names} {self._literal("<|message|>")}'

        thought = self._text_until("<|eom|>", self._markers)
        reasoning = f"({header(['self'])} {thought} {self._literal('<|start|>assistant')})?"
        options = []
        if not use.is_required:
            answer = self._text(self._markers) if schema is None else self._json(schema)
            options.append(f"{header(['user'])} {answer}")
        if use.callable:
            recipient = header(tool.name for tool in use.callable)
            options.append(f"{recipient} {self._literal(self._syntax.start)} {self._calls(use)}")
        return f"{reasoning} {_either(options)}"

    def _calls(self, use: ToolUse) -> str:
        """All that follows the start marker."""
        syntax = self._syntax
        call = self._rule(_either(map(self._call, use.callable)))
        more = f"({self._literal(syntax.between_calls)} {call})*" if use.is_parallel else ""
        opening, closing = self._literal(syntax.opening), self._literal(syntax.closing + syntax.end)
        return f"{opening} {call} {more} {closing}"

    def _call(self, tool: Tool) -> str:
        syntax = self._syntax
        head = " /[0-9]{1,4}/ ".join(
            map(self._literal, syntax.head.replace(NAME, tool.name).split(INDEX))
        )
        parameters = tool.parameters or {"properties": {}}
        if syntax.key is not None:
            arguments = self._arguments(tool, syntax.key)
        else:
            # Arguments that the tool has not declared are allowed only if it says so.
            is_plain = "properties" in parameters and parameters.keys() <= _PLAIN_OBJECT
            closed = {"additionalProperties": False} if is_plain else {}
            arguments = self._json(closed | parameters | {"type": "object"}, tool.is_strict)
        return f"{head} {arguments} {self._literal(syntax.tail)}"

    def _arguments(self, tool: Tool, key: str) -> str:
        if tool.is_strict and (others := (tool.parameters or {}).keys() - _PLAIN_OBJECT):
            reason = "this model writes arguments one by one"
            raise unsupported(f"{min(others)} at the top of a strict tool's parameters", reason)
        comma = self._literal(self._syntax.comma)
        # What can follow from here on, if no argument has been written yet and if one has.
        first = later = '""'
        for argument in reversed(arguments_of(tool, self._syntax)):
            name = self._literal(key.replace(KEY, argument.key))
            pair = self._rule(f"{name} {self._value(argument, tool)}")
            optional = "" if argument.is_required else "?"
            first = self._rule(f"{pair} {later}" + (f" | {first}" if optional else ""))
            later = self._rule(f"({comma} {pair}){optional} {later}")
        return first

    def _value(self, argument: Argument, tool: Tool) -> str:
        quote, after = self._syntax.quote or "", self._syntax.after_value
        schema = argument.schema
        if not argument.is_bare:
            whole = _with_definitions(schema, tool.parameters or {})
            return f"{self._json(whole, tool.is_strict)} {self._literal(after)}"
        if "enum" in schema:
            return _either(self._literal(quote + value + quote + after) for value in schema["enum"])
        least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
        lengths = f"/(?s:.{{{least},{'' if most is None else int(most)}}})/"
        options = [f"{self._literal(quote)} {self._text_until(quote + after, [], lengths)}"]
        return _either(options + [self._literal("null" + after)] * argument.is_nullable)

    def _json(self, schema: Any, is_strict: bool = True) -> str:
        """Unless it is strict, keywords that llguidance cannot enforce are passed over."""
        options = _LAYOUT | {"lenient": not is_strict, "coerce_one_of": not is_strict}

        def written(one: Json) -> str:
            return f"%json {json.dumps(one | {'x-guidance': options})}"

        # Even a lenient llguidance refuses some, such as a pattern that looks ahead.
        if not is_strict and not _compiles(written(schema)):
            schema = _without_patterns(schema)
            if not _compiles(written(schema)):
                schema = {"type": "object"} if schema.get("type") == "object" else {}
        return self._rule(written(schema))

    def _text(self, excluded: list[str], pattern: str = _ANY) -> str:
        others = "".join(f" & ~({_ANY} {_quoted(marker)} {_ANY})" for marker in excluded)
        return self._define("TEXT", f": {pattern}{others}")

    def _text_until(self, end: str, excluded: list[str], pattern: str = _ANY) -> str:
        """Free text, and then `end`."""
        first, *rest = self._vocabulary.split(end)
        text = self._text([end, *excluded], pattern)
        if isinstance(first, int):
            return f"{text} {self._literal(end)}"
        # The lexer does not go back, so the text and its end must be one lexeme.
        lazy = self._define("rule", f"[lazy]: {text} {_quoted(first)}")
        return " ".join([lazy, *map(_quoted, rest)])

    def _literal(self, text: str) -> str:
        return " ".join(map(_quoted, self._vocabulary.split(text)))

    def _rule(self, expression: str) -> str:
        return self._define("rule", f": {expression}")

    def _define(self, prefix: str, body: str) -> str:
        return self._names.setdefault(body, f"{prefix}_{len(self._names)}")


def _quoted(part: str | int) -> str:
    return f"<[{part}]>" if isinstance(part, int) else json.dumps(part, ensure_ascii=False)


def _either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def _compiles(expression: str) -> bool:
    grammar = llguidance.LLMatcher.grammar_from_lark(f"start: {expression}")
    return not llguidance.LLMatcher.validate_grammar_with_warnings(grammar)[0]


def _without_patterns(node: Any) -> Any:
    if isinstance(node, list):
        return [_without_patterns(item) for item in node]
    if not isinstance(node, dict):
        return node
    # A property may have that name too, but its value is then no string.
    rest = {key: one for key, one in node.items() if key != "pattern" or not isinstance(one, str)}
    return {key: _without_patterns(one) for key, one in rest.items()}


def _with_definitions(schema: Any, root: Json) -> Json:
    """A part of a schema that can stand alone: its references lead into a copy of the whole."""

    def moved(node: Any) -> Any:
        if isinstance(node, list):
            return [moved(item) for item in node]
        if not isinstance(node, dict):
            return node
        result = {key: moved(value) for key, value in node.items()}
        if isinstance(target := node.get("$ref"), str) and target.startswith("#"):
            result["$ref"] = "#/$defs/root" + target[1:]
        return result

    part = {"allOf": [moved(schema)]}
    if part["allOf"] == [schema]:
        return part
    whole = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    return {**part, "$defs": {"root": moved(whole)}}
