"""Which of a source's folders, files or groups of rows are its splits, when it has others too."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from cloneward.data.readers.raw import SPLIT_WORDS, Split, split_named
from cloneward.data.wording import listed

_STAND_INS: dict[Split, str] = {
    "validation": "public ?test",
    "test": "hold ?out|held ?out|eval|evaluation|private ?test",
}
"""Other names for a split. They count where it is not there under its own."""
_SPARE = "extra|unlabell?ed|unsupervised|pool|pred|predict|prediction|calib|calibration"
_SHARD = re.compile(r"(^|[-_.])0\d\d+\b.*")


def is_split_like(name: str) -> bool:
    return split_named(name) != "all" or _mentions(name, "|".join([*_STAND_INS.values(), _SPARE]))


def part_name(path: PurePosixPath) -> str:
    """What a file is a part of: `test` for `data/test-00001-of-00004.parquet` and `test/metadata.csv`."""
    stem = _SHARD.sub("", path.stem)
    names = [*path.parent.parts, stem if is_split_like(stem) == is_split_like(path.stem) else path.stem]
    return next(filter(is_split_like, reversed(names)), "/".join(filter(None, names)) or path.stem)


def choose_splits(names: Iterable[str], source_name: str, notes: list[str]) -> dict[str, Split]:
    """The split of each name that is used. `all` is for what the names do not place."""
    names = list(dict.fromkeys(names))
    chosen = known_splits(names)
    unknown = [name for name in names if not is_split_like(name)]
    if not chosen:
        chosen = dict.fromkeys(unknown or names, "all")
    elif len(unknown) == 1 or "train" not in chosen.values():
        chosen |= dict.fromkeys(unknown, "all")
    for split in dict.fromkeys(chosen.values()):
        merged = [name for name in chosen if chosen[name] == split]
        if len({name.lower() for name in merged}) > 1:
            into = "" if split == "all" else f" into the {split} split"
            notes.append(f"The parts {listed(map(repr, merged))} of {source_name} were merged{into}.")
    if unused := [name for name in names if name not in chosen]:
        notes.append(
            f"Only train, validation and test are read from {source_name}, so these are not used: "
            f"{listed(map(repr, unused))}."
        )
    return chosen


def known_splits(names: list[str]) -> dict[str, Split]:
    """The plainest names win, so that `test_corrupted` does not join `test`."""
    chosen: dict[str, Split] = {}
    for split in dict.fromkeys(SPLIT_WORDS.values()):
        named = [name for name in names if split_named(name) == split]
        if not named and len(names) > 1 and (stand_ins := _STAND_INS.get(split)):
            named = [name for name in names if split_named(name) == "all" and _mentions(name, stand_ins)]
        fewest = min((len(_words(name)) for name in named), default=0)
        chosen |= {name: split for name in named if len(_words(name)) == fewest}
    return chosen


def _words(name: str) -> list[str]:
    return [word for word in re.findall(r"[^\W\d_]+|\d+", name.lower()) if word not in ("label", "labels")]


def _mentions(name: str, pattern: str) -> bool:
    return bool(re.search(rf"\b({pattern})(set)?\b", " ".join(_words(name))))
