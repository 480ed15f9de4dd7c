"""A room with a stream for each subscriber, so that it notices however they leave."""

import asyncio
from collections.abc import AsyncIterator

from exeunt import Actor, Ref, System, concurrent, raises

BACKLOG = 1000  # lines that a subscriber may fall behind by


class TooSlow(Exception):
    pass


class Room(Actor):
    def __init__(self) -> None:
        self.inboxes: set[asyncio.Queue[str]] = set()

    def say(self, line: str) -> None:
        for inbox in self.inboxes:
            if not inbox.full():
                inbox.put_nowait(line)

    @concurrent  # so that `say` and other subscriptions run beside it
    @raises(TooSlow)
    async def subscribe(self, name: str) -> AsyncIterator[str]:
        self.inboxes.add(inbox := asyncio.Queue[str](BACKLOG))
        try:
            yield f"welcome, {name}"
            while not inbox.full():
                yield await inbox.get()
            raise TooSlow(f"{name} has missed lines")
        finally:  # the subscriber has closed the stream, been cancelled, or ended
            self.inboxes.remove(inbox)
            self.say(f"{name} has left")


class Member(Actor):
    def __init__(self, name: str, room: Ref[Room]) -> None:
        self.name, self.room = name, room.with_timeout(None)  # a room may be quiet for long

    async def on_start(self) -> None:
        lines = self.room.stream(Room.subscribe, self.name)
        self.hear(await anext(lines))
        self.ctx.listen(lines, self.hear)

    def hear(self, line: str) -> None:
        print(f"{self.name} hears: {line}")


async def main() -> None:
    async with System() as system:
        room = await system.spawn(Room.spec())
        red, green = [await system.spawn(Member.spec(name, room)) for name in ("red", "green")]
        async with room.stream(Room.subscribe, "blue") as lines:
            for action in (red.stop, green.kill, lambda: room.ask(Room.say, "goodbye")):
                print("blue hears:", await anext(lines))
                await action()
            print("blue hears:", await anext(lines))


if __name__ == "__main__":
    asyncio.run(main())
