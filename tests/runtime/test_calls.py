"""What the tests on every placement cannot show of R4 and R5."""

import asyncio
import gc
import itertools
import weakref
from contextvars import ContextVar

import anyio
import pytest

from exeunt import (
    Actor,
    ActorStuck,
    AskTimeout,
    Deadlock,
    Killed,
    Normal,
    Panic,
    cancellable,
    concurrent,
    raises,
)
from exeunt.testing import idle
from tests.probe import Declared, Probe, Source, forever, now, probe, refuse, resist, stopped

NAME = ContextVar("name", default=None)


async def source(system, **options):
    log = []
    return await system.spawn(Source.spec(log).options(**options)), log


def plain(self):
    pass


def generator(self):
    yield


async def async_generator(self):
    yield


def fresh():
    async def handler(self):
        await asyncio.sleep(1)
        refuse()

    return handler


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda: concurrent(plain), "async def"),
        (lambda: concurrent(limit=2)(generator), "async def"),
        (lambda: concurrent(8), r"limit=8"),
        (lambda: concurrent(limit="8"), "limit"),
        (lambda: concurrent(staticmethod(fresh())), "is not async"),
        (lambda: cancellable(plain), "async def"),
        (lambda: cancellable(generator), "always closed"),
        (lambda: cancellable(async_generator), "always closed"),
        (lambda: type("A", (Actor,), {"on_start": concurrent(fresh())}), "no handler"),
        (lambda: type("A", (Actor,), {"on_stop": cancellable(fresh())}), "no handler"),
        (lambda: type("A", (Actor,), {"f": classmethod(concurrent(fresh()))}), "no handler"),
    ],
)
def test_a_decorator_on_the_wrong_kind_of_handler(mistake, remedy):
    with pytest.raises(TypeError, match=remedy):
        mistake()


def test_a_limit_is_at_least_one():
    with pytest.raises(ValueError, match="limit"):
        concurrent(limit=0)


async def test_the_decorators_combine_in_any_order(system):
    for order in itertools.permutations([raises(Declared), concurrent(limit=2), cancellable]):
        handler = fresh()
        for decorator in order:
            handler = decorator(handler)
        ref, began = await system.spawn(type("A", (Actor,), {"handler": handler}).spec()), now()
        abandoned, *replies = (ref.ask(handler) for _ in range(4))
        await idle()
        abandoned.close()
        errors = await asyncio.gather(*replies, return_exceptions=True)
        assert [type(error) for error in errors] == [Declared] * 3
        assert now() - began == pytest.approx(2)


async def test_each_call_has_its_own_task_and_its_own_context_from_its_first_line(system):
    async def call(self):
        task, before = asyncio.current_task(), NAME.get()
        NAME.set(task)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await forever()
        with anyio.CancelScope() as scope:
            scope.cancel()
            await anyio.sleep_forever()
        async with asyncio.TaskGroup() as group:
            group.create_task(asyncio.sleep(1))
        assert before is None and NAME.get() is task is asyncio.current_task()
        return task

    ref, _ = await source(system)
    turns_task = await ref.ask(Probe.wait, lambda _: asyncio.sleep(0, asyncio.current_task()))
    tasks = [await ref.ask(Source.beside, call)]
    tasks += await asyncio.gather(*(ref.ask(Source.in_pairs, call) for _ in range(5)))
    assert len({*tasks, turns_task, asyncio.current_task()}) == 8
    assert await ref.ask(Probe.do, lambda _: NAME.get()) is None


async def test_calls_may_share_a_future_and_a_cancel_reaches_it_before_the_first_step(system):
    ref, _ = await source(system)
    shared = asyncio.get_running_loop().create_future()
    replies = [ref.ask(Source.beside, lambda _: shared) for _ in range(3)]
    await idle()
    shared.set_result(1)
    assert await asyncio.gather(*replies) == [1] * 3

    doomed = asyncio.get_running_loop().create_future()
    ref.tell(Source.beside, lambda _: doomed)
    ref.tell(Probe.do, lambda self: self.ctx.ref.kill())
    assert await ref.wait_settled() == Killed() and doomed.cancelled()


async def test_a_long_chain_or_line_of_calls_does_not_overflow_the_stack(system):
    class Link(Actor):
        @concurrent
        async def depth(self, rest):
            return 1 + await rest.pop().ask(Link.depth, rest) if rest else 1

    links = [await system.spawn(Link.spec()) for _ in range(2000)]
    assert await links.pop().ask(Link.depth, links) == 2000

    async def at_once(_):
        return 1

    ref, _ = await source(system)
    for _ in "ab":
        ref.tell(Source.in_pairs, lambda _: asyncio.sleep(1))
    assert (
        sum(await asyncio.gather(*(ref.ask(Source.in_pairs, at_once) for _ in range(2000)))) == 2000
    )


async def test_a_call_may_ask_its_own_actor_but_not_await_its_exit(system):
    ref, _ = await source(system)
    assert await ref.ask(Source.beside, lambda self: self.ctx.ref.ask(Probe.note, 1)) == 1

    async def await_the_end(self):
        with pytest.raises(Deadlock, match=r"ctx\.stop"):
            await self.ctx.ref.stop()
        return "answered"

    assert await ref.ask(Source.beside, await_the_end) == "answered"
    assert await ref.wait_exit() == Normal()


