"""SQLite, for the processes of one computer."""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from exeunt.store._database import Database, Row
from exeunt.store._errors import StoreError

_PATIENCE = 5.0


class Sqlite(Database):
    """An owner's lock is an empty database beside the real one, which it keeps locked.

    SQLite's own locks work on every system, end with their process, and do not pass to a fork.
    """

    errors = sqlite3.Error
    begin = "BEGIN IMMEDIATE"
    table_options = " WITHOUT ROWID"

    def __init__(self, path: str) -> None:
        self._path = Path(path).resolve()
        self.label = f"The store {str(self._path)!r}"
        self._connection: sqlite3.Connection | None = None
        self._lock: sqlite3.Connection | None = None

    def open(self) -> None:
        self._connection = sqlite3.connect(self._path, timeout=_PATIENCE, isolation_level=None)
        self.run("PRAGMA synchronous = FULL")
        self.run("PRAGMA fullfsync = ON")  # on macOS, a plain fsync stops at the drive's cache

    def close(self) -> None:
        for connection in (self._connection, self._lock):
            if connection is not None:
                connection.close()
        if self.owner is not None:
            self._remove_lock(self.owner)
        self._connection = self._lock = self.owner = None

    def run(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        assert self._connection is not None
        return self._connection.execute(sql, parameters).fetchall()

    def run_many(self, sql: str, rows: list[Row]) -> None:
        """As one statement. Each is a wait for the interpreter, which a busy loop makes long."""
        if len(rows) > 1 and " VALUES " in sql:
            head, _, tail = sql.partition(" VALUES ")
            row, _, tail = tail.partition(")")
            for start in range(0, len(rows), 100):
                part = rows[start : start + 100]
                values = ",".join([f"{row})"] * len(part))
                self.run(f"{head} VALUES {values}{tail}", [cell for one in part for cell in one])
        else:
            for one in rows:
                self.run(sql, one)

    def has_tables(self) -> bool:
        return bool(self.run("SELECT 1 FROM sqlite_master WHERE name = 'exeunt_format'"))

    def begin_creating(self) -> None:
        self._use_wal()
        self.run(self.begin)

    def announce(self, owner: int) -> None:
        self._use_wal()
        self._lock = sqlite3.connect(self._lock_path(owner), isolation_level=None)
        self._lock.execute("PRAGMA journal_mode = OFF")
        self._lock.execute("BEGIN EXCLUSIVE")

    def is_alive(self, owner: int) -> bool:
        path = self._lock_path(owner)
        try:
            with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", timeout=0, uri=True)) as probe:
                probe.execute("SELECT 1 FROM sqlite_master")
        except sqlite3.OperationalError as error:
            if _code(error) == sqlite3.SQLITE_BUSY:
                return True
            if path.exists():
                raise
        self._remove_lock(owner)
        return False

    def explain(self, error: Exception) -> StoreError:
        if _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            return self.damaged(error)
        what = {
            sqlite3.SQLITE_BUSY: f"has been locked for {_PATIENCE:g} s. End the other transaction",
            sqlite3.SQLITE_FULL: "is on a full disk. Make room, and try again",
            sqlite3.SQLITE_IOERR: "could not be written or read. See whether its disk is full",
            sqlite3.SQLITE_CANTOPEN: "cannot be opened. See that its folder exists and is writable",
        }.get(_code(error), "has failed")
        return StoreError(f"{self.label} {what}. ({error})")

    def _use_wal(self) -> None:
        """Of two that switch at once, SQLite refuses one without waiting."""
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                self.run("PRAGMA journal_mode = WAL")
            except sqlite3.OperationalError as error:
                if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
            else:
                return

    def _lock_path(self, owner: int) -> Path:
        return self._path.with_name(f"{self._path.name}-owner-{owner:x}")

    def _remove_lock(self, owner: int) -> None:
        with suppress(OSError):
            self._lock_path(owner).unlink()


def _code(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF
