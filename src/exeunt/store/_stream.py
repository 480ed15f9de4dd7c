"""Reads and appends the records of one stored stream. Writing needs a claim."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, final

from exeunt.store._database import Row
from exeunt.store._errors import StoreError
from exeunt.store._lease import Claim
from exeunt.store._requests import Write
from exeunt.store._values import checksum, encode
from exeunt.store._writer import WriterThread

LONGEST_NAME = 255

_PAGE = 200  # rows in one statement, so that the watchdog sees a long read make progress
_LAST_NUMBER = 2**63 - 1

_APPEND = "INSERT INTO exeunt_records VALUES (?, ?, ?, ?, ?)"
_REPLACE = "DO UPDATE SET data = excluded.data, crc = excluded.crc"
_CHECKPOINT = (
    f"INSERT INTO exeunt_checkpoints VALUES (?, ?, ?, ?) ON CONFLICT (stream, number) {_REPLACE}"
)
_FORGET = "DELETE FROM exeunt_checkpoints WHERE stream = ? AND number = ?"
_PUT = f"INSERT INTO exeunt_items VALUES (?, ?, ?, ?) ON CONFLICT (stream, key) {_REPLACE}"
_DELETE = "DELETE FROM exeunt_items WHERE stream = ? AND key = ?"


@final
class Stream:
    """From `store.stream`: numbered records, checkpoints of them, and items by key. All are JSON.

    Anyone may read. To write, `claim` it first.
    """

    def __init__(self, writer: WriterThread, claim: Claim) -> None:
        self._writer = writer
        self._claim = claim
        self._name = claim.name

    @property
    def is_claimed(self) -> bool:
        """Whether it has been claimed, and has since been neither released nor lost."""
        return self._claim.is_held

    async def claim(self, *, take_over: bool = False) -> None:
        """Become its one writer. Raises `AlreadyOwned` if it has a living one, unless `take_over`.

        If its last writer may still be acting, this waits up to 4 s for that one to stop.
        """
        self._claim.loop = asyncio.get_running_loop()
        await self._writer.submit("claim", self._claim, take_over)

    async def release(self) -> None:
        """Let another writer have it. Closing the store does so too, as does a crash."""
        with suppress(StoreError):
            await self._writer.submit("release", self._claim)

    def write(
        self,
        *,
        record: tuple[int, Any] | None = None,
        key: str | None = None,
        checkpoint: tuple[int, Any] | None = None,
        put: Mapping[str, Any] | None = None,
        delete: Iterable[str] = (),
        _supersedes: int | None = None,  # a checkpoint to delete
    ) -> asyncio.Future[None]:
        """Write all of these or none. It begins at the call, and is done once they are on disk.

        A record and a checkpoint are each a number and a value. `key` is for `find`. After a
        `StoreError` the write may or may not be there, so claim the stream again, and read.
        """
        name, gone = self._name, set(map(check_name, delete))
        statements: list[tuple[str, Row]] = [(_DELETE, (name, one)) for one in gone]
        if record is not None:
            row = (name, *_numbered(record), key if key is None else check_name(key))
            statements.append((_APPEND, row))
        if checkpoint is not None:
            statements.append((_CHECKPOINT, (name, *_numbered(checkpoint))))
        if _supersedes is not None:
            statements.append((_FORGET, (name, _supersedes)))
        for one, value in put.items() if put else ():
            if one not in gone:
                statements.append((_PUT, (name, check_name(one), *_encode(value))))
        return self._writer.submit("write", self._claim, Write(statements))

    async def read(self, upto: int | None = None) -> tuple[Any, dict[int, Any]]:
        """Return the last checkpoint up to `upto`, or `None`, and the records from it to `upto`."""
        read = partial(self._read, _LAST_NUMBER if upto is None else upto)
        found: tuple[Any, dict[int, Any]] = await self._writer.submit("read", self._claim, read)
        return found

    async def find(self, key: str) -> int | None:
        """The number of the record that was written with `key`."""
        sql = "SELECT number FROM exeunt_records WHERE stream = ? AND key = ?"
        read = partial(self._writer.database.run, sql, (self._name, check_name(key)))
        rows = await self._writer.submit("read", self._claim, read)
        return int(rows[0][0]) if rows else None

    async def items(self) -> dict[str, Any]:
        items: dict[str, Any] = await self._writer.submit("read", self._claim, self._read_items)
        return items

    # On the writer thread, whose stack has room to decode whatever any stack could encode.

    def _read(self, upto: int) -> tuple[Any, dict[int, Any]]:
        db = self._writer.database
        rows = db.run(
            "SELECT number, data, crc FROM exeunt_checkpoints WHERE stream = ? AND number <= ?"
            " ORDER BY number DESC LIMIT 1",
            (self._name, upto),
        )
        first, checkpoint = next(iter(self._decode(rows).items()), (0, None))
        sql = (
            "SELECT number, data, crc FROM exeunt_records WHERE stream = ? AND number <= ?"
            " AND number > ? ORDER BY number"
        )
        records = self._decode(self._pages(sql, upto, after=first - 1))
        if list(records) != list(range(first, first + max(len(records), checkpoint is not None))):
            raise db.damaged(f"{self._name!r} lacks a record after {first}")
        return checkpoint, records

    def _read_items(self) -> dict[str, Any]:
        db = self._writer.database
        sql = "SELECT key, data, crc FROM exeunt_items WHERE stream = ? AND key > ? ORDER BY key"
        db.run(db.begin_reading)
        try:
            rows = self._pages(sql, after="")
        finally:
            db.roll_back()
        return self._decode(sorted(rows))

    def _pages(self, sql: str, *parameters: object, after: object) -> list[Row]:
        rows: list[Row] = []
        while True:
            page = self._writer.database.run(
                f"{sql} LIMIT {_PAGE}", (self._name, *parameters, after)
            )
            rows += page
            if len(page) < _PAGE:
                return rows
            after = page[-1][0]

    def _decode(self, rows: list[Row]) -> dict[Any, Any]:
        values = {}
        for position, data, crc in rows:
            if not isinstance(data, str) or checksum(data) != crc:
                raise self._writer.database.damaged(f"{position!r} of {self._name!r} has changed")
            values[position] = json.loads(data)
        return values


def check_name(name: object, what: str = "an id") -> str:
    if not (isinstance(name, str) and 0 < len(name) <= LONGEST_NAME and name.isprintable()):
        advice = f"Give a string of 1 to {LONGEST_NAME} printable characters."
        raise ValueError(f"{name!r:.300} cannot be {what}. {advice}")
    return name


def _numbered(pair: tuple[int, Any]) -> Row:
    number = pair[0]
    if not (isinstance(number, int) and 0 <= number <= _LAST_NUMBER):
        raise ValueError(f"{number!r:.100} cannot number a record. Give an int, counting from 0.")
    return int(number), *_encode(pair[1])


def _encode(value: object) -> tuple[str, int]:
    text = encode(value)
    return text, checksum(text)
