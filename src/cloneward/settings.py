"""Settings, and the attacks and defenses that are made of them, as Python, TOML and flags give them."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from functools import cached_property
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any, ClassVar, Generic, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from cloneward.errors import InputError, listed, with_place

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


class Method(Settings):
    """An attack or a defense. The first line of its docstring is its summary."""

    name: ClassVar[str]
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Named groups of settings; `paper` holds the published ones."""

    @classmethod
    def summary(cls) -> str:
        return (cls.__doc__ or "").strip().partition("\n")[0]

    @property
    def label(self) -> str:
        """The name and whatever differs from the defaults, as one would type it."""
        changes = self.model_dump(mode="json", exclude_defaults=True)
        pairs = ",".join(f"{name}={value}" for name, value in changes.items())
        return f"{self.name}:{pairs}" if pairs else self.name


M = TypeVar("M", bound=Method)


class Registry(Generic[M]):
    """Maps names to `module:Class`, and imports a method only when it is asked for."""

    def __init__(self, kind: str, built_in: Mapping[str, str]) -> None:
        self._kind, self._built_in = kind, built_in

    @cached_property
    def _paths(self) -> dict[str, str]:
        plugins = entry_points(group=f"cloneward.{self._kind}s")
        added = {plugin.name: plugin.value for plugin in plugins if plugin.name not in self._built_in}
        return {**self._built_in, **added}

    @property
    def names(self) -> list[str]:
        return list(self._paths)

    def __getitem__(self, name: str) -> type[M]:
        if name not in self._paths:
            raise InputError(f"There is no {self._kind} {name!r}. {suggest(name, self.names)}")
        try:
            return resolve_name(self._paths[name])
        except Exception as error:
            problem = f"The {self._kind} {name!r} cannot be imported from {self._paths[name]}"
            raise InputError(f"{problem}: {with_place(error)}. Repair or uninstall its package.") from error

    def create(self, choice: str | Mapping[str, Any] | M) -> M:
        """From `"mega:rounds=5,preset=paper"`, from `{"name": "mega", "rounds": 5}`, or as it is."""
        if not isinstance(choice, str | Mapping):
            return choice
        values = self._split(choice) if isinstance(choice, str) else dict(choice)
        name = str(values.pop("name", ""))
        method = self[name]
        if preset := str(values.pop("preset", "")):
            if preset not in method.presets:
                raise InputError(f"{name} has no preset {preset!r}. {suggest(preset, method.presets)}")
            values = {**method.presets[preset], **values}
        return method.parse(values, owner=name)

    def _split(self, text: str) -> dict[str, Any]:
        name, _, pairs = text.partition(":")
        values: dict[str, Any] = {}
        for pair in filter(None, pairs.split(",")):
            key, equals, value = pair.partition("=")
            if not equals:
                raise InputError(f"Cannot read {pair!r} in {text!r}. Write {name}:setting=value,other=value.")
            values[key.strip()] = value.strip()
        return {**values, "name": name.strip()}
