"""R4 and R5, sentence by sentence, on every placement."""

import asyncio
import os
import signal
import time
from contextlib import suppress

import pytest

from exeunt import (
    ActorStopped,
    AskTimeout,
    Killed,
    Normal,
    OnProcess,
    Panic,
    Pool,
    Supervisor,
)
from exeunt.events import DeadLetter
from tests.placement.cast import at_gate, do, hold_the_gil, spin, wait
from tests.probe import Boom, Declared, Probe, Source, explode, forever, read_all, refuse, stopped

CANCELLABLE = (Source.until_cancelled, Source.beside_until_cancelled)


def later(action):
    async def run(self):
        await asyncio.sleep(0)
        return action(self)

    return run


def at_once(action):
    async def run(self):
        return action(self)

    return run


@pytest.mark.ray_too
async def test_calls_begin_in_the_mailboxs_order_and_turns_run_at_their_awaits(stage):
    ref, log = await stage.source()
    replies = []
    for name in "abc":
        replies.append(ref.ask(Source.beside, at_gate(name)))
        ref.tell(Probe.note, name)
    assert await log.read(6) == [entry for name in "abc" for entry in (("began", name), name)]
    for name, reply in reversed(list(zip("abc", replies, strict=True))):
        log.open(name)
        assert await reply == name


@pytest.mark.ray_too
@pytest.mark.parametrize("when", [at_once, later])
async def test_its_result_and_its_errors_count_as_a_turns(stage, boom, when):
    ref, log = await stage.source()
    other, _ = await stage.probe(placement=None)
    assert await ref.ask(Source.beside, when(lambda _: [1])) == [1]
    assert await ref.ask(Source.beside, when(lambda _: other.ask(Probe.note, 2))) == 2
    with pytest.raises(Declared):
        await ref.ask(Source.beside, when(refuse))

    bystander = ref.ask(Source.beside, at_gate())
    errors = [await stopped(one) for one in (ref.ask(Source.beside, when(explode)), bystander)]
    panic = Panic(Boom("boom"))
    assert [(error.reason, error.may_have_run) for error in errors] == [(panic, True)] * 2
    assert await log.read(3) == [("began", "gate"), ("cancelled", "gate"), ("stop", panic)]


@pytest.mark.ray_too
@pytest.mark.parametrize("pooled", [False, True])
async def test_calls_over_the_limit_wait_in_order_and_hold_up_no_other_handler(stage, pooled):
    spec = stage.source_spec(log := await stage.log())
    ref = await stage.system.spawn(Pool.spec(spec, size=1) if pooled else spec)
    replies = [ref.ask(Source.in_pairs, at_gate(name)) for name in "abcde"]
    await log.read(2)
    assert await ref.ask(Source.beside, at_once(lambda self: self.note("other"))) == "other"
    with pytest.raises(AskTimeout):
        await ref.with_timeout(0.05).ask(Source.in_pairs, at_gate("never"))
    expected = [("began", "a"), ("began", "b"), "other"]
    for ending, beginning in ("bc", "cd", "ae"):
        assert await log.read(len(expected)) == expected
        log.open(ending)
        expected += [("ended", ending), ("began", beginning)]
    log.open("d"), log.open("e")
    assert await asyncio.gather(*replies) == list("abcde")
    await ref.drain()
    assert ("began", "never") not in await log.read(12)


@pytest.mark.ray_too
@pytest.mark.parametrize("how", ["stop", "drain", "shutdown", "pool stop", "pool drain"])
async def test_an_exit_lets_running_calls_finish_and_a_drain_the_waiting_too(stage, events, how):
    log = await stage.log()
    spec = stage.source_spec(log, shutdown_timeout=0.2 if "pool" in how else 60)
    spec = (Pool.spec(spec, size=1) if "pool" in how else spec).options(name="source")
    top = await stage.system.spawn(Supervisor.spec(spec.options(restart="temporary")))
    ref = stage.system.whereis("source", Source)
    endless = ref.stream(Source.count_beside, 1, forever)
    a, b, c = (ref.ask(Source.in_pairs, at_gate(name)) for name in "abc")
    await log.read(2)
    exited = {"stop": ref.stop, "drain": ref.drain, "shutdown": top.stop}[how.split()[-1]]()
    if how != "pool drain":  # where the exit begins only once the waiting call has been handed out
        assert (await log.read(3))[-1] == ("closed", 1)
    if "pool" in how:
        await asyncio.sleep(0.4)  # which is more than its workers get at a shutdown
    for name in "abc":
        log.open(name)
    await exited

    assert [await a, await b] == ["a", "b"]
    if "stop" in how:
        error = await stopped(c)
        assert error.reason == Normal() and not error.may_have_run
        assert (await events.wait_for(DeadLetter)).method == "in_pairs"
    else:
        assert await c == "c"
    items, error = await read_all(endless)
    assert items == [1] and isinstance(error, ActorStopped) and not error.reason.is_abnormal
    assert (await log.read(6 if "stop" in how else 8))[-1][0] == "stop"


