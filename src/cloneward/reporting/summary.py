"""An audit in words: for the terminal, for a pipeline, and the sentences that the page shares with them."""

from collections import Counter
from collections.abc import Iterator
from xml.etree import ElementTree

from cloneward.errors import counted
from cloneward.evaluation.advice import commands_note, next_steps
from cloneward.evaluation.doubts import obstacles
from cloneward.evaluation.findings import audited, by_thief, foremost, money, priced, recommend
from cloneward.evaluation.result import Result, RunResult
from cloneward.evaluation.seed_groups import (
    Grade,
    format_ratio,
    groups,
    honest_score,
    is_comparison,
    strongest,
)
from cloneward.evaluation.verdict import LOWER_BOUND, failure_of, outcomes, standing
from cloneward.evaluation.wording import SEES, duration, in_words, mean_percent, percent, plain, ratio_text
from cloneward.options.commands import DEFAULT_LABEL_PRICE
from cloneward.reporting.tables.attacks import thieves_table
from cloneward.reporting.tables.defenses import baseline_table, not_stopped, standings_table
from cloneward.reporting.tables.table import Table, markdown_text, to_lines, to_markdown
from cloneward.verification.record import STRONG_WORDS, is_strong

_CHECKS_OF_A_KIND = 2
_HIGH_GUESSING = 0.5
"""Of the model's score. From here on, a share of that score misleads."""
_JUNIT_TAGS = {"failed": "failure", "inconclusive": "error", "skipped": "skipped"}


def summary(result: Result) -> list[str]:
    """Return an audit's summary as lines of plain text. Print them with any markup turned off."""
    return to_lines(*_outline(result))


def _outline(result: Result) -> Iterator[str | Table]:
    verdict, shown = result.verdict, audited(result)
    yield from (*verdict.lines, "")
    if starts := {(f.thief, starting_point(f.group.first)): None for f in shown if f.group}:
        yield thieves_table(result)
    if len(kinds_of_start := {start for _, start in starts}) == 1:
        yield f"Each clone {kinds_of_start.pop()}."
    else:
        yield from (f"With {thief}, a clone {start}." for thief, start in starts)
    yield from (finding.sentence for finding in shown if finding.inconclusive)
    yield from (*remarks(result), "")
    yield baseline_table(result)

    if advice := recommend(result):
        yield standings_table(result, brief=True)
        yield from (advice.sentence, *(f"- {caveat}" for caveat in advice.caveats), not_stopped(result))
    elif best := strongest(groups(result, result.bounds)):
        yield (
            f"A thief with {best.knows} who could tell the false answers from true ones would reach "
            f"{ratio_text(best)} of your model's score."
        )
    yield from ("", *monitor_sentences(result), *watermark_sentences(result), "")

    if further := next_steps(result)[1:]:  # the first is the verdict's own
        yield "Further steps:"
    for step in further:
        yield from (f"- {step.text}", *(f"     {command}" for command in step.commands))
    yield from (commands_note(result), "", f"{result.model.name}: {headline(result)}")
    if preprocessing := result.model.preprocessing:
        # A note about detected preprocessing says the same and more, so it takes this line's place.
        preprocessing = next((note for note in result.notes if preprocessing in note), preprocessing)
        yield f"Preprocessing: {preprocessing}"
    yield from (f"Note: {note}" for note in result.notes if note != preprocessing)

    yield from ("", LOWER_BOUND, *(f"- {doubt}" for doubt in verdict.doubts))
    seen: Counter[str] = Counter()
    for check in result.checks:
        seen[check.id] += 1
        if seen[check.id] <= _CHECKS_OF_A_KIND:
            yield f"Check ({check.id}): {check.message}"
    if hidden := sum(max(count - _CHECKS_OF_A_KIND, 0) for count in seen.values()):
        yield f"The report has {counted(hidden, 'more check')} of these kinds."
    if not failure_of(result):  # a failure comes as an error
        yield from ("", *standing(result))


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
        lines.append(f"The model's base is unknown, so {plan['ranking_queries']} queries rank candidates.")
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
    return to_lines(*lines)


def render_markdown(result: Result) -> str:
    """Write the verdict, the limits and the main tables as GitHub's Markdown."""
    verdict = result.verdict
    parts = [
        f"## Extraction audit of {markdown_text(result.model.name)}",
        f"**{markdown_text(verdict.headline)}**",
        *map(markdown_text, verdict.paragraphs),
        # Unlike a fence, an indented block cannot be closed by anything in a path.
        "\n".join(f"    {plain(command)}" for command in verdict.commands),
        markdown_text(commands_note(result) if verdict.commands else ""),
        markdown_text(" ".join(standing(result))),
    ]
    tables = [thieves_table(result), baseline_table(result)]
    tables += [standings_table(result)] if is_comparison(result) else []
    parts += [to_markdown(table).rstrip() for table in tables if table.rows]
    said = [headline(result), *remarks(result), *monitor_sentences(result), *watermark_sentences(result)]
    parts += [markdown_text(" ".join(said)), f"**{LOWER_BOUND}**"]
    parts.append("\n".join(f"- {markdown_text(doubt)}" for doubt in verdict.doubts))
    return "\n\n".join(filter(None, parts)) + "\n"


