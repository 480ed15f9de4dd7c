"""What a swarm has acknowledged is in its store, and no task's trouble there is another's."""

import asyncio
import os
import signal
import time

import pytest

from exeunt import _marks
from exeunt.swarm import Agent, HandoffError, Swarm, SwarmError
from exeunt.testing import idle
from tests import postgres
from tests.placement.machine import descendants, is_running
from tests.probe import forever, now, pending
from tests.store.stores import (
    doubled,
    full_disk,
    heartbeats,
    line_of,
    nested,
    on_postgres,
    on_sqlite,
    output_of,
    program,
    tune,
)
from tests.swarm.crew import Shelf, shelved, started, statuses

real_time = pytest.mark.real_time


@real_time
async def test_a_task_whose_parts_pass_the_stores_limit_together_is_stored(system, store_url):
    async def large(work):
        await go.wait()
        work.emit("😀" * 250_001)
        return "😀" * 250_000

    go, agents = asyncio.Event(), {"large": large}
    async with Swarm(system, agents, store=store_url, max_message_size=2_000_000) as swarm:
        id = await started(swarm, "large")
        await swarm.send(id, "😀" * 1_000_000)
        with pytest.raises(SwarmError, match=r"The inbox of .* over the limit"):
            await swarm.send(id, "😀" * 1_000_000)
        with pytest.raises(HandoffError, match=r"The note .* over the limit"):
            await swarm.handoff(id, note="😀" * 2_000_000)
        go.set()
        [task] = await swarm.collect("team")
    async with Swarm(system, agents, store=store_url) as swarm:
        assert await swarm.status(id) == task and task.status == "done" and task.truncated


async def test_a_result_over_the_limit_fails_its_task_alone(system):
    async def agent(work):
        return results[work.task]

    results = {"deep": nested(201), "doubled": doubled(), "large": "x" * 2**22, "": nested(200)}
    async with shelved(system, {"it": agent}, Shelf()) as swarm:
        for text in results:
            await started(swarm, "it", text)
        tasks = await swarm.collect("team")
    assert [task.status for task in tasks] == ["failed"] * 3 + ["done"]
    assert all("cannot be stored" in task.error for task in tasks[:3])


@real_time
@on_sqlite
async def test_a_cancel_on_a_full_disk_raises_and_is_stored_once_it_can_be(system, crew, store_url):
    async with Swarm(system, crew.agents, store=store_url, max_team_size=1) as swarm:
        running, queued = await started(swarm, "a"), await started(swarm, "a")
        with full_disk():
            for id in (queued, running, running):
                with pytest.raises(SwarmError, match=r"not stored.*disk is full"):
                    await swarm.cancel(id)
        assert crew.log == ["+a t", "-a t"]
    async with Swarm(system, crew.agents, store=store_url) as swarm:
        assert await statuses(swarm) == ["a cancelled"] * 2


async def test_a_cancel_that_has_not_settled_survives_a_crash(system, crew):
    async with shelved(system, crew.agents, shelf := Shelf()) as swarm:
        assert (await swarm.cancel(await started(swarm, "slow"), timeout=0)).status == "running"
        (survivor := Shelf()).kept = dict(shelf.kept)
    async with shelved(system, crew.agents, survivor) as swarm:
        assert await swarm.adopt_orphans() == [] and await statuses(swarm) == ["slow cancelled"]


class SlowShelf(Shelf):
    """Each write takes `seconds`."""

    seconds = 0

    async def write(self, put, delete):
        await asyncio.sleep(self.seconds)
        await super().write(put, delete)


async def test_a_cancel_waits_out_a_locked_store_once_whatever_is_ahead_of_it(system, crew):
    async with shelved(system, crew.agents, shelf := SlowShelf()) as swarm:
        id = await started(swarm, "a")
        shelf.seconds, shelf.fails = 5, lambda items: True
        ahead = [swarm.spawn("team", "a", "refused") for _ in range(50)]
        refusals = asyncio.gather(*ahead, swarm.cancel(id, None), return_exceptions=True)
        await crew.works["a"].ctx.ref.wait_exit()
        assert now() == 0
        assert all(isinstance(refusal, SwarmError) for refusal in await refusals)
        assert now() == 5
        shelf.seconds, shelf.fails = 0, lambda items: False


async def behind_a_locked_spawn(swarm, shelf, seconds=5, fails=True):
    shelf.seconds, shelf.fails = seconds, lambda items: fails
    return await pending(asyncio.gather(swarm.spawn("other", "b", "u"), return_exceptions=True))


