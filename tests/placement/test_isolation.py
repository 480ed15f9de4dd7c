"""What a process boundary adds: kills that always work, and messages that must be pickled."""

import asyncio
import ctypes
import os
import signal
import threading
from dataclasses import replace

import pytest

from exeunt import (
    Actor,
    AskTimeout,
    Failure,
    Killed,
    NoConnection,
    Normal,
    OnProcess,
    Pool,
    StartError,
    Supervisor,
    raises,
)
from exeunt.events import ActorExited, ChildRestarted
from tests.placement.cast import do, hold, hold_the_gil, spin, start_family, wait, whereabouts
from tests.placement.machine import descendants, is_running
from tests.probe import Declared, Probe, forever, resist, stopped

pytestmark = pytest.mark.only("process")


@pytest.mark.ray_too
@pytest.mark.parametrize("action", [spin, hold_the_gil])
async def test_a_kill_always_works_and_takes_the_whole_process(stage, events, action):
    ref, log = await stage.probe(shutdown_timeout=0.2)
    child = await wait(ref, lambda self: self.ctx.spawn(Probe.spec()))
    pid, _ = await do(ref, whereabouts)

    async def begin(self):
        await self.log.gate()
        action()

    busy = wait(ref, begin)
    await log.reached()
    log.open()
    with pytest.raises(AskTimeout):
        while True:
            await child.with_timeout(0.2).ask(Probe.note, "still there")
    assert await ref.kill() == Killed() == (await stopped(busy)).reason
    assert await ref.wait_settled() == Killed() == child.exit_reason
    assert not is_running(pid) and "kill() from outside" in child.explain()
    assert {(await events.wait_for(ActorExited)).ref for _ in range(2)} == {ref, child}


@pytest.mark.ray_too
@pytest.mark.parametrize("action", [spin, hold_the_gil])
async def test_turn_timeout_replaces_a_worker_that_hangs(stage, events, action):
    def start(self):
        self.note(os.getpid())

    log = await stage.log()
    await stage.system.spawn(
        Supervisor.spec(stage.spec(log, start, name="it", turn_timeout=0.2, shutdown_timeout=0.2))
    )
    address, [pid] = stage.system.address("it", Probe), await log.read(1)
    error = await stopped(do(address, action))
    assert error.reason == Killed() and "outlasted its turn_timeout" in str(error)
    await events.wait_for(ChildRestarted)
    assert not is_running(pid) and (await log.read(2))[1] != pid
    await address.send(Probe.note, 1)


async def test_a_start_that_hangs_fails_only_once_its_process_is_reaped(stage):
    for _ in range(3):
        with pytest.raises(StartError, match="start_timeout") as caught:
            await stage.probe(hold_the_gil, start_timeout=0.5, shutdown_timeout=0.1)
        assert caught.value.reason == Killed() and not descendants()


@pytest.mark.parametrize(
    "start",
    [
        lambda self: self.ctx.on_release(hold_the_gil),
        lambda self: bool(self.ctx.run_in_thread(threading.Event().wait)),
        lambda self: bool(self.ctx.start_job(resist(asyncio.Event()))),
    ],
    ids=["release", "thread", "job"],
)
async def test_what_would_be_stuck_is_ended_by_the_operating_system(stage, start):
    ref, _ = await stage.probe(start, shutdown_timeout=0.2)
    await ref.ask(Probe.note, "started")
    ref.stop()
    assert await ref.wait_settled() == Normal() and not descendants()


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda _: ctypes.string_at(0), "was ended by SIGSEGV"),
        (lambda _: os._exit(3), "exited with status 3"),
        (lambda _: os._exit(0), "exited with status 0"),
        (lambda _: os.kill(os.getpid(), signal.SIGKILL), "was ended by SIGKILL"),
    ],
)
async def test_a_crash_is_told_once_to_each_link_monitor_and_caller(stage, action, words, caplog):
    ref, _ = await stage.probe()
    watcher, log = await stage.probe(placement=None, trap_exit=True)
    await do(watcher, lambda self: setattr(self, "on_down", lambda down: self.note(down.reason)))
    await do(watcher, lambda self: self.ctx.link(ref) or self.ctx.monitor(ref))
    last, fatal, queued = ref.ask(Probe.note, "last"), do(ref, action), ref.ask(Probe.note, 1)
    reason = Failure(f"its process {words}")
    assert await last == "last"
    assert [(await stopped(reply)).reason for reply in (fatal, queued)] == [reason, reason]
    assert await ref.wait_settled() == reason
    await watcher.ask(Probe.note, "end")
    exit, *rest = await log.read()
    assert (exit.source, exit.reason, rest) == (ref, reason, [reason, "end"])
    assert [words in record.message for record in caplog.records] == [True]


async def test_an_answer_that_was_given_survives_a_crash_in_the_next_turn(stage):
    ref, _ = await stage.probe()
    answers = [do(ref, lambda _, n=n: n) for n in range(50)]
    fatal = do(ref, lambda _: os._exit(1))
    assert await asyncio.gather(*answers) == list(range(50))
    assert (await stopped(fatal)).may_have_run


async def test_the_last_reply_arrives_before_a_clean_exit(stage):
    ref, _ = await stage.probe()
    reply = do(ref, lambda self: self.ctx.stop() or bytes(10_000_000))
    assert await ref.wait_exit() == Normal()
    assert len(reply.result()) == 10_000_000 and await ref.wait_settled() == Normal()


