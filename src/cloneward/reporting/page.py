"""A page is one HTML file that needs no network and no scripts. Its template extends `base.html`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import BaseModel

from cloneward.errors import counted
from cloneward.evaluation.advice import Advisor
from cloneward.evaluation.findings import MOST_OF_THE_GAIN, Finding, Reading, grouped
from cloneward.evaluation.recommendation import recommend
from cloneward.evaluation.result import UNDEFENDED, Result
from cloneward.evaluation.verdict import Standing
from cloneward.evaluation.wording import format_ratio, mean_percent, percent, plain
from cloneward.files import write_atomically
from cloneward.reporting import summary
from cloneward.reporting.tables import defenses
from cloneward.reporting.tables.attacks import AttackTables, detection_table, watermark_table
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
TEMPLATES.filters |= {f.__name__: f for f in (counted, format_ratio, mean_percent, percent)}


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


def render_report(result: Result) -> str:
    """Render a result as one HTML page. The same result always gives the same page."""
    from cloneward.reporting import charts  # matplotlib need not delay the first query

    reading, on_target = Reading(result), {}
    for name, groups in reading.attacked.items():
        title = "Undefended" if name == UNDEFENDED else f"Against {name}"
        on_target[name] = AttackTables(reading, groups, title if len(result.targets) > 1 else "")
    advice = recommend(reading)  # the page folds the tables of the defenses that this passes over
    featured = [name for name in on_target if advice is None or name in (UNDEFENDED, advice.defense)]

    def tables(build: Callable[[AttackTables], Table]) -> dict[str, Table]:
        return {name: table for name in on_target if (table := build(on_target[name])).rows}

    told = AttackTables(reading, reading.gather(result.bounds), "Thieves who are told which answers are true")
    gated = [target for target in result.targets if target.rejected]
    finished = sorted((run for run in result.runs if run.status != "failed"), key=lambda r: not r.sent_png)
    return render(
        "report.html",
        result=result,
        reading=reading,
        words=summary,
        defenses=defenses,
        standing=" ".join(Standing(reading).sentences),
        figures=_figures,
        featured=featured,
        folded=[name for name in on_target if name not in featured],
        advice=advice,
        trade_off=charts.trade_off_chart(reading) if len(result.targets) > 1 else None,
        bounds=told.runs(),
        rejections={t.defense: defenses.rejection_table(t, result.data.class_names) for t in gated},
        detection=detection_table(reading),
        watermark=watermark_table(reading),
        advisor=Advisor(reading),
        curves=[chart for name in featured for chart in charts.curve_charts(on_target[name])],
        queries=tables(AttackTables.queries),
        runs=tables(AttackTables.runs),
        problems=tables(AttackTables.problems),
        classes=tables(AttackTables.classes),
        class_charts=[chart for name in featured if (chart := charts.class_chart(on_target[name]))],
        transfer=tables(AttackTables.transfer),
        pictures=[runs[0] for runs in grouped(finished, lambda run: run.variant).values()],
        traces=[*charts.trace_charts(on_target[featured[0]])] if featured else [],
        facts=_facts(result),
        settings=_settings(result),
    )


def _figures(finding: Finding) -> dict[str, str]:
    needed, forecast = finding.queries_needed, finding.forecast
    return {
        "Clone": percent(finding.score),
        "With no query": percent(finding.no_query) + (", guessing" if finding.guesses else ""),
        "The API adds": finding.gain_text,
        f"For {MOST_OF_THE_GAIN:.0%} of the gain": finding.reading.priced(needed) if needed else "",
        "Ten times the queries": f"about {forecast}" if forecast else "",
    }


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
