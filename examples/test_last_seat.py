"""A check-then-act race that a plain test misses and a simulation finds.

    pytest examples/test_last_seat.py

The second test is meant to fail. It prints the seeds that sell the last seat twice.
"""

import asyncio

import pytest

from exeunt import Actor, Ref, System


class Theatre(Actor):
    def __init__(self, seats: int) -> None:
        self.seats = seats

    def free(self) -> int:
        return self.seats

    def take(self) -> None:
        self.seats -= 1

    def take_if_free(self) -> None:
        self.seats = max(0, self.seats - 1)


class Clerk(Actor):
    def __init__(self, theatre: Ref[Theatre]) -> None:
        self.theatre = theatre

    async def sell(self) -> None:
        if await self.theatre.ask(Theatre.free):  # another clerk can sell between this line
            await self.theatre.ask(Theatre.take)  # and this one

    async def sell_safely(self) -> None:
        await self.theatre.ask(Theatre.take_if_free)


async def seats_left(system: System, sell) -> int:
    theatre = await system.spawn(Theatre.spec(1))

    async def customer(pause: int) -> None:
        clerk = await system.spawn(Clerk.spec(theatre))
        for _ in range(pause):
            await asyncio.sleep(0)
        await clerk.ask(sell)

    await asyncio.gather(customer(0), customer(12))
    return await theatre.ask(Theatre.free)


async def test_in_the_usual_order(actor_system):
    assert await seats_left(actor_system, Clerk.sell) == 0


@pytest.mark.simulate(seeds=100)
async def test_in_many_orders(actor_system):
    assert await seats_left(actor_system, Clerk.sell) == 0


@pytest.mark.simulate(seeds=100)
async def test_the_remedy_in_many_orders(actor_system):
    assert await seats_left(actor_system, Clerk.sell_safely) == 0
