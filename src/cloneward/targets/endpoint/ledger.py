"""What has been sent to an endpoint and what it answered, shared by all workers and kept for a restart."""

import io
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch

from cloneward.errors import FatalTargetError
from cloneward.storage.migrations import EARLIER_RUN, FORMATS, check_format, upgrade_ledger
from cloneward.targets.outputs import Outputs

FILE_NAME = "ledger.sqlite"
Entry = tuple[str, int, str]
"""An answer's run, its position, and a digest of the endpoint and the images, so no other query gets it."""
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE traffic (sent INTEGER, last_request REAL, paused_until REAL);
INSERT INTO traffic VALUES (0, 0, 0);
CREATE TABLE answers (
    run TEXT, position INTEGER, query TEXT, outputs BLOB, PRIMARY KEY (run, position, query)
);
PRAGMA user_version = {FORMATS["ledger"]};
COMMIT;
"""


@dataclass
class Traffic:
    """What has been sent to an endpoint, and when the next request may go."""

    sent: int = 0
    """Images in every request so far, answered or not."""
    last_request: float = 0.0
    paused_until: float = 0.0


class Ledger:
    """A SQLite file. No connection outlives a call, so a ledger can be pickled and a process killed."""

    def __init__(self, folder: Path) -> None:
        self.path = folder.resolve() / FILE_NAME
        try:
            folder.mkdir(parents=True, exist_ok=True)
            os.close(os.open(self.path, os.O_CREAT | os.O_WRONLY, 0o600))
        except OSError as error:
            message = f"Cannot write {self.path}: {error.strerror}. Choose another --out."
            raise FatalTargetError(message) from error
        with self._open() as database:
            (found,) = database.execute("PRAGMA user_version").fetchone()
            check_format("ledger", found, self.path)
            if not found:
                database.executescript(_SCHEMA)

    @contextmanager
    def traffic(self) -> Iterator[Traffic]:
        """No other process sees or changes it until the block ends."""
        with self._open() as database:
            database.execute("BEGIN IMMEDIATE")
            before = database.execute("SELECT sent, last_request, paused_until FROM traffic").fetchone()
            yield (traffic := Traffic(*before))
            if (after := astuple(traffic)) != before:
                database.execute("UPDATE traffic SET sent=?, last_request=?, paused_until=?", after)
            database.execute("COMMIT")

    def lookup(self, entry: Entry) -> Outputs | None:
        query = "SELECT outputs FROM answers WHERE run IN (?, ?) AND position=? AND query=? ORDER BY run DESC"
        with self._open() as database:
            row = database.execute(query, (EARLIER_RUN, *entry)).fetchone()
        try:
            with np.load(io.BytesIO(row[0] if row else b""), allow_pickle=False) as arrays:
                return {name[1:]: torch.from_numpy(arrays[name]) for name in arrays.files}
        except (OSError, ValueError, EOFError, BadZipFile):
            return None  # a damaged answer is asked for again, like a missing one

    def record(self, entry: Entry, outputs: Outputs) -> None:
        stream = io.BytesIO()
        # The underscore keeps an output's name apart from savez's own arguments.
        np.savez(stream, **{f"_{name}": values.numpy() for name, values in outputs.items()})  # type: ignore[arg-type]
        with self._open() as database:
            database.execute("REPLACE INTO answers VALUES (?, ?, ?, ?)", (*entry, stream.getvalue()))

    def upgrade(self) -> None:
        """Make an earlier version's answers available to this one's runs."""
        with self._open() as database:
            upgrade_ledger(database)

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            # mode=rw: a worker that cannot see the file must fail, not start a count of its own.
            uri = f"{self.path.as_uri()}?mode=rw"
            with closing(sqlite3.connect(uri, timeout=120, isolation_level=None, uri=True)) as database:
                yield database
        except sqlite3.Error as error:
            raise FatalTargetError(
                f"Cannot use the ledger {self.path}: {error}. If the disk is full, free some space and run "
                "the same command again. If the file is damaged, delete it: its queries are then sent again."
            ) from error


def images_sent(folder: Path) -> int:
    """Count the images sent by all the audits that have kept their ledger in `folder`."""
    if not os.path.exists(folder / FILE_NAME):  # noqa: PTH110 - Path.exists raises in a closed folder
        return 0
    with Ledger(folder).traffic() as traffic:
        return traffic.sent


def forget_answers(folder: Path) -> None:
    """Delete a ledger's answers. Its count stays, since those images were paid for."""
    try:
        if (folder / FILE_NAME).exists():
            with Ledger(folder)._open() as database:
                database.executescript("DELETE FROM answers; VACUUM")
    except FatalTargetError as error:
        if type(error.__cause__) is not sqlite3.DatabaseError:  # SQLite's class for a damaged file
            raise
        (folder / FILE_NAME).unlink()
