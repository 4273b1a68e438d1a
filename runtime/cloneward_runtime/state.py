"""What is known of each client: written before each reply, and never all in memory."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path

from cloneward_runtime.database import FILE_NAME, Database, PostgreSQL, Rows, SQLite, StateError, is_url
from cloneward_runtime.errors import InputError

FORMAT = 3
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
        self.is_kept, self.name = where is not None, shown(where) if where else "a temporary file"
        self._pool: Account | None = None
        try:
            self._database = self._open(where, read_only)
            self.aside = self._database.another()
            """A connection for the owner's reads, which no answer waits for."""
            if not read_only:
                self.check()
        except (OSError, StateError) as error:
            reason = error.reason if isinstance(error, StateError) else error.strerror
            fix = "Check the database" if is_url(where) else "Restore it"
            raise InputError(
                f"Cannot use {self.name}: {reason}. {fix}, or choose another --state."
            ) from error

    def _open(self, where: Place | None, read_only: bool) -> Database:
        nothing = InputError(f"There is no state in {self.name}. Give the --state that serve had.")
        folder = None if where is None or is_url(where) else Path(where).expanduser()
        if read_only and folder and not (folder / FILE_NAME).is_file():
            raise nothing
        database = PostgreSQL(str(where)) if is_url(where) else SQLite(folder)
        if (found := database.format()) > FORMAT:
            raise InputError(
                f"{self.name} is in server state format {found}, and this version reads up to {FORMAT}. "
                "Upgrade cloneward to read it."
            )
        if found == FORMAT:
            return database
        if read_only:  # an older server may still be using it
            with closing(database):
                if not (found and isinstance(database, SQLite)):
                    raise nothing
                database = database.temporary_copy()
        with database.transaction(["tables"]):
            if (found := database.format()) < FORMAT:  # unless another server was quicker
                for statement in (*_TABLES, *_upgrade(found)):
                    database.execute(statement)
                database.set_format(FORMAT)
        return database

    @contextmanager
    def transaction(self, names: Iterable[str] = ()) -> Iterator[dict[str, Account]]:
        """Lock and read some clients' accounts, and save them at the end. An error undoes it all."""
        names = list(dict.fromkeys(names))
        with self._database.transaction(names):
            self._pool = None
            accounts = self._read("cloneward_clients", names) if names else {}
            yield accounts
            for account in accounts.values():
                self._save("cloneward_clients", account)
            if self._pool:
                self._save("cloneward_pool", self._pool)

    def pool(self) -> Account:
        """Within a transaction, lock and read the account that all new clients share. It is saved too."""
        if self._pool is None:
            self._database.lock("pool")
            self._pool = self._read("cloneward_pool", [""])[""]
        return self._pool

    def execute(self, statement: str, values: Sequence[object] = ()) -> Rows:
        """Run SQL with `?` for its values, in the calling thread's transaction if it has one."""
        return self._database.execute(statement, values)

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

    def _save(self, table: str, account: Account) -> None:
        self.execute(f"INSERT INTO {table} {_SAVE}", list(vars(account).values()))


def shown(where: Place) -> str:
    """Name a state's place for a message or a report, which never has a password."""
    return PostgreSQL(str(where)).name if is_url(where) else str(Path(where) / FILE_NAME)


def _checked(*cells: object) -> Account:
    """A count that is damaged must not start again from nothing."""
    if list(map(type, cells)) != list(COLUMNS.values()):
        raise StateError(f"the account of {cells[0]!r} is damaged")
    return Account(*cells)  # type: ignore[arg-type]


def _upgrade(found: int) -> list[str]:
    """Formats 1 and 2 kept the monitor's evidence apart from the counts, and format 1 counted one period."""
    if found == 0:
        return []
    counts = "month, this_month, day, this_day, rate, since"
    of_one_period = (
        "substr(period, 1, 7), used, CASE WHEN length(period) > 7 THEN period ELSE '' END, "
        "used * (length(period) > 7), 0, 0"
    )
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
