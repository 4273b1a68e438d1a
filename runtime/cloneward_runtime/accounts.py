"""What each client may still send, and what follows from the monitor's alarm."""

import logging
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Literal, NamedTuple

from cloneward_runtime.alarms import Alarm, Webhook
from cloneward_runtime.errors import InputError, RequestError, check_positive, unavailable
from cloneward_runtime.state import Account, State
from cloneward_runtime.watch import Alarm as Accusation
from cloneward_runtime.watch import Watch

OnAlarm = Literal["log", "throttle", "block"]
QuotaPeriod = Literal["day", "month"]

UNNAMED = ""
"""Stands for all callers who have no name. They are watched as one, and never limited."""
LONGEST_NAME = 200

_THROTTLED_RATE = 0.1
_BURST_SECONDS = 1
_MOST_REFUSED = 10_000
_DAY = 86_400
_UNSTORABLE = re.compile(r"[\0\ud800-\udfff]")
_log = logging.getLogger("cloneward.accounts")


@dataclass(frozen=True)
class Limits:
    """What a client may send unless it has limits of its own, and what an alarm does to it."""

    rate_limit: float | None = None
    quota: int | None = None
    quota_period: QuotaPeriod = "month"
    on_alarm: OnAlarm = "log"

    def __post_init__(self) -> None:
        for flag, limit in (("--rate-limit", self.rate_limit), ("--quota", self.quota)):
            if limit is not None:
                check_positive(flag, limit)
        if self.quota_period not in ("day", "month"):
            raise InputError(f"--quota-period cannot be {self.quota_period!r}. Choose day or month.")
        if self.on_alarm not in ("log", "throttle", "block"):
            raise InputError(f"--on-alarm cannot be {self.on_alarm!r}. Choose log, throttle or block.")


class Ticket(NamedTuple):
    """A request that has been admitted, with the limits that hold for its client."""

    name: str
    images: int
    rate_limit: float | None
    quota: int | None
    was_throttled: bool = False


