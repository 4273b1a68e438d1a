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
_LATEX = {"\\": r"\textbackslash{}", "±": r"$\pm$", "≥": r"$\geq$", "†": r"\dag{}", MISSING: "--"}
_LATEX |= {sign: f"\\{sign}" for sign in "&%$#_{}"} | {sign: f"\\{sign}{{}}" for sign in "~^"}
_LATEX |= {sign: f"${sign}$" for sign in "<>|"}
# At the start of a row, [ and * would be read as options of the line break before it.
_LATEX |= {sign: f"{{{sign}}}" for sign in "[]*"}


@dataclass(frozen=True)
class Table:
    """A table holds text that is ready to show, in any format."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""

    @classmethod
    def of(cls, title: str, rows: Sequence[Mapping[str, str]], note: str = "") -> "Table":
        """Build a table from rows that name their columns. A column that is blank is left out."""
        cells = [list(row.values()) for row in rows]
        return cls(title, list(rows[0]) if rows else [], cells, note).without_blank_columns()

    @property
    def columns(self) -> list[tuple[str, ...]]:
        """Each column, with its heading first."""
        return list(zip(self.header, *self.rows, strict=True))

    @property
    def numeric(self) -> list[bool]:
        """Which columns hold figures, and so align right. The first one names the rows."""
        filled = (set(cells) - {MISSING} for _, *cells in self.columns[1:])
        return [False, *(not cells or any(map(_FIGURE.fullmatch, cells)) for cells in filled)]

    def without_blank_columns(self) -> "Table":
        kept = [column for column in self.columns if set(column[1:]) - {"", MISSING}]
        header, *rows = [list(row) for row in zip(*kept, strict=True)] or [[]]
        return Table(self.title, header, rows, self.note)

    def transposed(self, corner: str) -> "Table":
        (_, *header), *rows = self.columns
        return Table(self.title, [corner, *header], rows, self.note)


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
        return "".join(_LATEX.get(sign, sign) for sign in plain(text))

    header, *rows = (" & ".join(map(escape, row)) + r" \\" for row in (table.header, *table.rows))
    columns = "".join("r" if numeric else "l" for numeric in table.numeric)
    caption = [rf"\caption{{{escape(table.title)}}}"] if table.title else []
    grid = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    note = [rf"\par\smallskip{{\footnotesize {escape(table.note)}}}"] if table.note else []
    lines = [r"\begin{table}", r"\centering", *caption, *grid, r"\end{tabular}", *note, r"\end{table}"]
    return "\n".join(lines) + "\n"


def to_lines(*parts: str | Table) -> list[str]:
    """Lay out sentences and tables for a terminal. An empty text ends a paragraph, and a table is one."""
    lines = []
    for part in parts:
        if isinstance(part, str):
            lines.append(plain(part))
        elif part.rows:
            rows = zip(*map(_aligned, part.columns, part.numeric), strict=True)
            grid = [plain(part.title), *("  ".join(row).rstrip() for row in rows), plain(part.note)]
            lines += ["", *filter(None, grid), ""]
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip("\n").split("\n")


def _aligned(column: Sequence[str], right: bool) -> list[str]:
    cells = list(map(plain, column))
    width, pad = max(map(cell_len, cells)), str.rjust if right else str.ljust
    return [pad(cell, width + len(cell) - cell_len(cell)) for cell in cells]  # some letters are twice as wide
