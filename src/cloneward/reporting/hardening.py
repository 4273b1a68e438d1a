"""What `harden` tells the owner: what the defense stops, and the price that benign users pay."""

from collections.abc import Sequence

from cloneward.evaluation.result import Rate, TargetResult
from cloneward.evaluation.seed_groups import score_of
from cloneward.reporting.gates import foreign_table, gate_warnings
from cloneward.reporting.tables.table import Table, to_text
from cloneward.reporting.text import percent
from cloneward.reporting.watermark import calibration_table, mark_warnings

_CLASSES_SHOWN = 12


def hardening_summary(
    before: TargetResult,
    after: TargetResult,
    class_names: Sequence[str] | None,
    notes: Sequence[str],
    photos: bool = False,
) -> list[str]:
    strength = f" at strength {after.strength:.3g}" if after.strength else ""
    marked = ", with a watermark" if after.watermark and after.defense != "watermark" else ""
    lines = [
        f"{after.defense}{strength}{marked}. "
        f"Its answers differ from the model's by {after.l1:.3f} in l1, on average."
    ]
    lines += [f"Its gate reads {after.gate}."] * bool(after.gate)
    lines += ["", *to_text(_accuracy_table(before, after)).splitlines()]
    if after.watermark:
        lines += ["", *to_text(calibration_table([before, after])).splitlines()]
        lines += [line for warning in mark_warnings(after) for line in ("", warning)]
    if after.rejected:
        lines += [
            "",
            *to_text(_rejection_table(after.rejected, after.class_rejected, class_names)).splitlines(),
        ]
    if after.foreign_passed:
        lines += ["", *to_text(foreign_table(after)).splitlines()]
        lines += [line for warning in gate_warnings(after, photos) for line in ("", warning)]
    return lines + ([""] if notes else []) + [f"Note: {note}" for note in notes]


def _accuracy_table(before: TargetResult, after: TargetResult) -> Table:
    scores = {"clean": (score_of(before) or 0, score_of(after) or 0)}
    for name, score in after.shifted_accuracy.items():
        scores[f"{name} (unseen)" if name in after.unseen_shifts else name] = (
            before.shifted_accuracy[name],
            score,
        )
    rows = [
        [name, percent(old, 2), percent(new, 2), f"{100 * (old - new):.2f}"]
        for name, (old, new) in scores.items()
    ]
    title = "Accuracy on the test split" if after.accuracy is not None else "Agreement on the test split"
    return Table(title, ["Images", "Before", "After", "Points lost"], rows)


def _rejection_table(overall: Rate, by_class: Sequence[Rate], class_names: Sequence[str] | None) -> Table:
    names = dict(enumerate(class_names or ()))
    rates = [(names.get(index, str(index)), rate) for index, rate in enumerate(by_class) if rate.total]
    worst = sorted(rates, key=lambda named: -named[1].share)[:_CLASSES_SHOWN]
    rows = [
        [name, percent(rate.share, 2), f"{percent(rate.low, 2)} to {percent(rate.high, 2)}"]
        for name, rate in [("all", overall), *worst]
    ]
    note = f"These are the {len(worst)} worst of {len(rates)} classes." if len(rates) > len(worst) else ""
    return Table("Honest images that the gate rejects", ["Class", "Rejected", "95% interval"], rows, note)
