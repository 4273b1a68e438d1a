"""Everything the library raises on purpose. Each message names the cause and the fix."""


class ClonewardError(Exception):
    """The base of every error that cloneward raises on purpose."""

    with_flags: str | None = None
    """The message for the command line, where an entry point has reworded it to name keywords."""


class InputError(ClonewardError, ValueError):
    """A model, data set or setting cannot be used as given."""


class IncompleteError(ClonewardError):
    """The input was fine, but the work could not be finished."""


class FatalTargetError(IncompleteError):
    """The target will answer no run any more, so the whole audit stops."""


class LimitError(ClonewardError):
    """A limit that the caller set cannot be kept."""


class BudgetError(ClonewardError):
    """An attack asked for more answers than it has left."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
