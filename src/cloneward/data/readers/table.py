"""Text and tables as spreadsheets save them, with their columns of splits, of labels and of pixels."""

import csv
import io
import itertools
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from cloneward.data.labels import as_number
from cloneward.data.readers.filesystem import File, has_image_suffix
from cloneward.data.readers.parts import Part, Source, is_split_like, part_name, split_named
from cloneward.errors import InputError, listed
from cloneward.limits import check_memory

DELIMITERS = ",;\t|"
IMAGE = r"(image|img)?(file)?(name|path|id)?s?"
LABEL = r"(label|class|category|target|y)(s|id|idx|index|name)?"
SPLIT = r"split|set|subset|partition|usage"
REMARK = r"(note|remark|comment|description)s?"
ROW_NUMBER = r"index|idx|row|unnamed0|indexlevel0"
FEWEST_PIXELS = 16
_NUMBER = re.compile(r"-?\d+[.,]?\d*(e[+-]\d+)?", re.IGNORECASE)
_COMMENT = re.compile(r"#(\s|$)")
_START_BYTES, _START_LINES = 2**19, 20
_MISSING = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "\\N"}
_FLAGS = {"": 0, "false": 0, "true": 1}
_OTHERWISE = "If these columns are not one-hot, head the right one 'label'."


class Row(NamedTuple):
    """The cells of a table's row, and the line on which it starts."""

    line: int
    cells: list[str]


def read_text(file: File, notes: list[str]) -> str:
    """Read a file as Unicode, or else as Windows-1252, since detectors misread short files."""
    content = file.read()
    encoding = json.detect_encoding(content)
    try:
        return content.decode(encoding, "strict" if encoding.startswith("utf-8") else "replace")
    except UnicodeDecodeError:
        text = content.decode("cp1252", "replace")
        sample = next(line for line in text.splitlines() if not line.isascii())[:60]
        problem = f"{file.path} is not UTF-8, so it was read as Windows-1252, which gives {sample!r}."
        notes.append(f"{problem} If that looks wrong, save it as UTF-8.")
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
        fix = "Save the file as UTF-8."
        raise InputError(f"Line {min(wrong)} of {file.name} has a label in an unknown encoding. {fix}")


