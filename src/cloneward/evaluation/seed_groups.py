"""Runs gathered into repeats, and how good their clone is.

An audit gives a lower bound on the risk. So a collapsed run's score counts, since some clone did
reach it, and a failed run has no score at all.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from statistics import fmean, stdev
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from cloneward.evaluation.result import Point, Result, RunResult, TargetResult

UNDEFENDED = "none"
REAL_IMAGES = ("few-images", "field-images")
"""The thieves whose queries look like an honest user's, so that no gate can stop them."""
_UNSTOPPED = 0.8
"""A clone with this share of the model's score has plainly not been stopped, unless it is guessing."""
_USABLE_LEAD, _PARTIAL_LEAD = 0.5, 0.2
_CURVE_IMAGES = 2000
_USUAL_GROWTH, _FAST_GROWTH = 0.5, 1.0
"""The powers of the queries with which a clone's odds grow. benchmarks/forecast.py checks them."""


def score_of(scored: RunResult | Point | TargetResult, balanced: bool = False) -> float | None:
    """Return the accuracy or, on unlabelled data, the fidelity."""
    if scored.accuracy is None:
        return scored.balanced_fidelity if balanced else scored.fidelity
    return scored.balanced_accuracy if balanced else scored.accuracy


def honest_score(result: Result, target: TargetResult | None = None) -> float:
    """Return the score that honest users get from a target, or from the undefended model."""
    return score_of(target or result.targets[0], result.data.balanced) or 0.0


def shifted_scores(target: TargetResult, balanced: bool) -> dict[str, float]:
    """Return what honest users score under each shift."""
    return target.shifted_balanced_accuracy if balanced else target.shifted_accuracy


def telling_shifts(undefended: TargetResult) -> list[str]:
    """Name the shifts that can show a cost, as the model keeps a fifth of its lead over guessing."""
    balanced = bool(undefended.shifted_balanced_accuracy)
    classes = sum(recall is not None for recall in undefended.class_accuracy)
    guessing = 1 / classes if classes else 0.0
    least = guessing + _PARTIAL_LEAD * ((score_of(undefended, balanced) or 0.0) - guessing)
    return [name for name, score in shifted_scores(undefended, balanced).items() if score > least]


def spread_of(values: list[float]) -> float | None:
    """Return the standard deviation, if there are several values."""
    return stdev(values) if len(values) > 1 else None


def format_ratio(ratio: float) -> str:
    """Write a ratio in whole percent, except where that would turn a near miss into 100%."""
    return f"{min(ratio, 0.999):.1%}" if 0.995 <= ratio < 1 else f"{ratio:.0%}"


def holdings(knowledge: str, photos: bool) -> str:
    """Say in words what a kind of thief has."""
    pool = "unrelated photos" if photos else "unrelated images"
    real = {"few-images": "a few real images", "field-images": "images of your field"}
    return {"no-data": "no data", "similar-data": pool, **real}[knowledge]


class Grade(IntEnum):
    """How good a clone is, going by the share that it has of the model's lead over guessing."""

    WEAK = 0
    PARTIAL = 1
    USABLE = 2


class _CurvePoint(NamedTuple):
    queries: int
    score: float
    spread: float | None


class Forecast(NamedTuple):
    """A forecast is the score that a clone would reach with more queries, with a range."""

    score: float
    low: float
    high: float

    def __str__(self) -> str:
        digits = 1 if self.high - self.low < 0.05 else 0
        return f"{self.score:.{digits}%} ({100 * self.low:.{digits}f} to {100 * self.high:.{digits}f})"


