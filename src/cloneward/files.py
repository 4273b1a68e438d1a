"""Writing files so that neither a crash nor another command loses one."""

import hashlib
import itertools
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from cloneward.errors import IncompleteError, InputError


@contextmanager
def atomic_writer(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """Open a stream whose content appears at `path` once the block ends. `private` means owner only."""
    partial = path.with_name(f".{secrets.token_hex(6)}.partial")
    mode = 0o600 if private else 0o666
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            # Windows refuses for as long as a reader, such as a virus scanner, has either file open.
            refused = retry_if_exception_type(PermissionError)
            patiently = Retrying(retry=refused, stop=stop_after_delay(2), wait=wait_fixed(0.05), reraise=True)
            patiently(partial.replace, path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        fix = "Free some space or choose another place, then run the same command again."
        raise IncompleteError(f"Cannot write {path}: {error.strerror or error}. {fix}") from error


def rewrite(path: Path, content: str) -> None:
    """Replace a file's content atomically, and keep its owner, its group and who may read it."""
    before = path.stat()
    if before.st_nlink > 1:
        raise InputError(f"{path} has other hard links, which would keep its old content. Use symlinks.")
    with atomic_writer(path, private=True) as stream:
        made = os.fstat(stream.fileno())
        if (made.st_uid, made.st_gid) != (before.st_uid, before.st_gid):
            try:
                os.chown(stream.fileno(), before.st_uid, before.st_gid)
            except PermissionError:
                raise InputError(f"{path} would lose its owner or group. Run as its owner or root.") from None
        shutil.copystat(path, stream.name)
        stream.write(content.encode())


def write_atomically(path: Path, content: bytes | str, *, private: bool = False) -> None:
    """Write a whole file, so that a reader sees the old content or the new and never a part."""
    with atomic_writer(path, private=private) as stream:
        stream.write(content.encode() if isinstance(content, str) else content)


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def folder_digest(path: Path) -> str:
    """Return the SHA-256 of what sha256sum prints for a folder's files, in order and without hidden ones."""
    names = sorted(file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file())
    lines = (f"{file_digest(path / name)}  {name}\n" for name in names if "/." not in f"/{name}")
    return hashlib.sha256("".join(lines).encode(errors="surrogateescape")).hexdigest()


def set_aside(path: Path) -> Path:
    """Move a file to a free name beside it, and give that name."""
    names = (path.with_stem(f"{path.stem}.replaced-{number}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not os.path.lexists(name)))


def named_paths(values: Iterable[object]) -> set[Path]:
    """Return the real paths that a command's arguments may stand for, those in lists and tables included."""
    groups = (list(value.values()) if isinstance(value, Mapping) else value for value in values)
    parts = (part for group in groups for part in (group if isinstance(group, list | tuple) else [group]))
    texts = (os.fsdecode(part) for part in parts if isinstance(part, str | os.PathLike))
    # Path's own methods raise on an unknown user and on a loop of links.
    return {Path(os.path.realpath(os.path.expanduser(text))) for text in texts if "\0" not in text}  # noqa: PTH111


@contextmanager
def locked(file: Path, guarded: Path, wait: float = 0, flag: str = "--out") -> Iterator[None]:
    """Keep other commands from `guarded`, by a lock on `file` that ends when this process does."""
    lock, fix = FileLock(file, timeout=wait), f"Choose another {flag}."
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        fix = f"Wait for it, or choose another {flag}."
        raise InputError(f"{guarded} is in use by another cloneward. {fix}") from None
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot use {file.parent} as a folder: {error.strerror}. {fix}") from error
    except OSError as error:
        raise IncompleteError(f"Cannot write {guarded}: {error.strerror}. {fix}") from error
    try:
        yield
    finally:
        with suppress(OSError):
            file.unlink()
        lock.release()
