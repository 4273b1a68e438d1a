"""What `harden` tells the owner: what the defense stops, and the price that honest users pay."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from cloneward.evaluation.doubts import POOL, leaking_source, source_name
from cloneward.evaluation.result import TargetResult
from cloneward.evaluation.wording import p_value_text, percent
from cloneward.reporting.tables.defenses import cost_table, foreign_table, rejection_table, shift_table
from cloneward.reporting.tables.table import to_lines
from cloneward.verification.record import STRONG_WORDS
from cloneward.verification.ties import answers_needed
from cloneward_runtime.ties import TieBreaks
from cloneward_runtime.watch import PRICE

if TYPE_CHECKING:
    from cloneward.evaluation.acceptance import StatedCost


def hardening_summary(
    before: TargetResult,
    after: TargetResult,
    class_names: Sequence[str] | None,
    notes: Sequence[str],
    photos: bool = False,
    cost: "StatedCost | None" = None,
    mark_p_value: float | None = None,
    ties: TieBreaks | None = None,
) -> list[str]:
    """Return the lines that a terminal shows when a model has been hardened."""
    strength = f" at strength {after.strength:.3g}" if after.strength else ""
    marked = ", with a watermark" if after.watermark and after.defense != "watermark" else ""
    lines = [
        f"{after.defense}{strength}{marked}. "
        f"Its answers differ from the model's by {after.l1:.3f} in l1, on average."
    ]
    if after.gate:
        lines.append(f"Its gate reads {after.gate}.")
    if cost:
        lines.append(_cost_sentences(cost, after.accuracy is not None, class_names))
    if after.rejected and after.settings.get("mode", "count") != "count":
        lines.append(_credit_sentences(after.rejected.share))
    if mark_p_value is not None:
        lines.append(
            f"verify finds the mark in this model's own answers, at p = {p_value_text(mark_p_value)}."
        )
    lines.append(_tie_sentences(ties))
    rarest = cost.rare_class if cost else None
    costs, shifts = cost_table([before, after], rarest), shift_table([before, after], rarest is not None)
    for table in (costs, shifts, rejection_table(after, class_names), foreign_table(after)):
        if table.rows:
            lines += ["", *to_lines(table)]
        elif table is shifts and table.note:
            lines.append(table.note)
    if last := [*_warnings(after, photos), *(f"Note: {note}" for note in notes)]:
        lines += ["", *last]
    return lines


def _cost_sentences(cost: "StatedCost", labelled: bool, class_names: Sequence[str] | None) -> str:
    if not cost.images:
        return "It changes no decision."
    text = (
        f"Honest users lose at most {_rounded_up(cost.points)} points of "
        f"{'accuracy' if labelled else 'agreement'}, with 90% confidence, going by {cost.images:,} "
        f"{cost.split} images."
    )
    if cost.rare_class is None:
        return text
    name = class_names[cost.rare_class] if class_names else cost.rare_class
    return (
        f"{text} The rare class {name} has only {cost.rare_images:,} test images, which show that it "
        f"loses at most {_rounded_up(cost.rare_points)} points of recall."
    )


def _credit_sentences(rejected: float) -> str:
    outcome = (
        "so an established customer almost never gets a false answer"
        if rejected < 1 / (2 * PRICE)
        else "which may not cover all that this gate rejects"
    )
    return (
        f"That is the cost to a new or unnamed client. Under serve or Shield, every {PRICE} distinct images "
        f"that the gate accepts buy a named client one true answer to a rejected one, {outcome}."
    )


def _tie_sentences(ties: TieBreaks | None) -> str:
    if ties is None:
        return (
            "--keep-evidence will not work with this file. It needs a model that gives probabilities, and a "
            "defense that leaves some of --max-accuracy-drop."
        )
    if (answers := answers_needed(ties)) is None:
        return "No test image is a tie, so --keep-evidence may keep too little for verify to find a clone."
    return (
        f"With --keep-evidence, {percent(ties.share)} of images are ties, and honest users lose about "
        f"{_rounded_up(ties.drop)} points more. A clone that was trained on the labels of about "
        f"{answers:,} images like your test split then gives {STRONG_WORDS}."
        + " No tie takes a decision away from a rare class."
        * bool(ties.spared)
    )


def _rounded_up(points: float) -> str:
    return f"{max(0, math.ceil(100 * points)) / 100:.2f}"


def _warnings(target: TargetResult, photos: bool) -> Iterator[str]:
    stated = target.watermark
    # Only of the mark alone: another defense adds its own distance.
    if target.defense == "watermark" and (
        target.l1 > 1.1 * stated["l1"] or 1 - target.fidelity > 1.5 * stated["flips"]
    ):
        yield (
            "Warning: the watermark changes the test split's answers more than was stated. Its strength was "
            "solved on images of which the model is surer. Give --validation images that it has not seen."
        )
    if leak := leaking_source(target):
        source, share = leak
        pool = "more images like those in --pool, or " if source == POOL else ""
        yield (
            f"Warning: {percent(share)} of {source_name(source)} pass the gate and get true answers, so a "
            f"thief who sends such images can still clone your model. Give {pool}more training images, or "
            "raise --max-accuracy-drop and decoy's max_strength. Then audit the hardened model."
        )
    if photos and target.foreign_passed and POOL not in target.foreign_passed:
        yield (
            "Warning: no unrelated photos were tried, and they pass far more often than generated images do. "
            "Give a thousand or so with --pool: they tighten the gate, and some are kept to test it."
        )
