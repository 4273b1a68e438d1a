"""Who may call the server, and which client a caller is."""

import hmac
import ipaddress
import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path

from starlette.datastructures import Headers

from cloneward.errors import InputError, logger
from cloneward.options.serving import OWNER_TOKEN_VARIABLE, TOKEN_VARIABLE, ServeOptions, token_in
from cloneward.serving.clients import Client, read_clients, token_hash
from cloneward_runtime.errors import RequestError
from cloneward_runtime.state import LONGEST_NAME

SESSION_SECONDS, _RETRY_SECONDS = 12 * 3600, 1


class Access:
    """The check of each caller. Clients hold tokens of their own, or a gateway names them, or nobody does."""

    def __init__(self, options: ServeOptions) -> None:
        self._shared, self._header = token_in(TOKEN_VARIABLE), options.client_header
        if not (self._shared or options.clients or options.allow_no_token or _is_loopback(options.host)):
            raise InputError(
                f"On {options.host}, others could query the model. Put a bearer token in {TOKEN_VARIABLE}, "
                "or pass --allow-no-token if something in front of the server checks callers."
            )
        self._file = options.clients and _WatchedFile(options.clients)
        self.is_open = not (self._shared or options.names_clients)
        chosen = token_in(OWNER_TOKEN_VARIABLE)
        if chosen and chosen == self._shared and not options.names_clients:
            raise InputError(f"All callers hold {TOKEN_VARIABLE}. Give {OWNER_TOKEN_VARIABLE} another value.")
        # Where callers have no names, each of them holds the shared token, so it cannot be the owner's.
        chosen = chosen or (self._shared if options.names_clients else "")
        self._owner = chosen or secrets.token_hex(32)
        self.made_token = None if chosen else self._owner
        """The owner's token, if the owner has set none."""
        self.cookie = f"cloneward-{self.signature('cookie')[:6]}"  # a browser shares cookies between ports

    def caller(self, headers: Headers) -> Client | None:
        """None if it has no name."""
        token = _bearer(headers)
        if not (_matches(token, self._owner) or _matches(token, self._shared)):
            if self._file and token and (client := self._file.holder_of(token)):
                return client
            if self._shared or self._file:
                raise _unauthorised(token, "your token" if self._file else "the server's token")
        if not (named := headers.getlist(self._header) if self._header else []):
            return None
        name = named[0].encode("latin-1").decode(errors="backslashreplace")
        # A gateway may add its header beside one that the caller has made up.
        if len(named) > 1 or not 0 < len(name) <= LONGEST_NAME:
            raise RequestError(f"Expected one header {self._header}, of 1 to {LONGEST_NAME} characters.")
        return Client(name=name)

    def check_owner(self, headers: Headers, session: str = "") -> None:
        """A gateway may present the owner's token, so a request that names a client is never the owner's."""
        ends, _, signature = session.partition(".")
        is_signed_in = _matches(signature, self.signature(f"session {ends}")) and time.time() < int(ends)
        if is_signed_in and (self._header or "") not in headers:
            return
        token, client = _bearer(headers), self.caller(headers)
        if client is None and _matches(token, self._owner):
            return
        whose = f"the owner's token, which is set in {OWNER_TOKEN_VARIABLE} or else shown in the server's log"
        if client or _matches(token, self._shared):
            raise RequestError(f"This route needs {whose}.", 403, _challenge("insufficient_scope"))
        raise _unauthorised(token, whose)

    def sign_in(self, token: str) -> str:
        """Trade the owner's token for a session, which any server with that token accepts until it ends."""
        if not _matches(token.strip(), self._owner):
            raise RequestError("That is not the owner's token.", 401, _challenge())
        ends = int(time.time()) + SESSION_SECONDS
        return f"{ends}.{self.signature(f'session {ends}')}"

    def signature(self, text: str) -> str:
        return hmac.new(self._owner.encode(), text.encode(), "sha256").hexdigest()

    def listed(self) -> list[Client]:
        return self._file.clients if self._file and self._file.is_readable() else []

    def is_ready(self) -> bool:
        return not self._file or self._file.is_readable()


class _WatchedFile:
    """Each request looks whether it has changed. While it cannot be read, it admits nobody."""

    def __init__(self, path: Path) -> None:
        self._path, self._stamp, self._fault, self._retry = path, _stamp(path), "", 0.0
        self._reading = threading.Lock()  # or a caller could pass while the owner's thread reads a change
        self._counts_links = bool(self._stamp and self._stamp[0])  # some file systems always give 0
        self._read()

    def holder_of(self, token: str) -> Client | None:
        if not self.is_readable():
            raise RequestError("The server cannot check tokens now.", 503, {"Retry-After": "10"})
        return self._by_hash.get(token_hash(token))

    def is_readable(self) -> bool:
        with self._reading:
            stamp, now = _stamp(self._path), time.monotonic()
            if stamp != self._stamp or (self._fault and now > self._retry):
                self._stamp, self._retry = stamp, now + _RETRY_SECONDS
                try:
                    self._read()
                except InputError as error:
                    if str(error) != self._fault:
                        logger.error("No client is admitted until its file can be read. %s", error)
                    self._fault = str(error)
            return not self._fault

    def _read(self) -> None:
        if self._counts_links and self._stamp and not self._stamp[0]:
            fix = "Mount its folder instead, and restart the server."
            raise InputError(f"{self._path} was replaced, and its mount still shows the old file. {fix}")
        self.clients, self._fault = read_clients(self._path), ""
        self._by_hash = {client.sha256.lower(): client for client in self.clients if client.sha256}


def _stamp(path: Path) -> tuple[int, ...]:
    """The number of its links, and whatever moves with its content or its permissions."""
    with suppress(OSError):
        status = path.stat()
        return status.st_nlink, status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size
    return ()


def _bearer(headers: Headers) -> str:
    scheme, _, presented = headers.get("authorization", "").partition(" ")
    return presented.strip() if scheme.lower() == "bearer" else ""


def _matches(presented: str, token: str) -> bool:
    return bool(token) and hmac.compare_digest(presented.encode(), token.encode())


def _unauthorised(presented: str, whose: str) -> RequestError:
    message = f"Expected the header 'Authorization: Bearer TOKEN' with {whose}."
    return RequestError(message, 401, _challenge(presented and "invalid_token"))


def _challenge(error: str = "") -> dict[str, str]:
    """RFC 6750 asks for a parameter always, and for no error code if no token was sent."""
    return {"WWW-Authenticate": 'Bearer realm="cloneward"' + (error and f', error="{error}"')}


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
