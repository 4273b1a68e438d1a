"""The owner's routes: the clients and their alarms in JSON, and the same on a page that runs no script."""

import base64
import hashlib
import heapq
import hmac
import math
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial
from importlib.resources import files
from itertools import chain
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlencode

from jinja2 import Environment, StrictUndefined
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from cloneward.errors import counted
from cloneward.options.serving import ServeOptions
from cloneward.serving.access import SESSION_SECONDS, Access
from cloneward.serving.protocols import json_reply, read_body
from cloneward.targets.endpoint.protocols import to_json
from cloneward_runtime.engine import Engine
from cloneward_runtime.errors import RequestError
from cloneward_runtime.state import UNNAMED, Account
from cloneward_runtime.ties import erase, seal_of, usage

_ROWS, _LONGEST_FORM, _FORM_SECONDS = 50, 2**14, 10
_NOT_OURS = "Expected a form from the owner's page. Open /dashboard again."
_STYLE = files(__package__).joinpath("dashboard.css").read_text("utf-8")
_TEMPLATE = files(__package__).joinpath("dashboard.html").read_text("utf-8")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; base-uri 'none'; form-action 'self'; "
    "frame-ancestors 'none'; img-src data:; "
    f"style-src 'sha256-{base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()}'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class _Standing(NamedTuple):
    """One client's account, read by this server's limits and gate."""

    account: Account
    used: int
    quota: int | None
    alarm: str
    is_blocked: bool
    kept: tuple[int, int]
    """The number of its images that are kept as evidence, and their bytes."""


