"""What a result means: its runs gathered into repeats, and the worst case for each kind of thief.

An audit gives a lower bound on the risk. So a collapsed run's score counts, since some clone did
reach it, and a failed run has no score at all.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from statistics import fmean
from typing import NamedTuple, TypeVar, get_args

import numpy as np

from cloneward.errors import counted
from cloneward.evaluation.result import UNDEFENDED, Invocation, Point, Result, RunResult, TargetResult
from cloneward.evaluation.wording import HOLDINGS, SEES, format_ratio, spread_of
from cloneward.options.commands import DEFAULT_LABEL_PRICE, Thief, split_price

KNOWLEDGE: tuple[Thief, ...] = get_args(Thief)
REAL_IMAGES = ("few-images", "field-images")
"""The thieves whose queries look like an honest user's, so that no gate can stop them."""
MOST_OF_THE_GAIN = 0.9
_UNSTOPPED = 0.8
"""A clone with this share of the model's score has plainly not been stopped, unless it is guessing."""
_USABLE_LEAD, PARTIAL_LEAD, _SLIGHT_GAIN = 0.5, 0.2, 0.1
"""Shares of the model's lead over guessing."""
_CURVE_IMAGES = 2000
_USUAL_GROWTH, _FAST_GROWTH = 0.5, 1.0
"""The powers of the queries with which a clone's odds grow. benchmarks/forecast.py checks them."""
T = TypeVar("T")
K = TypeVar("K")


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


class Repeats:
    """Repeats are runs that differ in their seed alone."""

    def __init__(self, runs: Sequence[RunResult], balanced: bool = False) -> None:
        self.runs, self.balanced, self.first = runs, balanced, runs[0]
        """The first stands for all in what they share, such as the attack and the defense."""
        self.finished = [run for run in runs if run.status != "failed" and run.fidelity is not None]
        self.queries = max(run.queries for run in self.finished or runs)
        self.scores = [score_of(run, balanced) for run in self.finished]
        self.score, self.spread = fmean(self.scores) if self.scores else None, spread_of(self.scores)

    @property
    def curve(self) -> list[_CurvePoint]:
        """The mean over seeds. They may be scored at different counts, so the sparsest sets the grid."""
        scored: list[list[Point | RunResult]] = [[*run.curve, run] for run in self.finished]
        curves = [{point.queries: score_of(point, self.balanced) for point in row} for row in scored]
        if not curves:
            return []
        start = max(min(curve) for curve in curves)
        grid = sorted({at for at in min(curves, key=len) if at >= start} | {self.queries})
        rows = [np.interp(grid, *np.transpose(sorted(curve.items()))).tolist() for curve in curves]
        return [_CurvePoint(at, fmean(each), spread_of(each)) for at, *each in zip(grid, *rows, strict=True)]


