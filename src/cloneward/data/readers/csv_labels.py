"""Image files whose labels are in one or more CSV files."""

import posixpath
from collections.abc import Sequence
from functools import cache, partial
from pathlib import PurePosixPath

from cloneward.data.decode.image_files import lazy_image
from cloneward.data.readers.filesystem import IMAGE_SUFFIXES, File, Tree
from cloneward.data.readers.raw import RawDataset, RawSplit, Split, split_named
from cloneward.data.readers.table import Row, read_table
from cloneward.errors import InputError


def is_table(file: File) -> bool:
    name = file.path.name.lower()
    return name.endswith((".csv", ".tsv")) and "submission" not in name


class _Finder:
    """Finds the image that a cell means, even with no folder, no extension or another machine's path."""

    def __init__(self, tree: Tree) -> None:
        self._root = tree.root
        self._exact = {str(file.path): file for file in tree.files if file.is_image}
        self._by_name: dict[str, list[File]] = {}
        for file in self._exact.values():
            for name in (file.path.name, file.path.stem):
                self._by_name.setdefault(name.lower(), []).append(file)

    def matches(self, table: File, cell: str, split: Split = "all") -> list[File]:
        written = cell.replace("\\", "/")
        path = PurePosixPath(posixpath.normpath(posixpath.join(table.path.parent, written)))
        if exact := self._exact.get(str(path)):
            return [exact]
        outside = path.is_absolute() or ".." in path.parts
        if outside and self._root and path.suffix.lower() in IMAGE_SUFFIXES and (self._root / path).is_file():
            return [File.on_disk(self._root / path)]
        folders = written.lower().split("/")[-2::-1]

        def closeness(file: File) -> tuple[int, bool, bool]:
            own = [part.lower() for part in file.path.parts[-2::-1]]
            shared = len(posixpath.commonprefix([folders, own]))
            return shared, file.path.is_relative_to(table.path.parent), split_named(*own) == split

        # A spreadsheet writes the name 17 as 17.0.
        named = self._by_name.get(path.name.lower()) or self._by_name.get(path.name.removesuffix(".0"), [])
        best = max(map(closeness, named), default=None) if len(named) > 1 else None
        return [file for file in named if best is None or closeness(file) == best]


def read_listed(tables: Sequence[File], tree: Tree, *, chosen: bool = False) -> RawDataset | None:
    """None if no table names any image. `chosen` means that the user gave the table, not its folder."""
    finder, found = _Finder(tree), RawDataset({})
    listed: dict[Split, dict[str, tuple[File, str | None]]] = {}
    for table in tables:
        content = read_table(table.read(), table.name, cache(partial(_exists, finder, table)))
        places: set[tuple[str, str | None]] = set()
        for row in content.rows if content else ():
            split = split_named(*table.path.parts[::-1]) if row.split == "all" else row.split
            file = _only(finder.matches(table, row.file, split), row, table)
            places.add((file.path.parent.name, row.label))
            _, label = listed.setdefault(split, {}).setdefault(file.name, (file, row.label))
            if label != row.label:
                raise InputError(
                    f"Line {row.line} of {table.name} labels {row.file!r} as {row.label!r}, but it is also "
                    f"listed as {label!r}. Keep one label an image, or give the path of one table."
                )
        if content and any(row.label for row in content.rows):
            if content.guessed and not chosen:
                _check_agrees_with_folders(places, table)
            found.class_names = found.class_names or content.class_names
            found.notes.append(f"Labels were read from {table.path}.")
    for split, entries in listed.items():
        files, labels = zip(*entries.values(), strict=True)
        found.parts[split] = RawSplit([lazy_image(file) for file in files], labels if any(labels) else None)
    used = {name for entries in listed.values() for name in entries}
    if unused := sum(file.is_image and file.name not in used for file in tree.files):
        found.notes.append(f"{unused:,} images are in no table, so they are not used.")
    return found if found.parts else None


def _check_agrees_with_folders(places: set[tuple[str, str | None]], table: File) -> None:
    """A list of sizes or remarks beside class folders must not pass for their labels."""
    folders, labels = (set(column) for column in zip(*places, strict=True))
    may_be_classes = sum(split_named(folder) == "all" for folder in folders - {""}) > 1
    if may_be_classes and not len(folders) == len(labels) == len(places):
        raise InputError(
            f"{table.name} groups the images otherwise than their folders do, and no column of it is headed "
            "'label'. If it holds the classes, head that column so. If the folders do, move the table away."
        )


def _exists(finder: _Finder, table: File, cell: str) -> bool:
    return 0 < len(cell) < 256 and "\0" not in cell and bool(finder.matches(table, cell))


def _only(files: list[File], row: Row, table: File) -> File:
    if len(files) > 1:
        raise InputError(
            f"Line {row.line} of {table.name} names {row.file!r}, which could be {files[0].path} or "
            f"{files[1].path}. Write the whole path."
        )
    return files[0]
