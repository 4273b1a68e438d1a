"""The file of clients: their names, the hashes of their tokens, and any limits of their own."""

import difflib
import hashlib
import os
import secrets
import unicodedata
from collections import Counter
from collections.abc import Collection
from functools import partial
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from cloneward.errors import InputError, logger
from cloneward.files import locked, rewrite, write_atomically
from cloneward.options.serving import TokenOptions
from cloneward.settings import Count
from cloneward.storage.migrations import FORMATS, read_json
from cloneward_runtime.errors import unreadable
from cloneward_runtime.state import LONGEST_NAME, is_name


class Client(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """A caller who is known by name, with any limits that replace the server's."""

    name: str = Field(min_length=1, max_length=LONGEST_NAME)
    sha256: str | None = Field(None, pattern=r"^[0-9a-fA-F]{64}$")
    """Of its token. With none it cannot call, but `verify` still knows it."""
    rate_limit: float | None = Field(None, gt=0)
    quota: Count | None = None


class _ClientsFile(BaseModel):
    format: int = FORMATS["clients"]
    clients: list[Client]


def token_hash(token: str) -> str:
    """Hash a token for storing. It has 256 random bits, so a quick hash with no salt is enough."""
    return hashlib.sha256(token.encode()).hexdigest()


def read_clients(path: Path) -> list[Client]:
    """Read and check a file of clients."""
    fix = "Correct it, or move it aside and start again with `cloneward token`."
    try:
        clients = _ClientsFile.model_validate(read_json("clients", path)).clients
    except InputError:
        raise
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "its top"
        raise InputError(f"{path} is not a file of clients, at {place}: {problem['msg']}. {fix}") from None
    except (OSError, ValueError, RecursionError) as error:
        fix = "Check --clients, and who may read it." if isinstance(error, OSError) else fix
        raise unreadable(f"{path} as a JSON file of clients", error, fix) from error
    hashes = [client.sha256.lower() for client in clients if client.sha256]
    for kind, values in (("name", [client.name for client in clients]), ("token", hashes)):
        if twice := [value for value, count in Counter(values).items() if count > 1]:
            raise InputError(f"Two clients in {path} have the same {kind}, {twice[0]!r}. {fix}")
    return clients


def issue_token(name: str, path: Path, options: TokenOptions) -> str:
    """Add or change a client in the file, and return its new token, which is empty if none was made."""
    if not is_name(name):
        raise InputError(f"A client's name is text of 1 to {LONGEST_NAME} characters. Choose another.")
    real = Path(os.path.realpath(path))  # the server may read it by another name
    with locked(real.with_name(f".{real.name}.lock"), path, wait=10, flag="--clients"):
        exists = os.path.lexists(real)
        clients = {client.name: client for client in (read_clients(path) if exists else ())}
        if (before := clients.get(name)) is None:
            _check_new(name, clients, path, options.revoke)
        changes, token = options.model_dump(exclude_none=True, exclude={"revoke"}), ""
        if options.revoke:
            changes["sha256"] = None
        elif before is None or not changes:
            token = secrets.token_hex(32)
            changes["sha256"] = token_hash(token)
        clients[name] = (before or Client(name=name)).model_copy(update=changes)
        text = _ClientsFile(clients=list(clients.values())).model_dump_json(indent=1, exclude_none=True)
        save = rewrite if exists else partial(write_atomically, private=True)
        save(real, f"{text}\n")
    if token and before and before.sha256:
        logger.warning("The earlier token of %r no longer works.", name)
    return token


def _check_new(name: str, known: Collection[str], path: Path, revoke: bool) -> None:
    """A name that is mistyped would leave the token that was meant valid."""
    if same := [other for other in known if _folded(other) == _folded(name)]:
        fix = "Give the name as it stands there, or one that differs by more than case and spaces."
        raise InputError(f"{path} has the client {same[0]!r}, and no {name!r}. {fix}")
    if revoke:
        raise InputError(f"{path} has no client {name!r}. Give the name as it stands there.")
    if close := difflib.get_close_matches(name, known, 1, 0.8):
        logger.warning("%r is a new client. Any token of %r stays valid.", name, close[0])


def _folded(name: str) -> str:
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())
