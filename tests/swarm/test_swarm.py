import asyncio
import shutil
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from exeunt import OnProcess
from exeunt.store import AlreadyOwned
from exeunt.swarm import Agent, Command, HandoffError, Retryable, Swarm, SwarmError
from exeunt.testing import idle
from tests import postgres
from tests.placement.machine import is_running
from tests.probe import forever, now, pending
from tests.store.stores import epoch, held_up, until
from tests.swarm.crew import Shelf, shelved, started, statuses


async def test_a_full_team_queues_in_order_up_to_its_limit(system, crew):
    async with Swarm(system, crew.agents, max_team_size=2, max_queue=2) as swarm:
        for text in "1234":
            await started(swarm, "a", text)
        with pytest.raises(SwarmError, match="queue of 2 are full"):
            await started(swarm, "a")
        assert (await swarm.spawn("other", "b", "5")).status == "running"
        for text in "21345":
            await crew.open(text)
        assert [task.result for task in await swarm.collect("team")] == [f"did {n}" for n in "1234"]
        assert [line[-1] for line in crew.log if line[:2] == "+a"] == list("1234")


@pytest.mark.parametrize(
    ("error", "attempts"),
    [(Retryable, 3), (KeyError, 1), (SystemExit, 1), (asyncio.CancelledError, 1)],
)
async def test_only_a_retryable_failure_is_relaunched_and_not_for_ever(system, error, attempts):
    async def agent(work):
        raise error

    async with Swarm(system, {"it": agent}) as swarm:
        await started(swarm, "it")
        [task] = await swarm.collect("team")
    assert (task.status, task.error, task.attempts) == ("failed", error.__name__, attempts)


async def test_a_member_that_is_killed_fails_its_task_alone(system, crew):
    async with Swarm(system, crew.agents) as swarm:
        id, _ = await started(swarm, "a"), await started(swarm, "b")
        crew.works["a"].ctx.ref.kill()
        assert await statuses(swarm) == ["a failed", "b running"]
        assert "killed" in (await swarm.status(id)).error


async def test_cancel_waits_for_settling_and_beats_a_handoff(system, crew):
    async with Swarm(system, crew.agents, max_team_size=1) as swarm:
        running, queued = await started(swarm, "slow"), await started(swarm, "a")
        assert (await swarm.cancel(queued)).status == "cancelled"
        handoff = await pending(swarm.handoff(running, "b"))
        assert (await swarm.cancel(running, timeout=0.5)).status == "running"
        assert ((await swarm.cancel(running)).status, now()) == ("cancelled", 0.999)
        with pytest.raises(HandoffError, match="cancelled"):
            await handoff
    assert crew.log == ["+slow t", "-slow t"]


async def test_an_inbox_has_limits_and_wakes_its_reader(system, crew):
    async with Swarm(system, crew.agents, max_inbox=2, max_message_size=5) as swarm:
        id = await started(swarm, "a")
        inbox = crew.works["a"].inbox
        reading = await pending(inbox.get())
        for text in ("one", "two", "three"):
            await swarm.send(id, text)
        for text, words in (("four", "is full"), ("eleven", "limit is 5"), (4, "a string")):
            with pytest.raises(SwarmError, match=words):
                await swarm.send(id, text)
        assert (await reading, await swarm.inbox(id)) == ("one", ["two", "three"])
        assert [await inbox.get(wait=False) for _ in range(3)] == ["two", "three", None]
        reading = await pending(inbox.get())
        successor = await swarm.handoff(id)
        with pytest.raises(SwarmError, match=successor.id):
            await swarm.send(id, "late")
        assert await reading is None


async def test_a_read_that_is_given_up_or_beaten_loses_no_message(system, crew):
    async with Swarm(system, crew.agents) as swarm:
        id = await started(swarm, "a")
        given_up, *readers = [await pending(crew.works["a"].inbox.get()) for _ in range(3)]
        sending = asyncio.gather(swarm.send(id, "one"), swarm.send(id, "two"))
        await asyncio.sleep(0)
        given_up.cancel()
        await sending
        assert sorted(await asyncio.gather(*readers)) == ["one", "two"]


