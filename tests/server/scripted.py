"""A tiny random model with a tokenizer of bytes, which says what a test tells it to."""

import mlx.core as mx
import tokenizers
import transformers
from lm_support import make_model, save_model

VOCABULARY = 320
END, ASSISTANT = "<|end|>", "<|assistant|>"
SPECIAL = [END, ASSISTANT, "<|system|>", "<|user|>", "<|tool|>"]
# Tokens of more than one byte.
WORDS = ["<think>", "</think>", "<tool_call>", "</tool_call>", " France is"]

# It has Qwen's syntax of calls, and like Qwen's it takes a system message only at the start.
TEMPLATE = """
{%- if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}
{%- for message in messages %}
  {%- if message.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}
  {{- '<|' + message.role + '|>' }}
  {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
  {{- message.content }}
  {%- for call in message.tool_calls or [] %}
    {%- set tool_call = call.function %}
    {{- '<tool_call>' }}{{ {'name': tool_call.name, 'arguments': tool_call.arguments} | tojson }}
    {{- '</tool_call>' }}
  {%- endfor %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>
  {%- if not enable_thinking %}<think></think>{% elif opens_thinking %}<think>{% endif %}
{%- endif %}"""


def byte_tokenizer(special=SPECIAL, words=WORDS, **options):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({letter: token for token, letter in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(words))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=END, **options
    )


def save_byte_model(folder, template=TEMPLATE):
    save_model(folder, make_model(vocab_size=VOCABULARY), None)
    byte_tokenizer(chat_template=template).save_pretrained(folder)
    return str(folder)


class Script:
    """A logits processor. It makes the text of `say` likeliest, but a grammar can forbid that."""

    def __init__(self):
        self.tokenizer = byte_tokenizer()
        self.say(None)

    def say(self, text):
        """For the next request. With None the model is left to itself."""
        self.reply = None if text is None else self.tokenizer.encode(text + END)
        self._prompt = None

    @property
    def prompt(self):
        return self.tokenizer.decode(self._prompt)

    def __call__(self, tokens, logits):
        if self._prompt is None:
            self._prompt = tokens.tolist()
        if self.reply is None:
            return logits
        wanted = self.reply[min(len(tokens) - len(self._prompt), len(self.reply) - 1)]
        return logits + 30 * (mx.arange(VOCABULARY) == wanted)


WEATHER = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Zürich"]}, "days": {"enum": [1, 2]}},
    "required": ["city"],
    "additionalProperties": False,
}


def call(city, name="weather"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"city": "{city}"}}}}\n</tool_call>'
