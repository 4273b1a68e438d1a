"""What the monitor found in logged requests, for the terminal and as a page."""

from cloneward.errors import counted
from cloneward.evaluation.wording import MISSING, percent
from cloneward.monitoring.record import ScanResult
from cloneward.reporting.page import render
from cloneward.reporting.tables.table import Table, to_lines

_CLIENTS_PRINTED = 20
_NOT_CLEARED = (
    "A client with no alarm is not cleared: a thief who has many real images, or who sends variations in "
    "runs as a camera would, looks honest."
)
_EXPOSURE = (
    "Exposure estimates how often a clone of a client's answers could agree with your model. It is for "
    "quotas and prices, and accuses nobody: a good customer's is high."
)


def _clients_table(scanned: ScanResult, most: int | None = None) -> Table:
    rows = [
        {
            "Client": client.name,
            "Images": f"{client.images:,}",
            "Foreign": percent(client.foreign / client.images) if client.images else MISSING,
            "Exposure": MISSING if client.exposure is None else f"{client.exposure:.0%}",
            "Alarm after": f"{client.alarm_after:,}" if client.alarm else MISSING,
            "Evidence": client.evidence or "",
        }
        for client in scanned.clients[:most]
    ]
    rest = f"The report has all {len(scanned.clients):,} clients. "
    return Table.of("", rows, rest + _EXPOSURE if len(rows) < len(scanned.clients) else _EXPOSURE)


def _headline(scanned: ScanResult) -> str:
    alarms = sum(client.alarm for client in scanned.clients)
    unread = sum(not client.images for client in scanned.clients)
    headline = f"{alarms or 'None'} of {counted(len(scanned.clients) - unread, 'client')} raised an alarm."
    if scanned.pooled_alarm:
        headline += " The clients' first images, taken together, raised the pooled alarm."
    if unread:
        headline += f" Another {unread:,} could not be scanned, for lack of a readable image."
    return headline


def scan_summary(scanned: ScanResult) -> list[str]:
    """Return the lines that a terminal shows when a scan ends."""
    table, notes = _clients_table(scanned, _CLIENTS_PRINTED), (f"Note: {note}" for note in scanned.notes)
    return to_lines(_headline(scanned), scanned.pooled_alarm or "", table, _NOT_CLEARED, *notes)


def render_scan(scanned: ScanResult) -> str:
    """Render a scan as one HTML page."""
    headline, clients = _headline(scanned), _clients_table(scanned)
    return render("scan.html", scanned=scanned, headline=headline, not_cleared=_NOT_CLEARED, clients=clients)
