"""Whether an audit passes --fail-above and --fail-gain. The exit status and junit.xml both read this."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from cloneward.errors import IncompleteError, InputError, LimitError
from cloneward.evaluation.doubts import NEAR_CHANCE, judged, obstacles
from cloneward.evaluation.findings import KNOWLEDGE, Finding, Limit, by_thief, findings
from cloneward.evaluation.result import Result
from cloneward.evaluation.seed_groups import REAL_IMAGES, UNDEFENDED, holdings, is_comparison
from cloneward.evaluation.wording import in_words

_FLAGS = {"fail_above": "--fail-above", "fail_gain": "--fail-gain"}

Status = Literal["passed", "failed", "inconclusive", "skipped"]


class Outcome(NamedTuple):
    """An outcome is what the limits make of one kind of thief."""

    knowledge: str
    status: Status
    message: str


def limit_flags(result: Result) -> str:
    """Write the limits that were set as they are typed, or nothing if there is none."""
    given = {flag: result.settings.get(name) for name, flag in _FLAGS.items()}
    return " and ".join(f"{flag} {value:g}" for flag, value in given.items() if value is not None)


def check_coverage(planned: Result) -> None:
    """Refuse a --fail-for that would hold no thief of the plan to a limit."""
    covered, thieves = planned.settings["fail_for"], planned.settings["planned_thieves"]
    if covered and not limit_flags(planned):
        raise InputError(
            "--fail-for chooses the thieves that a limit covers. Add --fail-gain or --fail-above."
        )
    if absent := [kind for kind in covered if kind not in thieves]:
        raise InputError(
            f"--fail-for names {absent[0]}, and this audit has no such thief. Give that thief's images and "
            f"attacks, or choose from: {', '.join(thieves)}."
        )


def outcomes(result: Result) -> list[Outcome]:
    """Judge each kind of thief. In a comparison, they face the defense that does best."""
    if (part := judged(result)) is None and limit_flags(result):
        message = "No defense keeps within --max-accuracy-drop, so none can pass."
        return [Outcome(kind, "failed", message) for kind in KNOWLEDGE]
    found = findings(part) if part else []
    return [_outcome(result, kind, [f for f in found if f.knowledge == kind]) for kind in KNOWLEDGE]


def _outcome(result: Result, kind: str, found: list[Finding]) -> Outcome:
    blocking, limits = obstacles(result), [limit for finding in found for limit in finding.limits]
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
    return Outcome(
        kind, "skipped", f"No limit covers the thief with {best.thief}, who gains {best.gain_text}."
    )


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
    each, photos, part = outcomes(result), result.model.takes_photos, judged(result)
    covered = [holdings(outcome.knowledge, photos) for outcome in each if outcome.status == "passed"]
    behind = f" behind {part.runs[0].defense}" if part and is_comparison(result) else ""
    yield f"The audit passed {flags}{behind}, for a thief with {in_words(covered, 'or')}."
    yield from (outcome.message for outcome in each if outcome.status == "skipped")


def enforce_limit(result: Result) -> None:
    """Raise unless the result passes its limits. In a comparison, the best defense must pass."""
    if failure := failure_of(result):
        raise failure


def failure_of(result: Result) -> LimitError | IncompleteError | None:
    """Return the error that says why a result does not pass its limits, if it has any and does not."""
    if not limit_flags(result):
        return None
    each = outcomes(result)
    if failed := {outcome.knowledge: outcome.message for outcome in each if outcome.status == "failed"}:
        said = list(dict.fromkeys(failed.values()))
        if failed.keys() <= {*REAL_IMAGES} and not result.settings.get("fail_for"):
            said.append(
                "No defense stops a thief with real images. To cover only the others, use --fail-for."
            )
        return LimitError(" ".join(said))
    return next((IncompleteError(one.message) for one in each if one.status == "inconclusive"), None)