@pytest.mark.ray_too
async def test_a_kill_cancels_running_calls_before_the_releases(stage):
    ref, log = await stage.source()
    await do(ref, lambda self: self.ctx.on_release(lambda: self.log.append("released")))
    replies = [ref.ask(Source.in_pairs, at_gate()) for _ in "abc"]
    await log.read(2)
    await ref.kill()
    errors = [await stopped(reply) for reply in replies]
    assert [(e.reason, e.may_have_run) for e in errors] == [(Killed(), n < 2) for n in range(3)]
    assert (await log.read(5))[2:] == [("cancelled", "gate"), ("cancelled", "gate"), "released"]


@pytest.mark.ray_too
@pytest.mark.parametrize("pooled", [False, True])
async def test_waiting_calls_keep_their_room_in_a_bounded_mailbox(stage, pooled):
    spec = stage.source_spec(log := await stage.log())
    ref = await stage.system.spawn((Pool.spec(spec, 1) if pooled else spec).options(mailbox=3))
    accepted = 0
    for _ in range(20):
        accepted += ref.tell(Source.in_pairs, at_gate())
        await ref.ask(Source.beside, at_once(lambda _: None))
    assert accepted == 2 + 3
    sending = ref.send(Source.in_pairs, at_gate())
    await ref.ask(Source.beside, at_once(lambda _: None))
    assert "pending" in repr(sending)
    log.open()
    await sending
    assert len(await log.read(12)) == 12


@pytest.mark.parametrize("pooled", [False, True])
async def test_a_waiting_call_gives_up_its_room_when_it_is_withdrawn_or_evicted(stage, pooled):
    spec = stage.source_spec(log := await stage.log())
    spec = (Pool.spec(spec, 1) if pooled else spec).options(mailbox=3, overflow="drop_oldest")
    ref = await stage.system.spawn(spec)
    for number in range(10):
        assert ref.tell(Source.in_pairs, at_gate(number))
        await ref.ask(Source.beside, at_once(lambda _: None))
        if number == 2:
            for _ in range(5):
                with pytest.raises(AskTimeout):
                    await ref.with_timeout(0.01).ask(Source.in_pairs, at_gate("never"))
    for number in range(10):
        log.open(number)
    await ref.drain()
    assert [entry[1] for entry in await log.read(11) if entry[0] == "began"] == [0, 1, 7, 8, 9]


async def test_a_pool_gives_a_waiting_call_to_the_first_worker_with_room(stage):
    log = await stage.log()
    pool = await stage.system.spawn(Pool.spec(stage.source_spec(log), size=2))
    replies = {name: pool.ask(Source.in_pairs, at_gate(name)) for name in "abcdefg"}
    assert sorted(await log.read(4)) == [("began", name) for name in "abcd"]
    for name in "befg":
        log.open(name)
        assert await replies[name] == name
    for name in "acd":
        log.open(name)


async def by_cancelling(ref, handler, log, name):
    asking = asyncio.ensure_future(ref.ask(handler, at_gate(name)))
    await log.reached(name)
    asking.cancel()


async def by_timing_out(ref, handler, log, name):
    with pytest.raises(AskTimeout):
        await ref.with_timeout(1).ask(handler, at_gate(name))


@pytest.mark.ray_too
async def test_a_handler_is_cancelled_when_its_caller_gives_up_and_that_is_no_panic(stage):
    ref, log = await stage.source(name="source")
    address, expected = stage.system.address("source", Source), []
    pool = await stage.system.spawn(Pool.spec(stage.source_spec(log), size=1))
    cases = [(by_cancelling, one, h) for one in (ref, address, pool) for h in CANCELLABLE]
    for name, (way, recipient, handler) in enumerate(
        [*cases, (by_timing_out, ref, CANCELLABLE[0])]
    ):
        await way(recipient, handler, log, name)
        expected += [("began", name), ("cancelled", name)]
        assert await log.read(len(expected)) == expected
    assert await ref.ask(Source.until_cancelled, later(lambda _: "alive")) == "alive"


@pytest.mark.ray_too
async def test_or_when_its_caller_ends_on_whichever_node(stage):
    for caller_is_placed in (True, False):
        caller, _ = await stage.probe(**{} if caller_is_placed else {"placement": None})
        ref, log = await stage.source(**{"placement": None} if caller_is_placed else {})

        def ask_and_forget(self, ref=ref):
            for handler in reversed(CANCELLABLE):
                ref.ask(handler, at_gate())

        await do(caller, ask_and_forget)
        await log.read(2)
        await caller.stop()
        assert (await log.read(4))[2:] == [("cancelled", "gate")] * 2


