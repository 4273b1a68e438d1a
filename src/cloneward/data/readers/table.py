"""Text and tables as spreadsheets save them, and which of their columns hold the splits and the labels."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from cloneward.data.labels import as_number
from cloneward.data.readers.filesystem import File
from cloneward.data.readers.parts import Part, is_split_like, part_name, split_named
from cloneward.errors import InputError, listed

DELIMITERS = ",;\t|"
IMAGE = r"(image|img)?(file)?(name|path|id)?s?"
LABEL = r"(label|class|category|target|y)(s|id|idx|index|name)?"
SPLIT = r"split|set|subset|partition|usage"
REMARK = r"(note|remark|comment|description)s?"
ROW_NUMBER = r"index|idx|row|unnamed0|indexlevel0"
_MISSING = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "\\N"}
_FLAGS = {"": 0, "false": 0, "true": 1}
_OTHERWISE = "If these columns are not one-hot, head the right one 'label'."


class Row(NamedTuple):
    """The cells of a table's row, and the line on which it starts."""

    line: int
    cells: list[str]

    def cleaned(self) -> "Row":
        return Row(self.line, list(map(clean, self.cells)))


def read_text(file: File, notes: list[str]) -> str:
    """Read a file as Unicode, or else as Windows-1252, since detectors misread short files."""
    content = file.read()
    encoding = json.detect_encoding(content)
    try:
        return content.decode(encoding, "strict" if encoding.startswith("utf-8") else "replace")
    except UnicodeDecodeError:
        text = content.decode("cp1252", "replace")
        sample = next(line for line in text.splitlines() if not line.isascii())[:60]
        notes.append(
            f"{file.path} is not UTF-8, so it was read as Windows-1252, which gives {sample!r}. "
            "If that looks wrong, save it as UTF-8."
        )
        return text


def read_lines(file: File, notes: list[str]) -> list[str]:
    """Read the lines of a list of labels, without those that are empty."""
    lines = [line.strip() for line in read_text(file, notes).splitlines()]
    _check_legible({line: number for number, line in enumerate(lines, 1)}, file)
    return [line for line in lines if line]


def _check_legible(labels: Mapping[str, int], file: File) -> None:
    """Refuse labels, each given with its line, that were read in the wrong encoding."""
    foreign, legacy = [label for label in labels if not label.isascii()], list[str]()
    text = "".join(foreign)
    if sum(not char.isascii() for char in text) >= max(3, len(text) / 2):
        read_text(file, legacy)
    if wrong := [labels[label] for label in foreign if legacy or "\ufffd" in label]:
        raise InputError(
            f"Line {min(wrong)} of {file.name} has a label in an unknown encoding. Save the file as UTF-8."
        )


def read_rows(text: str, delimiter: str, source_name: str) -> Iterator[Row]:
    """Parse a table's rows one by one, without those that are empty."""
    lines = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline="")  # StringIO is 4 times as large
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    try:
        for cells in reader:
            if any(map(clean, cells)):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"Cannot read line {line} of {source_name}: {error}. Check its quotes.") from error


def clean(cell: str) -> str:
    """Return a cell without what a spreadsheet does not show."""
    cell = unicodedata.normalize("NFC", cell).strip().strip("\ufeff\u200b\x1a\0")
    return cell[2:-1] if re.fullmatch('=".*"', cell) else cell  # how Excel is told to keep leading zeros


def says(header: str, *kinds: str) -> bool:
    """Say whether a column's header, in any case and with any punctuation, matches one of these patterns."""
    return bool(re.fullmatch("|".join(kinds), re.sub(r"[\W_]", "", header.lower())))


