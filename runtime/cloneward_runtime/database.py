"""A connection to SQLite or to PostgreSQL, behind which the same SQL runs on both."""

import logging
import os
import re
import sqlite3
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

from cloneward_runtime.errors import InputError, RequestError, first_line

Rows = list[tuple[Any, ...]]

_WAIT_SECONDS, _FLUSH_SECONDS = 10, 0.2
_TRIAL_BYTES = 2**18
"""More than a turn of the model writes for a few clients."""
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
    for turn in (_FLUSHING, *_TURNS):
        _FORKING.enter_context(turn)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_FORKING.close, after_in_child=_FORKING.close)


class StateError(RequestError):
    """The state cannot be used now, so nobody is answered. Its `reason` is for the owner alone."""

    def __init__(self, reason: str) -> None:
        super().__init__("The server cannot count requests now.", 503, {"Retry-After": "10"})
        self.reason = reason

    def log(self) -> None:
        logging.getLogger("cloneward.state").error("Cannot use the clients' state: %s.", self.reason)


def is_url(where: object) -> bool:
    """Return whether a state's place is meant as a URL, even a mistyped one, which may hold a password."""
    return re.match(r"\s*[\w+:]{2,}://|\s*postgres[\w+]*:", str(where), re.IGNORECASE) is not None


class _Connection:
    """One connection, which threads use in turn. Its faults are `StateError`."""

    _connection: Any = None

    def __init__(self, errors: type[Exception]) -> None:
        self._errors, self._turn = errors, threading.RLock()
        _TURNS.add(self._turn)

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
            raise StateError(first_line(error)) from error
        finally:
            self._turn.release()


class SQLite(_Connection):
    """A file that the servers of one machine may share, or with None a temporary one."""

    def __init__(self, file: Path | None) -> None:
        super().__init__(sqlite3.Error)
        self._file, self._is_flush_due = file, False
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                file.touch(0o600, exist_ok=False)
        with self._in_turn():
            self._connection = sqlite3.connect(
                file or "", timeout=_WAIT_SECONDS, isolation_level=None, check_same_thread=False
            )
        # A commit then survives the process. Only a power cut can lose the last few.
        self.execute("PRAGMA synchronous = NORMAL")
        self.execute("PRAGMA wal_autocheckpoint = 4096")  # the one answer that reaches it waits for the disk
        self.execute("PRAGMA secure_delete = ON")  # so that erased images leave the file

    def execute(self, statement: str, values: Sequence[object] = ()) -> Rows:
        """Run SQL with `?` for its values, in the calling thread's transaction or else in one of its own."""
        with self._in_turn():
            return self._connection.execute(statement, values).fetchall()

    @contextmanager
    def transaction(self, locks: Iterable[str]) -> Iterator[None]:
        """No other transaction holds one of the named locks meanwhile. It is undone if the block raises."""
        with self._in_turn():
            with self._connection:
                self._connection.execute("BEGIN IMMEDIATE")
                yield
            if self._file and not self._is_flush_due:
                self._is_flush_due = True
                threading.Timer(_FLUSH_SECONDS, self._flush).start()

    def lock(self, name: str) -> None:
        """A transaction holds the whole file already."""

    def temporary_copy(self) -> "SQLite":
        copy = SQLite(None)
        with self._in_turn():
            self._connection.backup(copy._connection)
        return copy

    def format(self) -> int:
        """The number of the stored format, which is 0 while there are no tables."""
        return self.execute("PRAGMA user_version")[0][0]

    def set_format(self, number: int) -> None:
        self.execute(f"PRAGMA user_version = {number}")

    def check(self) -> None:
        # SQLite does not wait here for a server that starts at the same moment. That one then switches.
        with suppress(StateError):
            self.execute(f"PRAGMA journal_mode = {'WAL' if self._file else 'MEMORY'}")
        self._flush()
        self.execute(f"CREATE TABLE IF NOT EXISTS trial AS SELECT zeroblob({_TRIAL_BYTES})")
        self.execute("DROP TABLE IF EXISTS trial")
        # Kept images may take gigabytes, and have hashes of their own.
        if self.execute("PRAGMA quick_check(cloneward_clients)") != [("ok",)]:
            raise StateError("it is damaged")

    def _flush(self) -> None:
        """Move the write-ahead log into the file, so that a copy of it is whole. No answer waits for this."""
        self._is_flush_due = False
        if self._file:
            uri = f"{self._file.absolute().as_uri()}?mode=rw"
            # What cannot be moved is safe in the log.
            with _FLUSHING, suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as connection:
                connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()


class PostgreSQL(_Connection):
    """The same for a database that machines may share. It connects on first use, and again after a loss."""

    def __init__(self, url: str) -> None:
        try:
            import psycopg
        except ImportError as error:
            raise InputError('A state in PostgreSQL needs `pip install "psycopg[binary]"`.') from error
        super().__init__(psycopg.Error)
        parts: dict[str, Any] = {}
        with suppress(psycopg.Error, ValueError):  # whose message would quote the password
            parts = psycopg.conninfo.conninfo_to_dict(url)
        host, port, database = (parts.get(key, "") for key in ("host", "port", "dbname"))
        if not (parts or url == "postgresql://") or "@" in host + database or port.strip(",0123456789"):
            usage = "--state is a folder, or a URL of the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE."
            raise InputError(f"{usage} Percent-encode the password, or put it in PGPASSWORD.")
        self.name = f"postgresql://{host}{port and ':'}{port}/{database}"
        self._process, self._is_in_transaction = os.getpid(), False
        self._connect = lambda: psycopg.connect(autocommit=True, **_CONNECTION | parts)

    def execute(self, statement: str, values: Sequence[object] = ()) -> Rows:
        with self._in_turn():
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
            return self.execute(statement, values)

    @contextmanager
    def transaction(self, locks: Iterable[str]) -> Iterator[None]:
        with self._in_turn():
            try:
                self.execute(f"{_BEGIN}; {_locking(locks, kind=0)}")
                self._is_in_transaction = True
                yield
                self._connection.commit()
            except BaseException:
                with suppress(self._errors):  # a lost connection has undone it already
                    if self._connection:
                        self._connection.rollback()
                raise
            finally:
                self._is_in_transaction = False

    def lock(self, name: str) -> None:
        """Take one more lock. Every transaction must take such locks in the same order."""
        self.execute(_locking([name], kind=1))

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

    def close(self) -> None:
        if self._process == os.getpid():  # a forked process would end its parent's session
            super().close()


def _locking(names: Iterable[str], kind: int) -> str:
    """All transactions take their locks in one order, so none can wait for another that waits for it."""
    keys = sorted({zlib.crc32(name.encode()) >> 1 for name in names})
    return "SELECT " + ", ".join(f"pg_advisory_xact_lock({0x636C6F6E + kind}, {key})" for key in keys)
