"""An experiment's TOML file. docs/experiments.md describes it."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from cloneward.defenses import DEFENSES
from cloneward.errors import InputError
from cloneward.experiments.grid import Grid, Several
from cloneward.experiments.records import MEASURES, Axis, Observation
from cloneward.settings import Count, Settings, suggest


class TableSpec(Settings):
    title: str = ""
    rows: Several[Axis] = ()
    """Any other axis that varies is added, so that nothing but seeds is ever averaged."""
    columns: Several[Axis] = ()
    measures: Several[str] = Field(("accuracy",), min_length=1)
    where: dict[Axis, Several[str]] = Field(default_factory=dict)
    """Shows only these values of these axes."""
    note: str = ""

    def shows(self, seen: Observation) -> bool:
        wanted = (seen.place[axis] in values for axis, values in self.where.items() if axis in seen.place)
        return seen.measure in self.measures and all(wanted)


class PlotSpec(Settings):
    x: Literal["queries", "budget"] = "queries"
    """queries follows each run's curve; budget joins the final scores of runs with different budgets."""
    lines: Axis = "attack"
    """Each other axis that varies gets a chart of its own."""


class Published(Settings):
    """A paper's figures, as text. They are shown beside ours, and never computed with."""

    source: str
    measure: str = "accuracy"
    by: Several[Axis]
    values: tuple[tuple[str, ...], ...]


class TimingSpec(Settings):
    arch: str
    classes: Several[Annotated[int, Field(ge=2)]] = (10,)
    defense: Several[str]
    measure: Literal["answers", "training"] = "answers"
    batch: Count = 128
    batches: Count = 20


class Experiment(Settings):
    format: Literal[1] = 1
    title: str
    description: str = ""
    scale: str
    grids: tuple[Grid, ...] = ()
    timing: TimingSpec | None = None
    tables: tuple[TableSpec, ...] = (TableSpec(),)
    plots: tuple[PlotSpec, ...] = ()
    published: tuple[Published, ...] = ()


def read_experiment(path: Path, scale: str) -> Experiment:
    try:
        return _parse(tomllib.loads(path.read_text(encoding="utf-8-sig")), scale, path.stem)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give an experiment's .toml file.") from error
    except RecursionError:
        raise InputError(f"{path} is nested too deeply. An experiment needs only a few levels.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except ValueError as error:  # from the parser, the encoding, or a number of thousands of digits
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}. Mend it there.") from error


def _parse(stored: dict[str, Any], scale: str, name: str) -> Experiment:
    common, scales = _table(stored.pop("grid", {}), "grid"), _table(stored.pop("scale", {scale: {}}), "scale")
    if scale not in scales:
        raise InputError(f"there is no scale {scale!r}. {suggest(scale, scales)}")
    blocks = [{**common, **block} for block in _tables(scales[scale], f"scale.{scale}")]
    timing = [block.pop("timing") for block in blocks if "timing" in block]
    if len(timing) > 1:
        raise InputError("a scale has one `timing` table at most. Put the others in files of their own.")
    parts: dict[str, Any] = {
        "grids": [Grid.parse(block, owner="the grid") for block in blocks if block or not timing],
        "timing": TimingSpec.parse(_table(timing[0], "timing"), owner="timing") if timing else None,
    }
    for key, field, kind in (("table", "tables", TableSpec), ("plot", "plots", PlotSpec)):
        if key in stored:
            parts[field] = [kind.parse(part, owner=f"a {key}") for part in _tables(stored.pop(key), key)]
    published = _tables(stored.pop("published", []), "published")
    parts["published"] = [Published.parse(part, owner="published") for part in published]
    experiment = Experiment.parse({"title": name, **stored, **parts, "scale": scale}, owner="the experiment")
    _check(experiment)
    return experiment


def _check(experiment: Experiment) -> None:
    meanings: dict[tuple[str, ...], object] = {}
    for grid in experiment.grids:
        for name, meaning in grid.meanings():
            if meanings.setdefault(name, meaning) != meaning:
                raise InputError(f"the {name[0]} {name[1]} means two things. Give each a `label` of its own.")
    for defense in experiment.timing.defense if experiment.timing else ():
        DEFENSES.create(defense)
    measures = [measure for table in experiment.tables for measure in table.measures]
    for measure in [*measures, *(published.measure for published in experiment.published)]:
        if measure not in MEASURES:
            raise InputError(f"there is no measure {measure!r}. {suggest(measure, MEASURES)}")
    for published in experiment.published:
        if wrong := [row for row in published.values if len(row) != len(published.by) + 1]:
            raise InputError(
                f"the published row {list(wrong[0])} needs {', '.join(published.by)} and a value."
            )


def _table(value: Any, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"`{key}` must be a table. Write it as [{key}].")
    return value


def _tables(value: Any, key: str) -> list[dict[str, Any]]:
    return [_table(part, key) for part in (value if isinstance(value, list) else [value])]
