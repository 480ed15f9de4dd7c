import asyncio
import threading

import pytest

from exeunt import Failure, Killed, OnProcess, Shutdown, Supervisor
from exeunt.chart_actor import ChartActor
from exeunt.charts import Scope, SendParent, SendTo, StepFailed
from exeunt.events import ChildRestarted
from exeunt.testing import idle
from tests.charts.making import a_to_b, build, chart, fail, say
from tests.probe import forever, now

AGAIN = {"AGAIN": {"target": "a", "reenter": True}, "LEAVE": "left"}


async def run(system, config, **tables):
    effects = []
    return await system.spawn(
        ChartActor.spec(build(config, **tables), on_effect=effects.append)
    ), effects


async def states(ref):
    await idle()
    return (await ref.ask(ChartActor.snapshot))["states"]


async def test_equal_events_take_a_transition_once_though_a_sender_is_cancelled(system):
    ref, effects = await run(system, a_to_b(actions=say("once")))
    senders = [asyncio.ensure_future(ref.ask(ChartActor.fire, "GO")) for _ in range(100)]
    senders[0].cancel()
    await asyncio.wait(senders)
    assert (effects, await states(ref)) == (["once"], ["b"])


@pytest.mark.simulate(seeds=10)
async def test_a_timer_and_the_event_that_leaves_its_state_give_one_transition(system):
    a = {"after": {1000: "late"}, "on": AGAIN, "exit": say("exit")}
    ref, effects = await run(system, chart(a=a, late={}, left={}))
    await asyncio.sleep(1)
    await ref.ask(ChartActor.fire, "LEAVE")
    assert await states(ref) in (["late"], ["left"]) and effects == ["exit"]


async def test_re_entry_starts_a_timer_and_a_service_anew(system):
    async def job(step):
        calls.append(step.scope)
        try:
            await forever()
        except asyncio.CancelledError:
            return "stale"

    calls = []
    a = {"after": {1000: "late"}, "invoke": {"src": "job", "onDone": "left"}, "on": AGAIN}
    ref, _ = await run(system, chart(a=a, late={}, left={}), services={"job": job})
    await asyncio.sleep(0.5)
    await ref.ask(ChartActor.fire, "AGAIN", scope=Scope({"tenant": 7}, timeout=60))
    assert await ref.ask(ChartActor.wait_for, "late") and now() == 1.5
    assert [scope.values for scope in calls] == [{}, {"tenant": 7}]


@pytest.mark.real_time
async def test_a_blocking_service_sees_that_its_state_was_left(system):
    def job(step):
        scopes.append(step.scope)
        begun.set()
        free.wait()

    scopes, begun, free = [], threading.Event(), threading.Event()
    config = chart(a={"invoke": {"src": "job"}, "on": AGAIN}, left={})
    ref, _ = await run(system, config, services={"job": job})
    await asyncio.to_thread(begun.wait)
    await ref.ask(ChartActor.fire, "LEAVE")
    await idle()
    free.set()
    assert scopes[0].cancelled


async def test_a_failed_service_is_on_error_or_else_the_end(system):
    async def job(step):
        fail(step)

    invoke = {"src": "job", "onError": {"target": "b", "actions": "why"}}
    config = chart(a={"invoke": invoke}, b={"invoke": {"src": "job"}})
    why = {"why": lambda step: step.event.payload}
    ref, effects = await run(system, config, services={"job": job}, actions=why)
    error = {"type": "KeyError", "message": "'oops'"}
    assert await ref.wait_exit() == Failure(error) and effects == [error]


async def test_a_failed_step_goes_to_its_caller_or_else_to_the_supervisor(system, events):
    events.expect_panic(StepFailed)
    bad = {"actions": [say("never"), "fail"]}
    machine = build(chart(a={"on": {"GO": bad}, "after": {1000: bad}}), actions={"fail": fail})
    effects = []
    spec = ChartActor.spec(machine, on_effect=effects.append).options(name="chart")
    await system.spawn(Supervisor.spec(spec))
    for event, error in (("GO", StepFailed), (7, TypeError)):
        with pytest.raises(error):
            await system.address("chart", ChartActor).ask(ChartActor.fire, event)
    await events.wait_for(ChildRestarted)
    assert (now(), effects) == (1, [])


def family():
    on = {"PING": {"actions": "pong"}, "CRASH": {"actions": "fail"}, "END": "z"}
    pong = {"pong": lambda step: SendParent("PONG", dict(step.scope.values)), "fail": fail}
    child = build(chart(x={"on": on}, z={"type": "final", "output": "bye"}), actions=pong)
    heard = {"actions": "heard"}
    invoke = {"id": "kid", "src": "kid", "onDone": heard, "onError": heard}
    a = {"invoke": invoke, "on": {**AGAIN, "TELL": {"actions": "tell"}, "PONG": heard}}
    actions = {"tell": lambda s: SendTo("kid", s.event.payload), "heard": lambda s: s.event.payload}
    return {"config": chart(a=a, left={}), "children": {"kid": child}, "actions": actions}


def child_of(system):
    return [actor.ref for actor in system.snapshot()][1:]


@pytest.mark.simulate(seeds=5)
async def test_a_child_is_an_actor_that_ends_with_its_state(system, events):
    events.expect_panic(StepFailed)
    ref, effects = await run(system, **family())
    [first] = child_of(system)
    await ref.ask(ChartActor.fire, "TELL", "PING", scope=Scope({"tenant": 7}))
    await idle()
    await ref.ask(ChartActor.fire, "AGAIN")
    assert first.exit_reason == Shutdown() and len(child_of(system)) == 1
    for last_word in ("END", "CRASH"):
        await ref.ask(ChartActor.fire, "TELL", last_word)
        assert await states(ref) == ["a"] and child_of(system) == []
        await ref.ask(ChartActor.fire, "AGAIN")
    assert effects[:2] == [{"tenant": 7}, "bye"] and effects[2]["type"] == "StepFailed"
    [last] = child_of(system)
    assert await ref.kill() == Killed() == await last.wait_exit()


@pytest.mark.real_time
async def test_it_runs_in_a_process(system):
    spec = ChartActor.spec(build(**family())).options(placement=OnProcess())
    ref = await system.spawn(spec)
    result = await ref.ask(ChartActor.fire, "LEAVE", scope=Scope({"tenant": 7}, timeout=60))
    assert list(result.trace) == [("exit", "a"), ("enter", "left")]


async def test_a_snapshot_that_cannot_be_taken_fails_its_caller_and_not_the_actor(system):
    context = {}
    context["self"] = context
    ref, _ = await run(system, a_to_b(), context=context)
    with pytest.raises(TypeError, match="contains itself"):
        await ref.ask(ChartActor.snapshot)
    assert (await ref.ask(ChartActor.fire, "GO")).trace.outcome == "committed"
