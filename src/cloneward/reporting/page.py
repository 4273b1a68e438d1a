"""A page is one HTML file that needs no network and no scripts. Its template extends `base.html`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import BaseModel

from cloneward.errors import counted
from cloneward.evaluation.advice import commands_note, next_steps
from cloneward.evaluation.findings import KNOWLEDGE, MOST_OF_THE_GAIN, Finding, priced, recommend
from cloneward.evaluation.result import Result, RunResult
from cloneward.evaluation.seed_groups import UNDEFENDED, Grade, SeedGroup, groups, holdings
from cloneward.evaluation.verdict import standing
from cloneward.evaluation.wording import SEES, attack_name, mean_percent, percent, plain, ratio_text
from cloneward.files import write_atomically
from cloneward.reporting import summary
from cloneward.reporting.tables import attacks, defenses
from cloneward.reporting.tables.table import Table

R = TypeVar("R", bound=BaseModel)

TEMPLATES = Environment(
    loader=PackageLoader("cloneward.reporting"),
    autoescape=True,
    finalize=lambda value: value if hasattr(value, "__html__") else plain(str(value)),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters |= {f.__name__: f for f in (attack_name, counted, mean_percent, percent, ratio_text)}


def render(template: str, **values: Any) -> str:
    """Fill in a template. Every value is escaped, unless it is `Markup`."""
    return TEMPLATES.get_template(template).render(values)


def write_report(path: Path, record: R, page: Callable[[R], str]) -> None:
    """Write a record as JSON, and then its page as the report.html beside it."""
    write_atomically(path, record.model_dump_json(indent=1) + "\n")
    write_atomically(path.with_name("report.html"), page(record))


def write_result(result: Result, folder: Path) -> None:
    """Write an audit's result.json and report.html."""
    write_report(folder / "result.json", result, render_report)


def write_for_pipeline(result: Result, folder: Path) -> None:
    """Write an audit's summary.md and junit.xml."""
    write_atomically(folder / "summary.md", summary.render_markdown(result))
    write_atomically(folder / "junit.xml", summary.render_junit(result))


def render_report(result: Result) -> str:
    """Render a result as one HTML page. The same result always gives the same page."""
    from cloneward.reporting import charts  # matplotlib need not delay the first query

    advice, everyone, told = recommend(result), groups(result), groups(result, result.bounds)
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

    gated = [target for target in result.targets if target.rejected]
    class_charts = (charts.class_chart(result, title(name), on_target[name]) for name in featured)
    return render(
        "report.html",
        result=result,
        words=summary,
        defenses=defenses,
        standing=" ".join(standing(result)),
        figures=_figures,
        usable=Grade.USABLE,
        knows={kind: holdings(kind, result.model.takes_photos) for kind in KNOWLEDGE},
        sees=SEES,
        featured=featured,
        folded=[name for name in on_target if name not in featured],
        advice=advice,
        trade_off=charts.trade_off_chart(result) if len(result.targets) > 1 else None,
        bounds=attacks.runs_table("Thieves who are told which answers are true", told),
        rejections={t.defense: defenses.rejection_table(t, result.data.class_names) for t in gated},
        detection=attacks.detection_table(everyone),
        watermark=attacks.watermark_table(everyone),
        steps=next_steps(result),
        commands_note=commands_note(result),
        curves=[chart for name in featured for chart in charts.curve_charts(result, on_target[name])],
        queries=tables(attacks.queries_table),
        runs=tables(attacks.runs_table),
        problems=tables(attacks.problems_table),
        classes=tables(partial(attacks.class_table, result)),
        class_charts=[chart for chart in class_charts if chart],
        transfer=tables(attacks.transfer_table),
        pictures=_pictures(result),
        traces=charts.trace_charts(on_target[featured[0]]) if featured else [],
        facts=_facts(result),
        settings=_settings(result),
    )


def _figures(finding: Finding) -> dict[str, str]:
    needed, forecast = finding.queries_needed, finding.forecast
    return {
        "Clone": percent(finding.score),
        "With no query": percent(finding.no_query) + (", guessing" if finding.guesses else ""),
        "The API adds": finding.gain_text,
        f"For {MOST_OF_THE_GAIN:.0%} of the gain": priced(finding.result, needed) if needed else "",
        "Ten times the queries": f"about {forecast}" if forecast else "",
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
