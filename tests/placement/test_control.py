"""A stop, a kill or the news of a death does not wait behind a backlog, or for a blocked turn."""

import asyncio
import logging
import os
import signal
import threading
import time
from collections import Counter
from contextlib import suppress
from math import inf

import pytest

from exeunt import (
    Actor,
    ActorStopped,
    DynamicSupervisor,
    Exit,
    Failure,
    Killed,
    Normal,
    Supervisor,
)
from exeunt._placement import deadline
from exeunt.events import DeadLetter
from tests.placement.cast import Freight, do, spin, wait, whereabouts
from tests.placement.machine import suspended
from tests.probe import Probe, stopped

pytestmark = pytest.mark.only("process")

PATIENT = 100  # a grace that a test would time out before it had waited out


async def turnstile(stage, tmp_path, **options):
    """An actor that is blocked in a turn until `free()`, and each of whose later turns is slow."""

    def block(self):
        self.note("blocked")
        while not gate.exists():
            time.sleep(0.001)

    def start(self):
        self.ctx.on_release(lambda: self.note("released"))

    gate = tmp_path / "gate"
    ref, log = await stage.probe(start, shutdown_timeout=PATIENT, **options)
    ref.tell(Probe.do, block)
    await log.read(1)
    return ref, log, gate.touch


def slow_turn(self):
    self.note("turn")
    time.sleep(0.05)


@pytest.mark.ray_too
@pytest.mark.only("thread", "process")
@pytest.mark.parametrize(("count", "size"), [(100, 300_000), (20_000, 1)])
async def test_a_stop_overtakes_the_backlog_and_accounts_for_it(
    stage, events, tmp_path, count, size, where
):
    ref, log, free = await turnstile(stage, tmp_path)
    for number in range(count):
        ref.tell(Probe.note, number if size == 1 else Freight(number, size))
    last = ref.with_timeout(None).ask(Probe.note, "last")
    ending = ref.stop()
    await asyncio.sleep(0)
    free()
    error = await stopped(last)
    assert await ending == Normal() == error.reason and not error.may_have_run
    await ref.wait_settled()
    _, *handled, _, released = await log.read()
    letters = [letter for letter in events.of(DeadLetter) if letter.args != ("last",)]
    assert sorted(map(int, handled + [letter.args[0] for letter in letters])) == list(range(count))
    assert released == "released" and {letter.why for letter in letters} == {"dropped"}
    assert handled == [] or where == "ray"  # there, the stop may still be crossing


@pytest.mark.only("thread", "process")
async def test_the_news_of_a_death_waits_for_no_turn(stage, tmp_path):
    peer, _ = await stage.probe(placement=None)
    ref, log, free = await turnstile(stage, tmp_path)
    await do(peer, lambda self: self.ctx.link(ref))
    for _ in range(100):
        ref.tell(Probe.do, Freight(slow_turn, 100_000))
    await peer.stop(Failure("gone"))
    free()
    assert await ref.wait_settled() == Failure("gone")
    # Where the host is held up for 50 ms in sending, the worker takes a turn meanwhile.
    assert (await log.read()).count("turn") < 10


@pytest.mark.ray_too
@pytest.mark.only("thread", "process")
async def test_a_trapped_signal_and_a_drain_keep_their_place_in_a_backlog(stage, tmp_path):
    ref, log, free = await turnstile(stage, tmp_path, trap_exit=True)
    for number in range(40):
        ref.tell(Probe.do, Freight(lambda self, n=number: self.note(n), 300_000))
        if number == 19:
            ref.exit(Failure(1))
    ref.drain()
    free()
    await ref.wait_settled()
    assert (await log.read())[1:-2] == [*range(20), Exit(None, Failure(1)), *range(20, 40)]


@pytest.mark.parametrize("end", ["stop", "kill"])
async def test_a_stop_overtakes_a_siblings_backlog_too(stage, end):
    top = await stage.system.spawn(DynamicSupervisor.spec().options(placement=stage.placement))
    spec = Probe.spec().options(restart="temporary")
    busy, idle = [await top.ask(DynamicSupervisor.start_child, spec) for _ in "ab"]
    await do(busy, lambda self: setattr(self, "note", lambda _: self.log.append(idle.is_alive)))
    with suspended(await do(busy, lambda _: os.getpid())):
        for size in [3_000_000, *[300_000] * 99]:
            busy.tell(Probe.note, bytes(size))
        getattr(idle, end)()
    # It follows the first, and takes effect within a turn of the loop or two.
    assert await do(busy, lambda self: self.log[10:]) == [False] * 90 and top.is_alive


