"""Servers on loopback, and their clients."""

import contextlib
import functools
import http.client
import http.server
import json
import threading
import time

import openai
from lm_support import make_prompt
from mlx_lm import server

from mlx_paged._server import flags
from mlx_paged._server.http import Server

# Of the tiny Llama: 16 tokens, 2 layers, keys and values, 2 heads of 8 in float32.
BLOCK_BYTES = 16 * 2 * 2 * 2 * 8 * 4
# Only so that a fault fails a test instead of hanging it.
PATIENCE = 120
# Replies that run to max_tokens.
ENDLESS = {"logit_bias": {"96": -1000}}


def words(length, seed=0):
    return " ".join(f"w{token % 96}" for token in make_prompt(length, seed))


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def text_of(completion):
    return completion.choices[0].text


def cached(completion):
    return completion.usage.prompt_tokens_details.cached_tokens


class Client:
    def __init__(self, port):
        self.port = port
        self.openai = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key="none",
            max_retries=0,
            timeout=PATIENCE,
            http_client=openai.DefaultHttpxClient(trust_env=False),  # no proxy
        )

    def complete(self, prompt, max_tokens=6, model="default_model", stream=False, **body):
        return self.openai.completions.create(
            model=model, prompt=prompt, max_tokens=max_tokens, stream=stream, extra_body=body
        )

    def chat(self, messages, stream=False, **options):
        """The text, and why it ended."""
        reply = self.openai.chat.completions.create(
            model="default_model", messages=messages, stream=stream, max_tokens=8, **options
        )
        if not stream:
            return reply.choices[0].message.content or "", reply.choices[0].finish_reason
        choices = [chunk.choices[0] for chunk in reply]
        return "".join(c.delta.content or "" for c in choices), choices[-1].finish_reason

    def send(self, prompt, max_tokens, **body):
        """A connection whose reply has not been read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        body = json.dumps({"prompt": prompt, "max_tokens": max_tokens, **body})
        connection.request("POST", "/v1/completions", body)
        return connection


def read(connection):
    with contextlib.closing(connection), connection.getresponse() as response:
        return json.load(response)


@contextlib.contextmanager
def listening(httpd):
    with httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        client = Client(httpd.server_port)
        try:
            yield client
        finally:
            client.openai.close()
            httpd.shutdown()


@contextlib.contextmanager
def paged_server(*arguments):
    httpd = Server(flags.parse(["--port", "0", *map(str, arguments)]))
    with listening(httpd) as client:
        client.scheduler = httpd.scheduler
        yield client


@contextlib.contextmanager
def stock_server(*arguments):
    provider = server.ModelProvider(flags._stock_parser().parse_args(arguments))
    # Nothing is kept, so that each reply is the one that the request gets alone.
    generator = server.ResponseGenerator(provider, server.LRUPromptCache(max_size=0))
    handler = functools.partial(server.APIHandler, generator)
    try:
        wait_until(lambda: provider.is_batchable)
        with listening(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)) as client:
            yield client
    finally:
        generator.stop_and_join()


class Stepper:
    """Holds the generating thread between two turns, so that a test decides what it has seen."""

    def __init__(self, client):
        self._client, self._scheduler = client, client.scheduler
        self._turn, self._may_go = self._scheduler._try_turn, threading.Semaphore(0)
        self._has_stopped = threading.Semaphore(0)
        self._scheduler._try_turn = self._held_turn
        assert self._has_stopped.acquire(timeout=PATIENCE)

    def _held_turn(self):
        self._has_stopped.release()
        self._may_go.acquire(timeout=PATIENCE)
        return self._turn()

    def send(self, *args, **body):
        """As the client's, but it returns once the request is in the queue. Sets `job`."""
        queued = self._scheduler.requests.queue
        before = len(queued)
        connection = self._client.send(*args, **body)
        wait_until(lambda: len(queued) > before)
        connection.job = queued[-1]
        return connection

    def turn(self, count=1):
        for _ in range(count):
            self._may_go.release()
            assert self._has_stopped.acquire(timeout=PATIENCE)

    def finish(self):
        while self.running or self.waiting or not self._scheduler.requests.empty():
            self.turn()

    def release(self):
        if vars(self._scheduler).pop("_try_turn", None):
            self._may_go.release()

    @property
    def running(self):
        return self._scheduler._running()

    @property
    def waiting(self):
        return list(self._scheduler.waiting)

    @property
    def busy_blocks(self):
        """Those that are neither free nor idle."""
        usage = self._scheduler.engine.manager.usage
        return usage.blocks - usage.idle_blocks
