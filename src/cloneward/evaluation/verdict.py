"""What a result comes to: the three sentences that open its report, and whether it passes its limits."""

from typing import Literal, NamedTuple

from cloneward.errors import IncompleteError, LimitError
from cloneward.evaluation.advice import Advisor
from cloneward.evaluation.doubts import NEAR_CHANCE, Limit, doubts, limits
from cloneward.evaluation.findings import KNOWLEDGE, REAL_IMAGES, Finding, Grade, Reading, best_of
from cloneward.evaluation.result import UNDEFENDED, Result
from cloneward.evaluation.wording import in_words, percent, plain

LOWER_BOUND = "This is a lower bound: another attack, or more queries, may do better."
_FLAGS = {"fail_above": "--fail-above", "fail_gain": "--fail-gain"}

Tone = Literal["high", "lower", "unknown"]


class Verdict(NamedTuple):
    """A verdict says what the API adds to each thief, which thief matters most, and what to do next."""

    headline: str
    """The first sentence. Its conclusion stands before the colon."""
    tone: Tone
    paragraphs: tuple[str, ...] = ()
    """The other two sentences. An interim verdict has none."""
    doubts: tuple[str, ...] = ()
    """Why the risk may be higher than it says."""
    commands: tuple[str, ...] = ()
    """What to run for the last sentence."""

    @property
    def lines(self) -> list[str]:
        """The sentences and the commands, as a terminal shows them."""
        return [f"Verdict: {self.headline}", *self.paragraphs, *(f"     {line}" for line in self.commands)]

    def __str__(self) -> str:
        return "\n".join(map(plain, [*self.lines, *(f"- {doubt}" for doubt in self.doubts), LOWER_BOUND]))


def verdict(result: Result) -> Verdict:
    """Return the conclusion that a result's report opens with, as `result.verdict` does."""
    raised = doubts(reading := Reading(result))
    worst, why = reading.worst, "every run failed" if result.runs else "no attack ran"
    if any(doubt.id == NEAR_CHANCE for doubt in raised):
        worst, why = None, "your model scores near chance"
    if result.settings.get("interim"):  # it was taken while the audit ran
        if worst is None:
            return Verdict(f"So far the audit is inconclusive: {why}.", "unknown")
        is_cloned = worst.grade is Grade.USABLE
        opening = "Your model can be cloned already" if is_cloned else "It is too early to tell"
        return Verdict(f"{opening}: so far {_gains(reading)}, and the attacks go on.", "unknown")
    step, reasons = Advisor(reading).steps[0], tuple(doubt.reason for doubt in raised)
    if worst is None:
        paragraphs = "It shows nothing about any thief, and the risk may be high.", step.text
        return Verdict(f"The audit is inconclusive: {why}.", "unknown", paragraphs, reasons, step.commands)
    (conclusion, tone), paragraphs = _conclusion(worst), (_who_matters(worst), step.text)
    return Verdict(f"{conclusion}: {_gains(reading)}.", tone, paragraphs, reasons, step.commands)


def _conclusion(worst: Finding) -> tuple[str, Tone]:
    blocking = {doubt.id for doubt in Standing(worst.reading).obstacles}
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


def _gains(reading: Reading) -> str:
    first, *rest = reading.thieves
    gains = [f"{first.gain_text} for a thief with {first.thief}"]
    gains += [f"{finding.gain_text} with {finding.thief}" for finding in rest]
    if lost := [reading.knows[kind] for kind in reading.lost]:
        gains.append(f"an unknown amount with {in_words(lost, 'or')} (not tried)")
    where = "undefended, " if reading.is_comparison else ""
    if first.defense != UNDEFENDED:
        where = f"behind {first.defense}, "
    return f"{where}your API adds {in_words(gains)}"


def _who_matters(worst: Finding) -> str:
    opening, spent = f"The thief with {worst.thief} matters most", worst.spent
    if worst.needs_no_query:
        return f"{opening}: with no query, those give a model that {_scores(worst, worst.no_query)}."
    if worst.knowledge == "field-images":
        spent += f", in place of labels for about {worst.reading.money(worst.group.queries, labels=True)},"
    later = f", and ten times as many would give about {forecast}" if (forecast := worst.forecast) else ""
    return f"{opening}: {spent} buy a clone that {_scores(worst, worst.score or 0.0)}{later}."


def _scores(finding: Finding, score: float) -> str:
    reading, reference = finding.reading, finding.reading.reference
    if not reading.data.labelled:
        return f"agrees with your model on {percent(score)} of {reading.fidelity_is_over}"
    # Near the top, a small gap in accuracy is a large one in errors.
    errors = (1 - score) / (1 - reference) if reference < 1 and finding.grade is Grade.USABLE else 0
    more = f", with {errors:.1f} times its errors" if errors >= 1.1 else ""
    return f"scores {percent(score)} against your model's {percent(reference)}{more}"


