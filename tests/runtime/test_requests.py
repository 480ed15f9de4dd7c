"""Rules R1 and R2, replies and deferred answers."""

import asyncio
import gc
import time

import pytest

from exeunt import Actor, AskTimeout, Deadlock, Exit, Failure, Killed, Normal, Panic, StartError
from exeunt.testing import idle
from tests.probe import Boom, Declared, Probe, block, link, now, pending, probe, stopped


async def test_r1_a_request_that_timed_out_in_the_queue_is_not_run(system):
    ref, log = await probe(system, name="db")
    gate = await block(ref)
    await asyncio.sleep(7)
    with pytest.raises(AskTimeout) as caught:
        await ref.ask(Probe.note, 1)
    assert str(caught.value) == (
        "db#1 did not answer note() in 5 s; it has been in wait() for 12 s. "
        "Set Probe.ask_timeout or use ref.with_timeout()."
    )
    gate.set()
    await idle()
    assert (log, caught.value.may_have_run) == ([], False)


@pytest.mark.parametrize("warm", [False, True])
async def test_r1_a_request_that_timed_out_in_its_turn_runs_on(system, warm):
    async def slow(self):
        await asyncio.sleep(3)
        self.log.append("done")

    ref, log = await probe(system)
    if warm:
        await ref.ask(Probe.wait, lambda self: asyncio.sleep(0))
        await idle()
    with pytest.raises(TimeoutError) as caught:
        await ref.with_timeout(2).ask(Probe.wait, slow)
    assert (now(), caught.value.may_have_run) == (2, True)
    await ref.drain()
    assert log[0] == "done"


async def test_r1_an_ignored_request_keeps_its_deadline_whoever_made_it(system):
    (ref, log), (sender, _) = await probe(system), await probe(system)
    gate = await block(ref)
    ref.ask(Probe.note, 1)
    sender.tell(Probe.do, lambda self: ref.ask(Probe.note, 2))
    await asyncio.sleep(6)
    gate.set()
    await idle()
    gc.collect()  # an ignored reply must not warn
    assert log == []


@pytest.mark.real_time
async def test_r1_a_deadline_that_passed_behind_a_blocking_turn_counts(system):
    ref, log = await probe(system)
    ref.tell(Probe.do, lambda self: time.sleep(0.03))
    with pytest.raises(AskTimeout):
        await ref.with_timeout(0.01).ask(Probe.note, 1)
    await idle()
    assert log == []


@pytest.mark.parametrize("started", [False, True])
async def test_r1_a_cancelled_request_is_not_run(system, started):
    ref, log = await probe(system)
    gate = await block(ref)
    task = asyncio.create_task(ref.ask(Probe.note, 1))
    if started:
        await idle()
    task.cancel()
    await idle()
    gate.set()
    assert await ref.ask(Probe.note, 2) == 2
    assert log == [2]


async def test_the_class_sets_the_deadline_and_none_waits(system):
    class Patient(Probe):
        ask_timeout = None

    ref = await system.spawn(Patient.spec())
    assert await ref.ask(Probe.wait, lambda self: asyncio.sleep(10**6, "late")) == "late"


async def test_a_reply_works_wherever_a_coroutine_does_and_for_several_waiters(system):
    ref, _ = await probe(system)
    gate = await block(ref)
    shared = ref.ask(Probe.note, 0)
    async with asyncio.TaskGroup() as group:
        quitter, *tasks = [group.create_task(shared) for _ in range(3)]
        tasks.append(group.create_task(asyncio.wait_for(ref.ask(Probe.note, 1), 1)))
        await idle()
        quitter.cancel()
        await idle()
        gate.set()
    assert [task.result() for task in tasks] == [0, 0, 1]
    assert await asyncio.gather(shared, ref.ask(Probe.note_async, 2)) == [0, 2]


