"""Tables of what the attacks achieved, overall and class by class.

Scores stand to the left, which is the part of a table that a phone shows.
"""

from collections.abc import Iterable, Sequence
from statistics import fmean

from cloneward.errors import counted
from cloneward.evaluation.findings import MOST_OF_THE_GAIN, Reading, SeedGroup, grouped, strongest
from cloneward.evaluation.result import RunResult
from cloneward.evaluation.wording import MISSING, format_ratio, mean_percent, p_value_text, percent
from cloneward.reporting.tables.table import Table
from cloneward.settings import format_count
from cloneward.verification.record import STRONG, STRONG_WORDS, is_strong

CLASSES_LISTED = 20
_SHARES = (0.8, 0.9, 0.95)


class AttackTables:
    """These are the tables of one target's attacks, which come in the order of `Reading.gather`."""

    def __init__(self, reading: Reading, groups: Sequence[SeedGroup], title: str) -> None:
        self.reading, self.groups, self.title = reading, groups, title
        treatments = grouped(groups, lambda group: (group.first.method, group.sees))
        self.best = [tried[0] for tried in treatments.values() if tried[0].finished]
        """Each attack once, treating the answers in the way that served it best."""

    def name(self, group: SeedGroup) -> str:
        """An attack's name, with the clone's start and the budget if it also ran with others."""
        siblings = [other.first for other in self.groups if other.first.variant == group.first.variant]
        name = group.name
        if len({_start(run) for run in siblings}) > 1:
            name += f", {_start(group.first)}"
        if len({run.budget for run in siblings}) > 1:
            name += f", {format_count(group.first.budget)}"
        return name

    def queries(self) -> Table:
        """The queries from which each attack's clone keeps a share of the model's score."""
        rows, reference = [], self.reading.reference
        for group in self.best:
            free = max(self.reading.guessing, fmean(group.no_query_scores))
            scores = [share * reference for share in _SHARES]
            needed = (0 if score <= free else group.queries_to_hold(score) for score in scores)
            counts = (MISSING if count is None or not reference else f"{count:,}" for count in needed)
            rows.append([self.name(group), group.sees, *counts, group.knows])
        return Table(self.title, ["Attack", "Answers", *(f"{at:.0%}" for at in _SHARES), "Thief has"], rows)

    def runs(self) -> Table:
        """The final clone of every attack."""
        collapsed = any(group.finished and not group.ok for group in self.groups)
        note = "≥ marks an inconclusive attack, which may do better on another try." if collapsed else ""
        return Table.of(self.title, [self._final_row(group) for group in self.groups], note)

    def _final_row(self, group: SeedGroup) -> dict[str, str]:
        finished, tried, backbones = group.finished, len(group.runs), group.first.backbones
        rejected, sent = sum(run.rejected_queries for run in finished), sum(run.queries for run in finished)
        ratio = format_ratio(group.ratio) if group.ok else f"≥ {format_ratio(group.ratio)}"
        return {
            "Attack": self.name(group),
            "Answers": group.sees,
            "Of model": ratio if finished else "failed",
            "Balanced": mean_percent(group.scores) if group.balanced else MISSING,
            "Accuracy": mean_percent(run.accuracy for run in finished),
            "Fidelity": mean_percent(run.fidelity for run in finished),
            "Thief has": group.knows,
            "Seeds": str(tried) if len(finished) == tried else f"{len(finished)} of {tried}",
            "Queries": f"{group.queries:,}",
            "Rejected": percent(rejected / sent, 0) if rejected else MISSING,
            "Seconds": f"{fmean(run.seconds for run in finished or group.runs):,.0f}",
            "Clone": counted(len(backbones), "backbone") if backbones else _start(group.first),
        }

    def problems(self) -> Table:
        """The runs that failed or were inconclusive, with the reasons."""
        rows = []
        for group in self.groups:
            amiss = (run for run in group.runs if run.status != "ok")
            for (status, reason), same in grouped(amiss, lambda run: (run.status, run.reason)).items():
                seeds = ", ".join(str(run.seed) for run in same)
                rows.append([f"{self.name(group)}, {group.sees}", status, f"seed {seeds}", reason or MISSING])
        return Table(self.title, ["Attack", "Status", "Runs", "Reason"], rows)

    def transfer(self) -> Table:
        """How often adversarial examples from each thief's strongest clone fool the model."""
        rows = []
        for group in _best_of_each_thief(g for g in self.groups if any(run.transfer for run in g.finished)):
            made = (test for run in group.finished for test in run.transfer)
            for (method, targeted), tests in grouped(made, lambda test: (test.method, test.targeted)).items():
                row = {
                    "Clone": f"{self.name(group)}, {group.sees}",
                    "Examples": f"{method.upper()}, {'targeted' if targeted else 'untargeted'}",
                    "Made on clone": mean_percent(test.success for test in tests),
                    "Random noise": mean_percent(test.noise_success for test in tests),
                    "White box": mean_percent(test.white_box_success for test in tests),
                    "Size": f"{tests[0].epsilon:.3g}",
                    "Images": f"{min(test.images for test in tests):,}",
                }
                rows.append(row)
        return Table.of(self.title, rows)

    def classes(self) -> Table:
        """The model and the strongest clones by class. Of many classes, only the extremes are shown."""
        names, columns = self.reading.data.class_names, self.class_scores()
        shown, note = list(range(len(names) if columns else 0)), ""
        if len(shown) > CLASSES_LISTED:
            (heading, scores), half = list(columns.items())[-1], CLASSES_LISTED // 2
            shown = sorted((at for at in shown if scores[at] is not None), key=lambda at: -(scores[at] or 0))
            shown = shown[:half] + shown[half:][-half:]
            note = f"Of {len(names):,} classes, the best and worst for {heading}. result.json has them all."
        rows = [[names[at], *(percent(scores[at]) for scores in columns.values())] for at in shown]
        return Table(self.title, ["Class", *columns], rows, note)

    def class_scores(self) -> dict[str, list[float | None]]:
        """The scores by class of the model and of each thief's strongest clone, if there is any."""
        columns, classes, targets = {}, len(self.reading.data.class_names), self.reading.result.targets
        for group in _best_of_each_thief(self.groups):
            repeats = [run.class_accuracy or run.class_fidelity for run in group.finished]
            if all(len(scores) == classes for scores in repeats):
                means = [None if None in scores else fmean(scores) for scores in zip(*repeats, strict=True)]
                columns[f"{group.first.variant} ({group.knows})"] = means
        if columns and len(own := targets[0].class_accuracy) == classes:
            return {"Your model, undefended" if len(targets) > 1 else "Your model": own} | columns
        return columns


