"""What a result means: the worst case for each kind of thief, and how much of it came from the API."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple, get_args

from cloneward.errors import counted
from cloneward.evaluation.seed_groups import (
    UNDEFENDED,
    Forecast,
    Grade,
    SeedGroup,
    format_ratio,
    groups,
    is_comparison,
    sampling_error,
    strongest,
)
from cloneward.options.commands import DEFAULT_LABEL_PRICE, Thief, split_price

if TYPE_CHECKING:
    from cloneward.evaluation.result import Result

KNOWLEDGE: tuple[str, ...] = get_args(Thief)
ANSWERS = ("probabilities", "label")
MOST_OF_THE_GAIN = 0.9
_SLIGHT_GAIN = 0.1
"""Of the model's lead over guessing."""


class Limit(NamedTuple):
    """A limit is the score that --fail-above or --fail-gain allows a thief, beside the best that it got."""

    option: str
    finding: Finding
    reached: float
    allowed: float

    @property
    def excess(self) -> float:
        return round(self.reached - self.allowed, 9)


@dataclass(frozen=True)
class Finding:
    """A finding is the worst case for one defense, kind of knowledge and answer mode."""

    defense: str
    knowledge: str
    answers: str
    groups: tuple[SeedGroup, ...]
    result: Result
    own_labels: float | None
    """What this thief's labelled images teach with no query, if it has any."""

    def __repr__(self) -> str:
        return f"Finding({self.sentence!r})"

    @property
    def group(self) -> SeedGroup | None:
        """The strongest, or None if every run failed."""
        return strongest(self.groups)

    @property
    def ratio(self) -> float | None:
        return self.group.ratio if self.group else None

    @property
    def inconclusive(self) -> bool:
        return self.ratio is None or not any(group.ok for group in self.groups)

    @property
    def thief(self) -> str:
        """What the thief has, such as "100 real images"."""
        group = self.group or self.groups[0]
        count = group.first.attacker_images
        if count and self.knowledge == "field-images":
            return f"{counted(min(count, group.queries) or count, 'image')} of your field"
        return counted(count, "real image") if count and self.knowledge == "few-images" else group.knows

    @property
    def name(self) -> str:
        """The thief and what it sees, for a table."""
        return self.thief + (", labels" if self.answers == "label" else "")

    @property
    def score(self) -> float | None:
        return self.group.score if self.group else None

    @property
    def no_query(self) -> float:
        """The same thief's score with no query. Any thief can guess."""
        return max(self.own_labels or 0.0, self.groups[0].guessing)

    @property
    def guesses(self) -> bool:
        """Whether `no_query` is only guessing."""
        return self.no_query != self.own_labels

    @property
    def gain(self) -> float | None:
        """What the API adds to `no_query`. It is negative if the attack did worse than that."""
        return None if self.score is None else self.score - self.no_query

    @property
    def error(self) -> float:
        """How far off the clone's score may be, given the number of test images."""
        return sampling_error(self.score or 0.0, self.result.data.effective_images)

    @property
    def reach(self) -> float:
        """The thief's best score, with queries or without."""
        return max(self.score or 0.0, self.no_query)

    @property
    def grade(self) -> Grade:
        return self.groups[0].grade(self.reach)

    @property
    def needs_no_query(self) -> bool:
        """Whether the thief's own images give nearly all that the attack reached."""
        return not self.guesses and self.gain is not None and self.gain < _SLIGHT_GAIN * self.groups[0].lead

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
    def sentence(self) -> str:
        """What the thief has, spends and gets."""
        queries = self.group.queries if self.group else self.groups[0].first.budget
        spent = priced(self.result, queries, "label-only queries" if self.answers == "label" else "queries")
        opening = "With" if self.defense == UNDEFENDED else f"Against {self.defense}, with"
        opening += f" {self.thief} and {spent},"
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


def findings(result: Result) -> list[Finding]:
    """List a result's findings in the order of its targets, then from the least knowledge to the most."""
    kinds: dict[tuple[str, str, str], list[SeedGroup]] = defaultdict(list)
    everyone = groups(result)
    for group in everyone:
        kinds[group.first.defense, group.first.knowledge, group.first.answers].append(group)
    defenses = [target.defense for target in result.targets] + [run.defense for run in result.runs]
    order = sorted(
        kinds, key=lambda kind: (defenses.index(kind[0]), KNOWLEDGE.index(kind[1]), ANSWERS.index(kind[2]))
    )
    return [Finding(*kind, tuple(kinds[kind]), result, _own_labels(everyone, kind[1])) for kind in order]


def _own_labels(everyone: Iterable[SeedGroup], knowledge: str) -> float | None:
    """The best that any attack got from the images alone. Like a clone's score, it is a mean over seeds."""
    tried = (group.no_query_scores for group in everyone if group.first.knowledge == knowledge)
    return max((fmean(scores) for scores in tried if scores), default=None)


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
    cost = money(result, queries)
    if cost is None:
        return f"{queries:,} {noun}"
    return f"{queries:,} {noun} ({cost if result.settings.get('currency') else f'costing {cost}'})"
