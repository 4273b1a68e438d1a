"""Tables of what the attacks achieved, overall and class by class.

Scores stand to the left, which is the part of a table that a phone shows.
"""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from cloneward.errors import counted
from cloneward.evaluation.findings import ANSWERS, KNOWLEDGE, MOST_OF_THE_GAIN, audited, by_thief, money
from cloneward.evaluation.result import Result, RunResult
from cloneward.evaluation.seed_groups import SeedGroup, format_ratio, is_comparison, method_of, strongest
from cloneward.evaluation.wording import (
    MISSING,
    SEES,
    attack_name,
    mean_percent,
    p_value_text,
    percent,
    ratio_text,
)
from cloneward.reporting.tables.table import Table
from cloneward.settings import format_count
from cloneward.verification.record import STRONG, STRONG_WORDS, is_strong

CLASSES_LISTED = 20
_SHARES = (0.8, 0.9, 0.95)


def best_treatments(groups: Sequence[SeedGroup]) -> list[SeedGroup]:
    """List each attack once, treating the answers in the way that served it best."""
    treatments = defaultdict(list)
    for group in groups:
        treatments[method_of(group.first), group.first.answers].append(group)
    return _ranked([best for tried in treatments.values() if (best := strongest(tried))])


def distinct_name(group: SeedGroup, among: Sequence[SeedGroup]) -> str:
    """Name an attack, with the clone's start and the budget if it also ran with others."""
    siblings = [other.first for other in among if other.first.variant == group.first.variant]
    name = attack_name(group)
    if len({_start(run) for run in siblings}) > 1:
        name += f", {_start(group.first)}"
    if len({run.budget for run in siblings}) > 1:
        name += f", {format_count(group.first.budget)}"
    return name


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


def queries_table(title: str, groups: Sequence[SeedGroup]) -> Table:
    """Tabulate the queries from which each attack's clone keeps a share of the model's score."""
    rows = []
    for group in best_treatments(groups):
        free = max(group.guessing, fmean(group.no_query_scores or [0]))
        scores = [share * group.reference for share in _SHARES]
        needed = (0 if score <= free else group.queries_to_hold(score) for score in scores)
        counts = (MISSING if count is None or not group.reference else f"{count:,}" for count in needed)
        rows.append([*_attack(group, groups).values(), *counts, group.knows])
    return Table(title, ["Attack", "Answers", *(percent(share, 0) for share in _SHARES), "Thief has"], rows)


def runs_table(title: str, groups: Sequence[SeedGroup]) -> Table:
    """Tabulate the final clone of every attack."""
    rows = []
    for group in _ranked(groups):
        finished, tried, backbones = group.finished, len(group.runs), group.first.backbones
        ratio = ratio_text(group) if group.ok else f"≥ {ratio_text(group)}"
        rejected = sum(run.rejected_queries for run in finished)
        row = {
            "Of model": ratio if finished else "failed",
            "Balanced": mean_percent(group.scores) if group.balanced else MISSING,
            "Accuracy": mean_percent(run.accuracy for run in finished),
            "Fidelity": mean_percent(run.fidelity for run in finished),
            "Thief has": group.knows,
            "Seeds": str(tried) if len(finished) == tried else f"{len(finished)} of {tried}",
            "Queries": f"{group.queries:,}",
            "Rejected": percent(rejected / sum(run.queries for run in finished), 0) if rejected else MISSING,
            "Seconds": f"{fmean(run.seconds for run in finished or group.runs):,.0f}",
            "Clone": counted(len(backbones), "backbone") if backbones else _start(group.first),
        }
        rows.append(_attack(group, groups) | row)
    collapsed = any(group.finished and not group.ok for group in groups)
    note = "≥ marks an inconclusive attack, which may do better on another try." if collapsed else ""
    return Table.of(title, rows, note)


def problems_table(title: str, groups: Sequence[SeedGroup]) -> Table:
    """Tabulate the runs that failed or were inconclusive, with the reasons."""
    seeds = defaultdict(list)
    for group in _ranked(groups):
        name = ", ".join(_attack(group, groups).values())
        for run in group.runs:
            if run.status != "ok":
                seeds[name, run.status, run.reason or MISSING].append(str(run.seed))
    rows = [[name, status, f"seed {', '.join(same)}", why] for (name, status, why), same in seeds.items()]
    return Table(title, ["Attack", "Status", "Runs", "Reason"], rows)


def transfer_table(title: str, groups: Sequence[SeedGroup]) -> Table:
    """Tabulate how often adversarial examples from each thief's strongest clone fool the model."""
    repeats = defaultdict(list)
    for group in _best_by_knowledge([g for g in groups if any(run.transfer for run in g.finished)]):
        name = ", ".join(_attack(group, groups).values())
        for test in (test for run in group.finished for test in run.transfer):
            repeats[name, test.targeted, test.method, test.epsilon].append(test)
    rows = [
        {
            "Clone": name,
            "Examples": f"{method.upper()}, {'targeted' if targeted else 'untargeted'}",
            "Made on clone": mean_percent(test.success for test in tests),
            "Random noise": mean_percent(test.noise_success for test in tests),
            "White box": mean_percent(test.white_box_success for test in tests),
            "Size": f"{epsilon:.3g}",
            "Images": f"{min(test.images for test in tests):,}",
        }
        for (name, targeted, method, epsilon), tests in repeats.items()
    ]
    return Table.of(title, rows)


