"""The schema, and the interface that each database implements. It runs on the writer thread."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from exeunt.store._errors import StoreError

FORMAT = 1
DEADLINE = 8.0  # seconds for which a database may give no answer

_NAMES_AT_ONCE = 500

Row = tuple[Any, ...]

# `crc` covers `data`, which is JSON. `epoch` goes up with each claim, and fences earlier writers.
_TABLES = (
    "exeunt_format (version BIGINT PRIMARY KEY)",
    "exeunt_streams (name TEXT PRIMARY KEY, kind TEXT NOT NULL, owner BIGINT,"
    " epoch BIGINT NOT NULL)",
    "exeunt_records (stream TEXT, number BIGINT, data TEXT NOT NULL, crc BIGINT NOT NULL,"
    " key TEXT, PRIMARY KEY (stream, number))",
    "exeunt_checkpoints (stream TEXT, number BIGINT, data TEXT NOT NULL, crc BIGINT NOT NULL,"
    " PRIMARY KEY (stream, number))",
    "exeunt_items (stream TEXT, key TEXT, data TEXT NOT NULL, crc BIGINT NOT NULL,"
    " PRIMARY KEY (stream, key))",
)
_INDEX = "CREATE UNIQUE INDEX exeunt_keys ON exeunt_records (stream, key) WHERE key IS NOT NULL"


class Database(ABC):
    """One connection. It holds a lock named `owner`, which shows others that this store is alive.

    Attributes:
        can_lose_lock: The lock can be lost while this process lives, as a server's can.
        asked_at: When the last statement that succeeded was sent. Any thread may read it.
        answered_at: When that statement was answered.
    """

    label: str  # for messages, so with no password
    owner: int  # from its `Lease`
    errors: tuple[type[Exception], ...]
    can_lose_lock = False
    connect_deadline = DEADLINE
    begin = "BEGIN"
    begin_reading = "BEGIN"
    for_update = ""
    table_options = ""

    def __init__(self) -> None:
        self.is_connected = False
        self.asked_at = self.answered_at = 0.0

    def connect(self) -> None:
        try:
            self.open()
            if not self._has_known_format():  # first, so that a newer file is left untouched
                self._create_tables()
            self.prepare()
            self.is_connected = True
        except BaseException:
            self.close()
            raise

    def run(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        """Execute a statement, with a `?` for each parameter, and note when it was answered."""
        asked_at = time.monotonic()
        rows = self.execute(sql, parameters)
        self.asked_at, self.answered_at = asked_at, time.monotonic()
        return rows

    def run_for(self, sql: str, names: Collection[str], *first: object) -> list[Row]:
        """Run a statement whose `{}` stands for a list of names, which may be of any length."""
        rows, ordered = [], sorted(names)
        for start in range(0, len(ordered), _NAMES_AT_ONCE):
            some = ordered[start : start + _NAMES_AT_ONCE]
            rows += self.run(sql.format(",".join("?" * len(some))), (*first, *some))
        return rows

    @contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            self.begin_writing()
            yield
            self.run("COMMIT")
        except BaseException:
            self.roll_back()
            raise
        finally:
            self.end_writing()

    def roll_back(self) -> None:
        with suppress(*self.errors):
            self.execute("ROLLBACK", ())

    def _create_tables(self) -> None:
        self.begin_creating()
        if not self._has_known_format():
            for table in _TABLES:
                self.run(f"CREATE TABLE {table}{self.table_options}")
            self.run(_INDEX)
            self.run("INSERT INTO exeunt_format VALUES (?)", (FORMAT,))
        self.run("COMMIT")

    def _has_known_format(self) -> bool:
        if not self.has_tables():
            return False
        [(version,)] = self.run("SELECT max(version) FROM exeunt_format")
        if not isinstance(version, int):
            raise self.damaged("it has no format version")
        if version > FORMAT:
            raise StoreError(
                f"{self.label} has format {version}, and this Exeunt reads up to {FORMAT}. "
                "Upgrade Exeunt. The store was not changed."
            )
        return True

    def damaged(self, how: object) -> StoreError:
        return StoreError(f"{self.label} is damaged: {how}. Restore it from a backup.")

    def in_use(self) -> AbstractContextManager[object]:
        """A context manager that the writer thread holds during each piece of work."""
        return nullcontext()

    def begin_writing(self) -> None:
        self.run(self.begin)

    def end_writing(self) -> None:
        """Called after the commit or the rollback, even if `begin_writing` has failed."""
        return

    def wait_for_unlock(self, owner: int) -> None:
        """Wait briefly for the lock of an owner that has just died. Not in a transaction."""
        return

    def is_worth_retrying(self, error: Exception, waited: float) -> bool:
        """Whether `error` is a lock timeout that changed nothing, with time left to wait again."""
        return False

    @abstractmethod
    def open(self) -> None: ...

    @abstractmethod
    def prepare(self) -> None:
        """Finish connecting, now that the tables are there."""

    @abstractmethod
    def close(self) -> None:
        """Give up the connection and the lock, and clear `is_connected`."""

    @abstractmethod
    def interrupt(self) -> None:
        """From another thread: make the running statement fail, if that can be done."""

    @abstractmethod
    def execute(self, sql: str, parameters: Sequence[Any]) -> list[Row]: ...

    @abstractmethod
    def run_many(self, sql: str, rows: list[Row]) -> None: ...

    @abstractmethod
    def has_tables(self) -> bool: ...

    @abstractmethod
    def begin_creating(self) -> None:
        """Begin a transaction that shuts out others who would create the tables."""

    @abstractmethod
    def hold_lock(self) -> bool:
        """Take this owner's lock unless it is held. Returns whether this connection now has it."""

    @abstractmethod
    def is_locked(self, owner: int) -> bool:
        """Whether another owner's lock is held."""

    @abstractmethod
    def is_outage(self, error: Exception) -> bool:
        """Whether `error` is the database's and not the request's, so that any write would fail."""

    @abstractmethod
    def to_store_error(self, error: Exception) -> StoreError:
        """Convert one of `errors` to a `StoreError`, and close the connection if it is broken."""
