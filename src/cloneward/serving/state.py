"""What the server knows of each client, in SQLite: written before each reply, and never all in memory."""

import json
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cloneward.errors import InputError
from cloneward.monitoring.monitor import MEMORY, Watch
from cloneward.monitoring.sequential import Bet

FORMAT = 1
FILE_NAME = "clients.sqlite"

_PAGE = 1000
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS allowances (name TEXT PRIMARY KEY, paid_until REAL, period TEXT, used INTEGER);
CREATE TABLE IF NOT EXISTS watches (
    name TEXT PRIMARY KEY, images INTEGER, alarm TEXT, alarm_after INTEGER, bets TEXT, model TEXT, memory BLOB
);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


@dataclass
class Allowance:
    paid_until: float = 0.0
    """The time by which the images so far will have been earned at the client's rate."""
    period: str = ""
    used: int = 0


class State:
    """Servers on one machine may share a folder. With none, the state is a temporary file."""

    def __init__(self, folder: Path | None, model: str) -> None:
        """`model` names what made the sketches, which mean nothing to another."""
        self._model, self._lock = model, threading.Lock()
        path = "" if folder is None else folder / FILE_NAME
        with _explained(path):
            if folder is not None:
                folder.mkdir(parents=True, exist_ok=True)
                os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
            self._database = sqlite3.connect(path, timeout=10, isolation_level=None, check_same_thread=False)
            _check_format(self._database, path)
            # A commit then survives the process. Only a power cut can lose the last few.
            self._database.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; {_SCHEMA}")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """The methods below are called inside one. It is undone if the block raises."""
        with self._lock, self._database:
            self._database.execute("BEGIN IMMEDIATE")
            yield

    def allowance(self, name: str) -> Allowance:
        query = "SELECT paid_until, period, used FROM allowances WHERE name = ?"
        return Allowance(*self._database.execute(query, [name]).fetchone() or ())

    def save_allowance(self, name: str, allowance: Allowance) -> None:
        self._database.execute("REPLACE INTO allowances VALUES (?, ?, ?, ?)", (name, *astuple(allowance)))

    def has_alarm(self, name: str) -> bool:
        query = "SELECT 1 FROM watches WHERE name = ? AND alarm IS NOT NULL"
        return self._database.execute(query, [name]).fetchone() is not None

    def watch(self, name: str) -> Watch:
        row = self._database.execute("SELECT * FROM watches WHERE name = ?", [name]).fetchone()
        if row is None:
            return Watch()
        _, images, alarm, alarm_after, bets, model, memory = row
        foreign, variations = (Bet(**bet) for bet in json.loads(bets))
        remembered = np.frombuffer(memory if model == self._model else b"", MEMORY)
        return Watch(images, foreign, variations, alarm, alarm_after, remembered)

    def save_watch(self, name: str, watch: Watch) -> None:
        bets = json.dumps([vars(watch.foreign), vars(watch.variations)])
        row = name, watch.images, watch.alarm, watch.alarm_after, bets, self._model, watch.memory.tobytes()
        self._database.execute("REPLACE INTO watches VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def summaries(self) -> Iterator[tuple[Any, ...]]:
        """Name, images, alarm, alarm_after, period and used. A page at a time, so that answers go on."""
        query = (
            "SELECT name, images, alarm, alarm_after, period, used FROM watches LEFT JOIN allowances "
            f"USING (name) WHERE name >= ? ORDER BY name LIMIT {_PAGE + 1}"
        )
        start: str | None = ""
        while start is not None:
            with self._lock:
                rows = self._database.execute(query, [start]).fetchall()
            yield from rows[:_PAGE]
            start = rows[_PAGE][0] if len(rows) > _PAGE else None

    def close(self) -> None:
        with self._lock:
            self._database.close()


def served_clients(folder: Path) -> list[str]:
    """Every client that a server with this state has answered. It may still be running."""
    path = folder / FILE_NAME
    if not path.is_file():
        raise InputError(f"There is no {FILE_NAME} in {folder}. Give the folder that serve had as --state.")
    with _explained(path), closing(sqlite3.connect(path, timeout=10)) as database:
        _check_format(database, path)
        return [name for (name,) in database.execute("SELECT name FROM watches WHERE name != ''")]


def _check_format(database: sqlite3.Connection, path: Path | str) -> None:
    if (found := database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
        raise InputError(f"{path} is in format {found}. Upgrade cloneward to read it.")


@contextmanager
def _explained(path: Path | str) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot use {path}: {reason}. Restore it, or choose another --state.") from error