async def test_giving_up_on_an_exit_or_a_start_cancels_neither(system):
    ref, _ = await probe(system, stop=lambda self: asyncio.sleep(3))
    stopping = ref.stop()
    starting = system.spawn(Probe.spec(start=lambda self: asyncio.sleep(3)))
    for reply in (stopping, starting):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(reply, 1)
    assert await stopping == Normal()
    assert (await starting).is_alive


@pytest.mark.parametrize("iterations", range(6))
@pytest.mark.parametrize("spawner", ["system", "ctx"])
@pytest.mark.parametrize("name", [None, "it"])
async def test_an_actor_whose_ref_no_one_gets_is_stopped(system, iterations, spawner, name):
    parent, _ = await probe(system, trap_exit=False)
    spec = Probe.spec(log := [], lambda self: asyncio.sleep(0)).options(name=name)
    if spawner == "system":
        reply = system.spawn(spec)
    else:
        [reply] = await parent.ask(Probe.do, lambda self: [self.ctx.spawn(spec)])
    spawning = asyncio.ensure_future(reply)
    for _ in range(iterations):
        await asyncio.sleep(0)
    given_up = spawning.cancel()
    await idle()
    assert log == [("stop", Normal())] * (given_up and name is None) and parent.is_alive


async def test_a_spawn_that_another_still_waits_for_is_not_given_up(system):
    reply = system.spawn(Probe.spec(start=lambda self: asyncio.sleep(1)))
    impatient, patient = await pending(reply), await pending(reply)
    impatient.cancel()
    ref = await patient
    reply.close()
    await idle()
    assert ref.is_alive


async def test_result_on_the_loop_that_must_answer_is_a_deadlock(system):
    ref, _ = await probe(system)
    reply = ref.ask(Probe.note, 1)
    with pytest.raises(Deadlock, match="Await the reply"):
        reply.result()
    assert await reply == reply.result() == 1


async def test_a_request_and_two_stops_behind_a_crash(system, boom):
    async def crash_after(gate):
        await gate.wait()
        raise Boom("boom")

    ref, _ = await probe(system)
    gate = await block(ref, crash_after)
    request, stops = ref.ask(Probe.note, 1), [ref.stop(), ref.drain()]
    gate.set()
    error = await stopped(request)
    assert (error.reason, error.may_have_run) == (Panic(Boom("boom")), False)
    assert isinstance(error.__cause__, Boom)
    assert await asyncio.gather(*stops) == [error.reason] * 2


async def test_a_linked_caller_gets_its_failure_after_the_notice_and_others_sooner(system, boom):
    (ref, _), (caller, log) = await probe(system), await probe(system, trap_exit=True)
    releasing = asyncio.Event()
    await ref.ask(Probe.do, lambda self: self.ctx.on_release(releasing.wait))
    await link(caller, ref)
    gate = await block(ref)
    caller.tell(Probe.do, lambda self: self.ctx.start_job(ref.ask(Probe.crash), self.note))
    await idle()
    unlinked = ref.ask(Probe.note, 1)
    gate.set()
    await stopped(unlinked)
    await idle()
    assert log == []
    releasing.set()
    await idle()
    assert log[0] == Exit(ref, Panic(Boom("boom")))
    assert (await stopped(_result_of(log[1]))).may_have_run


async def _result_of(job):
    job.result()


async def test_a_linked_caller_ends_with_the_reason_and_not_with_its_own_panic(system):
    (ref, _), (caller, _) = await probe(system), await probe(system)
    await link(caller, ref)
    quit = lambda self: (self.ctx.stop(Failure("x")), self.ctx.defer())[1]  # noqa: E731
    caller.tell(Probe.wait, lambda self: ref.ask(Probe.do, quit))
    assert (await caller.wait_exit(), caller.cleanup_failure) == (Failure("x"), None)


OWN_WAITS = {
    "ask": lambda ref: ref.ask(Probe.note, 1),
    "wait_exit": lambda ref: ref.wait_exit(),
    "wait_settled": lambda ref: ref.wait_settled(),
    "drain": lambda ref: ref.drain(),
    "stop": lambda ref: ref.stop(),
}


