"""Who is served, and the limits on what they send."""

import re
import socket

import anthropic
import openai
import pytest
from serve_support import ENDLESS, MODEL, PATIENCE, read, user

from mlx_paged._server import limits

HELLO = {"prompt": "w5", "max_tokens": 1}


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://page.example"},
        {"Origin": "http://localhost.page.example"},
        {"Origin": "http://localhost@page.example"},
        {"Origin": "null"},
        {"Origin": "http://["},
        {"Host": "page.example:8080"},
        {"Host": "127.0.0.1.page.example"},
    ],
    ids=str,
)
def test_web_pages_are_refused(client, headers):
    for answer in (
        client.ask(HELLO, headers=headers),
        client.get("/v1/models", **headers),
        client.ask(
            None, method="OPTIONS", headers=headers | {"Access-Control-Request-Method": "POST"}
        ),
    ):
        assert answer.status == 403 and "--allowed-origins" in answer.message
        assert "access-control-allow-origin" not in answer.headers


@pytest.mark.parametrize(
    "origin", ["http://localhost:3000", "http://127.0.0.1", "https://[::1]:1", "vscode-webview://a"]
)
def test_local_origins_are_served(client, origin):
    headers = {"Origin": origin, "Host": "localhost:1", "Content-Type": "text/plain"}
    answer = client.ask(HELLO, headers=headers)
    assert (answer.status, answer.headers["access-control-allow-origin"]) == (200, origin)


def test_allowed_origins_and_an_api_key(serve):
    page = "https://page.example"
    client = serve("--allowed-origins", f"http://other.example,{page}", "--api-key", "kéy")
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-a"}
    answer = client.ask(None, method="OPTIONS", headers={"Origin": page, **preflight})
    assert answer.headers["access-control-allow-origin"] == page
    assert answer.headers["access-control-allow-headers"] == "x-a"
    assert client.ask(None, method="OPTIONS").status == 204
    key = "kéy".encode()
    for headers, status in (
        ({"Origin": page, "Host": "page.example", "Authorization": b"Bearer " + key}, 200),
        ({"x-api-key": key}, 200),
        ({"Origin": page + ":1", "x-api-key": key}, 403),
        ({"Authorization": key}, 401),
        ({}, 401),
    ):
        assert client.ask(HELLO, headers=headers).status == status
    assert (client.get("/health").status, client.get("/metrics").status) == (200, 401)
    with pytest.raises(openai.AuthenticationError):
        client.chat()
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        client.anthropic.messages.create(model=MODEL, messages=[user("w5")], max_tokens=1)


def test_a_star_allows_every_origin(serve):
    headers = {"Origin": "https://page.example", "Host": "page.example"}
    answer = serve("--allowed-origins", "*").ask(HELLO, headers=headers)
    assert (answer.status, answer.headers["access-control-allow-origin"]) == (200, "*")


def test_off_loopback_any_host_is_served_but_no_foreign_origin(serve, monkeypatch):
    # It still listens only on loopback.
    monkeypatch.setattr("mlx_paged._server.server._is_loopback", lambda address: False)
    client = serve()
    assert client.ask(HELLO, headers={"Host": "studio.example"}).status == 200
    assert client.ask(HELLO, headers={"Origin": "https://page.example"}).status == 403


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('{"prompt": "é"}'.encode("cp1252"), "UTF-8"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b'{"prompt": ' + b"[" * 10_000 + b"]" * 10_000 + b"}", "not valid JSON"),
        (b"", "not valid JSON"),
        (b"[]", "a JSON object"),
        (b'{"prompt": "w5", "temperature": NaN}', "temperature"),
    ],
    ids=["cp1252", "surrogate", "deep", "empty", "list", "nan"],
)
def test_bodies_that_are_no_json_object(client, body, message):
    answer = client.ask(body)
    assert answer.status == 400 and message in answer.message


@pytest.mark.parametrize(("length", "status"), [(-1, b"400"), (10**13, b"413")])
def test_impossible_lengths(client, length, status):
    with socket.create_connection(("127.0.0.1", client.port), PATIENCE) as connection:
        head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        connection.sendall(head % length)
        assert connection.recv(99).split()[1] == status


def test_a_body_in_chunks_has_the_same_limit(client, monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES", 100)
    parts = [b'{"max_tokens": 1, ', b'"prompt": "w5"}']
    assert client.ask(iter(parts)).status == 200
    assert client.ask(iter([*parts, b" " * 100])).status == 413


def test_a_huge_prompt_is_refused_without_being_tokenised(serve, monkeypatch):
    client, lengths = serve("--kv-cache-bytes", "1MB"), []
    tokenizer = client.server.service.generator.model.dialect.tokenizer
    encode = tokenizer.encode
    tokenizer.encode = lambda text, **options: lengths.append(len(text)) or encode(text, **options)
    for body, path in (
        ({"prompt": "w5 " * 3_500_000}, "/v1/completions"),
        ({"messages": [user("w5 " * 3_500_000)]}, "/v1/chat/completions"),
        ({"prompt": "w5 " * 1_000_000}, "/v1/completions"),
    ):
        error = client.ask(body, path).json["error"]
        assert error["code"] == "context_length_exceeded"
    estimate = int(
        re.match(r"prompt is too long: (\d+) tokens > 3904 maximum", error["message"])[1]
    )
    assert estimate == pytest.approx(1_000_000, rel=0.001)
    assert sum(lengths) < 100_000


def test_a_template_that_never_ends_holds_up_nobody(client, alone, monkeypatch):
    monkeypatch.setattr(limits, "TEMPLATE_SECONDS", 0.3)
    template = "{% for _ in range(99999) %}" * 3 + "{% endfor %}" * 3
    body = {"messages": [user("w5")], "chat_template_kwargs": {"chat_template": template}}
    slow = [client.send(body, "/v1/chat/completions") for _ in range(2)]
    assert client.ask({"prompt": "w5", "max_tokens": 6, **ENDLESS}).words == alone("w5", 6)
    for answer in map(read, slow):
        assert answer.status == 400 and "took more than 0.3 seconds" in answer.message


def test_other_routes_and_methods(client):
    assert client.get("/health").json == {"status": "ok"}
    assert client.get("/v1/chat/completions").status == 405
    assert client.ask({}, "/v1/embeddings").json["error"]["type"] == "invalid_request_error"
    assert client.get("/v1/messages/batches").json["error"]["type"] == "not_found_error"


def test_an_empty_line_after_a_body_does_not_spoil_the_connection(client):
    body = b'{"prompt": "w5", "max_tokens": 1}'
    connection = client.send(body + b"\r\n", headers={"Content-Length": len(body)})
    assert connection.getresponse().read()
    connection.request("GET", "/health")
    assert read(connection).status == 200
