"""E3 and E4, within one program: order, timeouts, durable sends and what is set aside."""

import asyncio
import json
import sqlite3
import threading
from contextvars import ContextVar

import pytest

from exeunt import ActorStopped, AskTimeout, System
from exeunt._engine import slot, turns
from exeunt.entities import Entities, Entity, InboxFull
from exeunt.store import StoreError, _postbox, _sweeper
from tests import postgres
from tests.entities.bank import Account, Ledger, count, lines
from tests.store.stores import execute, on_postgres, on_sqlite, until


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(turns, "FIRST_RETRY", 0.01)


@pytest.fixture
def small_inbox(monkeypatch):
    for module in (_postbox, slot):
        monkeypatch.setattr(module, "INBOX_HOLDS", 3)


@pytest.fixture
def no_sweeps(monkeypatch):
    monkeypatch.setattr(_sweeper, "SWEEP_EVERY", 600)


def failed(url):
    rows = execute(url, "SELECT method, error FROM exeunt_failed ORDER BY number")
    return [(method, json.loads(error)["message"]) for method, error in rows]


async def test_a_request_for_an_entity_elsewhere_is_a_row_and_so_is_its_answer(
    bank, store_url, world, no_sweeps
):
    async with bank() as owner, bank() as other:
        await owner.get("a").ask(Account.read)
        asked = other.get("a").ask(Account.do, "add é", "wait g")
        await world.saw("g")
        [(data,)] = execute(store_url, "SELECT data FROM exeunt_inbox")
        assert json.loads(data) == {"steps": ["add é", "wait g"]}
        world.gates["g"].set()
        assert await asked == ["é"] and world.seen.count("start a") == 1
        assert execute(store_url, "SELECT data FROM exeunt_notes") == [('["é"]',)]
    assert count(store_url, "inbox") == count(store_url, "notes") == 0


async def test_one_senders_messages_keep_their_order(accounts):
    async with accounts(idle=0) as it:
        a, replies = it.get("a"), []
        for number in range(300):
            replies.append((a.ask, a.send, a.send)[number % 7 % 3](Account.add, number))
            if number % 50 == 0:
                await replies[-1]
        await asyncio.gather(*replies)
        assert await a.ask(Account.read) == list(range(300))


async def test_the_order_holds_while_two_hosts_take_turns(bank):
    async def drive(host, name):
        for number in range(60):
            sent = host.get("a").send(Account.add, [name, 2 * number])
            await asyncio.gather(sent, host.get("a").ask(Account.add, [name, 2 * number + 1]))
            await asyncio.sleep(0.002 * (number % 3))

    async with bank(idle=0) as first, bank(idle=0) as second:
        await asyncio.gather(drive(first, "first"), drive(second, "second"))
        stored = await lines(first)
    for name in ("first", "second"):
        assert [number for who, number in stored if who == name] == list(range(120))


@pytest.mark.parametrize("how", ["timeout", "cancel"])
async def test_a_request_that_was_given_up_before_its_turn_is_not_run(
    accounts, world, store_url, how
):
    async with accounts() as it:
        first = it.get("a").with_timeout(None).ask(Account.do, "wait g")
        await world.saw("g")
        if how == "timeout":
            with pytest.raises(
                AskTimeout, match=r"Account 'a' did not answer add\(\) in 0.1 s"
            ) as late:
                await it.get("a").with_timeout(0.1).ask(Account.add, "late")
            assert late.value.may_have_run == (it is not world.accounts)
        else:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(it.get("a").ask(Account.add, "late"), 0.1)
            await it.get("b").ask(Account.read)  # by when its withdrawal has been heard
        world.gates["g"].set()
        assert await first == await it.get("a").ask(Account.read) == []


async def test_a_request_whose_caller_could_not_withdraw_it_still_expires(
    bank, store_url, monkeypatch
):
    async with bank(host=False) as caller:
        monkeypatch.setattr(caller._router, "_withdraw_row", lambda call: True)
        with pytest.raises(AskTimeout, match="no process hosts it"):
            await caller.get("a").with_timeout(0.1).ask(Account.add, "late")
    assert count(store_url, "inbox") == 1
    async with bank() as it:
        assert await it.get("a").ask(Account.read) == [] and count(store_url, "inbox") == 0


