"""The tables, and what a database must do to keep them. All of it runs on the store's thread."""

from __future__ import annotations

import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from exeunt.store._errors import StoreError

FORMAT = 1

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
    """While it is connected it holds a lock named `owner`, by which others see that it lives."""

    label: str  # for messages, so with no password
    errors: type[Exception]
    begin = "BEGIN"
    for_update = ""
    table_options = ""
    owner: int | None = None

    def connect(self) -> None:
        try:
            self.open()
            if not self._has_known_format():  # first, so that a newer file is left untouched
                self._create_tables()
            owner = secrets.randbits(63)
            self.announce(owner)
            self.owner = owner
        except BaseException:
            self.close()
            raise

    def epochs(self, names: list[str]) -> dict[str, int]:
        """Until the transaction ends, no one else can claim these streams."""
        sql = f"SELECT name, epoch FROM exeunt_streams WHERE name IN ({','.join('?' * len(names))})"
        return dict(self.run(sql + self.for_update, names))

    def roll_back(self) -> None:
        with suppress(self.errors):
            self.run("ROLLBACK")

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

    @abstractmethod
    def open(self) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Give up the connection and the lock, and set `owner` to `None`."""

    @abstractmethod
    def run(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        """Each `?` takes a parameter."""

    @abstractmethod
    def run_many(self, sql: str, rows: list[Row]) -> None: ...

    @abstractmethod
    def has_tables(self) -> bool: ...

    @abstractmethod
    def begin_creating(self) -> None:
        """Begin a transaction that shuts out others who would create the tables."""

    @abstractmethod
    def announce(self, owner: int) -> None: ...

    @abstractmethod
    def is_alive(self, owner: int) -> bool: ...

    @abstractmethod
    def explain(self, error: Exception) -> StoreError:
        """Put one of `errors` into words, and close a connection that it has ruined."""
