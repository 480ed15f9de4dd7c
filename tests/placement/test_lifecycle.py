"""Messages, requests and exits, which are the same on every placement."""

import asyncio
import logging
import os
from contextlib import suppress

import pytest

from exeunt import (
    ActorStopped,
    AskTimeout,
    Deadlock,
    Failure,
    Killed,
    NameTaken,
    NoProc,
    Normal,
    Panic,
    Shutdown,
    StartError,
    System,
)
from exeunt.events import ActorExited, ActorStarted, DeadLetter
from tests.placement.cast import TENANT, Stage, do, hold, wait, whereabouts
from tests.probe import Boom, Declared, Probe, explode, forever, stopped

BOOM = Panic(Boom("boom"))


def own_a_resource(self):
    self.ctx.on_release(lambda: self.log.append("released"))


@pytest.mark.ray_too
async def test_it_runs_where_it_is_placed_and_its_children_with_it(stage, where):
    ref, _ = await stage.probe()
    child = await wait(ref, lambda self: self.ctx.spawn(Probe.spec()))
    there = await do(ref, whereabouts)
    assert await do(child, whereabouts) == there
    assert (there == whereabouts()) == (where == "inline")
    assert (there[0] == os.getpid()) == (where in ("inline", "thread"))
    assert await do(child, lambda self: self.ctx.ref) == child != ref
    assert [a.ref for a in stage.system.snapshot() if a.parent == ref] == [child]


@pytest.mark.ray_too
async def test_messages_keep_their_order(stage):
    ref, log = await stage.probe()
    replies = []
    for n in range(3000):
        replies.append([ref.tell, ref.ask, ref.send][n % 3](Probe.note, value=n))
        if n % 7 == 0:
            await asyncio.sleep(0)
    assert [await reply for reply in replies[1::3]] == list(range(1, 3000, 3))
    assert await log.read(3000) == list(range(3000))


async def test_a_declared_error_goes_to_the_caller(stage):
    def refuse(self):
        raise Declared("no", 7)

    ref, _ = await stage.probe()
    with pytest.raises(Declared) as caught:
        await do(ref, refuse)
    assert caught.value.args == ("no", 7)
    assert await ref.ask(Probe.note, 1) == 1
    with pytest.raises(TypeError, match="hook"):
        ref.tell(Probe.on_start)


@pytest.mark.ray_too
@pytest.mark.parametrize(
    ("end", "reason", "seen"),
    [
        (lambda ref: ref.stop(Failure(1)), Failure(1), [("stop", Failure(1))]),
        (lambda ref: ref.drain(), Normal(), ["queued", ("stop", Normal())]),
        (lambda ref: ref.exit(Shutdown(2)), Shutdown(2), ["queued", ("stop", Shutdown(2))]),
        (lambda ref: ref.exit(Failure(3)), Failure(3), []),
        (lambda ref: ref.kill(), Killed(), []),
    ],
    ids=["stop", "drain", "shutdown", "signal", "kill"],
)
async def test_each_cause_has_its_effect(stage, events, end, reason, seen):
    ref, log = await stage.probe(own_a_resource)
    await hold(ref, log)
    ref.tell(Probe.note, "queued")
    end(ref)
    log.open()
    assert await ref.wait_settled() == reason == ref.exit_reason
    assert await log.read() == [*seen, "released"]
    assert (await events.wait_for(ActorExited)) == ActorExited(ref, reason)
    dropped = [(letter.ref, letter.args) for letter in events.of(DeadLetter)]
    assert dropped == ([] if "queued" in seen else [(ref, ("queued",))])
    assert not ref.tell(Probe.note, "late")
    assert (await stopped(ref.ask(Probe.note, "late"))).reason == NoProc()


