"""What a network made of each image, kept by the content of both and shared between processes."""

import hashlib
import secrets
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from cloneward.errors import IncompleteError, InputError

_CLAIM_SECONDS = 30
"""After this, a process that claimed some images is taken to have died."""


@dataclass(frozen=True)
class RowCache:
    """With no path, nothing is kept. The rows are the same either way."""

    path: Path | None = None
    opening: str = ""
    """Names this use of the file, for rows that a later use must not trust."""

    @classmethod
    def open(cls, path: Path) -> "RowCache":
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)  # it tells of the owner's images
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --cache.") from error
        cache = cls(path, secrets.token_hex(8))
        with cache._connection() as database:
            database.execute("CREATE TABLE IF NOT EXISTS rows (key BLOB PRIMARY KEY, claimed REAL, row BLOB)")
            database.execute("DELETE FROM rows WHERE row IS NULL")
        return cache

    def rows(
        self,
        network: str,
        images: Tensor,
        compute: Callable[[Tensor], Tensor],
        dtype: torch.dtype,
        batch: int,
    ) -> Tensor:
        """`compute(images)` on the CPU. Processes that ask for the same images at once share the work.

        `network` is a digest of whatever decides the rows.
        """

        def computed(rows: Sequence[int]) -> Tensor:
            # The last bits of a row depend on the size of its batch, so every batch has the same.
            padded = [*rows, *[rows[-1]] * (batch - len(rows))]
            return compute(images[padded])[: len(rows)].to("cpu", dtype).contiguous()

        if self.path is None:
            return torch.cat([computed(rows.tolist()) for rows in torch.arange(len(images)).split(batch)])
        keys = [_key(network, image) for image in images.cpu().contiguous()]
        missing, cached = {key: row for row, key in enumerate(keys)}, dict[bytes, bytes]()
        with self._connection() as database:
            while missing:
                claimed_keys = _collect_and_claim(database, list(missing), cached, batch)
                if claimed_keys:
                    rows = computed([missing[key] for key in claimed_keys])
                    cached |= zip(claimed_keys, (row.numpy().tobytes() for row in rows), strict=True)
                    with database:
                        database.executemany(
                            "UPDATE rows SET row = ? WHERE key = ?", [(cached[k], k) for k in claimed_keys]
                        )
                missing = {key: row for key, row in missing.items() if key not in cached}
                if missing and not claimed_keys:
                    time.sleep(0.01)
        content = bytearray().join(cached[key] for key in keys)
        return torch.frombuffer(content, dtype=dtype).view(len(keys), -1)

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(str(self.path), timeout=60)) as database, database:
                database.execute("PRAGMA synchronous = OFF")
                yield database
        except sqlite3.Error as error:
            raise IncompleteError(
                f"Cannot use the cache {self.path}: {error}. Free some space or delete that file, then run "
                "the same command again."
            ) from error


def _key(network: str, image: Tensor) -> bytes:
    digest = hashlib.sha256(f"{network} {tuple(image.shape)}".encode())
    digest.update(image.numpy().data)
    return digest.digest()


def _collect_and_claim(
    database: sqlite3.Connection, keys: list[bytes], cached: dict[bytes, bytes], count: int
) -> list[bytes]:
    """Put the rows that are there in `cached`, until `count` keys turn up that nobody is working on."""
    claimed_keys: list[bytes] = []
    with database:
        database.execute("BEGIN IMMEDIATE")
        for key in keys:
            claimed, row = database.execute(
                "SELECT claimed, row FROM rows WHERE key = ?", [key]
            ).fetchone() or (0, None)
            if row is not None:
                cached[key] = row
            elif abs(time.time() - claimed) > _CLAIM_SECONDS:
                database.execute("REPLACE INTO rows VALUES (?, ?, NULL)", [key, time.time()])
                claimed_keys.append(key)
                if len(claimed_keys) == count:
                    break
    return claimed_keys
