"""A database of streams, by its URL."""

from __future__ import annotations

from functools import partial
from typing import Self, final

from exeunt.store._database import Database
from exeunt.store._desk import Desk
from exeunt.store._errors import StoreError
from exeunt.store._sqlite import Sqlite
from exeunt.store._stream import Stream


@final
class Store:
    """`async with Store(url) as store`. It works on a thread of its own, off the loop.

    Args:
        url: `sqlite:///relative.db`, `sqlite:////absolute.db` or `postgresql://...`.
    """

    def __init__(self, url: str) -> None:
        self._database = _database(url)
        self._opened: Desk | None = None

    async def __aenter__(self) -> Self:
        if self._opened is not None:
            raise RuntimeError("A store can be entered only once. Make a new one.")
        self._opened = desk = Desk(self._database)
        try:
            await desk.submit(lambda: None)  # which connects
        except BaseException:
            await desk.close()
            raise
        return self

    async def __aexit__(self, kind: object, error: object, trace: object) -> None:
        await self._desk.close()

    def stream(self, name: str, kind: str) -> Stream:
        """A name belongs to the `kind` of writer that first claims it."""
        return Stream(self._desk, name, ascii(kind)[1:-1])

    async def names(self, kind: str) -> list[str]:
        """The streams of one kind that have a record or an item, sorted."""
        sql = (
            "SELECT name FROM exeunt_streams WHERE kind = ? AND ("
            "EXISTS (SELECT 1 FROM exeunt_records WHERE stream = name) OR "
            "EXISTS (SELECT 1 FROM exeunt_items WHERE stream = name))"
        )
        rows = await self._desk.submit(partial(self._database.run, sql, (ascii(kind)[1:-1],)))
        return sorted(name for (name,) in rows)

    @property
    def _desk(self) -> Desk:
        if self._opened is None:
            raise StoreError(f"{self._database.label} is not open. Use it inside `async with`.")
        return self._opened


def _database(url: object) -> Database:
    scheme, _, rest = url.partition("://") if isinstance(url, str) else ("", "", "")
    if scheme in ("postgresql", "postgres"):
        from exeunt.store._postgres import Postgres

        return Postgres(str(url))
    if scheme == "sqlite" and rest[:1] == "/" and rest[1:] not in ("", ":memory:"):
        return Sqlite(rest[1:])
    # The URL is not repeated, since it may hold a password.
    raise ValueError("That is not a store's URL. Write sqlite:///state.db or postgresql://host/db.")
