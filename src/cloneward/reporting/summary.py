"""An audit in words: for the terminal, for a pipeline, and the sentences that the page shares with them."""

from collections.abc import Iterator
from xml.etree import ElementTree

from cloneward.errors import counted
from cloneward.evaluation.advice import Advisor
from cloneward.evaluation.findings import Grade, Reading, strongest
from cloneward.evaluation.recommendation import recommend
from cloneward.evaluation.result import Result, RunResult
from cloneward.evaluation.verdict import LOWER_BOUND, Standing
from cloneward.evaluation.wording import SEES, duration, format_ratio, in_words, mean_percent, percent, plain
from cloneward.options.commands import DEFAULT_LABEL_PRICE
from cloneward.reporting.tables.attacks import thieves_table
from cloneward.reporting.tables.defenses import baseline_table, not_stopped, standings_table
from cloneward.reporting.tables.table import Table, markdown_text, to_lines, to_markdown
from cloneward.verification.record import STRONG_WORDS, is_strong

_HIGH_GUESSING = 0.5
"""Of the model's score. From here on, a share of that score misleads."""
_JUNIT_TAGS = {"failed": "failure", "inconclusive": "error", "skipped": "skipped"}


def summary(result: Result) -> list[str]:
    """Return an audit's summary as lines of plain text. Print them with any markup turned off."""
    reading, verdict = Reading(result), result.verdict
    parts: list[str | Table] = [*verdict.lines, ""]
    if starts := {(f.thief, starting_point(f.group.first)): None for f in reading.audited if f.group.scores}:
        parts.append(thieves_table(reading))
    if len(kinds_of_start := {start for _, start in starts}) == 1:
        parts.append(f"Each clone {kinds_of_start.pop()}.")
    else:
        parts += [f"With {thief}, a clone {start}." for thief, start in starts]
    parts += [finding.sentence for finding in reading.audited if finding.inconclusive]
    parts += [*remarks(reading), "", baseline_table(reading)]

    if advice := recommend(reading):
        parts += [standings_table(reading, brief=True), advice.sentence]
        parts += [*(f"- {caveat}" for caveat in advice.caveats), not_stopped(reading)]
    elif best := strongest(reading.gather(result.bounds)):
        thief = f"A thief with {best.knows} who could tell the false answers from true ones"
        parts.append(f"{thief} would reach {format_ratio(best.ratio)} of your model's score.")
    parts += ["", *monitor_sentences(reading), *watermark_sentences(reading), ""]

    if further := (advisor := Advisor(reading)).steps[1:]:  # the first is the verdict's own
        parts.append("Further steps:")
    for step in further:
        parts += [f"- {step.text}", *(f"     {command}" for command in step.commands)]
    parts += [advisor.note, "", f"{result.model.name}: {headline(reading)}"]
    if preprocessing := result.model.preprocessing:
        # A note about detected preprocessing says the same and more, so it takes this line's place.
        preprocessing = next((note for note in result.notes if preprocessing in note), preprocessing)
        parts.append(f"Preprocessing: {preprocessing}")
    parts += [f"Note: {note}" for note in result.notes if note != preprocessing]

    parts += ["", LOWER_BOUND, *(f"- {doubt}" for doubt in verdict.doubts)]
    parts += [f"Check ({check.id}): {check.message}" for check in result.checks]
    if not (standing := Standing(reading)).failure:  # a failure comes as an error
        parts += ["", *standing.sentences]
    return to_lines(*parts)


def plan_summary(planned: Result) -> list[str]:
    """Say what an audit will do, and every doubt about it that needs no score."""
    plan = planned.settings
    runs = f"{counted(plan['planned_runs'], 'run')} of {', '.join(plan['attack'])}"
    queries = f"{plan['planned_queries']:,} queries in all, {planned.data.evaluation_images:,} to evaluate"
    lines = [f"Plan: {runs}; up to {queries}."]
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
    if blocking := Standing(Reading(planned)).obstacles:
        lines.append("As planned, a poor clone would show nothing, and a limit could not pass:")
        lines += [f"- {doubt.reason} {doubt.fix}" for doubt in blocking]
    return to_lines(*lines)


def render_markdown(result: Result) -> str:
    """Write the verdict, the limits and the main tables as GitHub's Markdown."""
    reading, verdict = Reading(result), result.verdict
    parts = [
        f"## Extraction audit of {markdown_text(result.model.name)}",
        f"**{markdown_text(verdict.headline)}**",
        *map(markdown_text, verdict.paragraphs),
        # Unlike a fence, an indented block cannot be closed by anything in a path.
        "\n".join(f"    {plain(command)}" for command in verdict.commands),
        markdown_text(Advisor(reading).note if verdict.commands else ""),
        markdown_text(" ".join(Standing(reading).sentences)),
    ]
    tables = [thieves_table(reading), baseline_table(reading)]
    tables += [standings_table(reading)] if reading.is_comparison else []
    parts += [to_markdown(table).rstrip() for table in tables if table.rows]
    said = headline(reading), *remarks(reading), *monitor_sentences(reading), *watermark_sentences(reading)
    parts += [markdown_text(" ".join(said)), f"**{LOWER_BOUND}**"]
    parts.append("\n".join(f"- {markdown_text(doubt)}" for doubt in verdict.doubts))
    return "\n\n".join(filter(None, parts)) + "\n"


