"""xoscar with no subprocesses, on loopback.

Within one process its ask is a direct call under a lock: it has no mailbox and no deadline.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import xoscar

from bench.contenders import RING_SIZE

DONE: list[asyncio.Event] = []


class Counter(xoscar.Actor):
    count = 0

    def add(self, amount: int) -> int:
        self.count += amount
        return self.count

    async def add_async(self, amount: int) -> int:
        self.count += amount
        return self.count


class Source(xoscar.Actor):
    @xoscar.generator
    async def tokens(self, count: int) -> AsyncIterator[str]:
        for _ in range(count):
            yield "token"


class Relay(xoscar.Actor):
    def join(self, successor: Any) -> None:
        self.successor = successor

    async def hop(self, left: int) -> None:
        if left:
            await self.successor.hop.tell(left - 1)
        else:
            DONE.pop().set()


@asynccontextmanager
async def pool() -> AsyncIterator[str]:
    async with await xoscar.create_actor_pool("127.0.0.1", n_process=0) as started:
        yield started.external_address


async def ask_plain(n: int, method: str = "add") -> AsyncIterator[None]:
    async with pool() as address:
        add = getattr(await xoscar.create_actor(Counter, address=address), method)
        yield
        for _ in range(n):
            total = await add(1)
        yield
        assert total == n


def ask_async(n: int) -> AsyncIterator[None]:
    return ask_plain(n, "add_async")


async def tell(n: int) -> AsyncIterator[None]:
    async with pool() as address:
        counter = await xoscar.create_actor(Counter, address=address)
        yield
        for _ in range(n):
            await counter.add.tell(1)
        while await counter.add(0) < n:  # an ask can overtake a tell
            await asyncio.sleep(0)
        yield


async def ring(n: int) -> AsyncIterator[None]:
    async with pool() as address:
        DONE.append(done := asyncio.Event())
        relays = [await xoscar.create_actor(Relay, address=address) for _ in range(RING_SIZE)]
        for index, relay in enumerate(relays):
            await relay.join(relays[index - 1])
        yield
        await relays[0].hop.tell(n)
        await done.wait()
        yield


async def spawn(n: int) -> AsyncIterator[None]:
    async with pool() as address:
        yield
        for _ in range(n):
            counter = await xoscar.create_actor(Counter, address=address)
            assert await counter.add(1) == 1
            await xoscar.destroy_actor(counter)
        yield
