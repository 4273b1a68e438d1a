"""The owner's routes: the clients and their alarms in JSON, and the same on a page for a browser."""

import asyncio
import hmac
from collections.abc import Iterator
from itertools import chain
from typing import Any
from urllib.parse import parse_qsl, unquote

import orjson
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.responses import RedirectResponse

from cloneward.options.serving import ServeOptions
from cloneward.serving.access import SESSION_SECONDS
from cloneward.serving.dashboard import Standing, overview, render, standings
from cloneward.serving.replies import json_reply
from cloneward.serving.service import Service
from cloneward_runtime import evidence
from cloneward_runtime.accounts import check_name
from cloneward_runtime.errors import RequestError

_LONGEST_FORM, _FORM_SECONDS = 2**14, 10


class Owner:
    """What the owner can see and do. Each use of the state has a thread, since it may have to wait."""

    def __init__(self, service: Service, options: ServeOptions) -> None:
        self._access, self._accounts, self._options = service.access, service.accounts, options
        self._monitor = service.manifest.monitor

    async def clients(self, request: Request) -> Response:
        summaries = map(self._summary, standings(self._accounts, self._access.listed(), {}))
        rows = await asyncio.to_thread(b",".join, map(orjson.dumps, summaries))
        return Response(b"[" + rows + b"]", media_type="application/json")

    async def alarms(self, request: Request) -> Response:
        if request.method != "DELETE":
            return json_reply(await asyncio.to_thread(lambda: list(self._alarms())))
        name = request.query_params.get("client")
        is_named = name is not None or "pooled" in request.query_params
        if not (is_named and await asyncio.to_thread(self._accounts.clear_alarm, name)):
            raise RequestError("Expected ?client=NAME for a client that has an alarm, or ?pooled.", 404)
        return json_reply({"name": name, "alarm": False})

    async def blocks(self, request: Request) -> Response:
        name, blocked = _client(request), request.method == "PUT"
        await asyncio.to_thread(self._accounts.block, name, blocked)
        return json_reply({"name": name, "blocked": blocked})

    async def erase(self, request: Request) -> Response:
        name = _client(request)
        erased = await asyncio.to_thread(evidence.erase, self._accounts.state, name)
        return json_reply({"name": name, "erased": erased})

    async def dashboard(self, request: Request) -> Response:
        """The owner's token opens it, or the cookie that signing in with that token has set."""
        access, form = self._access, await _form(request) if request.method == "POST" else {}
        action, session = form.get("action"), request.cookies.get(access.cookie, "")
        back = RedirectResponse(f"dashboard?{request.scope['query_string'].decode('latin-1')}", 303)
        try:
            if action == "sign-in":
                is_secure = request.headers.get("origin", "").startswith("https:")
                back.set_cookie(
                    access.cookie,
                    access.sign_in(form.get("token", "")),
                    SESSION_SECONDS,
                    path=None,  # a gateway may put the page under any path
                    secure=is_secure,
                    httponly=True,
                    samesite="strict",
                )
                return back
            access.check_owner(request.headers, session)
        except RequestError as refusal:
            problem = (
                str(refusal) if action == "sign-in" else action and "Nothing was changed. Sign in again."
            )
            return render(refusal.status, refusal.headers, problem=problem)
        # Another site can make a browser post with its cookie, but cannot read this from the page.
        proof = access.signature(f"form {session}")
        if request.method != "POST":
            return await asyncio.to_thread(self._page, request, proof)
        if not hmac.compare_digest(form.get("proof", "").encode(), proof.encode()):
            raise RequestError("Expected a form from the owner's page. Open /dashboard again.", 403)
        if action == "sign-out":
            back.set_cookie(access.cookie, max_age=0, path=None)
        else:
            await asyncio.to_thread(self._act, action, unquote(form["client"]) if "client" in form else None)
        return back

    def _act(self, action: str | None, name: str | None) -> None:
        if action == "clear":
            self._accounts.clear_alarm(name)
        elif action in ("block", "unblock") and name:
            self._accounts.block(name, action == "block")
        elif action == "erase" and name is not None:
            evidence.erase(self._accounts.state, name)
        else:
            raise RequestError("Expected a form from the owner's page. Open /dashboard again.")

    def _page(self, request: Request, proof: str) -> Response:
        accounts = self._accounts
        pool, kept = accounts.state.pooled(), evidence.usage(accounts.state)
        return render(
            **overview(standings(accounts, self._access.listed(), kept), request.query_params),
            options=self._options,
            state=accounts.state.name,
            has_monitor=self._monitor is not None,
            has_exposure=bool(self._monitor and self._monitor.notices_variations),
            shows_evidence=self._options.keep_evidence or bool(kept),
            pool=pool,
            pool_alarm=accounts.alarm(pool),
            seal=evidence.seal_of(accounts.state),
            proof=proof,
        )

    def _summary(self, row: Standing) -> dict[str, Any]:
        account = row.account
        summary: dict[str, Any] = {"name": account.name, "images": account.images, "alarm": bool(row.alarm)}
        summary |= {"alarm_after": account.alarm_after, "evidence": row.alarm} if row.alarm else {}
        summary |= {"this_period": row.used} if row.used else {}
        summary |= {"blocked": True} if row.is_blocked else {}
        if self._monitor:
            summary |= {"rejected": account.rejected, "credit": int(account.credit)}
            summary |= {"exposure": account.exposure} if self._monitor.notices_variations else {}
        return summary

    def _alarms(self) -> Iterator[dict[str, Any]]:
        state = self._accounts.state
        pool = state.pooled()
        for account in chain([pool], state.accounts()):
            if words := self._accounts.alarm(account):
                name = None if account is pool else account.name
                yield {"client": name, "alarm_after": account.alarm_after, "evidence": words}


def _client(request: Request) -> str:
    if (name := request.query_params.get("client")) is None:
        raise RequestError("Expected ?client=NAME.")
    if name:
        check_name(name)
    return name


async def _form(request: Request) -> dict[str, str]:
    """Anyone may post one, so its size and its time are limited."""
    body = b""
    try:
        async with asyncio.timeout(_FORM_SECONDS):
            async for chunk in request.stream():
                if len(body := body + chunk) > _LONGEST_FORM:
                    raise RequestError("Expected a short form from the owner's page.", 413)
    except (TimeoutError, ClientDisconnect):
        raise RequestError("Expected the rest of the form.", 408) from None
    return dict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))
