"""Rules X1 to X3: the phases, the causes and their precedence."""

import asyncio
import gc
import time
import weakref

import pytest

from exeunt import (
    Actor,
    Down,
    Exit,
    Failure,
    Kill,
    Killed,
    NoProc,
    Normal,
    Panic,
    Shutdown,
    StartError,
)
from exeunt._runtime import Cell, signals
from exeunt.events import ActorExited, DeadLetter
from exeunt.testing import idle
from tests.probe import (
    Boom,
    Probe,
    block,
    child_of,
    explode,
    forever,
    link,
    monitor,
    now,
    pending,
    probe,
    stopped,
)

PANIC = Panic(Boom("boom"))
X = Failure("x")

# How it is caused; whether the running turn finishes, the backlog is handled, on_stop runs; why.
CAUSES = {
    "stop": (lambda ref: ref.stop(X), True, False, True, X),
    "stop(Kill())": (lambda ref: ref.stop(Kill()), True, False, True, Kill()),
    "drain": (lambda ref: ref.drain(X), True, True, True, X),
    "signal": (lambda ref: ref.exit(X), False, False, False, X),
    "kill": (lambda ref: ref.kill(), False, False, False, Killed()),
    "Kill() signal": (lambda ref: ref.exit(Kill()), False, False, False, Killed()),
}


@pytest.mark.parametrize("row", CAUSES.values(), ids=CAUSES)
async def test_x2_causes(system, events, row):
    cause, finishes, handles, stops, reason = row

    async def turn(gate):
        await gate.wait()
        log.append("turn")

    ref, log = await probe(system)
    gate = await block(ref, turn)
    ref.tell(Probe.note, "backlog")
    cause(ref)
    await idle()
    gate.set()
    assert await ref.wait_exit() == ref.exit_reason == reason
    assert log == ["turn"] * finishes + ["backlog"] * handles + [("stop", reason)] * stops
    await idle()
    assert [letter.why for letter in events.of(DeadLetter)] == ["dropped"] * (not handles)
    assert events.of(ActorExited) == [ActorExited(ref, reason)]


async def test_x2_ctx_stop_lets_its_own_turn_answer(system):
    ref, log = await probe(system)
    assert await ref.ask(Probe.do, lambda self: (self.ctx.stop(X), "bye")[1]) == "bye"
    assert (await ref.wait_exit(), log) == (X, [("stop", X)])


@pytest.mark.parametrize("method", [Probe.do, Probe.wait])
@pytest.mark.parametrize(
    "error", [Boom, SystemExit, KeyboardInterrupt, GeneratorExit, asyncio.CancelledError]
)
async def test_x2_any_base_exception_is_a_panic_of_that_actor_alone(system, events, method, error):
    def fail(self):
        raise error

    events.expect_panic(error)
    (ref, log), (other, _) = await probe(system), await probe(system)
    assert (await stopped(ref.ask(method, fail))).may_have_run
    assert (await ref.wait_exit(), log) == (Panic(error()), [("stop", Panic(error()))])
    assert await other.ask(Probe.note_async, 1) == 1


@pytest.mark.parametrize("busy", [False, True])
async def test_x2_a_cancellation_that_is_not_the_runtimes_is_a_panic(system, events, busy):
    async def own_task(self):
        return asyncio.current_task()

    async def clean_up(self):
        async with asyncio.timeout(2):
            self.log.append(await asyncio.sleep(1, asyncio.current_task().cancelling()))

    events.expect_panic(asyncio.CancelledError)
    ref, log = await probe(system, stop=clean_up)
    task = await ref.ask(Probe.wait, own_task)
    if busy:
        await block(ref)
    task.cancel()
    assert (await ref.wait_exit()).type_name == "CancelledError"
    assert log[1:] == [0]


@pytest.mark.parametrize("where", ["__init__", "on_start"])
async def test_x2_a_failed_start_skips_on_stop(system, events, boom, where):
    log = []
    cls = type("Broken", (Probe,), {where: explode})
    with pytest.raises(StartError, match=rf"Broken#1 panic in {where}\(\)") as caught:
        await system.spawn(cls.spec(log))
    assert (caught.value.reason, log) == (PANIC, [])
    assert isinstance(caught.value.__cause__, Boom)
    assert (await events.wait_for(ActorExited)).reason == PANIC