class SeedGroup(Repeats):
    """A group sets the repeats of one attack on one target beside the audited model."""

    def __init__(self, runs: Sequence[RunResult], reading: "Reading") -> None:
        super().__init__(runs, reading.data.balanced)
        self._reading, first = reading, self.first
        self.name = first.variant if first.treatment == "none" else f"{first.variant} + {first.treatment}"
        self.knows, self.sees = reading.knows[first.knowledge], SEES[first.answers]
        self.trained_on = SEES["label"] if first.treatment == "top-label" else self.sees
        self.ok = any(run.status == "ok" for run in self.finished)
        self.ratio = self.score / reading.reference if self.score is not None and reading.reference else None
        self.grade = reading.grade(self.score or 0.0)

        alone = (run.no_query_balanced_accuracy if self.balanced else run.no_query_accuracy for run in runs)
        self.no_query_scores = [score for score in alone if score is not None] or [0.0]
        """What each seed's labelled images teach with no query, if the thief has any."""
        self.marks = [run.watermark for run in runs if run.watermark]
        watched = [run.detection for run in runs if run.detection]
        self.detection = max(watched, key=lambda each: each.noticed_after or math.inf, default=None)
        """What the monitor made of the seed that it noticed last, if it watched any."""

    def queries_to_hold(self, score: float) -> int | None:
        """The first scored count from which the mean clone never falls below `score` again, if any.

        A point that was scored on a sample must clear it by that sample's error, since it may be luck.
        """
        images, size = self._reading.data.effective_images, math.prod(self._reading.result.model.shape)
        sample, held = curve_images(images, size, bool(self.first.backbones) or self.balanced), None
        for point in reversed(self.curve):
            # The last point was scored on all the images.
            unsampled = 0 if point.queries == self.queries else math.sqrt(1 - sample / images)
            if point.score - unsampled * self._reading.error(point.score, sample) < score - 1e-9:
                break
            held = point.queries
        return held

    def forecast(self, times: float = 10) -> Forecast | None:
        """The clone at `times` the queries, unless the curve is too short to tell.

        Its odds are the lead over guessing that it has, over the lead that it lacks. They go on growing as
        they did over the last tenfold, but no faster than usual. The range is from no growth to a fast one.
        """
        reading, recent = self._reading, [point for point in self.curve if 10 * point.queries >= self.queries]
        if len(recent) < 2 or reading.lead <= 0:
            return None
        queries, scores = np.transpose([point[:2] for point in recent])
        shares = np.clip((scores - reading.guessing) / reading.lead, 0.02, 0.998)
        odds, now = shares / (1 - shares), float(scores[-1])
        growth = np.clip(np.polyfit(np.log(queries), np.log(odds), 1)[0], 0, _USUAL_GROWTH)
        later = odds[-1] * times ** np.array([growth, _FAST_GROWTH])
        likely, high = (now + reading.lead * (later / (1 + later) - shares[-1])).tolist()
        if self.first.knowledge in REAL_IMAGES:  # a good backbone can mend some of the model's mistakes
            high += (1 - max(reading.reference, high)) / 2
        return Forecast(min(likely, 1), max(now - reading.error(now), 0), min(high + reading.error(now), 1))


@dataclass
class Finding:
    """A finding is the worst case for one defense, kind of knowledge and answer mode."""

    groups: list[SeedGroup] = field(compare=False)
    """The strongest comes first."""
    reading: "Reading" = field(compare=False)
    ratio: float | None = field(init=False)
    no_query: float = field(init=False)
    """The same thief's score with no query. Any thief can guess."""
    gain: float | None = field(init=False)
    """What the API adds to `no_query`. It is negative if the attack did worse than that."""

    def __post_init__(self) -> None:
        reading, self.group, run = self.reading, self.groups[0], self.groups[0].first
        self.defense, self.knowledge, self.answers = run.defense, run.knowledge, run.answers
        self.thief = self.group.knows
        """What the thief has, such as "100 real images"."""
        if (count := run.attacker_images) and run.knowledge == "field-images":
            self.thief = f"{counted(min(count, self.group.queries) or count, 'image')} of your field"
        elif count and run.knowledge == "few-images":
            self.thief = counted(count, "real image")
        self.name = self.thief + (", labels" if self.answers == "label" else "")
        """The thief and what it sees, for a table."""
        queries = self.group.queries if self.group.finished else run.budget
        self.spent = reading.priced(queries, "label-only queries" if self.answers == "label" else "queries")

        self.score, self.ratio = self.group.score, self.group.ratio
        self.inconclusive = self.ratio is None or not any(group.ok for group in self.groups)
        self.error = reading.error(self.score or 0.0)
        # Like a clone's score, what the thief's labels teach is the best attack's mean over seeds.
        taught = max(fmean(g.no_query_scores) for g in reading.groups if g.first.knowledge == run.knowledge)
        self.no_query, self.guesses = max(taught, reading.guessing), taught < reading.guessing
        self.gain = None if self.score is None else self.score - self.no_query
        gain = round(self.gain or 0, 3)
        points = f"{100 * gain:.1f} points" + (" (within error)" if gain <= self.error else "")
        self.gain_text = "an unknown amount" if self.inconclusive else points if gain > 0 else "nothing"
        is_slight = self.gain is not None and self.gain < _SLIGHT_GAIN * reading.lead
        self.needs_no_query = is_slight and not self.guesses
        """Whether the thief's own images give nearly all that the attack reached."""
        self.reach = max(self.score or 0.0, self.no_query)
        """The thief's best score, with queries or without."""
        self.grade = reading.grade(self.reach)

    def __repr__(self) -> str:
        return f"Finding({self.sentence!r})"

    @property
    def queries_needed(self) -> int | None:
        """The count from which the clone keeps 90% of `gain`. None if the gain may be sampling error."""
        if self.inconclusive or self.gain is None or self.gain <= self.error:
            return None
        return self.group.queries_to_hold(self.no_query + MOST_OF_THE_GAIN * self.gain)

    @property
    def forecast(self) -> Forecast | None:
        """The clone at ten times the queries, if its curve can tell."""
        return None if self.inconclusive else self.group.forecast()

    @property
    def sentence(self) -> str:
        """What the thief has, spends and gets."""
        opening = "With" if self.defense == UNDEFENDED else f"Against {self.defense}, with"
        opening += f" {self.thief} and {self.spent},"
        if self.ratio is None:
            cause = "your model itself got no image right" if self.group.finished else "every run failed"
            return f"{opening} the audit is inconclusive: {cause}."
        reading, share = self.reading, format_ratio(self.ratio)
        if reading.data.labelled:
            clone = f"clone reaches {share} of your model's {reading.measure}"
        else:
            clone = f"clone agrees with your model on {share} of {reading.fidelity_is_over}"
        if self.inconclusive:
            return f"{opening} the audit is inconclusive: the best {clone}, but no attack ran as it should."
        return f"{opening} a {clone}."