def _best_of_each_thief(groups: Iterable[SeedGroup]) -> Iterable[SeedGroup]:
    return filter(None, map(strongest, grouped(groups, lambda group: group.knows).values()))


def _start(run: RunResult) -> str:
    if run.backbones:
        return f"on {' + '.join(run.backbones)}"
    return f"{run.clone} {'fine-tuned' if run.prior == 'pretrained' else 'from scratch'}"


def thieves_table(reading: Reading) -> Table:
    """Tabulate what each thief gets from the model as it was given, narrowly enough for a terminal."""
    rows = [
        {
            "Thief has": finding.name,
            "Of model": format_ratio(finding.ratio),
            "Clone": percent(finding.score),
            "No query": percent(finding.no_query),
            "API adds": "unknown" if finding.inconclusive else f"{100 * max(finding.gain or 0, 0):.1f}",
            "Queries": f"{needed:,}" if (needed := finding.queries_needed) else MISSING,
            "Cost": (reading.money(needed) if needed else None) or MISSING,
            "At ten times": str(finding.forecast or MISSING),
        }
        for finding in (reading.thieves if reading.is_comparison else reading.audited)
    ]
    note = (
        f"What the API adds is in points, and the queries shown buy {MOST_OF_THE_GAIN:.0%} of it. The clone "
        "at ten times the budget is an estimate."
    )
    return Table.of("", rows, note)


def detection_table(reading: Reading) -> Table:
    """Tabulate when the monitor would notice each attack."""
    rows = [
        {
            "Attack": group.name,
            "Against": group.first.defense,
            "Sees": group.sees,
            "Noticed after": f"{after:,}" if (after := found.noticed_after) else f"not in {group.queries:,}",
            "Clone by then": _clone_by(group, after, reading.reference),
            "At the end": format_ratio(group.ratio),
            "Accounts needed": f"{found.accounts:,}",
            "Bought": f"{found.bought:,}",
            "PRADA": f"{found.prada_after:,}" if found.prada_after else f"not in {found.prada_watched:,}",
        }
        for group in reading.groups
        if (found := group.detection)
    ]
    note = (
        "Counts are queries. A clone is given as a share of your model's score, when it was first scored "
        "after the alarm. Accounts are how many it takes to send every query with no alarm. "
        "Bought are rejected queries whose true answers the thief's credit paid for. PRADA is a "
        "published detector. Of several seeds, the one that was noticed last is given."
    )
    return Table.of("When the monitor notices each attack", rows, note)


def _clone_by(group: SeedGroup, queries: int | None, reference: float) -> str:
    """Clones are scored now and then, so this is the first score from that count on."""
    later = (point for point in group.curve if reference and queries is not None and point.queries >= queries)
    return next((f"{format_ratio(point.score / reference)} at {point.queries:,}" for point in later), MISSING)


def watermark_table(reading: Reading) -> Table:
    """Tabulate what `verify` would say of each clone."""
    rows = [
        {
            "Attack": group.name,
            "Against": group.first.defense,
            "Thief has": group.knows,
            "Trained on": group.trained_on,
            "Clone": format_ratio(group.ratio),
            "p-value": p_value_text(p_value := max(mark.p_value for mark in group.marks)),
            "If it shows labels": p_value_text(max(mark.p_value_of_labels for mark in group.marks)),
            STRONG_WORDS.capitalize(): "yes" if is_strong(p_value) else "no",
        }
        for group in reading.groups
        if group.marks
    ]
    note = (
        "Each clone was verified on one set of probes, made from the test split with no pool. "
        f"{STRONG_WORDS.capitalize()} means a p-value under {p_value_text(STRONG)}. Of several seeds, the "
        "largest p-value is given."
    )
    return Table.of("Which clones carry the watermark", rows, note)