async def test_x2_a_fault_in_the_runtime_is_a_panic_that_skips_on_stop(system, boom, monkeypatch):
    ref, log = await probe(system, turn_timeout=1)
    monkeypatch.setattr(Cell, "turn_began", explode)
    error = await stopped(ref.ask(Probe.note_async, 1))
    assert (error.reason, log) == (PANIC, [])
    assert "panic in the runtime" in ref.explain()


async def test_a_fault_in_the_runtime_on_the_way_from_a_thread_leaves_no_one_waiting(
    system, boom, monkeypatch
):
    ref, _ = await probe(system)
    monkeypatch.setattr(Cell, "admit", explode)
    with pytest.raises(Boom):
        await asyncio.to_thread(lambda: ref.with_timeout(None).ask(Probe.note, 1).result())
    assert ref.is_alive
    monkeypatch.setattr(signals, "stop", explode)
    assert await asyncio.to_thread(lambda: ref.stop().result()) == PANIC


async def test_x1_stop_overtakes_a_drain_and_10000_messages_and_a_fast_timer(system):
    ref, log = await probe(system)
    await ref.ask(Probe.do, lambda self: self.ctx.tell_every(0.001, self.note, "tick"))
    gate = await block(ref)
    await asyncio.sleep(1)
    for n in range(10_000):
        ref.tell(Probe.note, n)
    ref.drain(X)
    ref.stop()
    gate.set()
    assert (await ref.wait_exit(), log) == (Normal(), [("stop", Normal())])


async def test_x1_nothing_completes_while_on_stop_is_held(system):
    gate = asyncio.Event()
    ref, _ = await probe(system, stop=lambda self: gate.wait(), name="a")
    watcher, log = await probe(system, trap_exit=True)
    waits = [await pending(ref.stop(X)), await pending(ref.wait_settled())]
    request = await pending(ref.with_timeout(None).ask(Probe.note, 1))
    await link(watcher, ref)
    watch = await monitor(watcher, ref)
    await asyncio.sleep(3600)
    assert ref.is_alive and ref.exit_reason is None and system.whereis("a", Probe) == ref
    assert ref.tell(Probe.note, 2) and log == [] and not any(wait.done() for wait in waits)
    gate.set()
    assert await asyncio.gather(*waits) == [X, X]
    assert (await stopped(request)).reason == X
    await idle()
    assert log == [Exit(ref, X), Down(watch, ref, X)]


async def test_x1_between_the_death_point_and_publication(system):
    gate = asyncio.Event()
    ref, _ = await probe(system, start=lambda self: self.ctx.on_release(gate.wait), name="a")
    (early, early_log), (late, late_log) = [await probe(system, trap_exit=True) for _ in "ab"]
    await link(early, ref)
    published = await pending(ref.stop(X))
    assert (ref.is_alive, ref.exit_reason, system.whereis("a", Probe)) == (False, X, None)
    assert (await stopped(ref.ask(Probe.note, 1))).reason == NoProc()
    ref.kill()
    await link(late, ref)
    await link(early, ref)
    await idle()
    assert (early_log, late_log) == ([], [Exit(ref, NoProc())])
    gate.set()
    assert await published == X
    await idle()
    assert early_log == [Exit(ref, X)]


async def test_x1_once_a_parent_has_settled_its_counting_child_never_moves(system):
    parent, _ = await probe(system)
    _, log = await child_of(
        parent,
        start=lambda self: self.ctx.tell_every(0.1, self.note, "count"),
        stop=lambda self: asyncio.sleep(2),
    )
    await asyncio.sleep(1)
    await parent.stop()
    assert now() == 1
    await parent.wait_settled()
    seen = list(log)
    assert now() == 3
    await asyncio.sleep(10)
    assert log == seen and "count" in seen


