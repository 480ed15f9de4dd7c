"""Handlers, refs and mailboxes."""

import asyncio
import functools
from dataclasses import dataclass
from typing import Protocol

import pytest

from exeunt import Actor, AskTimeout, Failure, NoProc, Normal, Panic, raises
from exeunt.events import DeadLetter
from exeunt.testing import idle
from tests.probe import Boom, Declared, Probe, block, pending, probe, stopped


def refuse(self):
    raise Declared("no")


async def test_plain_and_async_handlers_run_in_the_order_sent(system):
    ref, log = await probe(system)
    for n in range(300):
        ref.tell(Probe.note if n % 3 else Probe.note_async, value=n)
    assert await ref.ask(Probe.note, 300) == 300
    assert log == list(range(301))


async def test_tell_and_ask_run_no_user_code(system):
    ref, log = await probe(system)
    ref.tell(Probe.note, 1)
    reply = ref.ask(Probe.note, 2)
    assert log == []
    await idle()
    assert (log, reply.result()) == ([1, 2], 2)


async def test_five_tells_wait_while_a_handler_awaits_another_actor(system):
    (ref, log), (other, _) = await probe(system), await probe(system)
    gate = await block(other)
    ref.tell(Probe.wait, lambda self: other.ask(Probe.note, 0))
    for n in range(5):
        ref.tell(Probe.note, n)
    await idle()
    assert log == []
    gate.set()
    await idle()
    assert log == [0, 1, 2, 3, 4]


async def test_a_declared_error_goes_to_the_caller_or_the_log(system, caplog):
    ref, _ = await probe(system)
    with pytest.raises(Declared, match="no"):
        await ref.ask(Probe.do, refuse)
    ref.tell(Probe.do, refuse)
    assert await ref.ask(Probe.note, 1) == 1
    assert "Declared('no') in do(), with no caller" in caplog.text


@pytest.mark.parametrize("how", ["tell", "ask", "send"])
async def test_any_other_error_ends_the_actor_however_it_was_sent(system, boom, how):
    ref, _ = await probe(system)
    getattr(ref, how)(Probe.crash)
    assert await ref.wait_exit() == Panic(Boom("boom"))


async def test_a_declared_stop_iteration_is_not_taken_for_a_result(system):
    class Reader(Actor):
        @raises(StopIteration)
        def read(self):
            raise StopIteration(1)

    ref = await system.spawn(Reader.spec())
    with pytest.raises(RuntimeError, match="StopIteration"):
        await asyncio.create_task(ref.ask(Reader.read))


async def test_an_error_from_a_handler_run_on_the_spot_has_no_borrowed_context(system):
    ref, _ = await probe(system)
    try:
        raise KeyError
    except KeyError:
        [error] = await asyncio.gather(ref.ask(Probe.do, refuse), return_exceptions=True)
        seen = await ref.ask(Probe.do, lambda self: __import__("sys").exception())
    assert (error.__context__, seen) == (None, None)


async def test_dispatch_is_by_name_so_protocols_overrides_and_decorators_work(system):
    class Greeter(Protocol):
        def greet(self): ...

    def careless(method):
        return lambda self: method(self)

    def careful(method):
        return functools.wraps(method)(lambda self: method(self))

    @dataclass(frozen=True)
    class Polite(Actor):
        word: str

        def greet(self):
            return self.word

        @careless
        async def first(self):
            await asyncio.sleep(1)
            return 1

        @careful
        async def second(self):
            return self.ctx.ref

    ref = await system.spawn(Polite.spec("hello"))
    asked = [await ref.ask(method) for method in (Greeter.greet, Polite.first, Polite.second)]
    assert asked == ["hello", 1, ref]


async def test_arguments_may_have_any_name(system):
    class Echo(Actor):
        def __init__(self, cls):
            self.given = cls

        def echo(self, method, timeout):
            return self.given, method, timeout

    ref = await system.spawn(Echo.spec(cls=0))
    assert await ref.ask(Echo.echo, method=1, timeout=2) == (0, 1, 2)


async def test_refs_are_equal_and_hashed_by_actor(system):
    (ref, _), (other, _) = await probe(system, name="a"), await probe(system)
    same = {ref, ref.with_timeout(1), system.whereis("a", Probe)}
    assert len(same) == 1 and other not in same
    assert (str(ref), repr(other)) == ("a#1", "<Ref Probe#2>")


