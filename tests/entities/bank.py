"""The entity of most tests, and ways to watch it."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from exeunt import cancellable, concurrent, raises
from exeunt.entities import Entity
from tests.probe import Boom
from tests.store.stores import execute, until


class World:
    """What the entities of one test share, outside the store."""

    def __init__(self):
        self.seen = []
        self.gates = defaultdict(asyncio.Event)
        self.accounts = None

    async def wait_at(self, gate):
        self.seen.append(gate)
        await self.gates[gate].wait()

    async def saw(self, what, count=1):
        await until(lambda: self.seen.count(what) >= count)


@dataclass
class Ledger:
    lines: list[Any] = field(default_factory=list)


class Overdrawn(Exception):
    def __init__(self, short: Decimal):
        super().__init__(f"short of {short}")
        self.short = short


class Account(Entity[Ledger]):
    def __init__(self, world):
        self.world = world

    def on_start(self):
        self.world.seen.append(f"start {self.id}")

    def on_stop(self, reason):
        self.world.seen.append(f"stop {self.id}")

    def add(self, line: Any) -> int:
        self.world.seen.append(line)
        self.state.lines.append(line)
        return len(self.state.lines)

    def read(self) -> list[Any]:
        return self.state.lines

    @raises(Overdrawn)
    async def do(self, *steps: str) -> list[Any]:
        """Each step is a word, and perhaps its arguments."""
        for step in steps:
            await self._step(*step.split())
        return self.state.lines

    @cancellable
    async def do_or_stop(self, *steps: str) -> None:
        try:
            await self.do(*steps)
        finally:
            self.world.seen.append("unwound")

    @concurrent
    async def do_beside(self, *steps: str) -> list[Any]:
        return await self.do(*steps)

    @raises(Overdrawn)
    async def tell(self, *steps: str) -> AsyncIterator[str]:
        try:
            for step in steps:
                await self._step(*step.split())
                yield step
        finally:
            self.world.seen.append("closed")

    @concurrent
    async def watch(self) -> AsyncIterator[int]:
        try:
            yield len(self.state.lines)
            await asyncio.Event().wait()
        finally:
            self.world.seen.append("closed")

    def count(self, upto: int) -> Iterator[int]:
        for self.world.counted in range(upto):
            yield self.world.counted

    async def _step(self, word, *rest):
        match word, *rest:
            case "add", line:
                self.add(line)
            case "wait", gate:
                await self.world.wait_at(gate)
            case "send", id, *steps:
                await self.world.accounts.get(id).send(Account.do, " ".join(steps))
            case "ask", id, *steps:
                await self.world.accounts.get(id).ask(Account.do, " ".join(steps))
            case "remind", name, seconds, *steps:
                self.remind(name, float(seconds), Account.do, *" ".join(steps).split(", "))
            case "forget", name:
                self.forget(name)
            case ("save",):
                await self.save()
            case ("refuse",):
                raise Overdrawn(Decimal("2.50"))
            case ("panic",):
                self.world.seen.append("panic")
                raise Boom("bang")
            case ("kill",):
                await asyncio.wait([asyncio.ensure_future(self.ctx.ref.kill())])
            case ("spoil",):
                self.state.lines.append(Decimal(1))
            case ("assign",):
                self.state = Ledger(["new"])
            case ("tick",):
                self.remind("tick", 0.05, Account.do, "tick")
            case "delete", id:
                await self.world.accounts.delete(id)
            case ("nothing",):
                pass
            case _:
                raise AssertionError(word)


def count(url, table):
    return execute(url, f"SELECT count(*) FROM exeunt_{table}")[0][0]


async def lines(accounts, id="a"):
    state = await accounts.peek(id)
    return None if state is None else state.lines
