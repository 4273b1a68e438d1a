"""What a result means: the worst case for each kind of thief, and the defense that holds it lowest."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

from cloneward.errors import counted
from cloneward.evaluation.seed_groups import (
    UNDEFENDED,
    Forecast,
    Grade,
    SeedGroup,
    against,
    format_ratio,
    groups,
    honest_score,
    is_comparison,
    method_of,
    sampling_error,
    shifted_scores,
    strongest,
    telling_shifts,
)
from cloneward.options.commands import DEFAULT_LABEL_PRICE, Thief, split_price

if TYPE_CHECKING:
    from cloneward.evaluation.result import Result, TargetResult

KNOWLEDGE: tuple[Thief, ...] = get_args(Thief)
ANSWERS: tuple[Literal["probabilities", "label"], ...] = ("probabilities", "label")
MOST_OF_THE_GAIN = 0.9
_SLIGHT_GAIN = 0.1
"""Of the model's lead over guessing."""
_LEAST_GAIN = 0.05
"""A defense helps if it takes at least this share of the model's score from the best clone."""


class Limit(NamedTuple):
    """A limit is the score that --fail-above or --fail-gain allows a thief, beside the best that it got."""

    option: str
    finding: Finding
    reached: float
    allowed: float

    @property
    def excess(self) -> float:
        return round(self.reached - self.allowed, 9)


@dataclass
class Finding:
    """A finding is the worst case for one defense, kind of knowledge and answer mode."""

    groups: tuple[SeedGroup, ...]
    result: Result
    own_labels: float | None
    """What this thief's labelled images teach with no query, if it has any."""
    ratio: float | None = field(init=False)
    no_query: float = field(init=False)
    """The same thief's score with no query. Any thief can guess."""
    gain: float | None = field(init=False)
    """What the API adds to `no_query`. It is negative if the attack did worse than that."""

    def __post_init__(self) -> None:
        self.group = strongest(self.groups)
        """None if every run failed."""
        shown = self.group or self.groups[0]
        run = shown.first
        self.defense, self.knowledge, self.answers = run.defense, run.knowledge, run.answers
        self.thief = _thief(shown)
        self.name = self.thief + (", labels" if self.answers == "label" else "")
        """The thief and what it sees, for a table."""

        self.score, self.ratio = shown.score, shown.ratio
        self.inconclusive = self.ratio is None or not any(group.ok for group in self.groups)
        self.error = sampling_error(self.score or 0.0, shown.test_images)
        self.no_query = max(self.own_labels or 0.0, shown.guessing)
        self.guesses = self.no_query != self.own_labels
        self.gain = None if self.score is None else self.score - self.no_query
        is_slight = self.gain is not None and self.gain < _SLIGHT_GAIN * shown.lead
        self.needs_no_query = is_slight and not self.guesses
        """Whether the thief's own images give nearly all that the attack reached."""
        self.reach = max(self.score or 0.0, self.no_query)
        """The thief's best score, with queries or without."""
        self.grade = shown.grade(self.reach)

    def __repr__(self) -> str:
        return f"Finding({self.sentence!r})"

    @property
    def queries_needed(self) -> int | None:
        """The count from which the clone keeps 90% of `gain`. None if the gain may be sampling error."""
        if self.inconclusive or self.group is None or self.gain is None or self.gain <= self.error:
            return None
        return self.group.queries_to_hold(self.no_query + MOST_OF_THE_GAIN * self.gain)

    @property
    def forecast(self) -> Forecast | None:
        """The clone at ten times the queries, if its curve can tell."""
        return None if self.inconclusive or self.group is None else self.group.forecast()

    @property
    def limits(self) -> list[Limit]:
        """The limits that cover this thief. They are held against its best single clone, not a mean."""
        settings, reference = self.result.settings, self.groups[0].reference
        scores = [score for group in self.groups for score in group.scores]
        if not scores or not reference or self.knowledge not in (settings.get("fail_for") or KNOWLEDGE):
            return []
        limits = []
        if (share := settings.get("fail_above")) is not None:
            # A thief whom the answers mislead would keep the clone that its own images gave.
            alone = [score for group in self.groups for score in group.no_query_scores]
            limits.append(Limit("fail_above", self, max(scores + alone), share * reference))
        if (points := settings.get("fail_gain")) is not None:
            limits.append(Limit("fail_gain", self, max(scores), self.no_query + points / 100))
        return limits

    @property
    def gain_text(self) -> str:
        """The gain in words, such as "3.5 points"."""
        if self.inconclusive:
            return "an unknown amount"
        if (gain := round(self.gain or 0, 3)) <= 0:
            return "nothing"
        return f"{100 * gain:.1f} points" + (" (within error)" if gain <= self.error else "")

    @property
    def spent(self) -> str:
        """The thief's queries in words, with any price."""
        queries = self.group.queries if self.group else self.groups[0].first.budget
        return priced(self.result, queries, "label-only queries" if self.answers == "label" else "queries")

    @property
    def sentence(self) -> str:
        """What the thief has, spends and gets."""
        opening = "With" if self.defense == UNDEFENDED else f"Against {self.defense}, with"
        opening += f" {self.thief} and {self.spent},"
        if self.ratio is None:
            cause = "your model itself got no image right" if self.group else "every run failed"
            return f"{opening} the audit is inconclusive: {cause}."
        data, share = self.result.data, format_ratio(self.ratio)
        if data.labelled:
            clone = f"clone reaches {share} of your model's {data.measure}"
        else:
            clone = f"clone agrees with your model on {share} of {data.fidelity_is_over}"
        if self.inconclusive:
            return f"{opening} the audit is inconclusive: the best {clone}, but no attack ran as it should."
        return f"{opening} a {clone}."


