"""An experiment's findings in long form: one figure, and where in the grid it was taken."""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from cloneward.evaluation.result import RunResult, TargetResult
from cloneward.evaluation.seed_groups import score_of

Axis = Literal[
    "data",
    "target",
    "classes",
    "defense",
    "attack",
    "answers",
    "treatment",
    "clone",
    "budget",
    "example",
    "shift",
]
Place = Mapping[str, str]


class Measure(NamedTuple):
    heading: str
    scale: float = 100
    digits: int = 1


MEASURES = {
    "accuracy": Measure("clone accuracy, %"),
    "fidelity": Measure("fidelity, %"),
    "seconds": Measure("seconds", 1, 0),
    "queries": Measure("queries", 1, 0),
    "no_query_accuracy": Measure("with no queries, %"),
    "rejected_queries": Measure("queries rejected, %"),
    "honest_accuracy": Measure("honest accuracy, %", digits=2),
    "l1": Measure("l1", 1, 3),
    "strength": Measure("strength", 1, 3),
    "rejected": Measure("honest images rejected, %", digits=2),
    "shifted_accuracy": Measure("accuracy, %"),
    "transfer": Measure("from the clone, %"),
    "transfer_noise": Measure("random noise, %"),
    "transfer_white_box": Measure("white box, %"),
    "label_flips": Measure("labels flipped, %"),
    "sign_flips": Measure("signs flipped, %"),
    "gradient_bias": Measure("gradient bias", 1, 2),
    "gradient_noise": Measure("gradient noise", 1, 2),
    "clone_loss": Measure("clone's KL loss", 1, 3),
    "answer_seconds": Measure("seconds", 1, 2),
    "answer_ratio": Measure("times the bare model", 1, 2),
    "answer_memory": Measure("memory, GB", 1e-9, 2),
    "training_seconds": Measure("seconds", 1, 1),
    "training_ratio": Measure("times plain training", 1, 2),
}


class Observation(NamedTuple):
    place: Place
    measure: str
    value: float
    inconclusive: bool = False


def _observe(
    place: Place, figures: Mapping[str, float | None], inconclusive: bool = False
) -> Iterator[Observation]:
    return (
        Observation(place, name, value, inconclusive) for name, value in figures.items() if value is not None
    )


def observe_run(place: Place, run: RunResult) -> Iterator[Observation]:
    if run.status == "failed":
        return
    scores = {"accuracy": score_of(run), "fidelity": run.fidelity}
    yield from _observe(place, scores, run.status == "inconclusive")
    others = {
        "seconds": run.seconds,
        "queries": run.queries,
        "no_query_accuracy": run.no_query_accuracy,
        "rejected_queries": run.rejected_queries / run.queries,
    }
    yield from _observe(place, others | run.diagnostics)
    for test in run.transfer:
        example = f"{test.method}, {'targeted' if test.targeted else 'untargeted'}"
        rates = {
            "transfer": test.success,
            "transfer_noise": test.noise_success,
            "transfer_white_box": test.white_box_success,
        }
        yield from _observe({**place, "example": example}, rates)


def observe_target(place: Place, target: TargetResult) -> Iterator[Observation]:
    rejected = target.rejected.count / target.rejected.total if target.rejected else None
    figures = {
        "honest_accuracy": score_of(target),
        "l1": target.l1,
        "strength": target.strength,
        "rejected": rejected,
    }
    yield from _observe(place, figures)
    for name, accuracy in target.shifted_accuracy.items():
        shift = f"{name} (unseen)" if name in target.unseen_shifts else name
        yield Observation({**place, "shift": shift}, "shifted_accuracy", accuracy)