async def test_a_send_is_handled_by_whichever_host_comes_later(bank, world, store_url):
    async with bank(host=False) as caller:
        await caller.get("a").send(Account.add, "x")
        assert count(store_url, "inbox") == 1
        caller.get("a").send(Account.add, "never awaited")
    assert world.seen == []
    async with bank() as it:
        await world.saw("never awaited")
        assert await it.get("a").ask(Account.read) == ["x", "never awaited"]


async def test_an_inbox_holds_ten_thousand(bank, store_url):
    async with bank(host=False) as it:
        a = it.get("a").with_timeout(None)
        await asyncio.gather(*(a.send(Account.read) for _ in range(10_000)))
        for request in (a.send, a.ask):
            with pytest.raises(InboxFull, match="of Account 'a' has 10,000 messages"):
                await request(Account.read)
        await it.get("b").send(Account.read)
    assert count(store_url, "inbox") == 10_001


async def test_a_full_inbox_refuses_calls_and_undoes_a_turn_that_sends(
    accounts, world, small_inbox
):
    async with accounts() as it:
        await it.get("b").send(Account.do, "wait g")
        await world.saw("g")
        await asyncio.gather(*(it.get("b").send(Account.add, n) for n in range(2)))
        with pytest.raises(InboxFull):
            await it.get("b").send(Account.add, "over")
        for last in ("nothing", "save"):
            with pytest.raises(InboxFull):
                await it.get("a").ask(Account.do, "add x", "send c add x", "send b add x", last)
        assert len(world.accounts._router.slots["Account\tb"].turns.backlog.queue) <= 2
        world.gates["g"].set()
        await world.saw(1)
        assert [await it.get(id).ask(Account.read) for id in "abc"] == [[], [0, 1], []]


async def test_a_message_that_panics_is_tried_again_in_its_place_and_then_set_aside(
    accounts, world, store_url, boom, quick_retries
):
    async with accounts() as it:
        for steps in (
            ["add x", "panic"],
            ["add y", "refuse"],
            ["add z", "save", "panic"],
            ["add 1"],
        ):
            await it.get("a").send(Account.do, *steps)
        assert await it.get("a").ask(Account.read) == ["z", "1"]
    assert [one for one in world.seen if len(one) == 1] == [*"xxxxx", *"yz1"]
    assert failed(store_url) == [("do", "Boom: bang")] * 2 and count(store_url, "inbox") == 0


async def test_the_count_of_attempts_outlives_a_host(bank, world, store_url, boom, monkeypatch):
    monkeypatch.setattr(turns, "FIRST_RETRY", 600)
    for attempt in range(1, 6):
        async with bank() as it:
            if attempt == 1:
                await it.get("a").send(Account.do, "panic")
            await world.saw("stop a", attempt)
    assert world.seen.count("panic") == 5 and len(failed(store_url)) == 1


async def test_a_panic_does_not_count_against_a_concurrent_bystander(
    bank, world, store_url, boom, quick_retries
):
    async with bank() as it:
        await it.get("a").send(Account.do_beside, "wait g")
        await it.get("a").send(Account.do, "panic")
        await world.saw("g", 6)
        world.gates["g"].set()
        await until(lambda: count(store_url, "inbox") == 0)
    assert failed(store_url) == [("do", "Boom: bang")]


async def test_a_stored_message_that_no_longer_fits_is_set_aside_at_once(bank, store_url):
    class Next(Entity[Ledger]):
        def __init__(self, world):
            pass

        def add(self, line: int, note: str = "") -> None:
            self.state.lines.append(line)

        def do(self, what: str, *steps: str) -> None: ...

    async with bank(host=False) as old:
        a = old.get("a")
        for call in ([Account.read], [Account.add, "x"], [Account.do], [Account.add, 1]):
            await a.send(*call)
        async with bank(Next) as new:
            with pytest.raises(TypeError, match="Next has no such handler as 'read'"):
                await a.ask(Account.read)
            assert await lines(new) == [1]
    (_, gone), (_, retyped), (_, widened) = failed(store_url)
    assert "no such handler" in gone and "line: Input should be a valid integer" in retyped
    assert "without its argument 'what'" in widened