def render_junit(result: Result) -> str:
    """Write one JUnit test case for each kind of thief. A case passes only by keeping within a limit."""
    each = outcomes(result)
    tally = Counter(outcome.status for outcome in each)
    totals = {"failures": tally["failed"], "errors": tally["inconclusive"], "skipped": tally["skipped"]}
    counts = {name: str(count) for name, count in (totals | {"tests": len(each)}).items()}
    root = ElementTree.Element("testsuites", counts)
    name = plain(f"cloneward: {result.model.name}")
    suite = ElementTree.SubElement(root, "testsuite", counts, name=name, timestamp=result.created[:19])
    for outcome in each:
        seconds = sum(run.seconds for run in result.runs if run.knowledge == outcome.knowledge)
        named = {"classname": "cloneward.audit", "name": outcome.knowledge, "time": f"{seconds:.1f}"}
        case, message = ElementTree.SubElement(suite, "testcase", named), plain(outcome.message)
        if outcome.status in _JUNIT_TAGS:
            ElementTree.SubElement(case, _JUNIT_TAGS[outcome.status], message=message)
        ElementTree.SubElement(case, "system-out").text = message
    ElementTree.SubElement(suite, "system-out").text = str(result.verdict)
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True).decode() + "\n"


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


def starting_point(run: RunResult) -> str:
    """Say what a run's clone started from, in words that complete "The clone"."""
    if run.backbones:
        return f"is a head on the public backbone{'s' * (len(run.backbones) > 1)} {in_words(run.backbones)}"
    if run.prior == "pretrained":
        return f"was fine-tuned from the public weights {run.clone}"
    return "was trained from scratch"


def remarks(result: Result) -> Iterator[str]:
    """Say what a reader needs in order to read the thieves' figures rightly."""
    thieves, data = by_thief(audited(result)), result.data
    if (worst := foremost(thieves)) is None or (group := worst.group) is None:
        return
    if result.base:
        yield result.base.sentence

    if (customer := thieves[-1]).knowledge == "field-images" and customer.group:
        count = customer.group.queries
        said = f"The thief with {customer.thief} pays for {priced(result, count)}"
        if money(result, count) is None:
            said += ", which --price turns into money"
        said += f". Having those images labelled would cost {money(result, count, labels=True)}"
        if result.settings.get("label_price") is None:
            said += f", at an assumed {DEFAULT_LABEL_PRICE} for 1,000 labels, which --label-price sets"
        yield f"{said}."
        if not result.settings.get("field"):
            yield (
                "Those images are from the training split, so your model has seen them, and may answer them "
                "better than it would a thief's own. Give others with --field."
            )

    if data.balanced:
        at, own = data.rarest, result.targets[0].class_accuracy
        model = f"your model finds {percent(own[at])} and " if data.labelled else ""
        clone = mean_percent((run.class_accuracy or run.class_fidelity)[at] for run in group.finished)
        yield (
            "The classes are uneven, so the scores are balanced: each class counts equally. "
            f"Of the {counted(data.class_sizes[at], 'image')} of the rarest class, {data.class_names[at]}, "
            f"{model}the clone made with {worst.thief} finds {clone}."
        )

    if group.lead > 0 and group.guessing >= _HIGH_GUESSING * group.reference:
        kept = format_ratio(max((worst.score or 0.0) - group.guessing, 0) / group.lead)
        yield (
            f"Guessing alone scores {percent(group.guessing)} here, so any share looks high and any gain "
            f"small. The clone made with {worst.thief} has {kept} of your model's lead over guessing."
        )


def monitor_sentences(result: Result) -> Iterator[str]:
    """Say which thieves the server's monitor noticed in every run, and which it did not."""
    watched = [(group, found) for group in groups(result) if (found := group.detection)]
    missed = list(dict.fromkeys(group.knows for group, found in watched if found.noticed_after is None))
    if noticed := [(group.knows, found) for group, found in watched if group.knows not in missed]:
        slowest = max(found.noticed_after or 0 for _, found in noticed)
        accounts = min(found.accounts for _, found in noticed)
        yield (
            f"The server's monitor noticed each attack with {in_words([*dict(noticed)], 'or')} within "
            f"{slowest:,} queries, but one could have stayed unnoticed with {counted(accounts, 'account')}."
        )
    if missed:
        yield f"The monitor missed an attack with {in_words(missed, 'and one with')}."
    if watched and not any(group.first.knowledge == "field-images" for group, _ in watched):
        yield "No thief with images of your field was tried. To the monitor, such a thief is a customer."


def watermark_sentences(result: Result) -> Iterator[str]:
    """Say against how many of the clones that are worth having `verify` would give strong evidence."""
    if not (verified := [group for group in groups(result) if group.marks]):
        return
    useful = [group for group in verified if group.grade(group.score) is not Grade.WEAK]
    missed = [group for group in useful if not all(is_strong(mark.p_value) for mark in group.marks)]
    if useful:
        yield (
            f"By the watermark, verify would give {STRONG_WORDS} against {len(useful) - len(missed)} of "
            f"{counted(len(useful), 'clone')}."
        )
    if weak := len(verified) - len(useful):
        yield f"The watermark's count leaves out {counted(weak, 'clone')} near guessing."
    if best := strongest(missed):
        yield (
            f"The best clone with no such evidence has {ratio_text(best)} of your model's score, and was "
            f"made with {best.knows}, from {SEES[best.trained_on]}."
        )
    if not any(group.trained_on == "label" for group in verified):
        yield "No thief here kept only the labels, which is the easiest way to avoid the mark."