async def test_a_dead_actor_refuses_everything_with_a_dead_letter(system, events):
    ref, _ = await probe(system)
    await ref.stop()
    assert ref.tell(Probe.note, "secret") is False
    for reply in (ref.ask(Probe.note, 2), ref.send(Probe.note, 3)):
        error = await stopped(reply)
        assert (error.reason, error.may_have_run) == (NoProc(), False)
    await idle()
    letters = events.of(DeadLetter)
    assert [(letter.ref, letter.why) for letter in letters] == [(ref, "dead")] * 3
    assert letters[0].args == ("secret",) and "secret" not in repr(letters[0])


async def test_a_full_mailbox_refuses_tell_and_makes_send_and_ask_wait_in_line(system, events):
    ref, log = await probe(system, mailbox=2)
    gate = await block(ref)
    assert [ref.tell(Probe.note, n) for n in (1, 2, "refused")] == [True, True, False]
    waiting = [
        await pending(ref.send(Probe.note, 3)),
        await pending(ref.ask(Probe.note, 4)),
        await pending(ref.send(Probe.note, 5)),
    ]
    gate.set()
    assert await asyncio.gather(*waiting) == [None, 4, None]
    await idle()
    assert log == [1, 2, 3, 4, 5]
    assert [(letter.why, letter.args) for letter in events.of(DeadLetter)] == [
        ("full", ("refused",))
    ]


async def test_send_is_done_once_admitted_not_once_handled(system):
    for options in ({}, {"mailbox": 1}):
        ref, log = await probe(system, **options)
        gate = await block(ref)
        assert (await ref.send(Probe.note, 1), log) == (None, [])
        gate.set()
        await idle()
        assert log == [1]


async def test_a_sender_that_gives_up_frees_its_place(system):
    ref, log = await probe(system, mailbox=1)
    gate = await block(ref)
    admitted = await pending(ref.ask(Probe.note, "cancelled"))
    with pytest.raises(AskTimeout, match="did not admit") as caught:
        await ref.with_timeout(1).send(Probe.note, "timed out")
    assert not caught.value.may_have_run
    admitted.cancel()
    await idle()
    assert ref.tell(Probe.note, 1)
    gate.set()
    await idle()
    assert log == [1]


async def test_drop_oldest_evicts_tells_and_never_requests_or_signals(system, events):
    ref, log = await probe(system, mailbox=3, overflow="drop_oldest", trap_exit=True)
    gate = await block(ref)
    reply = ref.ask(Probe.note, "asked")
    ref.exit(Failure(0))
    assert all(ref.tell(Probe.note, n) for n in range(5))
    gate.set()
    await idle()
    assert (await reply, log[1].reason, log[2:]) == ("asked", Failure(0), [3, 4])
    assert [letter.args for letter in events.of(DeadLetter)] == [(0,), (1,), (2,)]


async def test_a_full_mailbox_lets_signals_and_markers_in_behind_waiting_senders(system):
    ref, log = await probe(system, mailbox=1, trap_exit=True)
    gate = await block(ref)
    ref.tell(Probe.note, 1)
    ref.send(Probe.note, 2)
    ref.exit(Failure(3))
    ref.drain()
    late = ref.send(Probe.note, 4)
    later = ref.send(Probe.note, 5)
    gate.set()
    assert await ref.wait_exit() == Normal()
    assert (log[:2], log[2].reason, log[3:]) == ([1, 2], Failure(3), [("stop", Normal())])
    assert await late is None
    assert (await stopped(later)).reason == Normal()


async def test_stop_gets_past_a_full_mailbox(system):
    ref, log = await probe(system, mailbox=1)
    gate = await block(ref)
    ref.tell(Probe.note, 1)
    waiting = ref.ask(Probe.note, 2)
    ref.stop()
    gate.set()
    assert (await stopped(waiting)).reason == Normal()
    assert log == [("stop", Normal())]


async def test_a_plain_actor_has_no_task_and_an_async_one_keeps_its_own(system):
    async def task(self):
        return asyncio.current_task()

    before = asyncio.all_tasks()
    ref, _ = await probe(system)
    await ref.ask(Probe.note, 1)
    assert asyncio.all_tasks() == before
    first = await ref.ask(Probe.wait, task)
    assert await ref.ask(Probe.wait, task) is first is not asyncio.current_task()
    await ref.stop()
    assert first.done()


@pytest.mark.parametrize("method", [Probe.note, Probe.note_async])
async def test_a_send_that_has_waited_for_room_is_handled(system, events, method):
    ref, log = await probe(system, mailbox=1, overflow="drop_oldest")
    ref.tell(method, "a")
    sent = ref.send(method, "b")
    ref.tell(method, "c")
    await sent
    await idle()
    assert log == ["b", "c"] and [letter.args for letter in events.of(DeadLetter)] == [("a",)]
