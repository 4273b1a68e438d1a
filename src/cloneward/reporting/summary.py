"""The few lines that a terminal shows when an audit ends."""

from collections import Counter

from cloneward.evaluation.findings import UNDEFENDED, findings, is_comparison, recommend, score_of
from cloneward.evaluation.result import Result
from cloneward.reporting.defense_tables import not_stopped, score_name, standings_table
from cloneward.reporting.tables import to_text
from cloneward.reporting.text import counted, percent, plain

_CHECKS_OF_A_KIND = 2


def summary(result: Result) -> list[str]:
    """Plain text, with an empty line between its parts. Print it with any markup turned off."""
    parts = [_model(result), _findings(result), *_defenses(result), _warnings(result)]
    lines = [plain(line) for part in parts if part for line in ("", *part)]
    return lines[1:]


def headline(result: Result) -> str:
    """What the model scored, and on what."""
    images = f"{counted(result.data.evaluation_images, 'image')} of {result.data.name}"
    if not result.data.labelled:
        return f"Scored on {images}. They have no labels, so the score is agreement with your model."
    return f"Accuracy {percent(result.targets[0].accuracy, 2)} on {images}."


def _model(result: Result) -> list[str]:
    lines = [f"{result.model.name}: {headline(result)}"]
    preprocessing = result.model.preprocessing
    if preprocessing:
        # A note about detected preprocessing says the same and more, so it takes this line's place.
        preprocessing = next((note for note in result.notes if preprocessing in note), preprocessing)
        lines.append(f"Preprocessing: {preprocessing}")
    if not is_comparison(result):
        lines += [
            f"Behind {target.defense}, honest {score_name(result)} is {percent(score_of(target), 2)}."
            for target in result.targets[1:]
        ]
    return lines + [f"Note: {note}" for note in result.notes if note != preprocessing]


def _findings(result: Result) -> list[str]:
    shown = [f for f in findings(result) if f.defense == UNDEFENDED or not is_comparison(result)]
    if not shown:
        return ["No attack ran, so the audit is inconclusive."]
    return [*(finding.sentence for finding in shown), "This is a lower bound: another attack may do better."]


def _defenses(result: Result) -> list[list[str]]:
    if advice := recommend(result):
        table = to_text(standings_table(result, brief=True)).splitlines()
        verdict = [advice.sentence, *(f"- {caveat}" for caveat in advice.caveats)]
        return [table, verdict if advice.defense else [*verdict, not_stopped(result)]]
    return [[not_stopped(result)]] if len(result.targets) > 1 else []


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