@pytest.mark.parametrize("limit", ["turn_timeout", "shutdown_timeout"])
async def test_a_runaway_turn_that_floods_its_host_still_runs_out_of_time(
    stage, monkeypatch, limit
):
    def babble(self):
        self.note("babbling")
        while True:
            logging.getLogger("babble").warning("again")

    monkeypatch.setattr(deadline, "_MOST_EXCUSED", inf)
    slow = logging.Handler()
    slow.emit = lambda record: time.sleep(0.001)
    monkeypatch.setattr(logging.getLogger("babble"), "handlers", [slow])
    monkeypatch.setattr(logging.getLogger("babble"), "propagate", False)
    child = Probe.spec(log := await stage.log()).options(name="it", shutdown_timeout=0.2)
    child = child.options(**{limit: 0.2})
    top = await stage.system.spawn(Supervisor.spec(child).options(placement=stage.placement))
    (ref := stage.system.whereis("it", Probe)).tell(Probe.do, babble)
    await log.read(1)
    if limit == "shutdown_timeout":
        await stage.system.shutdown()
    assert await ref.wait_settled() == Killed() == await top.wait_settled()


async def test_what_never_left_for_a_lost_process_is_a_dead_letter(stage, events):
    ref, _ = await stage.probe()
    pid, _ = await do(ref, whereabouts)
    os.kill(pid, signal.SIGSTOP)
    ref.tell(Probe.note, bytes(5_000_000))
    ref.tell(Probe.note, "told")
    asked = ref.ask(Probe.note, "asked")
    os.kill(pid, signal.SIGKILL)
    assert not (await stopped(asked)).may_have_run
    await ref.wait_settled()
    assert [letter.args for letter in events.of(DeadLetter)] == [("told",), ("asked",)]


@pytest.mark.ray_too
@pytest.mark.only("thread", "process")
@pytest.mark.parametrize("overflow", ["refuse", "drop_oldest"])
async def test_a_bounded_mailbox_bounds_what_waits_for_a_blocked_node(
    stage, events, tmp_path, overflow
):
    ref, log, free = await turnstile(stage, tmp_path, mailbox=2, overflow=overflow)
    for number in range(200):
        ref.tell(Probe.note, Freight(number, 300_000))
    for _ in range(150):  # before it has gone on
        await events.wait_for(DeadLetter, lambda letter: letter.why == "full")
    free()
    await ref.drain()
    await ref.wait_settled()
    handled = [int(entry) for entry in (await log.read())[1:-2]]
    assert handled[-2:] == ([0, 1] if overflow == "refuse" else [198, 199])
    assert len(handled) + len(events.of(DeadLetter)) == 200


def in_a_turn(block):
    return lambda ref: ref.tell(Probe.do, block)


def in_an_async_turn(block):
    async def turn(self):
        try:
            block(self)
        finally:
            await asyncio.sleep(0.01)
            self.note("awaited")

    return lambda ref: ref.tell(Probe.wait, turn)


def in_a_job(block):
    async def job(self):
        block(self)

    return lambda ref: ref.tell(Probe.do, lambda self: self.ctx.start_job(job(self)))


def in_a_task(block):
    async def task(self):
        block(self)

    return lambda ref: ref.tell(Probe.wait, lambda self: asyncio.gather(task(self)))


def in_a_feed(block):
    async def items(self):
        block(self)
        yield

    return lambda ref: ref.tell(Probe.do, lambda self: self.ctx.listen(items(self), self.note))


def blocker(how):
    def block(self):
        try:
            self.note("blocked")
            how(self)
        finally:
            self.note("unwound")

    return block


def chatter(self):
    while True:
        self.ctx.ref.is_alive  # noqa: B018


def sleep(_):
    time.sleep(1000)


async def releasing(stage, **options):
    def start(self):
        self.ctx.on_release(lambda: self.note("released"))

    return await stage.probe(start, shutdown_timeout=PATIENT, **options)


@pytest.mark.parametrize(
    ("place", "how"),
    [
        *((in_a_turn, how) for how in (spin, sleep, chatter)),
        *((place, sleep) for place in (in_an_async_turn, in_a_job, in_a_task, in_a_feed)),
    ],
)
async def test_a_kill_interrupts_the_only_actor_of_a_process(stage, place, how):
    ref, log = await releasing(stage)
    place(blocker(how))(ref)
    await log.read(1)
    assert await ref.kill() == Killed() and ref.explain() == f"{ref} killed ← kill() from outside"
    awaited = ["awaited"] * (place is in_an_async_turn)
    assert await log.read() == ["blocked", "unwound", *awaited, "released"]
    assert ref.cleanup_failure is None


