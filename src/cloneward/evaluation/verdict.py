"""The three sentences that a report opens with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from cloneward.evaluation.advice import next_steps
from cloneward.evaluation.doubts import NEAR_CHANCE, doubts, obstacles
from cloneward.evaluation.findings import Finding, audited, by_thief, foremost, lost_thieves, money, priced
from cloneward.evaluation.seed_groups import UNDEFENDED, Grade, holdings, is_comparison
from cloneward.evaluation.wording import in_words, percent, plain

if TYPE_CHECKING:
    from cloneward.evaluation.result import Result

LOWER_BOUND = "This is a lower bound: another attack, or more queries, may do better."

Tone = Literal["high", "lower", "unknown"]


@dataclass(frozen=True)
class Verdict:
    """A verdict says what the API adds to each thief, which thief matters most, and what to do next."""

    headline: str
    """The first sentence. Its conclusion stands before the colon."""
    tone: Tone
    paragraphs: tuple[str, ...]
    """The other two sentences. An interim verdict has none."""
    doubts: tuple[str, ...] = ()
    """Why the risk may be higher than it says."""
    commands: tuple[str, ...] = ()
    """What to run for the last sentence."""

    @classmethod
    def of(cls, result: Result) -> Verdict:
        thieves = by_thief(audited(result))
        worst = foremost(thieves)
        if result.is_interim:
            return cls(_so_far(result, thieves, worst), "unknown", ())
        step, reasons = next_steps(result)[0], tuple(doubt.reason for doubt in doubts(result))
        if worst is None or _is_near_chance(result):
            headline = f"The audit is inconclusive: {_why_no_figure(result)}."
            second = "It shows nothing about any thief, and the risk may be high."
            return cls(headline, "unknown", (second, step.text), reasons, step.commands)
        conclusion, tone = _conclusion(result, worst)
        headline = f"{conclusion}: {_gains(result, thieves)}."
        return cls(headline, tone, (_who_matters(worst), step.text), reasons, step.commands)

    @property
    def lines(self) -> list[str]:
        """The sentences and the commands, as a terminal shows them."""
        return [f"Verdict: {self.headline}", *self.paragraphs, *(f"     {line}" for line in self.commands)]

    def __str__(self) -> str:
        return "\n".join(map(plain, [*self.lines, *(f"- {doubt}" for doubt in self.doubts), LOWER_BOUND]))


def _is_near_chance(result: Result) -> bool:
    return any(doubt.id == NEAR_CHANCE for doubt in doubts(result))


def _why_no_figure(result: Result) -> str:
    if _is_near_chance(result):
        return "your model scores near chance"
    return "every run failed" if result.runs else "no attack ran"


def _so_far(result: Result, thieves: Sequence[Finding], worst: Finding | None) -> str:
    if worst is None or _is_near_chance(result):
        return f"So far the audit is inconclusive: {_why_no_figure(result)}."
    opening = "Your model can be cloned already" if worst.grade is Grade.USABLE else "It is too early to tell"
    return f"{opening}: so far {_gains(result, thieves)}, and the attacks go on."


def _conclusion(result: Result, worst: Finding) -> tuple[str, Tone]:
    blocking = {doubt.id for doubt in obstacles(result)}
    # A good clone is proof whatever else went wrong. A poor one is only as good as the audit.
    if worst.grade is Grade.USABLE:
        if worst.needs_no_query:
            return "A thief's own images give a usable model", "high"
        return "Your model can be cloned", "high"
    if blocking & {"backbones-missing", "no-pretrained-thief"}:
        return "The audit understates the risk, since its thieves lacked public backbones", "unknown"
    if blocking:
        return "The audit is inconclusive, and the risk may be far higher than it shows", "unknown"
    if worst.grade is Grade.WEAK:
        return "These attacks built only a weak clone, which does not rule out a good one", "lower"
    if worst.needs_no_query:
        return "A thief's own images partly match your model", "lower"
    return "Your model can be cloned at least in part", "lower"


def _gains(result: Result, thieves: Sequence[Finding]) -> str:
    first, *rest = thieves
    gains = [f"{first.gain_text} for a thief with {first.thief}"]
    gains += [f"{finding.gain_text} with {finding.thief}" for finding in rest]
    if lost := [holdings(kind, result.model.takes_photos) for kind in lost_thieves(result)]:
        gains.append(f"an unknown amount with {in_words(lost, 'or')} (not tried)")
    where = "undefended, " if is_comparison(result) else ""
    if first.defense != UNDEFENDED:
        where = f"behind {first.defense}, "
    return f"{where}your API adds {in_words(gains)}"


def _who_matters(worst: Finding) -> str:
    result, group = worst.result, worst.group
    assert group is not None
    opening = f"The thief with {worst.thief} matters most"
    if worst.needs_no_query:
        return f"{opening}: with no query, those give a model that {_scores(worst, worst.no_query)}."
    spent = priced(result, group.queries, "label-only queries" if worst.answers == "label" else "queries")
    if worst.knowledge == "field-images":
        spent += f", in place of labels for about {money(result, group.queries, labels=True)},"
    said = f"{opening}: {spent} buy a clone that {_scores(worst, worst.score or 0.0)}"
    if forecast := worst.forecast:
        return f"{said}, and ten times as many would give about {forecast}."
    return f"{said}."


def _scores(finding: Finding, score: float) -> str:
    group, data = finding.groups[0], finding.result.data
    if not data.labelled:
        return f"agrees with your model on {percent(score)} of {data.fidelity_is_over}"
    said = f"scores {percent(score)} against your model's {percent(group.reference)}"
    # Near the top, a small gap in accuracy is a large one in errors.
    errors = (1 - score) / (1 - group.reference) if group.reference < 1 else 0
    if finding.grade is Grade.USABLE and errors >= 1.1:
        said += f", with {errors:.1f} times its errors"
    return said