class Accounts:
    """The clients' accounts. A request is admitted before the model sees it, and settled before its reply.

    ticket = accounts.admit(name, len(images))
    with accounts.transaction([name]) as held:
        accounts.check(held[name], ticket)
        with accounts.watching(held[name]) as watch:
            ...
        accounts.charge(held[name], ticket)
    """

    def __init__(
        self,
        state: State,
        limits: Limits,
        gate: str = "",
        alarm_callback: Callable[[Alarm], object] | None = None,
        alarm_webhook: str | None = None,
    ) -> None:
        """`gate` names the model's gate, if it has one. The alarms of any other gate have lapsed."""
        if not state.is_kept and (limits.quota or limits.on_alarm != "log"):
            raise InputError(
                "A restart would reset every quota and alarm. Give --state, a folder to keep them in."
            )
        self.state, self.limits, self.gate, self._callback = state, limits, gate, alarm_callback
        self._webhook = Webhook(alarm_webhook, state) if alarm_webhook else None
        self._raised: list[Alarm] = []
        self._refused: set[str] = set()

    def admits_at_once(self, name: str, rate_limit: float | None = None) -> bool:
        """Whether `admit` will not wait for the state. Most clients are checked only when charged."""
        return name == UNNAMED or not (rate_limit or self.limits.rate_limit or name in self._refused)

    def admit(
        self, name: str, images: int, rate_limit: float | None = None, quota: int | None = None
    ) -> Ticket:
        """Or refuse. With no images, it refuses a client who could send none. Any limits are its own."""
        if name == UNNAMED:
            return Ticket(name, images, None, None)
        check_name(name)
        ticket = Ticket(name, images, rate_limit or self.limits.rate_limit, quota or self.limits.quota)
        if ticket.quota and not self.state.is_kept:
            _log.error("%r has a quota now, which needs --state.", name)
            raise unavailable("The server cannot count requests now.")
        if ticket.quota and images > ticket.quota:
            raise RequestError(
                f"Expected at most your quota of {ticket.quota:,} images, not {images:,}.", 413
            )
        if self.admits_at_once(name, rate_limit):
            return ticket
        if not images:
            return self._paced(self.state.account(name), ticket)
        with self.state.transaction([name]) as held:
            return self._paced(held[name], ticket)

    @contextmanager
    def transaction(self, names: Iterable[str]) -> Iterator[dict[str, Account]]:
        """Lock some clients' accounts, save them at the end, and then tell of any new alarms.

        An error that leaves the block undoes it, so catch the refusals of `check` and `charge` inside.
        """
        with self.state.transaction(names) as held:
            self._raised = raised = list[Alarm]()
            yield held
        for alarm in raised:
            self._announce(alarm)

    def alarm(self, account: Account) -> str:
        """The evidence of its alarm, which is empty if it has none from this gate."""
        return account.alarm if not self.gate or self.gate.startswith(account.gate) else ""

    def check(self, account: Account, ticket: Ticket) -> None:
        """Refuse a request that others have overtaken, by using the quota up or raising an alarm."""
        if len(self._refused) > _MOST_REFUSED:
            self._refused.clear()
        self._refused.add(account.name)  # its next request is checked before the model sees it
        self._check_room(account, ticket)
        if not self._is_throttled(account):
            self._refused.discard(account.name)
        elif not ticket.was_throttled:
            self._paced(account, ticket)

    def charge(self, account: Account, ticket: Ticket) -> None:
        """Count a request that has passed `check`, or refuse it if its own alarm has blocked its client."""
        account.images, account.last_seen = account.images + ticket.images, time.time()
        if self.is_blocked(account):
            raise _suspended()
        account.this_month += ticket.images
        account.this_day += ticket.images

    @contextmanager
    def watching(self, client: Account | None = None) -> Iterator[Watch]:
        """Within a transaction, give the monitor a client's record, or else that of all new accounts."""
        account = client or self.state.pool()
        watch = self._watch(account)
        was_calm = watch.alarm is None
        yield watch
        account.record, account.rejected = watch.to_bytes(), int(watch.rejected)
        account.credit, account.exposure = float(watch.credit), float(watch.exposure)
        if client is None:
            account.images = int(watch.images)
        if watch.alarm:
            account.alarm, account.alarm_after = watch.alarm.evidence, int(watch.alarm.after)
            account.gate = self.gate or account.gate
        if watch.alarm and was_calm:
            account.alarm_at = time.time()
            when = datetime.fromtimestamp(account.alarm_at, UTC).isoformat(timespec="seconds")
            name = client.name if client else None
            alarm = Alarm(name, account.alarm, account.alarm_after, self._action(account), when)
            self._raised.append(alarm)
            if self._webhook:
                self._webhook.queue(alarm)

    def clear_alarm(self, name: str | None) -> bool:
        """Clear a client's alarm, or with None the pooled one. False if there was none."""
        if name:
            check_name(name)
        with self.transaction([] if name is None else [name]) as held:
            account = self.state.pool() if name is None else held[name]
            if not self.alarm(account):
                held.clear()  # a mistyped name opens no account
                return False
            with self.watching(None if name is None else account) as watch:
                watch.clear()
            account.alarm, account.paid_until = "", 0.0
        return True

    def block(self, name: str, blocked: bool = True) -> None:
        """Refuse all of a client's requests, on every server that shares the state, or stop doing so."""
        check_name(name)
        with self.state.transaction([name]) as held:
            held[name].blocked = int(blocked)

    def used(self, account: Account) -> int:
        """Bring its counts to the present day and month, and return that of the quota's period."""
        today = time.time() // _DAY
        # Only a later period starts the count again, and not a clock that was set back.
        if (month := _period(today, "month")[0]) > account.month:
            account.month, account.this_month = month, 0
        if (day := _period(today, "day")[0]) > account.day:
            account.day, account.this_day = day, 0
        return account.this_day if self.limits.quota_period == "day" else account.this_month

    def is_blocked(self, account: Account) -> bool:
        return bool(account.blocked) or self._action(account) == "block"

    def close(self) -> None:
        if self._webhook:
            self._webhook.close()
        self.state.close()

    def _watch(self, account: Account) -> Watch:
        gate = self.gate or account.gate
        if account.record:
            try:
                watch = Watch.from_bytes(account.record, gate)
                watch.images = account.images  # a server with no monitor may have answered some
                return watch
            except ValueError:
                _log.warning(
                    "The monitor's evidence on %r is damaged, and starts again. Its counts and any alarm "
                    "stay.",
                    account.name,
                )
        alarm = Accusation(account.alarm_after, account.alarm) if self.alarm(account) else None
        return Watch.new(gate, account.images, alarm)

    def _action(self, account: Account) -> OnAlarm:
        return self.limits.on_alarm if account.name != UNNAMED and self.alarm(account) else "log"

    def _is_throttled(self, account: Account) -> bool:
        return self._action(account) == "throttle"

    def _check_room(self, account: Account, ticket: Ticket) -> None:
        if self.is_blocked(account):
            raise _suspended()
        quota, used, length, now = ticket.quota, self.used(account), self.limits.quota_period, time.time()
        if quota and used + max(ticket.images, 1) > quota:
            left = f"{max(quota - used, 0):,} of your {quota:,} images are left this {length}"
            raise _too_many(f"That would pass your quota: {left}.", _period(now // _DAY, length)[1] - now)

    def _paced(self, account: Account, ticket: Ticket) -> Ticket:
        """Add the images to the client's debt, or refuse them."""
        self._check_room(account, ticket)
        rate, throttled = ticket.rate_limit, self._is_throttled(account)
        if throttled:
            rate = min(rate or math.inf, _THROTTLED_RATE)
            if ticket.images > 1:
                raise RequestError("Expected one image at a time, since this account is throttled.", 413)
        if not rate:
            return ticket
        paid_until, now = account.paid_until, time.time()
        if 0 < account.rate < rate:  # a limit that was raised pays the old debt off sooner
            paid_until = account.since + (paid_until - account.since) * account.rate / rate
        debt = max(paid_until - now, 0)
        # A request may overdraw, so that one larger than a second's worth can ever be sent.
        if (early := debt - _BURST_SECONDS + min(1 / rate, _BURST_SECONDS)) > 0:
            raise _too_many(f"You may send {rate:g} images a second.", early)
        account.paid_until, account.rate, account.since = now + debt + ticket.images / rate, rate, now
        return ticket._replace(was_throttled=throttled)

    def _announce(self, alarm: Alarm) -> None:
        _log.warning("%s %s", alarm.time, alarm)
        if self._webhook:
            self._webhook.wake()
        try:
            if self._callback:
                self._callback(alarm)
        except Exception:  # the answer has been charged, so it must still be given
            _log.exception("alarm_callback failed")


def is_name(name: object) -> bool:
    """Return whether this can be a client's name, which every database must be able to hold."""
    return isinstance(name, str) and 0 < len(name) <= LONGEST_NAME and not _UNSTORABLE.search(name)


def check_name(name: object) -> None:
    """Refuse a request whose client has an impossible name."""
    if not is_name(name):
        raise RequestError(f"Expected a client's name, which is text of 1 to {LONGEST_NAME} characters.")


@lru_cache(4)
def _period(days: float, length: QuotaPeriod) -> tuple[str, float]:
    """Its name, and when it ends."""
    day = datetime.fromtimestamp(days * _DAY, UTC)
    if length == "day":
        return f"{day:%Y-%m-%d}", (day + timedelta(1)).timestamp()
    return f"{day:%Y-%m}", (day.replace(day=1) + timedelta(32)).replace(day=1).timestamp()


def _suspended() -> RequestError:
    return RequestError("This account is suspended. Ask the service's owner.", 403)


def _too_many(message: str, seconds: float) -> RequestError:
    return RequestError(message, 429, {"Retry-After": str(math.ceil(seconds))})
