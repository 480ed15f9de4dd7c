"""casty with no cluster. Its handlers are all async, and its actors are never stopped by hand."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

from casty import ActorSystem, Askable, Context, actor

from bench.contenders import RING_SIZE

DONE: list[asyncio.Event] = []


@dataclass(frozen=True)
class Add(Askable[int]):
    amount: int


@dataclass(frozen=True)
class Note:
    amount: int


@dataclass(frozen=True)
class Hop:
    left: int


@actor(initial=0)
async def counter(ctx: Context[int, Add | Note]) -> None:
    count = 0
    async for message in ctx.inbox:
        count += message.amount
        if isinstance(message, Add):
            message.reply_to.tell(count)


@actor(initial=0)
async def relay(ctx: Context[int, Hop]) -> None:
    successor = ctx.system.ref(relay, str((int(ctx.key) + 1) % RING_SIZE))
    async for message in ctx.inbox:
        if message.left:
            successor.tell(Hop(message.left - 1))
        else:
            DONE.pop().set()


async def ask_async(n: int) -> AsyncIterator[None]:
    async with ActorSystem() as system:
        ref = system.ref(counter, "one")
        await ref.ask(Add(0))
        yield
        for _ in range(n):
            total = await ref.ask(Add(1))
        yield
        assert total == n


async def tell(n: int) -> AsyncIterator[None]:
    async with ActorSystem() as system:
        ref = system.ref(counter, "one")
        await ref.ask(Add(0))
        yield
        for _ in range(n):
            ref.tell(Note(1))
        assert await ref.ask(Add(0)) == n
        yield


async def ring(n: int) -> AsyncIterator[None]:
    async with ActorSystem() as system:
        for hops in (RING_SIZE, n):  # the first lap wakes them all
            DONE.append(done := asyncio.Event())
            system.ref(relay, "0").tell(Hop(hops))
            await done.wait()
            yield
