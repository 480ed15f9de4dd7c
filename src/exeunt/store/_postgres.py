"""PostgreSQL, for several machines."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from exeunt.store._database import Database, Row
from exeunt.store._errors import StoreError

try:
    import psycopg
    from psycopg.conninfo import conninfo_to_dict
except ImportError:
    _ADVICE = 'Install it, in a clone, with: pip install ".[postgres]"'
    raise ImportError(f"A PostgreSQL store needs the extra 'postgres'. {_ADVICE}") from None

_CREATING = int.from_bytes(b"exeunt")
# With these, each end gives up a machine that has vanished after about 20 s.
_CLIENT = {"connect_timeout": 10, "tcp_user_timeout": 20_000, "keepalives_idle": 10}
_SERVER = {
    "tcp_keepalives_idle": 10,
    "tcp_keepalives_interval": 3,
    "tcp_keepalives_count": 3,
    "lock_timeout": 5000,
    "idle_in_transaction_session_timeout": 4000,  # a suspended owner must not hold up its heir
}


class Postgres(Database):
    """An owner's lock is an advisory lock of its session."""

    errors = psycopg.Error
    begin = "BEGIN ISOLATION LEVEL READ COMMITTED"
    for_update = " FOR UPDATE"

    def __init__(self, url: str) -> None:
        try:
            self._settings: dict[str, Any] = _CLIENT | conninfo_to_dict(url)
        except psycopg.Error:
            raise ValueError("The store's URL is not valid. Write postgresql://host/db.") from None
        self.label = f"The PostgreSQL store {self._settings.get('dbname', '')!r}"
        self._connection: psycopg.Connection[Row] | None = None

    def open(self) -> None:
        self._connection = psycopg.connect(**self._settings, autocommit=True)
        for name, value in _SERVER.items():
            self.run("SELECT set_config(?, ?, false)", (name, str(value)))
        if self.run("SHOW synchronous_commit") == [("off",)]:
            self.run("SET synchronous_commit = on")

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = self.owner = None

    def run(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        assert self._connection is not None
        cursor = self._connection.execute(sql.replace("?", "%s"), parameters)
        return cursor.fetchall() if cursor.description else []

    def run_many(self, sql: str, rows: list[Row]) -> None:
        assert self._connection is not None
        self._connection.cursor().executemany(sql.replace("?", "%s"), rows)

    def has_tables(self) -> bool:
        sql = "SELECT 1 FROM pg_tables WHERE tablename = ? AND schemaname = current_schema()"
        return bool(self.run(sql, ("exeunt_format",)))

    def begin_creating(self) -> None:
        self.run(self.begin)
        self.run("SELECT pg_advisory_xact_lock(?::bigint)", (_CREATING,))

    def announce(self, owner: int) -> None:
        self.run("SELECT pg_advisory_lock(?::bigint)", (owner,))

    def is_alive(self, owner: int) -> bool:
        """The server takes a moment to end the session of a process that has just died."""
        self.run("SAVEPOINT probe")
        self.run("SET LOCAL lock_timeout = 500")
        try:
            self.run("SELECT pg_advisory_xact_lock_shared(?::bigint)", (owner,))
        except psycopg.errors.LockNotAvailable:
            return True
        finally:
            self.run("ROLLBACK TO probe")
        return False

    def explain(self, error: Exception) -> StoreError:
        text = " ".join(str(error).split())
        if self._connection is None or self._connection.closed:
            self.close()
            return StoreError(f"{self.label} is out of reach: {text}")
        return StoreError(f"{self.label} has failed: {text}")
