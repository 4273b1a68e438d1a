"""What is known of each client: written before each reply, and never all in memory."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path

from cloneward_runtime.database import PostgreSQL, SQLite, StateError, is_url
from cloneward_runtime.errors import InputError, RequestError

FORMAT = 3
UNNAMED = ""
"""Stands for all callers who have no name. They are watched as one, and never limited."""
LONGEST_NAME = 200
_STORABLE = re.compile(rf"[^\0\ud800-\udfff]{{1,{LONGEST_NAME}}}")
_PAGE = 1000
Place = str | os.PathLike[str]
"""A folder, or the URL of a PostgreSQL database."""


@dataclass
class Account:
    """One client's row. It counts by day and by month, since servers that share it may limit either."""

    name: str
    images: int = 0
    last_seen: float = 0.0
    month: str = ""
    this_month: int = 0
    day: str = ""
    this_day: int = 0
    paid_until: float = 0.0
    """The time by which the images so far will have been earned at `rate`."""
    rate: float = 0.0
    since: float = 0.0
    """When `paid_until` was worked out."""
    blocked: int = 0
    """1 if the owner has blocked it."""
    alarm: str = ""
    """The evidence, in words. Below are the images that it took, its time, and the gate that raised it."""
    alarm_after: int = 0
    alarm_at: float = 0.0
    gate: str = ""
    rejected: int = 0
    """This and the next two are copied from the record, so that the owner can sort by them."""
    credit: float = 0.0
    exposure: float = 0.0
    record: bytes = b""
    """The monitor's own. It comes last, so that SQLite reads the other columns without it."""


COLUMNS = {field.name: field.type for field in fields(Account)}
_SQL_TYPES: dict[object, str] = {str: "TEXT", int: "BIGINT", float: "DOUBLE PRECISION", bytes: "BYTEA"}
_ACCOUNT = ", ".join(
    f"{name} {_SQL_TYPES[kind]} NOT NULL DEFAULT {0 if kind in (int, float) else repr('')}"
    for name, kind in COLUMNS.items()
)
_TABLES = (
    f"CREATE TABLE cloneward_clients ({_ACCOUNT}, PRIMARY KEY (name))",
    f"CREATE TABLE cloneward_pool ({_ACCOUNT}, PRIMARY KEY (name))",
    "CREATE TABLE cloneward_unposted (id TEXT PRIMARY KEY, raised DOUBLE PRECISION, due DOUBLE PRECISION, "
    "body TEXT)",
    "CREATE TABLE cloneward_evidence (position BIGINT PRIMARY KEY, created DOUBLE PRECISION, client TEXT, "
    "release TEXT, identity TEXT, first TEXT, second TEXT, sha256 TEXT, key TEXT, source TEXT, digest TEXT, "
    "link TEXT, size BIGINT, cell BIGINT, fingerprint BYTEA, image BYTEA)",
    "CREATE INDEX cloneward_evidence_cell ON cloneward_evidence (cell)",
    "CREATE INDEX cloneward_evidence_client ON cloneward_evidence (client, release)",
    "CREATE INDEX cloneward_evidence_created ON cloneward_evidence (created)",
)
# An update in place lets SQLite write only the pages of a record that have changed.
_SAVE = f"VALUES ({', '.join('?' * len(COLUMNS))}) ON CONFLICT (name) DO UPDATE SET " + ", ".join(
    f"{name} = excluded.{name}" for name in list(COLUMNS)[1:]
)


