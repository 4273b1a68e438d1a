"""What an audit found, as plain versioned data. Scores are fractions of 1."""

import html
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from cloneward.errors import InputError, counted, first_line
from cloneward.evaluation.wording import plain
from cloneward.options.commands import Thief
from cloneward.storage.migrations import FORMATS, read_json, upgrade_result
from cloneward_runtime.shape import ImageShape

if TYPE_CHECKING:  # these build on the types here
    from cloneward.evaluation.findings import Finding
    from cloneward.evaluation.verdict import Verdict

UNDEFENDED = "none"


def is_uneven(class_sizes: Sequence[int]) -> bool:
    """Tell whether one class has over twice the images of another, so that scores must be balanced."""
    present = [size for size in class_sizes if size]
    return bool(present) and max(present) > 2 * min(present)


def effective_images(class_sizes: Sequence[int], count: int) -> int:
    """Count the images that set a score's sampling error. Uneven classes are worth fewer than `count`."""
    present = [size for size in class_sizes if size]
    return round(len(present) ** 2 / sum(1 / size for size in present)) if is_uneven(present) else count


class Record(BaseModel):
    """A part of a result never changes, and keeps the fields that a later version may have added."""

    model_config = ConfigDict(frozen=True, extra="allow", use_attribute_docstrings=True)


class ModelInfo(Record):
    """The model that was audited."""

    name: str
    sha256: str
    shape: tuple[int, int, int]
    classes: int
    preprocessing: str
    threshold: float | None = None
    """For two classes, the score of the second above which it is the answer."""

    @property
    def takes_photos(self) -> bool:
        return ImageShape(*self.shape).is_photo


class BaseInfo(Record):
    """The public network from which the model was fine-tuned, and how that is known."""

    name: str | None = None
    source: Literal["weights", "stated", "answers", "unknown"] = "unknown"
    likeness: float | None = None
    """The median correlation of the model's early filters with those of the base."""
    ranking: dict[str, float] = {}
    """The share of the model's answers that each candidate's features explain, best first."""
    not_compared: list[str] = []
    """Networks that may be the base, and whose weights could not be fetched."""

    @property
    def sentence(self) -> str:
        known = {
            "weights": f"The weights show that the model was fine-tuned from {self.name}",
            "stated": f"The model names {self.name} as its base",
            "answers": f"Of {len(self.ranking)} public networks, {self.name} explains the answers best",
        }
        if self.source in known:
            guessed = " If you know the base, give it with --backbone." if self.source == "answers" else ""
            return f"{known[self.source]}, so the thieves have that.{guessed}"
        unfetched = f", and {', '.join(self.not_compared)} could not be fetched" if self.not_compared else ""
        return (
            f"The model's base is unknown{unfetched}. If it was fine-tuned from a public network, a thief "
            "who has that may do better than these: give it with --backbone."
        )


class DataInfo(Record):
    """The images on which the model and its clones were scored."""

    name: str
    sha256: str
    class_names: list[str]
    """One for each of the model's classes."""
    evaluation_images: int
    training_images: int
    labelled: bool
    """If not, every accuracy is null and fidelity is the score."""
    guessing: float | None = None
    """The plain accuracy of always naming the commonest class."""
    class_sizes: list[int] = []
    """The evaluation images of each class. Without labels, the model's answers give the classes."""
    copied_share: float = 0
    """The share of the test images that have a copy in the training split."""
    held_out: bool = True
    """False if the data had no test split, and no `expect_accuracy` vouched for the model's score."""

    @property
    def balanced(self) -> bool:
        """Whether the findings go by the balanced scores."""
        return is_uneven(self.class_sizes)

    @property
    def effective_images(self) -> int:
        return effective_images(self.class_sizes, self.evaluation_images)


class Rate(Record):
    """A share of images, with its 95% Wilson interval."""

    count: int
    total: int
    low: float
    high: float

    @classmethod
    def of(cls, count: int, total: int, z: float = 1.96) -> "Rate":
        centre = (count + z**2 / 2) / (total + z**2)
        half = z * (count * (total - count) / max(total, 1) + z**2 / 4) ** 0.5 / (total + z**2)
        return cls(count=count, total=total, low=max(0.0, centre - half), high=min(1.0, centre + half))

    @property
    def share(self) -> float:
        return self.count / max(self.total, 1)


