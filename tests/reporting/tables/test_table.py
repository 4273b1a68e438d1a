import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from reading import Page

from cloneward.reporting.page import TEMPLATES
from cloneward.reporting.tables.table import Table, to_csv, to_latex, to_lines, to_markdown

AWKWARD = st.text("a1 <>&|*_`[]()\\~$#!\"'猫", min_size=1, max_size=12).map(lambda text: f"x{text}x")


def to_html(table):
    return TEMPLATES.get_template("parts.html").module.table(table)


def holding(text):
    return Table(text, ["Name", "Score"], [[text, "97.5% ± 0.2"]], text)


@given(AWKWARD)
def test_a_cell_reads_back_as_it_was_written(text):
    markdown = MarkdownIt().enable(["table", "strikethrough"]).render(to_markdown(holding(text)))
    expected = [["Name", "Score"], [text, "97.5% ± 0.2"]]
    assert Page(to_html(holding(text))).rows == Page(markdown).rows == expected
    assert list(csv.reader(io.StringIO(to_csv(holding(text))))) == expected


@pytest.mark.parametrize("formula", ["=1+1", "+SUM(A1)", "-1+1", "@SUM(A1)", "\t=1", " =1", "＝1"])
def test_a_spreadsheet_runs_no_cell(formula):
    assert to_csv(holding(formula)).splitlines()[1].startswith("'")


def test_no_formula_starts_after_a_semicolon():
    assert "cat;'=1" in to_csv(holding("cat;=1"))


def test_a_negative_figure_stays_a_number():
    assert to_csv(Table("", ["Change"], [["-0.25"]])) == "Change\n-0.25\n"


def test_latex_gets_no_commands_from_a_cell():
    latex = to_latex(holding(r"[a_b] & \input{x} 5% $"))
    assert r"{[}a\_b{]} \& \textbackslash{}input\{x\} 5\% \$ & 97.5\% $\pm$ 0.2 \\" in latex.splitlines()
    assert r"$<$\~{}\^{}$|$" in to_latex(holding("<~^|"))
    assert r"\input" not in latex and r"\begin{tabular}{lr}" in latex


def test_terminal_columns_line_up_in_any_script():
    table = Table("", ["Name", "Score"], [["猫猫猫", "5%"], ["a\nb", "100%"]])
    assert to_lines(table) == ["Name    Score", "猫猫猫     5%", "a b      100%"]


def test_a_ragged_table_is_refused():
    with pytest.raises(ValueError, match="shorter"):
        to_markdown(Table("Scores", ["a", "b"], [["1"]]))


def test_a_table_is_a_paragraph_of_its_own_and_an_empty_one_is_left_out():
    table, empty = Table("", ["a"], [["b"]]), Table("Title", ["a"], [], "Note")
    lines = to_lines("", "one", empty, "two", table, "", "", "three", "")
    assert lines == ["one", "two", "", "a", "b", "", "three"]
