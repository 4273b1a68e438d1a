"""The many shapes that a prediction takes in JSON, brought to one: named arrays with a row an image."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cloneward.errors import InputError
from cloneward.targets.backends.base import Outputs

Columns = dict[str, NDArray[Any]]

UNNAMED = "0"
NO_CLASS = -1
"""Fills the rest of a list of top classes that is shorter than its neighbours."""

_FIELD = re.compile(
    r"(pred|predicted|top|max)?[_ ]?(label|class|index|prediction|score|prob|probability|confidence)(e?s)?"
    r"[_ ]?(id|idx|index|no|num|number|value|score|prob|probability|level|pct|percent|max|top)?",
    re.IGNORECASE,
)
"""The whole name of a field of a prediction. A class's name may well begin as one does."""
_NUMBERED = re.compile(r"(?:LABEL_)?(\d{1,6})")
"""A class's number, bare or as transformers names it."""


def columns_of(predictions: Any, class_names: Sequence[str] = ()) -> Columns:
    if isinstance(predictions, dict):
        columns = {name: column for name, column in predictions.items() if isinstance(column, list)}
        if len(columns) < 2 or not all(name in class_names or _NUMBERED.fullmatch(name) for name in columns):
            return {name: _array(column) for name, column in columns.items()}
        # A column for each class.
        predictions = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if not isinstance(predictions, list):
        raise TypeError("the predictions are not a list")
    rows = [_fields(row, class_names) for row in predictions]
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: _array([row.get(name, []) for row in rows]) for name in names if _is_in_all(name, rows)}


def _is_in_all(name: str, rows: list[dict[str, Any]]) -> bool:
    return all(name in row for row in rows if row)


def _fields(row: Any, class_names: Sequence[str]) -> dict[str, Any]:
    """One image's prediction, by field."""
    match row:
        case []:
            return {}
        case [dict(first), *_]:  # [{"label": "cat", "score": 0.9}, ...]
            return {name: [entry[name] for entry in row] for name in first}
        case [[str() | int(), float() | int()], *_]:  # [["cat", 0.9], ...]
            return {"labels": [label for label, _ in row], "scores": [float(score) for _, score in row]}
        case dict() if _is_score_table(row, class_names):  # {"cat": 0.9, ...}
            return {"labels": list(row), "scores": [float(score) for score in row.values()]}
        case dict():
            fields: dict[str, Any] = {}
            for name, value in row.items():
                inner = _fields(value, class_names)
                fields |= {name if key == UNNAMED else f"{name}.{key}": part for key, part in inner.items()}
            return fields
    return {UNNAMED: row}


def _is_score_table(row: dict[str, Any], class_names: Sequence[str]) -> bool:
    numeric = all(type(value) in (int, float) for value in row.values())
    return numeric and not any(_FIELD.fullmatch(name) and name not in class_names for name in row)


def _array(column: list[Any]) -> NDArray[Any]:
    if column and all(isinstance(row, list) for row in column):
        longest = max(column, key=len)
        if any(len(row) < len(longest) for row in column):
            filler = str(NO_CLASS) if isinstance(longest[0], str) else NO_CLASS
            column = [row + [filler] * (len(longest) - len(row)) for row in column]
    return np.array(column)


def as_outputs(columns: Columns, class_names: Sequence[str], endpoint: str) -> Outputs:
    """The columns of numbers, and those of class names as numbers."""
    positions = {str(NO_CLASS): NO_CLASS} | {name: position for position, name in enumerate(class_names)}
    arrays, unknown = {}, {}
    for name, column in columns.items():
        if column.dtype.kind in "iuf":
            arrays[name] = column.astype(np.float32 if column.dtype.kind == "f" else np.int64)
        elif column.dtype.kind == "U":
            texts = column.ravel().tolist()
            numbers = [positions.get(text, _number(text)) for text in texts]
            if None in numbers:
                unknown[texts[numbers.index(None)]] = column.size
            else:
                arrays[name] = np.array(numbers, np.int64).reshape(column.shape)
    # Other text is harmless beside class numbers, or beside more scores than there are names.
    for text, size in unknown.items():
        if not any(array.dtype.kind == "i" or array.size > size for array in arrays.values()):
            raise InputError(
                f"{endpoint} answered with the class name {text[:60]!r}. "
                "List all its names in the order of the data's classes, with --endpoint-labels."
            )
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _number(text: str) -> int | None:
    return int(found[1]) if (found := _NUMBERED.fullmatch(text)) else None