@dataclass
class SeedGroup:
    """A group holds the runs that differ in their seed alone."""

    runs: tuple[RunResult, ...]
    reference: float
    """The undefended model's score."""
    guessing: float = 0.0
    photos: bool = False
    test_images: int = 0
    """The count that sets a score's sampling error."""
    image_size: int = 1
    """Channels x height x width."""
    balanced: bool = False

    def __post_init__(self) -> None:
        self.first = first = self.runs[0]
        """Stands for all in what they share, such as the attack and the defense."""
        self.knows = holdings(first.knowledge, self.photos)
        self.trained_on = "label" if first.treatment == "top-label" else first.answers
        self.lead = self.reference - self.guessing
        """How far the model is above guessing, which is all that there is to steal."""

        self.finished = [run for run in self.runs if run.status != "failed" and score_of(run) is not None]
        self.ok = any(run.status == "ok" for run in self.finished)
        self.queries = max(run.queries for run in self.finished or self.runs)
        self.scores = [score_of(run, self.balanced) or 0.0 for run in self.finished]
        self.score = fmean(self.scores) if self.scores else None
        self.spread = spread_of(self.scores)
        self.ratio = self.score / self.reference if self.score is not None and self.reference else None

        alone = (r.no_query_balanced_accuracy if self.balanced else r.no_query_accuracy for r in self.runs)
        self.no_query_scores = [score for score in alone if score is not None]
        """What each seed's labelled images teach with no query, if the thief has any."""
        self.marks = [run.watermark for run in self.runs if run.watermark]
        watched = [run.detection for run in self.runs if run.detection]
        self.detection = max(watched, key=lambda each: each.noticed_after or math.inf, default=None)
        """What the monitor made of the seed that it noticed last, if it watched any."""

    @property
    def curve(self) -> list[_CurvePoint]:
        """The mean over seeds. They may be scored at different counts, so the sparsest sets the grid."""
        scored: list[list[Point | RunResult]] = [[*run.curve, run] for run in self.finished]
        curves = [{point.queries: score_of(point, self.balanced) or 0.0 for point in row} for row in scored]
        if not curves:
            return []
        start = max(min(curve) for curve in curves)
        grid = sorted({at for at in min(curves, key=len) if at >= start} | {self.queries})
        rows = [np.interp(grid, *np.transpose(sorted(curve.items()))).tolist() for curve in curves]
        return [_CurvePoint(at, fmean(each), spread_of(each)) for at, *each in zip(grid, *rows, strict=True)]

    def queries_to_hold(self, score: float) -> int | None:
        """The first scored count from which the mean clone never falls below `score` again, if any.

        A point that was scored on a sample must clear it by that sample's error, since it may be luck.
        """
        sample = curve_images(self.test_images, self.image_size, bool(self.first.backbones) or self.balanced)
        unsampled = math.sqrt(1 - sample / self.test_images)
        held = None
        for point in reversed(self.curve):
            # The last point was scored on all the images.
            error = 0 if point.queries == self.queries else unsampled * sampling_error(point.score, sample)
            if point.score - error < score - 1e-9:
                break
            held = point.queries
        return held

    def forecast(self, times: float = 10) -> Forecast | None:
        """The clone at `times` the queries, unless the curve is too short to tell.

        Its odds are the lead over guessing that it has, over the lead that it lacks. They go on growing as
        they did over the last tenfold, but no faster than usual. The range is from no growth to a fast one.
        """
        recent = [point for point in self.curve if 10 * point.queries >= self.queries]
        if len(recent) < 2 or self.lead <= 0:
            return None
        queries, scores = np.transpose([point[:2] for point in recent])
        shares = np.clip((scores - self.guessing) / self.lead, 0.02, 0.998)
        odds, now = shares / (1 - shares), float(scores[-1])
        growth = np.clip(np.polyfit(np.log(queries), np.log(odds), 1)[0], 0, _USUAL_GROWTH)
        later = odds[-1] * times ** np.array([growth, _FAST_GROWTH])
        likely, high = (now + self.lead * (later / (1 + later) - shares[-1])).tolist()
        if self.first.knowledge in REAL_IMAGES:  # a good backbone can mend some of the model's mistakes
            high += (1 - max(self.reference, high)) / 2
        error = sampling_error(now, self.test_images)
        return Forecast(min(likely, 1), max(now - error, 0), min(high + error, 1))

    def grade(self, score: float | None) -> Grade:
        """Where guessing scores high, a high share of the model's score does not make a clone."""
        if score is None or self.lead <= 0:
            return Grade.WEAK
        kept = (score - self.guessing) / self.lead
        beyond_luck = score - self.guessing > sampling_error(score, self.test_images)
        if beyond_luck and kept >= _USABLE_LEAD and score >= _UNSTOPPED * self.reference - 1e-9:
            return Grade.USABLE
        return Grade.PARTIAL if kept >= _PARTIAL_LEAD else Grade.WEAK


def guessing_score(result: Result) -> float:
    """Return the score of always naming the commonest class."""
    if result.data.balanced:
        return 1 / sum(size > 0 for size in result.data.class_sizes)
    return 1 / result.model.classes if result.data.guessing is None else result.data.guessing


def sampling_error(score: float, images: int) -> float:
    """Return half the width of a score's 95% Agresti-Coull interval, which does not vanish at 0 or 1."""
    share = (score * images + 2) / (images + 4)
    return 1.96 * math.sqrt(share * (1 - share) / (images + 4))


def curve_images(test_images: int, image_size: int, use_all: bool) -> int:
    """Count the images that a curve is drawn on. A head is cheap to score, and a rare class needs all."""
    usual = max(200, min(_CURVE_IMAGES, _CURVE_IMAGES * 3 * 32 * 32 // image_size))
    return test_images if use_all else min(test_images, usual)


def method_of(run: RunResult) -> tuple[object, ...]:
    """Return what makes two runs the same attack, whatever they faced."""
    return run.variant, run.clone, run.prior, tuple(run.backbones), run.budget


def groups(result: Result, runs: Iterable[RunResult] | None = None) -> list[SeedGroup]:
    """Gather a result's runs, or only those given, into repeats of one attack on one target."""
    repeats = defaultdict(list)
    for run in result.runs if runs is None else runs:
        repeats[method_of(run), run.defense, run.answers, run.treatment].append(run)
    reference, guessing = honest_score(result), guessing_score(result)
    test_set = result.model.takes_photos, result.data.effective_images, math.prod(result.model.shape)
    shared = reference, guessing, *test_set, result.data.balanced
    return [SeedGroup(tuple(same), *shared) for same in repeats.values()]


def strongest(candidates: Iterable[SeedGroup]) -> SeedGroup | None:
    """Return the group with the best clone, or None if every run failed."""
    finished = [group for group in candidates if group.finished]
    return max(finished, key=lambda group: (group.score, -group.queries), default=None)


def is_comparison(result: Result) -> bool:
    """Tell whether the model was attacked both undefended and defended."""
    attacked = {run.defense for run in result.runs}
    return UNDEFENDED in attacked and len(attacked) > 1


def against(result: Result, defense: str, *, real_images: bool) -> list[SeedGroup]:
    """Return the attacks on one target by the thieves with real images, or by those without."""
    on_it = (group for group in groups(result) if group.first.defense == defense)
    return [group for group in on_it if (group.first.knowledge in REAL_IMAGES) == real_images]
