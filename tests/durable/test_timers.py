"""Timers keep their times, whatever becomes of their process or their machine."""

import json
import time

import pytest

from tests.charts.making import chart
from tests.probe import forever
from tests.store.stores import on_sqlite, output_of

pytestmark = on_sqlite

HOUR, DAY = 3_600_000, 86_400_000


@pytest.fixture
def later(monkeypatch):
    """Moves the wall clock on, by milliseconds."""

    def move(milliseconds):
        real = time.time
        monkeypatch.setattr(time, "time", lambda: real() + milliseconds / 1000)

    return move


def waiting(after):
    """Its timers begin at step 1, which is not one of the regular checkpoints."""
    wait = {"after": after, "on": {"APPROVE": "approved"}}
    return chart(new={"on": {"ASK": "wait"}}, wait=wait, approved={}, soon={}, late={})


@pytest.mark.parametrize("id", [None, "once"])
@pytest.mark.parametrize("is_open", [False, True])
async def test_an_event_that_comes_after_a_deadline_is_too_late(durable, later, is_open, id):
    async with durable(waiting({HOUR: "soon"})) as it:
        await (handle := await it.open("it")).fire("ASK")
        if not is_open:
            await handle.close()
        later(2 * HOUR)
        result = await (handle := await it.open("it")).fire("APPROVE", id=id)
        assert (result.trace.outcome, handle.states) == ("ignored", ["soon"])


async def test_overdue_timers_run_in_order_of_their_times_and_before_services(durable, later):
    def note(step):
        return {"n": [*step.context["n"], step.params]}

    def after(hours):
        return {hours * HOUR: {"actions": {"type": "note", "params": hours}}}

    async def service(step):
        calls.append(step)
        await forever()

    calls, timers = [], after(3) | after(1) | after(2) | {4 * HOUR: "b"} | after(5)
    config = chart(a={"after": timers, "invoke": {"src": "service"}}, b={})
    tables = {"reducers": {"note": note}, "services": {"service": service}}
    async with durable(config, **tables) as it:
        await (await it.open("it", context={"n": []})).close()
        later(DAY)
        calls.clear()
        assert await (handle := await it.open("it")).wait_for("b")
        assert handle.context == {"n": [1, 2, 3]} and not calls


async def test_a_timer_that_is_not_overdue_keeps_its_time_behind_one_that_is(durable, later):
    config = chart(a={"after": {HOUR: {"actions": "inc"}, DAY: "b"}}, b={})
    async with durable(config) as it:
        await (await it.open("it")).close()
        later(DAY - 300)
        assert await (handle := await it.open("it")).wait_for("b") and handle.context == {"n": 1}


ASK = """
import json
from exeunt import System
from exeunt.charts import Machine
from exeunt.durable import Durable
async with System() as system, Durable(system, Machine(json.loads(sys.argv[2])), sys.argv[1]) as it:
    for id in sys.argv[3:]:
        await (await it.open(id)).fire("ASK")
"""
BOTH = {HOUR: "soon", 30 * DAY: "late"}
# The machine's new timers, and its state two hours on.
CHANGES = [
    (BOTH, "soon"),
    ({30 * DAY: "late"}, "wait"),
    ({HOUR: "soon"}, "soon"),
    ({30 * DAY: "late", HOUR: "soon"}, "soon"),
    ({30 * DAY: "late", 60 * DAY: "approved", 90 * DAY: "approved"}, "wait"),
    ({3 * HOUR: "soon", 30 * DAY: "late"}, "soon"),  # an edit keeps its time
    ({}, "wait"),
]


@pytest.mark.parametrize("writer", ["this", "released"])
async def test_no_timer_gets_anothers_time_when_the_machine_changes(
    durable, store_url, later, request, writer
):
    source = request.getfixturevalue("released") if writer == "released" else None
    ids = [str(number) for number in range(len(CHANGES))]
    await output_of(ASK, store_url, json.dumps(waiting(BOTH)), *ids, source=source)
    later(2 * HOUR)
    for _ in range(2):  # what the first opening stores must open too
        for id, (after, state) in zip(ids, CHANGES, strict=True):
            async with durable(waiting(after)) as it:
                await (handle := await it.open(id)).fire("NOTHING")
                assert handle.states == [state], after
    later(30 * DAY - HOUR)
    async with durable(waiting(CHANGES[1][0])) as it:
        assert await (await it.open("1")).wait_for("late")


async def test_a_timer_that_has_fired_can_be_removed(durable, later):
    async with durable(waiting({1: "soon"})) as it:
        await (handle := await it.open("it")).fire("ASK")
        await handle.wait_for("soon")
    async with durable(waiting({DAY: "late"})) as it:
        assert (await it.open("it")).states == ["soon"]
