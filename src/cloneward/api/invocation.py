"""Record how an audit was asked for, so that its report can give commands that run as they are."""

import csv
import io
import os
import re
from collections.abc import Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from cloneward.evaluation.result import Invocation, OptionValue
from cloneward.options.model import ModelOptions

_URL = re.compile(r"\s*([a-z][a-z0-9+.-]*://)(?:[^/?#]*@)?([^?#]*)", re.IGNORECASE)
_IMAGES = ("pool", "validation", "defense_pool")


def record_invocation(
    model: Any, data: Any, out: str | Path | None, options: Mapping[str, Any]
) -> Invocation:
    """`options` are the keyword arguments as they were given, from the command line or from Python."""
    given = {name: value for name, value in options.items() if not _is_absent(value)}
    # A name that no variable has may be the token itself, given by mistake.
    if str(given.get("token_env")) not in os.environ:
        given.pop("token_env", None)
    sources = [model, data, *(given.get(name) for name in _IMAGES)]
    return Invocation(
        model=_typed(model),
        data=_typed(data),
        out=_typed(out),
        options={name: _option(name, value) for name, value in given.items()},
        url_shortened=any(isinstance(source, str) and _typed(source) != source for source in sources),
        taken=[] if out is None else _neighbours(Path(out)),
    )


def _is_absent(value: object) -> bool:
    return value is None or (isinstance(value, list | tuple) and not value)


def _typed(source: object) -> str | None:
    """A path or a name, or a URL with no user, password or query. None for any other object."""
    if not isinstance(source, str | os.PathLike):
        return None
    text = os.fsdecode(source)
    if url := _URL.match(text):
        return url[1] + url[2]
    # JSON cannot hold a file name that is not valid Unicode.
    return None if re.search(r"[\ud800-\udfff]", text) else text


def _option(name: str, value: Any) -> OptionValue | None:
    if name in ModelOptions.model_fields and (name == "pixel_range" or not isinstance(value, str)):
        value = getattr(ModelOptions.parse({name: value}), name)
        if isinstance(value, tuple):
            words = [str(part).removesuffix(".0") if isinstance(part, float) else str(part) for part in value]
            return words if name == "pixel_range" else _comma_separated(words)
    if isinstance(value, bool):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, list | tuple) and name not in _IMAGES:
        named = [word for item in value if (word := _typed(item)) is not None]
        return named if len(named) == len(value) else None
    return _typed(value)


def _comma_separated(words: list[str]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(words)
    return line.getvalue()


def _neighbours(out: Path) -> list[str]:
    try:
        names = [entry.name for entry in out.parent.iterdir() if entry.name.startswith(f"{out.name}-")]
    except OSError:
        return []
    return sorted(name for name in names if _typed(name))