class Reading:
    """A reading works out once what the verdict, the advice and the report take from a result."""

    def __init__(self, result: Result) -> None:
        self.result, self.data, self.settings = result, result.data, result.settings
        self.typed, data = result.invocation or Invocation(), result.data
        self.knows = HOLDINGS | ({"similar-data": "unrelated photos"} if result.model.takes_photos else {})
        self.reference = self.score(result.targets[0])
        """The undefended model's score."""
        self.measure, self.fidelity_is_over = "accuracy" if data.labelled else "fidelity", "the images"
        """The name of the score that the findings go by."""
        self.guessing = data.guessing or 1 / result.model.classes
        """The score of always naming the commonest class."""
        self.rarest = None
        """The class with the fewest evaluation images, if they are uneven."""
        if data.balanced:
            present = [size for size in data.class_sizes if size]
            self.measure, self.fidelity_is_over = f"balanced {self.measure}", "an average class's images"
            self.guessing, self.rarest = 1 / len(present), data.class_sizes.index(min(present))
        self.lead = self.reference - self.guessing
        """How far the model is above guessing, which is all that there is to steal."""

        self.groups = self.gather(result.runs)
        self.attacked = grouped(self.groups, lambda group: group.first.defense)
        self.is_comparison = UNDEFENDED in self.attacked and len(self.attacked) > 1
        kinds = grouped(self.groups, lambda group: (group.first.defense, group.knows, group.sees))
        self.findings = [Finding(alike, self) for alike in kinds.values()]
        self.audited = [f for f in self.findings if f.defense == UNDEFENDED or not self.is_comparison]
        """The findings on the model as it was given. In a comparison, that is the undefended one."""
        self.thieves = [best_of(alike) for alike in grouped(self.audited, lambda f: f.knowledge).values()]
        """Of those, the best of each kind of thief, whatever its answer mode."""
        self.worst = self._foremost()

        ran = [run.knowledge for run in result.runs]
        self.tried = set(ran or self.settings.get("planned_thieves", KNOWLEDGE))
        before = {run.knowledge for run in result.baseline.runs} if result.baseline else set()
        self.lost = [kind for kind in KNOWLEDGE if kind in before and kind not in self.tried]
        """The kinds of thief that the baseline tried, and this audit or its plan does not."""

    def score(self, scored: Point | TargetResult) -> float:
        return score_of(scored, self.data.balanced)

    def error(self, score: float, sample: int | None = None) -> float:
        """Half the width of a score's 95% Agresti-Coull interval, which does not vanish at 0 or 1."""
        images = sample or self.data.effective_images
        share = (score * images + 2) / (images + 4)
        return 1.96 * math.sqrt(share * (1 - share) / (images + 4))

    def grade(self, score: float) -> Grade:
        """Where guessing scores high, a high share of the model's score does not make a clone."""
        kept = (score - self.guessing) / self.lead if self.lead > 0 else 0
        beyond_luck = score - self.guessing > self.error(score)
        if beyond_luck and kept >= _USABLE_LEAD and score >= _UNSTOPPED * self.reference - 1e-9:
            return Grade.USABLE
        return Grade.PARTIAL if kept >= PARTIAL_LEAD else Grade.WEAK

    def gather(self, runs: Sequence[RunResult]) -> list[SeedGroup]:
        """In the order of the targets, the knowledge and the answer mode, and then from the strongest."""
        defenses = [target.defense for target in self.result.targets] + [run.defense for run in runs]

        def place(group: SeedGroup) -> tuple[float, ...]:
            run = group.first
            kind = defenses.index(run.defense), KNOWLEDGE.index(run.knowledge), run.answers == "label"
            return *kind, not group.finished, -(group.score or 0), group.queries

        repeats = grouped(runs, lambda run: (run.method, run.defense, run.answers, run.treatment))
        return sorted((SeedGroup(same, self) for same in repeats.values()), key=place)

    def against(self, defense: str, *, real_images: bool) -> list[SeedGroup]:
        """The attacks on one target by the thieves with real images, or by those without."""
        on_it = self.attacked.get(defense, [])
        return [group for group in on_it if (group.first.knowledge in REAL_IMAGES) == real_images]

    def _foremost(self) -> Finding | None:
        """The thief who matters most is the one to whom the API gives the best clone.

        Of those that only sampling error tells apart, it is the one who needs least, and so is the likeliest.
        """
        scored = [finding for finding in self.thieves if finding.ratio is not None]
        grade = max((finding.grade for finding in scored), default=None)
        alike = [finding for finding in scored if finding.grade is grade]
        taught = [finding for finding in alike if not finding.needs_no_query] or alike
        best = max((finding.reach for finding in taught), default=0.0)
        return next((finding for finding in taught if finding.reach >= best - finding.error), None)

    def money(self, count: int, labels: bool = False) -> str | None:
        """What so many queries cost at --price, if one was given, or else so many `labels`."""
        price, currency = self.settings.get("price"), self.settings.get("currency")
        if labels:
            price, own = split_price(self.settings.get("label_price") or DEFAULT_LABEL_PRICE)
            currency = own or currency
        if price is None:
            return None
        amount = price * count / 1000
        if 0 < amount < 0.01:
            figure = f"{amount:.{1 - math.floor(math.log10(amount))}f}".rstrip("0")
        else:
            figure = f"{amount:,.{0 if amount >= 100 else 2}f}"
        return f"{figure} {currency}" if currency and currency[-1].isalpha() else f"{currency or ''}{figure}"

    def priced(self, queries: int, noun: str = "queries") -> str:
        """A count of queries, with their cost if that is known."""
        cost, word = self.money(queries), "" if self.settings.get("currency") else "costing "
        return f"{queries:,} {noun}" + (f" ({word}{cost})" if cost else "")


