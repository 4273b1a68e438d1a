"""Keyword arguments: sharing them out among the options, and naming them in errors in place of flags."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, get_args

from cloneward.errors import ClonewardError, InputError
from cloneward.options.commands import GROUPS, as_tuple, options_of
from cloneward.settings import Settings, suggest

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S", bound=Settings)

_KEYWORDS = {name: field.annotation for command in GROUPS for name, field in options_of(command).items()}
_KEYWORDS |= {"out": str, "erase": str, "verdict": bool}
_QUOTED = r"""`[^`]*`|(?<!\w)'[^']*'|(?<!\w)"[^"]*\""""
_BELOW = r"(?:[/\\][^,:]*?\.\w+)?"  # a file inside a folder that the caller named
_END = r"(?=[,.:;)]*(?:\s|$))"
_NUMBER = r"-?\d+(?:\.\d+)?"
_VALUE = rf"(?<=range ){_NUMBER} {_NUMBER}|-?\w(?:[\w.,-]*\w)?"
_FLAG = rf"(?<![^\s(])--(?P<name>[a-z-]+){_END}(?: (?P<value>{_VALUE}){_END})?"


class Kwargs:
    """A call's keyword arguments are read one group of options at a time, as in `given[ModelOptions]`."""

    def __init__(self, given: Mapping[str, Any], *groups: type[Settings]) -> None:
        known = [name for group in groups for name in group.model_fields]
        if unknown := [name for name in given if name not in known]:
            raise InputError(f"There is no option {unknown[0]!r}. {suggest(unknown[0], known)}")
        self.stated = {name: value for name, value in given.items() if value is not None}

    def __getitem__(self, group: type[S]) -> S:
        return group.parse({name: value for name, value in self.stated.items() if name in group.model_fields})


def entry_point(function: Callable[P, R]) -> Callable[P, R]:
    """Make a public function name keywords in its errors, and keep within a container's share of the CPU."""
    from cloneward.devices import within_cpu_quota  # `token` and --help need no torch

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with naming_keywords(*args, *kwargs.values()), within_cpu_quota():
            return function(*args, **kwargs)

    return call


@contextmanager
def naming_keywords(*arguments: object) -> Iterator[None]:
    """Reword an error so that it names keywords, and keep its form with flags for the command line."""
    try:
        yield
    except ClonewardError as error:
        parts = (part for argument in arguments for part in as_tuple(argument)[:100])
        given = [os.fsdecode(part) for part in parts if isinstance(part, str | os.PathLike)]
        given += [spelling for path in map(Path, given) for spelling in (str(path), path.name)]
        error.with_flags = error.with_flags or str(error)
        error.args = (with_keywords(error.with_flags, given),)
        raise


def with_keywords(message: str, given: Iterable[str] = ()) -> str:
    """Turn the flags in a message into keywords, except inside quotes or text that the caller has `given`."""
    own = [re.escape(text) + _BELOW for text in sorted(filter(None, given), key=len, reverse=True)]
    return re.sub("|".join([*own, _QUOTED, _FLAG]), _as_keyword, message)


def _as_keyword(match: re.Match[str]) -> str:
    name, value = (match["name"] or "").replace("-", "_"), match["value"] or ""
    if name not in _KEYWORDS:
        return match[0]
    kinds = parts_of(_KEYWORDS[name])
    if " " in value:
        return f"`{name}=({value.replace(' ', ', ')})`"
    if value.removeprefix("-")[:1].isdigit() or value in kinds:
        is_number = value.replace(".", "", 1).isdigit()
        return f"`{name}={value if is_number else repr(value)}`"
    if bool in kinds and value != "cannot":  # as in "--trust cannot be 3"
        name += "=True"
    return f"`{name}` {value}".rstrip()


def parts_of(annotation: Any) -> list[Any]:
    """Return a type with every type inside it, and the strings that it offers as choices."""
    return [annotation, *(part for argument in get_args(annotation) for part in parts_of(argument))]
