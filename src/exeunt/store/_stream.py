"""One writer's way to one stream."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, final
from zlib import crc32

from exeunt.store._database import Row
from exeunt.store._desk import Claim, Desk, Write
from exeunt.store._errors import StoreError

LONGEST_NAME = 255
LARGEST_VALUE = 16 * 2**20

_APPEND = "INSERT INTO exeunt_records VALUES (?, ?, ?, ?, ?)"
_REPLACE = "DO UPDATE SET data = excluded.data, crc = excluded.crc"
_CHECKPOINT = (
    f"INSERT INTO exeunt_checkpoints VALUES (?, ?, ?, ?) ON CONFLICT (stream, number) {_REPLACE}"
)
_PUT = f"INSERT INTO exeunt_items VALUES (?, ?, ?, ?) ON CONFLICT (stream, key) {_REPLACE}"
_DELETE = "DELETE FROM exeunt_items WHERE stream = ? AND key = ?"

_to_json = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


@final
class Stream:
    """From `store.stream`: numbered records, checkpoints of them, and items by key. All are JSON.

    Anyone may read. To write, `claim` it first.
    """

    def __init__(self, desk: Desk, name: str, kind: str) -> None:
        self._desk = desk
        self._name = check_name(name)
        self._kind = kind
        self._claim = Claim(name)

    async def claim(self, *, take_over: bool = False) -> None:
        """Become its one writer. Without `take_over`, a living one means `AlreadyOwned`."""
        await self._desk.submit(partial(self._desk.claim, self._claim, self._kind, take_over))

    async def release(self) -> None:
        """Let another writer have it. Closing the store does so too, as does a crash."""
        with suppress(StoreError):
            await self._desk.submit(partial(self._desk.release, self._claim))

    def write(
        self,
        *,
        record: tuple[int, Any] | None = None,
        key: str | None = None,
        checkpoint: tuple[int, Any] | None = None,
        put: Mapping[str, Any] | None = None,
        delete: Iterable[str] = (),
    ) -> asyncio.Future[None]:
        """Write all of these or none. It begins at the call, and is done once they are on disk.

        A record and a checkpoint are each a number and a value. `key` is for `find`. After a
        `StoreError` the write may or may not be there, so claim the stream again, and read.
        """
        name = self._name
        statements: list[tuple[str, Row]] = []
        if record is not None:
            row = (name, record[0], *_encode(record[1]), key if key is None else check_name(key))
            statements.append((_APPEND, row))
        if checkpoint is not None:
            statements.append((_CHECKPOINT, (name, checkpoint[0], *_encode(checkpoint[1]))))
        if put:
            statements += ((_PUT, (name, check_name(k), *_encode(v))) for k, v in put.items())
        for gone in delete:
            statements.append((_DELETE, (name, check_name(gone))))
        return self._desk.submit(Write(self._claim, statements))

    async def read(self, upto: int | None = None) -> tuple[Any, dict[int, Any]]:
        """The last checkpoint up to a number, or `None`; and the records from it to that number."""
        upto = 2**62 if upto is None else upto
        rows = await self._query(
            "SELECT number, data, crc FROM exeunt_checkpoints WHERE stream = ? AND number <= ?"
            " ORDER BY number DESC LIMIT 1",
            upto,
        )
        first, checkpoint = next(iter(self._decode(rows).items()), (0, None))
        rows = await self._query(
            "SELECT number, data, crc FROM exeunt_records WHERE stream = ?"
            " AND number BETWEEN ? AND ? ORDER BY number",
            *(first, upto),
        )
        records = self._decode(rows)
        if list(records) != list(range(first, first + max(len(records), checkpoint is not None))):
            raise self._desk.database.damaged(f"{self._name!r} lacks a record after {first}")
        return checkpoint, records

    async def find(self, key: str) -> int | None:
        """The number of the record that was written with `key`."""
        sql = "SELECT number FROM exeunt_records WHERE stream = ? AND key = ?"
        rows = await self._query(sql, check_name(key))
        return int(rows[0][0]) if rows else None

    async def items(self) -> dict[str, Any]:
        sql = "SELECT key, data, crc FROM exeunt_items WHERE stream = ?"
        return self._decode(sorted(await self._query(sql)))

    def _query(self, sql: str, *parameters: object) -> Awaitable[list[Row]]:
        return self._desk.submit(partial(self._desk.database.run, sql, (self._name, *parameters)))

    def _decode(self, rows: list[Row]) -> dict[Any, Any]:
        for position, data, crc in rows:
            if not isinstance(data, str) or crc32(data.encode()) != crc:
                raise self._desk.database.damaged(f"{position!r} of {self._name!r} has changed")
        return {position: json.loads(data) for position, data, _ in rows}


def check_name(name: object) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= LONGEST_NAME and name.isprintable()):
        advice = f"Give a string of 1 to {LONGEST_NAME} printable characters."
        raise ValueError(f"{name!r:.300} cannot be an id. {advice}")
    return name


def _encode(value: object) -> tuple[str, int]:
    text = _to_json(value)
    if len(text) > LARGEST_VALUE:
        raise ValueError(
            f"A value of {len(text):,} bytes is over the limit of {LARGEST_VALUE:,}. "
            "Keep it elsewhere, and store where it is."
        )
    return text, crc32(text.encode())
