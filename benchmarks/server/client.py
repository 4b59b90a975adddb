"""A client of OpenAI's completions, for servers on loopback whose replies are whole words."""

import concurrent.futures
import contextlib
import json
from collections.abc import Callable, Sequence
from http.client import HTTPConnection, HTTPResponse
from typing import Any

from ..lm.streams import Body, Stream

HOST = "127.0.0.1"
TIMEOUT = 120  # seconds of silence
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"


def connect(port: int) -> HTTPConnection:
    connection = HTTPConnection(HOST, port, timeout=TIMEOUT)
    connection.connect()
    return connection


def get(port: int, route: str) -> tuple[int, str]:
    with contextlib.closing(connect(port)) as connection:
        connection.request("GET", route)
        with connection.getresponse() as response:
            return response.status, response.read().decode()


def is_healthy(port: int) -> bool:
    try:
        return get(port, "/health")[0] == 200
    except (ConnectionError, TimeoutError):  # ours accepts at once, and answers when it is ready
        return False


def metric(port: int, name: str) -> float:
    lines = get(port, "/metrics")[1].splitlines()
    (value,) = (line.split()[1] for line in lines if line.startswith(f"{name} "))
    return float(value)


def encode(body: Body, stream: bool = True) -> bytes:
    return json.dumps(
        {"model": "default_model", "temperature": 0, "stream": stream} | body
    ).encode()


def send(connection: HTTPConnection, data: bytes, route: str = TEXT) -> None:
    connection.request("POST", route, data, {"Content-Type": "application/json"})


def accepted(connection: HTTPConnection) -> HTTPResponse:
    response = connection.getresponse()
    if response.status != 200:
        raise RuntimeError(f"Status {response.status}: {response.read(500)!r}")
    return response


def chat(port: int, body: Body) -> Any:
    with contextlib.closing(connect(port)) as connection:
        send(connection, encode(body, stream=False), CHAT)
        with accepted(connection) as response:
            return json.load(response)


def follow(connection: HTTPConnection, stream: Stream, is_done: Callable[[], bool]) -> None:
    """Records tokens until the reply ends or `is_done`, and then hangs up."""
    with contextlib.closing(connection), accepted(connection) as response:
        for line in response:
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise RuntimeError(f"The stream failed: {event['error']}")
                # An event may bring several tokens, so words are counted and not events.
                for choice in event["choices"]:
                    stream.record(len(choice.get("text", "").split()))
            if is_done():
                break


def run_server(port: int, bodies: Sequence[Body], read: int | None = None) -> list[Stream]:
    """Sends all at once. It hangs up on a reply that would go on after `read` tokens."""

    def run(connection: HTTPConnection, body: Body) -> Stream:
        stream = Stream()
        send(connection, encode(body))
        limit = read if read is not None and read < body["max_tokens"] else float("inf")
        follow(connection, stream, lambda: len(stream.times) >= limit)
        return stream

    # Connecting is not timed: mlx-lm listens with a backlog of 5, and a sixth may wait a second.
    connections = [connect(port) for _ in bodies]
    threads = concurrent.futures.ThreadPoolExecutor(len(bodies))
    try:
        return list(threads.map(run, connections, bodies))
    finally:
        threads.shutdown(wait=False)  # After a failure, the others end with their server.
