"""The one way from a client's images to its replies: limits, monitor and credit, alarms, ties and state."""

import html
import json
import logging
import math
import threading
import time
import uuid
from calendar import monthrange
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from http.client import HTTPException
from typing import Literal, NamedTuple
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

import numpy as np
from numpy.typing import NDArray

from cloneward_runtime.database import StateError
from cloneward_runtime.errors import InputError, RequestError
from cloneward_runtime.exported import Manifest
from cloneward_runtime.monitor import NO_MONITOR
from cloneward_runtime.outputs import Outputs, Pixels, Rows
from cloneward_runtime.state import UNNAMED, Account, Place, State, check_name
from cloneward_runtime.ties import DAYS, MEGABYTES, Evidence
from cloneward_runtime.watch import Alarm as Accusation
from cloneward_runtime.watch import Watch

NEEDS_STATE = "A restart would reset every quota and alarm, and lose any evidence. Give --state, a folder."
_THROTTLED_RATE, _BURST_SECONDS = 0.1, 1
_MOST_REFUSED = 10_000
_DAY = 86_400
_SUSPENDED = "This account is suspended. Ask the service's owner."
_ACTIONS = {"log": "answered as before", "throttle": "now throttled", "block": "now blocked"}
_POST_SECONDS, _CLAIM_SECONDS, _LOOK_SECONDS = 10, 30, 30
_SOONEST_RETRY, _LATEST_RETRY, _GIVE_UP = 1, 600, 86_400
_log = logging.getLogger("cloneward.accounts")


@dataclass(frozen=True)
class Alarm:
    """One alarm, whose text is the line that the log shows."""

    client: str | None
    """None for the pooled alarm, and empty for the callers who have no name."""
    evidence: str
    alarm_after: int
    action: str
    """log, throttle or block."""
    time: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __str__(self) -> str:
        groups = {None: "new accounts, taken together", "": "the callers who have no name, taken as one"}
        who = groups.get(self.client, f"the client {self.client!r}")
        outcome = f"{'They are' if self.client in groups else 'It is'} {_ACTIONS[self.action]}"
        return f"Alarm for {who}, after {self.alarm_after} images: {self.evidence} {outcome}."


@dataclass(kw_only=True, eq=False, repr=False)
class Rules:
    """How clients are treated. These are keywords of `Shield`, which describes them, and flags of `serve`."""

    quota: int | None = None
    quota_period: Literal["day", "month"] = "month"
    rate_limit: float | None = None
    on_alarm: Literal["log", "throttle", "block"] = "log"
    alarm_callback: Callable[[Alarm], object] | None = None
    alarm_webhook: str | None = None
    keep_evidence: bool = False
    evidence_mb: float = MEGABYTES
    evidence_days: float = DAYS


class Ticket(NamedTuple):
    """A request that has been admitted, with the limits that hold for its client."""

    name: str
    images: int
    rate_limit: float | None = None
    quota: int | None = None
    was_throttled: bool = False


class Answered(NamedTuple):
    """The replies to a request, and what only the owner may know of them."""

    probabilities: Rows
    rejected: NDArray[np.bool_]
    withheld: NDArray[np.bool_]
    """The rejected images for which no credit bought the true reply."""


