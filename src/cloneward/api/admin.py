"""`cloneward.token` and `evidence`, which only open a server's files, and so import no torch."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict, Unpack

from cloneward.api.keywords import Kwargs, naming_keywords
from cloneward.errors import InputError
from cloneward.options.serving import TokenOptions
from cloneward.serving.clients import issue_token
from cloneward_runtime import ties
from cloneward_runtime.database import StateError
from cloneward_runtime.state import Place, State


class TokenKwargs(TypedDict, total=False):
    """These are the keywords of `token`."""

    rate_limit: float | None
    quota: int | float | str | None
    revoke: bool | None


def token(name: str, clients: str | Path, **options: Unpack[TokenKwargs]) -> str:
    """Give a client of the server a new token in place of any earlier one, or change its limits.

    The file keeps only the token's hash. The result is empty if no token was made: with `revoke`, and with
    limits for a client that is already in the file, whose token then stays as it is.

    Args:
        name: The client's name, which may be any text.
        clients: The file for `serve`'s `clients`. It is created if missing.
        **options: The token options of docs/reference.md.

    Example:
        secret = cloneward.token("Acme Ltd", "clients.json", quota="100k")
    """
    with naming_keywords(name, clients):
        return issue_token(name, Path(clients).expanduser(), Kwargs(options, TokenOptions)[TokenOptions])


@dataclass(frozen=True)
class KeptEvidence:
    """This is what `--keep-evidence` has kept in a state."""

    clients: dict[str, tuple[int, int]]
    """The number of each client's images, and their bytes. Callers with no name are under ""."""
    seal: str
    """The hash to publish, which fixes all that has been kept so far."""
    erased: int = 0

    def __str__(self) -> str:
        lines = [f"Erased {self.erased:,} images."] if self.erased else []
        for client, (images, size) in sorted(self.clients.items()):
            lines.append(f"{images:>8,} images {size / 2**20:>9,.1f} MiB  {client!r}")
        advice = "Publish that hash where it gets a date. `verify --seal` counts only what it covers."
        lines += [f"Seal: {self.seal}", advice] if self.clients else ["No images are kept."]
        return "\n".join(lines)


def evidence(state: Place, erase: str | None = None) -> KeptEvidence:
    """Say what evidence a state holds, and give its seal. Its servers may be running.

    Args:
        state: The folder or the URL that `serve` or `Shield` had as its state.
        erase: A client whose images are erased first.

    Example:
        seal = cloneward.evidence("state/", erase="Acme Ltd").seal
    """
    with naming_keywords(state), reading_state(state) as opened:
        if erase is not None and erase not in ties.usage(opened):
            raise InputError(f"{opened.name} has no image of {erase!r}. Leave out --erase to see who has.")
        erased = 0 if erase is None else ties.erase(opened, erase)
        return KeptEvidence(ties.usage(opened), ties.seal_of(opened), erased)


@contextmanager
def reading_state(place: Place) -> Iterator[State]:
    """Open a server's state for its owner, who is told the cause of any failure."""
    with closing(State(place, read_only=True)) as state:
        try:
            yield state
        except StateError as error:
            raise InputError(f"Cannot read {state.name}: {error.reason}. Check that state.") from error
