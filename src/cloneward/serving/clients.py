"""The file of clients: their names, the hashes of their tokens, and any limits of their own."""

import hashlib
import json
import secrets
from collections import Counter
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from cloneward.errors import InputError, first_line
from cloneward.files import locked, write_atomically
from cloneward.options.serving import TokenOptions
from cloneward.settings import Count

FORMAT = 1
LONGEST_NAME = 200


class Client(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: str = Field(min_length=1, max_length=LONGEST_NAME)
    sha256: str | None = Field(None, pattern=r"^[0-9a-fA-F]{64}$")
    """Of its token. With none it cannot call, but `verify` still knows it."""
    rate_limit: float | None = Field(None, gt=0)
    quota: Count | None = None


class _ClientsFile(BaseModel):
    format: int = FORMAT
    clients: list[Client]


def token_hash(token: str) -> str:
    """A token has 256 random bits, so a quick hash with no salt is enough."""
    return hashlib.sha256(token.encode()).hexdigest()


def read_clients(path: Path) -> list[Client]:
    fix = "Correct it, or move it aside and start again with `cloneward token`."
    try:
        stored = json.loads(path.read_bytes())
        if isinstance(stored, dict) and stored.get("format") in range(FORMAT + 1, 1000):
            raise InputError(f"{path} is in format {stored['format']}. Upgrade cloneward to read it.")
        clients = _ClientsFile.model_validate(stored).clients
    except InputError:
        raise
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "its top"
        raise InputError(f"{path} is not a file of clients, at {place}: {problem['msg']}. {fix}") from None
    except (OSError, ValueError, RecursionError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"Cannot read {path} as a JSON file of clients: {reason}. {fix}") from error
    hashes = [client.sha256.lower() for client in clients if client.sha256]
    for kind, values in (("name", [client.name for client in clients]), ("token", hashes)):
        if twice := [value for value, count in Counter(values).items() if count > 1]:
            raise InputError(f"Two clients in {path} have the same {kind}, {twice[0]!r}. {fix}")
    return clients


def issue_token(name: str, path: Path, options: TokenOptions) -> str:
    """Empty if the token is revoked."""
    if not 0 < len(name) <= LONGEST_NAME or any("\ud800" <= letter <= "\udfff" for letter in name):
        raise InputError(f"A client's name is text of 1 to {LONGEST_NAME} characters. Choose another.")
    token = "" if options.revoke else secrets.token_hex(32)
    with locked(path.with_name(f".{path.name}.lock"), path, wait=10, flag="--clients"):
        clients = {client.name: client for client in (read_clients(path) if path.exists() else ())}
        if options.revoke and name not in clients:
            raise InputError(f"{path} has no client {name!r}. Give the name as it stands there.")
        limits = options.model_dump(exclude_none=True, exclude={"revoke"})
        changes = {"sha256": token_hash(token) if token else None, **limits}
        clients[name] = clients.get(name, Client(name=name)).model_copy(update=changes)
        text = _ClientsFile(clients=list(clients.values())).model_dump_json(indent=1, exclude_none=True)
        write_atomically(path, text + "\n", private=True)
    return token