class TargetResult(Record):
    """What honest users get from the model, undefended or behind one defense."""

    defense: str = "none"
    """The defense's name, followed by its settings if they are needed to tell two apart."""
    settings: dict[str, Any] = {}
    strength: float | None = None
    exportable: bool = True
    accuracy: float | None
    fidelity: float = 1.0
    balanced_accuracy: float | None = None
    balanced_fidelity: float | None = None
    l1: float = 0.0
    """Mean distance of its answers from the undefended model's."""
    confidence: float | None = None
    """The mean of the top probability."""
    calibration_error: float | None = None
    log_loss: float | None = None
    watermark: dict[str, float] = {}
    """The settings of its mark, if it has one."""
    perturbation_l1: float | None = None
    """MeCo's equation 20: the distance from the retrained model's own answers, without the noise."""
    class_accuracy: list[float | None] = []
    shifted_accuracy: dict[str, float] = {}
    shifted_balanced_accuracy: dict[str, float] = {}
    unseen_shifts: list[str] = []
    """The kinds of shift that no defense trains on."""
    rejected: Rate | None = None
    """Clean evaluation images that the gate rejected."""
    class_rejected: list[Rate] = []
    gate: str = ""
    """What the gate reads, if fitting chose that."""
    foreign_passed: dict[str, Rate] = {}
    """Foreign images that the gate accepts, by source: unseen generated families and, from harden, `pool`."""
    latency_ms: float | None = None
    """Median time to answer one batch of `latency_batch` images."""
    latency_batch: int | None = None
    within_limit: bool | None = None
    """Whether calibration could keep the validation loss within --max-accuracy-drop."""

    @property
    def name(self) -> str:
        if self.watermark and self.defense != "watermark":
            return f"{self.defense} + watermark"
        return "undefended" if self.defense == UNDEFENDED else self.defense


class Point(Record):
    """A clone's scores after so many queries."""

    queries: int
    accuracy: float | None
    fidelity: float
    balanced_accuracy: float | None = None
    balanced_fidelity: float | None = None


class Transfer(Record):
    """How often adversarial examples made on the clone fool the target."""

    method: str
    targeted: bool
    epsilon: float
    images: int
    success: float
    noise_success: float
    """The same rate for random noise of the same size."""
    white_box_success: float | None
    """The same rate for examples made on the target itself, where it has gradients."""


class MarkFound(Record):
    """What `verify` says of a clone."""

    p_value: float
    p_value_of_labels: float
    """If the clone shows only its top class."""
    queries: int


class Detection(Record):
    """What the server's monitor would have made of a run, as one client's traffic."""

    noticed_after: int | None
    evidence: str | None
    accounts: int
    """How many it would take to send the same queries with no alarm."""
    bought: int = 0
    """How many images that the gate rejected got true answers, which the run's credit paid for."""
    prada_after: int | None
    prada_watched: int


class RunResult(Record):
    """What one attack got from one target with one seed."""

    id: str
    attack: str
    variant: str
    """The attack's name with the settings that differ from its defaults."""
    defense: str = "none"
    knowledge: Thief
    answers: Literal["probabilities", "label"]
    clone: str
    prior: Literal["scratch", "pretrained"] = "scratch"
    """Whether the clone starts from public weights."""
    backbones: list[str] = []
    """The frozen public networks on whose features the clone is a head."""
    treatment: str = "none"
    defense_aware: bool = False
    seed: int
    budget: int
    queries: int
    seconds: float
    status: Literal["ok", "inconclusive", "failed"]
    reason: str | None = None
    """Why the run is not ok."""
    accuracy: float | None = None
    fidelity: float | None = None
    balanced_accuracy: float | None = None
    balanced_fidelity: float | None = None
    threshold: float | None = None
    """The threshold at which the clone was scored, if the model is a detector."""
    settings: dict[str, Any] = {}
    curve: list[Point] = []
    class_accuracy: list[float | None] = []
    class_fidelity: list[float | None] = []
    answered_classes: list[int] = []
    """How many answers named each class."""
    rejected_queries: int = 0
    dropped_answers: int = 0
    """The oldest answers, which were forgotten for lack of room."""
    attacker_images: int = 0
    """How many images the thief had."""
    images_sha256: str | None = None
    """A hash that tells them from others."""
    no_query_accuracy: float | None = None
    """What the attacker's labelled images teach a clone with no query at all."""
    no_query_balanced_accuracy: float | None = None
    trace: list[dict[str, float]] = []
    """The method's own measures, round by round, each with its `queries`."""
    transfer: list[Transfer] = []
    diagnostics: dict[str, float] = {}
    """What --diagnose measures: flipped labels, and the bias and noise in the clone's gradient."""
    watermark: MarkFound | None = None
    detection: Detection | None = None
    unmeasured: str | None = None
    """Which of the measures that follow an attack failed, and why. The clone and its scores stand."""
    sent_png: str | None = None
    """A strip of the images sent, in base64. Left out where they are the owner's, unless asked for."""
    clone_file: str | None = None

    @property
    def method(self) -> tuple[object, ...]:
        """What makes two runs the same attack, whatever they faced."""
        return self.variant, self.clone, self.prior, tuple(self.backbones), self.budget


