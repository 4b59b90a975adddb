"""A conversation becomes the text of a prompt."""

import json
import subprocess
import sys
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import jinja2
from mlx_lm.server import convert_chat

from .. import limits
from ..errors import RequestError, log
from ..query import SYSTEM_ROLES, Conversation, Json
from ..replies.dialect import Dialect
from . import render_process


class Template:
    """A model's chat template, with one conversation's tools and arguments."""

    def __init__(
        self, dialect: Dialect, conversation: Conversation, defaults: Mapping[str, Any]
    ) -> None:
        self._dialect, self._conversation = dialect, conversation
        self._messages, tokenizer = conversation.messages, dialect.tokenizer
        self.args = {**defaults, **conversation.template_args}
        self.is_continued = bool(self.args.get("continue_final_message"))
        self._own: Any = conversation.template_args.get("chat_template")
        if isinstance(tokenizer.chat_template, dict) and str(self._own) in tokenizer.chat_template:
            self._own = None  # it only chooses among the model's templates
        self._source = str(self.args.get("chat_template") or tokenizer.chat_template or "")
        # Without a template, mlx-lm's plain format is used. That lacks the tokenizer's own start.
        self.is_plain = not (tokenizer.has_chat_template or self._source)
        self._tools = [tool.definition for tool in conversation.tool_use.tools] or None

    def render(self) -> str:
        args = {"add_generation_prompt": not self.is_continued, **self.args}
        try:
            return self._render(self._messages, args)
        except RequestError:
            raise
        except jinja2.TemplateSyntaxError as error:
            message = f"The server's chat template is not valid: {error}"
            raise RequestError(message, HTTPStatus.INTERNAL_SERVER_ERROR) from None
        except Exception as error:  # a template can raise anything
            if any(message["role"] in SYSTEM_ROLES for message in self._messages[1:]):
                self._messages = _with_one_system_message(self._messages)
                return self.render()
            message = f"The chat template refuses the messages: {type(error).__name__}: {error}"
            raise RequestError(message, param="messages") from None

    def begun_reply(self, prompt: str) -> str:
        """What follows the last message in the prompt, or that message if it is continued."""
        if not isinstance(last := self._messages[-1]["content"], str) or not last.strip():
            return ""
        _, found, rest = prompt.rpartition(last.strip())
        return last if self.is_continued else found and rest

    def render_system_prompt(self) -> str | None:
        """A text that begins as the prompt does, and differs where the first user's words begin."""
        system = []
        for message in self._messages:
            if message["role"] not in SYSTEM_ROLES:
                break
            system.append(message)
        if self._own or not (system or self._tools):
            return None
        args = {**self.args, "add_generation_prompt": False, "continue_final_message": False}
        try:
            return self._render([*system, {"role": "user", "content": ""}], args)
        except Exception as error:  # the request needs no checkpoint to be served
            log.debug("The chat template refuses the system prompt by itself: %r", error)
            return None

    def _render(self, messages: list[Json], args: Json) -> str:
        tokenizer = self._dialect.tokenizer
        if "developer" not in self._source:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        knows_tools = tokenizer.has_tool_calling or "tools" in self._source
        if not knows_tools and (self._source or self.is_plain):
            messages = self._with_tools_as_text(messages)
        if self.is_plain:
            return str(convert_chat(messages, self._conversation.role_mapping))
        if self._own:
            thinking = {"enable_thinking": tokenizer.has_thinking}
            given = {"conversations": [messages], "tools": self._tools}
            return _render_in_process(tokenizer.special_tokens_map | thinking | args | given)
        return str(
            tokenizer.apply_chat_template(messages, tools=self._tools, tokenize=False, **args)
        )

    def _with_tools_as_text(self, messages: list[Json]) -> list[Json]:
        """For a template that would leave out the tools, the calls and perhaps their results."""
        # An agent that asks for a summary sends its calls without its tools.
        if not self._tools and not any("tool_calls" in message for message in messages):
            return messages
        start, end = self._dialect.call_start, self._dialect.call_end

        def written(name: str, arguments: Any) -> str:
            call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
            return f"{start}\n{call}\n{end}"

        def as_text(message: Json) -> Json:
            if not isinstance(content := message["content"], str):
                return message
            if message["role"] == "tool":
                return {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
            functions = [call["function"] for call in message.get("tool_calls", ())]
            calls = [written(function["name"], function["arguments"]) for function in functions]
            return {"role": message["role"], "content": "\n".join(filter(None, [content, *calls]))}

        first, *rest = messages = [as_text(message) for message in messages]
        if not self._tools:
            return messages
        listing = "\n".join(
            json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in self._tools
        )
        example = written("its name", {"a parameter": "its value"})
        guide = f"You can call these tools:\n{listing}\n\nTo call one, write:\n{example}"
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{guide}"}, *rest]
        return [{"role": "system", "content": guide}, *messages]


def _with_one_system_message(messages: list[Json]) -> list[Json]:
    """Agents send several, and many templates take one. Each joins the turn before it if it can."""
    turns = messages[:1]
    for message in messages[1:]:
        last = turns[-1]
        is_text = isinstance(last["content"], str) and isinstance(message["content"], str)
        if message["role"] not in SYSTEM_ROLES:
            turns.append(message)
        elif is_text and last["role"] != "assistant":
            turns[-1] = last | {"content": f"{last['content']}\n\n{message['content']}"}
        else:
            turns.append(message | {"role": "user"})
    return turns


def _render_in_process(arguments: Json) -> str:
    seconds = int(limits.TEMPLATE_SECONDS) + 2
    bounds = map(str, (limits.TEMPLATE_BYTES, limits.PROMPT_CHARACTERS, seconds))
    try:
        result = subprocess.run(
            [sys.executable, "-P", render_process.__file__, *bounds],
            input=json.dumps(arguments).encode(),
            capture_output=True,
            timeout=limits.TEMPLATE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        failure = f"It took more than {limits.TEMPLATE_SECONDS} seconds."
    else:
        if result.returncode == 0:
            return result.stdout.decode()
        failure = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    raise RequestError(f"The request's chat_template fails. {failure}", param="chat_template")
