import asyncio

import pytest

from exeunt import AskTimeout, Backoff, Killed, Normal, Pool, Shutdown, StartError, Supervisor
from exeunt.events import ChildRestarted, DeadLetter
from exeunt.testing import idle
from tests.probe import Probe, block, explode, forever, now, pending, stopped


def nap(seconds):
    async def nap(self):
        await asyncio.sleep(seconds)
        self.log.append(now())
        return self.ctx.ref

    return nap


async def test_each_message_goes_to_an_idle_worker(system):
    pool = await system.spawn(Pool.spec(Probe.spec(), size=2))
    slow, *quick = await asyncio.gather(*(pool.ask(Probe.wait, nap(s)) for s in (4, 1, 1, 1, 1)))
    assert now() == 4 and len(set(quick)) == 1 and slow not in quick


async def test_a_crash_fails_one_request_and_the_backlog_waits_for_the_replacement(system, boom):
    pool = await system.spawn(Pool.spec(Probe.spec(), size=1))
    crashed, after = pool.ask(Probe.crash), pool.ask(Probe.note, 1)
    assert (await stopped(crashed)).may_have_run
    assert await after == 1


async def test_a_worker_is_busy_until_its_turn_ends_whatever_becomes_of_the_reply(system):
    log = []
    pool = await system.spawn(Pool.spec(Probe.spec(log), size=2))
    deferred = await pending(pool.ask(Probe.do, lambda self: self.ctx.defer()))
    with pytest.raises(AskTimeout):
        await pool.with_timeout(1).ask(Probe.wait, nap(4))
    await asyncio.gather(*(pool.ask(Probe.wait, nap(1)) for _ in "ab"))
    assert log == [2, 3]
    deferred.cancel()


async def test_the_pool_has_the_workers_deadline_and_its_own_mailbox(system, events):
    log = []
    pool = await system.spawn(Pool.spec(Probe.spec(log), size=1).options(mailbox=1))
    gate = await block(pool)
    with pytest.raises(AskTimeout, match=r"in 5 s.*Probe.ask_timeout"):
        await pool.ask(Probe.note, "late")
    assert [pool.tell(Probe.note, n) for n in (1, 2)] == [True, False]
    waiting = await pending(pool.send(Probe.note, 3))
    gate.set()
    await waiting
    await idle()
    assert log == [1, 3] and len(events.of(DeadLetter)) == 1
    with pytest.raises(TypeError, match="no handler children"):
        pool.ask(Supervisor.children)


@pytest.mark.parametrize(("how", "done"), [("drain", [10, 10, 20]), ("stop", [10, 10])])
async def test_running_turns_finish_and_only_a_drain_handles_the_backlog(system, how, done):
    log = []
    pool = await system.spawn(Pool.spec(Probe.spec(log), size=2))
    for _ in range(3):
        pool.tell(Probe.wait, nap(10))
    await idle()
    ending = getattr(pool, how)()
    late = pool.with_timeout(None).ask(Probe.note, "late")
    assert await ending == (await stopped(late)).reason == Normal()
    assert log == [*done, *[("stop", Shutdown())] * 2]


async def test_a_shutdown_handles_the_backlog_through_a_crash(system, boom):
    log = []
    pool = await system.spawn(Pool.spec(Probe.spec(log), size=1))
    pool.tell(Probe.crash)
    pool.tell(Probe.note, "after")
    await system.shutdown()
    assert log[1:] == ["after", ("stop", Shutdown())]


@pytest.mark.parametrize(
    ("backlog", "stop_first", "at"), [(0, False, 5), (1, False, 10), (0, True, 5)]
)
async def test_a_hung_worker_cannot_hold_up_a_shutdown(system, backlog, stop_first, at):
    pool = await system.spawn(Pool.spec(Probe.spec(), size=1))
    hung = pool.with_timeout(None).ask(Probe.wait, forever)
    for _ in range(backlog):
        pool.tell(Probe.note, 1)
    await idle()
    if stop_first:
        await pending(pool.stop())
    await system.shutdown()
    assert ((await stopped(hung)).reason, now()) == (Killed(), at)


async def test_it_gives_up_like_any_supervisor_and_fails_its_backlog(system, boom):
    pool = await system.spawn(Pool.spec(Probe.spec(), size=1, max_restarts=0))
    pool.tell(Probe.crash)
    assert (await stopped(pool.ask(Probe.note, 1))).reason == Shutdown("max_restarts")


async def test_it_ends_with_its_last_temporary_worker(system):
    pool = await system.spawn(Pool.spec(Probe.spec().options(restart="temporary"), size=2))
    for _ in range(2):
        pool.tell(Probe.do, lambda self: self.ctx.stop())
    assert await pool.wait_exit() == Shutdown("no_workers")


