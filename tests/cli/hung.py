"""A service with something wrong on each kind of node."""

import asyncio
import threading

from exeunt import Actor, OnProcess, OnThread, Supervisor

MARKUP = "[bold]it[/wrong]"
NASTY = "[bold]\x1b[2J\n"


class Worker(Actor):
    ask_timeout = None

    def block(self):
        threading.Event().wait()  # here

    async def call(self, name):
        reply = self.ctx.system.address(name, Worker).ask(Worker.block)
        await asyncio.gather(asyncio.wait_for(reply, 1000))

    async def wait(self):
        await asyncio.Event().wait()

    def query(self):
        raise OSError(NASTY)

    def hello(self, gate=None):
        return gate and gate.wait()


def named(name, placement=None):
    return Worker.spec().options(name=name, placement=placement, shutdown_timeout=0.1)


def tree():
    far = Supervisor.spec(named("db"), named("waiter"), named("deep", OnProcess()))
    return Supervisor.spec(
        named("api"),
        named("slow", OnThread()),
        far.options(name="far", placement=OnProcess()),
        named(MARKUP),
    ).options(name="app")
