"""Pykka's threading actors, with plain messages, which are faster than its proxies."""

import threading
from collections.abc import AsyncIterator
from typing import Any

import pykka

from bench.contenders import RING_SIZE


class Counter(pykka.ThreadingActor):
    count = 0

    def on_receive(self, message: int) -> int:
        self.count += message
        return self.count


class Relay(pykka.ThreadingActor):
    def on_receive(self, message: Any) -> None:
        if isinstance(message, tuple):
            self.successor, self.done = message
        elif message:
            self.successor.tell(message - 1)
        else:
            self.done.set()


async def ask_plain(n: int) -> AsyncIterator[None]:
    counter = Counter.start()
    yield
    for _ in range(n):
        total = counter.ask(1, timeout=5)
    yield
    assert total == n
    counter.stop()


async def tell(n: int) -> AsyncIterator[None]:
    counter = Counter.start()
    yield
    for _ in range(n):
        counter.tell(1)
    assert counter.ask(0) == n
    yield
    counter.stop()


async def ring(n: int) -> AsyncIterator[None]:
    done = threading.Event()
    relays = [Relay.start() for _ in range(RING_SIZE)]
    for index, relay in enumerate(relays):
        relay.ask((relays[index - 1], done))
    yield
    relays[0].tell(n)
    done.wait()
    yield
    pykka.ActorRegistry.stop_all()


async def spawn(n: int) -> AsyncIterator[None]:
    yield
    for _ in range(n):
        counter = Counter.start()
        assert counter.ask(1, timeout=5) == 1
        counter.stop()
    yield
