"""Servers on loopback, and their clients."""

import argparse
import contextlib
import dataclasses
import gc
import http.client
import json
import threading
import time

import anthropic
import mlx.core as mx
import openai
from lm_support import make_prompt
from prometheus_client.parser import text_string_to_metric_families

from mlx_paged._cli import serve
from mlx_paged._server.server import Server

# Of the tiny Llama: 16 tokens, 2 layers, keys and values, 2 heads of 8 in float32.
BLOCK_BYTES = 16 * 2 * 2 * 2 * 8 * 4
# Only so that a fault fails a test instead of hanging it.
PATIENCE = 120
# Replies that run to max_tokens.
ENDLESS = {"logit_bias": {"96": -1000}}
MODEL = "default_model"


def words(length, seed=0):
    return " ".join(f"w{token % 96}" for token in make_prompt(length, seed))


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def text_of(completion):
    return completion.choices[0].text


def cached(completion):
    return completion.usage.prompt_tokens_details.cached_tokens


def user(content):
    return {"role": "user", "content": content}


class Client:
    """The official clients check each reply against their own types."""

    def __init__(self, port):
        self.port = port
        options = {"api_key": "none", "max_retries": 0, "timeout": PATIENCE}
        # No proxy, and no time spent on loading certificates.
        transport = {"trust_env": False, "verify": False}
        self.openai = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            http_client=openai.DefaultHttpxClient(**transport),
            _strict_response_validation=True,
            **options,
        )
        self.anthropic = anthropic.Anthropic(
            base_url=f"http://127.0.0.1:{port}",
            http_client=anthropic.DefaultHttpxClient(**transport),
            _strict_response_validation=True,
            **options,
        )
        # Its types allow no null finish_reason in a chunk of text, nor every code of an error.
        self.lenient = self.openai.copy(_extra_kwargs={"_strict_response_validation": False})

    def close(self):
        self.openai.close()
        self.anthropic.close()

    def complete(self, prompt, max_tokens=6, model=MODEL, stream=False, **body):
        return (self.lenient if stream else self.openai).completions.create(
            model=model, prompt=prompt, max_tokens=max_tokens, stream=stream, extra_body=body
        )

    def chat(self, messages="Hello", stream=False, **body):
        """A completion. The client's own helper puts a streamed one together."""
        messages = [user(messages)] if isinstance(messages, str) else messages
        arguments = {"model": MODEL, "messages": messages, "extra_body": body}
        if not stream:
            return self.openai.chat.completions.create(**arguments)
        usage = {"include_usage": True}
        with self.openai.chat.completions.stream(**arguments, stream_options=usage) as events:
            return events.until_done().current_completion_snapshot

    def send(self, body=None, path="/v1/completions", method="POST", headers=None):
        """A connection whose reply has not been read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method, path, data, headers or {})
        return connection

    def ask(self, *args, **kwargs):
        return read(self.send(*args, **kwargs))

    def get(self, path, **headers):
        return self.ask(None, path, "GET", headers)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(
            sample.value
            for sample in samples
            if sample.name == f"mlx_paged_{name}" and labels.items() <= sample.labels.items()
        )

    def wait_for(self, running, waiting=0):
        names = "requests_running", "requests_waiting"
        wait_until(lambda: tuple(map(self.metric, names)) == (running, waiting))

    def wait_for_open(self, count):
        wait_until(lambda: self.metric("requests_open") == count)

    @property
    def engine(self):
        return self.server.service.generator.model.engine


@dataclasses.dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        lines = [line[6:] for line in self.text.split("\n") if line.startswith("data: ")]
        return [line if line == "[DONE]" else json.loads(line) for line in lines]

    @property
    def message(self):
        return self.json["error"]["message"]

    @property
    def words(self):
        return self.json["choices"][0]["text"].split()


def read(connection):
    with contextlib.closing(connection), connection.getresponse() as response:
        return Answer(response.status, response.headers, response.read().decode())


def settings_of(*flags):
    serve.add_command(parser := argparse.ArgumentParser())
    return serve.settings_of(parser.parse_args(["--port", "0", *map(str, flags)]))


@contextlib.contextmanager
def paged_server(*flags, processor=None):
    """`processor` is a logits processor for every request."""
    settings = settings_of(*flags)
    if processor:
        settings.request_options["logits_processors"] = [processor]
    with Server(settings) as server, contextlib.closing(Client(server.port)) as client:
        client.server = server
        thread = threading.Thread(target=server.serve_forever)
        thread.start()
        try:
            yield client
        finally:
            server.stop()
            thread.join()


@contextlib.contextmanager
def shared_server(*flags, **options):
    """It starts and ends outside any test, and so outside the fixtures that keep a server quick."""
    mx.disable_compile()
    with paged_server(*flags, **options) as client:
        mx.enable_compile()
        yield client
        gc.freeze()
    gc.unfreeze()


class Brake:
    """Keeps a server's engine from stepping. Its thread goes on taking and cancelling requests."""

    def __init__(self, client):
        self._engine, self._step = client.engine, client.engine.step
        self._allowed, self._taken = threading.Semaphore(0), threading.Semaphore(0)
        self._engine.step = self._held_step

    def _held_step(self):
        if not self._allowed.acquire(timeout=0.005):
            return []
        try:
            return self._step()
        finally:
            self._taken.release()

    def step(self, count=1):
        for _ in range(count):
            self._allowed.release()
            assert self._taken.acquire(timeout=PATIENCE)

    def release(self):
        vars(self._engine).pop("step", None)
