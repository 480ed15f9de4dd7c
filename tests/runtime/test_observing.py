"""Rules O1 and O2, snapshots, and the budget that keeps the loop alive."""

import asyncio
import logging
import time
from contextlib import suppress

import pytest

from exeunt import ActorStopped, Failure, Killed, Normal, Supervisor
from exeunt.events import ActorExited, ActorStarted, LoopBlocked
from exeunt.testing import idle
from tests.probe import Boom, Probe, block, child_of, explode, forever, link, probe


async def test_o1_subscribers_are_called_later_in_order_and_cannot_hurt(system, caplog):
    seen = []
    system.subscribe(explode)
    unsubscribe = system.subscribe(seen.append)
    ref, _ = await probe(system)
    await ref.stop()
    await idle()
    assert seen == [ActorStarted(ref), ActorExited(ref, Normal())]
    assert caplog.text.count("A subscriber failed") == 2
    await probe(system, start=lambda self: seen.append("on_start"))
    unsubscribe()
    unsubscribe()
    await idle()
    assert seen[2] == "on_start"
    count = len(seen)
    await probe(system)
    await idle()
    assert len(seen) == count


async def test_o1_a_traceback_is_logged_once_and_arguments_never(system, boom, caplog):
    (ref, _), (peer, _), (clean, _) = [await probe(system) for _ in "abc"]
    await link(peer, ref)
    ref.tell(Probe.crash)
    ref.tell(Probe.note, "hunter2")
    await asyncio.gather(peer.wait_exit(), clean.stop())
    first, second = [record.getMessage() for record in caplog.records]
    assert {record.levelno for record in caplog.records} == {logging.ERROR}
    assert first.startswith("Probe#1 panic in crash(): Boom('boom')\nTraceback")
    assert "in explode" in first and "_runtime" not in first
    assert second.startswith("Probe#2 ended by a link") and "Traceback" not in second
    assert "hunter2" not in caplog.text


async def test_o1_error_text_reaches_the_log_without_terminal_escapes(system, boom, caplog):
    def hostile(self):
        raise Boom("\x1b[2J{}%s")

    ref, _ = await probe(system)
    ref.tell(Probe.do, hostile)
    await ref.wait_exit()
    assert "\x1b" not in caplog.records[0].getMessage() + ref.explain()
    assert r"\x1b[2J{}%s" in ref.explain()


@pytest.mark.real_time
@pytest.mark.parametrize("how", ["ask", "tell", "async"])
async def test_o1_a_turn_that_keeps_the_loop_is_reported(system, events, how):
    async def blocking(self):
        await asyncio.sleep(0)
        time.sleep(0.15)

    ref, _ = await probe(system)
    if how == "ask":
        await ref.ask(Probe.do, lambda self: time.sleep(0.15))
    else:
        ref.tell(
            *(
                (Probe.wait, blocking)
                if how == "async"
                else (Probe.do, lambda self: time.sleep(0.15))
            )
        )
    event = await events.wait_for(LoopBlocked, lambda event: event.seconds >= 0.14)
    assert (event.ref, event.turn) == (ref, "wait" if how == "async" else "do")


async def test_o2_explain_goes_back_to_the_root(system, events):
    class Db(Probe):
        def query(self):
            raise OSError("disk")

    events.expect_panic(OSError)
    children = [Probe.spec(stop=forever).options(name="api"), Db.spec().options(name="db")]
    app = await system.spawn(Supervisor.spec(*children).options(name="app"))
    api = system.whereis("api", Probe)
    for _ in range(4):
        system.whereis("db", Db).tell(Db.query)
        await idle()
    await app.wait_exit()
    assert api.explain() == (
        "api#2 killed ← app#1 gave up waiting after 5 s ← 4 restarts in 5 s "
        "← db#6 panic in query(): OSError('disk')"
    )


async def test_o2_a_claimed_reason_reads_differently_from_a_real_one(system):
    real, claimed, signalled = [(await probe(system))[0] for _ in "abc"]
    real.kill()
    claimed.stop(Killed())
    signalled.exit(Killed())
    await idle()
    assert [ref.explain() for ref in (real, claimed, signalled)] == [
        "Probe#1 killed ← kill() from outside",
        "Probe#2 stopped with Killed() ← stop() from outside",
        "Probe#3 ended by a signal, with Killed() ← exit(Killed()) from outside",
    ]


async def test_o2_a_panic_over_a_failed_request_leads_to_the_other_actor(system, events):
    events.expect_panic(Boom, ActorStopped)
    (caller, _), (callee, _) = await probe(system), await probe(system)
    caller.tell(Probe.wait, lambda self: callee.ask(Probe.crash))
    await caller.wait_exit()
    assert caller.explain() == (
        "Probe#1 panic in wait(): ActorStopped ← Probe#2 panic in crash(): Boom('boom')"
    )


async def test_a_snapshot_is_the_tree(system):
    parent, _ = await probe(system, name="parent")
    child, _ = await child_of(parent)
    gate = await block(child)
    child.tell(Probe.note, 1)
    await probe(system)
    assert str(system.snapshot()).splitlines() == [
        "parent#1  running",
        "  Probe#2  running, in wait(), 1 queued",
        "Probe#3  running",
    ]
    assert system.snapshot()[1].parent == parent
    assert child.explain() == "Probe#2 has been in wait() for 0 s"
    gate.set()


async def spin_by_telling(ref, method):
    def again(self):
        ref.tell(method, again)
        return _nothing() if method is Probe.wait else None

    ref.tell(method, again)


async def _nothing():
    pass


async def spin_by_asking(ref):
    while True:
        with suppress(ActorStopped):
            await ref.ask(Probe.note, Failure)


async def spin_by_sending(ref):
    while True:
        await ref.send(Probe.do, id)


@pytest.mark.real_time
@pytest.mark.parametrize("how", ["plain", "async", "ask", "ask the dead", "send", "wait_exit"])
async def test_no_kind_of_busy_loop_starves_timers(system, how):
    async def spin_by_waiting():
        while True:
            await ref.wait_exit()

    ref, _ = await probe(system)
    if how in ("ask the dead", "wait_exit"):
        await ref.stop()
    spinners = {
        "plain": lambda: spin_by_telling(ref, Probe.do),
        "async": lambda: spin_by_telling(ref, Probe.wait),
        "send": lambda: spin_by_sending(ref),
        "wait_exit": spin_by_waiting,
    }
    task = asyncio.create_task(spinners.get(how, lambda: spin_by_asking(ref))())
    other, _ = await probe(system)
    assert await other.ask(Probe.wait, lambda self: asyncio.sleep(0.02, "woke")) == "woke"
    task.cancel()
    await asyncio.gather(task, ref.stop(), return_exceptions=True)
