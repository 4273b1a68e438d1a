"""What a network made of each image, kept by the content of both and shared between processes."""

import hashlib
import os
import secrets
import sqlite3
import time
import zlib
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from cloneward.data.downloads import results_folder
from cloneward.errors import ClonewardError, IncompleteError, InputError, logger
from cloneward.files import set_aside

T = TypeVar("T")
_Make = Callable[[list[int]], T]

_PRIVATE = 0o600
"""The file tells of the owner's images."""
_TABLE = "CREATE TABLE IF NOT EXISTS rows (key BLOB PRIMARY KEY, claimed REAL, row BLOB)"
_CHECKSUM_BYTES = 4
_NO_DAMAGE = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
_CLAIM_SECONDS = 30
"""After this, a process that claimed some images is taken to have died."""
_USERS_BYTES = 2**30
_UNUSABLE: set[Path] = set()


@dataclass(frozen=True)
class RowCache:
    """A file of what a network made of each image. With no path it keeps nothing, and gives the same rows."""

    path: Path | None = None
    opening: str = ""
    """Names this use of the file, for rows that a later use must not trust."""
    most_bytes: int | None = None
    """Beyond this size, the oldest rows make way. Work goes on without such a cache if it fails."""

    @classmethod
    def open(cls, path: Path, most_bytes: int | None = None) -> "RowCache":
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(_PRIVATE)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --cache.") from error
        _transact(path, lambda database: database.execute("DELETE FROM rows WHERE row IS NULL"))
        return cls(path, secrets.token_hex(8), most_bytes)

    def rows(
        self, source: str, names: list[bytes], compute: _Make[Tensor], dtype: torch.dtype, batch: int
    ) -> Tensor:
        """The same as `values`, for the rows of a tensor, which comes on the CPU."""

        def computed(places: list[int]) -> list[bytes]:
            return [row.tobytes() for row in compute(places).to("cpu", dtype).numpy()]

        content = bytearray().join(self.values(source, names, computed, batch))
        return torch.frombuffer(content, dtype=dtype).view(len(names), -1)

    def values(self, source: str, names: list[bytes], compute: _Make[list[bytes]], batch: int) -> list[bytes]:
        """Return a value for each name. Processes that ask for the same ones at once share the work.

        `source` is whatever else decides the values. `compute` gets up to `batch` places among the names.
        """
        if self.path is None or self.path in _UNUSABLE:
            batches = torch.arange(len(names)).split(batch)
            return [value for places in batches for value in compute(places.tolist())]
        keys = [hashlib.sha256(source.encode() + name).digest() for name in names]
        missing, cached = {key: place for place, key in enumerate(keys)}, dict[bytes, bytes]()
        try:
            while missing:
                if claimed := _transact(self.path, partial(_collect_or_claim, list(missing), cached, batch)):
                    fresh = dict(zip(claimed, compute([missing[key] for key in claimed]), strict=True))
                    _transact(self.path, partial(_store, fresh, self.most_bytes))
                    cached |= fresh
                missing = {key: place for key, place in missing.items() if key not in cached}
                if missing and not claimed:
                    time.sleep(0.005)
        except IncompleteError as error:
            if self.most_bytes is None:
                raise
            _UNUSABLE.add(self.path)
            logger.warning("Going on without the cache %s: %s.", self.path, error.__cause__)
            return self.values(source, names, compute, batch)
        return [cached[key] for key in keys]


_opened_once = cache(RowCache.open)


def users_cache() -> RowCache:
    """Return the cache that all of a user's commands share, or one that keeps nothing if it is unwritable."""
    try:
        return _opened_once(results_folder() / "scenes.sqlite", _USERS_BYTES)
    except (ClonewardError, RuntimeError):  # the second is a user with no home folder
        return RowCache()


def image_digests(images: Tensor) -> list[bytes]:
    """Name each image by its shape and its pixels."""
    shape = str(tuple(images.shape[1:])).encode()
    return [hashlib.sha256(image).digest() + shape for image in images.detach().cpu().contiguous().numpy()]


def padded(compute: Callable[[Tensor], Tensor], images: Tensor, batch: int) -> Tensor:
    """Compute in batches of one size, since the last bits of a row depend on the size of its batch."""
    if missing := -len(images) % batch:
        images = torch.cat([images, images[-1:].expand(missing, -1, -1, -1)])
    return torch.cat([compute(part) for part in images.split(batch)])[: len(images) - missing]


def _transact(path: Path, work: Callable[[sqlite3.Connection], T], mend: bool = True) -> T:
    """Do `work` as one transaction. A damaged file is set aside, and a new one takes its place."""
    try:
        path.touch(_PRIVATE)
        opened = path.stat()
        try:
            with closing(sqlite3.connect(path, timeout=60)) as database, database:
                database.execute("PRAGMA synchronous = OFF")
                database.execute("BEGIN IMMEDIATE")
                database.execute(_TABLE)
                return work(database)
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            if not mend or getattr(error, "sqlite_errorcode", 0) & 0xFF in _NO_DAMAGE:
                raise
        with suppress(FileNotFoundError):  # another run may have met the damage first
            if os.path.samestat(opened, path.stat()):
                logger.warning("The cache %s was damaged, and is now %s.", path, set_aside(path).name)
    except (sqlite3.Error, OSError) as error:
        fix = "Free some space or delete that file, then run the same command again."
        raise IncompleteError(f"Cannot use the cache {path}: {error}. {fix}") from error
    return _transact(path, work, mend=False)


def _sealed(key: bytes, row: bytes) -> bytes:
    """The row with a checksum at its end. SQLite does not notice damage to a value."""
    return row + zlib.crc32(key + row).to_bytes(_CHECKSUM_BYTES)


def _store(rows: dict[bytes, bytes], most_bytes: int | None, database: sqlite3.Connection) -> None:
    pragmas = "pragma_page_count, pragma_freelist_count, pragma_page_size"
    used = f"SELECT (page_count - freelist_count) * page_size FROM {pragmas}"
    oldest = "DELETE FROM rows WHERE rowid = (SELECT MIN(rowid) FROM rows)"
    while most_bytes and database.execute(used).fetchone()[0] > most_bytes:
        if not database.execute(oldest).rowcount:
            break
    for key, row in rows.items():
        database.execute("REPLACE INTO rows VALUES (?, 0, ?)", [key, _sealed(key, row)])


def _collect_or_claim(
    keys: list[bytes], cached: dict[bytes, bytes], count: int, database: sqlite3.Connection
) -> list[bytes]:
    """Put the whole rows that are there in `cached`, until `count` keys turn up that nobody is working on."""
    claimed_keys: list[bytes] = []
    query = "SELECT CAST(IFNULL(claimed, 0) AS REAL), CAST(row AS BLOB) FROM rows WHERE key = ?"
    for key in keys:
        claimed, stored = database.execute(query, [key]).fetchone() or (0, None)
        if stored and stored == _sealed(key, stored[:-_CHECKSUM_BYTES]):
            cached[key] = stored[:-_CHECKSUM_BYTES]
        elif stored is not None or abs(time.time() - claimed) > _CLAIM_SECONDS:
            database.execute("REPLACE INTO rows VALUES (?, ?, NULL)", [key, time.time()])
            claimed_keys.append(key)
            if len(claimed_keys) == count:
                break
    return claimed_keys