@pytest.mark.ray_too
async def test_a_panic_reaches_everyone_and_is_logged_once(stage, boom, caplog):
    async def crash_later(self):
        await self.log.gate()
        explode()

    ref, log = await stage.probe()
    crashed, queued = wait(ref, crash_later), ref.ask(Probe.note, 1)
    await log.reached()
    stops = [ref.stop(), ref.stop(Shutdown())]
    log.open()
    first, second = await stopped(crashed), await stopped(queued)
    assert (first.reason, first.may_have_run) == (BOOM, True)
    assert (second.reason, second.may_have_run) == (BOOM, False)
    assert isinstance(first.__cause__, Boom) and "in explode" in first.reason.traceback
    assert await asyncio.gather(*stops) == [BOOM, BOOM]
    await ref.wait_settled()
    assert ref.explain() == f"{ref} panic in wait(): Boom('boom')"
    assert [r.message.count("Traceback") for r in caplog.records] == [1]


async def test_a_failed_start_fails_the_spawn(stage, events, boom):
    with pytest.raises(StartError) as caught:
        await stage.probe(explode, name="it")
    assert caught.value.reason == BOOM
    assert [actor.name for actor in stage.system.snapshot()] == [None]
    assert (await events.wait_for(ActorExited)).reason == BOOM
    assert len(events.of(ActorStarted)) == 1


async def test_a_start_that_never_ends_is_killed(stage):
    with pytest.raises(StartError, match="start_timeout") as caught:
        await stage.probe(forever, start_timeout=0.1)
    assert caught.value.reason == Killed()


async def test_a_stop_during_the_start_is_held(stage):
    log = await stage.log()
    start = stage.system.spawn(stage.spec(log, lambda self: self.log.gate(), name="it"))
    await log.reached()
    ending = stage.system.whereis("it", Probe).stop()
    log.open()
    await start
    assert await ending == Normal()
    assert await log.read() == [("stop", Normal())]


async def test_a_turn_that_outlasts_its_timeout_is_killed(stage):
    ref, log = await stage.probe(own_a_resource, turn_timeout=0.1)
    assert (await stopped(wait(ref, forever))).reason == Killed()
    await ref.wait_settled()
    assert "turn_timeout" in ref.explain() and await log.read() == ["released"]


async def test_a_kill_ends_a_handler_that_swallows_the_first_cancellation(stage):
    async def swallow(self):
        with suppress(asyncio.CancelledError):
            await self.log.gate()
        await forever()

    ref, log = await stage.probe(own_a_resource)
    ref.tell(Probe.wait, swallow)
    await log.reached()
    assert await ref.kill() == Killed()
    assert await log.read() == ["released"]


async def test_nothing_completes_while_on_stop_is_held(stage):
    ref, log = await stage.probe(stop=lambda self: self.log.gate())
    ending = asyncio.ensure_future(ref.stop())
    await log.reached()
    assert ref.is_alive and not ending.done()
    log.open()
    assert await ending == Normal()


async def test_a_failed_release_leaves_the_reason_alone(stage, boom):
    ref, _ = await stage.probe(lambda self: self.ctx.on_release(explode))
    assert await ref.stop() == Normal()
    assert ref.cleanup_failure == BOOM


async def test_a_request_that_timed_out_in_the_mailbox_is_not_run(stage):
    ref, log = await stage.probe()
    await hold(ref, log)
    with pytest.raises(AskTimeout, match=r"did not answer note\(\)"):
        await ref.with_timeout(0.01).ask(Probe.note, "late")
    log.open()
    await ref.ask(Probe.note, "next")
    assert await log.read() == ["next"]


async def test_a_deferred_reply_hears_that_its_caller_left(stage):
    def put_off(self):
        later = self.ctx.defer()
        later.on_abandon(lambda: self.log.append("abandoned"))
        self.log.append("deferred")
        return later

    ref, log = await stage.probe()
    caller = asyncio.ensure_future(do(ref, put_off))
    await log.read(1)
    caller.cancel()
    assert await log.read(2) == ["deferred", "abandoned"]


async def test_a_turn_that_awaits_its_own_actor_gets_deadlock(stage):
    async def ask_itself(self):
        with suppress(Deadlock):
            return await self.ctx.ref.ask(Probe.note, "answered")
        return "deadlock"

    ref, _ = await stage.probe()
    assert await wait(ref, ask_itself) == "deadlock"


@pytest.mark.ray_too
async def test_refs_work_between_placed_actors(stage):
    first, _ = await stage.probe()
    second, _ = await stage.probe()
    assert await do(first, lambda _: second.ask(Probe.note, [first, second])) == [first, second]
    assert await wait(first, lambda _: second.stop(Failure(first))) == Failure(first)


