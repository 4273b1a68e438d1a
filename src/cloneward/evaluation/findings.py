"""What a result means: the worst case for each kind of attacker, and the defense to choose.

An audit gives a lower bound on the risk. So a collapsed run's score counts, since some clone did
reach it, and a failed run has no score at all.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np

from cloneward.evaluation.result import Point, Result, RunResult, TargetResult

UNDEFENDED = "none"
KNOWLEDGE = ("no-data", "similar-data", "few-images")
ANSWERS = ("probabilities", "label")
SHARES = (0.8, 0.9, 0.95)
UNSTOPPED = 0.8
"""A clone with this share of the model's score has plainly not been stopped."""
LEAST_GAIN = 0.05
"""A defense helps if it takes at least this share of the model's score from the best clone."""


def score_of(scored: RunResult | Point | TargetResult) -> float | None:
    """Accuracy or, on unlabelled data, fidelity."""
    return scored.fidelity if scored.accuracy is None else scored.accuracy


def spread_of(values: list[float]) -> float | None:
    return stdev(values) if len(values) > 1 else None


def format_ratio(ratio: float) -> str:
    """Whole percent, except where that would turn a near miss into 100%."""
    return f"{min(ratio, 0.999):.1%}" if 0.995 <= ratio < 1 else f"{ratio:.0%}"


class CurvePoint(NamedTuple):
    queries: int
    score: float
    spread: float | None


@dataclass(frozen=True)
class Group:
    """Repeats: runs that differ in their seed alone."""

    runs: tuple[RunResult, ...]
    reference: float
    """The undefended model's score."""

    @property
    def first(self) -> RunResult:
        """Stands for all in what they share, such as the attack and the defense."""
        return self.runs[0]

    @property
    def finished(self) -> list[RunResult]:
        return [run for run in self.runs if run.status != "failed" and score_of(run) is not None]

    @property
    def ok(self) -> bool:
        return any(run.status == "ok" for run in self.finished)

    @property
    def scores(self) -> list[float]:
        return [score for run in self.finished if (score := score_of(run)) is not None]

    @property
    def score(self) -> float | None:
        return fmean(self.scores) if self.finished else None

    @property
    def spread(self) -> float | None:
        """The standard deviation over seeds, if there are several."""
        return spread_of(self.scores)

    @property
    def ratio(self) -> float | None:
        return self.score / self.reference if self.score is not None and self.reference else None

    @property
    def queries(self) -> int:
        return max(run.queries for run in self.finished or self.runs)

    @property
    def curve(self) -> list[CurvePoint]:
        """The mean over seeds. They may be scored at different counts, so the sparsest sets the grid."""
        curves = [
            {point.queries: score_of(point) or 0.0 for point in run.curve} | {run.queries: final}
            for run, final in zip(self.finished, self.scores, strict=True)
        ]
        if not curves:
            return []
        start = max(min(curve) for curve in curves)
        grid = sorted({at for at in min(curves, key=len) if at >= start} | {self.queries})
        rows = [np.interp(grid, *np.transpose(sorted(curve.items()))).tolist() for curve in curves]
        return [
            CurvePoint(at, fmean(scores), spread_of(scores)) for at, *scores in zip(grid, *rows, strict=True)
        ]


def groups(result: Result) -> list[Group]:
    repeats = defaultdict(list)
    for run in result.runs:
        repeats[run.variant, run.defense, run.answers, run.treatment, run.clone, run.budget].append(run)
    reference = score_of(result.targets[0]) or 0.0
    return [Group(tuple(runs), reference) for runs in repeats.values()]


def strongest(candidates: Iterable[Group]) -> Group | None:
    finished = [group for group in candidates if group.finished]
    return max(finished, key=lambda group: (group.score, -group.queries), default=None)


def queries_needed(group: Group, share: float) -> int | None:
    """The first scored count at which the mean clone has `share` of the model's score, if any."""
    if not group.reference:
        return None
    goal = share * group.reference - 1e-9
    return next((point.queries for point in group.curve if point.score >= goal), None)


