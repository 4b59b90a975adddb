"""A request on its way to the engine."""

from typing import NamedTuple

from ... import lm


class Submission(NamedTuple):
    request: lm.Request
    # What the other ranks need to make the same request.
    tokens: list[int]
    image_files: list[bytes]
