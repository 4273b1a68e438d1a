"""A connection to SQLite or to PostgreSQL, behind which the same SQL runs on both."""

import logging
import os
import re
import sqlite3
import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

from cloneward_runtime.errors import InputError, RequestError

FILE_NAME = "clients.sqlite"
Rows = list[tuple[Any, ...]]

_WAIT_SECONDS = 10
_TRIAL_BYTES = 2**18
"""More than a turn of the model writes for a few clients."""
_FLUSH_SECONDS = 0.2
_CONNECTION: dict[str, Any] = {
    "application_name": "cloneward",
    "client_encoding": "utf8",  # or a database in SQL_ASCII gives names back as bytes
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "tcp_user_timeout": 10_000,
}
_BEGIN = (
    f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '{_WAIT_SECONDS}s'; "
    # A server whose machine has vanished must not keep its clients locked.
    f"SET LOCAL idle_in_transaction_session_timeout = '{_WAIT_SECONDS // 2}s'"
)
_FLUSHING, _FORKING = threading.RLock(), ExitStack()
_TURNS: "WeakSet[threading.RLock]" = WeakSet()


def _pause() -> None:
    """A child must not inherit a connection in mid-use, whose thread it lacks."""
    _FORKING.enter_context(_FLUSHING)
    for turn in list(_TURNS):
        _FORKING.enter_context(turn)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_FORKING.close, after_in_child=_FORKING.close)


class StateError(RequestError):
    """The state cannot be used now, so nobody is answered. Its `reason` is for the owner alone."""

    def __init__(self, reason: object) -> None:
        super().__init__("The server cannot count requests now.", 503, {"Retry-After": "10"})
        self.reason = str(reason).strip().partition("\n")[0]

    def log(self) -> None:
        logging.getLogger("cloneward.state").error("Cannot use the clients' state: %s.", self.reason)


def is_url(where: object) -> bool:
    """Return whether a state's place is meant as a URL, even a mistyped one, which may hold a password."""
    return re.match(r"\s*[\w+:]{2,}://|\s*postgres[\w+]*:", str(where), re.IGNORECASE) is not None


class Database(ABC):
    """One connection, which threads use in turn. Values stand in SQL as `?`, and faults are `StateError`."""

    name: str
    """Where it is, with no password."""
    _errors: type[Exception]
    _connection: Any = None

    def __init__(self) -> None:
        self._turn, self._is_in_transaction = threading.RLock(), False
        _TURNS.add(self._turn)

    @contextmanager
    def transaction(self, locks: Iterable[str] = ()) -> Iterator[None]:
        """No other transaction holds one of the named locks meanwhile. It is undone if the block raises."""
        with self._in_turn():
            try:
                self._begin(locks)
                self._is_in_transaction = True
                yield
                self._commit()
            except BaseException:
                with suppress(self._errors):  # a lost connection has undone it already
                    if self._connection:
                        self._connection.rollback()
                raise
            finally:
                self._is_in_transaction = False

    def execute(self, statement: str, values: Sequence[object] = ()) -> Rows:
        """Run one statement, in the calling thread's transaction or else in one of its own."""
        with self._in_turn():
            return self._execute(statement, values)

    def close(self) -> None:
        with self._turn:
            if self._connection:
                self._connection.close()

    @contextmanager
    def _in_turn(self) -> Iterator[None]:
        if not self._turn.acquire(timeout=_WAIT_SECONDS):
            raise StateError("it does not answer")
        try:
            yield
        except self._errors as error:
            raise StateError(error) from error
        finally:
            self._turn.release()

    @abstractmethod
    def lock(self, name: str) -> None:
        """Take one more lock. Every transaction must take such locks in the same order."""

    @abstractmethod
    def another(self) -> "Database":
        """A second connection, for slow reads that must not hold up an answer."""

    @abstractmethod
    def format(self) -> int:
        """The number of the stored format, which is 0 while there are no tables."""

    @abstractmethod
    def set_format(self, number: int) -> None: ...

    @abstractmethod
    def check(self) -> None:
        """Raise `StateError` if it is damaged, or cannot be written."""

    @abstractmethod
    def _begin(self, locks: Iterable[str]) -> None: ...

    @abstractmethod
    def _execute(self, statement: str, values: Sequence[object]) -> Rows: ...

    def _commit(self) -> None:
        self._connection.commit()


