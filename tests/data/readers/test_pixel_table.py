import re

import numpy as np
import pytest
from data_forms import GREY, LABELS, NAMES, expected, pairs, save

from cloneward.data.load import open_data, open_images
from cloneward.errors import InputError

IMAGES = GREY[:, :5, :5] // 8 + 200
HEADER = ",".join(f"pixel{n}" for n in range(25))


def table(header="label," + HEADER, line="{label},{pixels}", rows=range(12)):
    lines = [header] if header else []
    for row in rows:
        values = list(map(str, IMAGES[row].flat))
        cells = {"pixels": ",".join(values), "spaced": " ".join(values), "name": NAMES[LABELS[row]]}
        lines.append(
            line.format(row=row, label=LABELS[row], split="Training" if row < 9 else "PrivateTest", **cells)
        )
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize(
    "text",
    [
        table(),
        table(None),
        table(None, "{pixels},{label}"),
        table(None, "{name},{pixels}"),
        table(None).replace(",", " "),
        table(None, "  {label},{pixels} ").replace(",", " "),
        table("emotion,pixels,note", '{label},{spaced},"two\nlines"'),
        table(f"id,{HEADER},animal", "{row},{pixels},{name}"),
        table("," + ",".join(map(str, range(26))), "{row},{label},{pixels}"),
        table("emotion,pixels", '{label},"{spaced}"'),
        "Digits, spring\n\n" + table().replace(",", ";").replace("\n", ";\r\n"),
        table().replace(",", "\t").replace("0\t", "0,0\t"),
        table(f'"",label,{HEADER}', '"{row}","{name}",{pixels}'),
        table(f"{HEADER},label,note", '{pixels},{label},"a, b\nc"'),
        table(f"note,label,{HEADER}", '"a, b",{label},{pixels}'),
        re.sub(r"(\w+)", r'"\1"', table()),
        re.sub(r"(?m)^(\w+),(\w+),", r"\2,\1,", table()),
        "# made by hand\n" + table(None, "{pixels},{label}") + ",,,\n# the end\n\x1a",
    ],
    ids=range(18),
)
def test_forms(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    assert pairs(open_images(tmp_path / "t.csv")) == expected(IMAGES)


def test_splits_by_file_or_by_column(tmp_path):
    save(tmp_path / "files/preview.png", GREY[0])
    (tmp_path / "files/digits_train.csv").write_text(table(rows=range(9)))
    (tmp_path / "files/digits_test.csv").write_text(table(rows=range(9, 12)))
    (tmp_path / "one.csv").write_text(table("emotion,pixels,Usage", "{label},{spaced},{split}"))
    for name in ("files", "one.csv"):
        assert pairs(open_data(tmp_path / name).test) == expected(IMAGES[9:], LABELS[9:])


def test_a_competitions_test_table_has_no_labels(tmp_path):
    (tmp_path / "train.csv").write_text(table())
    (tmp_path / "test.csv").write_text(table(HEADER, "{pixels}"))
    data = open_data(tmp_path)
    assert sorted(pairs(data.train) + pairs(data.test)) == expected(IMAGES)
    assert "test split has no labels" in data.notes[0]


@pytest.mark.parametrize(
    "damage",
    [
        lambda cells: cells[:-1],
        lambda cells: [*cells, "7"],
        lambda cells: [*cells[:-1], "#REF!"],
        lambda cells: ["#REF!", *cells[1:]],
        lambda cells: ["", *cells[1:]],
        lambda cells: ["99999", *cells[1:]],
    ],
)
def test_a_fault_names_its_line(tmp_path, damage):
    lines = ["", *table().splitlines()]
    lines[5] = ",".join(damage(lines[5].split(",")))
    (tmp_path / "t.csv").write_text("\n".join(lines))
    with pytest.raises(InputError, match=r"[Ll]ine 6 of .*t\.csv"):
        open_data(tmp_path / "t.csv")


def test_a_wide_one_hot_table_is_no_table_of_pixels(tmp_path):
    rows = [["id", *range(16)], *([row, *np.eye(16, dtype=int)[row]] for row in range(2))]
    (tmp_path / "t.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    for row in range(2):
        save(tmp_path / f"{row}.png", GREY[row])
    assert pairs(open_images(tmp_path / "t.csv")) == expected(GREY[:2], [0, 1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (re.sub(r"\n(\d),\d+,", r"\n\1,,", table()), "Line 2 .* a pixel that is not a number"),
        (
            table("y,pixels,Usage", "{label},{spaced},{split}").replace("Training", "", 1),
            "Line 2 .* split ''",
        ),
    ],
)
def test_an_empty_cell_in_the_first_row_is_named(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        open_data(tmp_path / "t.csv")
