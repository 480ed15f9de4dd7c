"""E5, and all else that goes by the clock. It runs in virtual time."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from exeunt import ActorStopped
from exeunt.testing import virtual_loop
from tests.entities.bank import Account, Overdrawn, count, lines
from tests.store.stores import execute

DAY = 24 * 3600


@pytest.fixture
def actor_loop_factory():
    return virtual_loop


class Timely(Account):
    def set(self, when: float | timedelta | datetime) -> None:
        self.remind("r", when, Account.add, line="rang")


@pytest.mark.parametrize("form", ["seconds", "timedelta", "datetime"])
async def test_a_reminder_wakes_a_sleeping_entity_at_its_time(accounts, world, form):
    month = timedelta(days=30)
    when = {"seconds": 30.0 * DAY, "timedelta": month, "datetime": datetime.now(UTC) + month}[form]

    class Exact(Account):
        def set(self) -> None:
            self.remind("r", when, Account.add, line="rang")

    async with accounts(Exact) as it:
        await it.get("a").ask(Exact.set)
        await asyncio.sleep(30 * DAY - 60)
        assert world.seen == ["start a", "stop a"]
        await asyncio.sleep(61)
        assert await lines(it) == ["rang"]
        await asyncio.sleep(DAY)
    assert world.seen[2:] == ["start a", "rang", "stop a"]


async def test_a_reminder_replaces_one_of_its_name_and_can_be_forgotten(bank, store_url):
    async with bank(idle=None) as it:
        await (a := it.get("a")).ask(Account.do, "remind r 10 add old", "remind s 15 add forgotten")
        await a.ask(Account.do, "remind r 20 add new, remind r 5 add again", "forget s")
        with pytest.raises(Overdrawn):
            await a.ask(Account.do, "forget r", "refuse")
        await asyncio.sleep(19)
        assert await lines(it) == []
        await asyncio.sleep(2)
        assert await lines(it) == ["new"]
        await asyncio.sleep(5)
        assert (await lines(it), count(store_url, "reminders")) == (["new", "again"], 0)


async def test_any_host_takes_overdue_reminders_in_order_and_before_new_messages(bank, world):
    async with bank() as first:
        for id in "ab":
            await first.get(id).ask(Account.do, "remind x 20 add 2", "remind y 10 add 1")
    async with bank(host=False) as caller:
        await asyncio.sleep(DAY)
        await caller.get("a").send(Account.add, "sent")
    async with bank() as second:
        assert await second.get("a").ask(Account.do, "add asked") == ["1", "2", "sent", "asked"]
        await asyncio.sleep(1)
        assert await lines(second, "b") == ["1", "2"]


async def test_more_sleepers_than_one_sweep_names_are_each_woken_once(bank, world):
    async with bank() as it:
        await asyncio.gather(
            *(
                it.get(str(n)).with_timeout(None).ask(Account.do, "remind r 500 add x")
                for n in range(450)
            )
        )
        await asyncio.sleep(3600)
    assert world.seen.count("x") == 450


async def test_a_reminder_that_is_always_due_starves_no_message(bank):
    class Restless(Account):
        def spin(self) -> None:
            self.remind("r", -1000, Restless.spin)

    async with bank(Restless) as it:
        await it.get("a").ask(Restless.spin)
        await it.get("a").ask(Account.do, "forget r")


async def test_a_reminder_that_panics_backs_off_holds_up_nothing_and_is_set_aside(
    bank, world, store_url, boom
):
    async with bank() as it:
        await it.get("a").ask(Account.do, "remind r 10 panic")
        await asyncio.sleep(12.5)
        assert world.seen.count("panic") == 4
        await it.get("a").with_timeout(0.5).ask(Account.read)
        await asyncio.sleep(DAY)
    assert (world.seen.count("panic"), count(store_url, "reminders")) == (5, 0)
    assert execute(store_url, "SELECT reminder FROM exeunt_failed") == [("r",)]


async def test_a_datetime_is_a_moment_of_the_virtual_clock(bank):
    deadline = datetime.now(UTC) + timedelta(days=10)
    async with bank(Timely) as it:
        await asyncio.sleep(9 * DAY)
        await it.get("a").ask(Timely.set, deadline)
        await asyncio.sleep(DAY - 60)
        assert await lines(it) == []
        await asyncio.sleep(120)
        assert await lines(it) == ["rang"]


async def test_a_message_that_was_stored_before_a_reminder_was_due_runs_first(bank, store_url):
    async with bank() as it:
        await it.get("a").ask(Account.do, "remind r 1000 add expired")
    async with bank(host=False) as it:
        await it.get("a").send(Account.add, "paid")
    execute(store_url, "UPDATE exeunt_inbox SET sent = sent - 2000")  # as after an outage
    execute(store_url, "UPDATE exeunt_reminders SET due = due - 2000")
    async with bank() as it:
        assert await it.get("a").ask(Account.read) == ["paid", "expired"]


async def test_a_time_without_a_zone_is_refused(bank, events):
    events.expect_panic(ValueError)
    async with bank(Timely) as it:
        with pytest.raises(ActorStopped, match="has no time zone"):
            await it.get("a").ask(Timely.set, datetime(2030, 1, 1))


async def test_a_key_lasts_a_day_and_is_then_cleared(bank, store_url):
    async with bank() as it:
        for id in "ab":
            await it.get(id).with_key("k").ask(Account.add, 1)
        await asyncio.sleep(DAY - 10)
        assert await it.get("a").with_key("k").ask(Account.add, 1) == 1
        await asyncio.sleep(1000)
        assert await it.get("a").with_key("k").ask(Account.add, 1) == 2
    async with bank() as it:
        await it.peek("a")
    assert execute(store_url, "SELECT stream FROM exeunt_answers") == [("Account\ta",)]


async def test_what_a_dead_caller_has_left_is_cleared_after_an_hour(bank, store_url):
    async with bank(host=False) as it:
        await it.get("a").send(Account.add, 1)
        for age in (3500, 3700):
            sent = f"(SELECT max(sent) FROM exeunt_inbox) - {age}"
            execute(
                store_url,
                f"INSERT INTO exeunt_notes VALUES ({age}, 1, 1, 's', 1, 'item', '', 0, {sent})",
            )
        execute(store_url, "INSERT INTO exeunt_items VALUES ('\tprocesses', '1', '{}', 0)")
        await asyncio.sleep(100)
        await it._router.read("read", it._router.postbox.sweep)
    assert execute(store_url, "SELECT seq FROM exeunt_notes") == [(3500,)]
    assert (count(store_url, "items"), count(store_url, "inbox")) == (0, 1)
