"""The files that an audit, a verification or a scan leaves for its reader."""

from pathlib import Path

from cloneward.evaluation.result import Result
from cloneward.files import write_atomically
from cloneward.monitoring.record import ScanResult
from cloneward.reporting.pipeline import render_junit, render_markdown
from cloneward.reporting.scan import render_scan
from cloneward.reporting.verification import render_verification
from cloneward.verification.record import Verification


def write_result(result: Result, folder: Path) -> None:
    """Write an audit's result.json and report.html."""
    from cloneward.reporting.page import render_report  # matplotlib need not delay the first query

    write_atomically(folder / "result.json", result.model_dump_json(indent=1) + "\n")
    write_atomically(folder / "report.html", render_report(result))


def write_for_pipeline(result: Result, folder: Path) -> None:
    """Write an audit's summary.md and junit.xml."""
    write_atomically(folder / "summary.md", render_markdown(result))
    write_atomically(folder / "junit.xml", render_junit(result))


def write_verification(found: Verification, folder: Path) -> None:
    """Write verification.json and its report.html."""
    write_atomically(folder / "verification.json", found.model_dump_json(indent=1) + "\n")
    write_atomically(folder / "report.html", render_verification(found))


def write_scan(scanned: ScanResult, folder: Path) -> None:
    """Write scan.json and its report.html."""
    write_atomically(folder / "scan.json", scanned.model_dump_json(indent=1) + "\n")
    write_atomically(folder / "report.html", render_scan(scanned))
