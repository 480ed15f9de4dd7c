"""What is special to a thread: handlers may block, and nothing can stop one that does."""

import threading
from collections import deque

import pytest

from exeunt import ActorStuck, Deadlock, Failure, Killed, OnThread, Supervisor
from exeunt.events import LoopBlocked, Stuck
from tests.placement.cast import do, wait
from tests.probe import Probe

pytestmark = pytest.mark.only("thread")


class Blocker:
    def __init__(self):
        self.begun, self.free = threading.Event(), threading.Event()

    def __call__(self, _=None):
        self.begun.set()
        self.free.wait()


@pytest.fixture
def blocker():
    yield (blocker := Blocker())
    blocker.free.set()


async def test_a_handler_may_block_on_another_node(stage, events, blocker):
    home, _ = await stage.probe(placement=None)
    ref, _ = await stage.probe()
    assert await do(ref, lambda _: home.ask(Probe.note, 1).result()) == 1
    blocked = do(ref, lambda _: blocker.free.wait(0.2))
    assert await home.ask(Probe.note, 2) == 2
    await blocked
    assert ref not in [event.ref for event in events.of(LoopBlocked)]


async def test_it_may_not_block_on_its_own_node(stage, events):
    events.expect_panic(Deadlock)
    ref, _ = await stage.probe()
    ref.tell(Probe.do, lambda self: self.ctx.ref.ask(Probe.note, 1).result())
    assert (await ref.wait_exit()).type_name == "Deadlock"


async def test_a_blocked_thread_is_stuck_until_it_goes_on(stage, events, blocker):
    ref, log = await stage.probe(shutdown_timeout=0.1)
    running, queued = do(ref, blocker), ref.ask(Probe.note, "queued")
    blocker.begun.wait()
    for reply in (ref.kill(), running, queued, ref.wait_settled()):
        with pytest.raises(ActorStuck):
            await reply
    stuck = await events.wait_for(Stuck)
    assert (stuck.ref, stuck.what) == (ref, "do()") and "self.free.wait()" in stuck.stack
    with pytest.raises(ActorStuck):
        await ref.ask(Probe.note, "late")
    blocker.free.set()
    assert await ref.wait_settled() == Killed() and await log.read() == []


async def test_a_blocked_thread_is_never_replaced(stage, blocker):
    starts = []
    spec = Probe.spec(start=starts.append)
    options = {"placement": OnThread(), "turn_timeout": 0.1, "shutdown_timeout": 0.1}
    supervisor = await stage.system.spawn(Supervisor.spec(spec.options(name="it", **options)))
    ref = stage.system.whereis("it", Probe)
    ref.tell(Probe.do, blocker)
    assert await supervisor.wait_exit() == Failure("stuck") and len(starts) == 1
    blocker.free.set()
    assert await ref.wait_settled() == Killed()


async def test_a_reply_does_not_overtake_what_was_sent_before_it(stage):
    def chatter(_):
        for n in range(5000):
            home.tell(Probe.note, n)

    home, _ = await stage.probe(placement=None)
    await do(home, lambda self: setattr(self, "log", []))
    ref, _ = await stage.probe()
    for count in (5000, 10_000):
        reply = do(ref, chatter)
        if count == 5000:
            reply.result()  # so it is there before it is awaited
        await reply
        assert await do(home, lambda self: len(self.log)) == count


async def test_a_blocked_child_does_not_hang_its_placed_supervisors_shutdown(stage, blocker):
    child = Probe.spec().options(name="child", shutdown_timeout=0.1)
    placed = Supervisor.spec(child).options(id="placed", placement=stage.placement)
    top = await stage.system.spawn(Supervisor.spec(placed))
    ref = stage.system.whereis("child", Probe)
    ref.tell(Probe.do, blocker)
    blocker.begun.wait()
    await top.ask(Supervisor.terminate_child, "placed")
    with pytest.raises(ActorStuck, match="child#"):
        await ref.ask(Probe.note, 1)
    blocker.free.set()
    await ref.wait_settled()


async def test_an_async_release_that_blocks_is_stuck(stage, events, blocker):
    events.expect_panic(TimeoutError)

    async def release():
        blocker()

    ref, _ = await stage.probe(lambda self: self.ctx.on_release(release), shutdown_timeout=0.1)
    with pytest.raises(ActorStuck):
        await ref.stop()
    blocker.free.set()
    await ref.wait_settled()


async def test_dropping_the_oldest_costs_no_more_behind_a_neighbours_backlog(
    stage, blocker, monkeypatch
):
    class Inbox(deque):
        def remove(self, entry):
            looked_at.append(self.index(entry))
            super().remove(entry)

    looked_at = []
    monkeypatch.setattr("exeunt._runtime.kernel.deque", Inbox)
    neighbour, _ = await stage.probe()
    spec = Probe.spec(log := []).options(mailbox=1, overflow="drop_oldest")
    ref = await wait(neighbour, lambda self: self.ctx.spawn(spec))
    neighbour.tell(Probe.do, blocker)
    blocker.begun.wait()
    assert type(ref._target.node.inbox) is Inbox
    for target in (ref, neighbour, ref):
        for number in range(500):
            target.tell(Probe.note, number)
    blocker.free.set()
    await ref.drain()
    assert log[-2] == 499 and len(log) <= 3 and max(looked_at) < 100