@dataclass(frozen=True)
class Finding:
    """The worst case for one defense, kind of knowledge and answer mode."""

    defense: str
    knowledge: str
    answers: str
    groups: tuple[Group, ...]
    labelled: bool

    @property
    def group(self) -> Group | None:
        """The strongest, or None if every run failed."""
        return strongest(self.groups)

    @property
    def ratio(self) -> float | None:
        return self.group.ratio if self.group else None

    @property
    def inconclusive(self) -> bool:
        return self.ratio is None or not any(group.ok for group in self.groups)

    @property
    def sentence(self) -> str:
        group = self.group or self.groups[0]
        queries = group.queries if self.group else group.first.budget
        count = f"{group.first.attacker_images:,}" if group.first.attacker_images else "some"
        means = {"no-data": "no data", "similar-data": "similar data", "few-images": f"{count} real images"}
        opening = "With" if self.defense == UNDEFENDED else f"Against {self.defense}, with"
        kind = "label-only queries" if self.answers == "label" else "queries"
        return f"{opening} {means[self.knowledge]} and {queries:,} {kind}, {self._outcome}."

    @property
    def _outcome(self) -> str:
        if self.group is None:
            return "the audit is inconclusive: every run failed"
        if self.ratio is None:
            return "the audit is inconclusive: your model itself got no image right"
        share = format_ratio(self.ratio)
        reached = (
            f"reaches {share} of your model's accuracy"
            if self.labelled
            else f"agrees with your model on {share} of the images"
        )
        if self.inconclusive:
            return f"the audit is inconclusive: the best clone {reached}, but no attack ran as it should"
        return f"a clone {reached}"


def findings(result: Result) -> list[Finding]:
    """In the order of the targets, then from the least knowledge to the most."""
    kinds: dict[tuple[str, str, str], list[Group]] = defaultdict(list)
    for group in groups(result):
        kinds[group.first.defense, group.first.knowledge, group.first.answers].append(group)
    defenses = [target.defense for target in result.targets] + [run.defense for run in result.runs]
    order = sorted(
        kinds, key=lambda kind: (defenses.index(kind[0]), KNOWLEDGE.index(kind[1]), ANSWERS.index(kind[2]))
    )
    return [Finding(*kind, tuple(kinds[kind]), result.data.labelled) for kind in order]


def worst_ratio(result: Result) -> float | None:
    """The best single clone's score over the model's, or None if there is none to divide."""
    ratios = [
        score / group.reference for group in groups(result) if group.reference for score in group.scores
    ]
    return max(ratios, default=None)


def is_inconclusive(result: Result) -> bool:
    """Whether a low `worst_ratio` may only mean that the audit itself went wrong."""
    return (
        not result.runs
        or any(finding.inconclusive for finding in findings(result))
        or any(run.status == "failed" for run in result.runs)
        or any(check.id == "target-near-chance" for check in result.checks)
    )


def is_comparison(result: Result) -> bool:
    """Whether the model was attacked both bare and defended."""
    attacked = {run.defense for run in result.runs}
    return UNDEFENDED in attacked and len(attacked) > 1


@dataclass(frozen=True)
class Standing:
    """How one defense fared, and what it costs."""

    target: TargetResult
    cost: float
    """The score that honest users lose."""
    within_limit: bool
    outsiders: tuple[Group, ...]
    """Attackers with none of the owner's images."""
    insiders: tuple[Group, ...]
    """Attackers with a few of them."""

    @property
    def outsider(self) -> Group | None:
        return strongest(self.outsiders)

    @property
    def insider(self) -> Group | None:
        return strongest(self.insiders)


def standings(result: Result) -> list[Standing]:
    """One for each target, the undefended model first."""
    everyone = groups(result)
    reference = score_of(result.targets[0]) or 0.0
    limit = result.settings.get("max_accuracy_drop")
    listed = []
    for target in result.targets:
        cost = reference - (score_of(target) or 0.0)
        within = target.within_limit
        if within is None:
            within = limit is None or 100 * cost <= limit + 1e-6
        against = [group for group in everyone if group.first.defense == target.defense]
        outsiders = tuple(group for group in against if group.first.knowledge != "few-images")
        insiders = tuple(group for group in against if group.first.knowledge == "few-images")
        listed.append(Standing(target, cost, within, outsiders, insiders))
    return listed


