import asyncio

import pytest

from exeunt import ActorStopped, ActorStuck, ChildError, DynamicSupervisor, Shutdown, StartError
from exeunt.testing import idle
from tests.probe import Probe, block, child_of, explode, now, pending, resist

start_child = DynamicSupervisor.start_child
ensure_child = DynamicSupervisor.ensure_child
terminate_child = DynamicSupervisor.terminate_child


def pause(seconds):
    return lambda self: asyncio.sleep(seconds)


async def test_it_goes_on_serving_while_children_start_and_stop(system):
    supervisor = await system.spawn(DynamicSupervisor.spec())
    spec = Probe.spec(start=pause(2), stop=pause(3))
    refs = await asyncio.gather(*(supervisor.ask(start_child, spec) for _ in range(4)))
    assert now() == 2
    leaving = await pending(supervisor.ask(terminate_child, refs[0]))
    children = await supervisor.ask(DynamicSupervisor.children)
    assert ([child.ref for child in children], now()) == (refs[1:], 2)
    await leaving
    await supervisor.stop()
    assert now() == 8 and {ref.exit_reason for ref in refs} == {Shutdown()}


async def test_a_child_counts_toward_the_limit_until_it_has_settled(system):
    supervisor = await system.spawn(DynamicSupervisor.spec(max_children=1))
    ref = await supervisor.ask(start_child, Probe.spec().options(restart="temporary"))
    await child_of(ref, stop=pause(2))
    await ref.stop()
    with pytest.raises(ChildError, match="raise max_children") as caught:
        await supervisor.ask(start_child, Probe.spec())
    assert caught.value.kind == "max_children"
    await ref.wait_settled()
    await supervisor.ask(start_child, Probe.spec())


async def test_racing_ensures_start_one_child(system):
    supervisor = await system.spawn(DynamicSupervisor.spec())
    spec = Probe.spec(start=pause(1)).options(id=("user", 7))
    refs = await asyncio.gather(*(supervisor.ask(ensure_child, spec) for _ in range(20)))
    assert set(refs) == {await supervisor.ask(ensure_child, spec)} and len(system.snapshot()) == 2
    with pytest.raises(ValueError, match=r"options\(id="):
        await supervisor.ask(ensure_child, Probe.spec())


@pytest.mark.parametrize("restart", ["temporary", "permanent"])
@pytest.mark.parametrize("how", ["stop", "terminate"])
async def test_ensure_waits_out_an_exiting_holder(system, how, restart):
    supervisor = await system.spawn(DynamicSupervisor.spec())
    spec = Probe.spec(stop=pause(2)).options(id="a", restart=restart)
    old = await supervisor.ask(ensure_child, spec)
    old.stop() if how == "stop" else supervisor.ask(terminate_child, "a")
    new = await supervisor.ask(ensure_child, spec)
    assert (now(), old.is_alive, new.is_alive, len(system.snapshot())) == (2, False, True, 2)


async def test_ensure_does_not_wait_on_a_stuck_holder(system):
    supervisor = await system.spawn(DynamicSupervisor.spec())
    spec = Probe.spec().options(id="a", restart="temporary")
    old = await supervisor.ask(ensure_child, spec)
    gate = await block(old, resist)
    old.kill()
    with pytest.raises(ActorStuck):
        await supervisor.ask(ensure_child, spec)
    gate.set()
    await old.wait_settled()
    assert await supervisor.ask(ensure_child, spec) != old


async def test_each_ensure_hears_of_a_failed_start_and_nothing_is_left(system, boom):
    supervisor = await system.spawn(DynamicSupervisor.spec())
    spec = Probe.spec(start=explode).options(id="a")
    asks = [supervisor.ask(ensure_child, spec) for _ in range(3)]
    assert {type(error) for error in await asyncio.gather(*asks, return_exceptions=True)} == {
        StartError
    }
    assert await supervisor.ask(DynamicSupervisor.children) == []


@pytest.mark.parametrize("how", ["terminate", "shutdown"])
async def test_a_child_that_is_still_starting_is_stopped_in_order(system, how):
    log = []
    supervisor = await system.spawn(DynamicSupervisor.spec())
    supervisor.ask(start_child, Probe.spec(log, pause(1)).options(id="a"))
    await idle()
    await (supervisor.ask(terminate_child, "a") if how == "terminate" else supervisor.stop())
    await idle()
    assert (log, now()) == ([("stop", Shutdown())], 1)
    assert len(system.snapshot()) == (how == "terminate")


@pytest.mark.parametrize(("how", "outcome"), [("stop", type(None)), ("kill", ActorStopped)])
async def test_a_terminate_under_way_is_answered_when_the_supervisor_ends(system, how, outcome):
    supervisor = await system.spawn(DynamicSupervisor.spec())
    child = await supervisor.ask(start_child, Probe.spec(stop=pause(1)))
    leaving = await pending(supervisor.ask(terminate_child, child))
    getattr(supervisor, how)()
    assert type(*await asyncio.gather(leaving, return_exceptions=True)) is outcome
