"""A coding agent's chat to replay, and a count of its prompt tokens that no cache could supply."""

import collections
import random
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from .words import RandomText

Message = dict[str, str]

EVENTS = ("First", "Tool result", "User turn", "Sub-agent", "Edit", "Restart", "New chat")

TURNS = 20
USER_TURNS = (5, 10, 15)  # the others bring a tool's result
SUB_AGENTS = {3: 2, 12: 1}  # how many work before these turns
SUB_AGENT_TURNS = 3
EDIT_TURN = 13  # The user rewrites the second half of their last message, and what followed goes.
RESTART_TURN = 17

# In tokens. The main system prompt is the tools and the instructions, and sub-agents have the same
# tools with instructions of their own.
TOOLS, INSTRUCTIONS, SUB_AGENT_INSTRUCTIONS = 9000, 6000, 800
USER_MESSAGE, TOOL_RESULT, REPLY = (30, 150), (50, 1000), (20, 80)


class Reply(NamedTuple):
    text: str
    tokens: list[int]
    computed: int  # of the prompt's tokens


class Assistant(Protocol):
    def reply(self, messages: list[Message], prompt: list[int], max_tokens: int) -> Reply:
        """`prompt` is what the chat template makes of `messages`."""

    def restart(self) -> None: ...


class Counts(NamedTuple):
    """Prompt tokens, by the event that led to the request."""

    sent: collections.Counter[str]
    new: collections.Counter[str]
    computed: collections.Counter[str]


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    differences = (n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))


def count_new(prompt: Sequence[int], seen: Iterable[Sequence[int]]) -> int:
    """The tokens after the longest prefix that `prompt` has in common with anything seen."""
    return len(prompt) - max((common_length(prompt, tokens) for tokens in seen), default=0)


class Replay:
    """Each replay sends the same messages, apart from the assistant's own replies.

    `scale` multiplies all lengths.
    """

    def __init__(
        self, assistant: Assistant, tokenizer: Any, words: RandomText, scale: float = 1
    ) -> None:
        self._assistant, self._tokenizer, self._words = assistant, tokenizer, words
        self._scale = scale
        self._random = random.Random(0)
        self._seen: list[list[int]] = []
        self._counts = Counts(collections.Counter(), collections.Counter(), collections.Counter())

    def run(self) -> Counts:
        tools = self._text(TOOLS)
        system = {"role": "system", "content": tools + self._text(INSTRUCTIONS)}
        sub_system = {"role": "system", "content": tools + self._text(SUB_AGENT_INSTRUCTIONS)}
        chat = self._ask("First", [system, self._user_message()])
        for turn in range(1, TURNS):
            for _ in range(SUB_AGENTS.get(turn, 0)):
                self._run_sub_agent(sub_system)
            if turn == EDIT_TURN:
                chat = self._ask("Edit", self._edited(chat))
            elif turn == RESTART_TURN:
                self._assistant.restart()
                chat = self._ask("Restart", [*chat, self._tool_result()])
            elif turn in USER_TURNS:
                chat = self._ask("User turn", [*chat, self._user_message()])
            else:
                chat = self._ask("Tool result", [*chat, self._tool_result()])
        self._ask("New chat", [system, self._user_message()])
        return self._counts

    def _run_sub_agent(self, system: Message) -> None:
        chat = self._ask("Sub-agent", [system, self._user_message()])
        for _ in range(1, SUB_AGENT_TURNS):
            chat = self._ask("Sub-agent", [*chat, self._tool_result()])

    def _edited(self, chat: list[Message]) -> list[Message]:
        last = max(n for n, message in enumerate(chat) if message["role"] == "user")
        words = chat[last]["content"].split()
        content = " ".join(words[: len(words) // 2]) + self._text(*USER_MESSAGE)
        return [*chat[:last], {"role": "user", "content": content}]

    def _ask(self, event: str, chat: list[Message]) -> list[Message]:
        prompt = self._tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        reply = self._assistant.reply(chat, prompt, self._length(*REPLY))
        self._counts.sent[event] += len(prompt)
        self._counts.new[event] += count_new(prompt, self._seen)
        self._counts.computed[event] += reply.computed
        self._seen.append(prompt + reply.tokens)
        return [*chat, {"role": "assistant", "content": reply.text}]

    def _user_message(self) -> Message:
        return {"role": "user", "content": self._text(*USER_MESSAGE)}

    def _tool_result(self) -> Message:
        call = f"call_{len(self._seen)}"
        return {"role": "tool", "tool_call_id": call, "content": self._text(*TOOL_RESULT)}

    def _text(self, *bounds: int) -> str:
        return self._words.text(self._length(*bounds))

    def _length(self, *bounds: int) -> int:
        return max(2, round(self._random.randint(bounds[0], bounds[-1]) * self._scale))
