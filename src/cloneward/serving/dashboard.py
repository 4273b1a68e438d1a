"""The owner's page. It is plain HTML with forms: it runs no script, and loads nothing."""

import base64
import hashlib
import heapq
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from jinja2 import Environment, StrictUndefined
from starlette.responses import HTMLResponse

from cloneward.errors import counted
from cloneward.serving.clients import Client
from cloneward_runtime.accounts import UNNAMED, Accounts
from cloneward_runtime.state import Account

_ROWS = 50
_STYLE = files(__package__).joinpath("dashboard.css").read_text("utf-8")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; base-uri 'none'; form-action 'self'; "
    "frame-ancestors 'none'; img-src data:; "
    f"style-src 'sha256-{base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()}'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Standing(NamedTuple):
    """One client's account, read by this server's limits and gate."""

    account: Account
    used: int
    quota: int | None
    alarm: str
    is_blocked: bool
    kept: tuple[int, int]
    """The number of its images that are kept as evidence, and their bytes."""


_ORDERS: dict[str, Callable[[Standing], Any]] = {
    "status": lambda row: (not row.alarm, not row.is_blocked, -row.account.images),
    "name": lambda row: row.account.name.casefold(),
    "images": lambda row: -row.account.images,
    "used": lambda row: (-row.used / (row.quota or math.inf), -row.used),
    "rejected": lambda row: -row.account.rejected / max(row.account.images, 1),
    "credit": lambda row: -row.account.credit,
    "exposure": lambda row: -row.account.exposure,
    "kept": lambda row: -row.kept[1],
    "seen": lambda row: -row.account.last_seen,
}


def standings(
    accounts: Accounts, listed: Iterable[Client], kept: Mapping[str, tuple[int, int]]
) -> Iterator[Standing]:
    """Yield every client that has an account, and then the other `listed` ones."""
    idle = {client.name: client.quota for client in listed}

    def standing(account: Account) -> Standing:
        quota = None if account.name == UNNAMED else idle.pop(account.name, None) or accounts.limits.quota
        used, alarm, is_blocked = (
            accounts.used(account),
            accounts.alarm(account),
            accounts.is_blocked(account),
        )
        return Standing(account, used, quota, alarm, is_blocked, kept.get(account.name, (0, 0)))

    yield from map(standing, accounts.state.accounts())
    yield from (standing(Account(name)) for name in list(idle))


def overview(clients: Iterable[Standing], query: Mapping[str, str]) -> dict[str, Any]:
    """Total all the clients, and pick the page of them that the query asks for."""
    view = {"q": query.get("q", ""), "sort": query.get("sort") if query.get("sort") in _ORDERS else "status"}
    number = query.get("page", "")
    page = max(int(number), 1) if number.isdecimal() and len(number) < 7 else 1
    totals, sought = Counter[str](), query.get("q", "").strip().casefold()

    def found() -> Iterator[Standing]:
        for row in clients:
            is_found = sought in row.account.name.casefold()
            totals.update(clients=1, found=is_found, used=row.used, active=row.used > 0)
            totals.update(alarms=bool(row.alarm), blocked=row.is_blocked, kept=row.kept[0], bytes=row.kept[1])
            if is_found:
                yield row

    first = heapq.nsmallest(page * _ROWS, found(), _ORDERS[str(view["sort"])])
    pages = max(math.ceil(totals["found"] / _ROWS), 1)
    page = min(page, pages)
    return {
        "rows": first[(page - 1) * _ROWS :],
        "totals": totals,
        "view": view | {"page": page, "pages": pages},
        "link": lambda **changes: "?" + urlencode(view | changes),
    }


def render(status: int = 200, headers: Mapping[str, str] | None = None, **values: Any) -> HTMLResponse:
    """Fill in the page, which asks for the owner's token unless it is given `rows`."""
    return HTMLResponse(_PAGE.render(style=_STYLE, **values), status, {**_HEADERS, **(headers or {})})


def _visible(name: str) -> str:
    """A character that cannot be seen, or that turns text around, could make one client pass for another."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in name)


def _time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M}"


def _ago(seconds: float) -> str:
    minutes = int(max(time.time() - seconds, 0) // 60)
    unit, size = ("day", 1440) if minutes >= 1440 else ("hour", 60) if minutes >= 60 else ("minute", 1)
    return f"{counted(minutes // size, unit)} ago" if minutes else "just now"


_ENVIRONMENT = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
_ENVIRONMENT.filters.update(visible=_visible, time=_time, ago=_ago, counted=counted, n="{:,.0f}".format)
_ENVIRONMENT.filters["quoted"] = quote  # or a form would change the line breaks in a name
_PAGE = _ENVIRONMENT.from_string(files(__package__).joinpath("dashboard.html").read_text("utf-8"))
