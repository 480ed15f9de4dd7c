"""The yardstick: a Queue, a Task and a Future. It has no deadlines, links or supervision."""

import asyncio
from collections.abc import AsyncIterator, Callable
from inspect import iscoroutine
from typing import Any

from bench.contenders import BYSTANDERS, RING_SIZE


class Handwritten:
    def __init__(self) -> None:
        self.queue: asyncio.Queue[Any] = asyncio.Queue()
        self.task = asyncio.create_task(self.run())

    async def run(self) -> None:
        while (message := await self.queue.get()) is not None:
            method, args, future = message
            result = method(self, *args)
            if result is not None and iscoroutine(result):
                result = await result
            if future is not None:
                future.set_result(result)

    def tell(self, method: Callable[..., Any], *args: Any) -> None:
        self.queue.put_nowait((method, args, None))

    def ask(self, method: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
        future = asyncio.get_running_loop().create_future()
        self.queue.put_nowait((method, args, future))
        return future

    def stop(self) -> asyncio.Task[None]:
        self.queue.put_nowait(None)
        return self.task


class Counter(Handwritten):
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


class Front(Handwritten):
    counter: Counter

    async def add(self, amount: int) -> int:
        total: int = await self.counter.ask(Counter.add_async, amount)
        return total


class Relay(Handwritten):
    successor: "Relay"
    done: asyncio.Event

    def hop(self, left: int) -> None:
        if left:
            self.successor.tell(Relay.hop, left - 1)
        else:
            self.done.set()


async def ask_plain(n: int, method: Callable[..., Any] = Counter.add) -> AsyncIterator[None]:
    counter = Counter()
    yield
    for _ in range(n):
        total = await counter.ask(method, 1)
    yield
    assert total == n
    await counter.stop()


def ask_async(n: int) -> AsyncIterator[None]:
    return ask_plain(n, Counter.add_async)


def ask_suspending(n: int) -> AsyncIterator[None]:
    return ask_plain(n, Counter.add_later)


async def ask_nested(n: int) -> AsyncIterator[None]:
    front = Front()
    front.counter = Counter()
    yield
    for _ in range(n):
        total = await front.ask(Front.add, 1)
    yield
    assert total == n
    await asyncio.gather(front.stop(), front.counter.stop())


async def tell(n: int) -> AsyncIterator[None]:
    counter, bystanders = Counter(), [Counter() for _ in range(BYSTANDERS)]
    await asyncio.sleep(0)
    yield
    for _ in range(n):
        counter.tell(Counter.note, 1)
    assert await counter.ask(Counter.add, 0) == n
    yield
    await asyncio.gather(*(actor.stop() for actor in (counter, *bystanders)))


async def ring(n: int) -> AsyncIterator[None]:
    done = asyncio.Event()
    relays = [Relay() for _ in range(RING_SIZE)]
    for index, relay in enumerate(relays):
        relay.successor, relay.done = relays[index - 1], done
    await asyncio.sleep(0)
    yield
    relays[0].tell(Relay.hop, n)
    await done.wait()
    yield
    await asyncio.gather(*(relay.stop() for relay in relays))


async def spawn(n: int) -> AsyncIterator[None]:
    yield
    for _ in range(n):
        counter = Counter()
        assert await counter.ask(Counter.add, 1) == 1
        await counter.stop()
    yield


async def idle(n: int) -> AsyncIterator[None]:
    yield
    counters = [Counter() for _ in range(n)]
    for counter in counters:
        await counter.ask(Counter.add, 1)
    yield
    await asyncio.gather(*(counter.stop() for counter in counters))