class Table:
    """The splits and the labels in the columns that stand beside a table's images."""

    def __init__(self, file: File, header: list[str], rows: Sequence[Row], notes: list[str]) -> None:
        self.file, self._header, self.lines = file, header, [row.line for row in rows]
        columns = enumerate(zip(*(row.cells for row in rows), strict=True))
        self._columns = {n: cells for n, cells in columns if any(cells)}
        self._unused = set(self._columns)
        self._name, self._splits = part_name(file.path), self._read_splits()
        named = self._headed(LABEL)
        classes = [] if named else self._one_hot_columns()
        self.says_label = bool(named or classes)
        self.class_names = [header[n] for n in classes] or None
        labels = self._one_hot_labels(classes) if classes else self._read_labels(named)
        self.labels: Any = None if _MISSING.issuperset(labels) else labels
        if self.labels:
            if missing := [row for row, label in enumerate(labels) if label in _MISSING]:
                raise self.fault(missing[0], "has no label. Give it one or remove the line.")
            _check_legible(dict(zip(labels, self.lines, strict=True)), file)
        if unused := [header[n] or n + 1 for n in sorted(self._unused)]:
            notes.append(f"These columns of {file.path} are not used: {listed(unused)}.")

    def parts(self, images: Any) -> list[Part]:
        places = [f"line {line} of {self.file.name}" for line in self.lines]
        whole = Part(self._name, str(self.file.path), images, self.labels, places, self.class_names)
        return whole.divided(self._splits)

    def part_of(self, row: int) -> str:
        return self._splits[row] if self._splits else self._name

    def fault(self, row: int, problem: str) -> InputError:
        return InputError(f"Line {self.lines[row]} of {self.file.name} {problem}")

    def _headed(self, kind: str) -> list[int]:
        return [n for n in self._columns if says(self._header[n], kind)]

    def _not_headed(self, *kinds: str) -> list[int]:
        return [n for n in self._columns if not says(self._header[n], *kinds)]

    def _read_splits(self) -> Sequence[str]:
        """From the column with such a header, or else from one that holds nothing but names of splits."""
        named = {n: set(map(split_named, set(self._columns[n]))) for n in self._not_headed(LABEL)}
        found = self._headed(SPLIT) or [n for n, own in named.items() if len(own) > 1 and "all" not in own]
        cells = self._columns.pop(found[0]) if found else ()
        known = set(filter(is_split_like, set(cells)))
        if not known:
            return ()
        for row, cell in enumerate(cells):
            if cell not in known:
                raise self.fault(row, f"has the split {cell!r}. Write train, val or test.")
        self._unused.remove(found[0])
        return cells

    def _read_labels(self, named: list[int]) -> Sequence[str]:
        found = named or list(self._columns)
        if not named and any(self._header):  # row numbers have no header, or one like `id`
            found = self._not_headed(IMAGE, REMARK) or self._not_headed(IMAGE)
        combinations = len(set(zip(*(self._columns[n] for n in found), strict=True)))
        if any(len(set(self._columns[n])) != combinations for n in found):
            names = listed((self._header[n] or f"column {n + 1}" for n in found), 8)
            if not (found := self._headed("label")[:1]):
                raise InputError(
                    f"Cannot tell which column of {self.file.name} is the class: {names}. "
                    "Head that one 'label'."
                )
        self._unused -= set(found)
        # The same classes may be there as numbers and as names. Numbers say more: they fix the order.
        columns = [self._columns[n] for n in found]
        return max(columns, key=lambda cells: all(map(str.isdecimal, cells)), default=())

    def _one_hot_columns(self) -> list[int]:
        """None if another column could be the label."""
        columns = {n: self._columns[n] for n in self._not_headed("(id)?", ROW_NUMBER, REMARK)}
        flags = {n: tuple(map(_flag, cells)) for n, cells in columns.items()}
        # Most of its filled cells are enough, so that a slip is reported and does not hide the class.
        classes = [n for n, cells in columns.items() if flags[n].count(None) < sum(map(bool, cells)) / 2]
        rivals = [cells for n, cells in columns.items() if n not in classes and all(cells)]
        if any(1 < len(set(cells)) <= len(cells) / 2 for cells in rivals):
            return []
        return classes if len({flags[n] for n in classes}) > 1 else []  # copies are a label written twice

    def _one_hot_labels(self, classes: list[int]) -> list[str]:
        names, labels = [self._header[n] for n in classes], []
        if len(set(names)) < len(names):
            raise InputError(f"Two columns of {self.file.name} have one header. Head each with its class.")
        for row, cells in enumerate(zip(*(self._columns[n] for n in classes), strict=True)):
            flags = list(map(_flag, cells))
            if None in flags:
                n = flags.index(None)
                raise self.fault(row, f"has {cells[n]!r} under {names[n]!r}. Write 0 or 1. {_OTHERWISE}")
            if (ones := flags.count(1)) != 1:
                raise self.fault(row, f"has a 1 under {ones} of its classes. Give it one. {_OTHERWISE}")
            labels.append(names[flags.index(1)])
        self._unused -= set(classes)
        return labels


@lru_cache
def _flag(cell: str) -> int | None:
    number = as_number(cell)
    return number if number in (0, 1) else _FLAGS.get(cell.lower())
