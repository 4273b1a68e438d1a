"""The few lines that a terminal shows when an audit ends."""

from collections import Counter
from collections.abc import Iterator

from cloneward.errors import counted
from cloneward.evaluation.advice import commands_note, next_steps
from cloneward.evaluation.doubts import obstacles
from cloneward.evaluation.findings import audited
from cloneward.evaluation.limits import failure_of, standing
from cloneward.evaluation.recommendation import recommend
from cloneward.evaluation.result import Result
from cloneward.evaluation.seed_groups import groups, honest_score, is_comparison, strongest
from cloneward.evaluation.verdict import LOWER_BOUND
from cloneward.evaluation.wording import duration, percent, plain, ratio_text
from cloneward.reporting.baseline import baseline_table
from cloneward.reporting.tables.defenses import not_stopped, standings_table
from cloneward.reporting.tables.table import to_text
from cloneward.reporting.verdict import (
    monitor_sentences,
    remarks,
    starting_point,
    thieves_table,
    watermark_sentences,
)

_CHECKS_OF_A_KIND = 2


def summary(result: Result) -> list[str]:
    """Return an audit's summary as lines of plain text. Print them with any markup turned off."""
    verdict, before = result.verdict, baseline_table(result)
    parts = [
        verdict.lines,
        _thieves(result),
        to_text(before).splitlines() if before else [],
        *_defenses(result),
        _steps(result),
        _model(result),
        [LOWER_BOUND, *(f"- {doubt}" for doubt in verdict.doubts), *_warnings(result)],
        [] if failure_of(result) else list(standing(result)),  # a failure comes as an error
    ]
    return [plain(line) for part in parts if part for line in (*part, "")][:-1]


def plan_summary(planned: Result) -> list[str]:
    """Say what an audit will do, and every doubt about it that needs no score."""
    plan = planned.settings
    lines = [
        f"Plan: {counted(plan['planned_runs'], 'run')} of {', '.join(plan['attack'])}; up to "
        f"{plan['planned_queries']:,} queries in all, {planned.data.evaluation_images:,} to evaluate."
    ]
    if plan["backbone"]:
        lines.append(f"Thieves start from {', '.join(plan['backbone'])}.")
    if planned.base and plan.get("ranking_queries"):
        lines.append(
            f"The model's base is unknown, so {plan['ranking_queries']} queries will rank candidates."
        )
    elif planned.base:
        lines.append(planned.base.sentence)
    extra = ", and the endpoint's own time" if plan["remote"] else ""
    lines.append(f"From the start, that takes about {duration(plan['planned_seconds'])}{extra}.")
    if "defense" in plan:
        lines.append(f"Then at least as long again for each of: {', '.join(plan['defense'])}.")
    lines += [f"Check ({check.id}): {check.message}" for check in planned.checks]
    if blocking := obstacles(planned):
        lines.append("As planned, a poor clone would show nothing, and a limit could not pass:")
        lines += [f"- {doubt.reason} {doubt.fix}" for doubt in blocking]
    return [plain(line) for line in lines]


def headline(result: Result) -> str:
    """Say what the model scored, on what, and what honest users get behind its defense."""
    data, threshold = result.data, result.model.threshold
    images = f"{counted(data.evaluation_images, 'image')} of {data.name}"
    if threshold is not None:
        images += f", at the threshold {threshold:g}"
    if not data.labelled:
        said = [f"Scored on {images}. They have no labels, so the score is agreement with your model."]
    else:
        said = [f"{data.measure.capitalize()} {percent(honest_score(result), 2)} on {images}."]
    if data.labelled and data.balanced:
        said.append(f"Its plain accuracy is {percent(result.targets[0].accuracy, 2)}.")
    for target in () if is_comparison(result) else result.targets[1:]:
        score = percent(honest_score(result, target), 2)
        said.append(f"Behind {target.defense}, honest {data.measure} is {score}.")
    if any(run.threshold is not None for run in result.runs):
        said.append("A thief can move a clone's threshold, so each clone is scored at one that suits it.")
    return " ".join(said)


def _model(result: Result) -> list[str]:
    lines = [f"{result.model.name}: {headline(result)}"]
    preprocessing = result.model.preprocessing
    if preprocessing:
        # A note about detected preprocessing says the same and more, so it takes this line's place.
        preprocessing = next((note for note in result.notes if preprocessing in note), preprocessing)
        lines.append(f"Preprocessing: {preprocessing}")
    return lines + [f"Note: {note}" for note in result.notes if note != preprocessing]


def _thieves(result: Result) -> list[str]:
    shown = audited(result)
    starts = dict.fromkeys((f.thief, starting_point(f.group.first)) for f in shown if f.group)
    lines = to_text(thieves_table(result)).splitlines() if starts else []
    if len(kinds_of_start := {start for _, start in starts}) == 1:
        lines.append(f"Each clone {kinds_of_start.pop()}.")
    else:
        lines += [f"With {thief}, a clone {start}." for thief, start in starts]
    return lines + [finding.sentence for finding in shown if finding.inconclusive] + remarks(result)


def _steps(result: Result) -> list[str]:
    """Those after the verdict's own."""
    lines = []
    for step in next_steps(result)[1:]:
        lines += [f"- {step.text}", *(f"     {command}" for command in step.commands)]
    lines = ["Further steps:", *lines] if lines else []
    return [*lines, note] if (note := commands_note(result)) else lines


def _defenses(result: Result) -> Iterator[list[str]]:
    if advice := recommend(result):
        yield to_text(standings_table(result, brief=True)).splitlines()
        yield [advice.sentence, *(f"- {caveat}" for caveat in advice.caveats), not_stopped(result)]
    elif best := strongest(groups(result, result.bounds)):
        yield [
            f"A thief with {best.knows} who could tell the false answers from true ones would reach "
            f"{ratio_text(best)} of your model's score."
        ]
    yield [*monitor_sentences(result), *watermark_sentences(result)]


def _warnings(result: Result) -> list[str]:
    lines = []
    seen: Counter[str] = Counter()
    for check in result.checks:
        seen[check.id] += 1
        if seen[check.id] <= _CHECKS_OF_A_KIND:
            lines.append(f"Check ({check.id}): {check.message}")
    if hidden := len(result.checks) - len(lines):
        lines.append(f"The report has {counted(hidden, 'more check')} of these kinds.")
    return lines
