"""What an experiment found, as tables and charts beside a paper's figures, and the files that hold them."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

from cloneward.evaluation.findings import Repeats
from cloneward.evaluation.result import Result, RunResult
from cloneward.evaluation.wording import MISSING, spread_of
from cloneward.experiments.records import MEASURES, Axis, Observation, Place, by_budget
from cloneward.experiments.spec import Experiment, PlotSpec, Published, TableSpec
from cloneward.files import write_atomically
from cloneward.reporting.charts import Chart, Series, line_chart
from cloneward.reporting.page import render
from cloneward.reporting.tables.table import Table, to_csv, to_latex, to_markdown
from cloneward.settings import format_count, parse_count
from cloneward.storage.migrations import FORMATS

PRODUCTS = ("result.json", "report.html", "tables", "audits")
_DOUBT = "†"


@dataclass(frozen=True)
class Outcome:
    """An outcome holds all that an experiment found."""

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
    """Write an experiment's result.json, its report, and its tables in each format."""
    stored = {
        "format": FORMATS["experiment result"],
        "cloneward": version("cloneward"),
        "hardware": outcome.hardware,
        "experiment": outcome.experiment.model_dump(mode="json"),
        "observations": [seen._asdict() for seen in outcome.observations],
    }
    plots = {f"plot-{at}.svg": chart.svg for at, chart in enumerate(outcome.charts, 1)}
    links = [f"![]({name})\n" for name in plots]
    files = {
        "result.json": json.dumps(stored, indent=1),
        "report.html": render("experiment.html", outcome=outcome),
        "tables/tables.md": "\n".join([outcome.method + "\n", *map(to_markdown, outcome.tables), *links]),
        "tables/tables.tex": "\n".join(map(to_latex, outcome.tables)),
        **{f"tables/table-{at}.csv": to_csv(table) for at, table in enumerate(outcome.tables, 1)},
        **{f"tables/{name}": svg for name, svg in plots.items()},
    }
    for name, content in files.items():
        write_atomically(folder / name, content)


def pivot_table(spec: TableSpec, observed: Sequence[Observation], published: Sequence[Published]) -> Table:
    """Lay out figures as a table of means over seeds, with any published ones beside them."""
    shown = [seen for seen in observed if spec.shows(seen)]
    finest = max((len(seen.place) for seen in shown), default=0)
    places = [seen.place for seen in shown if len(seen.place) == finest]
    row_axes = [*_varying(places, [*spec.rows, *spec.columns]), *spec.rows] or ["data"]
    constant = {axis: value for axis, value in (places[0] if places else {}).items() if axis not in row_axes}
    row_keys = _keys(places, row_axes)
    row_places = [constant | dict(zip(row_axes, key, strict=True)) for key in row_keys]

    columns: dict[str, list[str]] = {}
    sources: dict[str, None] = {}
    alone = bool(spec.columns) and len(spec.measures) == 1
    for column_key in _keys(places, spec.columns):
        cells = [row | dict(zip(spec.columns, column_key, strict=True)) for row in row_places]
        for measure in spec.measures:
            heading = ", ".join([*column_key, *([] if alone else [MEASURES[measure].heading])])
            measured = [seen for seen in shown if seen.measure == measure]
            columns[heading] = [_ours([s for s in measured if _applies(s.place, cell)]) for cell in cells]
            for cited in (cited for cited in published if cited.measure == measure):
                figures = [_cited(cited, cell) for cell in cells]
                if any(figure != MISSING for figure in figures):
                    columns[f"{heading}: paper"] = figures
                    sources[cited.source] = None

    rows = [[*key, *(column[at] for column in columns.values())] for at, key in enumerate(row_keys)]
    unit = f"Cells give {MEASURES[spec.measures[0]].heading}." if alone else ""
    doubt = f"{_DOUBT} A run collapsed, so the figure is inconclusive." if _DOUBT in str(rows) else ""
    note = " ".join(filter(None, [spec.note, unit, doubt, *(f"Paper: {source}" for source in sources)]))
    return Table(spec.title, [*row_axes, *columns], rows, note).without_blank_columns()


def _varying(places: Sequence[Place], besides: Sequence[str]) -> list[str]:
    return [axis for axis in get_args(Axis) if axis not in besides and len(_keys(places, [axis])) > 1]


def _keys(places: Sequence[Place], axes: Sequence[str]) -> list[tuple[str, ...]]:
    """Counts of queries rise, and all else keeps the order in which it first came."""
    keys = list(dict.fromkeys(tuple(place.get(axis, "") for axis in axes) for place in places))

    def rank(key: tuple[str, ...]) -> list[Any]:
        return [
            parse_count(value or "0") if axis in ("budget", "queries") else earlier.index(value)
            for axis, value, earlier in zip(axes, key, zip(*keys, strict=True), strict=True)
        ]

    return sorted(keys, key=rank)


def _applies(place: Place, cell: Place) -> bool:
    """A figure with no attack, such as honest accuracy, belongs in the row of every attack."""
    return all(cell.get(axis, value) == value for axis, value in place.items())


def _ours(repeats: list[Observation]) -> str:
    if not repeats:
        return MISSING
    _, scale, digits = MEASURES[repeats[0].measure]
    values = [scale * seen.value for seen in repeats]
    spread = spread_of(values)
    text = f"{fmean(values):.{digits}f}" + ("" if spread is None else f" ± {spread:.{digits}f}")
    return text + (_DOUBT if any(seen.inconclusive for seen in repeats) else "")


def _cited(published: Published, cell: Place) -> str:
    wanted = tuple(cell.get(axis) for axis in published.by)
    return next((row[-1] for row in published.values if row[:-1] == wanted), MISSING)


def pivot_charts(spec: PlotSpec, runs: Sequence[tuple[Place, RunResult]]) -> list[Chart]:
    """Draw one chart of the clones' accuracy for each panel that a plot needs."""
    panel_axes = _varying([place for place, _ in runs], [spec.lines, spec.x])
    panels: dict[str, dict[str, list[RunResult]]] = defaultdict(lambda: defaultdict(list))
    for place, run in runs:
        panels[", ".join(place[axis] for axis in panel_axes)][place.get(spec.lines, "")].append(run)
    draw = partial(line_chart, y_label="Clone accuracy", log_x=True, shares=True, standalone=True)
    return [
        draw([_series(*line, spec.x) for line in lines.items()], title=title, x_label=spec.x.capitalize())
        for title, lines in panels.items()
    ]


def _series(name: str, runs: list[RunResult], x: str) -> Series:
    finals = ((budget, group.score or 0, group.spread) for budget, group in by_budget(runs).items())
    counts, scores, spreads = zip(*(finals if x == "budget" else Repeats(runs).curve), strict=True)
    return Series(name, counts, scores, [spread or 0 for spread in spreads])