async def test_what_returns_for_a_handoff_that_closing_aborts_is_not_done(system):
    async def agent(work):
        work.ctx.on_release(lambda: asyncio.sleep(1))
        with suppress(asyncio.CancelledError):
            await forever()

    async with shelved(system, {"it": agent}, shelf := Shelf()) as swarm:
        handoff = await pending(swarm.handoff(await started(swarm, "it")))
    assert isinstance(handoff.exception(), HandoffError)
    assert [item["status"] for item in shelf.kept.values()] == ["pending"]


async def test_a_schedule_skips_runs_while_the_last_or_its_successor_goes_on(system, crew):
    async with Swarm(system, crew.agents) as swarm:
        schedule = await swarm.schedule("team", "a", "t", every=10)
        [first] = await swarm.collect("team", timeout=15)
        await swarm.handoff(first.id, "b")
        assert len(await swarm.collect("team", timeout=20)) == 2
        await crew.open("t")
        await asyncio.sleep(20)
        await swarm.unschedule(schedule)
        await asyncio.sleep(100)
        assert await statuses(swarm) == ["a handed_off", "b done", "a done", "a done"]


async def test_closing_cancels_all_and_answers_those_who_wait(system, crew):
    async with Swarm(system, crew.agents, max_team_size=1) as swarm:
        await started(swarm, "slow"), await started(swarm, "a")
        collecting = await pending(swarm.collect("team"))
    assert [task.status for task in await collecting] == ["cancelled"] * 2 and not system.snapshot()
    with pytest.raises(SwarmError, match="has closed"):
        await started(swarm, "a")


async def test_a_queue_outlasts_a_store_that_fails_for_a_while(system, crew):
    async with shelved(system, crew.agents, shelf := Shelf(), max_team_size=1) as swarm:
        await started(swarm, "a"), await started(swarm, "b", "next")
        shelf.fails = lambda items: now() < 5
        await crew.open("t")
        with pytest.raises(SwarmError, match="disk is full"):
            await started(swarm, "a", "refused")
        assert await statuses(swarm) == ["a done", "b pending"]
        await asyncio.sleep(6)
        assert sorted(item["status"] for item in shelf.kept.values()) == ["done", "running"]


@pytest.mark.real_time
async def test_a_thread_that_outlives_its_swarm_is_not_adopted(system):
    begun, free, shelf = threading.Event(), threading.Event(), Shelf()
    agents = {"it": Agent(lambda work: (begun.set(), free.wait()), shutdown_timeout=0.05)}
    async with shelved(system, agents, shelf) as first:
        id = await started(first, "it")
        await asyncio.to_thread(begun.wait)
    async with shelved(system, agents, shelf) as second:
        assert await second.adopt_orphans() == []
        with pytest.raises(SwarmError, match="may still be running"):
            await second.cancel(id)
    free.set()
    while system.snapshot():
        await asyncio.sleep(0.01)


@pytest.mark.real_time
async def test_a_commands_output_is_capped_and_its_failures_are_told(system):
    agents = {
        "loud": Command(["sh", "-c", "yes é | head -c 3000000; printf end"]),
        "busy": Command(
            ["sh", "-c", "echo $WHY >&2; exit 75"], retry_on=[75], env={"WHY": "later"}
        ),
        "missing": Command(["no-such-program"]),
        "object": Agent(lambda work: threading.Lock(), placement=OnProcess()),
        "echo": Command(["echo"], input="argument"),
    }
    async with Swarm(system, agents, max_retries=1) as swarm:
        for name in agents:
            await started(swarm, name, "a; $(b)")
        with pytest.raises(SwarmError, match="for an option"):
            await started(swarm, "echo", "--yes")
        loud, busy, missing, unsent, echo = await swarm.collect("team")
    assert loud.truncated and not echo.truncated
    assert (
        len(loud.result) == 250_000
        and loud.result.endswith("é\nend")
        and echo.result == "a; $(b)\n"
    )
    assert (busy.error, busy.attempts) == ("Retryable: It exited with status 75. later", 2)
    assert "no-such-program" in missing.error and "cannot be pickled" in unsent.error


