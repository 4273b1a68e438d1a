"""What `harden` tells the owner: what the defense stops, and the price that honest users pay."""

import math
from collections.abc import Iterator

from cloneward.api.harden import HardenedModel
from cloneward.defenses.meco import HeadGuard, MecoGuard
from cloneward.defenses.watermark import without_mark
from cloneward.evaluation.doubts import POOL, leaking_source, source_name
from cloneward.evaluation.wording import p_value_text, percent
from cloneward.reporting.tables.defenses import cost_table, foreign_table, rejection_table, shift_table
from cloneward.reporting.tables.table import to_lines
from cloneward.verification.record import STRONG_WORDS
from cloneward.verification.ties import answers_needed
from cloneward_runtime.watch import PRICE


def hardening_summary(hardened: HardenedModel) -> list[str]:
    """Return the lines that a terminal shows when a model has been hardened."""
    after, rarest = hardened.after, hardened.cost.rare_class
    shifts = shift_table([hardened.before, after], rarest is not None)
    tables = [cost_table([hardened.before, after], rarest), shifts if shifts.rows else shifts.note]
    tables += [rejection_table(after, hardened.class_names), foreign_table(after), ""]
    notes = (f"Note: {note}" for note in hardened.notes)
    return to_lines(*_promises(hardened), *tables, *_warnings(hardened), *notes)


def _promises(hardened: HardenedModel) -> Iterator[str]:
    after, cost, ties = hardened.after, hardened.cost, hardened.ties
    name = after.defense + (f" at strength {after.strength:.3g}" if after.strength else "")
    name += ", with a watermark" if after.watermark and after.defense != "watermark" else ""
    yield f"{name}. Its answers differ from the model's by {after.l1:.3f} in l1, on average."
    if isinstance(guard := without_mark(hardened.guard), MecoGuard):
        solved = "" if guard.gamma is None else f", for which training ended at gamma={guard.gamma:.3g}"
        bound = f", within tau={tau:g}{solved}" if (tau := after.settings["tau"]) else ""
        yield f"Its noise alone moves an answer by {after.perturbation_l1:.3f} in l1{bound}."
        if isinstance(guard, HeadGuard):
            trained = "a head on its features" if guard.network else "nothing"
            yield f"Your model's weights are as they were, and {trained} was trained to undo the noise."
    if after.gate:
        yield f"Its gate reads {after.gate}."
    if cost.images:
        yield (
            f"Honest users lose at most {_rounded_up(cost.points)} points of "
            f"{'agreement' if after.accuracy is None else 'accuracy'}, with 90% confidence, going by "
            f"{cost.images:,} {cost.split} images."
        )
    else:
        yield "It changes no decision."
    if cost.images and (rare := cost.rare_class) is not None:
        yield (
            f"The rare class {hardened.class_names[rare] if hardened.class_names else rare} has only "
            f"{cost.rare_images:,} test images, which show that it loses at most "
            f"{_rounded_up(cost.rare_points)} points of recall."
        )
    if after.rejected and after.settings.get("mode", "count") != "count":
        outcome = "which may not cover all that this gate rejects"
        if after.rejected.share < 1 / (2 * PRICE):
            outcome = "so an established customer almost never gets a false answer"
        yield (
            f"That is the cost to a new or unnamed client. Under serve or Shield, every {PRICE} distinct "
            f"images that the gate accepts buy a named client one true answer to a rejected one, {outcome}."
        )
    if (p_value := hardened.mark_p_value) is not None:
        yield f"verify finds the mark in this model's own answers, at p = {p_value_text(p_value)}."
    if ties is None:
        yield (
            "--keep-evidence will not work with this file. It needs a model that gives probabilities, and a "
            "defense that leaves some of --max-accuracy-drop."
        )
    elif (answers := answers_needed(ties)) is None:
        yield "No test image is a tie, so --keep-evidence may keep too little for verify to find a clone."
    else:
        spared = " No tie takes a decision away from a rare class." if ties.spared else ""
        yield (
            f"With --keep-evidence, {percent(ties.share)} of images are ties, and honest users lose about "
            f"{_rounded_up(ties.drop)} points more. A clone that was trained on the labels of about "
            f"{answers:,} images like your test split then gives {STRONG_WORDS}.{spared}"
        )


def _rounded_up(points: float) -> str:
    return f"{max(0, math.ceil(100 * points)) / 100:.2f}"


def _warnings(hardened: HardenedModel) -> Iterator[str]:
    target, stated = hardened.after, hardened.after.watermark
    # Only of the mark alone: another defense adds its own distance.
    if target.defense == "watermark" and (
        target.l1 > 1.1 * stated["l1"] or 1 - target.fidelity > 1.5 * stated["flips"]
    ):
        yield (
            "Warning: the watermark changes the test split's answers more than was stated. Its strength was "
            "solved on images of which the model is surer. Give --validation images that it has not seen."
        )
    if target.defense == "meco" and hardened.shape.is_photo:
        yield "Warning: on the photo models we tried, meco barely slowed a thief. Prefer --defense decoy."
    if leak := leaking_source(target):
        source, share = leak
        pool = "more images like those in --pool, or " if source == POOL else ""
        yield (
            f"Warning: {percent(share)} of {source_name(source)} pass the gate and get true answers, so a "
            f"thief who sends such images can still clone your model. Give {pool}more training images, or "
            "raise --max-accuracy-drop and decoy's max_strength. Then audit the hardened model."
        )
    if not hardened.shape.is_small_grayscale and target.foreign_passed and POOL not in target.foreign_passed:
        yield (
            "Warning: no unrelated photos were tried, and they pass far more often than generated images do. "
            "Give a thousand or so with --pool: they tighten the gate, and some are kept to test it."
        )
