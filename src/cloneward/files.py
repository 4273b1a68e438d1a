"""Writing files so that a crash leaves either the old one or the new one."""

import hashlib
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from cloneward.errors import IncompleteError, InputError


@contextmanager
def atomic_writer(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """A stream whose content appears at `path` once the block ends. `private` means owner only."""
    partial = path.with_name(f".{secrets.token_hex(6)}.partial")
    mode = 0o600 if private else 0o666
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise IncompleteError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Free some space or choose another place, then run the same command again."
        ) from error


def write_atomically(path: Path, content: bytes | str, *, private: bool = False) -> None:
    with atomic_writer(path, private=private) as stream:
        stream.write(content.encode() if isinstance(content, str) else content)


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def check_destination(path: Path, suffix: str, inputs: Iterable[object] = ()) -> None:
    """Refuse a hopeless --out before the work, not after it."""
    if path.suffix.lower() != suffix or path.is_dir():
        raise InputError(f"--out must be a file whose name ends in {suffix}, and {path} is not.")
    if any(isinstance(source, str | Path) and Path(source).resolve() == path.resolve() for source in inputs):
        raise InputError(f"--out would replace {path}, which is an input. Choose another name.")
    nearest = next(parent for parent in path.resolve().parents if parent.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write inside {nearest}. Choose another --out.")