@pytest.mark.parametrize(("timeout", "killed_at"), [(0, 5), (1, 5), (8, 8)])
async def test_x1_an_orphan_is_killed_after_its_timeout_and_at_least_5_s(
    system, timeout, killed_at
):
    parent, _ = await probe(system)
    child, _ = await child_of(parent, stop=forever, shutdown_timeout=timeout)
    parent.stop()
    await parent.wait_settled()
    assert (now(), child.exit_reason) == (killed_at, Killed())
    assert f"outlived its parent by {killed_at} s" in child.explain()


@pytest.mark.parametrize("how", ["unlinked", "untrapped"])
async def test_x1_a_child_that_otp_spares_passes_to_the_system(system, how):
    parent, _ = await probe(system)
    child, log = await child_of(parent, trap_exit=how == "unlinked")
    if how == "unlinked":
        await parent.ask(Probe.do, lambda self: self.ctx.unlink(child))
    parent.stop()
    await parent.wait_settled()
    await asyncio.sleep(60)
    assert [(info.ref, info.depth) for info in system.snapshot()] == [(child, 0)]
    await system.shutdown()
    assert (child.exit_reason, log) == (Shutdown(), [("stop", Shutdown())] * (how == "unlinked"))


async def test_x1_a_name_is_free_only_once_its_holder_has_settled(system):
    old, _ = await probe(system, name="a")
    await child_of(old, stop=lambda self: asyncio.sleep(2))
    await old.stop()
    spawn = await pending(probe(system, name="a"))
    assert system.whereis("a", Probe) is None
    new, _ = await spawn
    assert now() == 2 and system.whereis("a", Probe) == new != old


async def test_x1_a_wait_for_a_name_ends_at_the_start_timeout(system):
    old, _ = await probe(system, name="a")
    await child_of(old, stop=lambda self: asyncio.sleep(4))
    await old.stop()
    with pytest.raises(StartError, match="the wait for its name outlasted"):
        await probe(system, name="a", start_timeout=1)
    await probe(system, name="a")
    assert now() == 4


@pytest.mark.parametrize("fault", ["raise", "attribute", "closure", "group", "kill", "stop"])
async def test_x1_a_dead_instance_is_dropped_without_the_collector(system, events, fault):
    class Doomed(Actor):
        def on_start(self):
            self.ctx.tell_every(1, self.end)
            self.ctx.start_job(forever(self), self.end)
            self.ctx.on_release(lambda: self)
            instances.append(weakref.ref(self))

        async def end(self):
            def inner():
                raise Boom(len(vars(self)))

            if fault == "attribute":
                return self.missing
            if fault == "group":
                try:
                    inner()
                except Boom as error:
                    raise ExceptionGroup("", [error]) from None
            if fault in ("kill", "stop"):
                getattr(self.ctx.ref, fault)()
                return await asyncio.sleep(0)
            return inner() if fault == "closure" else explode(self)

    instances = []
    events.expect_panic(Exception)
    ref = await system.spawn(Doomed.spec())
    gc.disable()
    try:
        ref.tell(Doomed.end)
        await ref.wait_settled()
        await idle()
        assert instances[0]() is None
    finally:
        gc.enable()


async def test_x1_nothing_recurses_along_links_or_down_a_tree(system):
    first = last = (await probe(system))[0]
    for _ in range(3000):
        last, _ = await child_of(last)
    last.kill()
    assert await first.wait_settled() == Killed()
    assert len(first.explain()) < 1000 and first.explain().endswith("kill() from outside")


async def test_x3_a_kill_replaces_any_reason_and_nothing_replaces_it(system):
    async def linger(gate):
        try:
            await gate.wait()
        finally:
            await asyncio.sleep(0.5)

    ref, _ = await probe(system, trap_exit=False)
    await block(ref, linger)
    for cause in (ref.stop, lambda: ref.exit(X), ref.kill, lambda: ref.exit(X), ref.stop):
        cause()
        await idle()
    assert (await ref.wait_exit(), now()) == (Killed(), 0.5)


async def test_x3_the_first_signal_replaces_a_stop_and_cancels_on_stop(system):
    ref, _ = await probe(system, stop=forever, trap_exit=False)
    await pending(ref.stop(Shutdown()))
    ref.exit(X)
    ref.exit(Failure("second"))
    assert (await ref.wait_exit(), ref.cleanup_failure) == (X, None)


