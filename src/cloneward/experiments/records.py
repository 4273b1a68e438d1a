"""An experiment's findings in long form: one figure, and where in the grid it was taken."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np

from cloneward.evaluation.findings import Repeats, grouped, score_of
from cloneward.evaluation.result import RunResult, TargetResult
from cloneward.settings import format_count

_OfTheTarget = Literal["data", "target", "classes", "defense"]
_OfTheThief = Literal["attack", "answers", "treatment", "clone", "budget"]
Axis = Literal[_OfTheTarget, _OfTheThief, "example", "shift", "round", "queries"]
Place = Mapping[str, str]


class _Measure(NamedTuple):
    heading: str
    scale: float = 100
    digits: int = 1


MEASURES = {
    "accuracy": _Measure("clone accuracy, %"),
    "accuracy_so_far": _Measure("clone accuracy, %"),
    "points_taken": _Measure("points taken"),
    "query_factor": _Measure("factor in queries", 1, 1),
    "fidelity": _Measure("fidelity, %"),
    "seconds": _Measure("seconds", 1, 0),
    "queries": _Measure("queries", 1, 0),
    "no_query_accuracy": _Measure("with no queries, %"),
    "rejected_queries": _Measure("queries rejected, %"),
    "honest_accuracy": _Measure("honest accuracy, %", digits=2),
    "l1": _Measure("l1", 1, 3),
    "perturbation_l1": _Measure("l1 of equation 20", 1, 4),
    "strength": _Measure("strength", 1, 3),
    "rejected": _Measure("honest images rejected, %", digits=2),
    "shifted_accuracy": _Measure("accuracy, %"),
    "mean_shifted_accuracy": _Measure("accuracy on shifted images, %", digits=2),
    "largest_fall": _Measure("largest fall, points"),
    "noise_set_loss": _Measure("loss on the noise set", 1, 3),
    "image_movement": _Measure("images moved, RMS", 1, 3),
    "target_confidence": _Measure("target's confidence, %"),
    "labels_changed": _Measure("labels changed, %"),
    "transfer": _Measure("from the clone, %"),
    "transfer_noise": _Measure("random noise, %"),
    "transfer_white_box": _Measure("white box, %"),
    "label_flips": _Measure("labels flipped, %"),
    "sign_flips": _Measure("signs flipped, %"),
    "gradient_bias": _Measure("gradient bias", 1, 2),
    "gradient_noise": _Measure("gradient noise", 1, 2),
    "clone_loss": _Measure("clone's KL loss", 1, 3),
    "answer_seconds": _Measure("seconds", 1, 2),
    "answer_ratio": _Measure("times the bare model", 1, 2),
    "answer_memory": _Measure("memory, GB", 1e-9, 2),
    "training_seconds": _Measure("seconds", 1, 1),
    "training_ratio": _Measure("times plain training", 1, 2),
}
_CURVE_PARTS = (16, 8, 4, 2, 1)
_TRACED = ("noise_set_loss", "image_movement", "target_confidence", "labels_changed")


class Observation(NamedTuple):
    """An observation is one figure, with its place in the grid."""

    place: Place
    measure: str
    value: float
    inconclusive: bool = False


def _observe(place: Place, collapsed: bool = False, /, **figures: float | None) -> list[Observation]:
    return [Observation(place, name, each, collapsed) for name, each in figures.items() if each is not None]


def observe_run(place: Place, run: RunResult) -> Iterator[Observation]:
    """Yield the figures of a run that did not fail."""
    collapsed, rejected = run.status == "inconclusive", run.rejected_queries / run.queries
    yield from _observe(place, collapsed, accuracy=score_of(run), fidelity=run.fidelity)
    yield from _observe(place, seconds=run.seconds, queries=run.queries, rejected_queries=rejected)
    yield from _observe(place, no_query_accuracy=run.no_query_accuracy, largest_fall=_largest_fall(run))
    yield from _observe(place, **run.diagnostics)
    counts, scores = [point.queries for point in run.curve], [score_of(point) for point in run.curve]
    for queries in (run.budget // part for part in _CURVE_PARTS):
        if counts and queries >= counts[0]:  # nothing is known of the clone before its first score
            score = float(np.interp(np.log(queries), np.log(counts), scores))
            yield from _observe({**place, "queries": format_count(queries)}, collapsed, accuracy_so_far=score)
    for at, measures in enumerate(run.trace, 1):
        yield from _observe({**place, "round": str(at)}, **{name: measures.get(name) for name in _TRACED})
    for test in run.transfer:
        example = {**place, "example": f"{test.method}, {'targeted' if test.targeted else 'untargeted'}"}
        baselines = {"transfer_noise": test.noise_success, "transfer_white_box": test.white_box_success}
        yield from _observe(example, transfer=test.success, **baselines)


def by_budget(runs: Sequence[RunResult]) -> dict[int, Repeats]:
    """Gather runs that differ only in their budget and seed, from the smallest budget up."""
    return {budget: Repeats(same) for budget, same in sorted(grouped(runs, lambda run: run.budget).items())}


def observe_effects(runs: Sequence[tuple[Place, RunResult]]) -> Iterator[Observation]:
    """Yield the points that each defense takes from a clone, and the factor by which it raises its queries.

    A clone improves as its learning rate falls, so whole runs with smaller budgets are the fair
    comparison. Below the smallest budget only its curve is left, which is rougher.
    """
    for place, run in runs:
        undefended = {**place, "defense": "none"}
        groups = by_budget([plain for at, plain in runs if at == undefended | {"budget": at["budget"]}])
        if place == undefended or run.budget not in groups:
            continue
        smallest, *larger = groups.values()
        points = [*smallest.curve, *(group.curve[-1] for group in larger)]
        scores, score = np.maximum.accumulate([point.score for point in points]), score_of(run)
        needed = float(np.exp(np.interp(score, scores, np.log([point.queries for point in points]))))
        taken, collapsed = (groups[run.budget].score or 0) - score, run.status == "inconclusive"
        yield from _observe(place, collapsed, points_taken=taken, query_factor=run.queries / needed)


def _largest_fall(run: RunResult) -> float | None:
    """The most that the clone loses between two points of its curve, in the second half of the run."""
    # The last point is scored on other images than the rest.
    scores = [score_of(point) for point in run.curve[:-1] if point.queries >= run.queries / 2]
    return max((max(0, before - after) for before, after in pairwise(scores)), default=None)


def observe_target(place: Place, target: TargetResult) -> Iterator[Observation]:
    """Yield the figures of what honest users get from one target."""
    shifted = fmean(target.shifted_accuracy.values()) if target.shifted_accuracy else None
    yield from _observe(place, honest_accuracy=score_of(target), mean_shifted_accuracy=shifted)
    yield from _observe(place, l1=target.l1, perturbation_l1=target.perturbation_l1, strength=target.strength)
    yield from _observe(place, rejected=target.rejected.share if target.rejected else None)
    for name, accuracy in target.shifted_accuracy.items():
        shift = f"{name} (unseen)" if name in target.unseen_shifts else name
        yield Observation({**place, "shift": shift}, "shifted_accuracy", accuracy)