def _thief(group: SeedGroup) -> str:
    """What the thief has, such as "100 real images"."""
    count, knowledge = group.first.attacker_images, group.first.knowledge
    if count and knowledge == "field-images":
        return f"{counted(min(count, group.queries) or count, 'image')} of your field"
    return counted(count, "real image") if count and knowledge == "few-images" else group.knows


def findings(result: Result) -> list[Finding]:
    """List a result's findings in the order of its targets, then from the least knowledge to the most."""
    defenses = [target.defense for target in result.targets] + [run.defense for run in result.runs]
    kinds, own_labels = defaultdict(list), defaultdict(list)
    for group in groups(result):
        run = group.first
        place = defenses.index(run.defense), KNOWLEDGE.index(run.knowledge), ANSWERS.index(run.answers)
        kinds[place].append(group)
        if group.no_query_scores:  # like a clone's score, this is the best attack's mean over seeds
            own_labels[run.knowledge].append(fmean(group.no_query_scores))
    return [
        Finding(tuple(alike), result, max(own_labels[alike[0].first.knowledge], default=None))
        for _, alike in sorted(kinds.items())
    ]


def audited(result: Result) -> list[Finding]:
    """List the findings on the model as it was given. In a comparison, that is the undefended one."""
    comparison = is_comparison(result)
    return [finding for finding in findings(result) if not comparison or finding.defense == UNDEFENDED]


def lost_thieves(result: Result) -> list[str]:
    """List the kinds of thief that the baseline tried, and this audit or its plan does not."""
    before = {run.knowledge for run in result.baseline.runs} if result.baseline else set()
    now = result.settings.get("planned_thieves") or [run.knowledge for run in result.runs]
    return [kind for kind in KNOWLEDGE if kind in before and kind not in now]


def best_of(found: Iterable[Finding]) -> Finding | None:
    """Return the finding that gets furthest. Of equals, the better clone, then the thief who has least."""
    scored = [finding for finding in found if finding.ratio is not None]
    return max(scored, key=lambda finding: (finding.reach, finding.score), default=None)


def by_thief(found: Iterable[Finding]) -> list[Finding]:
    """Return the best finding of each kind of thief, whatever its answer mode."""
    kinds = defaultdict(list)
    for finding in found:
        kinds[finding.knowledge].append(finding)
    return [best_of(alike) or alike[0] for alike in kinds.values()]


def foremost(thieves: list[Finding]) -> Finding | None:
    """Return the thief who matters most: the one to whom the API gives the best clone.

    Of those that only sampling error tells apart, it is the one who needs least, and so is the likeliest.
    """
    scored = [finding for finding in thieves if finding.ratio is not None]
    grade = max((finding.grade for finding in scored), default=None)
    alike = [finding for finding in scored if finding.grade is grade]
    taught = [finding for finding in alike if not finding.needs_no_query] or alike
    best = max((finding.reach for finding in taught), default=0.0)
    return next((finding for finding in taught if finding.reach >= best - finding.error), None)


