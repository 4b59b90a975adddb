"""Holds a reply to a JSON schema or to a choice of tools, through llguidance."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from .. import limits
from ..errors import RequestError, unsupported
from ..query import Json, ToolUse
from ..replies.dialect import Dialect
from .lark import LarkWriter

# llguidance recurses along references, with up to 8 KB a level, and an overflow ends the process.
_STACK_BYTES = limits.SCHEMA_VALUES * 2**14
_STACK_SIZE_LOCK = threading.Lock()


class Constraint:
    """As `lm.Engine` takes it."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def allowed(self) -> NDArray[np.int32]:
        mask = self._matcher.compute_bitmask()
        _check(self._matcher)
        return np.frombuffer(mask, np.int32)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        _check(self._matcher)


def is_needed(schema: Json | None, use: ToolUse) -> bool:
    is_restricted = len(use.callable) < len(use.tools) or use.is_required
    return schema is not None or is_restricted or any(tool.is_strict for tool in use.tools)


def make_constraint(
    dialect: Dialect, schema: Json | None, use: ToolUse, first_state: str | None, may_think: bool
) -> Callable[[], Constraint]:
    """`first_state` is None for a text completion, which has no markers."""
    vocabulary = dialect.vocabulary()
    if not vocabulary.stop_tokens:
        raise unsupported("A schema or tool_choice", "the model has no token that ends a reply")
    if (
        max(map(_size, [schema, *(tool.parameters for tool in use.callable)]))
        > limits.SCHEMA_VALUES
    ):
        raise _unenforceable(f"it has more than {limits.SCHEMA_VALUES:,} values")

    def make_matcher() -> llguidance.LLMatcher:
        try:
            lark = LarkWriter(dialect).write(schema, use, first_state, may_think)
        except (TypeError, AttributeError, ValueError) as error:
            message = f"A tool's parameters are no valid schema: {error}"
            raise RequestError(message, param="tools") from None
        return _compile(vocabulary.guidance, lark)

    with concurrent.futures.ThreadPoolExecutor(1, "grammar") as thread, _STACK_SIZE_LOCK:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            compiled = thread.submit(make_matcher)
        finally:
            threading.stack_size(usual)
    matcher = compiled.result()
    return lambda: Constraint(matcher.deep_copy())


def _compile(tokenizer: llguidance.LLTokenizer, lark: str) -> llguidance.LLMatcher:
    grammar = llguidance.LLMatcher.grammar_from_lark(lark)
    matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0)
    Constraint(matcher).allowed()  # the first mask is the slowest, and shows a grammar's errors
    return matcher


def _size(value: Any) -> int:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + sum(map(_size, items))


def _check(matcher: llguidance.LLMatcher) -> None:
    if matcher.is_error():
        first, *rest = matcher.get_error().split("\n")
        # The error of a pattern quotes it, and gives its cause some lines later.
        raise _unenforceable(" ".join([first, *(one for one in rest if one.startswith("error:"))]))


def _unenforceable(reason: str) -> RequestError:
    return RequestError(f"The schema cannot be enforced: {reason}", code="invalid_json_schema")
