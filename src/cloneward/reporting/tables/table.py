"""A table of text, and its writers. Whatever a cell holds, each format shows it as text."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rich.cells import cell_len

from cloneward.evaluation.wording import MISSING, plain

_FIGURE = re.compile(r"(≥ )?[-+]?\d[\d,.]*(e[-+]?\d+)?[%kMx]?( ± [\d.]+%?)?")
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    # At the start of a row, [ and * would be read as options of the line break before it.
    | {sign: f"{{{sign}}}" for sign in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "≥": r"$\geq$",
        "†": r"\dag{}",
        MISSING: "--",
    }
)


@dataclass(frozen=True)
class Table:
    """A table holds text that is ready to show, in any format."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""

    def __post_init__(self) -> None:
        if any(len(row) != len(self.header) for row in self.rows):
            raise ValueError(f"Each row of {self.title!r} needs {len(self.header)} cells.")

    @classmethod
    def of(cls, title: str, rows: Sequence[Mapping[str, str]], note: str = "") -> "Table":
        """Build a table from rows that name their columns. A column that is blank is left out."""
        cells = [list(row.values()) for row in rows]
        return cls(title, list(rows[0]) if rows else [], cells, note).without_blank_columns()

    @property
    def numeric(self) -> list[bool]:
        """Which columns hold figures, and so align right. The first one names the rows."""
        columns = ([row[at] for row in self.rows if row[at] != MISSING] for at in range(1, len(self.header)))
        return [False, *(not cells or any(map(_FIGURE.fullmatch, cells)) for cells in columns)]

    def without_blank_columns(self) -> "Table":
        kept = [
            at for at in range(len(self.header)) if any(row[at] not in ("", MISSING) for row in self.rows)
        ]
        header, *rows = ([row[at] for at in kept] for row in (self.header, *self.rows))
        return Table(self.title, header, rows, self.note)

    def transposed(self, corner: str) -> "Table":
        header, *rows = zip([corner, *self.header[1:]], *self.rows, strict=True)
        return Table(self.title, header, rows, self.note)


def markdown_text(text: str) -> str:
    """Make text one line in which GitHub's Markdown finds no markup."""
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", plain(text))


def to_markdown(table: Table) -> str:
    """Write a table as GitHub's Markdown."""
    header, *rows = ([markdown_text(cell) for cell in row] for row in (table.header, *table.rows))
    rule = ["---:" if numeric else "---" for numeric in table.numeric]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
    title = table.title and f"**{markdown_text(table.title)}**"
    return "\n\n".join(filter(None, (title, grid, markdown_text(table.note)))) + "\n"


def to_csv(table: Table) -> str:
    """Write the header and rows as CSV. A cell that a spreadsheet would run gets an apostrophe."""

    def escape(text: str) -> str:
        text = plain(text)
        runs = text.lstrip().startswith(_FORMULA_STARTS) and not _FIGURE.fullmatch(text)
        # Where the list separator is a semicolon, a spreadsheet starts a new cell after each.
        return re.sub(r";(?=[ \"]*[-=+@])", ";'", f"'{text}" if runs else text)

    stream = io.StringIO()
    csv.writer(stream, lineterminator="\n").writerows(map(escape, row) for row in (table.header, *table.rows))
    return stream.getvalue()


def to_latex(table: Table) -> str:
    """Write a table as a LaTeX float that needs the booktabs package."""

    def escape(text: str) -> str:
        return plain(text).translate(_LATEX)

    header, *rows = (" & ".join(map(escape, row)) + r" \\" for row in (table.header, *table.rows))
    columns = "".join("r" if numeric else "l" for numeric in table.numeric)
    caption = [rf"\caption{{{escape(table.title)}}}"] if table.title else []
    grid = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    note = [rf"\par\smallskip{{\footnotesize {escape(table.note)}}}"] if table.note else []
    lines = [r"\begin{table}", r"\centering", *caption, *grid, r"\end{tabular}", *note, r"\end{table}"]
    return "\n".join(lines) + "\n"


def to_text(table: Table) -> str:
    """Write a table in aligned columns, for a terminal."""
    grid = [[plain(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*grid, strict=True)]
    numeric = table.numeric

    def pad(cell: str, column: int) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return gap + cell if numeric[column] else cell + gap

    lines = ["  ".join(pad(cell, column) for column, cell in enumerate(row)).rstrip() for row in grid]
    return "\n".join(filter(None, (plain(table.title), *lines, plain(table.note)))) + "\n"
