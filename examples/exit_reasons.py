"""Every exit reason, and how an actor comes by it."""

import asyncio
import logging
from typing import Any

from exeunt import Actor, Failure, Kill, NoConnection, Ref, Shutdown, System


class Player(Actor):
    def trip(self) -> None:
        raise ValueError("missed a cue")

    def follow(self, other: Ref[Any]) -> None:
        self.ctx.link(other)


async def main() -> None:
    async with System() as system:
        cast = [await system.spawn(Player.spec()) for _ in range(8)]
        await cast[0].stop()
        cast[1].exit(Shutdown("curtain"))
        cast[2].tell(Player.trip)
        cast[3].stop(Failure("lost voice"))
        cast[4].stop(Kill())  # an orderly stop, whose reason happens to be Kill()
        cast[5].kill()  # a real kill
        cast[6].tell(Player.follow, cast[0])  # a link that comes too late
        cast[7].exit(NoConnection())  # any reason can be claimed, and explain() shows that it was
        for player in cast:
            print(f"{await player.wait_exit()!r:36}{player.explain()}")


if __name__ == "__main__":
    logging.disable()
    asyncio.run(main())
