"""The store's thread: it takes requests in order, and commits all the waiting writes together."""

from __future__ import annotations

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby
from queue import SimpleQueue
from typing import Any, NamedTuple

from exeunt.store._database import Database, Row
from exeunt.store._errors import AlreadyOwned, Fenced, StoreError

_LARGEST_GROUP = 500


class Claim:
    """One writer's right to one stream."""

    __slots__ = ("epoch", "name", "owner")

    def __init__(self, name: str) -> None:
        self.name = name
        self.epoch: int | None = None
        self.owner: int | None = None


class Write(NamedTuple):
    claim: Claim
    statements: list[tuple[str, Row]]


Request = tuple[Write | Callable[[], Any], asyncio.Future[Any]]
Answer = tuple[asyncio.Future[Any], Any, BaseException | None]


class Desk:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._requests: SimpleQueue[Request] = SimpleQueue()
        self._claims: dict[str, Claim] = {}
        self._closing = self._closed = False
        self._thread = threading.Thread(target=self._serve, name="exeunt store", daemon=True)
        self._thread.start()

    def submit(self, work: Write | Callable[[], Any]) -> asyncio.Future[Any]:
        """The work is done whatever becomes of the future."""
        if self._closing:
            raise StoreError(f"{self.database.label} is closed. Use it inside its `async with`.")
        future = asyncio.get_running_loop().create_future()
        self._requests.put((work, future))
        return future

    async def close(self) -> None:
        closed, self._closing = self.submit(self._close), True
        await closed
        self._thread.join()

    # On the thread.

    def claim(self, claim: Claim, kind: str, take_over: bool) -> None:
        db, name = self.database, claim.name
        db.run(db.begin)
        db.run(
            "INSERT INTO exeunt_streams VALUES (?, ?, NULL, 0) ON CONFLICT DO NOTHING", (name, kind)
        )
        sql = f"SELECT kind, owner, epoch FROM exeunt_streams WHERE name = ?{db.for_update}"
        [(known_kind, owner, epoch)] = db.run(sql, (name,))
        if known_kind != kind:
            raise StoreError(f"{name!r} belongs to {known_kind!r}, not {kind!r}. Use another id.")
        if owner is not None and not take_over and self._is_taken(claim, owner):
            raise AlreadyOwned(
                f"{name!r} is open elsewhere. Close it there, or if that process hangs, "
                "open it with take_over=True."
            )
        sql = "UPDATE exeunt_streams SET owner = ?, epoch = ? WHERE name = ?"
        db.run(sql, (db.owner, epoch + 1, name))
        db.run("COMMIT")
        claim.owner, claim.epoch, self._claims[name] = db.owner, epoch + 1, claim

    def release(self, claim: Claim) -> None:
        """If this cannot be written, other processes must wait until the store is closed."""
        if self._claims.get(claim.name) is claim:
            del self._claims[claim.name]
            sql = "UPDATE exeunt_streams SET owner = NULL WHERE name = ? AND epoch = ?"
            epoch, claim.epoch = claim.epoch, None
            self.database.run(sql, (claim.name, epoch))

    def _is_taken(self, claim: Claim, owner: int) -> bool:
        if owner == self.database.owner:
            return self._claims.get(claim.name, claim) is not claim
        return self.database.is_alive(owner)

    def _close(self) -> None:
        self._closed = True
        self.database.close()

    def _serve(self) -> None:
        requests = self._requests
        while not self._closed:
            batch = [requests.get()]
            while len(batch) < _LARGEST_GROUP and not requests.empty():
                batch.append(requests.get())
            for are_writes, group in groupby(batch, lambda request: type(request[0]) is Write):
                if are_writes:
                    self._commit_together(list(group))
                    continue
                for work, future in group:
                    _hand_back([(future, *self._attempt(work))])

    def _attempt(self, work: Any, *args: Any) -> tuple[Any, BaseException | None]:
        db = self.database
        try:
            if db.owner is None and work != self._close:
                db.connect()
            return work(*args), None
        except Exception as error:
            if db.owner is not None:
                db.roll_back()
            if not isinstance(error, db.errors):
                return None, error
            explained = db.explain(error)
            explained.__cause__ = error
            return None, explained

    def _commit_together(self, requests: list[Any]) -> None:
        refusals, error = self._attempt(self._commit, [write for write, _ in requests])
        if error is not None:
            for write, _ in requests:
                write.claim.owner = None  # it may have committed, so its writer must read again
            refusals = [error] * len(requests)
        _hand_back([(future, None, no) for (_, future), no in zip(requests, refusals, strict=True)])

    def _commit(self, writes: list[Write]) -> list[StoreError | None]:
        db = self.database
        names = list({write.claim.name for write in writes})
        db.run(db.begin)
        epochs = db.epochs(names)
        refusals = [self._refusal(write.claim, epochs.get(write.claim.name)) for write in writes]
        # Statements are grouped by their text, in rounds, so that each stream's keep their order.
        rounds: list[dict[str, list[Row]]] = []
        seen: dict[str, int] = {}
        for write, refusal in zip(writes, refusals, strict=True):
            if refusal is None:
                seen[write.claim.name] = index = seen.get(write.claim.name, -1) + 1
                if index == len(rounds):
                    rounds.append(defaultdict(list))
                for sql, row in write.statements:
                    rounds[index][sql].append(row)
        for statements in rounds:
            for sql, rows in statements.items():
                db.run_many(sql, rows)
        db.run("COMMIT")
        return refusals

    def _refusal(self, claim: Claim, epoch: int | None) -> StoreError | None:
        if claim.epoch is not None and claim.epoch != epoch:
            return Fenced(f"Another writer has taken {claim.name!r}, so this one may not write.")
        if claim.epoch is None or claim.owner != self.database.owner:
            return StoreError(f"{claim.name!r} is not claimed, or must be again after an error.")
        return None


def _hand_back(answers: list[Answer]) -> None:
    for loop, some in groupby(answers, lambda answer: answer[0].get_loop()):
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_resolve, list(some))


def _resolve(answers: list[Answer]) -> None:
    for future, value, error in answers:
        if future.done():
            continue
        if error is None:
            future.set_result(value)
        else:
            future.set_exception(error)
