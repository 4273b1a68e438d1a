"""An audit beside an earlier one, and whatever keeps the two from being compared."""

from collections.abc import Iterator

from cloneward.evaluation.doubts import obstacles
from cloneward.evaluation.findings import ANSWERS, KNOWLEDGE, Finding, audited
from cloneward.evaluation.result import Result
from cloneward.evaluation.seed_groups import honest_score, is_comparison
from cloneward.evaluation.wording import MISSING, in_words, percent
from cloneward.reporting.tables.table import Table


def baseline_table(result: Result) -> Table | None:
    """Tabulate each score before and after, if the audit had a baseline."""
    if (earlier := result.baseline) is None:
        return None
    before, after = ({(f.knowledge, f.answers): f for f in audited(each)} for each in (earlier, result))
    unlike = list(_unlike_audits(earlier, result))
    rows = [_row("Honest users", _served_score(earlier), _served_score(result), unlike)]
    for key in ((kind, mode) for kind in KNOWLEDGE for mode in ANSWERS):
        old, new = before.get(key), after.get(key)
        if named := new or old:
            reasons = [*unlike, *_unlike_thieves(old, new)]
            was, now = (finding.score if finding else None for finding in (old, new))
            rows.append(_row(f"Thief with {named.name}", was, now, reasons))
    note = f"Before is the audit of {earlier.model.name} on {earlier.created[:10]}. Change is in points."
    if earlier.cloneward != result.cloneward:
        note += f" It ran on cloneward {earlier.cloneward}, whose attacks may have been weaker or stronger."
    for name, each in (("earlier", earlier), ("present", result)):
        if blocking := obstacles(each):
            note += f" In the {name} audit, the risk may be higher than it shows. {blocking[0].reason}"
    return Table.of("Before and after", rows, note)


def _row(name: str, before: float | None, after: float | None, reasons: list[str]) -> dict[str, str]:
    change = None if before is None or after is None or reasons else after - before
    return {
        "Score of": name,
        "Before": percent(before),
        "After": percent(after),
        "Change": MISSING if change is None else f"{100 * change:+z.1f}",
        "Not comparable": in_words(reasons) if reasons else "",
    }


def _served_score(result: Result) -> float:
    return honest_score(result, result.targets[0 if is_comparison(result) else -1])


def _unlike_audits(before: Result, after: Result) -> Iterator[str]:
    if before.data.sha256 != after.data.sha256:
        yield "other test images"
    if before.data.measure != after.data.measure or before.model.threshold != after.model.threshold:
        yield "another measure"


def _unlike_thieves(before: Finding | None, after: Finding | None) -> Iterator[str]:
    if before is None or after is None:
        yield f"not tried {'before' if before is None else 'now'}"
    elif before.inconclusive or after.inconclusive:
        yield "inconclusive"
    else:
        # The first release counted a thief's images, and kept no hash of them.
        hashed = all(finding.groups[0].first.images_sha256 for finding in (before, after))
        old, new = _means(before, hashed), _means(after, hashed)
        yield from (difference for difference in old if old[difference] != new[difference])


def _means(finding: Finding, hashed: bool) -> dict[str, set[object]]:
    """What a thief had. The attacks that are aimed at a defense rightly come with it."""
    runs = [group.first for group in finding.groups if not group.first.defense_aware]
    return {
        "another budget": {run.budget for run in runs},
        "other attacks": {run.variant for run in runs},
        "another clone": {(run.clone, frozenset(run.backbones)) for run in runs},
        "other images": {run.images_sha256 if hashed else run.attacker_images for run in runs},
    }