async def test_a_placed_actor_can_place_its_own_children(stage):
    parent, _ = await stage.probe()
    log = await stage.log()
    spec = stage.spec(log, name="grandchild")
    child = await wait(parent, lambda self: self.ctx.spawn(spec))
    assert stage.system.whereis("grandchild", Probe) == child
    assert await child.ask(Probe.note, 1) == 1
    parent.stop(Shutdown())
    await parent.wait_settled()
    assert child.exit_reason == Shutdown()
    assert await log.read() == [1, ("stop", Shutdown())]


async def test_a_full_mailbox_refuses_tells_and_makes_sends_wait(stage, events):
    ref, log = await stage.probe(mailbox=2)
    await hold(ref, log)
    await ref.send(Probe.note, 1)
    assert [ref.tell(Probe.note, n) for n in (2, "refused")] == [True, False]
    with pytest.raises(AskTimeout, match="did not admit"):
        await ref.with_timeout(0.05).send(Probe.note, "gave up")
    waiting = ref.send(Probe.note, 3)
    log.open()
    await waiting
    await ref.ask(Probe.note, 4)
    assert ref.tell(Probe.note, 5) and await ref.drain() == Normal()
    assert await log.read() == [1, 2, 3, 4, 5, ("stop", Normal())]
    assert [(e.why, e.args) for e in events.of(DeadLetter)] == [("full", ("refused",))]


async def test_a_full_mailbox_can_drop_the_oldest(stage):
    ref, log = await stage.probe(mailbox=2, overflow="drop_oldest")
    await hold(ref, log)
    assert all(ref.tell(Probe.note, n) for n in range(5))
    log.open()
    assert await log.read(2) == [3, 4]


async def test_names_are_one_registry(stage):
    async def use_names(self):
        system = self.ctx.system
        await system.address("home", Probe).ask(Probe.note, "by address")
        await self.ctx.spawn(Probe.spec().options(name="away"))
        try:
            await self.ctx.spawn(Probe.spec().options(name="home"))
        except NameTaken as error:
            return error.ref, system.whereis("home", Probe), await system.spawn(Probe.spec())

    home, log = await stage.probe(placement=None, name="home")
    ref, _ = await stage.probe()
    holder, found, sibling = await wait(ref, use_names)
    assert holder == found == home and await log.read() == ["by address"]
    assert await stage.system.address("away", Probe).ask(Probe.note, 1) == 1
    with pytest.raises(NameTaken):
        await stage.probe(name="away")
    await ref.stop()
    await ref.wait_settled()
    assert stage.system.whereis("away", Probe) is None and sibling.is_alive


@pytest.mark.ray_too
async def test_logs_reach_the_host(stage, caplog):
    caplog.set_level(logging.INFO, "app")
    ref, _ = await stage.probe()
    await do(ref, lambda _: logging.getLogger("app").info("%d%% done", 50, extra={"job": 7}))
    assert [(r.name, r.getMessage(), r.job) for r in caplog.records] == [("app", "50% done", 7)]


async def test_chosen_context_variables_travel(actor_loop, placement):
    async with System(propagate=[TENANT]) as system:
        ref, _ = await Stage(system, placement).probe()
        TENANT.set("acme")
        assert await do(ref, lambda _: TENANT.get()) == "acme"


def test_a_program_without_a_loop_can_place_actors(placement):
    with System() as system:
        ref = system.spawn(Probe.spec().options(placement=placement)).result()
        assert ref.ask(Probe.note, [1]).result() == [1]
    assert ref.exit_reason == Shutdown()
    with pytest.raises(ActorStopped):
        ref.ask(Probe.note, 1).result()


def test_a_torn_down_loop_kills_and_releases(placement, tmp_path):
    async def main():
        system = await System().__aenter__()
        spec = Probe.spec(start=lambda self: self.ctx.on_release(marker.touch))
        return await system.spawn(spec.options(placement=placement))

    marker = tmp_path / "released"
    assert asyncio.run(main()).exit_reason == Killed()
    assert marker.exists()
