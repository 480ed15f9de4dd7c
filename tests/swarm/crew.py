"""Agents that write down when they act, and a store whose writes a test can hold or fail."""

import asyncio
from collections import defaultdict

from exeunt.store import StoreError
from exeunt.swarm import Retryable, Swarm, _swarm
from exeunt.testing import idle
from tests.probe import forever, resist


class Crew:
    def __init__(self):
        self.log = []
        self.works = {}
        self.gates = defaultdict(asyncio.Event)
        self.agents = {name: self._agent(name) for name in ("a", "b", "deaf", "slow", "flaky")}

    def _agent(self, name):
        async def agent(work):
            self.works[name] = work
            self.log.append(f"+{name} {work.task}")
            work.emit(f"from {name}")
            try:
                return await getattr(self, f"_{name}", self._plain)(work)
            finally:
                self.log.append(f"-{name} {work.task}")

        return agent

    async def _plain(self, work):
        await self.gates[work.task].wait()
        return f"did {work.task}"

    async def _deaf(self, work):
        await resist(self.gates["deaf"])
        return "late"

    async def _slow(self, work):
        """It takes a second to stop."""
        try:
            await forever()
        finally:
            await asyncio.sleep(0.999)

    async def _flaky(self, work):
        await resist(self.gates["flaky"])
        raise Retryable("again")

    async def open(self, gate):
        self.gates[gate].set()
        await idle()


class Shelf:
    """Stands in for a store in virtual time. A write fails if `fails` says so of its items."""

    def __init__(self):
        self.kept = {}
        self.fails = lambda items: False

    def __call__(self, url):
        return self

    def stream(self, *names):
        return self

    async def __aenter__(self):
        pass

    async def __aexit__(self, *error):
        pass

    async def claim(self):
        pass

    async def items(self):
        return self.kept

    async def write(self, put, delete):
        await asyncio.sleep(0)
        if self.fails(list(put.values())):
            raise StoreError("The disk is full.")
        self.kept = {key: item for key, item in self.kept.items() if key not in delete} | put


def shelved(system, agents, shelf, **options):
    real, _swarm.Store = _swarm.Store, shelf
    try:
        return Swarm(system, agents, store="sqlite:///unused", **options)
    finally:
        _swarm.Store = real


async def started(swarm, agent, text="t"):
    task = await swarm.spawn("team", agent, text)
    await idle()
    return task.id


async def statuses(swarm):
    await idle()
    return [f"{task.agent} {task.status}" for task in await swarm.collect("team", timeout=0)]
