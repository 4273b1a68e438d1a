"""An output file: one process writes it at a time, and what another command left there is kept."""

import filecmp
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cloneward.errors import IncompleteError, InputError
from cloneward.files import locked, named_paths, set_aside
from cloneward.storage.weights import read_safetensors


def command_digest(*parts: object) -> str:
    """Name a command by its options and the content of its inputs."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


class OutputFile:
    """Write `draft`, and then `publish` it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.draft = path.with_name(f".{path.name}.partial")

    def publish(self, command: str | None = None) -> tuple[str, ...]:
        """Gives a note if a file was set aside. `command` is the digest that the draft's header holds."""
        try:
            aside = set_aside(self.path) if self.path.exists() and not self._is_remade(command) else None
            self.draft.replace(self.path)
        except OSError as error:
            fix = "Choose another --out."
            raise IncompleteError(f"Cannot replace {self.path}: {error.strerror}. {fix}") from error
        return (f"{self.path} held another model, which is now {aside}.",) if aside else ()

    def _is_remade(self, command: str | None) -> bool:
        with suppress(InputError, OSError):
            if command is None:
                return filecmp.cmp(self.path, self.draft, shallow=False)
            return (read_safetensors(self.path)[0] or {}).get("command") == command
        return False


@contextmanager
def open_output_file(path: Path, suffix: str, inputs: Iterable[object]) -> Iterator[OutputFile]:
    """Claim `path`. A hopeless --out is refused before the work, not after it."""
    # Unlike Path's, these tests do not raise on a name that is too long or a folder that is closed.
    if path.suffix.lower() != suffix or os.path.isdir(path):  # noqa: PTH112
        raise InputError(f"--out must be a file whose name ends in {suffix}, and {path} is not.")
    if named_paths([path]) & named_paths(inputs):
        raise InputError(f"--out would replace {path}, which is an input. Choose another name.")
    nearest = next(parent for parent in path.absolute().parents if os.path.exists(parent))  # noqa: PTH110
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write inside {nearest}. Choose another --out.")
    output = OutputFile(path)
    with locked(path.with_name(f".{path.name}.lock"), path):
        try:
            yield output
        finally:
            with suppress(OSError):
                output.draft.unlink()