class SQLite(Database):
    """A file that the servers of one machine may share, or a temporary one. Any lock takes the whole file."""

    _errors = sqlite3.Error

    def __init__(self, folder: Path | None) -> None:
        super().__init__()
        self._folder, self.name = folder, "" if folder is None else str(folder / FILE_NAME)
        self._is_flush_due = False
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                os.close(os.open(self.name, os.O_CREAT | os.O_EXCL, 0o600))
        with self._in_turn():
            self._connection = sqlite3.connect(
                self.name, timeout=_WAIT_SECONDS, isolation_level=None, check_same_thread=False
            )
        # A commit then survives the process. Only a power cut can lose the last few.
        self.execute("PRAGMA synchronous = NORMAL")
        self.execute("PRAGMA wal_autocheckpoint = 4096")  # the one answer that reaches it waits for the disk
        self.execute("PRAGMA secure_delete = ON")  # so that erased images leave the file

    def temporary_copy(self) -> "SQLite":
        copy = SQLite(None)
        with self._in_turn():
            self._connection.backup(copy._connection)
        return copy

    def lock(self, name: str) -> None:
        """A transaction holds the whole file already."""

    def another(self) -> Database:
        return SQLite(self._folder) if self._folder else self

    def format(self) -> int:
        return self.execute("PRAGMA user_version")[0][0]

    def set_format(self, number: int) -> None:
        self.execute(f"PRAGMA user_version = {number}")

    def check(self) -> None:
        # SQLite does not wait here for a server that starts at the same moment. That one then switches.
        with suppress(StateError):
            self.execute(f"PRAGMA journal_mode = {'WAL' if self._folder else 'MEMORY'}")
        self._flush()
        self.execute(f"CREATE TABLE IF NOT EXISTS trial AS SELECT zeroblob({_TRIAL_BYTES})")
        self.execute("DROP TABLE IF EXISTS trial")
        # Kept images may take gigabytes, and have hashes of their own.
        if self.execute("PRAGMA quick_check(cloneward_clients)") != [("ok",)]:
            raise StateError("it is damaged")

    def _begin(self, locks: Iterable[str]) -> None:
        self._connection.execute("BEGIN IMMEDIATE")

    def _execute(self, statement: str, values: Sequence[object]) -> Rows:
        return self._connection.execute(statement, values).fetchall()

    def _commit(self) -> None:
        self._connection.commit()
        if self._folder and not self._is_flush_due:
            self._is_flush_due = True
            threading.Timer(_FLUSH_SECONDS, self._flush).start()

    def _flush(self) -> None:
        """Move the write-ahead log into the file, so that a copy of it is whole. No answer waits for this."""
        self._is_flush_due = False
        if self._folder:
            existing = f"{Path(self.name).absolute().as_uri()}?mode=rw"
            # What cannot be moved is safe in the log.
            with (
                _FLUSHING,
                suppress(sqlite3.Error),
                closing(sqlite3.connect(existing, uri=True)) as connection,
            ):
                connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()


class PostgreSQL(Database):
    """A database that several machines may share. It connects on first use, and again after a loss."""

    def __init__(self, url: str) -> None:
        super().__init__()
        try:
            import psycopg
        except ImportError as error:
            raise InputError(
                'A state in PostgreSQL needs psycopg. Install it with `pip install "psycopg[binary]"`.'
            ) from error
        parts: dict[str, Any] = {}
        with suppress(psycopg.Error, ValueError):  # whose message would quote the password
            parts = psycopg.conninfo.conninfo_to_dict(url)
        host, port, database = (parts.get(key, "") for key in ("host", "port", "dbname"))
        if not (parts or url == "postgresql://") or "@" in host + database or port.strip(",0123456789"):
            raise InputError(
                "--state is a folder, or a URL of the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE. "
                "Percent-encode the password, or put it in PGPASSWORD."
            )
        self.name = f"postgresql://{host}{port and ':'}{port}/{database}"
        self._url, self._errors, self._process = url, psycopg.Error, os.getpid()
        self._connect = lambda: psycopg.connect(autocommit=True, **_CONNECTION | parts)

    def close(self) -> None:
        if self._process == os.getpid():  # a forked process would end its parent's session
            super().close()

    def lock(self, name: str) -> None:
        self.execute(_locking([name], kind=1))

    def another(self) -> Database:
        return PostgreSQL(self._url)

    def format(self) -> int:
        # Unlike to_regclass, a query of the catalogue sees a table that another server has only just made.
        made = "SELECT 1 FROM pg_class WHERE relname = 'cloneward_format' AND pg_table_is_visible(oid)"
        return self.execute("SELECT number FROM cloneward_format")[0][0] if self.execute(made) else 0

    def set_format(self, number: int) -> None:
        self.execute(f"CREATE TABLE cloneward_format AS SELECT {number} AS number")
        # Records are rewritten with each answer, and compressing them would take longer than writing.
        self.execute("ALTER TABLE cloneward_clients ALTER record SET STORAGE EXTERNAL")

    def check(self) -> None:
        self.execute("UPDATE cloneward_format SET number = number")

    def _begin(self, locks: Iterable[str]) -> None:
        self._execute(f"{_BEGIN}; {_locking(locks, kind=0)}", ())

    def _execute(self, statement: str, values: Sequence[object]) -> Rows:
        is_reused = self._connection and not self._connection.closed
        if not (is_reused or self._is_in_transaction):
            self._connection = self._connect()
        try:
            query = statement.replace("?", "%s")
            cursor = self._connection.execute(query, values or None, binary=bool(values))
            return cursor.fetchall() if cursor.rownumber is not None else []
        except self._errors:
            has_restarted = is_reused and self._connection.broken
            self._connection.close()  # the next one may find a standby that has taken over
            if self._is_in_transaction or not has_restarted:
                raise
        return self._execute(statement, values)


def _locking(names: Iterable[str], kind: int) -> str:
    """All transactions take their locks in one order, so none can wait for another that waits for it."""
    keys = sorted({zlib.crc32(name.encode()) >> 1 for name in names})
    return "SELECT " + ", ".join(f"pg_advisory_xact_lock({0x636C6F6E + kind}, {key})" for key in keys)