def findings(result: Result) -> list[Finding]:
    """List a result's findings in the order of its targets, then from the least knowledge to the most."""
    return Reading(result).findings


def best_of(found: Iterable[Finding]) -> Finding:
    """Return the finding that gets furthest. Of equals, the better clone, then the thief who has least."""
    return max(found, key=lambda finding: (finding.ratio is not None, finding.reach, finding.ratio or 0))


def strongest(candidates: Iterable[SeedGroup]) -> SeedGroup | None:
    """Return the group with the best clone, or None if every run failed."""
    finished = [group for group in candidates if group.finished]
    return max(finished, key=lambda group: (group.score, -group.queries), default=None)


def score_of(scored: RunResult | Point | TargetResult, balanced: bool = False) -> float:
    """Return the accuracy or, on unlabelled data, the fidelity."""
    if scored.accuracy is None:
        return (scored.balanced_fidelity if balanced else scored.fidelity) or 0.0
    return (scored.balanced_accuracy if balanced else scored.accuracy) or 0.0


def curve_images(test_images: int, image_size: int, use_all: bool) -> int:
    """Count the images that a curve is drawn on. A head is cheap to score, and a rare class needs all."""
    usual = max(200, min(_CURVE_IMAGES, _CURVE_IMAGES * 3 * 32 * 32 // image_size))
    return test_images if use_all else min(test_images, usual)


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Gather the items that have the same key, in the order in which they come."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