def read_rows(text: str, delimiter: str, source_name: str, pixels: Sequence[int] = ()) -> Iterator[Row]:
    """Parse the rows that are not empty. Any `pixels` columns become one last cell, joined by tabs."""
    stream = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline="")  # StringIO is 4 times as large
    lines, chosen = enumerate(stream, 1), set(pixels)
    for number, line in lines:
        run = None
        if pixels and pixels[-1] - pixels[0] < len(pixels):
            line, run = _without_run(line, delimiter, pixels)
        whole = itertools.chain([line], (more for _, more in lines))  # a quoted cell may have several lines
        try:
            cells = next(csv.reader(whole, delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise InputError(f"Cannot read line {number} of {source_name}: {error}. Check quotes.") from error
        if pixels and run is None:
            run = "\t".join([cell for n, cell in enumerate(cells) if n in chosen])
            cells = [cell for n, cell in enumerate(cells) if n not in chosen]
        cells = list(map(_clean, cells))
        if any(cells) or _clean(run or ""):
            yield Row(number, cells if run is None else [*cells, run])


def _without_run(line: str, delimiter: str, pixels: Sequence[int]) -> tuple[str, str | None]:
    """Take adjacent pixels out of a line, unless quotes may hide delimiters. csv is slow on so many cells."""
    *before, rest = (" ".join(line.split()) if delimiter == " " else line).split(delimiter, pixels[0])
    run, *after = rest.rsplit(delimiter, max(0, rest.count(delimiter) + 1 - len(pixels)))
    if '"' in run or any(cell.count('"') % 2 for cell in before + after):
        return line, None
    return delimiter.join(before + after), run.replace(delimiter, "\t")


def _clean(cell: str) -> str:
    """A cell without what a spreadsheet does not show."""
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
                fix = "Head that one 'label'."
                raise InputError(f"Cannot tell which column of {self.file.name} is the class: {names}. {fix}")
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


def is_pixel_table(file: File) -> bool:
    """Say whether a file starts with a long row of numbers that is neither one-hot nor about a file."""
    rows = [re.split(f'[{DELIMITERS}" ]+', line) for line in _first_lines(file)]
    if any(has_image_suffix(cell) for cells in rows for cell in (*cells[:4], *cells[-4:])):
        return False
    long = [row for row in map(_numbers, rows) if len(row) >= FEWEST_PIXELS]
    return any(sum(map(bool, row)) > 3 for row in long[1:] or long)


def read_pixel_tables(files: Sequence[File], source: Source) -> list[Part]:
    """Read tables with one image a row."""
    check_memory(6 * sum(file.size for file in files), source.name)
    return [part for file in files for part in _read_pixel_table(file, source.notes)]


def _first_lines(file: File) -> list[str]:
    with file.open() as stream:
        start = File.from_bytes(file.path, file.name, stream.read(_START_BYTES))
    return read_text(start, []).splitlines()[:_START_LINES]


def _read_pixel_table(file: File, notes: list[str]) -> list[Part]:
    text, longest = read_text(file, notes), max(_first_lines(file), key=len)
    # Commas come last, since beside semicolons they mark decimals.
    frequent = (mark for mark in ";\t|," if longest.count(mark) >= FEWEST_PIXELS - 1)
    delimiter = next(frequent, max(DELIMITERS, key=longest.count) if set(DELIMITERS) & set(longest) else " ")
    rows = (row for row in read_rows(text, delimiter, file.name) if not _COMMENT.match(row.cells[0]))
    header, first = _take_header(rows, file.name)
    pixels, beside = _pixel_columns(header, first.cells), list[Row]()
    width = max(n + 1 for n, name in enumerate(header) if name or first.cells[n])
    others = [header[n] for n in sorted(set(range(width)) - set(pixels))]
    kept = [n for n, name in enumerate(others) if not (any(header) and says(name, IMAGE, ROW_NUMBER, REMARK))]

    def pixel_rows() -> Iterator[str]:
        for line, (*cells, run) in read_rows(text, delimiter, file.name, pixels):
            if line >= first.line and not _COMMENT.match(cells[0] if pixels[0] and cells else run):
                beside.append(Row(line, [cells[n] if n < len(cells) else "" for n in kept]))
                # numpy refuses the question mark. It would skip an empty line, and it sees no other cells.
                yield run.replace(",", ".") if run.strip() and not any(cells[len(others) :]) else "?"

    try:
        values = np.loadtxt(pixel_rows(), np.float32, None, "\t" if len(pixels) > 1 else None, ndmin=2)
    except InputError:
        raise
    except ValueError:
        fault = "has other cells than the first row, or a pixel that is not a number"
        raise InputError(f"Line {beside[-1].line} of {file.name} {fault}. Correct or remove it.") from None
    with np.errstate(invalid="ignore"):  # only integers may be 16-bit
        images = whole if np.array_equal(whole := values.astype(np.uint16), values) else values
    found = Table(file, [others[n] for n in kept], beside, notes)
    if not found.labels and not _is_square(len(pixels)) and _is_square(len(pixels) - 1):
        # Nothing names the label, so it is the end that is less like the pixel beside it.
        steps = np.abs(np.diff(images[:, [0, 1, -2, -1]].astype(np.float32))).mean(0)
        is_first = steps[0] >= steps[-1]
        found.labels, images = (images[:, 0], images[:, 1:]) if is_first else (images[:, -1], images[:, :-1])
        notes.append(f"The {'first' if is_first else 'last'} column of {file.path} was taken as the label.")
    return found.parts(images)


def _take_header(rows: Iterator[Row], source_name: str) -> tuple[list[str], Row]:
    """Reads past titles and headers. Gives the header, which may be blank, and the first row of pixels."""
    above: list[list[str]] = []
    for line, cells in itertools.islice(rows, _START_LINES):
        numbers = _numbers(word for cell in cells for word in cell.split())
        # pandas heads unnamed columns 0, 1, 2 and so on.
        counts_up = not above and all(b - a == 1 for a, b in itertools.pairwise(numbers))
        if len(numbers) >= max(FEWEST_PIXELS, len(cells) / 2) and not counts_up:
            full = [row for row in above if len(row) == len(cells)]
            return max(full, key=lambda row: len(set(row)), default=[""] * len(cells)), Row(line, cells)
        if len(set(cells)) > len(cells) / 2 and len(cells) > 1:
            above.append(cells)
    raise InputError(f"{source_name} has no row of pixels under its header. Give one image a row.")


def _pixel_columns(header: list[str], first: list[str]) -> list[int]:
    if packed := [n for n, cell in enumerate(first) if cell.count(" ") >= FEWEST_PIXELS - 1]:
        return packed[:1]  # FER-2013 has all of an image's pixels in one cell
    named = [n for n, name in enumerate(header) if name and says(name, LABEL, SPLIT, IMAGE, ROW_NUMBER)]
    numbered = [n for n, name in enumerate(header) if re.search(r"\d", name) and n not in named]
    if len(numbered) >= FEWEST_PIXELS:
        return numbered
    words = [n for n in (0, 1, len(first) - 2, len(first) - 1) if not _NUMBER.fullmatch(first[n])]
    return [n for n in range(len(first)) if n not in named + words]


def _numbers(cells: Iterable[str]) -> list[float]:
    return [float(cell.replace(",", ".")) for cell in cells if _NUMBER.fullmatch(cell)]


def _is_square(count: int) -> bool:
    return any(channels * math.isqrt(count // channels) ** 2 == count for channels in (1, 3))