@pytest.mark.ray_too
async def test_a_turn_timeout_interrupts_it_too(stage):
    ref, log = await releasing(stage, turn_timeout=1)
    error = await stopped(do(ref, blocker(spin)))
    assert error.reason == Killed() and "do() outlasted its turn_timeout" in str(error)
    await ref.wait_settled()
    assert await log.read() == ["blocked", "unwound", "released"]


@pytest.mark.only("ray")
async def test_a_kill_interrupts_a_python_loop_on_ray(stage):
    ref, log = await releasing(stage)
    ref.tell(Probe.do, blocker(spin))
    await log.read(1)
    assert await ref.kill() == Killed()
    assert await log.read() == ["blocked", "unwound", "released"]


async def test_a_kill_from_the_workers_own_thread_interrupts_it(stage):
    def doom(self):
        threading.Thread(target=self.ctx.ref.kill).start()
        spin()

    ref, log = await releasing(stage)
    assert (await stopped(do(ref, doom))).reason == Killed()
    await ref.wait_settled()
    assert await log.read() == ["released"]


async def test_a_turn_that_shares_its_process_is_not_interrupted(stage):
    top = await stage.system.spawn(DynamicSupervisor.spec().options(placement=stage.placement))
    spec = Probe.spec(log := await stage.log())
    ref = await top.ask(
        DynamicSupervisor.start_child, spec.options(restart="temporary", shutdown_timeout=PATIENT)
    )
    ref.tell(Probe.do, blocker(lambda self: time.sleep(0.3) or self.note("finished")))
    await log.read(1)
    assert await ref.kill() == Killed()
    assert await log.read() == ["blocked", "finished", "unwound"] and top.is_alive


@pytest.mark.parametrize("handler", ["logs", "raises"])
async def test_a_signal_handler_in_the_middle_of_a_write_leaves_whole_frames(
    stage, caplog, handler
):
    class Alarm(BaseException):
        pass

    def interfere(self):
        def handle(*_):
            if handler == "logs":
                logging.getLogger("app").warning("tick")
            elif armed:
                raise Alarm

        armed = False
        signal.signal(signal.SIGALRM, handle)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        for number in range(20):
            with suppress(Alarm):
                try:
                    armed = True
                    sink.tell(Probe.note, Freight(number, 2_000_000))
                finally:
                    armed = False
            sink.tell(Probe.note, -1)
        signal.setitimer(signal.ITIMER_REAL, 0)

    sink = await stage.system.spawn(Probe.spec(seen := []))
    ref, _ = await stage.probe()
    await do(ref, interfere)
    await sink.ask(Probe.note, -2)
    counts = Counter(map(int, seen))
    assert counts.pop(-1) == 20 and set(counts.values()) == {1}
    assert handler == "raises" or (len(counts) == 21 and "tick" in caplog.messages)


async def test_a_message_that_does_not_fit_in_memory_ends_the_process_for_one_reason(stage):
    class Capped(Actor):
        def on_start(self):
            import resource

            with open("/proc/self/statm") as sizes:
                size = int(sizes.read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (size + 20 * 2**20, -1))

        def size(self, data):
            return len(data)

    spec = Capped.spec().options(name="it", placement=stage.placement)
    await stage.system.spawn(Supervisor.spec(spec))
    address = stage.system.address("it", Capped).with_timeout(60)
    replies = [address.ask(Capped.size, bytes(size)) for size in (80_000_000, 1)]
    errors = await asyncio.gather(*replies, return_exceptions=True)
    assert {type(error) for error in errors} == {ActorStopped}
    assert {error.reason for error in errors} == {Failure("its channel failed with MemoryError()")}
    assert await address.ask(Capped.size, b"again") == 5


@pytest.mark.parametrize("end", ["stop", "kill"])
async def test_a_suspended_guardian_holds_up_no_ending(stage, end):
    ref, _ = await stage.probe()
    with suspended(await do(ref, lambda _: os.getppid())):
        getattr(ref, end)()
        assert await ref.wait_settled() in (Normal(), Killed())


async def test_a_spawn_from_a_worker_that_is_given_up_is_stopped(stage):
    async def give_up(self):
        spec = Probe.spec(self.log, lambda self: self.log.gate())
        spawning = asyncio.ensure_future(self.ctx.system.spawn(spec))
        await self.log.reached()
        spawning.cancel()

    ref, log = await stage.probe()
    await wait(ref, give_up)
    log.open()
    assert await log.read(1) == [("stop", Normal())]