async def test_a_cancel_behind_a_locked_store_keeps_its_timeout(system, crew):
    async with shelved(system, crew.agents, shelf := SlowShelf()) as swarm:
        id = await started(swarm, "a")
        spawning = await behind_a_locked_spawn(swarm, shelf)
        with pytest.raises(SwarmError, match="not stored"):
            await swarm.cancel(id, timeout=1)
        assert now() == pytest.approx(1.1) and crew.log == ["+a t", "-a t"]
        shelf.seconds, shelf.fails = 0, lambda items: False
        await spawning
        assert await statuses(swarm) == ["a cancelled"]


async def test_a_result_in_the_backlog_is_not_lost_to_a_cancel_that_overtakes_it(system, crew):
    async with shelved(system, crew.agents, shelf := SlowShelf()) as swarm:
        id = await started(swarm, "a")
        await behind_a_locked_spawn(swarm, shelf, fails=False)
        shelf.seconds = 0
        await crew.open("t")
        assert (await swarm.cancel(id)).result == "did t"


@pytest.mark.parametrize(("locked_for", "answered_at"), [(1, 2), (5, 2.1)])
async def test_a_collects_timeout_counts_from_the_call(system, crew, locked_for, answered_at):
    async with shelved(system, crew.agents, shelf := SlowShelf()) as swarm:
        await started(swarm, "a")
        await behind_a_locked_spawn(swarm, shelf, locked_for, fails=False)
        shelf.seconds = 0
        [task] = await swarm.collect("team", timeout=2)
        assert now() == pytest.approx(answered_at) and task.status == "running"


async def test_a_handoff_whose_time_passes_in_the_backlog_leaves_its_source_alone(system, crew):
    async with shelved(system, crew.agents, shelf := SlowShelf()) as swarm:
        id = await started(swarm, "a")
        spawning = await behind_a_locked_spawn(swarm, shelf, fails=False)
        shelf.seconds = 0
        with pytest.raises(HandoffError, match="no successor"):
            await swarm.handoff(id, timeout=2)
        assert now() == pytest.approx(2.1)
        await spawning
        assert await statuses(swarm) == ["a running"] and "-a t" not in crew.log


@pytest.mark.parametrize("settles_in_time", [True, False])
async def test_a_handoff_has_a_successor_only_if_its_caller_gets_it(system, crew, settles_in_time):
    async with shelved(system, crew.agents, shelf := SlowShelf()) as swarm:
        id = await started(swarm, "deaf")
        handoff = await pending(
            asyncio.gather(swarm.handoff(id, "a", timeout=2), return_exceptions=True)
        )
        await behind_a_locked_spawn(swarm, shelf, fails=False)
        shelf.seconds = 0
        await asyncio.sleep(1 if settles_in_time else 3)
        await crew.open("deaf")
        [answer] = await handoff
        assert isinstance(answer, HandoffError) != settles_in_time
        assert len(await statuses(swarm)) == 1 + settles_in_time


async def test_closing_stops_members_at_once_and_waits_out_a_locked_store_twice(system):
    async def agent(work):
        try:
            await forever()
        finally:
            asked.append(now())
            await asyncio.sleep(int(work.task))

    asked, agents = [], {"a": Agent(agent, shutdown_timeout=60), "b": agent}
    async with shelved(system, agents, shelf := SlowShelf()) as swarm:
        for seconds in (0, 6, 7, 12):
            await started(swarm, "a", str(seconds))
        await behind_a_locked_spawn(swarm, shelf)
    assert asked == [0] * 4 and now() == 12 + 5


async def test_a_cancel_is_not_acknowledged_while_its_retry_is_under_way(system, crew):
    async with shelved(system, crew.agents, shelf := SlowShelf()) as swarm:
        id = await started(swarm, "a")
        shelf.seconds, shelf.fails = 0.3, lambda items: True
        for _ in range(10):
            with pytest.raises(SwarmError, match="not stored"):
                await swarm.cancel(id)
            await asyncio.sleep(0.25)
        shelf.fails = lambda items: False
        assert (await swarm.cancel(id)).status == "cancelled"


async def test_closing_does_not_wait_for_a_backlog_to_be_stored(system, crew):
    async with shelved(system, crew.agents, shelf := SlowShelf()) as swarm:
        shelf.seconds = 0.5
        ahead = [swarm.spawn("team", "a", "t") for _ in range(50)]
        spawning = await pending(asyncio.gather(*ahead, return_exceptions=True))
    assert now() < 2 and len(shelf.kept) == 1
    assert [isinstance(one, SwarmError) for one in await spawning] == [False] + [True] * 49