@pytest.mark.parametrize("end", ["stop", "kill", "SIGKILL"])
async def test_settled_means_that_all_descendants_are_gone(stage, end):
    ref, _ = await stage.probe()
    pids = await do(ref, start_family)
    assert all(map(is_running, pids))
    if end == "SIGKILL":
        os.kill((await do(ref, whereabouts))[0], signal.SIGKILL)
    else:
        getattr(ref, end)()
    await ref.wait_settled()
    assert not any(map(is_running, pids)) and not descendants()


async def test_a_spawn_can_be_given_up_or_killed_at_any_iteration(stage):
    for iterations in range(8):
        start = asyncio.ensure_future(stage.system.spawn(stage.spec(name=f"n{iterations}")))
        for _ in range(iterations):
            await asyncio.sleep(0)
        start.cancel()
        await asyncio.wait([start])
        ref = stage.system.whereis(f"n{iterations}", Probe)
        ref.kill() if iterations % 2 else ref.stop()
    await stage.system.shutdown()
    assert not descendants()


@pytest.mark.ray_too
async def test_what_cannot_be_pickled_hurts_no_actor(stage):
    ref, _ = await stage.probe()
    for send in (ref.tell, ref.ask, ref.send):
        with pytest.raises(TypeError, match=r"arguments of note\(\) cannot be pickled"):
            send(Probe.note, threading.Lock())
    with pytest.raises(TypeError, match=r"result of do\(\) cannot be pickled"):
        await do(ref, lambda _: threading.Lock())

    class Unloadable:
        def __reduce__(self):
            return int, ("x",)

    for reply in (ref.ask(Probe.note, Unloadable()), do(ref, lambda _: Unloadable())):
        with pytest.raises(ValueError, match="invalid literal"):
            await reply
    assert await ref.ask(Probe.note, 1) == 1


async def test_a_spec_that_cannot_be_pickled_fails_for_the_spawner(stage, events):
    events.expect_panic(TypeError)
    with pytest.raises(StartError, match="cannot be pickled"):
        await stage.system.spawn(stage.spec(threading.Lock()))


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("flaw", ["cannot be pickled", "cannot be unpickled"])
async def test_an_error_that_cannot_travel_arrives_as_text(stage, events, flaw, declared):
    class Awkward(LookupError):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")
            self.lock = threading.Lock() if flaw == "cannot be pickled" else None

    class Thrower(Actor):
        def throw(self):
            raise Awkward(1, 2)

        @raises(Awkward)
        def declare(self):
            self.throw()

    events.expect_panic(Awkward)
    ref = await stage.system.spawn(Thrower.spec().options(placement=stage.placement))
    if declared:
        with pytest.raises(LookupError, match="1 and 2") as caught:
            await ref.ask(Thrower.declare)
        seen = type(caught.value).__name__, str(caught.value), str(caught.value.__cause__)
    else:
        panic = (await stopped(ref.ask(Thrower.throw))).reason
        seen = panic.type_name, panic.message, panic.traceback
    assert seen[:2] == ("Awkward", "1 and 2") and "in throw" in seen[2]


async def test_a_message_over_the_limit_is_refused_to_its_sender(stage):
    placement = OnProcess(max_message_size=10_000)
    ref, _ = await stage.probe(placement=placement)
    pool = await stage.system.spawn(Pool.spec(stage.spec(placement=placement), 1))
    for target in (ref, pool):
        with pytest.raises(ValueError, match="over the limit of 10,000"):
            target.tell(Probe.note, bytes(10_001))
        with pytest.raises(ValueError, match=r"result of do\(\) would take"):
            await do(target, lambda _: bytes(10_001))
        assert await target.ask(Probe.note, bytes(9_000)) == bytes(9_000)
    with pytest.raises(ValueError, match="max_message_size"):
        replace(placement, max_message_size=0)


async def test_a_send_waits_for_the_channel_and_a_tell_never_does(stage):
    ref, log = await stage.probe()
    pid, _ = await do(ref, whereabouts)
    await do(ref, lambda self: setattr(self, "note", lambda value: None))
    os.kill(pid, signal.SIGSTOP)
    assert all(ref.tell(Probe.note, bytes(100_000)) for _ in range(200))
    with pytest.raises(AskTimeout):
        await ref.with_timeout(0.1).send(Probe.note, 1)
    os.kill(pid, signal.SIGCONT)
    await ref.send(Probe.note, 2)
    assert await log.read() == []


async def test_a_message_is_copied_when_it_is_sent(stage):
    ref, _ = await stage.probe()
    items = [1]
    reply = ref.ask(Probe.note, items)
    items.append(2)
    assert await reply == [1]


@pytest.mark.ray_too
async def test_a_lost_process_ends_links_in_another(stage, where):
    first, log = await stage.probe()
    second, second_log = await stage.probe()
    await do(first, lambda self: self.ctx.link(second))
    await hold(second, second_log)
    first.tell(Probe.wait, forever)
    reason = NoConnection() if where == "ray" else Failure("its process exited with status 1")
    second.tell(Probe.do, lambda _: os._exit(1))
    second_log.open()
    assert await first.wait_exit() == reason and await log.read() == []


async def test_a_declared_error_from_a_script_class_is_caught_by_that_class(stage):
    class Local(Declared):
        pass

    def throw(_):
        raise Local

    ref, _ = await stage.probe()
    with pytest.raises(Local):
        await do(ref, throw)
