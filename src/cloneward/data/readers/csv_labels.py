"""Image files whose labels are in CSV files: which column names the images, and which holds the labels."""

import posixpath
import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import PurePosixPath
from statistics import mode
from typing import NamedTuple

from cloneward.data.decode.image_files import lazy_image
from cloneward.data.readers.filesystem import File, Tree, has_image_suffix
from cloneward.data.readers.raw import RawDataset, RawSplit, Split, split_named
from cloneward.data.readers.table import Row, read_rows, read_text
from cloneward.errors import InputError

_DELIMITERS = ",;\t|"
_IMAGE_HEADER = re.compile(r"(image|img)?(file)?(name|path|id)?s?")
_LABEL_HEADER = re.compile(r"(label|class|category|target|y)(s|id|idx|index|name)?")
_SPLIT_HEADER = re.compile(r"split|set|subset|partition|usage")
_MISSING = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "\\N"}

Exists = Callable[[str], bool]
"""Whether a cell names one of the images."""


class Record(NamedTuple):
    line: int
    file: str
    label: str | None
    split: Split


class LabelTable(NamedTuple):
    records: list[Record]
    class_names: list[str] | None = None
    """The headers of one-hot columns."""
    has_label_header: bool = False


def is_table(file: File) -> bool:
    name = file.path.name.lower()
    return name.endswith((".csv", ".tsv")) and "submission" not in name


def read_csv_labels(files: Sequence[File], tree: Tree, *, explicit: bool = False) -> RawDataset | None:
    """None if no table names any image. `explicit` means that the user gave the table, not its folder."""
    index, raw = _ImageIndex(tree), RawDataset({})
    listed: dict[Split, dict[str, tuple[File, str | None]]] = {}
    for file in files:
        table = read_label_table(read_text(file, raw.notes), file.name, cache(partial(index.contains, file)))
        folder_labels: set[tuple[str, str | None]] = set()
        for record in table.records:
            split = split_named(*file.path.parts[::-1]) if record.split == "all" else record.split
            image, *others = index.matches(file, record.file, split)
            if others:
                raise InputError(
                    f"Line {record.line} of {file.name} names {record.file!r}, which could be {image.path} "
                    f"or {others[0].path}. Write the whole path."
                )
            _, label = listed.setdefault(split, {}).setdefault(image.name, (image, record.label))
            if label != record.label:
                raise InputError(
                    f"Line {record.line} of {file.name} labels {record.file!r} as {record.label!r}, but it "
                    f"is also listed as {label!r}. Keep one label an image, or give the path of one table."
                )
            folder_labels.add((image.path.parent.name, record.label))
        if any(record.label for record in table.records):
            if not (explicit or table.has_label_header or table.class_names):
                _check_agrees_with_folders(folder_labels, file)
            raw.class_names = raw.class_names or table.class_names
            raw.notes.append(f"Labels were read from {file.path}.")
    for split, entries in listed.items():
        images, labels = zip(*entries.values(), strict=True)
        raw.splits[split] = RawSplit(list(map(lazy_image, images)), labels if any(labels) else None)
    used = {name for entries in listed.values() for name in entries}
    if unused := sum(file.is_image and file.name not in used for file in tree.files):
        raw.notes.append(f"{unused:,} images are in no table, so they are not used.")
    return raw if raw.splits else None


