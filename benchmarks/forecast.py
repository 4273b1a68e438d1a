"""Check the audit's estimate of a clone at ten times the budget, on audits that have finished.

    python benchmarks/forecast.py AUDITS ...

Each result.json under these folders is cut back to its last point within a tenth of the budget. The estimate
from there is set beside the clone at the end. Each thief's strongest attack counts, as in the report.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from cloneward.evaluation.findings import KNOWLEDGE, Forecast, SeedGroup
from cloneward.evaluation.result import Result, RunResult
from cloneward.evaluation.wording import HOLDINGS
from cloneward.reporting.tables.table import Table, to_markdown

Trial = tuple[float, Forecast, float]
"""The clone at a tenth of the budget, the estimate from there, and the clone at the end."""


def cut_back(run: RunResult) -> RunResult | None:
    early = [point for point in run.curve if 10 * point.queries <= run.queries]
    return run.model_copy(update={**early[-1].model_dump(), "curve": early}) if early else None


def trials(result: Result) -> Iterator[tuple[str, Trial]]:
    for finding in result.findings:
        if finding.inconclusive or not (runs := tuple(filter(None, map(cut_back, finding.group.finished)))):
            continue
        early = SeedGroup(runs, finding.reading)
        if forecast := early.forecast(finding.group.queries / early.queries):
            yield finding.knowledge, (early.score, forecast, finding.score)


def row(name: str, tried: list[Trial]) -> dict[str, str]:
    errors = [100 * (forecast.score - end) for _, forecast, end in tried]
    return {
        "Thief has": name,
        "Clones": str(len(tried)),
        "In the range": str(sum(forecast.low <= end <= forecast.high for _, forecast, end in tried)),
        "Above it": str(sum(end > forecast.high for _, forecast, end in tried)),
        "Its width": f"{100 * fmean(forecast.high - forecast.low for _, forecast, _ in tried):.0f}",
        "Mean error": f"{fmean(map(abs, errors)):.1f}",
        "Bias": f"{fmean(errors):+.1f}",
        "Error of assuming no growth": f"{100 * fmean(abs(start - end) for start, _, end in tried):.1f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("audits", type=Path, nargs="+")
    files = sorted(file for folder in parser.parse_args().audits for file in folder.rglob("result.json"))
    by_thief = defaultdict(list)
    for knowledge, trial in (each for file in files for each in trials(Result.read(file))):
        by_thief[knowledge].append(trial)
    if not by_thief:
        raise SystemExit("No audit there has a curve with two points within a tenth of its budget.")
    rows = [row(HOLDINGS[kind], by_thief[kind]) for kind in KNOWLEDGE if kind in by_thief]
    rows.append(row("all", [trial for tried in by_thief.values() for trial in tried]))
    print(to_markdown(Table.of("", rows)))


if __name__ == "__main__":
    main()