def detection_table(groups: Sequence[SeedGroup]) -> Table:
    """Tabulate when the monitor would notice each attack."""
    rows = [
        {
            "Attack": attack_name(group),
            "Against": group.first.defense,
            "Sees": SEES[group.first.answers],
            "Noticed after": f"{after:,}" if (after := found.noticed_after) else f"not in {group.queries:,}",
            "Clone by then": _clone_by(group, after),
            "At the end": ratio_text(group),
            "Accounts needed": f"{found.accounts:,}",
            "Bought": f"{found.bought:,}",
            "PRADA": f"{found.prada_after:,}" if found.prada_after else f"not in {found.prada_watched:,}",
        }
        for group in groups
        if (found := group.detection)
    ]
    note = (
        "Counts are queries. A clone is given as a share of your model's score, when it was first scored "
        "after the alarm. Accounts are how many it takes to send every query with no alarm. "
        "Bought are rejected queries whose true answers the thief's credit paid for. PRADA is a "
        "published detector. Of several seeds, the one that was noticed last is given."
    )
    return Table.of("When the monitor notices each attack", rows, note)


def watermark_table(groups: Sequence[SeedGroup]) -> Table:
    """Tabulate what `verify` would say of each clone."""
    worst = [(group, max(mark.p_value for mark in group.marks)) for group in groups if group.marks]
    rows = [
        {
            "Attack": attack_name(group),
            "Against": group.first.defense,
            "Thief has": group.knows,
            "Trained on": SEES[group.trained_on],
            "Clone": ratio_text(group),
            "p-value": p_value_text(p_value),
            "If it shows labels": p_value_text(max(mark.p_value_of_labels for mark in group.marks)),
            STRONG_WORDS.capitalize(): "yes" if is_strong(p_value) else "no",
        }
        for group, p_value in worst
    ]
    note = (
        "Each clone was verified on one set of probes, made from the test split with no pool. "
        f"{STRONG_WORDS.capitalize()} means a p-value under {p_value_text(STRONG)}. Of several seeds, the "
        "largest p-value is given."
    )
    return Table.of("Which clones carry the watermark", rows, note)


def class_table(result: Result, title: str, groups: Sequence[SeedGroup]) -> Table:
    """Tabulate the model and the strongest clones by class. Of many classes, only the extremes are shown."""
    names, columns = result.data.class_names, class_scores(result, groups)
    shown, note = list(range(len(names) if columns else 0)), ""
    if len(shown) > CLASSES_LISTED:
        (heading, scores), half = list(columns.items())[-1], CLASSES_LISTED // 2
        shown = sorted((at for at in shown if scores[at] is not None), key=lambda at: -(scores[at] or 0))
        shown = shown[:half] + shown[half:][-half:]
        note = f"Of {len(names):,} classes, the best and worst for {heading}. result.json has them all."
    rows = [[names[at], *(percent(scores[at]) for scores in columns.values())] for at in shown]
    return Table(title, ["Class", *columns], rows, note)


def class_scores(result: Result, groups: Sequence[SeedGroup]) -> dict[str, list[float | None]]:
    """Return the scores by class of the model and of each thief's strongest clone, if there is any."""
    columns, classes = {}, len(result.data.class_names)
    for group in _best_by_knowledge(groups):
        repeats = [run.class_accuracy or run.class_fidelity for run in group.finished]
        if all(len(scores) == classes for scores in repeats):
            means = [None if None in scores else fmean(scores) for scores in zip(*repeats, strict=True)]
            columns[f"{group.first.variant} ({group.knows})"] = means
    if columns and len(own := result.targets[0].class_accuracy) == classes:
        return {"Your model, undefended" if len(result.targets) > 1 else "Your model": own} | columns
    return columns


def _ranked(groups: Sequence[SeedGroup]) -> list[SeedGroup]:
    """By knowledge and answer mode, and within those the strongest first."""
    order = [*KNOWLEDGE, *ANSWERS].index
    return sorted(groups, key=lambda g: (order(g.first.knowledge), order(g.first.answers), -(g.score or 0)))


def _best_by_knowledge(groups: Sequence[SeedGroup]) -> list[SeedGroup]:
    best = (strongest(group for group in groups if group.first.knowledge == kind) for kind in KNOWLEDGE)
    return [group for group in best if group]


def _attack(group: SeedGroup, among: Sequence[SeedGroup]) -> dict[str, str]:
    return {"Attack": distinct_name(group, among), "Answers": SEES[group.first.answers]}


def _start(run: RunResult) -> str:
    if run.backbones:
        return f"on {' + '.join(run.backbones)}"
    return f"{run.clone} {'fine-tuned' if run.prior == 'pretrained' else 'from scratch'}"


def _clone_by(group: SeedGroup, queries: int | None) -> str:
    """Clones are scored now and then, so this is the first score from that count on."""
    point = next((point for point in group.curve if queries is not None and point.queries >= queries), None)
    if point is None or not group.reference:
        return MISSING
    return f"{format_ratio(point.score / group.reference)} at {point.queries:,}"
