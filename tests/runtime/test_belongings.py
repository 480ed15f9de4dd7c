"""Timers, jobs, threads and resources."""

import asyncio
import gc
import sqlite3
import sys
import threading
from contextlib import asynccontextmanager, closing, contextmanager, suppress

import anyio
import pytest

from exeunt import ActorStopped, Failure, Killed, Normal, Panic, StartError
from exeunt.testing import idle
from tests.probe import Boom, Probe, block, explode, forever, now, pending, probe, stopped

PANIC = Panic(Boom("boom"))


async def fail_after(seconds, error=None):
    await asyncio.sleep(seconds)
    raise error or Boom("boom")


async def test_timers_run_bound_methods_as_turns(system):
    class Ticker(Probe):
        def on_start(self):
            self.ctx.tell_after(2.5, self._tick, "once")
            self.ctx.tell_every(1, self._tick, word="again")

        async def _tick(self, word):
            self.log.append((now(), word))

    log = []
    await system.spawn(Ticker.spec(log))
    await asyncio.sleep(3.5)
    assert log == [(1, "again"), (2, "again"), (2.5, "once"), (3, "again")]


async def test_a_cancelled_timer_is_never_handled_even_if_queued(system):
    async def change_mind(self):
        timer = self.ctx.tell_after(1, self.note, "late")
        await asyncio.sleep(2)
        timer.cancel()

    ref, log = await probe(system)
    await ref.ask(Probe.wait, change_mind)
    await idle()
    assert log == []


async def test_ticks_do_not_pile_up(system):
    ref, log = await probe(system, lambda self: self.ctx.tell_every(1, lambda: self.note(now())))
    gate = await block(ref)
    await asyncio.sleep(10.5)
    gate.set()
    await asyncio.sleep(2)
    assert log == [10.5, 11, 12]


async def test_a_job_runs_beside_the_mailbox_and_then_hears_however_it_ended(system, events):
    def start(self):
        self.ctx.start_job(asyncio.sleep(1, "value"), self.note)
        self.ctx.start_job(fail_after(2), self.note)
        self.ctx.start_job(forever(), self.note).cancel()

    ref, log = await probe(system, start)
    assert await ref.ask(Probe.do, lambda self: now()) == 0
    await asyncio.sleep(3)
    cancelled, succeeded, failed = log
    assert [job.cancelled() for job in log] == [True, False, False]
    assert succeeded.result() == "value"
    with pytest.raises(Boom):
        failed.result()
    with pytest.raises(asyncio.CancelledError):
        cancelled.result()


async def test_then_waits_until_a_cancelled_job_has_unwound(system):
    async def unwind():
        try:
            await forever()
        finally:
            await asyncio.sleep(2)

    ref, log = await probe(system)
    job = await ref.ask(
        Probe.do, lambda self: self.ctx.start_job(unwind(), lambda _: self.note(now()))
    )
    await idle()
    job.cancel()
    with pytest.raises(asyncio.InvalidStateError):
        job.result()
    await asyncio.sleep(3)
    assert log == [2] and job.cancelled()


@pytest.mark.parametrize("error", [Boom("boom"), SystemExit(3), asyncio.CancelledError()])
async def test_a_failed_job_with_no_then_is_a_panic(system, events, error):
    events.expect_panic(type(error))
    ref, log = await probe(system, lambda self: self.ctx.start_job(fail_after(1, error)))
    assert (await ref.wait_exit(), log) == (Panic(error), [("stop", Panic(error))])
    assert "panic in the job fail_after()" in ref.explain()


async def test_jobs_are_cancelled_when_the_running_turn_is_over_and_before_the_releases(system):
    async def job():
        try:
            await forever()
        finally:
            log.append(("cancelled", now()))
            await asyncio.sleep(0.5)
            log.append("unwound")

    def start(self):
        self.ctx.start_job(job())
        self.ctx.on_release(lambda: log.append("released"))

    ref, log = await probe(system, start)
    ref.tell(Probe.wait, lambda self: asyncio.sleep(2))
    await idle()
    await ref.stop()
    assert log == [("stop", Normal()), ("cancelled", 2), "unwound", "released"]


async def test_a_task_given_as_a_job_is_cancelled_even_if_the_job_had_not_begun(system):
    task = asyncio.create_task(forever())
    ref, _ = await probe(system, lambda self: (self.ctx.start_job(task), self.ctx.stop()))
    await ref.wait_settled()
    assert task.cancelled()


