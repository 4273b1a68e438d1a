"""A result's verdict, and the figures that stand under it in the terminal, on the page and in summary.md."""

from collections.abc import Iterator

from cloneward.errors import counted
from cloneward.evaluation.findings import (
    MOST_OF_THE_GAIN,
    Finding,
    audited,
    by_thief,
    foremost,
    money,
    priced,
)
from cloneward.evaluation.result import Result, RunResult
from cloneward.evaluation.seed_groups import Grade, format_ratio, groups, is_comparison, strongest
from cloneward.evaluation.verdict import Verdict
from cloneward.evaluation.wording import MISSING, SEES, in_words, mean_percent, percent, ratio_text
from cloneward.options.commands import DEFAULT_LABEL_PRICE
from cloneward.reporting.tables.table import Table
from cloneward.verification.record import STRONG_WORDS, is_strong

_HIGH_GUESSING = 0.5
"""Of the model's score. From here on, a share of that score misleads."""


def verdict(result: Result) -> Verdict:
    """Return the conclusion that a result's report opens with, as `result.verdict` does."""
    return result.verdict


def starting_point(run: RunResult) -> str:
    """Say what a run's clone started from, in words that complete "The clone"."""
    if run.backbones:
        return f"is a head on the public backbone{'s' * (len(run.backbones) > 1)} {in_words(run.backbones)}"
    if run.prior == "pretrained":
        return f"was fine-tuned from the public weights {run.clone}"
    return "was trained from scratch"


def thieves_table(result: Result) -> Table:
    """Tabulate what each thief gets from the model as it was given, narrowly enough for a terminal."""
    found = by_thief(audited(result)) if is_comparison(result) else audited(result)
    rows = [
        {
            "Thief has": finding.name,
            "Of model": ratio_text(finding.group),
            "Clone": percent(finding.score),
            "No query": percent(finding.no_query),
            "API adds": "unknown" if finding.inconclusive else f"{100 * max(finding.gain or 0, 0):.1f}",
            "Queries": f"{needed:,}" if (needed := finding.queries_needed) else MISSING,
            "Cost": (money(result, needed) if needed else None) or MISSING,
            "At ten times": str(finding.forecast or MISSING),
        }
        for finding in found
    ]
    note = (
        f"What the API adds is in points, and the queries shown buy {MOST_OF_THE_GAIN:.0%} of it. The clone "
        "at ten times the budget is an estimate."
    )
    return Table.of("", rows, note)


def figures(finding: Finding) -> dict[str, str]:
    """Return a finding's figures by their names on the page, which leaves out an empty one."""
    needed, forecast = finding.queries_needed, finding.forecast
    return {
        "Clone": percent(finding.score),
        "With no query": percent(finding.no_query) + (", guessing" if finding.guesses else ""),
        "The API adds": finding.gain_text,
        f"For {MOST_OF_THE_GAIN:.0%} of the gain": priced(finding.result, needed) if needed else "",
        "Ten times the queries": f"about {forecast}" if forecast else "",
    }


def remarks(result: Result) -> list[str]:
    """List what a reader needs in order to read the thieves' figures rightly."""
    thieves = by_thief(audited(result))
    if (worst := foremost(thieves)) is None:
        return []
    base = [result.base.sentence] if result.base else []
    return [*base, *_labelling(thieves[-1]), *_rarest_class(worst), *_guessing(worst)]


def _labelling(finding: Finding) -> Iterator[str]:
    result = finding.result
    if finding.knowledge != "field-images" or finding.group is None:
        return
    count = finding.group.queries
    said = f"The thief with {finding.thief} pays for {priced(result, count)}"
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


def _rarest_class(worst: Finding) -> Iterator[str]:
    result, data = worst.result, worst.result.data
    if not data.balanced or worst.group is None:
        return
    at, runs = data.rarest, worst.group.finished
    images = f"{counted(data.class_sizes[at], 'image')} of the rarest class, {data.class_names[at]}"
    clone = mean_percent((run.class_accuracy or run.class_fidelity)[at] for run in runs)
    model = f"your model finds {percent(result.targets[0].class_accuracy[at])} and " if data.labelled else ""
    yield (
        "The classes are uneven, so the scores are balanced: each class counts equally. "
        f"Of the {images}, {model}the clone made with {worst.thief} finds {clone}."
    )


def _guessing(worst: Finding) -> Iterator[str]:
    group = worst.groups[0]
    if group.lead > 0 and group.guessing >= _HIGH_GUESSING * group.reference:
        kept = max((worst.score or 0.0) - group.guessing, 0) / group.lead
        yield (
            f"Guessing alone scores {percent(group.guessing)} here, so any share looks high and any gain "
            f"small. The clone made with {worst.thief} has {format_ratio(kept)} of your model's lead over "
            "guessing."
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
