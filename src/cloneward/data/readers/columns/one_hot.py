"""Labels that are written as one column a class."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

from cloneward.data.labels import as_number
from cloneward.data.readers.columns import headers
from cloneward.errors import InputError

_FLAGS = {"": 0, "false": 0, "true": 1}
_OTHERWISE = "If these columns are not one-hot, head the right one 'label'."


def one_hot_columns(columns: Mapping[int, list[str]], header: Sequence[str]) -> list[int]:
    """The columns of the classes, if the table has such, and no other column could be the label."""
    others = (re.compile("(id)?"), headers.ROW_NUMBER, headers.REMARK)
    named = {n: cells for n, cells in columns.items() if not any(headers.says(k, header[n]) for k in others)}
    flags = {n: list(map(_flag, cells)) for n, cells in named.items()}
    classes = [n for n, own in flags.items() if _is_flags(own, named[n])]
    rivals = [cells for n, cells in named.items() if n not in classes and all(cells)]
    if len(classes) < 2 or any(1 < len(set(cells)) <= len(cells) / 2 for cells in rivals):
        return []
    # Copies of one column are a label written twice.
    return classes if len({tuple(flags[n]) for n in classes}) > 1 else []


def one_hot_labels(
    columns: Sequence[tuple[str, list[str]]], lines: Sequence[int], source_name: str
) -> list[str]:
    """Each column comes with its header. An empty cell is a 0."""
    names, labels = [name for name, _ in columns], []
    if len(set(names)) < len(names):
        raise InputError(f"Two columns of {source_name} have the same header. Head each with its class.")
    for line, cells in zip(lines, zip(*(cells for _, cells in columns), strict=True), strict=True):
        flags, where = list(map(_flag, cells)), f"Line {line} of {source_name}"
        if None in flags:
            column = flags.index(None)
            raise InputError(
                f"{where} has {cells[column]!r} under {names[column]!r}. Write 0 or 1. {_OTHERWISE}"
            )
        if flags.count(1) != 1:
            raise InputError(
                f"{where} has a 1 under {flags.count(1)} of its classes. Give each image one class. "
                + _OTHERWISE
            )
        labels.append(names[flags.index(1)])
    return labels


@lru_cache
def _flag(cell: str) -> int | None:
    number = as_number(cell)
    return number if number in (0, 1) else _FLAGS.get(cell.lower())


def _is_flags(flags: list[int | None], cells: list[str]) -> bool:
    """Most of its filled cells, so that a slip is reported and does not hide the class."""
    return flags.count(None) < sum(map(bool, cells)) / 2