@pytest.mark.parametrize("hook", ["on_start", "on_stop", "on_exit_signal", "on_down", "handle"])
@pytest.mark.parametrize("wait", OWN_WAITS.values(), ids=OWN_WAITS)
async def test_r2_awaiting_itself_in_any_turn_is_a_deadlock_at_once(system, hook, wait):
    caught = []

    async def turn(self, *_):
        with pytest.raises(Deadlock, match=rf"in {hook}\(\) awaits"):
            await wait(self.ctx.ref)
        caught.append(now())

    cls = type("Selfish", (Probe,), {"handle": lambda self: None} | {hook: turn})
    ref, (other, _) = await system.spawn(cls.spec().options(trap_exit=True)), await probe(system)
    ref.tell(Probe.do, lambda self: self.ctx.monitor(other))
    ref.tell(cls.handle)
    ref.exit(Failure(1))
    await other.stop()
    await idle()
    await ref.stop()
    assert caught == [0]


async def test_r2_a_cycle_of_three_is_named(system):
    a, b, c = [(await probe(system, name=name))[0] for name in "abc"]

    async def close_the_cycle(self):
        with pytest.raises(Deadlock) as caught:
            await a.ask(Probe.note, 1)
        return str(caught.value)

    via_b = lambda self: c.ask(Probe.wait, close_the_cycle)  # noqa: E731
    text = await a.ask(Probe.wait, lambda self: b.ask(Probe.wait, via_b))
    assert text.startswith(
        "c#3 in wait() awaits a#1.note(), and a#1 in wait() awaits b#2.wait(), "
        "and b#2 in wait() awaits c#3.wait()."
    )


async def test_r2_a_child_that_asks_the_parent_that_is_starting_it(system, events):
    events.expect_panic(Deadlock, StartError)
    parent, _ = await probe(system)

    async def ask_parent(self):
        await parent.ask(Probe.note, 1)

    error = await stopped(
        parent.ask(Probe.wait, lambda self: self.ctx.spawn(Probe.spec(start=ask_parent)))
    )
    assert isinstance(error.__cause__.__cause__, Deadlock) and now() == 0


async def test_r2_sending_to_its_own_full_mailbox_and_awaiting_the_shutdown(system):
    async def overfill(self):
        await self.ctx.ref.send(Probe.note, 1)
        with pytest.raises(Deadlock):
            await self.ctx.ref.send(Probe.note, 2)
        with pytest.raises(Deadlock, match="the system's shutdown"):
            await self.ctx.system.shutdown()

    ref, log = await probe(system, mailbox=1)
    await ref.ask(Probe.wait, overfill)
    await ref.wait_exit()
    assert log[0] == 1 and len(log) == 2


async def test_r2_with_a_task_between_it_is_a_timeout_that_says_why(system):
    async def gather_self(self):
        return await asyncio.gather(self.ctx.ref.ask(Probe.note, 1), return_exceptions=True)

    ref, _ = await probe(system)
    [error] = await ref.with_timeout(None).ask(Probe.wait, gather_self)
    assert isinstance(error, AskTimeout) and "has been in wait() for 5 s" in str(error)


async def test_awaiting_its_own_kill_is_a_kill_and_no_deadlock(system):
    ref, _ = await probe(system)
    await stopped(ref.ask(Probe.wait, lambda self: self.ctx.ref.kill()))
    assert (await ref.wait_exit(), ref.cleanup_failure) == (Killed(), None)


async def test_a_forwarded_reply_frees_the_forwarder_and_outlives_it(system):
    (front, _), (back, _) = await probe(system), await probe(system)
    gate = await block(back)
    reply = front.ask(Probe.do, lambda self: back.ask(Probe.note, "far"))
    assert await front.ask(Probe.note, "near") == "near"
    await front.stop()
    gate.set()
    assert await reply == "far"


