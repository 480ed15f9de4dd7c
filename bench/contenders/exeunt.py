"""Exeunt with its defaults, so every ask has a deadline."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

from bench.contenders import BYSTANDERS, RING_SIZE
from exeunt import Actor, Ref, System


class Counter(Actor):
    count = 0

    def add(self, amount: int) -> int:
        self.count += amount
        return self.count

    async def add_async(self, amount: int) -> int:
        self.count += amount
        return self.count

    async def add_later(self, amount: int) -> int:
        await asyncio.sleep(0)
        self.count += amount
        return self.count

    def note(self, amount: int) -> None:
        self.count += amount

    def crunch(self) -> int:
        return sum(n * n for n in range(1_000_000))


class Front(Actor):
    def __init__(self, counter: Ref[Counter]) -> None:
        self.counter = counter

    async def add(self, amount: int) -> int:
        return await self.counter.ask(Counter.add_async, amount)


class Relay(Actor):
    def join(self, successor: "Ref[Relay]", done: asyncio.Event) -> None:
        self.successor, self.done = successor, done

    def hop(self, left: int) -> None:
        if left:
            self.successor.tell(Relay.hop, left - 1)
        else:
            self.done.set()


async def ask_plain(n: int, method: Callable[..., Any] = Counter.add) -> AsyncIterator[None]:
    async with System() as system:
        counter = await system.spawn(Counter.spec())
        yield
        for _ in range(n):
            total = await counter.ask(method, 1)
        yield
        assert total == n


def ask_async(n: int) -> AsyncIterator[None]:
    return ask_plain(n, Counter.add_async)


def ask_suspending(n: int) -> AsyncIterator[None]:
    return ask_plain(n, Counter.add_later)


async def ask_nested(n: int) -> AsyncIterator[None]:
    async with System() as system:
        front = await system.spawn(Front.spec(await system.spawn(Counter.spec())))
        yield
        for _ in range(n):
            total = await front.ask(Front.add, 1)
        yield
        assert total == n


async def ask_address(n: int) -> AsyncIterator[None]:
    async with System() as system:
        await system.spawn(Counter.spec().options(name="counter"))
        counter = system.address("counter", Counter)
        yield
        for _ in range(n):
            total = await counter.ask(Counter.add, 1)
        yield
        assert total == n


async def tell(n: int) -> AsyncIterator[None]:
    async with System() as system:
        for _ in range(BYSTANDERS):
            await system.spawn(Counter.spec())
        counter = await system.spawn(Counter.spec())
        yield
        for _ in range(n):
            counter.tell(Counter.note, 1)
        assert await counter.ask(Counter.add, 0) == n
        yield


async def ring(n: int) -> AsyncIterator[None]:
    async with System() as system:
        done = asyncio.Event()
        relays = [await system.spawn(Relay.spec()) for _ in range(RING_SIZE)]
        for index, relay in enumerate(relays):
            await relay.ask(Relay.join, relays[index - 1], done)
        yield
        relays[0].tell(Relay.hop, n)
        await done.wait()
        yield


async def spawn(n: int) -> AsyncIterator[None]:
    async with System() as system:
        yield
        for _ in range(n):
            counter = await system.spawn(Counter.spec())
            assert await counter.ask(Counter.add, 1) == 1
            await counter.stop()
        yield


async def idle(n: int) -> AsyncIterator[None]:
    async with System() as system:
        yield
        counters = [await system.spawn(Counter.spec()) for _ in range(n)]
        for counter in counters:
            await counter.ask(Counter.add, 1)
        yield
