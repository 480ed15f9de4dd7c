"""A room that monitors its members, and so notices however they leave."""

import asyncio

from exeunt import Actor, Down, Monitor, Ref, System


class Member(Actor):
    def __init__(self, name: str, room: "Ref[Room]") -> None:
        self.name, self.room = name, room

    async def on_start(self) -> None:
        await self.room.ask(Room.join, self.name, self.ctx.ref)

    def hear(self, line: str) -> None:
        print(f"{self.name} hears: {line}")


class Room(Actor):
    def __init__(self) -> None:
        self.members: dict[Monitor, tuple[str, Ref[Member]]] = {}

    def join(self, name: str, member: Ref[Member]) -> None:
        self.members[self.ctx.monitor(member)] = (name, member)

    def say(self, line: str) -> None:
        for _, member in self.members.values():
            member.tell(Member.hear, line)

    def on_down(self, notice: Down) -> None:
        name, _ = self.members.pop(notice.monitor)
        self.say(f"{name} has left: {notice.reason}")


async def main() -> None:
    async with System() as system:
        room = await system.spawn(Room.spec())
        red, green, _ = [await system.spawn(Member.spec(n, room)) for n in ("red", "green", "blue")]
        await room.ask(Room.say, "welcome")
        await red.drain()
        await green.kill()
        await room.ask(Room.say, "goodbye")


if __name__ == "__main__":
    asyncio.run(main())
