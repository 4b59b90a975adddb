"""What the server needs of a protocol to send a reply."""

import abc
import uuid

import pydantic_core

from ..errors import RequestError
from ..query import Json
from ..replies.delta import Delta, Usage


class Writer(abc.ABC):
    """Is given a reply as it is generated. A stream's events wait in `output` to be sent.

    The calls are `start`, then `add` and `keep_alive` in any order, then `finish` or `fail`.
    """

    def __init__(self, model: str, is_streamed: bool) -> None:
        self.model, self.is_streamed = model, is_streamed
        self.usage = Usage()
        self.output = bytearray()

    @abc.abstractmethod
    def start(self, echoes: list[str]) -> None:
        """`echoes` has, for each choice, the text that comes before what is generated."""

    @abc.abstractmethod
    def add(self, delta: Delta) -> None: ...

    @abc.abstractmethod
    def keep_alive(self, prompt_read: int, prompt_length: int) -> None:
        """Writes something that a client passes over, so that it does not time out."""

    @abc.abstractmethod
    def finish(self) -> Json:
        """Ends a stream. Returns the body of a reply that is not streamed."""

    @abc.abstractmethod
    def fail(self, error: RequestError) -> None:
        """Ends a stream."""

    def streams_refusal(self, error: RequestError) -> bool:
        """Whether an error that comes before `start` is an event too, and not an HTTP status."""
        return False

    def write(self, data: Json, event: str | None = None) -> None:
        if self.is_streamed:
            if event:
                self.output += b"event: %b\n" % event.encode()
            self.output += b"data: %b\n\n" % to_json(data)


def to_json(data: Json) -> bytes:
    return pydantic_core.to_json(data, inf_nan_mode="null")


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex
