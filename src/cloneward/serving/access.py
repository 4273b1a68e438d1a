"""Who may call the server, and which client a caller is."""

import hmac
import ipaddress
import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cloneward.errors import InputError
from cloneward.options.serving import TOKEN_VARIABLE, ServeOptions
from cloneward.serving.clients import LONGEST_NAME, Client, read_clients, token_hash
from cloneward.serving.errors import RequestError

_RELOAD_SECONDS = 1


def required_token(options: ServeOptions) -> str | None:
    """The token that callers must present. Beyond loopback there is one, unless the owner waives it."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InputError(f"{TOKEN_VARIABLE} cannot be sent in a header. Use printable ASCII characters.")
    if not (token or options.clients or options.allow_no_token or _is_loopback(options.host)):
        raise InputError(
            f"On {options.host}, others could query the model. Put a bearer token in {TOKEN_VARIABLE}, "
            "or pass --allow-no-token if something in front of the server checks callers."
        )
    return token or None


def presents(authorization: str, token: str) -> bool:
    return hmac.compare_digest(_bearer(authorization).encode(), token.encode())


class Access:
    """The owner holds the token in the environment. Clients hold their own, or a gateway names them."""

    def __init__(self, options: ServeOptions) -> None:
        self._owner, self._options = required_token(options), options
        self._file = options.clients and _WatchedFile(options.clients)
        self.is_open = not (self._owner or options.names_clients)

    def caller(self, authorization: str, named: Sequence[str]) -> Client | None:
        """None if it has no name. `named` holds the values of the gateway's header."""
        if self._file and (client := self._file.holder_of(_bearer(authorization))):
            return client
        if (self._owner or self._file) and not self._is_owner(authorization):
            raise _unauthorised("your token" if self._file else "the server's token")
        if not named:
            return None
        name = named[0].encode("latin-1").decode(errors="backslashreplace")
        # A gateway may add its header beside one that the caller has made up.
        if len(named) > 1 or not 0 < len(name) <= LONGEST_NAME:
            header = self._options.client_header
            raise RequestError(f"Expected one header {header}, of 1 to {LONGEST_NAME} characters.")
        return Client(name=name)

    def sender(self, authorization: str, named: Sequence[str]) -> Client | None:
        """For images. One that a gateway has failed to name would escape every limit."""
        if (client := self.caller(authorization, named)) is None and self._options.client_header:
            raise RequestError(f"Expected the header {self._options.client_header}, with the client's name.")
        return client

    def check_owner(self, authorization: str, named: Sequence[str]) -> None:
        """A gateway may present the owner's token, so a request that names a client is never the owner's."""
        if self.caller(authorization, named) or not (self.is_open or self._is_owner(authorization)):
            raise RequestError(f"This route is the owner's, whose token is set in {TOKEN_VARIABLE}.", 403)

    def listed(self) -> list[str]:
        return self._file.names if self._file else []

    def _is_owner(self, authorization: str) -> bool:
        return self._owner is not None and presents(authorization, self._owner)


class _WatchedFile:
    """It is read again when it changes, so that a token is added or withdrawn with no restart."""

    def __init__(self, path: Path) -> None:
        self._path, self._checked, self._stamp = path, time.monotonic(), _stamp(path)
        self._read()

    def holder_of(self, token: str) -> Client | None:
        hashed = token_hash(token)
        if hashed not in self._by_hash or time.monotonic() > self._checked + _RELOAD_SECONDS:
            self._checked, before, self._stamp = time.monotonic(), self._stamp, _stamp(self._path)
            if self._stamp != before:
                try:
                    self._read()
                except InputError as error:
                    logging.getLogger(__name__).warning("The tokens that were valid stay valid. %s", error)
        return self._by_hash.get(hashed) if token else None

    def _read(self) -> None:
        clients = read_clients(self._path)
        self.names = [client.name for client in clients]
        self._by_hash = {client.sha256.lower(): client for client in clients if client.sha256}


def _stamp(path: Path) -> object:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_mtime_ns, status.st_size
    return None


def _bearer(authorization: str) -> str:
    scheme, _, presented = authorization.partition(" ")
    return presented.strip() if scheme.lower() == "bearer" else ""


def _unauthorised(whose: str) -> RequestError:
    message = f"Expected the header 'Authorization: Bearer TOKEN' with {whose}."
    return RequestError(message, 401, {"WWW-Authenticate": "Bearer"})


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
