"""What a client is told in place of a reply. Each protocol gives it its own shape."""

import logging
from http import HTTPStatus

log = logging.getLogger("mlx_paged.serve")

CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"


class RequestError(Exception):
    def __init__(
        self,
        message: str,
        status: HTTPStatus = HTTPStatus.BAD_REQUEST,
        *,
        param: str | None = None,
        code: str | None = None,
    ) -> None:
        # A message may quote a file name or a library, and must still be valid and short.
        super().__init__(message[:2000].encode(errors="replace").decode())
        self.status, self.param, self.code = status, param, code


def unsupported(param: str, reason: str = "") -> RequestError:
    message = f"{param} is not supported{': ' if reason else ''}{reason}."
    return RequestError(message, param=param, code="unsupported_parameter")


def prompt_too_long(length: int, max_length: int, unit: str = "tokens") -> RequestError:
    """Agents shorten their history when they see Anthropic's words for this, or OpenAI's."""
    return RequestError(
        f"prompt is too long: {length} {unit} > {max_length} maximum. "
        f"This model's maximum context length is {max_length} {unit} on this server.",
        code=CONTEXT_LENGTH_EXCEEDED,
    )


def model_not_found(message: str, role: str = "model") -> RequestError:
    param = {"model": "model", "draft model": "draft_model", "adapter": "adapters"}[role]
    return RequestError(message, HTTPStatus.NOT_FOUND, param=param, code="model_not_found")


def bad_image(message: str) -> RequestError:
    return RequestError(message, code="invalid_image")


def image_too_large(message: str) -> RequestError:
    return RequestError(message, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, code="image_too_large")


def generation_failed(cause: BaseException | None) -> RequestError:
    if isinstance(cause, RequestError):
        return cause
    message = f"Generation failed: {type(cause).__name__}: {cause}"
    return RequestError(message, HTTPStatus.INTERNAL_SERVER_ERROR)


def shutting_down() -> RequestError:
    return RequestError("The server is shutting down.", HTTPStatus.SERVICE_UNAVAILABLE)
