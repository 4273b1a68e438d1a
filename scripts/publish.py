"""Measure something and keep its result, or write the kept results into the manual.

    python scripts/publish.py experiments/NAME.toml --out OUT [options of `cloneward run`]
    python scripts/publish.py benchmarks/NAME.py [--part PART] [its options]
    python scripts/publish.py

The first two write `results/NAME.json`, or `NAME-PART.json`, and a script must print Markdown tables. All
three then fill each `<!-- table NAME NUMBER -->` ... `<!-- end -->` in the manual.
"""

import json
import re
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from cloneward.devices import CPU, describe_hardware
from cloneward.experiments.records import Observation
from cloneward.experiments.result import pivot_table
from cloneward.experiments.spec import read_experiment
from cloneward.files import write_atomically
from cloneward.reporting.tables.table import Table, to_markdown

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "results"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"(<!-- table (\S+) (\d+) -->\n).*?(<!-- end -->)", re.DOTALL)

Record = dict[str, Any]


def measure(source: Path, options: list[str]) -> None:
    commit = _output("git", "-C", ROOT, "describe", "--always", "--dirty", "--exclude=*").strip()
    if commit.endswith("-dirty"):
        sys.exit("Commit your changes first, so that the result can name the code that gave it.")
    name = source.resolve().relative_to(ROOT).as_posix()
    record = _run_experiment(name, options) if source.suffix == ".toml" else _run_script(name, options)
    variant = record.get("part") or record.get("scale", "cpu")
    write_record(source.stem + ("" if variant == "cpu" else f"-{variant}"), {"commit": commit, **record})


def _output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _run_script(name: str, options: list[str]) -> Record:
    printed = SyntaxTreeNode(
        MarkdownIt().enable("table").parse(_output(sys.executable, ROOT / name, *options))
    )
    tables = [
        [["".join(text.content for text in cell[0]) for cell in row] for part in table for row in part]
        for table in printed
        if table.type == "table"
    ]
    record = {"command": f"python {name}", "machine": describe_hardware(CPU), "tables": tables}
    if "--part" in options:
        part = options[options.index("--part") + 1]
        record |= {"command": f"python {name} --part {part}", "part": part}
    return record


def _run_experiment(name: str, options: list[str]) -> Record:
    subprocess.run([sys.executable, "-m", "cloneward", "run", ROOT / name, *options], check=True)
    stored = json.loads((Path(options[options.index("--out") + 1]) / "result.json").read_text())
    scale = stored["experiment"]["scale"]
    tables = read_experiment(ROOT / name, scale).tables
    figures: dict[str, Record] = defaultdict(dict)
    for seen in (Observation(**fields) for fields in stored["observations"]):
        if any(table.shows(seen) for table in tables):
            figure = figures[json.dumps(seen.place)]
            figure.setdefault(seen.measure, []).append(round(seen.value, 5))
            if seen.inconclusive:
                figure["inconclusive"] = sorted({*figure.get("inconclusive", ()), seen.measure})
    return {
        "command": f"cloneward run {name}" + ("" if scale == "cpu" else f" --scale {scale}"),
        "machine": stored["hardware"],
        "experiment": name,
        "scale": scale,
        "figures": [{"place": json.loads(place), **figure} for place, figure in figures.items()],
    }


def write_record(name: str, record: Record) -> None:
    """JSON with a line for each figure or row, so that a change is easy to review."""
    text = re.sub(r'(?<=[\[,]) ?(?=\{"place"|\[")', "\n  ", json.dumps(record, ensure_ascii=False))
    write_atomically(RESULTS / f"{name}.json", text + "\n")


def table_of(record: Record, number: int) -> Table:
    if "tables" in record:
        header, *rows = record["tables"][number - 1]
        return Table("", header, rows)
    experiment = read_experiment(ROOT / record["experiment"], record["scale"])
    observations = [
        Observation(figure["place"], measure, value, measure in figure.get("inconclusive", ()))
        for figure in record["figures"]
        for measure in figure
        if measure not in ("place", "inconclusive")
        for value in figure[measure]
    ]
    return replace(pivot_table(experiment.tables[number - 1], observations, experiment.published), title="")


def filled(page: str) -> str:
    def fill(block: re.Match[str]) -> str:
        record = json.loads((RESULTS / f"{block[2]}.json").read_text(encoding="utf-8"))
        origin = f"<sub>`{record['command']}`, measured at {record['commit']}.</sub>"
        return f"{block[1]}{to_markdown(table_of(record, int(block[3]))).strip()}\n\n{origin}\n{block[4]}"

    return BLOCK.sub(fill, page)


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(Path(sys.argv[1]), sys.argv[2:])
    for path in PAGES:
        write_atomically(path, filled(path.read_text(encoding="utf-8")))
