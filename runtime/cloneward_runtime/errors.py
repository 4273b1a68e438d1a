"""The errors that the runtime shares with cloneward. Each message names the cause and the fix."""

from typing import Any

REPLACE = "Replace it or remove it."


class ClonewardError(Exception):
    """The base of every error that cloneward raises on purpose."""

    with_flags: str | None = None
    """The message for the command line, where an entry point has reworded it to name keywords."""
    result: Any = None
    """The Result of the finished audit, if it is `fail_above` that raised the error."""


class InputError(ClonewardError, ValueError):
    """A model, data set or setting cannot be used as given."""


class RequestError(ClonewardError):
    """A request is refused. Its message, `status` and `headers` are fit to be sent to the caller."""

    def __init__(self, message: str, status: int = 400, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers


class ImageError(RequestError, InputError):
    """A caller's photo cannot be read, or cannot be answered without a guess."""


def first_line(error: BaseException) -> str:
    """Return as much of another library's error as can be quoted in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def unreadable(name: str, error: Exception, fix: str = REPLACE) -> InputError:
    """Say that a file cannot be read, with the cause that a library gave."""
    reason = getattr(error, "strerror", None) or first_line(error)
    return InputError(f"Cannot read {name}: {reason.rstrip('.')}. {fix}")