@pytest.mark.ray_too
async def test_or_when_its_callers_process_gets_sigkill(stage):
    ref, log = await stage.source()
    caller, _ = await stage.probe(placement=OnProcess())
    pid = await do(caller, lambda _: os.getpid())
    caller.tell(Probe.wait, lambda _: ref.ask(Source.until_cancelled, at_gate()))
    await log.reached()
    os.kill(pid, signal.SIGKILL)
    assert await log.read(2) == [("began", "gate"), ("cancelled", "gate")]


async def test_or_when_the_caller_behind_its_forwarders_ends(stage):
    ref, log = await stage.source(placement=None)
    caller, first = [(await stage.probe(placement=None))[0] for _ in "ab"]
    second, _ = await stage.probe()

    def forward(_):
        return second.ask(Probe.do, lambda _: ref.ask(Source.until_cancelled, at_gate()))

    await do(caller, lambda _: first.ask(Probe.do, forward) and None)
    await log.reached()
    await caller.stop()
    assert await log.read(2) == [("began", "gate"), ("cancelled", "gate")]


async def test_but_not_when_a_forwarder_ends_or_it_has_no_caller(stage):
    ref, log = await stage.source()
    forwarder, _ = await stage.probe(placement=None)
    reply = do(forwarder, lambda _: ref.ask(Source.until_cancelled, at_gate("a")))
    await do(forwarder, lambda _: ref.tell(Source.until_cancelled, at_gate("b")))
    await forwarder.stop()
    log.open("a"), log.open("b")
    assert await reply == "a"
    assert (await log.read(4))[-1] == ("ended", "b")


@pytest.mark.ray_too
async def test_the_next_turn_begins_once_it_has_unwound(stage):
    async def unwind_slowly(self):
        try:
            await self.log.gate("working")
        finally:
            await self.log.gate("unwinding")
            self.log.append("unwound")

    ref, log = await stage.source(shutdown_timeout=60)
    reply = ref.ask(Source.until_cancelled, unwind_slowly)
    following = ref.ask(Probe.note, "next")
    await log.reached("working")
    reply.close()
    await log.reached("unwinding")
    log.open("unwinding")
    await following
    assert await log.read(2) == ["unwound", "next"]


@pytest.mark.ray_too
@pytest.mark.parametrize("handler", CANCELLABLE)
async def test_one_that_goes_on_past_the_grace_is_killed(stage, handler):
    async def go_on(self):
        with suppress(asyncio.CancelledError):
            await self.log.gate()
        await forever()

    ref, log = await stage.source(shutdown_timeout=0.5)
    reply = ref.ask(handler, go_on)
    await log.reached()
    reply.close()
    assert await ref.wait_exit() == Killed()
    assert "went on for 0.5 s after it was cancelled" in ref.explain()


@pytest.mark.only("process")
@pytest.mark.parametrize("block", [spin, hold_the_gil])
@pytest.mark.parametrize("case", ["before", "after", "after, concurrently"])
async def test_in_a_worker_so_is_one_that_blocks_before_or_after_its_cancellation(
    stage, block, case
):
    async def go_on(self):
        with suppress(asyncio.CancelledError):
            await self.log.gate()
        block()

    ref, log = await stage.source(shutdown_timeout=0.3)
    reply = ref.ask(CANCELLABLE["concurrently" in case], go_on)
    await log.reached()
    if case == "before":
        log.open()
        await asyncio.sleep(0.1)
    reply.close()
    assert await ref.wait_settled() == Killed()


@pytest.mark.only("process")
async def test_a_worker_is_not_killed_for_a_request_that_only_waited_behind_a_blocked_turn(stage):
    ref, _ = await stage.source(shutdown_timeout=0.1)
    await ref.ask(Source.until_cancelled, later(lambda _: None))
    blocked = do(ref, lambda _: time.sleep(0.6))
    with pytest.raises(AskTimeout):
        await ref.with_timeout(0.05).ask(Source.until_cancelled, forever)
    await blocked
    assert await wait(ref, later(lambda _: "alive")) == "alive"


@pytest.mark.only("thread", "process")
@pytest.mark.parametrize("case", ["deferred", "concurrent", "a child blocks"])
async def test_nor_for_the_time_that_other_code_blocks_after_a_cancellation(stage, case):
    async def unwind_briefly(self):
        try:
            await self.log.gate()
        finally:
            await asyncio.sleep(0.05)

    async def defer(self):
        self.ctx.start_job(self.log.gate())
        return self.ctx.defer()

    ref, log = await stage.source(shutdown_timeout=0.5)
    blocker = ref
    if case == "a child blocks":
        blocker = await wait(ref, lambda self: self.ctx.spawn(Probe.spec()))
    handler = CANCELLABLE[case == "concurrent"]
    reply = ref.ask(handler, defer if case == "deferred" else unwind_briefly)
    await log.reached()
    if case == "concurrent":
        reply.close()
    blocked = wait(blocker, later(lambda _: time.sleep(1.2)))
    await asyncio.sleep(0.02)
    reply.close()
    await blocked
    await asyncio.sleep(0.1)
    assert await wait(ref, later(lambda _: "alive")) == "alive"
    log.open()
