"""One definition of a setting serves Python, TOML and the command line."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from cloneward.errors import InputError, listed

_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}


def parse_count(value: object) -> object:
    """Read `10k`, `1.5M`, `1e4` or `10,000`. What is not text passes through."""
    if not isinstance(value, str):
        return value
    digits = re.sub(r"(?<=\d)[,_](?=\d{3}(\D|$))", "", value.strip().lower())
    if match := re.fullmatch(r"(-?\d+(?:\.\d+)?(?:e\d{1,2})?)([kmb]?)", digits):
        count = Decimal(match[1]) * _SUFFIXES[match[2]]
        if count == count.to_integral_value():
            return int(count)
    raise ValueError("write a whole number such as 5000, 10k or 2M")


def format_count(count: int) -> str:
    for suffix, unit in (("M", 10**6), ("k", 10**3)):
        if count >= unit and count % unit == 0:
            return f"{count // unit}{suffix}"
    return f"{count:,}"


Count = Annotated[int, Field(ge=1), BeforeValidator(parse_count)]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]


def requiring(holds: Callable[[Any], object], fix: str) -> AfterValidator:
    """Return a validator that refuses a value, with the advice `fix`, unless `holds` is true of it."""

    def check(value: Any) -> Any:
        if not holds(value):
            raise ValueError(fix)
        return value

    return AfterValidator(check)


def suggest(name: str, choices: Iterable[str]) -> str:
    """The second half of a message about an unknown name."""
    choices = list(choices)
    if close := difflib.get_close_matches(name, choices, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {listed(choices, 40)}." if choices else "There are none to set."


class Settings(BaseModel):
    """Frozen and strict about names. The docstring under a field is its help text."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, use_attribute_docstrings=True, allow_inf_nan=False
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], owner: str | None = None) -> Self:
        """Validate a user's values. Errors name `owner`'s setting or, with no owner, the flag."""
        values = {name.replace("-", "_"): value for name, value in values.items()}
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
            if not problem["loc"]:
                raise InputError(f"{owner}: {reason}." if owner else f"{reason}.") from None
            name = str(problem["loc"][0])
            label = f"{owner}'s setting {name}" if owner else f"--{name.replace('_', '-')}"
            if name not in cls.model_fields:
                raise InputError(f"{label} does not exist. {suggest(name, cls.model_fields)}") from None
            if name not in values:
                raise InputError(f"{label} is required. Give it a value.") from None
            reason = reason[0].lower() + reason[1:]
            raise InputError(f"{label} cannot be {values[name]!r}: {reason}.") from None

    def changed(self, **values: Any) -> Self:
        return self.model_copy(update=values)
