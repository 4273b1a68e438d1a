"""Text and tables as spreadsheets save them."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Mapping
from typing import NamedTuple

from cloneward.data.readers.filesystem import File
from cloneward.errors import InputError

DELIMITERS = ",;\t|"


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_text(file: File, notes: list[str]) -> str:
    """Unicode, or else Windows-1252. Statistical detectors misread files as short as a list of classes."""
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


def check_legible(labels: Mapping[str, int], file: File) -> None:
    """Refuses the labels, each given with its line, that Windows-1252 has made nonsense of."""
    foreign = [label for label in labels if not label.isascii()]
    text = "".join(foreign)
    garbled = "\ufffd" in text or sum(not char.isascii() for char in text) >= max(3, len(text) / 2)
    if garbled and is_legacy_text(file):
        raise InputError(
            f"Line {labels[foreign[0]]} of {file.name} has a label in an unknown encoding. "
            "Save the file as UTF-8."
        )


def is_legacy_text(file: File) -> bool:
    notes: list[str] = []
    read_text(file, notes)
    return bool(notes)


def read_rows(text: str, delimiter: str, source_name: str) -> list[Row]:
    """The rows that are not empty, padded to one width."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows, line = [], 1
    try:
        for cells in reader:
            rows.append(Row(line, [_clean(cell) for cell in cells]))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"Cannot read line {line} of {source_name}: {error}. Check its quotes.") from error
    width = max((len(row.cells) for row in rows), default=0)
    return [Row(line, cells + [""] * (width - len(cells))) for line, cells in rows if any(cells)]


def _clean(cell: str) -> str:
    cell = unicodedata.normalize("NFC", cell).strip().strip("\ufeff\u200b\x1a\0")
    return cell[2:-1] if re.fullmatch('=".*"', cell) else cell  # how Excel is told to keep leading zeros
