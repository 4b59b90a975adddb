"""A query becomes requests for the engine."""

import contextlib
import dataclasses
import threading
from typing import Any, NamedTuple

import numpy as np

from ... import lm
from ..._base.errors import detail_of
from ..._kv.tokens import common_length
from .. import limits
from ..errors import RequestError, log, prompt_too_long, unsupported
from ..generation import images
from ..generation.model import LoadedModel
from ..generation.submission import Submission
from ..query import Conversation, Json, Query, ToolUse
from ..replies.choice import ReplyFormat
from ..settings import Settings
from . import grammar, image_files
from .template import Template

# Few texts have more characters than this for each token.
_CHARACTERS_PER_TOKEN = 8
# Longer texts take so much memory to tokenise that they do so one at a time.
_HUGE_CHARACTERS = 1_000_000
_HUGE_LOCK = threading.Lock()


@dataclasses.dataclass
class _Prompt:
    tokens: list[int]
    # For the engine.
    options: Json = dataclasses.field(default_factory=dict)
    image_files: list[bytes] = dataclasses.field(default_factory=list)
    first_state: str | None = None
    may_think: bool = False
    is_continued: bool = False


class Prepared(NamedTuple):
    submissions: list[Submission]
    form: ReplyFormat
    # Of a text completion, the text of each prompt.
    texts: list[str]


def may_be_slow(query: Query) -> bool:
    """Whether preparing it can take long even though its body is short."""
    if not isinstance(source := query.source, Conversation):
        return query.schema is not None
    has_grammar = grammar.is_needed(query.schema, source.tool_use)
    return has_grammar or "chat_template" in source.template_args or bool(source.image_urls)


def count_tokens(query: Query, model: LoadedModel, settings: Settings) -> int:
    assert isinstance(query.source, Conversation)
    return len(_chat_prompt(query.source, model, settings, max_length=None).tokens)


def prepare(query: Query, model: LoadedModel, settings: Settings) -> Prepared:
    source, dialect, max_length = query.source, model.dialect, model.engine.max_prompt_length
    options = {"max_tokens": query.default_max_tokens, **settings.request_options, **query.options}
    if isinstance(source, Conversation):
        use, prompts = source.tool_use, [_chat_prompt(source, model, settings, max_length)]
    else:
        _check_characters(sum(map(len, source)))
        use = ToolUse()
        prompts = [
            _Prompt(_encode(model, one, max_length, True) if isinstance(one, str) else one)
            for one in source
        ]
    state, may_think = prompts[0].first_state, prompts[0].may_think
    if has_grammar := grammar.is_needed(query.schema, use):
        if options.get("stop_tokens") == ():
            raise unsupported("ignore_eos", "a schema or tool_choice needs the reply to end")
        options["constraint"] = grammar.make_constraint(
            dialect, query.schema, use, state, may_think
        )
    submissions = [_submission(prompt, options, model) for prompt in prompts]
    continues_text = query.keeps_first_space or prompts[0].is_continued
    form = ReplyFormat(
        max_tokens=options["max_tokens"],
        dialect=None if state is None else dialect,
        first_state=state or "normal",
        tool_use=use,
        has_grammar=has_grammar,
        is_json=query.schema is not None,
        wants_logprobs=query.wants_logprobs,
        continues_text=continues_text,
        vocabulary=dialect.vocabulary() if query.wants_logprobs or continues_text else None,
    )
    texts = []
    if query.echoes_prompt and not isinstance(source, Conversation):
        texts = [one if isinstance(one, str) else dialect.tokenizer.decode(one) for one in source]
    return Prepared(submissions, form, texts)


def _submission(prompt: _Prompt, options: Json, model: LoadedModel) -> Submission:
    options = options | prompt.options
    try:
        request = model.engine.prepare(prompt.tokens, **options)
    except lm.PromptTooLongError as error:
        log.warning("A prompt of %d tokens cannot fit; see --kv-cache-bytes.", error.length)
        raise prompt_too_long(error.length, error.max_length) from None
    except (ValueError, TypeError) as error:
        raise RequestError(detail_of(error)) from None
    if model.context_length and len(prompt.tokens) > model.context_length:
        message = "A prompt of %d tokens is past the model's context length of %d."
        log.warning(message, len(prompt.tokens), model.context_length)
    return Submission(request, prompt.tokens, prompt.image_files)


def _chat_prompt(
    conversation: Conversation, model: LoadedModel, settings: Settings, max_length: int | None
) -> _Prompt:
    if (urls := conversation.image_urls) and model.processor is None:
        raise unsupported("An image", "this model takes only text")
    contents = (message["content"] for message in conversation.messages)
    _check_characters(sum(len(content) for content in contents if isinstance(content, str)))
    template = Template(model.dialect, conversation, settings.chat_template_args)
    text = template.render()
    _check_characters(len(text))
    if files := image_files.fetch(urls):
        text, pixel_values = images.process(model.processor, text, files)
    tokens = _encode(model, text, max_length, template.is_plain)
    options = model.image_options(tokens, files, pixel_values) if files else {}
    if (system := template.render_system_prompt()) is not None:
        system_tokens = _encode(model, system, None, template.is_plain)
        end = common_length(np.array(system_tokens), np.array(tokens[: len(system_tokens)]))
        options["checkpoints"] = (end,) if 0 < end < len(tokens) else ()
    may_think = bool(template.args.get("enable_thinking", True))
    state = model.dialect.first_state(text, template.begun_reply(text))
    return _Prompt(tokens, options, files, state, may_think, template.is_continued)


def _check_characters(count: int) -> None:
    if count > limits.PROMPT_CHARACTERS:
        raise prompt_too_long(count, limits.PROMPT_CHARACTERS, "characters")


def _encode(model: LoadedModel, text: str, max_length: int | None, is_plain: bool) -> list[int]:
    """A text that is far too long is refused by its beginning, with an estimate of its length."""

    def encode(part: str) -> Any:
        with _HUGE_LOCK if len(part) > _HUGE_CHARACTERS else contextlib.nullcontext():
            return model.dialect.tokenizer.encode(part, add_special_tokens=is_plain)

    if max_length is not None and len(text) > (size := _CHARACTERS_PER_TOKEN * max_length + 2**16):
        count = len(encode(text[:size]))
        if count > max_length + 256:  # the margin is for the word that the cut falls in
            raise prompt_too_long(count * len(text) // size, max_length)
    return list(encode(text))
