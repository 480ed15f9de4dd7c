"""python -m tests.entities.storm URL LOG NAME: a process that hosts accounts and keeps them busy.

It writes a line to LOG for each request that is acknowledged.
"""

import asyncio
import itertools
import json
import logging
import os
import random
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field

from exeunt import ActorStopped, AskTimeout, System
from exeunt.entities import Entities, Entity
from exeunt.store import StoreError

ACCOUNTS = 100


@dataclass
class Book:
    # What happened, to which sender's request of which number, and in which activation.
    entries: list[tuple[str, str, int, str]] = field(default_factory=list)


class Account(Entity[Book]):
    def __init__(self, peers):
        self._peers, self._life = peers, os.urandom(4).hex()

    def note(self, what: str, sender: str, number: int) -> int:
        self.state.entries.append((what, sender, number, self._life))
        return len(self.state.entries) - 1

    async def transfer(self, sender: str, number: int, to: str) -> int:
        self._peers[0].get(to).send(Account.note, "credit", sender, number)
        await asyncio.sleep(0.005)
        return self.note("transfer", sender, number)

    def set_alarm(self, sender: str, number: int) -> int:
        self.remind(f"{sender} {number}", 0.3, Account.note, "rang", sender, number)
        return self.note("alarm", sender, number)

    async def recite(self, sender: str, number: int) -> AsyncIterator[int]:
        place = self.note("stream", sender, number)
        for _ in range(3):
            yield await asyncio.sleep(0.002, place)


def open_accounts(system, url, **settings):
    peers = []
    peers.append(Entities(system, Account.spec(peers), url, **settings))
    return peers[0]


async def request(account, what, sender, number):
    """Returns where in the book it was entered, if that is known."""
    if what == "send":
        return await account.send(Account.note, what, sender, number)
    if what == "stream":
        [place] = {one async for one in account.stream(Account.recite, sender, number)}
        return place
    if what == "transfer":
        return await account.ask(Account.transfer, sender, number, str(number % ACCOUNTS))
    if what == "alarm":
        return await account.ask(Account.set_alarm, sender, number)
    for _ in range(3 * (what == "keyed")):
        with suppress(ActorStopped, AskTimeout, StoreError):
            return await account.ask(Account.note, what, sender, number)
    return await account.ask(Account.note, what, sender, number)


async def drive(accounts, log, sender):
    async def one(id, what, number):
        account = accounts.get(id).with_timeout(chance.choice([0.05, 2, 15]))
        account = account.with_key(f"{sender} {number}") if what == "keyed" else account
        try:
            place = await request(account, what, sender, number)
        except (ActorStopped, AskTimeout, StoreError):
            await asyncio.sleep(0.05)
        else:
            os.write(log, f"{json.dumps([id, what, sender, number, place])}\n".encode())

    chance, numbers = random.Random(sender), itertools.count()
    while True:
        id = str(chance.randrange(ACCOUNTS))
        burst = chance.choices(
            ["ask", "send", "transfer", "alarm", "stream"], k=chance.randint(1, 4)
        )
        await asyncio.gather(*(one(id, what, next(numbers)) for what in burst))
        await one(id, "keyed", next(numbers))
        await asyncio.sleep(0.02)


async def main(url, path, name):
    log = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    async with System() as system:
        while True:
            with suppress(StoreError):
                async with open_accounts(system, url, idle=0.3, limit=15) as accounts:
                    await asyncio.gather(*(drive(accounts, log, f"{name}.{n}") for n in range(4)))
            await asyncio.sleep(0.1)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    asyncio.run(main(*sys.argv[1:]))
