"""Errors that a caller can report under its own name, without parsing their text."""


def argument_error(operation: str, detail: str, kind: type[Exception] = ValueError) -> Exception:
    error = kind(f"[{operation}] {detail}")
    vars(error)["detail"] = detail
    return error


def detail_of(error: Exception) -> str:
    """The message of an `argument_error` without its operation, and that of any other whole."""
    return getattr(error, "detail", str(error))
