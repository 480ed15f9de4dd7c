"""All of it at once: an MCP server whose sessions give work to a swarm, tracked by a durable chart.

    python examples/service.py FOLDER [PORT]

Each job is an instance of the chart. Its service hands the work to the swarm, and is run again if
that fails or the server crashes. Look inside with `exeunt top PID`.
"""

import secrets
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import uvicorn
from mcp.server import MCPServer

from exeunt import Actor, Deferred, System
from exeunt.charts import Machine, Step
from exeunt.durable import Durable
from exeunt.mcp import Host
from exeunt.swarm import Command, Swarm, Work

JOB = {
    "id": "job",
    "context": {"text": "", "answer": None},
    "initial": "working",
    "states": {
        "working": {
            "invoke": {
                "src": "delegate",
                "onDone": {"target": "done", "actions": "keep"},
                "onError": "resting",
            }
        },
        "resting": {"after": {"50": "working"}},
        "done": {"type": "final"},
    },
}


async def reader(work: Work) -> None:
    work.emit(f"{len(work.task.split())} words")
    await work.handoff("shouter")


AGENTS = {"reader": reader, "shouter": Command(["awk", "NR == 1 { print toupper($0) }"])}


class Service:
    swarm: Swarm
    jobs: Durable

    def __init__(self, folder: Path) -> None:
        self.system = System(inspect=True)
        self.url = f"sqlite:///{folder / 'jobs.db'}"
        self.machine = Machine(
            JOB,
            services={"delegate": self.delegate},
            reducers={"keep": lambda step: step.context | {"answer": step.event.payload}},
        )

    async def delegate(self, step: Step) -> str:
        team = secrets.token_hex(8)
        await self.swarm.spawn(team, "reader", step.context["text"])
        last = (await self.swarm.collect(team))[-1]
        if last.status != "done":
            raise RuntimeError(last.error)
        return last.result.strip()

    async def see_through(self, id: str, text: str = "") -> str:
        job = await self.jobs.open(id, context={"text": text, "answer": None})
        try:
            await job.wait_for()
            return job.context["answer"]
        finally:
            job.close()

    @asynccontextmanager
    async def lifespan(self, server: MCPServer) -> AsyncIterator[None]:
        async with (
            self.system,
            Swarm(self.system, AGENTS, max_history=200) as self.swarm,
            Durable(self.system, self.machine, self.url) as self.jobs,
        ):
            yield


class Desk(Actor):
    """One client's session. When it ends its jobs are closed, and can be resumed by their ids."""

    ask_timeout = 60

    def __init__(self, service: Service) -> None:
        self.service = service

    def do(self, id: str, text: str) -> Deferred[str]:
        async def work() -> None:
            try:
                answer.reply(await self.service.see_through(id, text))
            except Exception as error:
                answer.fail(error)

        answer = self.ctx.defer()
        self.ctx.start_job(work())
        return answer


def make_host(service: Service) -> Host[Desk]:
    server = MCPServer("jobs", lifespan=service.lifespan, log_level="WARNING")
    host = Host(server, Desk.spec(service), system=service.system, idle=60)

    @server.tool()
    async def open_desk() -> str:
        """For a client with no session: a handle to pass to do_job."""
        return await host.open()

    @server.tool()
    async def do_job(id: str, text: str, desk: str | None = None) -> str:
        """Do a job, and wait for it. Repeating an id resumes that job, or gives its answer."""
        return await (host.get(desk) if desk else host.current()).ask(Desk.do, id, text)

    return host


if __name__ == "__main__":
    folder, port = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 8000
    uvicorn.run(make_host(Service(folder)).app, host="127.0.0.1", port=port)