async def test_members_make_only_so_many_handoffs_in_one_chain(system):
    async def agent(work):
        runs.append(work.id)
        if len(runs) in (3, 5):
            await forever()
        await work.handoff()

    runs, shelf, limits = [], Shelf(), {"max_handoffs": 5, "max_history": 1}
    async with shelved(system, {"it": agent}, shelf, **limits) as swarm:
        await started(swarm, "it")
    async with shelved(system, {"it": agent}, shelf, **limits) as swarm:
        assert [task.result for task in await swarm.adopt_orphans()] == [None]
        await idle()
        await swarm.handoff(runs[-1])  # which neither counts nor starts the count again
        [last] = await swarm.collect("team")
    assert len(set(runs)) == 7
    assert last.status == "failed" and "HandoffError" in last.error and "is 5" in last.error


async def test_two_agents_cannot_hand_one_task_back_and_forth_for_ever(system):
    async def agent(work):
        await work.handoff()

    async with Swarm(system, {"it": agent}) as swarm:
        await started(swarm, "it")
        assert await statuses(swarm) == ["it handed_off"] * 100 + ["it failed"]


@real_time
@on_postgres
async def test_a_stall_of_the_loop_costs_nothing(system, crew, store_url, monkeypatch):
    tune(monkeypatch, heartbeat=0.05, term=1.5)
    async with Swarm(system, crew.agents, store=store_url) as swarm:
        await started(swarm, "a")
        time.sleep(2)
        await heartbeats(swarm._store)
        await started(swarm, "b")
        assert await statuses(swarm) == ["a running", "b running"]


@real_time
@on_postgres
async def test_a_swarm_outlives_its_session_but_not_a_frozen_one(
    system, crew, store_url, monkeypatch
):
    tune(monkeypatch, heartbeat=0.05, term=600)
    swarm = await Swarm(system, crew.agents, store=store_url).__aenter__()
    await started(swarm, "a")
    postgres.end_sessions(store_url)
    await heartbeats(swarm._store)
    await started(swarm, "b")
    assert await statuses(swarm) == ["a running", "b running"]
    with postgres.frozen(store_url):
        tune(monkeypatch, term=0.1, deadline=0.5)
        await crew.works["a"].ctx.ref.wait_settled()
        await swarm.__aexit__(None, None, None)


@real_time
@on_sqlite
async def test_another_process_opens_what_this_one_has_stored(system, store_url):
    async def agent(work):
        work.emit("x" * 300_000)
        await (forever() if work.note else work.handoff(note="yours"))

    read = """
from exeunt import System
from exeunt.swarm import Swarm
async with System() as s, Swarm(s, {"it": lambda work: "ok"}, store=sys.argv[1]) as swarm:
    await swarm.adopt_orphans()
    print([(task.result, len(task.output)) for task in await swarm.collect("team")])
"""
    async with Swarm(system, {"it": agent}, store=store_url) as swarm:
        id = await started(swarm, "it")
        while not (await swarm.status(id)).successor:
            await asyncio.sleep(0.01)
    assert await output_of(read, store_url) == "[(None, 250000), ('ok', 0)]"


DOOMED = """
from exeunt import System
from exeunt.swarm import Command, Swarm
agents = {"it": Command(["sh", "-c", "setsid sleep 1000 & echo $!; wait"])}
sys.modules["exeunt.swarm._task_store"]._PROCESSES_END = 0
async with System() as s, Swarm(s, agents, store=sys.argv[1]) as swarm:
    task = await swarm.spawn("team", "it", "")
    while not (pid := (await swarm.status(task.id)).output):
        await asyncio.sleep(0.01)
    print(pid)
    await asyncio.Event().wait()
"""


@real_time
@on_sqlite
@pytest.mark.parametrize("how", ["adopt", "cancel"])
async def test_what_outlived_a_swarm_and_its_guardian_is_ended_first(
    system, store_url, how, monkeypatch
):
    async with program(DOOMED, store_url) as doomed:
        tool, family = int(await line_of(doomed)), descendants(doomed.pid)
        doomed.send_signal(signal.SIGSTOP)
        for pid in sorted(family - {tool}, key=lambda pid: -len(descendants(pid))):
            os.kill(pid, signal.SIGKILL)
    try:
        async with Swarm(system, {"it": lambda work: is_running(tool)}, store=store_url) as swarm:
            [task] = await swarm.collect("team", timeout=0)
            with monkeypatch.context() as patch:
                patch.setattr(_marks, "end_marked", lambda mark, patience: [tool])
                assert await swarm.adopt_orphans() == [] and is_running(tool)
                with pytest.raises(SwarmError, match="may still be running"):
                    await swarm.cancel(task.id)
            await (swarm.adopt_orphans() if how == "adopt" else swarm.cancel(task.id))
            [task] = await swarm.collect("team")
            assert task.is_final and not task.result and not is_running(tool)
    finally:
        if is_running(tool):
            os.kill(tool, signal.SIGKILL)
