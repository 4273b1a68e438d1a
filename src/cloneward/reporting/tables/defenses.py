"""Tables of what each defense stops, what it costs honest users, and what has changed since a baseline."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from operator import attrgetter

from cloneward.evaluation.doubts import source_name
from cloneward.evaluation.findings import KNOWLEDGE, REAL_IMAGES, Finding, Grade, Reading, score_of, strongest
from cloneward.evaluation.recommendation import shifted_scores
from cloneward.evaluation.result import UNDEFENDED, Rate, RunResult, TargetResult
from cloneward.evaluation.verdict import Standing
from cloneward.evaluation.wording import MISSING, SEES, format_ratio, in_words, percent
from cloneward.reporting.tables.table import Table

_CLASSES_SHOWN = 12
_TARGETS_ACROSS = 4
"""Up to this many targets get a column each. More get a row each."""


def standings_table(reading: Reading, *, brief: bool = False) -> Table:
    """Tabulate the undefended model, then the defenses from the strongest. `brief` fits a terminal."""
    ranked, measure = [], reading.measure
    for target in reading.result.targets:
        best, honest = strongest(reading.against(target.defense, real_images=False)), reading.score(target)
        defended = target.defense != UNDEFENDED
        row = {
            "Defense": target.name,
            "No real images": _best_clone(reading, target, real_images=False),
            "Real ones": _best_clone(reading, target, real_images=True),
            "Honest": percent(honest, 2),
            "Change": f"{100 * (honest - reading.reference):+z.2f}" if defended else MISSING,
            "Limit": "over" if target.within_limit is False else "",
            "Best attack without images": best.name if best and not brief else "",
        }
        ranked.append(((defended, best.score if best else math.inf), row))
    note = f"On the left is the best clone's share of your model's {measure}. Change is in points."
    rows = [row for _, row in sorted(ranked, key=lambda pair: pair[0])]
    return Table.of("Each defense against its best thief", rows, note)


def _best_clone(reading: Reading, target: TargetResult, real_images: bool) -> str:
    best = strongest(tried := reading.against(target.defense, real_images=real_images))
    if all(group.finished for group in tried):
        return format_ratio(best.ratio if best else None)
    return f"{format_ratio(best.ratio)}, some failed" if best else "failed"


def not_stopped(reading: Reading) -> str:
    """Say what became of the thieves with real images, who look like honest users."""
    tried = [f for f in reading.findings if f.knowledge in REAL_IMAGES and f.defense != UNDEFENDED]
    scored = sorted((f for f in tried if f.ratio is not None), key=lambda finding: finding.score or 0)
    if not scored:
        return (
            f"The thief with real images {'failed' if tried else 'was not run'}, so nothing here shows "
            "that a defense stops one. Such queries look like an honest user's: assume that they get through."
        )
    best_against_each = {finding.defense: finding for finding in scored}
    least = min(best_against_each.values(), key=lambda finding: finding.score or 0)
    if least.group.grade is not Grade.USABLE:
        return f"{least.sentence} More images or more queries may take that higher."
    return f"No defense here stopped the thief with real images. {least.sentence}"


def cost_table(targets: Sequence[TargetResult], rarest: int | None) -> Table:
    """Tabulate what honest users get on clean images. `rarest` is the rarest class, if they are uneven."""
    undefended, balanced, rows = targets[0], rarest is not None, []
    marked = any(target.watermark for target in targets)
    for target in targets:
        score, ms = score_of(target, balanced), target.latency_ms
        recall = target.class_accuracy[rarest] if rarest is not None and target.class_accuracy else None
        row = {
            "Defense": target.name,
            "Strength": MISSING if target.strength is None else f"{target.strength:.3g}",
            "Balanced score": percent(score if balanced else None, 2),
            "Rarest class found": percent(recall),
            "Accuracy": percent(target.accuracy, 2),
            "Same top class": percent(target.fidelity, 2),
            "Points lost": f"{100 * (score_of(undefended, balanced) - score):z.2f}",
            "l1": f"{target.l1:.3f}",
            "Rejected": percent(target.rejected.share if target.rejected else None, 2),
            "Latency, ms": f"{ms:,.1f}" if ms else MISSING,
            "Slowdown": f"{ms / undefended.latency_ms:.2f}x" if ms and undefended.latency_ms else MISSING,
        }
        if marked:  # a mark changes the probabilities, and hardly any class
            row["Mean confidence"] = percent(target.confidence)
            row["Calibration error"] = percent(target.calibration_error)
            row["Log loss"] = MISSING if target.log_loss is None else f"{target.log_loss:.3f}"
        rows.append(row)
    note = "l1 is the mean distance from the undefended model's probabilities, from 0 to 2."
    if marked:
        note += " The calibration error is the mean gap between confidence and accuracy, over 15 bins."
    if undefended.latency_batch:
        note += f" Latency is the median time for a batch of {undefended.latency_batch}."
    table = Table.of("Cost on clean test images", rows, note)
    return table if len(targets) > _TARGETS_ACROSS else table.transposed("")


def shift_table(targets: Sequence[TargetResult], balanced: bool) -> Table:
    """Tabulate what honest users score on shifted images. The undefended model comes first in `targets`."""
    unseen = {kind for target in targets for kind in target.unseen_shifts}
    rows, telling = [], shifted_scores(targets, balanced)
    for kind in sorted(telling, key=unseen.__contains__):
        row, scores = {"Shift": f"{kind}†" if kind in unseen else kind}, telling[kind]
        row |= {target.name: percent(score) for target, score in zip(targets, scores, strict=True)}
        if len(scores) == 2:
            row["Points lost"] = f"{100 * (scores[0] - scores[1]):z.2f}"
        rows.append(row)
    note = "† A kind of shift that no defense trained on." if unseen.intersection(telling) else ""
    if untold := ", ".join(kind for kind in targets[0].shifted_accuracy if kind not in telling):
        note += f" The cost is unknown under {untold}, where the model itself is near guessing."
    title = f"Honest {'balanced ' if balanced else ''}accuracy on shifted images"
    table = Table.of(title, rows, note.strip())
    return table.transposed("Defense") if rows and len(targets) > _TARGETS_ACROSS else table


def rejection_table(target: TargetResult, class_names: Sequence[str] | None) -> Table:
    """Tabulate the honest images that a gate rejects, overall and for the classes that suffer most."""
    names = dict(enumerate(class_names or ()))
    rates = [(names.get(at, str(at)), rate) for at, rate in enumerate(target.class_rejected) if rate.total]
    worst = sorted(rates, key=lambda named: -named[1].share)[:_CLASSES_SHOWN]
    note = f"These are the {len(worst)} worst of {len(rates):,} classes." if len(rates) > len(worst) else ""
    title = f"Honest images that the gate of {target.defense} rejects"
    rows = [_rate_row(*named) for named in [("all", target.rejected), *worst]] if target.rejected else []
    return Table(title, ["Class", "Images", "Rejected", "95% interval"], rows, note)


def foreign_table(target: TargetResult) -> Table:
    """Tabulate the foreign images that a gate lets through, by their source."""
    rows = [_rate_row(source_name(name), rate) for name, rate in target.foreign_passed.items()]
    title = f"Foreign images that pass the gate of {target.defense}"
    note = "The gate was fitted on none of these images, and on a generated kind only if it says learnt."
    return Table(title, ["Source", "Images", "Pass", "95% interval"], rows, note)


def _rate_row(name: str, rate: Rate) -> list[str]:
    return [name, f"{rate.total:,}", percent(rate.share, 2), f"{100 * rate.low:.2f} to {rate.high:.2%}"]


def baseline_table(reading: Reading) -> Table:
    """Tabulate each score beside that of the baseline, with whatever keeps the two from being compared."""
    result, earlier = reading.result, reading.result.baseline
    if earlier is None:
        return Table.of("", [])
    unlike = ["other test images"] if earlier.data.sha256 != result.data.sha256 else []
    both = Reading(earlier), reading
    if len({(each.measure, each.result.model.threshold) for each in both}) > 1:
        unlike.append("another measure")
    served = [each.score(each.result.targets[0 if each.is_comparison else -1]) for each in both]
    rows = [_change_row("Honest users", served, unlike)]
    before, after = ({(f.knowledge, f.group.sees): f for f in each.audited} for each in both)
    for key in product(KNOWLEDGE, SEES.values()):
        old, new = before.get(key), after.get(key)
        if named := new or old:
            scores = [finding.score if finding else None for finding in (old, new)]
            rows.append(_change_row(f"Thief with {named.name}", scores, unlike + _differences(old, new)))
    note = f"Before is the audit of {earlier.model.name} on {earlier.created[:10]}. Change is in points."
    if earlier.cloneward != result.cloneward:
        note += f" It ran on cloneward {earlier.cloneward}, whose attacks may have been weaker or stronger."
    for name, each in zip(("earlier", "present"), both, strict=True):
        if blocking := Standing(each).obstacles:
            note += f" In the {name} audit, the risk may be higher than it shows. {blocking[0].reason}"
    return Table.of("Before and after", rows, note)


def _change_row(name: str, scores: Sequence[float | None], reasons: list[str]) -> dict[str, str]:
    before, after = scores
    change = MISSING if before is None or after is None or reasons else f"{100 * (after - before):+z.1f}"
    row = {"Score of": name, "Before": percent(before), "After": percent(after), "Change": change}
    return row | {"Not comparable": in_words(reasons) if reasons else ""}


def _differences(before: Finding | None, after: Finding | None) -> list[str]:
    if before is None or after is None:
        return [f"not tried {'before' if before is None else 'now'}"]
    if before.inconclusive or after.inconclusive:
        return ["inconclusive"]
    # The first release counted a thief's images, and kept no hash of them.
    hashed = all(finding.group.first.images_sha256 for finding in (before, after))
    means: dict[str, Callable[[RunResult], object]] = {
        "another budget": attrgetter("budget"),
        "other attacks": attrgetter("variant"),
        "another clone": lambda run: (run.clone, frozenset(run.backbones)),
        "other images": attrgetter("images_sha256" if hashed else "attacker_images"),
    }
    # The attacks that are aimed at a defense rightly come with it.
    old, new = ([g.first for g in finding.groups if not g.first.defense_aware] for finding in (before, after))
    return [difference for difference, of in means.items() if set(map(of, old)) != set(map(of, new))]