async def test_a_worker_that_fails_to_start_fails_the_pool(system, boom):
    log = []
    spec = Probe.spec(log, lambda self: explode() if log else log.append("first"))
    with pytest.raises(StartError) as caught:
        await system.spawn(Pool.spec(spec, size=3))
    assert caught.value.reason == Shutdown("failed_to_start_child")
    assert log == ["first", ("stop", Shutdown())]


async def test_messages_sent_during_its_start_and_its_restart_are_handled(system):
    pool = Pool.spec(Probe.spec(start=lambda self: asyncio.sleep(1)), size=2).options(name="pool")
    system.spawn(Supervisor.spec(pool))
    await idle()
    address = system.address("pool", Probe)
    assert await address.ask(Probe.note, 1) == 1
    await system.whereis("pool", Probe).kill()
    assert (await address.ask(Probe.note, 2), now()) == (2, 4)


async def test_a_pool_of_pools(system):
    pool = await system.spawn(Pool.spec(Pool.spec(Probe.spec(), size=2), size=2))
    assert await asyncio.gather(*(pool.ask(Probe.note, n) for n in range(9))) == list(range(9))


async def test_a_hung_worker_cannot_keep_it_from_giving_up(system, boom):
    pool = await system.spawn(Pool.spec(Probe.spec(), size=2, max_restarts=0))
    pool.tell(Probe.wait, forever)
    pool.tell(Probe.crash)
    assert (await pool.wait_exit(), now()) == (Shutdown("max_restarts"), 5)


async def test_a_worker_in_a_turn_of_its_own_is_not_idle(system):
    pool = await system.spawn(Pool.spec(Probe.spec(), size=2))
    gate = await block(system.snapshot()[1].ref)
    assert (await pool.ask(Probe.note, 1), await pool.ask(Probe.note, 2), now()) == (1, 2, 0)
    gate.set()


async def test_workers_that_die_idle_are_forgotten(system):
    pool = await system.spawn(Pool.spec(Probe.spec(), size=1, max_restarts=None))
    for _ in range(5):
        await system.snapshot()[1].ref.kill()
        await idle()
    assert len(pool._target._idle) == 1


@pytest.mark.parametrize("restart", ["permanent", "temporary"])
async def test_a_worker_retires_after_max_tasks_and_that_is_no_restart(system, events, restart):
    worker = Probe.spec().options(restart=restart, backoff=Backoff(9, 9))
    pool = await system.spawn(Pool.spec(worker, size=2, max_restarts=0, max_tasks=3))
    workers = await asyncio.gather(*(pool.ask(Probe.wait, nap(0.1)) for _ in range(30)))
    assert [workers.count(one) for one in set(workers)] == [3] * 10 and now() == pytest.approx(1.5)
    await idle()
    assert {one.exit_reason for one in workers} == {Shutdown("max_tasks")}
    assert pool.is_alive and events.of(ChildRestarted) == []
    assert [actor.restarts for actor in system.snapshot()] == [0] * 3


async def test_a_worker_retires_only_once_it_has_answered(system):
    def put_off(self):
        self.ctx.tell_after(1, (deferred := self.ctx.defer()).reply, self.ctx.ref)
        return deferred

    pool = await system.spawn(Pool.spec(Probe.spec(), size=1, max_tasks=1))
    assert len(set(await asyncio.gather(*(pool.ask(Probe.do, put_off) for _ in "abc")))) == 3
    with pytest.raises(ValueError, match="max_tasks"):
        Pool.spec(Probe.spec(), size=1, max_tasks=0)


async def test_a_pool_that_gives_up_tells_its_waiting_callers_at_once(system, boom):
    worker = Probe.spec().options(shutdown_timeout=60)
    pool = await system.spawn(Pool.spec(worker, size=2, max_restarts=0))
    pool.tell(Probe.wait, forever)
    pool.tell(Probe.crash)
    for _ in ("waiting", "late"):
        error = await stopped(pool.ask(Probe.note, 1))
        assert error.reason == Shutdown("max_restarts") and not error.may_have_run
        assert "gave up" in str(error) and "Boom" in str(error)
    assert now() == 0 and pool.is_alive


async def test_a_timeout_behind_an_exit_does_not_advise_a_longer_one(system):
    pool = await system.spawn(Pool.spec(Probe.spec(), size=1))
    gate = await block(pool)
    pool.stop()
    with pytest.raises(AskTimeout, match=r"on its way out.*stop\(\)") as caught:
        await pool.ask(Probe.note, 1)
    assert "ask_timeout" not in str(caught.value)
    gate.set()
