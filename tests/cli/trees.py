"""Targets for `exeunt run`. They print when they are ready for a signal."""

import asyncio
import threading
from contextlib import suppress

from exeunt import Actor, Supervisor


def say(line):
    print(line, flush=True)


class Service(Actor):
    def __init__(self, name, manner="polite"):
        self.name, self.manner = name, manner

    def on_start(self):
        self.ctx.on_release(lambda: say(f"released {self.name}"))
        if self.manner == "stillborn":
            raise OSError("no port")
        self.ctx.tell_after(0, self._work)

    async def _work(self):
        if self.manner == "crash":
            raise OSError("disk full")
        if self.manner == "done":
            self.ctx.stop()
        if self.manner == "leaky":
            threading.Thread(target=threading.Event().wait, name="leak", daemon=False).start()
        say(f"ready {self.name}")
        while self.manner == "deaf":
            with suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
        while self.manner == "spin":
            pass

    async def on_stop(self, reason):
        say(f"stopping {self.name}")
        if self.manner == "slow":
            await asyncio.Event().wait()


def tree(manner="polite", timeout="3600"):
    last = Service.spec("b", manner).options(name="b", shutdown_timeout=float(timeout))
    return Supervisor.spec(Service.spec("a").options(name="a"), last, period=3600).options(
        name="app"
    )


def echo(*arguments):
    say(arguments)
    return done


done = Service.spec("only", "done")
slow = Service.spec("only", "slow").options(shutdown_timeout=0.1)
number = 7
