"""An experiment's TOML file, and its grids. docs/experiments.md describes them."""

import copy
import tomllib
from collections.abc import Callable, Iterable, Iterator
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import BeforeValidator, Field

from cloneward.attacks import ATTACKS, Attack
from cloneward.defenses import DEFENSES, Defense
from cloneward.defenses.meco import Meco
from cloneward.errors import InputError
from cloneward.evaluation.runs import makes_sense
from cloneward.experiments.records import MEASURES, Axis, Observation
from cloneward.models.zoo import DEFAULT_CLONE
from cloneward.options.commands import TrainOptions, Treatment, as_tuple
from cloneward.settings import Count, Settings, suggest
from cloneward.targets.oracle import AnswerMode

T = TypeVar("T")
Several = Annotated[tuple[T, ...], BeforeValidator(as_tuple)]
Choice = str | dict[str, Any]

_MODEL_FILES = (".onnx", ".safetensors")


class Cell(NamedTuple):
    """A cell is one attack that a target faces, apart from the seed."""

    label: str
    attack: Attack
    answers: AnswerMode
    clone: str
    budget: int
    treatment: Treatment


class Grid(Settings):
    """A grid runs every combination of its values."""

    data: Several[str] = Field(min_length=1)
    target: Several[Choice] = Field(min_length=1)
    """An architecture, a table of `cloneward train`'s options, or a model file."""
    defense: Several[Choice] = Field(("none",), min_length=1)
    attack: Several[Choice] = ()
    """With none, only what honest users get is measured."""
    clone: Several[str] = Field((DEFAULT_CLONE,), min_length=1)
    budget: Several[Count] = Field((10_000,), min_length=1)
    answers: Several[AnswerMode] = Field(("probabilities",), min_length=1)
    treatment: Several[Treatment] = Field(("none",), min_length=1)
    seed: Several[int] = Field((0,), min_length=1)
    pool: str | None = None
    share_pool: bool = False
    """Give half of the pool to the defenses that learn from one, and the other half to the thieves."""
    field: str | None = None
    known_images: Count | None = None
    evaluation_images: Count | None = None
    max_accuracy_drop: float = Field(0.5, ge=0, le=100)
    refit: bool = False
    """Fit each defense again for each seed, so that the spread covers the fitting too."""
    transfer: bool = False
    diagnose: bool = False

    def targets(self) -> dict[str, TrainOptions | str]:
        def create(choice: Choice) -> TrainOptions | str:
            if isinstance(choice, str) and choice.endswith(_MODEL_FILES):
                return choice
            return TrainOptions.parse({"arch": choice} if isinstance(choice, str) else choice, owner="target")

        return _by_label(self.target, create, lambda made: made if isinstance(made, str) else made.arch)

    def defenses(self) -> dict[str, Defense | None]:
        def create(choice: Choice) -> Defense | None:
            return None if choice == "none" else DEFENSES.create(choice)

        return _by_label(self.defense, create, lambda made: made.name if made else "none")

    def cells(self) -> list[Cell]:
        cells, ways = [], list(product(self.answers, self.clone, self.budget, self.treatment))
        for label, attack in _by_label(self.attack, ATTACKS.create, lambda made: made.name).items():
            if attack.needs_probabilities and "probabilities" not in self.answers:
                raise InputError(f"{attack.name} needs probabilities. Add them to `answers`, or move it.")
            if attack.knowledge == "similar-data" and self.pool is None:
                raise InputError(f"{attack.name} draws its queries from other images. Name them as `pool`.")
            cells += [Cell(label, attack, *way) for way in ways]
        return [cell for cell in cells if makes_sense(cell.attack, cell.answers, cell.treatment)]

    def meanings(self) -> Iterator[tuple[tuple[str, ...], object]]:
        """What each label stands for on each data set. Blocks must agree, or a table would mix them."""
        if "robust" in self.treatment:
            raise InputError("the treatment robust needs backbones, and a grid has none. Use `audit`.")
        cells = self.cells()
        if self.attack and not cells:
            raise InputError("no attack can use that `treatment` with those `answers`. Change one of them.")
        fitting, pool = (self.max_accuracy_drop, self.share_pool and self.pool), (self.pool, self.share_pool)
        images = {"similar-data": pool, "few-images": self.known_images, "field-images": self.field}
        for data in self.data:
            for label, target in self.targets().items():
                yield ("target", label, data), (target, self.evaluation_images)
            for label, defense in self.defenses().items():
                yield ("defense", label, data), defense and (defense, fitting)
            for cell in cells:
                yield ("attack", cell.label, data), (cell.attack, images.get(cell.attack.knowledge))


def _by_label(choices: Iterable[Choice], make: Callable[[Any], T], name: Callable[[T], str]) -> dict[str, T]:
    """A choice goes by its `label`, or else by its name."""
    labelled: dict[str, T] = {}
    for choice in copy.deepcopy(choices):
        given = choice.pop("label", None) if isinstance(choice, dict) else None
        made = make(choice)
        label = str(given or name(made))
        if label in labelled or made in labelled.values():
            raise InputError(f"{label} comes twice in one grid. Give each its own settings and `label`.")
        labelled[label] = made
    return labelled


class TableSpec(Settings):
    """A `[[table]]` says which figures to show, and along which axes."""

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
    """A `[[plot]]` draws the accuracy of clones against their queries."""

    x: Literal["queries", "budget"] = "queries"
    """queries follows each run's curve; budget joins the final scores of runs with different budgets."""
    lines: Axis = "attack"
    """Each other axis that varies gets a chart of its own."""


class Published(Settings):
    """A paper's figures are text, which is shown beside ours and never computed with."""

    source: str
    measure: str = "accuracy"
    by: Several[Axis]
    values: tuple[tuple[str, ...], ...]


class TimingSpec(Settings):
    """A `timing` table says which defenses to time, and on which network."""

    arch: str
    classes: Several[Annotated[int, Field(ge=2)]] = (10,)
    defense: Several[str]
    measure: Literal["answers", "training"] = "answers"
    batch: Count = 128
    batches: Count = 20


class Experiment(Settings):
    """An experiment is what a TOML file describes at one of its scales."""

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
    """Read and check an experiment's TOML file at one scale."""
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
    if timing := experiment.timing:
        for choice in timing.defense:
            if not isinstance(DEFENSES.create(choice), Meco) and timing.measure == "training":
                raise InputError(f"training is timed for meco alone. Take {choice} out of `timing`.")
    measures = [measure for table in experiment.tables for measure in table.measures]
    for measure in [*measures, *(published.measure for published in experiment.published)]:
        if measure not in MEASURES:
            raise InputError(f"there is no measure {measure!r}. {suggest(measure, MEASURES)}")
    for published in experiment.published:
        if wrong := [row for row in published.values if len(row) != len(published.by) + 1]:
            raise InputError(f"the published row {[*wrong[0]]} needs {', '.join(published.by)} and a value.")


def _table(value: Any, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"`{key}` must be a table. Write it as [{key}].")
    return value


def _tables(value: Any, key: str) -> list[dict[str, Any]]:
    return [_table(part, key) for part in (value if isinstance(value, list) else [value])]
