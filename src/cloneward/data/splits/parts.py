"""Shards and groups of rows, joined into splits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cloneward.data.readers.filesystem import File
from cloneward.data.readers.raw import RawDataset, RawSplit
from cloneward.data.splits.names import choose_splits, part_name
from cloneward.data.wording import listed
from cloneward.errors import InputError


@dataclass(frozen=True)
class Part:
    name: str
    """What its split is told from."""
    source: str
    """How a message names it."""
    rows: RawSplit
    class_names: Sequence[str] | None = None
    folder: str = ""
    """The folder of its data set, which is above any folder of a split."""

    def by_split(self, names: Sequence[Any]) -> list["Part"]:
        """Divided by a column that names each row's split."""
        groups: dict[str, list[int]] = {}
        for row, name in enumerate(names):
            groups.setdefault(str(name), []).append(row)
        return [replace(self, name=name, rows=_chosen(self.rows, rows)) for name, rows in groups.items()]


def file_part(file: File, rows: RawSplit, class_names: Sequence[str] | None = None) -> Part:
    name = part_name(file.path)
    return Part(
        name, str(file.path), rows, class_names, "/".join(n for n in file.path.parent.parts if n != name)
    )


def join_parts(parts: Sequence[Part], source_name: str) -> RawDataset:
    raw = RawDataset({})
    splits = choose_splits((part.name for part in parts), source_name, raw.notes)
    parts = [part for part in parts if part.name in splits]
    # A model's classes are in the order of its training split.
    named = sorted(
        (part for part in parts if part.class_names), key=lambda part: splits[part.name] != "train"
    )
    raw.class_names = named[0].class_names if named else None
    for split in dict.fromkeys(splits.values()):
        own = [part for part in parts if splits[part.name] == split]
        folders = dict.fromkeys(part.folder or "." for part in own)
        if len(folders) > 1 and split != "all":
            raw.notes.append(f"The {split} splits in the folders {listed(folders)} were merged.")
        for part in own[1:]:
            if _form(part) != _form(own[0]):
                raise InputError(
                    f"{source_name} holds several data sets: {own[0].source} and {part.source} differ in "
                    "their classes or their images. Give the path of one."
                )
        raw.splits[split] = _joined(own, raw.class_names)
    return raw


def _form(part: Part) -> tuple[Any, ...]:
    return part.class_names, part.rows.labels is None, getattr(part.rows.images, "shape", ())[1:]


def _chosen(split: RawSplit, rows: list[int]) -> RawSplit:
    def taken(values: Any) -> Any:
        return values[rows] if isinstance(values, np.ndarray) else values and [values[row] for row in rows]

    return RawSplit(taken(split.images), taken(split.labels), taken(split.places))


def _joined(parts: list[Part], class_names: Sequence[str] | None) -> RawSplit:
    def joined(values: list[Any]) -> Any:
        if len(values) == 1 or values[0] is None:
            return values[0]
        return (
            np.concatenate(values)
            if isinstance(values[0], np.ndarray)
            else [v for some in values for v in some]
        )

    labels, own = joined([part.rows.labels for part in parts]), parts[0].class_names
    if labels is not None and own and class_names and own != class_names:
        # A class that the list lacks stays a name, and is refused with its place.
        numbers = {name: number for number, name in enumerate(class_names)}
        new = {number: numbers.get(name, name) for number, name in enumerate(own)}
        labels = [new.get(n, n) if isinstance(n, int) else n for n in np.asarray(labels).tolist()]
    images, places = joined([p.rows.images for p in parts]), joined([p.rows.places for p in parts])
    return RawSplit(images, labels, places, listed(dict.fromkeys(part.name for part in parts)))