class Recommendation(NamedTuple):
    """A comparison recommends one defense, or None if nothing helps."""

    defense: str | None
    sentence: str
    caveats: tuple[str, ...] = ()


def recommend(result: Result) -> Recommendation | None:
    """In a comparison, choose the affordable defense that holds thieves without real images lowest."""
    if not is_comparison(result):
        return None
    plain = against(result, UNDEFENDED, real_images=False)
    if (unhindered := strongest(plain)) is None or (before := unhindered.ratio) is None:
        reason = "no attack without real images gave a score on the undefended model"
        return Recommendation(None, f"No defense is recommended: {reason}.")

    # A defense must not win because its best thief crashed, unless that attack is broken everywhere.
    broken = {method_of(group.first) for group in plain if not group.finished}
    helping, unproven = [], []
    for target in result.targets[1:]:
        tried = against(result, target.defense, real_images=False)
        clone = strongest(tried)
        if clone is None or not all(group.finished or method_of(group.first) in broken for group in tried):
            unproven.append(target.defense)
        elif clone.ratio is not None and clone.ratio <= before - _LEAST_GAIN:
            helping.append((clone.ratio, target, clone))
    helping.sort(key=lambda each: (each[0], -honest_score(result, each[1])))
    affordable = (each for each in helping if each[1].within_limit is not False)
    after, best, clone = next(affordable, (before, None, unhindered))

    caveats = list(_drawbacks(result, best, clone)) if best else []
    if dearer := [target.defense for ratio, target, _ in helping if ratio < after]:
        caveats.append(f"Stronger, but over the accuracy limit: {', '.join(dearer)}.")
    if unproven:
        caveats.append(f"Not judged, because attacks on them failed or did not run: {', '.join(unproven)}.")
    if best is None:
        sentence = (
            f"No defense is recommended: none within the accuracy limit lowers the best clone by "
            f"{100 * _LEAST_GAIN:.0f} points from its {format_ratio(before)} of your model's score."
        )
        return Recommendation(None, sentence, tuple(caveats))
    lost = honest_score(result) - honest_score(result, best)
    cost = f"{100 * lost:.2f} points" if lost >= 5e-5 else "nothing"
    reach = f"of your model's {result.data.measure}" if result.data.labelled else "agreement with your model"
    sentence = (
        f"Use {best.defense}: it takes the best thief without real images from {format_ratio(before)} to "
        f"{format_ratio(after)} {reach}, and costs honest users {cost} on clean images."
    )
    return Recommendation(best.defense, sentence, tuple(caveats))


def _drawbacks(result: Result, best: TargetResult, clone: SeedGroup) -> Iterator[str]:
    if clone.grade(clone.score) is Grade.USABLE:
        yield "That is still a usable clone: this defense hinders cloning and does not stop it."
    before, after = (shifted_scores(t, result.data.balanced) for t in (result.targets[0], best))
    losses = [(before[k] - after[k], k) for k in telling_shifts(result.targets[0]) if k in after]
    worst, kind = max(losses, default=(0, ""))
    if worst > 0.02:
        yield f"On shifted images it costs honest users up to {100 * worst:.1f} points ({kind})."


def money(result: Result, count: int, labels: bool = False) -> str | None:
    """Write what so many queries cost at --price, if one was given, or else so many `labels`."""
    price, currency = result.settings.get("price"), result.settings.get("currency")
    if labels:
        price, own = split_price(result.settings.get("label_price") or DEFAULT_LABEL_PRICE)
        currency = own or currency
    if price is None:
        return None
    amount = price * count / 1000
    if 0 < amount < 0.01:
        figure = f"{amount:.{1 - math.floor(math.log10(amount))}f}".rstrip("0")
    else:
        figure = f"{amount:,.{0 if amount >= 100 else 2}f}"
    if not currency:
        return figure
    return f"{figure} {currency}" if currency[-1].isalpha() else f"{currency}{figure}"


def priced(result: Result, queries: int, noun: str = "queries") -> str:
    """Write a count of queries, with their cost if that is known."""
    cost, word = money(result, queries), "" if result.settings.get("currency") else "costing "
    return f"{queries:,} {noun}" + (f" ({word}{cost})" if cost else "")
