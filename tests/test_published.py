"""The manual's tables are those that the kept results give."""

import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
BENCHMARKS = ROOT / "benchmarks"
publish = runpy.run_path(str(ROOT / "scripts" / "publish.py"))
PAGES = {page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8") for page in publish["PAGES"]}
BLOCKS = [block for text in PAGES.values() for block in publish["BLOCK"].finditer(text)]
RECORDS = sorted(publish["RESULTS"].glob("*.json"))


@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if "<!-- table" in text])
def test_a_page_shows_what_its_results_hold(page):
    assert PAGES[page] == publish["filled"](PAGES[page]), "Run scripts/publish.py."


def test_an_edited_figure_is_put_right():
    block = next(block[0] for block in BLOCKS if "±" in block[0])
    assert publish["filled"](block.replace("±", "9 ±")) == block


def test_each_table_stands_once_and_each_result_is_shown():
    shown = [(block[2], block[3]) for block in BLOCKS]
    assert len(shown) == len(set(shown))
    assert {name for name, _ in shown} == {path.stem for path in RECORDS}


@pytest.mark.parametrize("path", RECORDS, ids=lambda path: path.stem)
def test_a_result_names_its_command_commit_and_machine(path):
    record = json.loads(path.read_text(encoding="utf-8"))
    assert record["machine"] and int(record["commit"], 16)
    named = [word for word in record["command"].split() if word.endswith((".py", ".toml"))]
    assert record["command"] and all((ROOT / name).exists() for name in named)


def test_the_readmes_figures_are_in_the_results():
    measured = json.loads((publish["RESULTS"] / "thieves.json").read_text(encoding="utf-8"))["tables"][0]
    table = PAGES["README.md"].partition("## What it finds")[2].partition("## Limits")[0]
    rows = [
        [cell.strip() for cell in line.split("|")[2:-1]]
        for line in table.splitlines()
        if re.search(r"\d ± \d", line)
    ]
    assert sorted(rows) == sorted(row[1:] for row in measured[1:])


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        ("trained, same codes, the paper's loss", "frozen, same codes"),
        ("trained, fresh codes", "frozen, fresh codes"),
        ("frozen, fresh codes", "trained, same codes, the paper's loss"),
    ],
)
def test_the_worth_of_megas_generator_follows_from_its_seeds(better, worse):
    figures = json.loads((publish["RESULTS"] / "mega-generator.json").read_text(encoding="utf-8"))["figures"]
    seeds = {
        (figure["place"]["data"], figure["place"]["attack"]): 100 * np.array(figure["accuracy"])
        for figure in figures
        if "accuracy" in figure
    }
    gains = [seeds[data, better] - seeds[data, worse] for data in ("mnist", "fashion-mnist")]
    student_t = 2.365  # for 95% and 8 seeds
    cells = [f"{gain.mean():.1f} ± {student_t * gain.std(ddof=1) / len(gain) ** 0.5:.1f}" for gain in gains]
    assert " | ".join(cells) in PAGES["docs/attacks/mega.md"]


# beside_art.py needs ART, which only `make bench` installs.
@pytest.mark.parametrize("name", sorted({path.stem for path in BENCHMARKS.glob("*.py")} - {"beside_art"}))
def test_a_benchmark_finds_what_it_imports(name, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    assert runpy.run_path(str(BENCHMARKS / f"{name}.py"))["__doc__"]


def test_a_scripts_part_is_kept_with_its_table_and_without_its_paths(tmp_path):
    (script := tmp_path / "bench.py").write_text("print('| a | b |\\n|---|---|\\n| x | 1 |')")
    record = publish["_run_script"](str(script), ["/somewhere", "--part", "hard"])
    assert (record["command"], record["part"]) == (f"python {script} --part hard", "hard")
    assert record["tables"] == [[["a", "b"], ["x", "1"]]]