async def test_a_turn_that_awaits_a_waiting_call_is_in_no_cycle(system):
    (ref, _), (other, _) = await source(system), await probe(system)
    for _ in "ab":
        ref.tell(Source.in_pairs, lambda _: asyncio.sleep(1))
    other.tell(Probe.wait, lambda _: ref.ask(Source.in_pairs, lambda _: asyncio.sleep(0)))
    await idle()
    assert await ref.ask(Probe.wait, lambda _: other.ask(Probe.note, 1)) == 1


async def test_a_call_can_defer_its_answer(system):
    async def put_off(self):
        await asyncio.sleep(1)
        self.ctx.tell_after(1, (deferred := self.ctx.defer()).reply, "later")
        return deferred

    ref, _ = await source(system)
    assert await ref.ask(Source.beside, put_off) == "later"
    assert await ref.ask(Source.until_cancelled, put_off) == "later"


async def test_a_timer_keeps_to_the_limit_and_its_ticks_do_not_pile_up(system):
    ref, log = await source(system)

    async def slow(self):
        self.note(round(now() - began))
        await asyncio.sleep(10.2)

    began = now()
    timer = await ref.ask(Probe.do, lambda self: self.ctx.tell_every(1, self.in_pairs, slow))
    await asyncio.sleep(15)
    assert await ref.ask(Probe.do, lambda _: timer.cancel()) is None
    await asyncio.sleep(100)
    assert log == [1, 2, 11, 12]


async def test_a_stop_overtakes_a_drains_waiting_calls(system):
    ref, _ = await source(system)
    replies = [ref.ask(Source.in_pairs, lambda _: asyncio.sleep(1, "done")) for _ in range(6)]
    ref.drain()
    await asyncio.sleep(1.5)
    ref.stop()
    assert await asyncio.gather(*replies[:4]) == ["done"] * 4
    assert not any([(await stopped(reply)).may_have_run for reply in replies[4:]])


async def test_jobs_last_until_the_calls_are_over_and_turn_timeout_spares_those(system):
    async def use_a_job(self):
        done = asyncio.Event()

        async def job():
            await asyncio.sleep(3)
            done.set()

        self.ctx.start_job(job())
        self.ctx.stop()
        return await done.wait()

    ref, _ = await source(system, turn_timeout=1)
    assert await ref.ask(Source.beside, use_a_job) and await ref.wait_exit() == Normal()


@pytest.mark.parametrize("how", ["kill", "panic"])
async def test_a_call_that_will_not_end_is_stuck(system, boom, how):
    (ref, log), gate = await source(system), asyncio.Event()
    reply = ref.with_timeout(None).ask(Source.beside, lambda _: resist(gate))
    await idle()
    ref.kill() if how == "kill" else ref.tell(Probe.crash)
    with pytest.raises(ActorStuck, match=r"beside\(\)"):
        await ref.wait_settled()
    assert (await stopped(reply)).reason == ref.exit_reason and len(log) == (how == "panic")
    gate.set()
    assert await ref.wait_settled() == ref.exit_reason


async def test_a_cancellation_that_is_not_the_runtimes_is_a_panic(system, events):
    async def cancel_itself(_):
        asyncio.current_task().cancel()
        await forever()

    events.expect_panic(asyncio.CancelledError)
    for handler in (Source.beside, Source.until_cancelled):
        ref, _ = await source(system)
        assert isinstance((await stopped(ref.ask(handler, cancel_itself))).reason, Panic)


async def test_a_cancellation_never_reaches_the_next_turn(system):
    async def give_up_on_itself(_):
        replies[0].close()

    async def next_turn(_):
        await asyncio.sleep(1)
        return asyncio.current_task().cancelling()

    ref, _ = await source(system)
    for action in (give_up_on_itself, forever):
        replies = [ref.with_timeout(1).ask(Source.until_cancelled, action)]
        assert await ref.ask(Probe.wait, next_turn) == 0


async def test_an_ordinary_concurrent_call_runs_on_when_its_caller_gives_up(system):
    async def slow(self):
        await asyncio.sleep(2)
        self.note("done")

    ref, log = await source(system)
    for _ in "ab":
        ref.tell(Source.in_pairs, slow)
    with pytest.raises(AskTimeout, match=r"is running 2 calls of in_pairs\(\) and has 1 queued"):
        await ref.with_timeout(1).ask(Source.in_pairs, slow)
    with pytest.raises(AskTimeout, match=r"it is running .*1 call of beside\(\)"):
        await ref.with_timeout(0.5).ask(Source.beside, slow)
    await asyncio.sleep(10)
    assert log == ["done"] * 3


async def test_nothing_is_kept_of_calls_or_of_their_actor(system):
    ref, _ = await source(system)
    instance = await ref.ask(Probe.do, weakref.ref)
    handlers = (Source.beside, Source.in_pairs, Source.until_cancelled)
    replies = [
        ref.with_timeout(t).ask(h, lambda _: asyncio.sleep(1))
        for h in handlers
        for t in (0.5, 9) * 3
    ]
    await asyncio.gather(*replies, return_exceptions=True)
    await idle()
    assert not ref._target.pending
    for handler in handlers:
        ref.tell(handler, forever)
    await idle()
    gc.disable()
    try:
        await ref.kill()
        assert instance() is None
    finally:
        gc.enable()
