"""The socket, uvicorn, and an orderly end."""

import asyncio
import contextlib
import gc
import ipaddress
import os
import resource
import signal
import socket
import threading
from typing import Self

import h11
import mlx.core as mx
import uvicorn
from mlx_lm.utils import maybe_set_recommended_wired_limit
from uvicorn.protocols.http.h11_impl import H11Protocol

from .._base import signals
from . import limits
from .app import make_app
from .errors import RequestError, log
from .generation import ranks
from .generation.catalog import Catalog
from .generation.model import LoadedModel
from .guards import Guards
from .service import Service
from .settings import Settings

# For clients to read their last event, once the server has begun to shut down.
_GRACE_SECONDS = 3
# Clients reuse a connection for some seconds, and fail if the server closes it just then.
_IDLE_CONNECTION_SECONDS = 120


def serve(settings: Settings, group: mx.distributed.Group | None) -> int:
    """Runs until a signal, a fault or another rank ends it. Returns the exit code.

    Raises:
        ValueError: If it cannot listen, or load the model.
    """
    if group and settings.model is None:
        raise ValueError("A sharded server needs --model.")
    if settings.wires_memory:
        maybe_set_recommended_wired_limit()
    try:
        if group and group.rank() > 0:
            _follow(settings, group)
            return 0
        _allow_more_files()
        # Else each full collection stops all streams while it walks through what was imported.
        gc.freeze()
        # uvicorn raises the signal again after it has shut down. By default that would end the
        # process before the disk cache is flushed.
        signal.signal(signal.SIGTERM, _exit)
        # Other ranks must be told of the end, so a sharded server finishes its start.
        urgent = () if group else (signal.SIGINT, signal.SIGTERM)
        with signals.handling(_exit_at_once, *urgent):
            server = Server(settings, group)
    except RequestError as error:
        raise ValueError(str(error)) from None
    code = _run(server)
    if server.service.has_busy_threads:
        # Python would wait for them, and a download that nobody needs any more can take an hour.
        os._exit(code)
    return code


class Server:
    """Listens and loads the model. `serve_forever` then answers, until `stop` or a signal."""

    def __init__(self, settings: Settings, group: mx.distributed.Group | None = None) -> None:
        with contextlib.ExitStack() as stack:
            self._socket = stack.enter_context(_listen(settings.host, settings.port))
            address, self.port = self._socket.getsockname()[:2]
            self._runner = stack.enter_context(asyncio.Runner(loop_factory=asyncio.new_event_loop))
            self._http: _Uvicorn | None = None
            self.service = service = Service(settings, self._runner.get_loop(), group, self.stop)
            stack.callback(service.close)
            config = uvicorn.Config(
                Guards(make_app(service), settings, _is_loopback(address)),
                http=_Protocol,
                ws="none",
                lifespan="off",
                proxy_headers=False,
                log_config=None,
                backlog=limits.OPEN_REQUESTS,
                timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
                timeout_graceful_shutdown=_GRACE_SECONDS,
            )
            self._http = _Uvicorn(config, service)
            if service.catalog.default:
                service.generator.load(service.catalog.default).result()
            self._cleanup = stack.pop_all()
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        self.url = f"http://{host}:{self.port}/v1"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def serve_forever(self) -> None:
        assert self._http
        log.info("Listening on %s", self.url)
        self._runner.get_loop().run_until_complete(self._http.serve([self._socket]))

    def stop(self) -> None:
        """From any thread."""
        if self._http:
            self._http.should_exit = True


class _Uvicorn(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # A reply can take minutes, so it is ended with an error and not waited for.
        self._service.interrupt_all()
        await super().shutdown(sockets)


class _Protocol(H11Protocol):
    def data_received(self, data: bytes) -> None:
        # Some clients send an empty line after a body. uvicorn would take it for the next request
        # and stop reading, and so not notice when the client leaves.
        if self.conn.their_state not in (h11.DONE, h11.MUST_CLOSE) or data.strip(b"\r\n"):
            super().data_received(data)

    def handle_events(self) -> None:
        # If that line was not read by itself, h11 would refuse the connection's next request.
        if self.conn.their_state is h11.IDLE:
            data, _ = self.conn.trailing_data
            if data.startswith((b"\r", b"\n")):
                self.conn = h11.Connection(h11.SERVER)
                if data := data.lstrip(b"\r\n"):
                    self.conn.receive_data(data)
        super().handle_events()


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        # The resolver wraps a port that is out of range, and binding refuses it.
        listener = socket.create_server(
            (address[0], port, *address[2:]), family=family, backlog=limits.OPEN_REQUESTS
        )
    except (OSError, OverflowError) as error:
        raise ValueError(f"Cannot listen on {host}:{port}: {error}") from None
    # Connections inherit this. Without it, a small write waits for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _allow_more_files() -> None:
    """Each connection is a file, and macOS allows a process only 256 unless it asks."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * limits.OPEN_REQUESTS
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _run(server: Server) -> int:
    try:
        with server, contextlib.suppress(SystemExit):
            server.serve_forever()
    except KeyboardInterrupt:
        return 130
    return int(server.service.generator.has_failed)


def _exit(*_: object) -> None:
    raise SystemExit(0)


def _exit_at_once(number: int, _: object) -> None:
    """While the server starts it has nothing to flush, and an orderly end could take minutes."""
    os._exit(130 if number == signal.SIGINT else 0)


def _follow(settings: Settings, group: mx.distributed.Group) -> None:
    source = Catalog(settings).default
    assert source
    model = LoadedModel(source, settings, group)
    model.start()
    # A rank that just left would break the others' collective, so it asks them all to stop.
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    ranks.follow(model, group, stop)
    model.close()