@dataclass(frozen=True)
class Recommendation:
    defense: str | None
    """None if nothing helps."""
    sentence: str
    caveats: tuple[str, ...] = ()


def recommend(result: Result) -> Recommendation | None:
    """The affordable defense that holds its best outsider lowest. None unless this is a comparison."""
    if not is_comparison(result):
        return None
    bare, *defended = standings(result)
    before = _held_to(bare)
    if before is None:
        reason = "no attack without real images gave a score on the undefended model"
        return Recommendation(None, f"No defense is recommended: {reason}.")

    # A defense must not win because its best attacker crashed.
    unproven = [standing for standing in defended if _held_to(standing) is None or _lost(standing, bare)]
    ranked = sorted(
        (held, standing.cost, index)
        for index, standing in enumerate(defended)
        if (held := _held_to(standing)) is not None and standing not in unproven
    )
    helping = [(held, defended[index]) for held, _, index in ranked if held <= before - LEAST_GAIN]
    after, best = next((pair for pair in helping if pair[1].within_limit), (before, None))

    caveats = _caveats(best, bare) if best else []
    if dearer := [standing for held, standing in helping if held < after]:
        caveats.append(f"Stronger, but over the accuracy limit: {_names(dearer)}.")
    if unproven:
        caveats.append(f"Not judged, because attacks on them failed or did not run: {_names(unproven)}.")
    if best is None:
        sentence = (
            f"No defense is recommended: none within the accuracy limit lowers the best clone by "
            f"{100 * LEAST_GAIN:.0f} points from its {format_ratio(before)} of your model's score."
        )
        return Recommendation(None, sentence, tuple(caveats))
    cost = f"{100 * best.cost:.2f} points" if best.cost >= 5e-5 else "nothing"
    reach = "of your model's accuracy" if result.data.labelled else "agreement with your model"
    sentence = (
        f"Use {best.target.defense}: it takes the best attacker without real images from "
        f"{format_ratio(before)} to {format_ratio(after)} {reach}, and costs honest users {cost} "
        "on clean images."
    )
    return Recommendation(best.target.defense, sentence, tuple(caveats))


def _held_to(standing: Standing) -> float | None:
    return standing.outsider.ratio if standing.outsider else None


def _lost(standing: Standing, bare: Standing) -> bool:
    """Whether an attack failed here that is not simply broken everywhere."""
    broken = {group.first.variant for group in bare.outsiders if not group.finished}
    return any(not group.finished and group.first.variant not in broken for group in standing.outsiders)


def _names(listed: list[Standing]) -> str:
    return ", ".join(standing.target.defense for standing in listed)


def _caveats(best: Standing, bare: Standing) -> list[str]:
    caveats = []
    if (_held_to(best) or 0) >= UNSTOPPED:
        caveats.append("That is still a usable clone: this defense hinders cloning and does not stop it.")
    if best.insider is None or best.insider.ratio is None:
        caveats.append("It was not tested against an attacker with a few real images. Assume that one wins.")
    else:
        ratio = format_ratio(best.insider.ratio)
        caveats.append(f"An attacker with a few real images still reaches {ratio} of your model's score.")
    if not any(group.ok for group in best.outsiders):
        caveats.append("Every attack on it collapsed, so one tuned for it may do much better.")
    if not any(group.first.defense_aware or group.first.treatment != "none" for group in best.outsiders):
        caveats.append("No attacker in this comparison adapted to it.")
    before = bare.target.shifted_accuracy
    losses = {
        kind: before[kind] - after for kind, after in best.target.shifted_accuracy.items() if kind in before
    }
    if losses and (worst := max(losses.values())) > 0.02:
        kind = max(losses, key=losses.__getitem__)
        caveats.append(f"On shifted images it costs honest users up to {100 * worst:.1f} points ({kind}).")
    if best.outsider and best.outsider.spread is None:
        caveats.append("This rests on one seed. Add --repeats 3 to see the spread.")
    return caveats