class Engine:
    """It stands between a model's outputs and its callers. Any number of threads may use it at once.

    ticket = engine.admit(name, len(pixels))
    (outcome,) = engine.settle([(ticket, pixels, model(pixels, ()))])
    """

    def __init__(self, manifest: Manifest, place: Place | None, rules: Rules) -> None:
        self.monitor, self.rules = manifest.monitor, rules
        if self.monitor is None and rules.on_alarm != "log":
            reason = NO_MONITOR.format(manifest.name)
            raise InputError(f"--on-alarm {rules.on_alarm} would never act. {reason}")
        if rules.keep_evidence and manifest.ties is None:
            raise InputError(
                "--keep-evidence needs tie-breaks, and this model has none. Harden it with this version of "
                "cloneward, with the same --key-file if it has one, and see what harden says of them."
            )
        if place is None and (rules.quota or rules.on_alarm != "log" or rules.keep_evidence):
            raise InputError(NEEDS_STATE)
        self.state, self._gate = State(place), self.monitor.gate if self.monitor else ""
        ties = manifest.ties if rules.keep_evidence else None
        keeping = manifest.class_names, rules.evidence_mb, rules.evidence_days
        self._evidence = ties and Evidence(self.state, ties, *keeping)
        self._webhook = Webhook(rules.alarm_webhook, self.state) if rules.alarm_webhook else None
        self._refused: set[str] = set()

    def admits_at_once(self, name: str, rate_limit: float | None = None) -> bool:
        """Whether `admit` will not wait for the state. Most clients are checked only when charged."""
        return name == UNNAMED or not (rate_limit or self.rules.rate_limit or name in self._refused)

    def admit(self, name: str, images: int, rate: float | None = None, quota: int | None = None) -> Ticket:
        """Or refuse. With no images, it refuses a client who could send none. Any limits are its own."""
        if name == UNNAMED:
            return Ticket(name, images)
        check_name(name)
        ticket = Ticket(name, images, rate or self.rules.rate_limit, quota := quota or self.rules.quota)
        if quota and not self.state.is_kept:
            raise StateError(f"{name!r} has a quota now, which needs --state")
        if quota and images > quota:
            raise RequestError(f"Expected at most your quota of {quota:,} images, not {images:,}.", 413)
        if self.admits_at_once(name, rate):
            return ticket
        if not images:
            return self._check(self.state.account(name), ticket, paces=True)
        with self.state.transaction([name]) as held:
            return self._check(held[name], ticket, paces=True)

    def settle(self, requests: Sequence[tuple[Ticket, Pixels, Outputs]]) -> list[Answered | RequestError]:
        """Watch and charge some requests in one transaction. Each gets its replies, or its refusal."""
        outcomes: list[Answered | RequestError] = []
        with self.state.transaction(ticket.name for ticket, _, _ in requests) as held:
            self._raised = raised = list[Alarm]()
            for ticket, pixels, outputs in requests:
                try:
                    outcomes.append(self._settle(held[ticket.name], ticket, pixels, outputs))
                except RequestError as refusal:
                    if refusal.status >= 500:  # the state has failed, so nothing of this may be kept
                        raise
                    outcomes.append(refusal)
        for alarm in raised:
            _log.warning("%s %s", alarm.time, alarm)
            if self._webhook:
                self._webhook.woken.set()
            try:
                if self.rules.alarm_callback:
                    self.rules.alarm_callback(alarm)
            except Exception:  # the answer has been charged, so it must still be given
                _log.exception("alarm_callback failed")
        return outcomes

    def alarm(self, account: Account) -> str:
        """The evidence of its alarm, which is empty if it has none. Those of any other gate have lapsed."""
        return account.alarm if not self._gate or self._gate.startswith(account.gate) else ""

    def action(self, account: Account) -> str:
        """What its alarm or the owner's block does to it: log, which is nothing, throttle or block."""
        if account.blocked:
            return "block"
        return self.rules.on_alarm if account.name != UNNAMED and self.alarm(account) else "log"

    def used(self, account: Account) -> int:
        """Bring its counts to the present day and month, and return that of the quota's period."""
        today = datetime.fromtimestamp(time.time(), UTC).date().isoformat()
        # Only a later period starts the count again, and not a clock that was set back.
        if today[:7] > account.month:
            account.month, account.this_month = today[:7], 0
        if today > account.day:
            account.day, account.this_day = today, 0
        return account.this_day if self.rules.quota_period == "day" else account.this_month

    def clear_alarm(self, name: str | None) -> bool:
        """Clear a client's alarm, or with None the pooled one. False if there was none."""
        if name:
            check_name(name)
        with self.state.transaction([] if name is None else [name]) as held:
            account = self.state.pool() if name is None else held[name]
            if not self.alarm(account):
                held.clear()  # a mistyped name opens no account
                return False
            with self._watching(account, name) as watch:
                watch.clear()
            account.alarm, account.paid_until = "", 0.0
        return True

    def block(self, name: str, blocked: bool = True) -> None:
        """Refuse all of a client's requests, on every server that shares the state, or stop doing so."""
        check_name(name)
        with self.state.transaction([name]) as held:
            held[name].blocked = int(blocked)

    def close(self) -> None:
        if self._webhook:
            self._webhook.close()
        self.state.close()

    def _settle(self, account: Account, ticket: Ticket, pixels: Pixels, outputs: Outputs) -> Answered:
        name, is_true, is_throttled = ticket.name, ~outputs.rejected, self.action(account) == "throttle"
        if len(self._refused) > _MOST_REFUSED:
            self._refused.clear()
        self._refused.add(name)  # its next request is checked before the model sees it
        # Other requests may have overtaken this one, by using the quota up or raising an alarm.
        self._check(account, ticket, paces=is_throttled and not ticket.was_throttled)
        if not is_throttled:
            self._refused.discard(name)
        if self.monitor:
            # Callers with no name earn no credit, which a thief among them would spend.
            is_named = name != UNNAMED
            with (
                self._watching(account, name) as watch,
                self._watching(self.state.pool()) if is_named and watch.is_new else nullcontext() as shared,
            ):
                is_true = self.monitor.observe(watch, shared, pixels, outputs, earns=is_named)
        account.images, account.last_seen = account.images + ticket.images, time.time()
        if self.action(account) == "block":  # by the alarm that this very request raised
            raise RequestError(_SUSPENDED, 403)
        account.this_month += ticket.images
        account.this_day += ticket.images
        evidence = self._evidence
        replies = evidence.break_ties(name, pixels, outputs, is_true) if evidence else outputs.chosen(is_true)
        return Answered(replies, outputs.rejected, ~is_true)

    def _check(self, account: Account, ticket: Ticket, paces: bool) -> Ticket:
        """Refuse a client who is blocked or past a limit. If it `paces`, add the images to its debt."""
        action, used, now = self.action(account), self.used(account), time.time()
        rate, quota, length = ticket.rate_limit, ticket.quota, self.rules.quota_period
        if action == "block":
            raise RequestError(_SUSPENDED, 403)
        if quota and used + max(ticket.images, 1) > quota:
            left = f"{max(quota - used, 0):,} of your {quota:,} images are left this {length}"
            date = datetime.fromtimestamp(now, UTC)
            days = 1 if length == "day" else 1 + monthrange(date.year, date.month)[1] - date.day
            raise _too_many(f"That would pass your quota: {left}.", days * _DAY - now % _DAY)
        if action == "throttle":
            rate = min(rate or math.inf, _THROTTLED_RATE)
            if ticket.images > 1:
                raise RequestError("Expected one image at a time, since this account is throttled.", 413)
        if not (paces and rate):
            return ticket
        paid_until = account.paid_until
        if 0 < account.rate < rate:  # a limit that was raised pays the old debt off sooner
            paid_until = account.since + (paid_until - account.since) * account.rate / rate
        debt = max(paid_until - now, 0)
        # A request may overdraw, so that one larger than a second's worth can ever be sent.
        if (early := debt - _BURST_SECONDS + min(1 / rate, _BURST_SECONDS)) > 0:
            raise _too_many(f"You may send {rate:g} images a second.", early)
        account.paid_until, account.rate, account.since = now + debt + ticket.images / rate, rate, now
        return ticket._replace(was_throttled=action == "throttle")

    @contextmanager
    def _watching(self, account: Account, client: str | None = None) -> Iterator[Watch]:
        """Open the monitor's record in an account, which with no `client` is that of all new ones."""
        gate, words = self._gate or account.gate, self.alarm(account)
        watch = Watch(gate, alarm=Accusation(account.alarm_after, words) if words else None)
        try:
            watch = Watch.from_bytes(account.record, gate) if account.record else watch
        except ValueError:
            _log.warning("The monitor's evidence on %r is damaged. Only its counts and alarm stay.", client)
        # A server with no monitor may have answered some images.
        watch.images, was_calm = account.images, watch.alarm is None
        yield watch
        account.record, account.rejected = watch.to_bytes(), int(watch.rejected)
        account.credit, account.exposure = float(watch.credit), float(watch.exposure)
        if client is None:
            account.images = int(watch.images)
        if watch.alarm:
            account.alarm, account.alarm_after = watch.alarm.evidence, int(watch.alarm.after)
            account.gate = gate
        if watch.alarm and was_calm:
            account.alarm_at = time.time()
            when = datetime.fromtimestamp(account.alarm_at, UTC).isoformat(timespec="seconds")
            self._raised.append(Alarm(client, account.alarm, account.alarm_after, self.action(account), when))
            if self._webhook:
                self._webhook.queue(self._raised[-1])