class Check(Record):
    """A reason to distrust part of the result."""

    id: str
    message: str


OptionValue = bool | int | float | str | list[str]


class Invocation(Record):
    """What the user typed, less any secret, so that advice can repeat it."""

    model: str | None = None
    """None for a Python object, as with `data`."""
    data: str | None = None
    out: str | None = None
    options: dict[str, OptionValue | None] = {}
    """By keyword. None stands for a Python object."""
    url_shortened: bool = False
    """Whether a URL's user, password or query was left out."""
    taken: list[str] = []
    """Names that begin as `out` does and were in use beside it, which advice must not write to."""


class Result(Record):
    """A result holds all that an audit or a comparison measured, and is stored as result.json."""

    format: int = FORMATS["result"]
    cloneward: str
    created: str
    hardware: str
    model: ModelInfo
    data: DataInfo
    base: BaseInfo | None = None
    """None if it was not looked for: the thieves have no backbones, or those that the user named."""
    settings: dict[str, Any] = {}
    targets: list[TargetResult]
    """The undefended model comes first."""
    runs: list[RunResult]
    bounds: list[RunResult] = []
    """Runs of thieves who are told which answers are true. No real one is, so they count in no finding."""
    checks: list[Check] = []
    notes: list[str] = []
    """What was decided on the user's behalf, such as a split or the preprocessing."""
    invocation: Invocation | None = None
    baseline: "Result | None" = None
    """The earlier audit that --baseline named, without its curves and pictures."""

    @property
    def verdict(self) -> "Verdict":
        """What the API adds to each thief, which thief matters most, and what to do next."""
        from cloneward.evaluation.verdict import verdict

        return verdict(self)

    @property
    def findings(self) -> list["Finding"]:
        """The worst case for each defense, kind of thief and answer mode."""
        from cloneward.evaluation.findings import findings

        return findings(self)

    @property
    def is_plan(self) -> bool:
        """Whether it comes from a dry run, and so has no scores."""
        return "planned_runs" in self.settings

    def as_baseline(self) -> "Result":
        """Return as much of it as a later audit needs to set beside its own."""
        runs = [run.model_copy(update={"curve": [], "trace": [], "sent_png": None}) for run in self.runs]
        return self.model_copy(update={"runs": runs, "bounds": [], "baseline": None})

    def __repr__(self) -> str:
        subject = plain(f"{self.model.name} on {self.data.name}")
        if self.is_plan:
            return f"Plan for {subject}: {counted(self.settings['planned_runs'], 'run')}."
        return f"Result for {subject}, from {counted(len(self.runs), 'run')}.\n{self.verdict}"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        """What a notebook shows. The classes stop it from reading a dollar sign as a formula."""
        first, *rest = map(html.escape, repr(self).splitlines())
        parts = (f"<pre>{line.strip()}</pre>" if line[0] == " " else f"<p>{line}</p>" for line in rest)
        return f'<div class="tex2jax_ignore mathjax_ignore"><h4>{first}</h4>{"".join(parts)}</div>'

    @classmethod
    def read(cls, path: str | Path) -> "Result":
        """Read the result.json that this version, or an earlier one, wrote."""
        try:
            return cls.model_validate(upgrade_result(read_json("result", Path(path))))
        except (OSError, UnicodeDecodeError, json.JSONDecodeError, ValidationError) as error:
            message = f"Cannot read {path} as a result: {first_line(error)}. Give an audit's result.json."
            raise InputError(message) from error