_ORDERS: dict[str, Callable[[_Standing], Any]] = {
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


class Owner:
    """What the owner can see and do."""

    def __init__(self, access: Access, engine: Engine, options: ServeOptions) -> None:
        self._access, self._engine, self._state, self._options = access, engine, engine.state, options
        self._has_exposure = bool(engine.monitor and engine.monitor.notices_variations)
        self._actions: dict[str | None, Callable[[Any], object]] = {
            "clear": engine.clear_alarm,
            "block": engine.block,
            "unblock": partial(engine.block, blocked=False),
            "erase": partial(erase, engine.state),
        }

    def only(self, route: Callable[[Request], Response]) -> Callable[[Request], Awaitable[Response]]:
        """Keep a route to the owner. It runs in a thread, since it may have to wait for the state."""

        async def guarded(request: Request) -> Response:
            self._access.check_owner(request.headers)
            return await run_in_threadpool(route, request)

        return guarded

    def clients(self, request: Request) -> Response:
        rows = []
        for account, used, _, alarm, is_blocked, _ in self._standings({}):
            row: dict[str, Any] = {"name": account.name, "images": account.images, "alarm": bool(alarm)}
            row |= {"alarm_after": account.alarm_after, "evidence": alarm} if alarm else {}
            row |= {"this_period": used} if used else {}
            row |= {"blocked": True} if is_blocked else {}
            if self._engine.monitor:
                row |= {"rejected": account.rejected, "credit": int(account.credit)}
            row |= {"exposure": account.exposure} if self._has_exposure else {}
            rows.append(to_json(row))
        return Response(b"[" + b",".join(rows) + b"]", media_type="application/json")

    def alarms(self, request: Request) -> Response:
        if request.method == "DELETE":
            name = request.query_params.get("client")
            is_named = name is not None or "pooled" in request.query_params
            if not (is_named and self._engine.clear_alarm(name)):
                raise RequestError("Expected ?client=NAME for a client that has an alarm, or ?pooled.", 404)
            return json_reply({"name": name, "alarm": False})
        pool, rows = self._state.pooled(), []
        for account in chain([pool], self._state.accounts()):
            if words := self._engine.alarm(account):
                name = None if account is pool else account.name
                rows.append({"client": name, "alarm_after": account.alarm_after, "evidence": words})
        return json_reply(rows)

    def blocks(self, request: Request) -> Response:
        name, blocked = request.query_params.get("client", ""), request.method == "PUT"
        self._engine.block(name, blocked)
        return json_reply({"name": name, "blocked": blocked})

    def erase(self, request: Request) -> Response:
        name = request.query_params.get("client")
        return json_reply({"name": name, "erased": erase(self._state, name)})

    async def dashboard(self, request: Request) -> Response:
        """The owner's token opens it, or the cookie that signing in with that token has set."""
        # Anyone may post a form, so its size and its time are limited.
        body = await read_body(request, _LONGEST_FORM, _FORM_SECONDS) if request.method == "POST" else b""
        access, form = self._access, dict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))
        action, session = form.get("action"), request.cookies.get(access.cookie, "")
        back = RedirectResponse(f"dashboard?{request.scope['query_string'].decode('latin-1')}", 303)
        # With no path, since a gateway may put the page under any.
        set_cookie = partial(back.set_cookie, access.cookie, path=None, httponly=True, samesite="strict")
        try:
            if action == "sign-in":
                is_secure = request.headers.get("origin", "").startswith("https:")
                set_cookie(access.sign_in(form.get("token", "")), SESSION_SECONDS, secure=is_secure)
                return back
            access.check_owner(request.headers, session)
        except RequestError as error:
            problem = str(error) if action == "sign-in" else action and "Nothing was changed. Sign in again."
            return HTMLResponse(_PAGE.render(problem=problem), error.status, _HEADERS | (error.headers or {}))
        # Another site can make a browser post with its cookie, but cannot read this from the page.
        proof = access.signature(f"form {session}")
        if request.method != "POST":
            page = await run_in_threadpool(self._page, request.query_params, proof)
            return HTMLResponse(page, headers=_HEADERS)
        if not hmac.compare_digest(form.get("proof", "").encode(), proof.encode()):
            raise RequestError(_NOT_OURS, 403)
        if action == "sign-out":
            set_cookie(max_age=0)
        elif act := self._actions.get(action):
            await run_in_threadpool(act, unquote(form["client"]) if "client" in form else None)
        else:
            raise RequestError(_NOT_OURS)
        return back

    def _page(self, query: Mapping[str, str], proof: str) -> str:
        """Total all the clients, and show the page of them that the query asks for."""
        view = {"q": query.get("q", ""), "sort": query["sort"] if query.get("sort") in _ORDERS else "status"}
        page = int(query["page"]) if re.fullmatch("[1-9][0-9]{0,5}", query.get("page", "")) else 1
        pool, kept, totals = self._state.pooled(), usage(self._state), Counter[str]()

        def found(sought: str) -> Iterator[_Standing]:
            for row in self._standings(kept):
                is_found = sought in row.account.name.casefold()
                totals.update(clients=1, found=is_found, used=row.used, active=row.used > 0, kept=row.kept[0])
                totals.update(alarms=bool(row.alarm), blocked=row.is_blocked, bytes=row.kept[1])
                if is_found:
                    yield row

        first = heapq.nsmallest(page * _ROWS, found(view["q"].strip().casefold()), _ORDERS[view["sort"]])
        pages = max(math.ceil(totals["found"] / _ROWS), 1)
        return _PAGE.render(
            rows=first[(min(page, pages) - 1) * _ROWS :],
            totals=totals,
            view=view | {"page": min(page, pages), "pages": pages},
            link=lambda **changes: "?" + urlencode(view | changes),
            options=self._options,
            state=self._state.name,
            has_monitor=self._engine.monitor is not None,
            has_exposure=self._has_exposure,
            shows_evidence=self._options.keep_evidence or bool(kept),
            pool=pool,
            pool_alarm=self._engine.alarm(pool),
            seal=seal_of(self._state),
            proof=proof,
        )

    def _standings(self, kept: Mapping[str, tuple[int, int]]) -> Iterator[_Standing]:
        """Every client that has an account, and then the others in the file of clients."""
        engine, idle = self._engine, {client.name: client.quota for client in self._access.listed()}

        def standing(account: Account) -> _Standing:
            quota = None if account.name == UNNAMED else idle.pop(account.name, None) or engine.rules.quota
            is_blocked, images = engine.action(account) == "block", kept.get(account.name, (0, 0))
            return _Standing(account, engine.used(account), quota, engine.alarm(account), is_blocked, images)

        yield from map(standing, self._state.accounts())
        yield from (standing(Account(name)) for name in list(idle))


def _visible(name: str) -> str:
    """A character that cannot be seen, or that turns text around, could make one client pass for another."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in name)


def _ago(seconds: float) -> str:
    minutes = int(max(time.time() - seconds, 0) // 60)
    unit, size = ("day", 1440) if minutes >= 1440 else ("hour", 60) if minutes >= 60 else ("minute", 1)
    return f"{counted(minutes // size, unit)} ago" if minutes else "just now"


_JINJA = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
_JINJA.filters.update(visible=_visible, ago=_ago, counted=counted, n="{:,.0f}".format)
_JINJA.filters["time"] = lambda seconds: time.strftime("%Y-%m-%d %H:%M", time.gmtime(seconds))
_JINJA.filters["quoted"] = quote  # or a form would change the line breaks in a name
_PAGE = _JINJA.from_string(_TEMPLATE, {"style": _STYLE})