async def test_a_job_that_fails_as_it_is_cancelled_is_a_cleanup_failure(system, boom):
    async def job():
        try:
            await forever()
        finally:
            explode()

    ref, _ = await probe(system, lambda self: self.ctx.start_job(job()))
    await idle()
    assert (await ref.stop(), ref.cleanup_failure) == (Normal(), PANIC)


@pytest.mark.parametrize("kind", ["async", "blocking"])
async def test_listen_takes_one_item_at_a_time_and_closes_its_source(system, kind):
    def blocking():
        try:
            for n in range(100):
                taken.append(n)
                yield n
        finally:
            taken.append("closed")

    async def asynchronous():
        with closing(blocking()) as items:
            for item in items:
                yield item

    async def handle(item):
        if item == 2:
            reached.set()
            await forever()

    taken, reached = [], asyncio.Event()
    source = asynchronous() if kind == "async" else blocking()
    ref, _ = await probe(system, lambda self: self.ctx.listen(source, handle))
    await reached.wait()
    await idle()
    assert taken == [0, 1, 2]
    ref.kill()
    await ref.wait_settled()
    assert taken == [0, 1, 2, "closed"]


async def test_listen_reads_on_one_thread_and_reports_its_end(system):
    def rows():
        with closing(sqlite3.connect(":memory:")) as db:
            yield from db.execute("values (1), (2)")

    done = asyncio.Event()
    _, log = await probe(
        system, lambda self: self.ctx.listen(rows(), self.note, lambda job: done.set())
    )
    await done.wait()
    assert log == [(1,), (2,)]


async def test_a_source_that_fails_is_a_panic(system, boom):
    ref, log = await probe(system, lambda self: self.ctx.listen(map(explode, [1]), self.note))
    assert (await ref.wait_exit(), len(log)) == (PANIC, 1)


async def test_run_in_thread_gives_its_result_or_its_error(system, events):
    events.expect_panic(SystemExit)
    ref, _ = await probe(system)
    ident = await ref.ask(Probe.wait, lambda self: self.ctx.run_in_thread(threading.get_ident))
    assert ident != threading.get_ident()
    error = await stopped(ref.ask(Probe.wait, lambda self: self.ctx.run_in_thread(sys.exit, 3)))
    assert error.reason == Panic(SystemExit(3))


@pytest.mark.real_time
async def test_settling_waits_for_a_thread_and_publication_does_not(system):
    gate, before = threading.Event(), threading.active_count()
    ref, _ = await probe(system)
    ref.tell(Probe.wait, lambda self: self.ctx.run_in_thread(gate.wait))
    await idle()
    assert await ref.kill() == Killed()
    settled = await pending(ref.wait_settled())
    gate.set()
    await settled
    assert threading.active_count() == before


@contextmanager
def plain(log, name):
    try:
        yield name
    except ActorStopped as error:
        log.append((name, error.reason))
        raise
    log.append((name, "clean"))


@asynccontextmanager
async def asynchronous(log, name):
    task = asyncio.current_task()
    with plain(log, name):
        try:
            yield name
        finally:
            await asyncio.sleep(0.1)
            assert asyncio.current_task() is task


@pytest.mark.parametrize(
    ("end", "seen"),
    [
        (lambda ref: ref.stop(), "clean"),
        (lambda ref: ref.kill(), Killed()),
        (lambda ref: ref.exit(Failure(1)), Failure(1)),
        (lambda ref: ref.tell(Probe.crash), PANIC),
    ],
)
async def test_resources_are_released_in_reverse_on_every_exit(system, boom, end, seen):
    async def own(self):
        assert await self.ctx.enter(plain(log, "a")) == "a"
        assert await self.ctx.enter(asynchronous(log, "b")) == "b"
        self.ctx.on_release(lambda: log.append("c"))

    log = []
    ref, _ = await probe(system, own)
    end(ref)
    await ref.wait_exit()
    assert (log, ref.cleanup_failure) == (["c", ("b", seen), ("a", seen)], None)


async def test_a_failed_start_releases_what_it_had_before_the_spawn_fails(system, boom):
    async def own(self):
        await self.ctx.enter(asynchronous(log, "a"))
        explode()

    log = []
    with pytest.raises(StartError):
        await probe(system, own)
    assert log == [("a", PANIC)]


