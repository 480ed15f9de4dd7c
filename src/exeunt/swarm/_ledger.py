"""The board, as it is kept in a store: one item for each task, with the fields in `_KEPT`."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from operator import itemgetter
from typing import Any

from exeunt import ActorStuck, OnProcess, OnThread
from exeunt.store import AlreadyOwned, Fenced, StoreError, Stream
from exeunt.swarm._agents import Agent, Command
from exeunt.swarm._board import Board, Entry, Run
from exeunt.swarm._task import Outcome, SwarmError, Tail

log = logging.getLogger("exeunt")

_KEPT = (
    *("id", "team", "agent", "text", "number", "seat", "status", "result", "error", "attempts"),
    *("note", "predecessor", "successor", "previous_output", "inbox", "lingers", "stuck_in"),
)
_LARGEST_RESULT = 4 * 2**20
# What the runtime promises for a process, and for Ray, after its host is gone; and a margin.
_PROCESSES_END, _RAY_ENDS = 2.5, 10.0
_BEAT, _LEASE = 1.0, 3.0
_THIS_PROCESS = os.urandom(8).hex()  # in a container, the next has the same id


class Ledger:
    """With no stream, it keeps nothing.

    Args:
        remote: The store can lose sight of a swarm that still lives, and give its tasks away.
    """

    def __init__(self, board: Board, stream: Stream | None = None, remote: bool = False) -> None:
        self.is_kept = stream is not None
        self._board = board
        self._stream = stream
        self._remote = remote
        self._lock = asyncio.Lock()
        self._doubtful: set[str] = set()  # the store may not have what the board has for these
        self._claimed = False

    async def load(self) -> None:
        assert self._stream is not None
        await self._stream.claim()
        self._claimed, self.opened_at = True, asyncio.get_running_loop().time()
        for item in sorted((await self._stream.items()).values(), key=itemgetter("number")):
            entry = Entry(**item | {"output": Tail(item["output"]), "inbox": tuple(item["inbox"])})
            self._board.add(entry)
            if not entry.is_final:
                self._board.orphans[entry.id] = entry

    async def write(self, *changes: tuple[Entry, dict[str, Any]]) -> None:
        """Store these entries with these changes, and only then make the changes: all or none."""
        if self._stream is not None:
            try:
                await self._write({entry.id: _item(entry, new) for entry, new in changes})
            except (StoreError, ValueError) as error:
                raise SwarmError(str(error)) from error
        for entry, new in changes:
            for name, value in new.items():
                setattr(entry, name, value)

    async def note(self, *entries: Entry | None) -> None:
        """Store what has happened in any case. If that fails, it goes with a later write."""
        if self._stream is not None:
            self._doubtful.update(entry.id for entry in entries if entry)
            try:
                await self._write({})
            except (StoreError, ValueError) as error:
                log.error("The swarm could not store a task, and will try again: %s", error)

    async def note_survivors(self) -> None:
        """The coordinator has ended. No later swarm may adopt a task whose member will not."""
        for entry in [entry for entry in self._board.entries.values() if entry.run]:
            run = entry.run or Run()
            try:
                if run.member is not None and not run.stuck:
                    await run.member.wait_settled()
            except ActorStuck:
                run.stuck = True
            if run.stuck:
                entry.stuck_in = [socket.gethostname(), os.getpid(), _THIS_PROCESS]
                await self.note(entry)

    async def keep(self, lost: Callable[[], object]) -> None:
        """Make good the writes that failed. Call `lost` before any other swarm could adopt."""
        loop = asyncio.get_running_loop()
        sure = loop.time()
        while True:
            await asyncio.sleep(_BEAT)
            began = loop.time()
            try:
                async with asyncio.timeout_at(sure + _LEASE if self._remote else None):
                    if self._remote or self._doubtful:
                        await self._write({})
                sure = began
            except (AlreadyOwned, Fenced, TimeoutError):
                break
            except (StoreError, ValueError):
                if self._remote and loop.time() > sure + _LEASE:
                    break
        lost()

    def lingers(self, agent: Agent | Command) -> float:
        local = isinstance(agent.placement, OnThread | OnProcess | None)
        lease = _LEASE + _BEAT + agent.shutdown_timeout if self._remote else 0
        return lease + (_PROCESSES_END if local else _RAY_ENDS)

    def storable(self, outcome: Outcome) -> Outcome:
        if self._stream is None:
            return outcome
        try:
            if len(text := json.dumps(outcome.result, allow_nan=False)) > _LARGEST_RESULT:
                raise ValueError(f"it is over {_LARGEST_RESULT:,} bytes")
        except (TypeError, ValueError, RecursionError) as error:
            return Outcome(None, f"Its result cannot be stored as JSON: {error}")
        return outcome._replace(result=json.loads(text))

    async def _write(self, items: dict[str, Any]) -> None:
        assert self._stream is not None
        async with self._lock:
            if not self._claimed:
                await self._stream.claim()
            entries, doubtful = self._board.entries, set(self._doubtful)
            put = {id: _item(entries[id], {}) for id in doubtful if id in entries} | items
            written = self._stream.write(put=put, delete=doubtful - put.keys())
            self._claimed = False
            self._doubtful.clear()
            try:
                await written
            except BaseException:
                self._doubtful |= doubtful | items.keys()
                raise
            self._claimed = True


def _item(entry: Entry, changes: dict[str, Any]) -> dict[str, Any]:
    item = {name: getattr(entry, name) for name in (*_KEPT, "output")} | changes
    return item | {"output": str(item["output"])}


def may_still_run(entry: Entry) -> bool:
    """A thread that would not stop ends only with its process."""
    if entry.stuck_in is None:
        return False
    computer, pid, process = entry.stuck_in
    if computer == socket.gethostname() and pid == os.getpid():
        return bool(process == _THIS_PROCESS)
    if computer == socket.gethostname() and os.name == "posix":
        with suppress(PermissionError):
            try:
                os.kill(pid, 0)
            except ProcessLookupError:
                return False
    return True
