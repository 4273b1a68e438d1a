"""Labels of any spelling as class numbers, the same in every split."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cloneward.data.readers.raw import RawDataset, RawSplit, Split
from cloneward.data.stray_labels import Label, LabelUses, check_strays
from cloneward.data.wording import listed
from cloneward.errors import InputError
from cloneward.limits import MAX_CLASSES, check_classes

UNLABELLED = -1


def number_labels(
    raw: RawDataset, source_name: str, checked: bool = True
) -> tuple[dict[Split, Tensor], tuple[str, ...] | None]:
    """The classes of each labelled split, which may include UNLABELLED, and their names if they have any."""
    columns = label_columns(raw, source_name)
    names = None if raw.class_names is None else tuple(map(as_text, raw.class_names))
    if not columns:
        if checked and raw.has_labels:
            raw.notes.append("Every label is -1, which means unlabelled.")
        return {}, names
    present = set[Label]().union(*columns.values())
    numbers = {label: number for label in present if (number := as_number(label)) is not None}
    unlabelled = {label for label, number in numbers.items() if number == UNLABELLED} - set(names or ())
    if {numbers.get(label) for label in present} == {-1, 1} and (names is None or len(names) == 2):
        unlabelled = set()
    present -= unlabelled
    numbers = {label: number for label, number in numbers.items() if label in present}
    uses = LabelUses(raw, columns, source_name)
    if names is None and checked:  # a pool's labels are never used
        check_strays(present, numbers, uses, raw.notes)
    index, names = _index(present, numbers, raw, names, uses)
    check_classes(max(max(index.values()) + 1, len(names or ())), f"The list of labels in {source_name}")
    index |= dict.fromkeys(unlabelled, UNLABELLED)
    return {s: torch.tensor([index[label] for label in column]) for s, column in columns.items()}, names


def label_columns(raw: RawDataset, source_name: str) -> dict[Split, list[Label]]:
    """Of the splits that have labels. Hugging Face marks one whose labels are withheld with -1."""
    columns = {
        key: _column(split, source_name) for key, split in raw.splits.items() if split.labels is not None
    }
    return {split: column for split, column in columns.items() if {*map(as_number, set(column))} != {-1}}


def renumber(labels: Tensor, names: Sequence[str], wanted: Sequence[str]) -> Tensor:
    """From the order of `names` to that of `wanted`, if that has them all. Otherwise the numbers stand."""
    numbers = {name: number for number, name in enumerate(wanted)}
    if tuple(names) == tuple(wanted) or not numbers.keys() >= set(names):
        return labels
    return torch.tensor([numbers[name] for name in names])[labels]


def _index(
    present: set[Label],
    numbers: dict[Label, int],
    raw: RawDataset,
    names: tuple[str, ...] | None,
    uses: LabelUses,
) -> tuple[dict[Label, int], tuple[str, ...] | None]:
    numbered = len(numbers) == len(present)
    if names is not None:
        position = {name: place for place, name in enumerate(names)}
        if all(label in position for label in present):
            return {label: position[str(label)] for label in present}, names
        if numbered and all(0 <= number < len(names) for number in numbers.values()):
            return numbers, names
        unknown = [label for label in present if label not in position]
        unknown = [label for label in unknown if not 0 <= numbers.get(label, -1) < len(names)] or unknown
        raise InputError(
            f"The label {uses.show(min(unknown, key=str))} is not among the {len(names):,} listed classes. "
            "Correct the label or the list."
        )
    if not numbered:
        if raw.other_labels:
            raw.notes.append(f"Empty folders count as classes: {listed(raw.other_labels)}.")
        ordered = sorted({*map(str, present), *raw.other_labels})
        return {name: number for number, name in enumerate(ordered)}, tuple(ordered)
    values = sorted(set(numbers.values()))
    if values[0] >= 0 and values[-1] < MAX_CLASSES:
        return numbers, None
    if values[0] < 0 and values != [-1, 1]:
        raise InputError(
            f"There is the label {uses.show(min(numbers, key=numbers.__getitem__))}. "
            "Number classes from 0, and mark unlabelled images with -1."
        )
    raw.notes.append(f"The labels run from {values[0]} to {values[-1]}. They were numbered from 0, in order.")
    rank = {value: place for place, value in enumerate(values)}
    return {label: rank[number] for label, number in numbers.items()}, tuple(map(str, values))


def _column(split: RawSplit, source_name: str) -> list[Label]:
    try:
        labels = np.asarray(split.labels)
    except ValueError:
        raise InputError(f"The labels in {source_name} differ in length. Give one class an image.") from None
    count = len(split.images)
    if labels.size == count and count in labels.shape:
        labels = labels.reshape(count)
    elif labels.ndim == 2 and len(labels) == count and labels.dtype.kind in "buif":
        tops = (labels == labels.max(1, keepdims=True)).sum(1)
        wrong = (tops != 1) | (labels.min(1) < 0) | ~np.isclose(labels.sum(1), 1, atol=0.01)
        if wrong.any():
            raise InputError(
                f"Row {wrong.argmax()} of the labels in {source_name} is not one-hot. "
                "Give one class an image."
            )
        labels = labels.argmax(1)
    else:
        raise InputError(
            f"There are {count:,} images, but labels of shape {labels.shape}, in {source_name}. "
            "Give one an image."
        )
    return [_label(value, row, source_name) for row, value in enumerate(labels.tolist())]


def _label(value: Any, row: int, source_name: str) -> Label:
    if isinstance(value, str | bytes) and value:
        return as_text(value)
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    raise InputError(
        f"Label {row} in {source_name} is {value!r}. Give a whole number or a name for each image."
    )


def as_number(label: Label) -> int | None:
    """Spreadsheets and numpy write 3 as `3.0`, `3,0`, `003` or `3.00e+00`."""
    if isinstance(label, int):
        return label
    if not re.fullmatch(r"[+-]?\d{1,18}(\.\d+|,00?)?([eE]\+\d\d?)?", label):
        return None
    number = Decimal(label.replace(",", "."))
    return int(number) if number == number.to_integral_value() else None


def as_text(value: object) -> str:
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return unicodedata.normalize("NFC", text)
