"""The engine's SQL. The functions that take a database run on the writer thread."""

from __future__ import annotations

from typing import NamedTuple

from exeunt.store._database import Database, Row
from exeunt.store._mail import Message, checksum

Statement = tuple[str, Row]

_PAGE = 500


class StoredState(NamedTuple):
    version: int
    data: str
    is_damaged: bool


class StoredReminder(NamedTuple):
    name: str
    due: float
    message: Message


class StoredAnswer(NamedTuple):
    method: str
    what: str
    data: str


def read_owner(db: Database, stream: str) -> tuple[int | None, int]:
    """Who has the stream, and the version of its state."""
    [(owner, version)] = db.run(
        "SELECT (SELECT owner FROM exeunt_streams WHERE name = ?),"
        " (SELECT version FROM exeunt_states WHERE stream = ?)",
        (stream, stream),
    )
    return owner, version or 0


def read_state(db: Database, stream: str) -> StoredState | None:
    rows = db.run("SELECT version, data, crc FROM exeunt_states WHERE stream = ?", (stream,))
    for version, data, crc in rows:
        return StoredState(version, data, checksum(str(data)) != crc)
    return None


def read_backlog(db: Database, stream: str, kind: str) -> tuple[list[Row], list[StoredReminder]]:
    """The id and the age in seconds of each of its messages, in their order, and its reminders."""
    sql = "SELECT id, ? - sent FROM exeunt_inbox WHERE stream = ? ORDER BY seq"
    ages = db.run(sql, (db.time(), stream))
    sql = (
        "SELECT name, due, method, data, attempts, crashes, started, crc FROM exeunt_reminders"
        " WHERE stream = ?"
    )
    reminders = []
    for name, due, method, data, attempts, crashes, started, crc in db.run(sql, (stream,)):
        message = Message(stream, 0, kind, 0, "send", method, data)
        message.attempts, message.crashes, message.started = attempts, crashes, started
        message.is_damaged = checksum(str(data)) != crc
        reminders.append(StoredReminder(name, due, message))
    return ages, reminders


def read_answer(db: Database, stream: str, key: str, now: float) -> StoredAnswer | None:
    sql = (
        "SELECT method, what, data, crc FROM exeunt_answers"
        " WHERE stream = ? AND key = ? AND expires > ?"
    )
    for method, what, data, crc in db.run(sql, (stream, key, now)):
        return StoredAnswer(method, what if checksum(str(data)) == crc else "damaged", data)
    return None


def read_streams(db: Database, kind: str, after: str) -> list[str]:
    """One page of those that have a state, in order."""
    sql = "SELECT stream FROM exeunt_states WHERE kind = ? AND stream > ? ORDER BY stream"
    return [stream for (stream,) in db.run(f"{sql} LIMIT {_PAGE}", (kind, after))]


def put_state(stream: str, kind: str, version: int, now: float, data: str) -> Statement:
    return (
        "INSERT INTO exeunt_states VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (stream) DO UPDATE SET"
        " version = excluded.version, updated = excluded.updated, data = excluded.data,"
        " crc = excluded.crc",
        (stream, kind, version, now, data, checksum(data)),
    )


def put_reminder(name: str, due: float, message: Message) -> Statement:
    counts = (message.attempts, message.crashes, message.started)
    return (
        "INSERT INTO exeunt_reminders VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
        " ON CONFLICT (stream, name) DO UPDATE SET due = excluded.due, method = excluded.method,"
        " data = excluded.data, attempts = excluded.attempts, crashes = excluded.crashes,"
        " started = excluded.started, crc = excluded.crc",
        (
            *(message.stream, name, message.kind, due, message.method, message.data),
            *(*counts, checksum(message.data)),
        ),
    )


def delete_reminder(stream: str, name: str) -> Statement:
    return "DELETE FROM exeunt_reminders WHERE stream = ? AND name = ?", (stream, name)


def update_message(message: Message) -> Statement:
    return (
        "UPDATE exeunt_inbox SET attempts = ?, crashes = ?, started = ?"
        " WHERE stream = ? AND id = ?",
        (message.attempts, message.crashes, message.started, message.stream, message.id),
    )


def delete_message(message: Message) -> Statement:
    return "DELETE FROM exeunt_inbox WHERE stream = ? AND id = ?", (message.stream, message.id)


def put_answer(message: Message, what: str, data: str, expires: float) -> Statement:
    return (
        "INSERT INTO exeunt_answers VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (stream, key)"
        " DO UPDATE SET method = excluded.method, what = excluded.what, data = excluded.data,"
        " crc = excluded.crc, expires = excluded.expires",
        (message.stream, message.key, message.method, what, data, checksum(data), expires),
    )


def set_aside(message: Message, reminder: str | None, error: str, now: float) -> Statement:
    return (
        "INSERT INTO exeunt_failed (stream, kind, method, data, key, reminder, error, failed)"
        " VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        (
            *(message.stream, message.kind, message.method, message.data, message.key),
            *(reminder, error, now),
        ),
    )


def delete_all(stream: str) -> list[Statement]:
    """All but its inbox, whose messages are for whatever has this name next."""
    tables = ("states", "reminders", "answers", "failed")
    return [(f"DELETE FROM exeunt_{table} WHERE stream = ?", (stream,)) for table in tables]