def read_label_table(text: str, source_name: str, exists: Exists) -> LabelTable:
    """It has no records if the table is about something else."""
    rows = _rows(text, source_name, exists)
    image = _image_column(rows, exists)
    if image is None:
        return LabelTable([])
    header, rows = _header_and_data(rows, image, exists)
    columns = {n: [row.cells[n] for row in rows] for n in range(len(header)) if n != image}
    columns = {n: cells for n, cells in columns.items() if any(cells)}
    split_column = next((n for n in columns if _is(_SPLIT_HEADER, header[n])), None)
    split_names = [""] * len(rows) if split_column is None else columns.pop(split_column)
    splits = [split_named(name) for name in split_names]
    for row in rows:
        if not exists(row.cells[image]):
            problem = f"names {row.cells[image]!r}, and there is no such image. Correct the line or remove it"
            raise InputError(f"Line {row.line} of {source_name} {problem}.")
    labels, class_names = _labels(columns, header, source_name)
    labelled, has_splits = not set(labels) <= _MISSING, set(splits) != {"all"}
    records = []
    for n, (line, cells) in enumerate(rows):
        where = f"Line {line} of {source_name}"
        if labelled and labels[n] in _MISSING:
            raise InputError(f"{where} has no label. Give it one or remove the line.")
        if labelled and "\ufffd" in labels[n]:
            raise InputError(f"{where} has a label in an unknown encoding. Save the file as UTF-8.")
        if has_splits and splits[n] == "all":
            raise InputError(f"{where} has the split {split_names[n]!r}. Write train, val or test.")
        records.append(Record(line, cells[image], labels[n] if labelled else None, splits[n]))
    return LabelTable(records, class_names, any(_is(_LABEL_HEADER, header[n]) for n in columns))


def _is(kind: re.Pattern[str], header: str) -> bool:
    return bool(kind.fullmatch(re.sub(r"[\W_]", "", header.lower())))


def _rows(text: str, source_name: str, exists: Exists) -> list[Row]:
    """The delimiter is the one that sets image names apart. Sniffers split `a.png;tench, Tinca` wrongly."""

    def score(delimiter: str) -> tuple[int, int]:
        sample = [row.cells for row in read_rows(text[:50_000], delimiter, source_name)]
        return sum(any(map(exists, cells)) for cells in sample), sum(any(cells[1:]) for cells in sample)

    rows = read_rows(text, max(_DELIMITERS, key=score), source_name)
    for line, cells in rows:
        swallowed = [rest for cell in cells for rest in re.split(r"[\r\n]+", cell)[1:]]
        if any(exists(cell.strip('" ')) for rest in swallowed for cell in re.split(f"[{_DELIMITERS}]", rest)):
            raise InputError(
                f"A quote opens on line {line} of {source_name} and does not close there. Remove it."
            )
    return rows


def _image_column(rows: list[Row], exists: Exists) -> int | None:
    # Where images are named 0.png, 1.png and so on, a label or a row number also names one.
    scores = {}
    for column, cells in enumerate(zip(*(row.cells for row in rows[:1000]), strict=True)):
        files = set(filter(exists, cells))
        if files or any(map(has_image_suffix, cells)):
            has_header = any(cell and _is(_IMAGE_HEADER, cell) for cell in cells[:10])
            scores[column] = any(map(has_image_suffix, files)), len(files), has_header
    return max(scores, key=scores.__getitem__, default=None)


def _header_and_data(rows: list[Row], image: int, exists: Exists) -> tuple[list[str], list[Row]]:
    """Leaves out titles, comments, repeated headers and totals."""
    comments = {line for line, cells in rows if cells[0].startswith("#") and not any(map(exists, cells))}
    data = [
        n
        for n, (line, cells) in enumerate(rows)
        if line not in comments and (exists(cells[image]) or has_image_suffix(cells[image]))
    ]
    if not data:
        return [], []
    first, last = data[0], data[-1]
    filled = [sum(map(bool, row.cells)) for row in rows]
    width = mode(filled[n] for n in data)
    above = [n for n in range(first) if filled[n] >= min(2, width)]
    above = [n for n in above if any(_is(_LABEL_HEADER, cell) for cell in rows[n].cells)] or above
    header = rows[above[-1]].cells if above else [""] * len(rows[0].cells)
    if not has_image_suffix(rows[first].cells[image]):
        # With no extension to go by, any full row under the header is data, whether its file exists or not.
        first = above[-1] + 1 if above else first
        last = max(n for n in range(len(rows)) if filled[n] >= width)
    return header, [row for row in rows[first : last + 1] if row.cells != header and row.line not in comments]