async def test_an_entity_that_cannot_start_fails_each_request(
    accounts, store_url, events, quick_retries
):
    class Broken(Account):
        def on_start(self):
            if self.id == "quits":
                return self.ctx.stop()
            raise OSError("no model")

    events.expect_panic(OSError)
    async with accounts(Broken) as it:
        await it.get("a").send(Account.add, "x")
        for id, words in (
            ("a", "could not start.*no model"),
            ("quits", "as soon as it had started"),
        ):
            with pytest.raises(ActorStopped, match=words) as caught:
                await it.get(id).ask(Account.read)
            assert not caught.value.may_have_run
    assert failed(store_url) == [("add", "OSError: no model")]


async def test_damage_is_reported_and_spreads_no_further(bank, store_url):
    async with bank() as it:
        await it.get("a").ask(Account.add, "x")
    async with bank(host=False) as it:
        for line in "yz":
            await it.get("b").send(Account.add, line)
    execute(store_url, "UPDATE exeunt_states SET data = '{}'")
    execute(store_url, """UPDATE exeunt_inbox SET data = '{"line":6}' WHERE data LIKE '%y%'""")
    async with bank() as it:
        for read in (it.peek("a"), it.get("a").ask(Account.read)):
            with pytest.raises(StoreError, match="the state of Account 'a' has changed"):
                await read
        assert await it.get("b").ask(Account.read) == ["z"]
        await it.delete("a")
        assert await it.get("a").ask(Account.read) == []
    assert "a message has changed" in failed(store_url)[0][1]


@on_postgres
async def test_what_was_sent_while_a_host_was_cut_off_is_found(bank, store_url, world):
    async with bank() as host:
        await host.get("a").ask(Account.read)
        postgres.end_sessions(store_url)
        async with bank(host=False) as caller:
            assert await caller.get("a").with_timeout(60).ask(Account.add, "x") == 1
    assert world.seen.count("start a") == 1


@on_sqlite
async def test_a_commit_that_is_in_doubt_still_delivers_its_sends_once(bank, world):
    def doubtful(sql, *parameters):
        rows = run(sql, *parameters)
        if sql == "COMMIT" and "x" in world.seen and not world.gates["failed"].is_set():
            world.gates["failed"].set()
            raise sqlite3.OperationalError("disk I/O error")
        return rows

    async with bank() as it:
        await asyncio.gather(*(it.get(id).ask(Account.read) for id in "ab"))
        run, it._router.database.run = it._router.database.run, doubtful
        once = it.get("a").with_key("k")
        with pytest.raises(StoreError):
            await once.ask(Account.do, "add x", "send b add sent")
        assert await it.get("b").ask(Account.read) == ["sent"]
        assert await once.ask(Account.do, "add x", "send b add sent") == ["x"]
        assert await it.get("b").ask(Account.read) == ["sent"]


async def test_a_ref_works_from_a_thread(accounts):
    def work():
        a = it.get("a")
        a.send(Account.add, threading.current_thread() is threading.main_thread()).result()
        return (
            a.ask(Account.read).result(),
            list(a.stream(Account.count, 2)),
            asyncio.run(lines(it)),
        )

    async with accounts() as it:
        assert await asyncio.to_thread(work) == ([False], [0, 1], [False])


async def test_propagated_variables_reach_only_their_own_turn(actor_loop, store_url, world):
    class Spy(Account):
        def who(self) -> str:
            self.add(user.get())
            return user.get()

    async def as_user(name):
        user.set(name)
        await it.get("a").send(Spy.who)
        return await it.get("a").ask(Spy.who)

    user = ContextVar("user", default="no one")
    async with (
        System(propagate=[user]) as system,
        Entities(system, Spy.spec(world), store_url) as it,
    ):
        assert await asyncio.gather(*map(as_user, "xyz")) == [*"xyz"]
        assert (await lines(it)).count("no one") == 3
