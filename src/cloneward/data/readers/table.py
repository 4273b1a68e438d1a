"""A CSV of file names and labels, read as spreadsheets save it."""

import codecs
import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple

from cloneward.data.readers.filesystem import IMAGE_SUFFIXES
from cloneward.data.readers.raw import Split, split_named
from cloneward.errors import InputError

_DELIMITERS = ",;\t|"
_FILE_HEADINGS = re.compile(r"(image|img)?(file)?(name|path|id)?s?")
_LABEL_HEADINGS = re.compile(r"(label|class|category|target|y)(s|id|idx|index|name)?")
_SPLIT_HEADINGS = re.compile(r"split|set|subset|partition|usage")
_NO_VALUE = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "\\N"}


class Row(NamedTuple):
    line: int
    file: str
    label: str | None
    split: Split


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    class_names: list[str] | None = None
    """The headings of one-hot columns."""
    guessed: bool = False
    """Whether no heading says that the labels are labels."""


class _Line(NamedTuple):
    number: int
    cells: list[str]


def read_table(content: bytes, owner: str, exists: Callable[[str], bool]) -> Table | None:
    """None if the table is about something else. Its files are the column in which most of them exist."""
    lines = _lines(decode_text(content), owner, exists)
    column = _file_column(lines, exists)
    if column is None:
        return None
    headings, lines = _body(lines, column, exists)
    for line in lines:
        if not exists(line.cells[column]):
            raise InputError(
                f"Line {line.number} of {owner} names {line.cells[column]!r}, and there is no such image. "
                "Correct the line or remove it."
            )
    others = [n for n in range(len(headings)) if n != column and any(line.cells[n] for line in lines)]
    split = next((n for n in others if _SPLIT_HEADINGS.fullmatch(_plain(headings[n]))), None)
    labels, names = _labels(lines, headings, [n for n in others if n != split], owner)
    splits = _splits(lines, split, owner)
    rows = [Row(line.number, line.cells[column], labels[n], splits[n]) for n, line in enumerate(lines)]
    headed = any(_LABEL_HEADINGS.fullmatch(_plain(headings[n])) for n in others)
    return Table(rows, names, guessed=not (headed or names))


