"""`cloneward.evidence`, which only opens a server's state, and so imports no torch."""

from contextlib import closing
from dataclasses import dataclass

from cloneward.errors import InputError
from cloneward_runtime import evidence as kept
from cloneward_runtime.state import Place, State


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
        if not self.clients:
            return "\n".join([*lines, "No images are kept."])
        advice = (
            "Publish that hash where it gets a date. `cloneward verify --seal` counts only what it covers."
        )
        return "\n".join([*lines, f"Seal: {self.seal}", advice])


def evidence(state: Place, erase: str | None = None) -> KeptEvidence:
    """Say what evidence a state holds, and give its seal. Its servers may be running.

    Args:
        state: The folder or the URL that `serve` or `Shield` had as its state.
        erase: A client whose images are erased first.

    Example:
        seal = cloneward.evidence("state/", erase="Acme Ltd").seal
    """
    with closing(State(state, read_only=True)) as opened:
        if erase is not None and erase not in kept.usage(opened):
            raise InputError(
                f"{opened.name} holds no image of {erase!r}. Without --erase, it lists its clients."
            )
        erased = 0 if erase is None else kept.erase(opened, erase)
        return KeptEvidence(kept.usage(opened), kept.seal_of(opened), erased)
