"""One actor's ending, failed start or lack of a resource never ends one that is not tied to it."""

import asyncio
import os
import resource
import threading
import time
from contextlib import contextmanager, suppress

import pytest

from exeunt import (
    DynamicSupervisor,
    ExitReason,
    Failure,
    Killed,
    OnProcess,
    Pool,
    StartError,
    Supervisor,
)
from exeunt.events import Event
from tests.placement.cast import Scribe, do, hold_the_gil, wait
from tests.probe import Probe, explode

GRACE = 0.3


@contextmanager
def no_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@contextmanager
def no_threads():
    size = threading.stack_size(2**46)
    try:
        yield
    finally:
        threading.stack_size(size)


@pytest.mark.ray_too
@pytest.mark.only("thread", "process")
@pytest.mark.parametrize("mishap", ["a failed start", "a link to the dead"])
async def test_a_childs_mishap_leaves_no_deadline_for_its_siblings(stage, boom, mishap):
    dead, _ = await stage.probe(placement=None)
    await dead.stop()
    top = await stage.system.spawn(DynamicSupervisor.spec().options(placement=stage.placement))
    sibling = await top.ask(DynamicSupervisor.start_child, Probe.spec())
    start = explode if mishap == "a failed start" else lambda self: self.ctx.link(dead)
    spec = Probe.spec(start=start).options(shutdown_timeout=GRACE, restart="temporary")
    with suppress(StartError):
        await (await top.ask(DynamicSupervisor.start_child, spec)).wait_settled()
    await do(sibling, lambda _: time.sleep(2 * GRACE))  # on a thread, only silence counts
    assert sibling.is_alive and top.is_alive


@pytest.mark.parametrize(
    ("where", "lack"),
    [("thread", no_descriptors), ("thread", no_threads), ("process", no_descriptors)],
)
@pytest.mark.parametrize("cls", [Supervisor, DynamicSupervisor])
@pytest.mark.only()
async def test_a_node_that_cannot_be_had_fails_that_start_alone(stage, events, cls, lack):
    events.expect_panic(OSError, RuntimeError)
    top = await stage.system.spawn(cls.spec())
    sibling = await top.ask(cls.start_child, stage.spec())
    with lack(), pytest.raises(StartError, match="panic in its placement"):
        await top.ask(cls.start_child, stage.spec())
    assert await sibling.ask(Probe.note, 1) == 1
    assert await (await top.ask(cls.start_child, stage.spec())).ask(Probe.note, 2) == 2


@pytest.mark.only("process")
async def test_a_worker_starts_though_the_hosts_folder_is_deleted(stage, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend("")
    (folder := tmp_path / "gone").mkdir()
    monkeypatch.chdir(folder)
    folder.rmdir()
    pool = await stage.system.spawn(Pool.spec(stage.spec(), 1))
    assert await pool.ask(Probe.note, 1) == 1


@pytest.mark.only("thread", "process")
@pytest.mark.parametrize("turn", [do, wait])
async def test_time_spent_waiting_for_a_busy_host_is_not_the_turns(stage, tmp_path, turn):
    def chatter(_):
        begun.touch()
        sink.tell(Probe.note, bytes(2_000_000))
        return asyncio.sleep(0, "done") if turn is wait else "done"

    begun, (sink, _) = tmp_path / "begun", await stage.probe(placement=None)
    ref, _ = await stage.probe(turn_timeout=1, shutdown_timeout=GRACE)
    await ref.ask(Probe.note, "quiet")
    answer = turn(ref, chatter)
    await asyncio.sleep(0)
    while not begun.exists():
        time.sleep(0.01)
    time.sleep(1 + 2 * GRACE)  # the host is blocked, and reads nothing
    assert await answer == "done" and ref.is_alive


@pytest.mark.only("process")
async def test_a_kill_that_ends_a_further_worker_spares_the_one_between(stage):
    async def place_a_child(self):
        spec = Probe.spec(self.log).options(placement=OnProcess(), shutdown_timeout=1)
        return await self.ctx.spawn(spec)

    middle, log = await stage.probe(trap_exit=True)
    child = await wait(middle, place_a_child)
    child.tell(Probe.do, lambda self: self.note("blocking") and hold_the_gil())
    await log.read(1)
    assert await child.kill() == Killed() == await child.wait_settled()
    assert await middle.ask(Probe.note, 1) == 1


@pytest.mark.only("process")
async def test_a_reason_or_an_event_that_cannot_travel_hurts_no_one(stage, caplog):
    class Locked(ExitReason, Event):
        def __init__(self):
            self.lock = threading.Lock()

        def __repr__(self):
            return "Locked()"

    top, _ = await stage.probe(trap_exit=True)
    await do(top, lambda self: setattr(self, "log", []))
    one, other = [await wait(top, lambda self: self.ctx.spawn(Scribe.spec())) for _ in "ab"]
    await do(top, lambda self: self.ctx.system.emit(Locked()))
    await do(top, lambda _: bool(one.stop(Locked())))
    assert await one.wait_exit() == await other.stop(Locked()) == Failure("Locked()")
    assert await do(top, lambda _: os.getpid()) and "could not leave its process" in caplog.text