async def test_giving_up_on_a_forwarded_reply_withdraws_the_request_behind_it(system):
    (front, _), (back, log) = await probe(system), await probe(system)
    gate = await block(back)
    with pytest.raises(AskTimeout, match="has put off its reply"):
        await front.with_timeout(1).ask(Probe.do, lambda self: back.ask(Probe.note, 1))
    await idle()
    gate.set()
    await idle()
    assert log == []


async def test_a_long_chain_of_forwards_does_not_recurse(system):
    class Hop(Actor):
        def __init__(self, onward):
            self.onward = onward

        def go(self):
            return self.onward.ask(Hop.go) if self.onward else "end"

    ref = None
    for _ in range(3000):
        ref = await system.spawn(Hop.spec(ref))
    assert await ref.ask(Hop.go) == "end"


def keep(self):
    deferred = self.ctx.defer()
    deferred.on_abandon(lambda: self.log.append("abandoned"))
    self.log.append(deferred)
    return deferred


async def test_a_deferred_answers_once(system):
    ref, log = await probe(system)
    first, second = await pending(ref.ask(Probe.do, keep)), await pending(ref.ask(Probe.do, keep))
    assert (log[0].reply(1), log[0].reply(2), log[0].fail(Boom())) == (True, False, False)
    assert log[1].fail(Declared("no"))
    assert await first == 1
    with pytest.raises(Declared):
        await second
    assert ref.is_alive and len(log) == 2


async def test_a_deferred_may_be_answered_early_or_shared_and_a_tell_has_no_caller(system):
    def early(self):
        deferred = self.ctx.defer()
        self.log.append(deferred.reply("early"))
        return deferred

    ref, log = await probe(system)
    assert await ref.ask(Probe.do, early) == "early"
    ref.tell(Probe.do, early)
    replies = [ref.ask(Probe.do, keep), ref.ask(Probe.do, lambda self: self.log[2])]
    await idle()
    assert log[:2] == [True, False] and log[2].reply("both")
    assert await asyncio.gather(*replies) == ["both", "both"]


@pytest.mark.parametrize("how", ["timeout", "cancel"])
async def test_on_abandon_fires_when_the_caller_gives_up(system, how):
    ref, log = await probe(system)
    task = await pending(ref.ask(Probe.do, keep))
    if how == "cancel":
        task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    await idle()
    assert log[1:] == ["abandoned"] and log[0].reply(1) is False


async def test_a_deferred_request_fails_at_the_death_point(system):
    ref, log = await probe(system)
    reply = await pending(ref.ask(Probe.do, keep))
    ref.kill()
    error = await stopped(reply)
    assert (error.reason, error.may_have_run, log[0].reply(1)) == (Killed(), True, False)
    assert len(log) == 1


async def test_a_deferred_cannot_answer_a_linked_caller_after_the_death_point(system):
    (ref, log), (caller, jobs) = await probe(system), await probe(system, trap_exit=True)
    await ref.ask(Probe.do, lambda self: self.ctx.on_release(lambda: log.append(log[0].reply(1))))
    await link(caller, ref)
    caller.tell(Probe.do, lambda self: self.ctx.start_job(ref.ask(Probe.do, keep), self.note))
    await idle()
    await ref.kill()
    await idle()
    assert log[1] is False and (await stopped(_result_of(jobs[-1]))).reason == Killed()


async def test_r2_a_deadlock_leaves_the_start_that_it_awaited_as_it_was(system):
    async def spawn(self):
        start = self.ctx.spawn(Probe.spec(start=ask_parent).options(start_timeout=10))
        await asyncio.sleep(1)
        with pytest.raises(Deadlock):
            await start
        self.log.append(start)

    async def ask_parent(self):
        await parent.ask(Probe.note, 1)
        await asyncio.sleep(3600)

    parent, log = await probe(system)
    await parent.ask(Probe.wait, spawn)
    with pytest.raises(StartError, match="start_timeout"):
        await log[0]
