"""What an experiment found, and the files that it is written to."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from cloneward.evaluation.result import Result
from cloneward.experiments.records import Observation
from cloneward.experiments.spec import Experiment
from cloneward.files import write_atomically
from cloneward.reporting.charts.svg import Chart
from cloneward.reporting.rendering import render
from cloneward.reporting.tables.table import Table, to_csv, to_latex, to_markdown
from cloneward.settings import format_count

FORMAT = 1
PRODUCTS = ("result.json", "report.html", "tables", "audits")


@dataclass(frozen=True)
class Outcome:
    experiment: Experiment
    hardware: str
    observations: Sequence[Observation] = ()
    tables: Sequence[Table] = ()
    charts: Sequence[Chart] = ()
    audits: Mapping[str, Result] = field(default_factory=dict)
    """By the name of each one's folder."""

    @property
    def failed(self) -> int:
        return sum(run.status == "failed" for result in self.audits.values() for run in result.runs)

    @property
    def method(self) -> str:
        """What a reader needs in order to weigh the figures."""
        grids = self.experiment.grids
        budgets = sorted({budget for grid in grids if grid.attack for budget in grid.budget})
        seeds = sorted({seed for grid in grids for seed in grid.seed})
        targets = [(result.data.name, target) for result in self.audits.values() for target in result.targets]
        dear = dict.fromkeys(f"{t.defense} on {data}" for data, t in targets if t.within_limit is False)
        parts = [
            f"Scale {self.experiment.scale}.",
            f"Budget {', '.join(map(format_count, budgets))}." if budgets else "",
            f"Seeds {', '.join(map(str, seeds))}; ± is their standard deviation." if len(seeds) > 1 else "",
            "One seed." if len(seeds) == 1 else "",
            f"{self.hardware}.",
            f"Outside the accuracy limit: {'; '.join(dear)}." if dear else "",
            f"Failed runs, which are left out: {self.failed}." if self.failed else "",
        ]
        return " ".join(filter(None, parts))


def write_outcome(outcome: Outcome, folder: Path) -> None:
    stored = {
        "format": FORMAT,
        "cloneward": version("cloneward"),
        "hardware": outcome.hardware,
        "experiment": outcome.experiment.model_dump(mode="json"),
        "observations": [seen._asdict() for seen in outcome.observations],
    }
    plots = {f"plot-{at}.svg": chart.svg for at, chart in enumerate(outcome.charts, 1)}
    markdown = [
        outcome.method + "\n",
        *map(to_markdown, outcome.tables),
        *(f"![]({name})\n" for name in plots),
    ]
    files = {
        "result.json": json.dumps(stored, indent=1),
        "report.html": render("experiment.html", outcome=outcome),
        "tables/tables.md": "\n".join(markdown),
        "tables/tables.tex": "\n".join(map(to_latex, outcome.tables)),
        **{f"tables/table-{at}.csv": to_csv(table) for at, table in enumerate(outcome.tables, 1)},
        **{f"tables/{name}": svg for name, svg in plots.items()},
    }
    for name, content in files.items():
        write_atomically(folder / name, content)
