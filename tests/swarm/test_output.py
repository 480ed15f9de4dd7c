"""However fast an agent emits, only so much is under way, and the task has the end of it."""

import asyncio
import threading

import pytest

from exeunt import OnProcess, OnThread
from exeunt.swarm import Agent, Command, Swarm, _output
from exeunt.swarm._coordinator import Coordinator
from exeunt.testing import idle
from tests.probe import forever
from tests.store.stores import until
from tests.swarm.crew import Shelf, shelved, started

LINES = 20_000


class GatedShelf(Shelf):
    """While `gate` is clear a write waits, and so does the coordinator."""

    def __init__(self):
        super().__init__()
        self.gate, self.waiting = asyncio.Event(), asyncio.Event()
        self.gate.set()

    async def write(self, put, delete):
        self.waiting.set()
        await self.gate.wait()
        await super().write(put, delete)

    async def hold(self, swarm, id):
        self.gate.clear()
        self.waiting.clear()
        sending = asyncio.create_task(swarm.send(id, "hello"))
        await self.waiting.wait()
        return sending


@pytest.fixture
def sizes(monkeypatch):
    """Those of the texts that have reached the coordinator."""

    def emitted(self, id, attempt, text, answer):
        sizes.append(len(text))
        real(self, id, attempt, text, answer)

    sizes, real = [], Coordinator.emitted
    monkeypatch.setattr(Coordinator, "emitted", emitted)
    return sizes


@pytest.mark.real_time
@pytest.mark.parametrize("placement", [None, OnThread(), OnProcess()], ids=str)
@pytest.mark.parametrize("kind", ["coroutine", "blocking"])
async def test_a_flood_is_not_queued_while_the_store_is_slow(
    system, sizes, tmp_path, kind, placement
):
    def flood(work):
        for number in range(LINES):
            work.emit(f"{number:999}\n")
        (tmp_path / "done").touch()

    async def coroutine(work):
        (tmp_path / "begun").touch()
        while not (tmp_path / "go").exists():
            await asyncio.sleep(0.01)
        flood(work)

    def blocking(work):
        (tmp_path / "begun").touch()
        while not (tmp_path / "go").exists():
            threading.Event().wait(0.01)
        flood(work)

    agent = Agent({"coroutine": coroutine, "blocking": blocking}[kind], placement=placement)
    async with shelved(system, {"it": agent}, shelf := GatedShelf()) as swarm:
        id = await started(swarm, "it")
        await until((tmp_path / "begun").exists)
        sending = await shelf.hold(swarm, id)
        (tmp_path / "go").touch()
        await until((tmp_path / "done").exists)
        shelf.gate.set()
        await sending
        [task] = await swarm.collect("team")
    assert task.truncated and task.output.split() == list(map(str, range(LINES - 250, LINES)))
    assert sum(sizes) < 5_000_000


async def test_what_was_held_back_arrives_while_the_agent_waits(system, sizes):
    async def agent(work):
        for _ in range(LINES):
            work.emit("x")
        await forever()

    async with Swarm(system, {"it": agent}) as swarm:
        task = await swarm.status(await started(swarm, "it"))
        assert (task.output, task.truncated) == ("x" * LINES, False) and len(sizes) < LINES / 5


@pytest.mark.real_time
async def test_a_command_waits_for_the_swarm_and_can_still_be_stopped(system, monkeypatch):
    async def wait_for_room(self):
        outputs.append(self)
        await real(self)

    outputs, real = [], _output.Output.wait_for_room
    monkeypatch.setattr(_output.Output, "wait_for_room", wait_for_room)
    script = "trap 'yes | head -c 3000000; echo bye; exit' TERM; yes"
    agents = {"it": Command(["sh", "-c", script], shutdown_timeout=60)}
    async with shelved(system, agents, shelf := GatedShelf()) as swarm:
        id = await started(swarm, "it")
        await until(lambda: outputs)
        sending = await shelf.hold(swarm, id)
        await until(lambda: outputs[0]._awaited)
        await idle()
        reads = len(outputs)
        await asyncio.sleep(0.1)  # in which it would have read more
        stood_still = len(outputs) == reads
        shelf.gate.set()
        await sending
        task = await swarm.cancel(id, timeout=None)
    assert stood_still and task.truncated and task.output.endswith("y\nbye\n")


@pytest.mark.real_time
async def test_a_command_that_fails_is_quoted_from_its_output_if_it_has_no_other(system):
    scripts = {"out": "echo no credit; echo >&2; exit 1", "both": "echo a; echo b >&2; exit 1"}
    async with Swarm(system, {k: Command(["sh", "-c", v]) for k, v in scripts.items()}) as swarm:
        for name in scripts:
            await started(swarm, name)
        errors = [task.error for task in await swarm.collect("team")]
    assert errors == [f"CommandFailed: It exited with status 1. {x}" for x in ("no credit", "b")]
