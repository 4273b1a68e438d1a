"""One block of an experiment: every combination of its axes is run."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import BeforeValidator, Field

from cloneward.attacks import ATTACKS, Attack
from cloneward.defenses import DEFENSES, Defense
from cloneward.errors import InputError
from cloneward.evaluation.planning.runs import makes_sense
from cloneward.models.zoo import DEFAULT_CLONE
from cloneward.options.audit import AuditOptions, Treatment, as_tuple
from cloneward.options.training import TrainOptions
from cloneward.settings import Count, Settings
from cloneward.targets.oracle import AnswerMode

T = TypeVar("T")
Several = Annotated[tuple[T, ...], BeforeValidator(as_tuple)]
Choice = str | dict[str, Any]

_MODEL_FILES = (".onnx", ".safetensors")


class Cell(NamedTuple):
    """The attacks that one target faces, apart from the seed."""

    label: str
    attack: Attack
    answers: AnswerMode
    clone: str
    budget: int


class Grid(Settings):
    data: Several[str] = Field(min_length=1)
    target: Several[Choice] = Field(min_length=1)
    """An architecture, a table of `cloneward train`'s options, or a model file."""
    defense: Several[Choice] = Field(("none",), min_length=1)
    attack: Several[Choice] = ()
    """With none, only what benign users get is measured."""
    clone: Several[str] = Field((DEFAULT_CLONE,), min_length=1)
    budget: Several[Count] = Field((10_000,), min_length=1)
    answers: Several[AnswerMode] = Field(("probabilities",), min_length=1)
    treatment: Several[Treatment] = Field(("none",), min_length=1)
    seed: Several[int] = Field((0,), min_length=1)
    pool: str | None = None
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
        attacks = _by_label(self.attack, ATTACKS.create, lambda made: made.name)
        for attack in attacks.values():
            if attack.needs_probabilities and "probabilities" not in self.answers:
                raise InputError(f"{attack.name} needs probabilities. Add them to `answers`, or move it.")
            if attack.knowledge == "similar-data" and self.pool is None:
                raise InputError(f"{attack.name} draws its queries from other images. Name them as `pool`.")
        return [
            Cell(label, attack, answers, clone, budget)
            for label, attack in attacks.items()
            for answers in self.answers
            for clone in self.clone
            for budget in self.budget
            if answers == "probabilities" or not attack.needs_probabilities
        ]

    def meanings(self) -> Iterator[tuple[tuple[str, ...], object]]:
        """What each label stands for on each data set. Blocks must agree, or a table would mix them."""
        cells = self.cells()
        if cells and not any(makes_sense(c.attack, c.answers, how) for c in cells for how in self.treatment):
            raise InputError("no attack can use that `treatment` with those `answers`. Change one of them.")
        for data in self.data:
            for label, target in self.targets().items():
                yield ("target", label, data), (target, self.evaluation_images)
            for label, defense in self.defenses().items():
                yield ("defense", label, data), defense and (defense, self.max_accuracy_drop)
            for cell in cells:
                images = {"similar-data": self.pool, "few-images": self.known_images}
                yield ("attack", cell.label, data), (cell.attack, images.get(cell.attack.knowledge))

    def shared_options(self, device: str) -> AuditOptions:
        """What all of an audit's runs have in common."""
        shared = self.model_dump(include={"known_images", "evaluation_images", "transfer", "diagnose"})
        return AuditOptions(**shared, device=device, defense_aware=False, backbone=("none",))


def _by_label(
    choices: Iterable[Choice], create: Callable[[Choice], T], name: Callable[[T], str]
) -> dict[str, T]:
    """A choice goes by its `label`, or else by its name."""
    labelled: dict[str, T] = {}
    for choice in choices:
        given = choice.get("label") if isinstance(choice, Mapping) else None
        made = create(
            choice if isinstance(choice, str) else {k: v for k, v in choice.items() if k != "label"}
        )
        label = str(given or name(made))
        if label in labelled or made in labelled.values():
            raise InputError(f"{label} comes twice in one grid. Give each its own settings and `label`.")
        labelled[label] = made
    return labelled