async def test_x3_a_second_stop_changes_nothing(system):
    ref, log = await probe(system)
    assert await asyncio.gather(ref.stop(X), ref.stop()) == [X, X]
    assert (await ref.kill(), log) == (X, [("stop", X)])


async def test_x3_an_error_in_on_stop_is_the_reason_unless_that_is_a_panic(system, events):
    events.expect_panic(Boom, KeyError)
    clean, _ = await probe(system, stop=explode)
    assert (await clean.stop(), clean.cleanup_failure) == (PANIC, None)
    crashed, _ = await probe(system, stop=lambda self: {}["k"])
    crashed.tell(Probe.crash)
    assert (await crashed.wait_exit(), crashed.cleanup_failure) == (PANIC, Panic(KeyError("k")))


async def test_x3_an_error_from_cancelled_code_is_a_cleanup_failure(system, boom):
    async def fail_on_cancel(gate):
        try:
            await gate.wait()
        finally:
            explode()

    ref, _ = await probe(system)
    await block(ref, fail_on_cancel)
    assert (await ref.kill(), ref.cleanup_failure) == (Killed(), PANIC)
    assert "its cleanup failed with Boom('boom')" in ref.explain()


@pytest.mark.parametrize("kill_first", [False, True])
async def test_a_reply_and_a_kill_in_one_iteration(system, kill_first):
    async def wait_for_answer(self):
        await other.ask(Probe.do, lambda self: self.note(self.ctx.defer()))
        self.log.append("went on")

    (ref, log), (other, deferreds) = await probe(system), await probe(system)
    ref.tell(Probe.wait, wait_for_answer)
    ref.tell(Probe.note, "next")
    await idle()
    for act in (ref.kill, lambda: deferreds[0].reply(1))[:: 1 if kill_first else -1]:
        act()
    assert (await ref.wait_exit(), log) == (Killed(), [])


async def test_a_turn_that_is_killed_by_the_handler_it_awaits_goes_no_further(system):
    async def provoke(self):
        await other.ask(Probe.do, lambda _: (ref.kill(), 1)[1])
        self.log.append("went on")

    (ref, log), (other, _) = await probe(system), await probe(system)
    ref.tell(Probe.wait, provoke)
    assert (await ref.wait_exit(), log) == (Killed(), [])


@pytest.mark.parametrize("iterations", range(8))
@pytest.mark.parametrize("how", ["kill", "stop", "drain"])
async def test_an_exit_at_each_iteration_of_a_life_is_clean(system, events, how, iterations):
    async def pause(self):
        await asyncio.sleep(0)

    log = []
    start = system.spawn(Probe.spec(log, pause, pause).options(name="a"))
    ref = system.whereis("a", Probe)
    request = ref.ask(Probe.wait, pause)
    for _ in range(iterations):
        await asyncio.sleep(0)
    reason = await getattr(ref, how)()
    await asyncio.gather(start, request, ref.wait_settled(), return_exceptions=True)
    assert reason == (Killed() if how == "kill" else Normal()) and now() == 0
    assert log == [("stop", Normal())] * (how != "kill")


async def test_a_start_or_a_turn_that_takes_too_long_is_killed(system):
    with pytest.raises(StartError, match="start_timeout of 60 s") as caught:
        await probe(system, start=forever)
    assert (caught.value.reason, now()) == (Killed(), 60)
    ref, _ = await probe(system, start=lambda self: asyncio.sleep(3), turn_timeout=2)
    for _ in range(3):
        await ref.ask(Probe.wait, lambda self: asyncio.sleep(1.5))
    assert (await stopped(ref.ask(Probe.wait, forever))).reason == Killed()
    assert now() == 69.5 and "wait() outlasted its turn_timeout of 2 s" in ref.explain()


@pytest.mark.real_time
@pytest.mark.parametrize("method", [Probe.do, Probe.wait])
async def test_a_turn_that_blocked_past_its_timeout_is_killed_afterwards(system, method):
    async def blocking(self):
        time.sleep(0.03)

    ref, _ = await probe(system, turn_timeout=0.01)
    action = blocking if method is Probe.wait else lambda self: time.sleep(0.03)
    assert (await stopped(ref.ask(method, action))).reason == Killed()
