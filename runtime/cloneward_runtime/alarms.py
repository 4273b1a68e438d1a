"""An alarm as the owner hears of it, and the thread that posts each one to a webhook."""

import html
import json
import logging
import threading
import time
import uuid
from dataclasses import asdict, dataclass, field
from http.client import HTTPException
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from cloneward_runtime.database import StateError
from cloneward_runtime.errors import InputError
from cloneward_runtime.state import State

_ACTIONS = {"log": "answered as before", "throttle": "now throttled", "block": "now blocked"}
_POST_SECONDS, _CLAIM_SECONDS, _LOOK_SECONDS = 10, 30, 30
_SOONEST_RETRY, _LATEST_RETRY, _GIVE_UP = 1, 600, 86_400
_log = logging.getLogger("cloneward.alarms")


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
