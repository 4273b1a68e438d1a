"""What a network made of each image, kept by the content of both and shared between processes."""

import hashlib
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

    @classmethod
    def open(cls, path: Path) -> "RowCache":
        """A file that cannot be read is begun again."""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)  # it tells of the owner's images
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --cache.") from error
        cache = cls(path)
        try:
            cache._prepare()
        except IncompleteError:
            path.write_bytes(b"")
            cache._prepare()
        return cache

    def _prepare(self) -> None:
        with self._connection() as database:
            database.execute("CREATE TABLE IF NOT EXISTS rows (key BLOB PRIMARY KEY, claimed REAL, row BLOB)")
            database.execute("DELETE FROM rows WHERE row IS NULL")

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
        missing, found = {key: row for row, key in enumerate(keys)}, dict[bytes, bytes]()
        with self._connection() as database:
            while missing:
                mine = _collect_and_claim(database, list(missing), found, batch)
                if mine:
                    found |= zip(
                        mine,
                        (row.numpy().tobytes() for row in computed([missing[key] for key in mine])),
                        strict=True,
                    )
                    with database:
                        database.executemany(
                            "UPDATE rows SET row = ? WHERE key = ?", [(found[k], k) for k in mine]
                        )
                missing = {key: row for key, row in missing.items() if key not in found}
                if missing and not mine:
                    time.sleep(0.01)
        return torch.frombuffer(bytearray().join(found[key] for key in keys), dtype=dtype).view(len(keys), -1)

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
    database: sqlite3.Connection, keys: list[bytes], found: dict[bytes, bytes], count: int
) -> list[bytes]:
    """Put the rows that are there in `found`, until `count` keys turn up that nobody is working on."""
    mine: list[bytes] = []
    with database:
        database.execute("BEGIN IMMEDIATE")
        for key in keys:
            claimed, row = database.execute(
                "SELECT claimed, row FROM rows WHERE key = ?", [key]
            ).fetchone() or (0, None)
            if row is not None:
                found[key] = row
            elif abs(time.time() - claimed) > _CLAIM_SECONDS:
                database.execute("REPLACE INTO rows VALUES (?, ?, NULL)", [key, time.time()])
                mine.append(key)
                if len(mine) == count:
                    break
    return mine