class State:
    """The database of clients, which servers may share. With no place, it is temporary.

    With `read_only`, it must be there already, and is left as it is.
    """

    def __init__(self, where: Place | None, *, read_only: bool = False) -> None:
        if where == "":  # as from a variable that is not set, and each machine would then count alone
            raise InputError("--state is empty. Give a folder or a postgresql:// URL.")
        server = PostgreSQL(str(where)) if is_url(where) else None
        file = Path(where, "clients.sqlite").expanduser() if where and not server else None
        self.is_kept, self.name = bool(where), server.name if server else str(file or "a temporary file")
        self._pool: Account | None = None
        missing = InputError(f"There is no state in {self.name}. Give the --state that serve had.")
        try:
            if read_only and file and not file.is_file():
                raise missing
            database = server or SQLite(file)
            if (found := database.format()) > FORMAT:
                raise InputError(f"{self.name} is in format {found}, which is too new. Upgrade cloneward.")
            if read_only and found < FORMAT:  # an older server may still be using it
                with closing(database):
                    if not (found and isinstance(database, SQLite)):
                        raise missing
                    database, file = database.temporary_copy(), None
            if found < FORMAT:
                _make_tables(database)
            self._database, self.execute = database, database.execute
            self.aside = PostgreSQL(str(where)) if server else SQLite(file) if file else database
            """A connection for the owner's reads, which no answer waits for."""
            if not read_only:
                self.check()
        except (OSError, StateError) as error:
            reason = error.reason if isinstance(error, StateError) else error.strerror
            fix = f"{'Check the database' if server else 'Restore it'}, or choose another --state."
            raise InputError(f"Cannot use {self.name}: {reason}. {fix}") from error

    @contextmanager
    def transaction(self, names: Iterable[str] = ()) -> Iterator[dict[str, Account]]:
        """Lock and read some clients' accounts, and save them at the end. An error undoes it all."""
        names = list(dict.fromkeys(names))
        with self._database.transaction(names):
            self._pool = None
            accounts = self._read("cloneward_clients", names) if names else {}
            yield accounts
            for account in accounts.values():
                self.execute(f"INSERT INTO cloneward_clients {_SAVE}", list(vars(account).values()))
            if self._pool:
                self.execute(f"INSERT INTO cloneward_pool {_SAVE}", list(vars(self._pool).values()))

    def pool(self) -> Account:
        """Within a transaction, lock and read the account that all new clients share. It is saved too."""
        if self._pool is None:
            self._database.lock("pool")
            self._pool = self._read("cloneward_pool", [""])[""]
        return self._pool

    def account(self, name: str) -> Account:
        """As it stands now, with no lock."""
        return self._read("cloneward_clients", [name])[name]

    def accounts(self, table: str = "cloneward_clients") -> Iterator[Account]:
        """Every account, without its record. They are read in pages, so that they need not fit in memory."""
        query = f"SELECT {', '.join(list(COLUMNS)[:-1])} FROM {table} WHERE name >= ? ORDER BY name LIMIT ?"
        start = ""
        while rows := self.aside.execute(query, [start, _PAGE + 1]):
            yield from (_checked(*row, b"") for row in rows[:_PAGE])
            if len(rows) <= _PAGE:
                return
            start = rows[_PAGE][0]

    def pooled(self) -> Account:
        """The account that all new clients share, as it stands now."""
        return next(self.accounts("cloneward_pool"), Account(""))

    def clients(self) -> list[str]:
        """Every client that has been answered by name."""
        return [account.name for account in self.accounts() if account.name and account.images]

    def check(self) -> None:
        """Raise `StateError` if the state is damaged, out of reach, or has no room to grow."""
        self._database.check()
        deque(self.accounts(), 0)

    def close(self) -> None:
        self.aside.close()
        self._database.close()

    def _read(self, table: str, names: Sequence[str]) -> dict[str, Account]:
        rows = self.execute(f"SELECT * FROM {table} WHERE name IN ({', '.join('?' * len(names))})", names)
        found = {row[0]: _checked(*row) for row in rows}
        return {name: found.get(name) or Account(name) for name in names}


def is_name(name: object) -> bool:
    """Return whether this can be a client's name, which every database must be able to hold."""
    return isinstance(name, str) and _STORABLE.fullmatch(name) is not None


def check_name(name: object) -> None:
    """Refuse a request whose client has an impossible name."""
    if not is_name(name):
        raise RequestError(f"Expected a client's name, which is text of 1 to {LONGEST_NAME} characters.")


def _checked(*cells: object) -> Account:
    """A count that is damaged must not start again from nothing."""
    if list(map(type, cells)) != list(COLUMNS.values()):
        raise StateError(f"the account of {cells[0]!r} is damaged")
    return Account(*cells)  # type: ignore[arg-type]


def _make_tables(database: SQLite | PostgreSQL) -> None:
    with database.transaction(["tables"]):
        if (found := database.format()) < FORMAT:  # unless another server was quicker
            for statement in (*_TABLES, *(_upgrade(found) if found else ())):
                database.execute(statement)
            database.set_format(FORMAT)


def _upgrade(found: int) -> list[str]:
    """Formats 1 and 2 kept the monitor's evidence apart from the counts, and format 1 counted one period."""
    counts = "month, this_month, day, this_day, rate, since"
    day = "CASE WHEN length(period) > 7 THEN period ELSE '' END"
    of_one_period = f"substr(period, 1, 7), used, {day}, used * (length(period) > 7), 0, 0"
    return [
        f"INSERT INTO cloneward_clients (name, paid_until, {counts}) "
        f"SELECT name, paid_until, {of_one_period if found == 1 else counts} FROM allowances",
        "INSERT OR IGNORE INTO cloneward_clients (name) SELECT name FROM watches",
        # The running bets were those of a test that accused honest clients, so only its alarms are kept.
        "UPDATE cloneward_clients SET (images, alarm, alarm_after, gate) = ("
        "SELECT ifnull(images, 0), ifnull(alarm, ''), ifnull(alarm_after, 0), ifnull(model, '') "
        "FROM watches WHERE watches.name = cloneward_clients.name) WHERE name IN (SELECT name FROM watches)",
        "UPDATE cloneward_clients SET record = x''",
        "DROP TABLE allowances",
        "DROP TABLE watches",
    ]
