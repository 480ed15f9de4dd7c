"""Supervisors of placed children, and placed supervisors."""

import asyncio

import pytest

from exeunt import DynamicSupervisor, Killed, NoProc, Pool, Shutdown, StartError, Supervisor
from exeunt.events import ChildRestarted
from tests.placement.cast import do, hold, wait, whereabouts
from tests.probe import Probe, explode, forever, stopped


@pytest.fixture(params=["children", "supervisor"])
def tree(request, stage):
    """Spawns a supervisor, with either it or each of its children placed."""
    above, below = (None, stage.placement)[:: 1 if request.param == "children" else -1]

    def spawn(*children, **settings):
        spec = Supervisor.spec(*(child.options(placement=below) for child in children), **settings)
        return stage.system.spawn(spec.options(placement=above))

    return spawn


def named(name, log=None, **options):
    def start(self):
        self.log.append(f"start {name}")
        self.ctx.on_release(lambda: self.log.append(f"release {name}"))

    return Probe.spec(log, start).options(name=name, **options)


def comings_and_goings(entries):
    return [entry for entry in entries if isinstance(entry, str)]


@pytest.mark.ray_too
async def test_an_address_holds_messages_for_the_replacement(stage, tree, events, boom):
    log = await stage.log()
    supervisor = await tree(named("a", log))
    address = stage.system.address("a", Probe).with_timeout(60)
    error = await stopped(address.ask(Probe.crash))
    assert await asyncio.gather(*(address.ask(Probe.note, n) for n in range(3))) == [0, 1, 2]
    assert await log.read() == ["start a", ("stop", error.reason), "release a", "start a", 0, 1, 2]
    restart = await events.wait_for(ChildRestarted)
    assert (restart.supervisor, restart.id, restart.reason) == (supervisor, "a", error.reason)
    [child] = await supervisor.ask(Supervisor.children)
    assert (child.ref, child.restarts) == (stage.system.whereis("a", Probe), 1)


async def test_one_for_all_stops_in_reverse_and_starts_in_order(stage, tree, events):
    log = await stage.log()
    supervisor = await tree(*(named(n, log) for n in "abc"), strategy="one_for_all")
    stage.system.whereis("b", Probe).kill()
    await events.wait_for(ChildRestarted, lambda event: event.id == "c")
    await supervisor.stop()
    starts, releases = [f"start {n}" for n in "abc"], [f"release {n}" for n in "bcacba"]
    assert comings_and_goings(await log.read()) == [*starts, *releases[:3], *starts, *releases[3:]]


async def test_it_gives_up_and_says_why(stage, tree, boom):
    supervisor = await tree(named("a"), max_restarts=1)
    address = stage.system.address("a", Probe).with_timeout(60)
    for _ in range(2):
        await stopped(address.ask(Probe.crash))
    assert (await stopped(address.ask(Probe.note, 1))).reason == NoProc()
    assert await supervisor.wait_settled() == Shutdown("max_restarts")
    assert "2 restarts in 5 s" in supervisor.explain() and "crash(): Boom" in supervisor.explain()


async def test_a_failed_first_start_stops_those_before_it(stage, tree, boom):
    log = await stage.log()
    with pytest.raises(StartError, match="'b' failed to start") as caught:
        await tree(named("a", log), Probe.spec(start=explode).options(id="b"), named("c", log))
    assert caught.value.reason == Shutdown("failed_to_start_child")
    assert await log.read() == ["start a", ("stop", Shutdown()), "release a"]


async def test_a_child_that_will_not_stop_is_killed(stage, tree):
    supervisor = await tree(Probe.spec(stop=forever).options(name="a", shutdown_timeout=0.2))
    child = stage.system.whereis("a", Probe)
    await supervisor.ask(Supervisor.terminate_child, "a")
    assert child.exit_reason == Killed() and "gave up waiting after 0.2 s" in child.explain()
    assert await supervisor.ask(Supervisor.restart_child, "a") != child


async def test_an_address_outlasts_the_restart_of_a_placed_supervisor(stage):
    inner = Supervisor.spec(named("leaf")).options(name="inner", placement=stage.placement)
    await stage.system.spawn(Supervisor.spec(inner))
    leaf = stage.system.whereis("leaf", Probe)
    stage.system.whereis("inner", Supervisor).kill()
    await leaf.wait_exit()
    assert await do(stage.system.address("leaf", Probe), lambda self: self.ctx.ref) != leaf


async def test_racing_callers_share_one_dynamic_child(stage):
    supervisor = await stage.system.spawn(DynamicSupervisor.spec())
    spec = stage.spec(id="one")
    asks = (supervisor.ask(DynamicSupervisor.ensure_child, spec) for _ in range(5))
    [child] = set(await asyncio.gather(*asks))
    child.stop(Killed())
    await child.wait_exit()
    assert await supervisor.ask(DynamicSupervisor.ensure_child, spec) != child


@pytest.mark.ray_too
async def test_a_pool_gives_work_to_an_idle_worker_and_replaces_a_dead_one(stage, events, boom):
    log = await stage.log()
    pool = await stage.system.spawn(Pool.spec(stage.spec(log), size=2))
    await hold(pool, log)
    refs = await asyncio.gather(*(do(pool, lambda self: self.ctx.ref) for _ in range(5)))
    assert len(set(refs)) == 1
    await stopped(pool.ask(Probe.crash))
    assert await do(pool, lambda self: self.ctx.ref) == (await events.wait_for(ChildRestarted)).ref
    log.open()


async def test_a_placed_pool_keeps_its_workers_with_it(stage):
    pool = await stage.system.spawn(Pool.spec(Probe.spec(), 2).options(placement=stage.placement))
    assert len(set(await asyncio.gather(*(do(pool, whereabouts) for _ in range(6))))) == 1
    assert await wait(pool, lambda self: self.note_async([1])) == [1]