class Webhook:
    """Alarms wait in the state until they are posted, so a restart loses none and any server may post one."""

    def __init__(self, url: str, state: State) -> None:
        if not _is_web_address(url):  # a message must not quote it, since its path is often a secret
            raise InputError("--alarm-webhook is a URL of the form https://HOST/PATH, with no user's name.")
        self._url, self._state, self.woken, self._is_closed = url, state, threading.Event(), False
        self._opener = build_opener(_NoRedirects)
        self._thread = threading.Thread(target=self._work, name="webhook", daemon=True)
        self._thread.start()

    def queue(self, alarm: Alarm) -> None:
        """In the transaction that raises the alarm."""
        # Chat services show `text`, in which a client's name must not become a link or a mention.
        body = json.dumps({**asdict(alarm), "text": html.escape(str(alarm), quote=False)})
        row = alarm.id, time.time(), body
        self._state.execute("INSERT INTO cloneward_unposted VALUES (?, ?, 0, ?)", row)

    def close(self) -> None:
        self._is_closed = True
        self.woken.set()
        self._thread.join(2)  # so that a post which has arrived is not made again

    def _work(self) -> None:
        while not self._is_closed:
            self.woken.clear()
            try:
                pause = self._post_next()
            except StateError:  # which the answers report
                pause = _SOONEST_RETRY
            self.woken.wait(min(pause, _LOOK_SECONDS))

    def _post_next(self) -> float:
        """Returns the seconds until another may be due."""
        database, now = self._state.aside, time.time()
        postpone = "UPDATE cloneward_unposted SET due = ? WHERE id = ?"
        with database.transaction(["unposted"]):
            rows = database.execute("SELECT * FROM cloneward_unposted ORDER BY due, raised LIMIT 1")
            if not rows:
                return _LOOK_SECONDS
            key, raised, due, body = rows[0]
            if due > now:
                return due - now
            database.execute(postpone, [now + _CLAIM_SECONDS, key])  # so that no other server posts it too
        try:
            headers = {"Content-Type": "application/json", "User-Agent": "cloneward", "Idempotency-Key": key}
            self._opener.open(Request(self._url, body.encode(), headers), timeout=_POST_SECONDS).close()
        except (OSError, HTTPException) as error:
            if now < raised + _GIVE_UP:
                pause = min(max(now - raised, _SOONEST_RETRY), _LATEST_RETRY)
                _log.warning("An alarm was not posted, and will be tried again in %.0f s: %s", pause, error)
                database.execute(postpone, [time.time() + pause, key])
                return 0
            _log.error("An alarm could not be posted for a day, and is given up: %s", error)
        database.execute("DELETE FROM cloneward_unposted WHERE id = ?", [key])
        return 0


class _NoRedirects(HTTPRedirectHandler):
    """A redirect would turn the post into a GET with no alarm in it, and pass for a success."""

    def redirect_request(self, *arguments: object, **keywords: object) -> None:
        return None


def _is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_place = bool(parts.hostname and parts.hostname.encode("idna")) and parts.port != 0
    except ValueError:
        return False
    is_plain = url.isascii() and url.isprintable() and " " not in url and "@" not in parts.netloc
    return parts.scheme in ("http", "https") and has_place and is_plain


def _too_many(message: str, seconds: float) -> RequestError:
    return RequestError(message, 429, {"Retry-After": str(math.ceil(seconds))})
