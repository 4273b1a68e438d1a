"""What a result comes to: the three sentences that open its report, and whether it passes its limits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from cloneward.errors import IncompleteError, LimitError
from cloneward.evaluation.advice import next_steps
from cloneward.evaluation.doubts import NEAR_CHANCE, Doubt, doubts, judged, obstacles
from cloneward.evaluation.findings import (
    KNOWLEDGE,
    Finding,
    Limit,
    audited,
    by_thief,
    foremost,
    lost_thieves,
    money,
)
from cloneward.evaluation.seed_groups import REAL_IMAGES, UNDEFENDED, Grade, holdings, is_comparison
from cloneward.evaluation.wording import in_words, percent, plain

if TYPE_CHECKING:
    from cloneward.evaluation.result import Result

LOWER_BOUND = "This is a lower bound: another attack, or more queries, may do better."
_FLAGS = {"fail_above": "--fail-above", "fail_gain": "--fail-gain"}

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
        thieves, raised = by_thief(audited(result)), doubts(result)
        worst, why = foremost(thieves), "every run failed" if result.runs else "no attack ran"
        if any(doubt.id == NEAR_CHANCE for doubt in raised):
            worst, why = None, "your model scores near chance"
        if result.settings.get("interim"):  # it was taken while the audit ran
            if worst is None:
                return cls(f"So far the audit is inconclusive: {why}.", "unknown", ())
            is_cloned = worst.grade is Grade.USABLE
            opening = "Your model can be cloned already" if is_cloned else "It is too early to tell"
            return cls(f"{opening}: so far {_gains(result, thieves)}, and the attacks go on.", "unknown", ())
        step, reasons = next_steps(result)[0], tuple(doubt.reason for doubt in raised)
        if worst is None:
            paragraphs = "It shows nothing about any thief, and the risk may be high.", step.text
            return cls(f"The audit is inconclusive: {why}.", "unknown", paragraphs, reasons, step.commands)
        conclusion, tone = _conclusion(result, worst)
        headline = f"{conclusion}: {_gains(result, thieves)}."
        return cls(headline, tone, (_who_matters(worst), step.text), reasons, step.commands)

    @property
    def lines(self) -> list[str]:
        """The sentences and the commands, as a terminal shows them."""
        return [f"Verdict: {self.headline}", *self.paragraphs, *(f"     {line}" for line in self.commands)]

    def __str__(self) -> str:
        return "\n".join(map(plain, [*self.lines, *(f"- {doubt}" for doubt in self.doubts), LOWER_BOUND]))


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
    opening, spent = f"The thief with {worst.thief} matters most", worst.spent
    if worst.needs_no_query:
        return f"{opening}: with no query, those give a model that {_scores(worst, worst.no_query)}."
    if worst.group and worst.knowledge == "field-images":
        spent += f", in place of labels for about {money(worst.result, worst.group.queries, labels=True)},"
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


class Outcome(NamedTuple):
    """An outcome is what the limits make of one kind of thief."""

    knowledge: str
    status: Literal["passed", "failed", "inconclusive", "skipped"]
    message: str


def limit_flags(result: Result) -> str:
    """Write the limits that were set as they are typed, or nothing if there is none."""
    given = {flag: result.settings.get(name) for name, flag in _FLAGS.items()}
    return " and ".join(f"{flag} {value:g}" for flag, value in given.items() if value is not None)


def outcomes(result: Result) -> list[Outcome]:
    """Judge each kind of thief. In a comparison, they face the defense that does best."""
    found, blocking = judged(result), obstacles(result)
    if is_comparison(result) and limit_flags(result) and not found:
        message = "No defense keeps within --max-accuracy-drop, so none can pass."
        return [Outcome(kind, "failed", message) for kind in KNOWLEDGE]
    return [_outcome(result, kind, [f for f in found if f.knowledge == kind], blocking) for kind in KNOWLEDGE]


def _outcome(result: Result, kind: str, found: list[Finding], blocking: list[Doubt]) -> Outcome:
    limits = [limit for finding in found for limit in finding.limits]
    worst = max(limits, key=lambda limit: limit.excess, default=None)
    # Near chance any score is noise, a high one too.
    if worst and worst.excess > 0 and all(doubt.id != NEAR_CHANCE for doubt in blocking):
        return Outcome(kind, "failed", _crossing(worst))
    if blocking:
        reasons = " ".join(f"{doubt.reason.removesuffix('.')} ({doubt.id})." for doubt in blocking)
        return Outcome(kind, "inconclusive", f"The audit is inconclusive, so it cannot pass. {reasons}")
    if not found:
        thief = holdings(kind, result.model.takes_photos)
        return Outcome(kind, "skipped", f"The thief with {thief} was not tried.")
    (best,) = by_thief(found)
    if worst:
        return Outcome(kind, "passed", f"{best.sentence} The API adds {best.gain_text}.")
    uncovered = f"No limit covers the thief with {best.thief}, who gains {best.gain_text}."
    return Outcome(kind, "skipped", uncovered)


def _crossing(limit: Limit) -> str:
    finding, result = limit.finding, limit.finding.result
    value = result.settings[limit.option]
    if limit.option == "fail_gain":
        said = f"the API adds {_above(100 * (limit.reached - finding.no_query), value, 1)} points"
    else:
        share = _above(limit.reached / finding.groups[0].reference, value, 3)
        said = f"a clone reaches {share} of the model's {result.data.measure}"
    opening = "For" if finding.defense == UNDEFENDED else f"Behind {finding.defense}, for"
    return f"{opening} a thief with {finding.thief} {said}, above the {value:g} of {_FLAGS[limit.option]}."


def _above(figure: float, limit: float, digits: int) -> str:
    """With enough digits not to look equal to the limit."""
    shown = next((more for more in range(digits, 12) if round(figure, more) > limit), 12)
    return f"{figure:.{shown}f}"


def standing(result: Result) -> Iterator[str]:
    """Say whether the audit passed its limits, if it had any. A pass names the thieves that it leaves out."""
    if not (flags := limit_flags(result)):
        return
    if failure := failure_of(result):
        yield f"The audit did not pass {flags}. {failure}"
        return
    each, photos = outcomes(result), result.model.takes_photos
    covered = [holdings(outcome.knowledge, photos) for outcome in each if outcome.status == "passed"]
    behind = f" behind {judged(result)[0].defense}" if is_comparison(result) else ""
    yield f"The audit passed {flags}{behind}, for a thief with {in_words(covered, 'or')}."
    yield from (outcome.message for outcome in each if outcome.status == "skipped")


def enforce_limit(result: Result) -> None:
    """Raise unless the result passes its limits. In a comparison, the best defense must pass."""
    if failure := failure_of(result):
        failure.result = result
        raise failure


def failure_of(result: Result) -> LimitError | IncompleteError | None:
    """Return the error that says why a result does not pass its limits, if it has any and does not."""
    if not limit_flags(result):
        return None
    each = outcomes(result)
    if failed := {outcome.knowledge: outcome.message for outcome in each if outcome.status == "failed"}:
        said = list(dict.fromkeys(failed.values()))
        if failed.keys() <= {*REAL_IMAGES} and not result.settings.get("fail_for"):
            said.append("No defense stops a thief with real images. Use --fail-for to cover only the others.")
        return LimitError(" ".join(said))
    return next((IncompleteError(one.message) for one in each if one.status == "inconclusive"), None)
