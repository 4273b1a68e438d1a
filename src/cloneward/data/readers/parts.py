"""What a reader returns: the parts of a data set, and the names from which their splits are told."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Split = Literal["train", "validation", "test", "all"]

SPLIT_WORDS: dict[str, Split] = {
    **dict.fromkeys(("training", "train"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("testing", "test", "t10k"), "test"),
}
_STAND_INS = {"validation": "public ?test", "test": "hold ?out|held ?out|eval|evaluation|private ?test"}
"""Other names for a split. They count where it is not there under its own."""
_SPARE = "extra|unlabell?ed|unsupervised|pool|pred|predict|prediction|calib|calibration"
_SHARD = re.compile(r"(^|[-_.])0\d\d+\b.*")


@dataclass(frozen=True)
class Part:
    """Some images of one split with their labels, as they are stored: a shard, a folder or two arrays."""

    name: str
    """What its split is told from."""
    origin: str
    """The file, folder or key by which a message names it."""
    images: NDArray[Any] | list[Any]
    """An array, or a list of files, of lazy images, or of arrays of one image that differ in size."""
    labels: Any = None
    places: Sequence[str] = ()
    """Where each label is written, unless that is a row of an array."""
    class_names: Sequence[str] | None = None

    def take(self, rows: list[int]) -> "Part":
        def taken(values: Any) -> Any:
            return values[rows] if isinstance(values, np.ndarray) else values and [values[n] for n in rows]

        return replace(self, images=taken(self.images), labels=taken(self.labels), places=taken(self.places))

    def divided(self, names: Sequence[str]) -> list["Part"]:
        """The parts that a column of splits makes, or the whole if there is no such column."""
        rows: dict[str, list[int]] = {}
        for row, name in enumerate(names):
            rows.setdefault(name, []).append(row)
        parts = [replace(self.take(rows[name]), name=name, origin=f"{self.origin} ({name})") for name in rows]
        return parts or [self]


@dataclass
class Source:
    """What was read from a path or an object, before its pixels are scaled and its labels numbered."""

    name: str
    form: str = ""
    """The kind of files that were read, in words."""
    splits: dict[Split, Part] = field(default_factory=dict)
    class_names: Sequence[str] | None = None
    empty_classes: set[str] = field(default_factory=set)
    """Folders that stand for a class, though they have no image."""
    notes: list[str] = field(default_factory=list)


def split_named(*names: str) -> Split:
    """Return the first split that is mentioned in the names, as in `seg_train` or `t10k-images`."""
    for name in names:
        for word in re.findall(r"t10k|[a-z]+", unicodedata.normalize("NFKC", name).lower()):
            if split := SPLIT_WORDS.get(word.removesuffix("set")):
                return split
    return "all"


def is_split_like(name: str) -> bool:
    """Say whether a name is one that splits have, such as `train`, `holdout` or `extra`."""
    return split_named(name) != "all" or _mentions(name, "|".join([*_STAND_INS.values(), _SPARE]))


def part_name(path: PurePosixPath) -> str:
    """Name the part that a file belongs to: `test` for `data/test-00001.parquet` and `test/metadata.csv`."""
    stem = _SHARD.sub("", path.stem)
    names = [*path.parent.parts, stem if is_split_like(stem) == is_split_like(path.stem) else path.stem]
    return next(filter(is_split_like, reversed(names)), "/".join(filter(None, names)) or path.stem)


def known_splits(names: Sequence[str]) -> dict[str, Split]:
    """Give each split to its plainest names, so that `test_corrupted` does not join `test`."""
    chosen: dict[str, Split] = {}
    for split in dict.fromkeys(SPLIT_WORDS.values()):
        named = [name for name in names if split_named(name) == split]
        if not named and len(names) > 1 and (stand_ins := _STAND_INS.get(split)):
            named = [name for name in names if split_named(name) == "all" and _mentions(name, stand_ins)]
        fewest = min((len(_words(name)) for name in named), default=0)
        chosen |= {name: split for name in named if len(_words(name)) == fewest}
    return chosen


def choose_splits(names: Iterable[str]) -> dict[str, Split]:
    """Give a split to each name that may be of use, which is `all` where the name does not tell."""
    names = list(dict.fromkeys(names))
    chosen, unknown = known_splits(names), [name for name in names if not is_split_like(name)]
    if len(unknown) == 1 or "train" not in chosen.values():
        chosen |= dict.fromkeys(unknown, "all")
    return chosen or dict.fromkeys(names, "all")


def _words(name: str) -> list[str]:
    return [word for word in re.findall(r"[^\W\d_]+|\d+", name.lower()) if word not in ("label", "labels")]


def _mentions(name: str, pattern: str) -> bool:
    return bool(re.search(rf"\b({pattern})(set)?\b", " ".join(_words(name))))