def _labels(
    columns: dict[int, list[str]], header: list[str], source_name: str
) -> tuple[list[str], list[str] | None]:
    """Each row's label, and the classes in their order if they head one-hot columns."""
    names = [header[n] for n in columns]
    if named := {n: cells for n, cells in columns.items() if _is(_LABEL_HEADER, header[n])}:
        columns = named
    elif all(names) and (classes := _one_hot_classes(list(columns.values()))):
        return [names[n] for n in classes], names
    elif any(header):  # row numbers have no header, or one like `id`
        columns = {n: cells for n, cells in columns.items() if not _is(_IMAGE_HEADER, header[n])}
    combinations = len(set(zip(*columns.values(), strict=True)))
    if all(len(set(cells)) == combinations for cells in columns.values()):
        # One column, or the same classes as numbers and as names. Numbers say more: they fix the order.
        return max(columns.values(), key=lambda cells: all(map(str.isdecimal, cells)), default=[]), None
    if exact := [n for n in columns if _is(re.compile("label"), header[n])]:
        return columns[exact[0]], None
    listed = ", ".join(header[n] or f"column {n + 1}" for n in list(columns)[:8])
    raise InputError(
        f"Cannot tell which column of {source_name} is the class: {listed}. Head that one 'label'."
    )


def _one_hot_classes(columns: list[list[str]]) -> list[int] | None:
    rows = [[re.sub(r"[.,]0+$", "", cell) for cell in cells] for cells in zip(*columns, strict=True)]
    one_hot = ["0"] * max(1, len(columns) - 1) + ["1"]
    return [row.index("1") for row in rows] if all(sorted(row) == one_hot for row in rows) else None


def _check_agrees_with_folders(folder_labels: set[tuple[str, str | None]], table: File) -> None:
    """A list of sizes or remarks beside class folders must not pass for their labels."""
    folders, labels = (set(column) for column in zip(*folder_labels, strict=True))
    may_be_classes = sum(split_named(folder) == "all" for folder in folders - {""}) > 1
    if may_be_classes and not len(folders) == len(labels) == len(folder_labels):
        raise InputError(
            f"{table.name} groups the images otherwise than their folders do, and no column of it is headed "
            "'label'. If it holds the classes, head that column so. If the folders do, move the table away."
        )


class _ImageIndex:
    """Finds the image that a cell means, even with no folder, no extension or another machine's path."""

    def __init__(self, tree: Tree) -> None:
        self._root = tree.root
        self._by_path = {str(file.path): file for file in tree.files if file.is_image}
        self._by_name: dict[str, list[File]] = {}
        for file in self._by_path.values():
            for name in (file.path.name, file.path.stem):
                self._by_name.setdefault(name.lower(), []).append(file)

    def contains(self, table: File, cell: str) -> bool:
        return 0 < len(cell) < 256 and "\0" not in cell and bool(self.matches(table, cell))

    def matches(self, table: File, cell: str, split: Split = "all") -> list[File]:
        written = cell.replace("\\", "/")
        path = PurePosixPath(posixpath.normpath(posixpath.join(table.path.parent, written)))
        if exact := self._by_path.get(str(path)):
            return [exact]
        outside = path.is_absolute() or ".." in path.parts
        if outside and self._root and has_image_suffix(path.name) and (self._root / path).is_file():
            return [File.on_disk(self._root / path)]
        folders = written.lower().split("/")[-2::-1]

        def closeness(file: File) -> tuple[int, bool, bool]:
            own = [folder.lower() for folder in file.path.parts[-2::-1]]
            shared = len(posixpath.commonprefix([folders, own]))
            return shared, file.path.is_relative_to(table.path.parent), split_named(*own) == split

        # A spreadsheet writes the name 17 as 17.0.
        named = self._by_name.get(path.name.lower()) or self._by_name.get(path.name.removesuffix(".0"), [])
        best = max(map(closeness, named)) if len(named) > 1 else None
        return [file for file in named if best is None or closeness(file) == best]