async def test_a_failed_release_leaves_the_reason_and_the_other_releases_alone(system, boom):
    def own(self):
        self.ctx.on_release(lambda: self.log.append("last"))
        self.ctx.on_release(lambda: fail_after(1, Boom("second")))
        self.ctx.on_release(explode)

    ref, log = await probe(system, own)
    assert (await ref.stop(), ref.cleanup_failure, log[1:]) == (Normal(), PANIC, ["last"])


@asynccontextmanager
async def anyio_client(log, name, work=forever):
    try:
        async with anyio.create_task_group() as group:
            group.start_soon(work)
            yield
            group.cancel_scope.cancel()
    finally:
        log.append(name)


@pytest.mark.parametrize("how", ["kill", "stop"])
async def test_two_anyio_clients_close_with_no_cancel_scope_error(system, how):
    async def own(self):
        await self.ctx.enter(anyio_client(log, "first"))
        await self.ctx.enter(anyio_client(log, "second"))

    log = []
    ref, _ = await probe(system, own)
    await getattr(ref, how)()
    assert (log, ref.cleanup_failure, now()) == (["second", "first"], None, 0)


async def test_a_keeper_that_fails_early_is_a_panic(system, events):
    events.expect_panic(ExceptionGroup)
    client = anyio_client([], "client", lambda: fail_after(1))
    ref, _ = await probe(system, lambda self: self.ctx.enter(client))
    assert isinstance((await ref.wait_exit()).error.exceptions[0], Boom)
    assert "the keeper of anyio_client" in ref.explain() and ref.cleanup_failure is None


async def test_a_manager_that_fails_to_enter_raises_in_the_turn(system):
    @asynccontextmanager
    async def broken():
        yield explode()

    async def own(self):
        with pytest.raises(Boom):
            await self.ctx.enter(broken())

    ref, _ = await probe(system, own)
    assert (await ref.stop(), ref.cleanup_failure) == (Normal(), None)


@pytest.mark.parametrize("iterations", range(10))
@pytest.mark.parametrize("how", ["kill", "give up"])
async def test_whatever_was_entered_is_left_whenever_the_turn_is_cut_off(system, how, iterations):
    class Resource:
        async def __aenter__(self):
            await asyncio.sleep(0)
            log.append("in")

        async def __aexit__(self, *_):
            await asyncio.sleep(0)
            log.append("out")

    log = []
    ref, _ = await probe(system)
    job = await ref.ask(Probe.do, lambda self: self.ctx.start_job(self.ctx.enter(Resource())))
    for _ in range(iterations):
        await asyncio.sleep(0)
    if how == "give up":
        job.cancel()
        await idle()
    ref.kill()
    await ref.wait_settled()
    assert log in ([], ["in", "out"]) and (ref.cleanup_failure, now()) == (None, 0)
    assert log or iterations < 5


async def test_a_dead_actor_can_own_nothing_more(system):
    ref, _ = await probe(system)
    ctx = await ref.ask(Probe.do, lambda self: self.ctx)
    await ref.stop()
    for late in (
        lambda: ctx.start_job(forever()),
        lambda: ctx.spawn(Probe.spec()),
        lambda: ctx.on_release(print),
        lambda: ctx.run_in_thread(print),
    ):
        with pytest.raises(ActorStopped, match="can start nothing"):
            late()


async def test_a_thread_that_a_plain_handler_returns_is_part_of_its_turn(system, events):
    events.expect_panic(SystemExit)
    ref, _ = await probe(system)
    assert await ref.ask(Probe.do, lambda self: self.ctx.run_in_thread(len, "ab")) == 2
    error = await stopped(ref.ask(Probe.do, lambda self: self.ctx.run_in_thread(sys.exit, 3)))
    assert error.reason == Panic(SystemExit(3))


async def test_the_error_of_a_thread_that_no_one_awaits_is_logged(system, caplog):
    ref, _ = await probe(system, lambda self: [self.ctx.run_in_thread(explode)])
    ref.stop()
    await ref.wait_settled()
    gc.collect()
    assert "No one awaited the thread explode() of Probe#1, which raised Boom" in caplog.text


async def test_each_cancel_cancels_a_job_once_more(system):
    async def swallow_one():
        with suppress(asyncio.CancelledError):
            await forever()
        await forever()

    ref, log = await probe(system)
    job = await ref.ask(Probe.do, lambda self: self.ctx.start_job(swallow_one(), self.note))
    for _ in range(2):
        await idle()
        assert log == []
        job.cancel()
    await idle()
    assert log == [job] and job.cancelled()