DOOMED = """
import asyncio, os, sys
from exeunt import System
from exeunt.swarm import Command, Swarm

async def main():
    agents = {"it": Command(["sh", "-c", "echo $$; exec sleep 1000"], shutdown_timeout=0.1)}
    async with System() as s, Swarm(s, agents, max_team_size=1, store=sys.argv[1]) as swarm:
        running, queued = [await swarm.spawn("team", "it", text) for text in ("first", "second")]
        await swarm.send(queued.id, "hello")
        while not (pid := (await swarm.status(running.id)).output):
            await asyncio.sleep(0.01)
        print(pid, end="", flush=True)
        await asyncio.Event().wait()

asyncio.run(main())
"""


@pytest.mark.real_time
async def test_tasks_and_inboxes_survive_sigkill(system, store_url):
    async def heir(work):
        return [work.task, is_running(pid), await work.inbox.get(wait=False)]

    command = [sys.executable, "-c", DOOMED, store_url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) as doomed:
        try:
            pid = int(doomed.stdout.readline())
            with pytest.raises(AlreadyOwned):
                await Swarm(system, {"it": heir}, store=store_url).__aenter__()
        finally:
            doomed.kill()
    for adopted in (2, 0):
        async with Swarm(system, {"it": heir}, store=store_url) as swarm:
            assert len(await swarm.adopt_orphans()) == adopted
            results = [task.result for task in await swarm.collect("team")]
            assert results == [["first", False, None], ["second", False, "hello"]]


@pytest.mark.real_time
@pytest.mark.parametrize("store_url", ["postgres"], indirect=True)
async def test_a_swarm_that_loses_its_store_to_another_ends_its_members(system, crew, store_url):
    async def second():
        async with Swarm(system, crew.agents, store=store_url):
            await crew.works["a"].ctx.ref.wait_settled()

    async with Swarm(system, crew.agents, store=store_url) as first:
        await started(first, "a")
        async with held_up(first._store):  # or it might take its claim back first
            postgres.end_sessions(store_url)
            taking = asyncio.create_task(second())
            await until(lambda: epoch(store_url, "exeunt.swarm") == 2)
        await taking
        with pytest.raises(SwarmError, match="has closed"):
            await started(first, "a")


@pytest.mark.real_time
async def test_a_store_of_format_1_opens_whole(system, tmp_path):
    async def heir(work):
        return [work.note, work.previous_output, await work.inbox.get(wait=False)]

    url = f"sqlite:///{shutil.copy(Path(__file__).with_name('format-1.db'), tmp_path)}"
    async with Swarm(system, {"b": heir}, store=url) as swarm:
        await swarm.adopt_orphans()
        assert [(task.text, task.status, task.result) for task in await swarm.collect("team")] == [
            ("first", "done", "did first"),
            ("second", "handed_off", None),
            ("second", "done", ["a note", "from b", "unread"]),
        ]


async def test_bad_use_is_refused(system, crew):
    for make in (
        lambda: Swarm(system, {}),
        lambda: Swarm(system, {"it": "my-agent"}),
        lambda: Swarm(system, crew.agents, max_team_size=0),
        lambda: Command("my-agent --print"),
        lambda: Agent(print, placement="process"),
    ):
        with pytest.raises((TypeError, ValueError), match=r"Give|Write|Use"):
            make()
    async with Swarm(system, crew.agents) as swarm:
        for refused in (
            swarm.spawn("t", "nobody", ""),
            swarm.spawn("t", "a", None),
            swarm.status("x"),
        ):
            with pytest.raises(SwarmError):
                await refused
    await idle()
