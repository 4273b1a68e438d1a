"""Share keyword arguments out among the groups of options that define them."""

from collections.abc import Mapping
from typing import Any, TypeVar

from cloneward.errors import InputError
from cloneward.settings import Settings, suggest

S = TypeVar("S", bound=Settings)


class Kwargs:
    def __init__(self, given: Mapping[str, Any], *groups: type[Settings]) -> None:
        known = [name for group in groups for name in group.model_fields]
        if unknown := [name for name in given if name not in known]:
            raise InputError(f"There is no option {unknown[0]!r}. {suggest(unknown[0], known)}")
        self._given = {name: value for name, value in given.items() if value is not None}

    def __getitem__(self, group: type[S]) -> S:
        return group.parse({name: value for name, value in self._given.items() if name in group.model_fields})
