"""Everything the library raises on purpose. Each message names the cause and the fix."""

import logging
import re
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

from cloneward_runtime.errors import ClonewardError as ClonewardError
from cloneward_runtime.errors import InputError as InputError
from cloneward_runtime.errors import first_line as first_line

logger = logging.getLogger("cloneward")
"""Gets, at the debug level, the traceback of an error that ends only one job."""

_LIBRARIES = ("numpy", "onnxruntime", "pydantic", "timm", "torch", "torchvision", "transformers", "typer")
_NOT_THE_USERS = {"cloneward", *_LIBRARIES, *sys.stdlib_module_names}
_NO_MEMORY = r"can't allocate memory|not enough memory|out of memory|failed to allocate memory|bad_alloc"


class IncompleteError(ClonewardError):
    """The input was fine, but the work could not be finished."""


class FatalTargetError(IncompleteError):
    """The target will answer no run any more, so the whole audit stops."""


class LimitError(ClonewardError):
    """A limit that the caller set cannot be kept."""


class BudgetError(ClonewardError):
    """An attack asked for more answers than it has left."""


def with_place(error: BaseException) -> str:
    """Return an error's first line, with the file and line if it came from the user's code or a plug-in."""
    places = [
        f" ({Path(frame.f_code.co_filename).name}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_USERS
    ]
    return first_line(error) + "".join(places[-1:])


def explain(error: BaseException) -> str:
    """Describe any error in one line, where nothing around it says what went wrong."""
    if isinstance(error, ClonewardError):
        return first_line(error)
    if is_out_of_memory(error):
        return "Out of memory. Use smaller images or batches, less data, or fewer workers"
    return f"{type(error).__name__}: {with_place(error)}" if str(error).strip() else with_place(error)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether memory ran out. torch and onnxruntime raise no MemoryError, so only their words tell."""
    return isinstance(error, MemoryError) or bool(re.search(_NO_MEMORY, str(error), re.IGNORECASE))


def log_tracebacks() -> None:
    """Print the traceback of each error that ends only one job."""
    logger.setLevel(logging.DEBUG)
    logger.handlers = [logging.StreamHandler()]


def counted(count: int, noun: str) -> str:
    """Write a count with its noun, as in "1 class" or "1,000 classes"."""
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def listed(names: Iterable[object], most: int = 5) -> str:
    """Write the first names with commas between them, and say how many more there are."""
    texts = list(map(str, names))
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")
