"""Rule X4."""

import asyncio
import threading
from contextlib import suppress

import pytest

from exeunt import ActorStuck, Exit, Killed, Normal, ShutdownIncomplete
from exeunt.events import Stuck
from exeunt.testing import idle
from tests.probe import Probe, block, child_of, forever, link, now, probe, resist, stopped


async def test_a_swallowed_cancellation_is_repeated_after_each_fifth_of_the_grace(system):
    async def swallow_three(gate):
        for _ in range(3):
            with suppress(asyncio.CancelledError):
                await gate.wait()
            log.append(now())
        await gate.wait()

    ref, log = await probe(system, shutdown_timeout=10)
    await block(ref, swallow_three)
    ref.kill()
    assert (await ref.wait_settled(), log, now()) == (Killed(), [0, 2, 4], 6)


async def test_a_turn_that_swallows_its_cancellation_and_returns_is_still_killed(system):
    async def swallow(self):
        with suppress(asyncio.CancelledError):
            await forever()
        return "survived"

    ref, log = await probe(system)
    reply = ref.ask(Probe.wait, swallow)
    ref.tell(Probe.note, "next")
    await idle()
    ref.kill()
    assert ((await stopped(reply)).reason, log) == (Killed(), [])


async def test_a_stuck_turn_is_published_after_the_grace_but_settles_only_when_it_ends(
    system, events
):
    gate, released = asyncio.Event(), []
    ref, _ = await probe(system, lambda self: self.ctx.on_release(lambda: released.append(now())))
    peer, log = await probe(system, trap_exit=True)
    await link(peer, ref)
    request = ref.with_timeout(None).ask(Probe.wait, lambda self: resist(gate))
    await idle()
    assert (await ref.kill(), released) == (Killed(), [5])
    assert (await stopped(request)).may_have_run
    stuck = await events.wait_for(Stuck)
    assert (stuck.ref, stuck.what) == (ref, "wait()") and "in resist" in stuck.stack
    for _ in range(2):
        with pytest.raises(ActorStuck, match=r"Probe#1 is stuck in wait\(\)"):
            await ref.wait_settled()
    assert log == [Exit(ref, Killed())] and system.snapshot()[0].state == "stuck"
    gate.set()
    assert await ref.wait_settled() == Killed()
    assert len(events.of(Stuck)) == 1


async def test_a_stuck_job_holds_up_the_releases_only_for_the_grace(system, events):
    def own(self):
        self.ctx.start_job(resist(gate))
        self.ctx.on_release(lambda: self.log.append(now()))

    gate = asyncio.Event()
    ref, log = await probe(system, own, shutdown_timeout=2)
    await idle()
    ref.stop()
    with pytest.raises(ActorStuck, match="the job resist"):
        await ref.wait_settled()
    assert (now(), log[1], ref.exit_reason) == (2, 2, Normal())
    gate.set()
    await ref.wait_settled()


@pytest.mark.parametrize("resists", [False, True])
async def test_a_slow_release_is_cut_off_and_the_rest_still_run(system, events, resists):
    def own(self):
        self.ctx.on_release(lambda: self.log.append("next"))
        self.ctx.on_release(lambda: resist(gate) if resists else gate.wait())

    events.expect_panic(TimeoutError)
    gate = asyncio.Event()
    ref, log = await probe(system, own)
    assert (await ref.stop(), log[1:], now()) == (Normal(), ["next"], 6 if resists else 5)
    assert ref.cleanup_failure.type_name == "TimeoutError"
    await idle()
    assert len(events.of(Stuck)) == resists
    gate.set()
    await ref.wait_settled()


@pytest.mark.real_time
async def test_a_thread_that_outlasts_the_release_is_stuck(system, events):
    gate = threading.Event()
    ref, _ = await probe(
        system, lambda self: [self.ctx.run_in_thread(gate.wait)], shutdown_timeout=0.05
    )
    assert await ref.kill() == Killed()
    with pytest.raises(ActorStuck, match="the thread wait"):
        await ref.wait_settled()
    assert "threading.py" in (await events.wait_for(Stuck)).stack
    gate.set()
    while system.snapshot():
        with suppress(ActorStuck):
            await ref.wait_settled()


async def test_an_ancestor_is_stuck_while_a_descendant_is(system):
    top, _ = await probe(system)
    middle, _ = await child_of(top)
    bottom, _ = await child_of(middle)
    gate = await block(bottom, resist)
    top.stop()
    with pytest.raises(ActorStuck, match="Probe#1 has not settled, because Probe#3 is stuck"):
        await top.wait_settled()
    assert now() == 10
    gate.set()
    assert await top.wait_settled() == Normal()


async def test_waiting_for_children_has_no_clock_of_its_own(system, events):
    parent, _ = await probe(system, shutdown_timeout=1)
    await child_of(parent, stop=lambda self: asyncio.sleep(3600), shutdown_timeout=None)
    parent.stop()
    assert (await parent.wait_settled(), now(), events.of(Stuck)) == (Normal(), 3600, [])


async def test_a_start_that_is_stuck_fails_its_spawn(system):
    gate = asyncio.Event()
    with pytest.raises(ActorStuck, match="on_start"):
        await probe(system, lambda self: resist(gate), start_timeout=1)
    assert now() == 6
    gate.set()


async def test_a_shutdown_goes_on_past_a_stuck_actor_and_names_it(system):
    (older, _), (ref, _) = await probe(system), await probe(system, name="mule")
    gate = await block(ref, resist)
    with pytest.raises(ShutdownIncomplete, match=r"mule#2 is stuck in wait\(\)") as caught:
        await system.shutdown()
    assert (caught.value.stuck, older.is_alive, now()) == ((ref,), False, 10)
    gate.set()
    assert await system.shutdown() is None


async def test_an_infinite_timeout_is_none(system):
    ref, _ = await probe(system, shutdown_timeout=float("inf"))
    gate = await block(ref, resist)
    assert (await ref.kill(), now()) == (Killed(), 5)
    gate.set()
