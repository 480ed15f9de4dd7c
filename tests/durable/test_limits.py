"""What is acknowledged can be read again, and what could not be is refused first."""

import pytest

from tests.charts.making import chart
from tests.store.stores import doubled, nested, on_sqlite, output_of

pytestmark = on_sqlite

OVER = {"deep": lambda: nested(975), "doubled": doubled, "large": lambda: "x" * 2**24}


@pytest.mark.parametrize("make", OVER.values(), ids=OVER)
async def test_what_is_over_the_limit_is_refused_by_name(durable, make):
    config = chart(a={"on": {"KEEP": {"actions": "keep"}, "TELL": {"actions": "tell"}}})
    tables = {"reducers": {"keep": lambda _: {"n": make()}}, "actions": {"tell": lambda _: make()}}
    async with durable(config, **tables) as it:
        handle = await it.open("it")
        for what, attempt in {
            "The payload": lambda: handle.fire("OTHER", make()),
            "The context": lambda: handle.fire("KEEP"),
            "An effect": lambda: handle.fire("TELL"),
            "The input": lambda: it.open("new", input=make()),
            "The context ": lambda: it.open("new", context={"n": make()}),
        }.items():
            with pytest.raises(ValueError, match=f"{what.strip()} cannot be stored.* over"):
                await attempt()
        await handle.fire("OTHER")
        assert (handle.step, await it.ids()) == (1, ["it"])


async def test_what_is_at_the_limit_opens_again_wherever_it_is_kept(durable):
    async def echo(step):
        return step.event.payload

    invoke = {"src": "echo", "onDone": {"target": "c", "actions": "tell"}}
    config = chart(a={"on": {"GO": "b"}}, b={"invoke": invoke}, c={})
    tables = {"services": {"echo": echo}, "actions": {"tell": lambda step: {"n": nested(199)}}}
    async with durable(config, **tables) as it:
        await (handle := await it.open("it", context={"n": nested(199)})).fire("GO", nested(200))
        await handle.wait_for("c")
    async with durable(config, lambda effect, key: seen.append(effect), **tables) as it:
        seen = []
        assert (await (await it.open("it")).at(1)).context == {"n": nested(199)}
    assert seen == [{"n": nested(199)}]


@pytest.mark.parametrize("make", [object, *OVER.values(), lambda: nested(200)])
async def test_a_result_that_cannot_be_stored_is_logged_and_has_its_own_type(durable, caplog, make):
    """The last is within the limit, but not once it is inside the context."""
    keep = {"target": "b", "actions": "keep"}
    config = chart(a={"invoke": {"src": "job", "onDone": keep, "onError": keep}}, b={})
    reducers = {"keep": lambda step: {"n": step.event.payload}}
    async with durable(config, reducers=reducers, services={"job": lambda step: make()}) as it:
        await (handle := await it.open("it")).wait_for("b")
    assert handle.context["n"]["type"] == "UnstorableResult"
    [error] = [record.message for record in caplog.records if record.levelname == "ERROR"]
    assert "A service of 'it' has succeeded, but its result is lost" in error


async def test_what_the_released_version_stored_over_the_limit_still_opens(
    durable, store_url, released
):
    fire = """
from exeunt import System
from exeunt.charts import Machine
from exeunt.durable import Durable
payload = []
for _ in range(800):
    payload = [payload]
machine = Machine({"id": "m", "context": {"n": 0}, "initial": "a", "states": {"a": {}}})
async with System() as system, Durable(system, machine, sys.argv[1]) as it:
    await (await it.open("it")).fire("OTHER", payload)
"""
    await output_of(fire, store_url, source=released)
    async with durable() as it:
        await (handle := await it.open("it")).fire("ADD")
        assert (handle.step, handle.context) == (2, {"n": 1})
