"""Text tables with one image a row, as Kaggle publishes MNIST and FER-2013."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cloneward.data.readers import table
from cloneward.data.readers.filesystem import File, has_image_suffix
from cloneward.data.readers.parts import Part, Source
from cloneward.data.readers.table import DELIMITERS, IMAGE, LABEL, REMARK, ROW_NUMBER, SPLIT, Row, says
from cloneward.errors import InputError
from cloneward.limits import check_memory

FEWEST_PIXELS = 16
_NUMBER = re.compile(r"-?\d+[.,]?\d*(e[+-]\d+)?", re.IGNORECASE)
_START_BYTES, _START_LINES = 2**19, 20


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
    return [part for file in files for part in _read_table(file, source.notes)]


def _first_lines(file: File) -> list[str]:
    with file.open() as stream:
        start = File.from_bytes(file.path, file.name, stream.read(_START_BYTES))
    return table.read_text(start, []).splitlines()[:_START_LINES]


def _read_table(file: File, notes: list[str]) -> list[Part]:
    longest = max(_first_lines(file), key=len)
    # Commas come last, since beside semicolons they mark decimals.
    frequent = (mark for mark in ";\t|," if longest.count(mark) >= FEWEST_PIXELS - 1)
    delimiter = next(frequent, max(DELIMITERS, key=longest.count) if set(DELIMITERS) & set(longest) else " ")
    rows = table.read_rows(table.read_text(file, notes), delimiter, file.name)
    rows = (row for row in rows if not re.match("#( |$)", row.cells[0]))
    header, first = _take_header(rows, file.name)
    pixels = _pixel_columns(header, first.cells)
    width = max(n + 1 for n, name in enumerate(header) if name or first.cells[n])
    spare = [n for n in range(width) if any(header) and says(header[n], IMAGE, ROW_NUMBER, REMARK)]
    others = sorted(set(range(width)) - {*pixels, *spare})

    decoded, beside = list[NDArray[Any]](), []
    for line, cells in itertools.chain([first], rows):
        cells.extend([""] * (width - len(cells)))
        text = " ".join([cells[n] for n in pixels]).replace(",", ".")
        try:
            values = np.loadtxt([text.strip() or "?"], np.float32, comments=None, ndmin=1)
            if any(map(table.clean, cells[width:])) or (decoded and len(values) != len(decoded[0])):
                raise ValueError
        except ValueError:
            raise InputError(
                f"Line {line} of {file.name} has other cells than the first row, or a pixel that is not a "
                "number. Correct it or remove it."
            ) from None
        decoded.append(_narrowed(values))
        beside.append(Row(line, [table.clean(cells[n]) for n in others]))
    images, found = np.stack(decoded), table.Table(file, [header[n] for n in others], beside, notes)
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
    for line, cells in map(Row.cleaned, itertools.islice(rows, _START_LINES)):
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


def _narrowed(pixels: NDArray[Any]) -> NDArray[Any]:
    """Whole numbers as integers, which alone may be 16-bit."""
    with np.errstate(invalid="ignore"):
        whole = pixels.astype(np.uint16)
    return whole if np.array_equal(whole, pixels) else pixels
