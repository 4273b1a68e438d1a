"""The report: one HTML file that needs no network and no scripts."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cloneward.evaluation.advice import commands_note, next_steps
from cloneward.evaluation.findings import KNOWLEDGE
from cloneward.evaluation.limits import standing
from cloneward.evaluation.recommendation import recommend
from cloneward.evaluation.result import Result, RunResult
from cloneward.evaluation.seed_groups import UNDEFENDED, Grade, SeedGroup, groups, holdings
from cloneward.evaluation.verdict import LOWER_BOUND
from cloneward.evaluation.wording import SEES, percent
from cloneward.reporting import charts as svg
from cloneward.reporting.baseline import baseline_table
from cloneward.reporting.rendering import render
from cloneward.reporting.summary import headline
from cloneward.reporting.tables import attacks, defenses
from cloneward.reporting.tables.table import Table
from cloneward.reporting.verdict import (
    figures,
    monitor_sentences,
    remarks,
    starting_point,
    watermark_sentences,
)


def render_report(result: Result) -> str:
    """Render a result as one HTML page. The same result always gives the same page."""
    advice, everyone = recommend(result), groups(result)
    on_target: dict[str, list[SeedGroup]] = defaultdict(list)
    for group in sorted(everyone, key=lambda group: group.first.defense != UNDEFENDED):
        on_target[group.first.defense].append(group)
    # The page folds the tables of the other defenses.
    featured = [name for name in on_target if advice is None or name in (UNDEFENDED, advice.defense)]

    def title(defense: str) -> str:
        if len(result.targets) == 1:
            return ""
        return "Undefended" if defense == UNDEFENDED else f"Against {defense}"

    def tables(build: Callable[[str, Sequence[SeedGroup]], Table]) -> dict[str, Table]:
        return {name: table for name in on_target if (table := build(title(name), on_target[name])).rows}

    class_charts = (svg.class_chart(result, title(name), on_target[name]) for name in featured)
    return render(
        "report.html",
        result=result,
        headline=headline(result),
        lower_bound=LOWER_BOUND,
        standing=" ".join(standing(result)),
        baseline=baseline_table(result),
        remarks=remarks(result),
        figures=figures,
        starting_point=starting_point,
        usable=Grade.USABLE,
        knows={kind: holdings(kind, result.model.takes_photos) for kind in KNOWLEDGE},
        sees=SEES,
        featured=featured,
        folded=[name for name in on_target if name not in featured],
        advice=advice,
        defenses=_defenses(result) if len(result.targets) > 1 else None,
        detection=attacks.detection_table(everyone),
        noticed=" ".join(monitor_sentences(result)),
        marked=" ".join(watermark_sentences(result)),
        watermark=attacks.watermark_table(everyone),
        steps=next_steps(result),
        commands_note=commands_note(result),
        curves=[chart for name in featured for chart in svg.curve_charts(result, on_target[name])],
        queries=tables(attacks.queries_table),
        runs=tables(attacks.runs_table),
        problems=tables(attacks.problems_table),
        classes=tables(partial(attacks.class_table, result)),
        class_charts=[chart for chart in class_charts if chart],
        transfer=tables(attacks.transfer_table),
        pictures=_pictures(result),
        traces=svg.trace_charts(on_target[featured[0]]) if featured else [],
        facts=_facts(result),
        settings=_settings(result),
    )


def _defenses(result: Result) -> dict[str, Any]:
    targets, data, told = result.targets, result.data, groups(result, result.bounds)
    return {
        "chart": svg.trade_off_chart(result),
        "not_stopped": defenses.not_stopped(result),
        "standings": defenses.standings_table(result),
        "foreign": [defenses.foreign_table(target) for target in targets if target.foreign_passed],
        "bounds": attacks.runs_table("Thieves who are told which answers are true", told),
        "costs": defenses.cost_table(targets, data.rarest if data.balanced else None),
        "shifts": defenses.shift_table(targets, data.balanced),
        "rejections": {
            t.defense: defenses.rejection_table(t, data.class_names) for t in targets if t.rejected
        },
    }


def _pictures(result: Result) -> list[RunResult]:
    """One finished run of each attack."""
    first: dict[str, RunResult] = {}
    for run in sorted(result.runs, key=lambda run: run.sent_png is None):
        if run.status != "failed":
            first.setdefault(run.variant, run)
    return list(first.values())


def _facts(result: Result) -> dict[str, str]:
    model, data, ranking = result.model, result.data, result.base.ranking if result.base else {}
    return {
        "Model": f"{model.name}: {'x'.join(map(str, model.shape))} images, {model.classes:,} classes",
        "Model SHA-256": model.sha256,
        "Preprocessing": model.preprocessing,
        "Data": f"{data.name}: {data.evaluation_images:,} test and {data.training_images:,} training images",
        "Data SHA-256": data.sha256,
        "Clone": ", ".join(dict.fromkeys(run.clone for run in result.runs)),
        "Backbones": ", ".join(dict.fromkeys(name for run in result.runs for name in run.backbones)),
        "Answers explained": ", ".join(f"{name} {percent(share, 0)}" for name, share in ranking.items()),
        "Hardware": result.hardware,
        "Created": f"{result.created} by cloneward {result.cloneward}",
    }


def _settings(result: Result) -> dict[str, str]:
    owners = {"Options": result.settings}
    owners |= {target.defense: target.settings for target in result.targets}
    owners |= {run.variant: run.settings for run in result.runs if run.settings}
    return {
        owner: ", ".join(f"{name}={value}" for name, value in settings.items() if value is not None)
        for owner, settings in owners.items()
    }
