"""Requests to a URL that keep to its limits, outlast its failures, and never print a secret."""

import time
import weakref
from base64 import b64encode
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from importlib.metadata import version
from threading import Thread
from typing import Any
from urllib.parse import unquote

import httpx

from cloneward.errors import FatalTargetError, IncompleteError, InputError, first_line, logger
from cloneward.options.model import EndpointOptions
from cloneward.options.serving import token_in
from cloneward.targets.endpoint.ledger import Ledger, Traffic

FIRST_BACKOFF, _LONGEST_BACKOFF = 0.25, 30.0
_LONGEST_PAUSE = 3600.0  # a server that asks for a longer pause ends the audit, which can be resumed
_LONG_WAIT = 2.0  # seconds from which a wait is announced
_RETRIES_BEFORE_CONTACT = 2  # a server that was never there is more likely a wrong URL than an outage
_TRANSIENT = {408, 429, *range(500, 600)} - {501, 505}
_ADVICE = {
    400: "Check --input-name, --input-type, --input-shape, --layout and --request-batch.",
    404: "Check the URL and the model's name.",
    405: "Check the URL and --protocol.",
    413: "Lower --request-batch, or raise the server's limit on the size of a request.",
}


class Connection:
    """A connection sends requests within an endpoint's limits, and tries again after a passing failure."""

    ledger: Ledger | None = None
    """With none, the limits hold for this process alone."""
    _client: httpx.Client | None = None
    _reached = False

    def __init__(self, url: httpx.URL, options: EndpointOptions) -> None:
        self.options, self.name, self.path, self._traffic = options, shown(url), path_of(url), Traffic()
        self._url = self._given_url = url
        if url.userinfo and token_in(options.token_env) and options.token_header.lower() == "authorization":
            self._url = url.copy_with(userinfo=b"")  # they would take the header that the token needs
            unset = f"To send those, unset {options.token_env}."
            logger.warning("The token is sent, so the URL's user and password are not. %s", unset)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_client": None}

    def traffic(self) -> AbstractContextManager[Traffic]:
        return self.ledger.traffic() if self.ledger else nullcontext(self._traffic)

    def get(self, path: str, *, optional: bool = False) -> Any:
        """The JSON at a route that a server need not offer, or None.

        Gateways answer 403 for routes that they do not know, so an `optional` one may be forbidden.
        """
        reply = self._send("GET", path)
        if reply.status_code == 401 or (reply.status_code == 403 and not optional):
            raise self._refusal(reply)
        with suppress(ValueError):
            return reply.json() if reply.is_success else None

    def post(self, path: str, body: bytes, headers: Mapping[str, str], images: int) -> httpx.Response:
        reply = self._send("POST", path, body, headers, images)
        if reply.status_code in (401, 403):
            raise self._refusal(reply)
        if reply.next_request:
            cause = f"{self.name} redirects to {self.redacted(shown(reply.next_request.url))}"
            fix = "If that is the model's URL, give it instead."
            raise InputError(f"{cause}, and no image or token follows a redirect. {fix}")
        if not reply.is_success:
            advice = _ADVICE.get(reply.status_code, _ADVICE[400])
            raise InputError(f"{self.name} answered {self._describe(reply)}. {advice}")
        return reply

    def redacted(self, text: str) -> str:
        """A server's words as one short line, without any secret that it may have echoed."""
        url = self._given_url
        values = [pair.split("=", 1)[-1] for pair in url.query.decode().split("&")]
        signed = b64encode(f"{url.username}:{url.password}".encode()).decode()
        secrets = [token_in(self.options.token_env).rpartition(" ")[2], url.username, url.password, signed]
        for secret in sorted({*secrets, *values, *map(unquote, values)}, key=len, reverse=True):
            if len(secret) > 3:
                text = text.replace(secret, "***")
        return " ".join("".join(c if c.isprintable() else " " for c in text[:2000]).split())[:300].rstrip(".")

    def _send(
        self, method: str, path: str, body: bytes = b"", headers: Mapping[str, str] = {}, images: int = 0
    ) -> httpx.Response:
        options, url = self.options, self._url.copy_with(path=path or "/", fragment=None)
        if token := token_in(options.token_env):  # read anew for each request, so that it is never pickled
            is_bare = options.token_header.lower() == "authorization" and " " not in token
            headers = {**headers, options.token_header: f"Bearer {token}" if is_bare else token}
        started, attempts, wait = time.monotonic(), 0, FIRST_BACKOFF
        while True:
            self._take_turn(images)
            try:
                reply = self._request(method, url, content=body or None, headers=headers)
            except TimeoutError:
                failure = f"no whole reply within {options.timeout:g} seconds"
            except httpx.RequestError as error:
                self._reached |= not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
                failure = f"{type(error).__name__} ({self.redacted(first_line(error))})"
            else:
                self._reached = True
                if reply.status_code not in _TRANSIENT:
                    return reply
                self._heed(reply)
                failure = self._describe(reply)
            attempts += 1
            if attempts > options.retries or (attempts > _RETRIES_BEFORE_CONTACT and not self._reached):
                raise IncompleteError(
                    f"{self.name} failed {attempts} times in a row, last with {failure}. Check the server "
                    "and the URL, or raise --timeout or --retries. The same command resumes."
                )
            if time.monotonic() - started + wait >= _LONG_WAIT:
                logger.warning("%s failed with %s. Trying again.", self.name, failure)
            time.sleep(wait)
            wait = min(2 * wait, _LONGEST_BACKOFF)

    def _request(self, method: str, url: httpx.URL, **content: Any) -> httpx.Response:
        """httpx times each read alone, so a reply that drips would never run out of time."""
        if self._client is None or self._client.is_closed:
            agent = {"User-Agent": f"cloneward/{version('cloneward')}"}
            self._client = httpx.Client(headers=agent, timeout=self.options.timeout, follow_redirects=False)
            weakref.finalize(self, self._client.close)
        client, reply = self._client, Future[httpx.Response]()

        def send() -> None:
            try:
                reply.set_result(client.request(method, url, **content))
            except Exception as error:
                reply.set_exception(error)

        Thread(target=send, daemon=True).start()  # not a pool's thread, which Ctrl-C would have to wait for
        try:
            return reply.result(self.options.timeout)
        except TimeoutError:
            client.close()  # ends the thread at its next read
            raise

    def _take_turn(self, images: int) -> None:
        """Wait for the rate limit and any pause, and count the images before they leave."""
        cap, rate = self.options.max_queries, self.options.rate_limit
        while True:
            with self.traffic() as traffic:
                if cap is not None and traffic.sent + images > cap:
                    raise FatalTargetError(
                        f"{traffic.sent:,} images have been sent to {self.name}, and {images} more would "
                        f"pass --max-queries {cap:,}. Raise it and run the same command to resume."
                    )
                now = time.time()
                traffic.last_request = min(traffic.last_request, now)  # the clock may have been set back
                wait = max(traffic.paused_until, traffic.last_request + 1 / rate if rate else 0) - now
                if wait <= 0:
                    traffic.sent, traffic.last_request = traffic.sent + images, now
                    return
            if traffic.paused_until - now >= _LONG_WAIT:
                logger.warning("%s asks for a pause. Waiting %.0f seconds.", self.name, wait)
            time.sleep(wait)

    def _heed(self, reply: httpx.Response) -> None:
        """Pause every worker, if the server asks for that."""
        if (seconds := retry_after(reply.headers.get("Retry-After", ""))) is None:
            seconds = FIRST_BACKOFF if reply.status_code == 429 else 0
        if seconds > _LONGEST_PAUSE:
            hours = f"{seconds / 3600:,.1f} hours"
            raise FatalTargetError(f"{self.name} asks for a pause of {hours}. Then the same command resumes.")
        with self.traffic() as traffic:
            traffic.paused_until = max(traffic.paused_until, time.time() + seconds)

    def _refusal(self, reply: httpx.Response) -> FatalTargetError:
        advice = f"Put its token in {self.options.token_env}, or name another variable with --token-env."
        if token_in(self.options.token_env):
            advice = f"Check the token in {self.options.token_env}, and --token-header."
        elif "token_env" in self.options.model_fields_set:  # not repeated, as it may be the token by mistake
            advice = "The variable that --token-env names is empty. Give its name there, and not the token."
        return FatalTargetError(f"{self.name} refused access with {self._describe(reply)}. {advice}")

    def _describe(self, reply: httpx.Response) -> str:
        """The status, and the reason under any of the names that servers give it."""
        try:
            document = reply.json()
            reason = str(next(document[key] for key in ("error", "message", "detail") if key in document))
        except (ValueError, TypeError, StopIteration):
            reason = reply.text.strip().rpartition("\n")[2]  # of a traceback, the last line says most
        return f"status {reply.status_code}" + (f" ({self.redacted(reason)})" if reason else "")


def path_of(url: httpx.URL) -> str:
    """Return a URL's path as it was written."""
    return url.raw_path.decode().partition("?")[0].rstrip("/")


def shown(url: httpx.URL) -> str:
    """Write a URL with no user, password or query."""
    return f"{url.scheme}://{url.netloc.decode()}{path_of(url)}"


def retry_after(header: str) -> float | None:
    """Return the seconds that a Retry-After header asks for, as a number or as a date."""
    try:
        if header.replace(".", "", 1).isdecimal():
            return float(header)
        date = parsedate_to_datetime(header)
        return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None