class Standing:
    """How a result stands against its limits. In a comparison, the thieves face the best defense."""

    def __init__(self, reading: Reading) -> None:
        self._reading, self._blocking = reading, [doubt for doubt in doubts(reading) if doubt.blocks_a_pass]
        self._judged = reading.findings
        if reading.is_comparison:
            affordable = [t.defense for t in reading.result.targets[1:] if t.within_limit is not False]
            behind = ([found for found in reading.findings if found.defense == name] for name in affordable)
            self._judged = min(filter(None, behind), key=self._failings, default=[])
        names = {None, *(finding.defense for finding in self._judged)}
        self.obstacles = [doubt for doubt in self._blocking if doubt.defense in names]
        """The doubts that make an audit inconclusive if its clones are poor. One sound defense will do."""
        given = {flag: reading.settings.get(name) for name, flag in _FLAGS.items()}
        self._flags = " and ".join(f"{flag} {value:g}" for flag, value in given.items() if value is not None)
        self.outcomes = {kind: self._outcome(kind) for kind in KNOWLEDGE}
        """For each kind of thief: passed, failed, inconclusive or skipped, and why."""
        self.failure = self._failure() if self._flags else None
        """The error that says why it does not pass its limits, if it has any and does not."""

    @property
    def sentences(self) -> list[str]:
        """Whether it passed its limits, if it had any. A pass names the thieves that it leaves out."""
        if self.failure or not self._flags:
            return [f"The audit did not pass {self._flags}. {self.failure}"] if self.failure else []
        covered = in_words([self._reading.knows[kind] for kind in self._with("passed")], "or")
        behind = f" behind {self._judged[0].defense}" if self._reading.is_comparison else ""
        passed = f"The audit passed {self._flags}{behind}, for a thief with {covered}."
        return [passed, *self._with("skipped").values()]

    def _failings(self, found: list[Finding]) -> tuple[bool, int, float]:
        excess = max((limit.excess for limit in limits(found)), default=0.0)
        return excess > 0, sum(doubt.defense == found[0].defense for doubt in self._blocking), excess

    def _with(self, status: str) -> dict[str, str]:
        return {kind: message for kind, (own, message) in self.outcomes.items() if own == status}

    def _outcome(self, kind: str) -> tuple[str, str]:
        if self._reading.is_comparison and self._flags and not self._judged:
            return "failed", "No defense keeps within --max-accuracy-drop, so none can pass."
        found, blocking = [finding for finding in self._judged if finding.knowledge == kind], self.obstacles
        worst = max(limits(found), key=lambda limit: limit.excess, default=None)
        # Near chance any score is noise, a high one too.
        if worst and worst.excess > 0 and all(doubt.id != NEAR_CHANCE for doubt in blocking):
            return "failed", _crossing(worst)
        if blocking:
            reasons = " ".join(f"{doubt.reason.removesuffix('.')} ({doubt.id})." for doubt in blocking)
            return "inconclusive", f"The audit is inconclusive, so it cannot pass. {reasons}"
        if not found:
            return "skipped", f"The thief with {self._reading.knows[kind]} was not tried."
        best = best_of(found)
        if worst:
            return "passed", f"{best.sentence} The API adds {best.gain_text}."
        return "skipped", f"No limit covers the thief with {best.thief}, who gains {best.gain_text}."

    def _failure(self) -> LimitError | IncompleteError | None:
        if not (failed := self._with("failed")):
            return next(map(IncompleteError, self._with("inconclusive").values()), None)
        said = list(dict.fromkeys(failed.values()))
        if failed.keys() <= {*REAL_IMAGES} and not self._reading.settings.get("fail_for"):
            said.append("No defense stops a thief with real images. Use --fail-for to cover only the others.")
        return LimitError(" ".join(said))


def _crossing(limit: Limit) -> str:
    finding, reading = limit.finding, limit.finding.reading
    value = reading.settings[limit.option]
    if limit.option == "fail_gain":
        said = f"the API adds {_above(100 * (limit.reached - finding.no_query), value, 1)} points"
    else:
        share = _above(limit.reached / reading.reference, value, 3)
        said = f"a clone reaches {share} of the model's {reading.measure}"
    opening = "For" if finding.defense == UNDEFENDED else f"Behind {finding.defense}, for"
    return f"{opening} a thief with {finding.thief} {said}, above the {value:g} of {_FLAGS[limit.option]}."


def _above(figure: float, limit: float, digits: int) -> str:
    """With enough digits not to look equal to the limit."""
    shown = next((more for more in range(digits, 12) if round(figure, more) > limit), 12)
    return f"{figure:.{shown}f}"


def enforce_limit(result: Result) -> None:
    """Raise unless the result passes its limits."""
    if failure := Standing(Reading(result)).failure:
        failure.result = result
        raise failure
