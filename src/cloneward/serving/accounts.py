"""What each client may still send, and what follows from the monitor's alarm."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from torch import Tensor

from cloneward.errors import InputError
from cloneward.monitoring.monitor import NO_MONITOR, Monitor, Watch
from cloneward.options.serving import QuotaPeriod, ServeOptions
from cloneward.serving.clients import Client
from cloneward.serving.errors import RequestError
from cloneward.serving.state import State
from cloneward.targets.base import Answers, Target

UNNAMED = ""
"""Stands for all callers who have no name. They are watched as one, and never limited."""
THROTTLED_RATE = 0.1
_BURST_SECONDS = 1


class Accounts:
    def __init__(self, target: Target, options: ServeOptions, on_alarm: Callable[[], None]) -> None:
        self._options, self._on_alarm, self.monitor = options, on_alarm, Monitor.of(target)
        if self.monitor is None and options.on_alarm != "log":
            raise InputError(
                f"--on-alarm {options.on_alarm} would never act. {NO_MONITOR.format(target.name)}"
            )
        self._state = State(options.state, self.monitor.identity if self.monitor else "")

    def is_limited(self, client: Client) -> bool:
        options = self._options
        return any(
            (client.rate_limit, client.quota, options.rate_limit, options.quota, options.on_alarm != "log")
        )

    def charge(self, client: Client, images: int) -> None:
        """Or refuse. With no images, it refuses a client who could send none, before its body is read."""
        options = self._options
        rate, quota = client.rate_limit or options.rate_limit, client.quota or options.quota
        with self._state.transaction():
            if options.on_alarm != "log" and self._state.has_alarm(client.name):
                if options.on_alarm == "block":
                    raise _blocked()
                rate = min(rate or math.inf, THROTTLED_RATE)
                if images > 1:
                    raise _too_many("You may send only one image at a time.", 1 / rate)
            allowance, now = self._state.allowance(client.name), time.time()
            period, ends = _period(now, options.quota_period)
            used = allowance.used if allowance.period == period else 0
            if quota and used + max(images, 1) > quota:
                left = (
                    f"{max(quota - used, 0):,} of your {quota:,} images are left this {options.quota_period}"
                )
                raise _too_many(f"That would pass your quota: {left}.", ends - now)
            # A request may overdraw, so that one larger than a second's worth can ever be sent.
            if (
                rate
                and (early := allowance.paid_until - _BURST_SECONDS - now + min(1 / rate, _BURST_SECONDS)) > 0
            ):
                raise _too_many(f"You may send {rate:g} images a second.", early)
            if images:
                allowance.paid_until = max(allowance.paid_until, now) + (images / rate if rate else 0)
                allowance.period, allowance.used = period, used + images
                self._state.save_allowance(client.name, allowance)

    def refund(self, client: Client, images: int) -> None:
        """To the quota, for images that got no answer. They did take the server's time."""
        with self._state.transaction():
            if (allowance := self._state.allowance(client.name)).used >= images:
                allowance.used -= images
                self._state.save_allowance(client.name, allowance)

    def check_not_blocked(self, client: Client) -> None:
        """After the answer too, so that the request which raised the alarm gets nothing."""
        with self._state.transaction():
            if self._state.has_alarm(client.name):
                raise _blocked()

    def observe(self, names: Sequence[str], images: Tensor, answers: Answers) -> None:
        """With the sender of each image."""
        sightings = self.monitor.read(images, answers) if self.monitor else []
        with self._state.transaction():
            watches = {name: self._state.watch(name) for name in set(names)}
            calm = [name for name, watch in watches.items() if not watch.alarm]
            for row, name in enumerate(names):
                if self.monitor:
                    self.monitor.observe(watches[name], sightings[row])
                else:
                    watches[name].images += 1
            for name, watch in watches.items():
                self._state.save_watch(name, watch)
        for name in calm:
            if watches[name].alarm:
                self._announce(name, watches[name])

    def _announce(self, name: str, watch: Watch) -> None:
        action = self._options.on_alarm if name != UNNAMED else "log"
        done = {
            "log": "It is answered as before",
            "throttle": "It is now throttled",
            "block": "It is now blocked",
        }
        who = (
            f"the client {name!r}" if name != UNNAMED else "the callers who have no name, taken as one client"
        )
        when = datetime.now(UTC).isoformat(timespec="seconds")
        logging.getLogger(__name__).warning(
            "%s Alarm for %s, after %d images: %s %s.",
            when,
            who,
            watch.alarm_after,
            watch.alarm,
            done[action],
        )
        self._on_alarm()

    def clear_alarm(self, name: str) -> bool:
        """The evidence starts again from nothing. False if there was no alarm."""
        with self._state.transaction():
            if (watch := self._state.watch(name)).alarm:
                allowance = self._state.allowance(name)
                allowance.paid_until = 0
                self._state.save_allowance(name, allowance)
                self._state.save_watch(name, Watch(watch.images))
            return watch.alarm is not None

    def summaries(self, listed: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Of every client that has been answered, and then of the other `listed` ones."""
        idle, (current, _) = dict.fromkeys(listed), _period(time.time(), self._options.quota_period)
        for name, images, alarm, alarm_after, period, used in self._state.summaries():
            idle.pop(name, None)
            summary = {"name": name, "images": images, "alarm": alarm is not None}
            summary |= {"alarm_after": alarm_after, "evidence": alarm} if alarm else {}
            yield summary | ({"this_period": used} if period == current else {})
        yield from ({"name": name, "images": 0, "alarm": False} for name in idle)

    def close(self) -> None:
        self._state.close()


def _period(now: float, length: QuotaPeriod) -> tuple[str, float]:
    """Its name, and when it ends."""
    day = datetime.fromtimestamp(now, UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    if length == "day":
        return f"{day:%Y-%m-%d}", (day + timedelta(1)).timestamp()
    return f"{day:%Y-%m}", (day.replace(day=1) + timedelta(32)).replace(day=1).timestamp()


def _too_many(message: str, seconds: float) -> RequestError:
    return RequestError(message, 429, {"Retry-After": str(math.ceil(seconds))})


def _blocked() -> RequestError:
    return RequestError("This account is suspended. Ask the service's owner.", 403)