def decode_text(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return content.decode("utf-32", errors="replace")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    if b"\0" in content[:2]:
        return content.decode("utf-16-le" if content[0] else "utf-16-be", errors="replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def _lines(text: str, owner: str, exists: Callable[[str], bool]) -> list[_Line]:
    """The rows that are not empty, padded to one width."""

    def parse(text: str, delimiter: str) -> list[_Line]:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        lines, number = [], 1
        try:
            for row in reader:
                if any(cells := [_clean(cell) for cell in row]):
                    lines.append(_Line(number, cells))
                number = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"Cannot read line {number} of {owner}: {error}. Check its quotes.") from error
        return lines

    def merit(delimiter: str) -> tuple[int, int]:
        sample = [line.cells for line in parse(text[:50_000], delimiter)]
        return sum(any(map(exists, cells)) for cells in sample), sum(len(cells) > 1 for cells in sample)

    lines = parse(text, max(_DELIMITERS, key=merit))
    for line in lines:
        # An open quote swallows the rows under it.
        below = [part for cell in line.cells for part in re.split(r"[\r\n]+", cell)[1:]]
        if any(exists(cell.strip('" ')) for part in below for cell in re.split(f"[{_DELIMITERS}]", part)):
            raise InputError(
                f"A quote opens on line {line.number} of {owner} and does not close there. Remove it."
            )
    width = max((len(line.cells) for line in lines), default=0)
    return [_Line(line.number, line.cells + [""] * (width - len(line.cells))) for line in lines]


def _clean(cell: str) -> str:
    cell = unicodedata.normalize("NFC", cell).strip().strip("\ufeff\u200b\x1a\0")
    return cell[2:-1] if re.fullmatch('=".*"', cell) else cell  # how Excel is told to keep leading zeros


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _looks_like_image(cell: str) -> bool:
    return PurePosixPath(cell).suffix.lower() in IMAGE_SUFFIXES


def _file_column(lines: list[_Line], exists: Callable[[str], bool]) -> int | None:
    # Where images are named 0.png, 1.png and so on, a label or a row number also names one.
    merits = []
    for column, cells in enumerate(zip(*(line.cells for line in lines[:1000]), strict=True)):
        files = {cell for cell in cells if exists(cell)}
        headed = any(cell and _FILE_HEADINGS.fullmatch(_plain(cell)) for cell in cells[:10])
        if files or any(map(_looks_like_image, cells)):
            merits.append((any(map(_looks_like_image, files)), len(files), headed, -column))
    return -max(merits)[-1] if merits else None


def _body(lines: list[_Line], column: int, exists: Callable[[str], bool]) -> tuple[list[str], list[_Line]]:
    """The headings and the data, without titles, comments, repeated headings and totals."""

    def is_comment(line: _Line) -> bool:
        return line.cells[0].startswith("#") and not any(map(exists, line.cells))

    def is_data(line: _Line) -> bool:
        return exists(line.cells[column]) or (_looks_like_image(line.cells[column]) and not is_comment(line))

    places = [place for place, line in enumerate(lines) if is_data(line)]
    if not places:
        return [], []
    start, end = places[0], places[-1] + 1
    width = Counter(sum(map(bool, lines[place].cells)) for place in places).most_common(1)[0][0]
    above = [place for place in range(start) if sum(map(bool, lines[place].cells)) >= min(2, width)]
    known = [
        place for place in above if any(_LABEL_HEADINGS.fullmatch(_plain(c)) for c in lines[place].cells)
    ]
    heading = (known or above or [-1])[-1]
    headings = lines[heading].cells if heading >= 0 else [""] * len(lines[0].cells)
    if not _looks_like_image(lines[start].cells[column]):
        # With no extension to go by, any full row under the headings is data, whether its file exists or not.
        start = heading + 1 if heading >= 0 else start
        end = max(place for place, line in enumerate(lines) if sum(map(bool, line.cells)) >= width) + 1
    return headings, [line for line in lines[start:end] if line.cells != headings and not is_comment(line)]


def _splits(lines: list[_Line], column: int | None, owner: str) -> list[Split]:
    splits = [split_named("" if column is None else line.cells[column]) for line in lines]
    if column is not None and "all" in splits and len(set(splits)) > 1:
        line = lines[splits.index("all")]
        raise InputError(
            f"Line {line.number} of {owner} has the split {line.cells[column]!r}. Write train, val or test."
        )
    return splits


def _labels(
    lines: list[_Line], headings: list[str], columns: list[int], owner: str
) -> tuple[Sequence[str | None], list[str] | None]:
    """Each line's label, and the classes in their order if they head one-hot columns."""
    values = {column: [line.cells[column] for line in lines] for column in columns}
    named = {n: cells for n, cells in values.items() if _LABEL_HEADINGS.fullmatch(_plain(headings[n]))}
    if not named and all(headings[column] for column in columns) and (hot := _one_hot(values)):
        return [headings[column] for column in hot], [headings[column] for column in columns]
    if not named and any(headings):
        # Row numbers have no heading, or one like `id`.
        values = {
            n: cells for n, cells in values.items() if not _FILE_HEADINGS.fullmatch(_plain(headings[n]))
        }
    labels = _choose(named or values, headings, owner)
    if set(labels) <= _NO_VALUE:
        return [None] * len(lines), None
    for line, label in zip(lines, labels, strict=True):
        if label in _NO_VALUE:
            raise InputError(f"Line {line.number} of {owner} has no label. Give it one or remove the line.")
    return labels, None


def _choose(columns: dict[int, list[str]], headings: list[str], owner: str) -> list[str]:
    combinations = len(set(zip(*columns.values(), strict=True)))
    if all(len(set(cells)) == combinations for cells in columns.values()):
        # One column, or the same classes as numbers and as names. Numbers say more: they fix the order.
        return max(columns.values(), key=lambda cells: all(map(str.isdecimal, cells)), default=[])
    if plainest := [cells for column, cells in columns.items() if _plain(headings[column]) == "label"]:
        return plainest[0]
    listed = ", ".join(headings[column] or f"column {column + 1}" for column in list(columns)[:8])
    raise InputError(f"Cannot tell which column of {owner} is the class: {listed}. Head that one 'label'.")


def _one_hot(values: dict[int, list[str]]) -> list[int] | None:
    """The column that holds each row's 1, if the columns hold nothing else but zeros."""
    hot = []
    for cells in zip(*values.values(), strict=True):
        digits = [re.sub(r"[.,]0+$", "", cell) for cell in cells]
        if len(digits) < 2 or digits.count("1") != 1 or digits.count("0") != len(digits) - 1:
            return None
        hot.append(list(values)[digits.index("1")])
    return hot