def render_junit(result: Result) -> str:
    """Write one JUnit test case for each kind of thief. A case passes only by keeping within a limit."""
    each = Standing(Reading(result)).outcomes
    tally = [status for status, _ in each.values()].count
    totals = {"failures": tally("failed"), "errors": tally("inconclusive"), "skipped": tally("skipped")}
    counts = {name: str(count) for name, count in (totals | {"tests": len(each)}).items()}
    root = ElementTree.Element("testsuites", counts)
    name = plain(f"cloneward: {result.model.name}")
    suite = ElementTree.SubElement(root, "testsuite", counts, name=name, timestamp=result.created[:19])
    for kind, (status, message) in each.items():
        seconds = sum(run.seconds for run in result.runs if run.knowledge == kind)
        named = {"classname": "cloneward.audit", "name": kind, "time": f"{seconds:.1f}"}
        case = ElementTree.SubElement(suite, "testcase", named)
        if status in _JUNIT_TAGS:
            ElementTree.SubElement(case, _JUNIT_TAGS[status], message=plain(message))
        ElementTree.SubElement(case, "system-out").text = plain(message)
    ElementTree.SubElement(suite, "system-out").text = str(result.verdict)
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True).decode() + "\n"


def headline(reading: Reading) -> str:
    """Say what the model scored, on what, and what honest users get behind its defense."""
    result, data = reading.result, reading.data
    images = f"{counted(data.evaluation_images, 'image')} of {data.name}"
    if (threshold := result.model.threshold) is not None:
        images += f", at the threshold {threshold:g}"
    scored = f"{reading.measure.capitalize()} {percent(reading.reference, 2)} on {images}."
    unlabelled = f"Scored on {images}. They have no labels, so the score is agreement with your model."
    said = [scored if data.labelled else unlabelled]
    if data.labelled and data.balanced:
        said.append(f"Its plain accuracy is {percent(result.targets[0].accuracy, 2)}.")
    for target in () if reading.is_comparison else result.targets[1:]:
        score = percent(reading.score(target), 2)
        said.append(f"Behind {target.defense}, honest {reading.measure} is {score}.")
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


def remarks(reading: Reading) -> Iterator[str]:
    """Say what a reader needs in order to read the thieves' figures rightly."""
    result, data = reading.result, reading.data
    if (worst := reading.worst) is None:
        return
    if result.base:
        yield result.base.sentence

    if (customer := reading.thieves[-1]).knowledge == "field-images" and customer.group.finished:
        count = customer.group.queries
        said = f"The thief with {customer.thief} pays for {reading.priced(count)}"
        if reading.money(count) is None:
            said += ", which --price turns into money"
        said += f". Having those images labelled would cost {reading.money(count, labels=True)}"
        if result.settings.get("label_price") is None:
            said += f", at an assumed {DEFAULT_LABEL_PRICE} for 1,000 labels, which --label-price sets"
        yield f"{said}."
        if not result.settings.get("field"):
            yield (
                "Those images are from the training split, so your model has seen them, and may answer them "
                "better than it would a thief's own. Give others with --field."
            )

    if (at := reading.rarest) is not None:
        own = result.targets[0].class_accuracy
        model = f"your model finds {percent(own[at])} and " if data.labelled else ""
        clone = mean_percent((run.class_accuracy or run.class_fidelity)[at] for run in worst.group.finished)
        yield (
            "The classes are uneven, so the scores are balanced: each class counts equally. "
            f"Of the {counted(data.class_sizes[at], 'image')} of the rarest class, {data.class_names[at]}, "
            f"{model}the clone made with {worst.thief} finds {clone}."
        )

    if reading.lead > 0 and reading.guessing >= _HIGH_GUESSING * reading.reference:
        kept = format_ratio(max((worst.score or 0.0) - reading.guessing, 0) / reading.lead)
        yield (
            f"Guessing alone scores {percent(reading.guessing)} here, so any share looks high and any gain "
            f"small. The clone made with {worst.thief} has {kept} of your model's lead over guessing."
        )


def monitor_sentences(reading: Reading) -> Iterator[str]:
    """Say which thieves the server's monitor noticed in every run, and which it did not."""
    watched = [(group, found) for group in reading.groups if (found := group.detection)]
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


def watermark_sentences(reading: Reading) -> Iterator[str]:
    """Say against how many of the clones that are worth having `verify` would give strong evidence."""
    if not (verified := [group for group in reading.groups if group.marks]):
        return
    useful = [group for group in verified if group.grade is not Grade.WEAK]
    missed = [group for group in useful if not all(is_strong(mark.p_value) for mark in group.marks)]
    if useful:
        caught = f"{len(useful) - len(missed)} of {counted(len(useful), 'clone')}"
        yield f"By the watermark, verify would give {STRONG_WORDS} against {caught}."
    if weak := len(verified) - len(useful):
        yield f"The watermark's count leaves out {counted(weak, 'clone')} near guessing."
    if best := strongest(missed):
        yield (
            f"The best clone with no such evidence has {format_ratio(best.ratio)} of your model's score, "
            f"and was made with {best.knows}, from {best.trained_on}."
        )
    if not any(group.trained_on == SEES["label"] for group in verified):
        yield "No thief here kept only the labels, which is the easiest way to avoid the mark."
