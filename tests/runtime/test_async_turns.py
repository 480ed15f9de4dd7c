"""An async turn is stepped in its task's name, and must not be able to tell."""

import asyncio
import inspect
import sys
import time
import traceback
import types
from contextlib import suppress
from contextvars import ContextVar

import anyio
import pytest

from exeunt import Actor, ActorStopped, ActorStuck, Deadlock, Killed, Panic, Supervisor, raises
from exeunt._runtime.base.parking import CAN_SWAP_TASKS
from exeunt.events import LoopBlocked, Stuck
from exeunt.testing import idle

VARIABLE = ContextVar("variable", default="unset")


class Doer(Actor):
    ask_timeout = None

    @raises(Exception)
    async def do(self, work, *args):
        return await work(*args)

    async def fail(self):
        raise ValueError("failed")

    async def relay(self, others):
        return 1 + await others.pop().ask(Doer.relay, others) if others else 0

    def itself(self):
        return self.ctx.ref


async def nothing():
    pass


@pytest.fixture
def spawn(system):
    """An actor whose task has parked, so that its next turn can start on the spot."""

    async def spawn():
        ref = await system.spawn(Doer.spec())
        await ref.ask(Doer.do, nothing)
        return ref

    return spawn


async def test_a_turn_starts_without_a_trip_round_the_loop_where_python_allows(spawn):
    ref, on_the_spot = await spawn(), []
    for _ in range(20):  # the slice may end at any one of them
        trips = []
        asyncio.get_running_loop().call_soon(trips.append, None)
        await ref.ask(Doer.do, nothing)
        on_the_spot.append(not trips)
    assert any(on_the_spot) == CAN_SWAP_TASKS


async def test_every_turn_has_the_actors_task_and_context_and_the_caller_keeps_its_own(spawn):
    async def look():
        before, value = asyncio.current_task(), VARIABLE.get()
        VARIABLE.set("the actor's")
        await asyncio.sleep(1)
        assert asyncio.current_task() is before
        return before, value

    ref, mine = await spawn(), asyncio.current_task()
    VARIABLE.set("the caller's")
    (first, unset), (second, kept) = [await ref.ask(Doer.do, look) for _ in range(2)]
    assert first is second is not mine and first.get_name() == str(ref)
    assert (unset, kept, VARIABLE.get()) == ("unset", "the actor's", "the caller's")
    assert asyncio.current_task() is mine


async def test_a_timeout_in_a_turn_cancels_that_turn_alone(spawn):
    async def wait():
        async with asyncio.timeout(1):
            await asyncio.sleep(5)

    ref = await spawn()
    for _ in range(2):
        with pytest.raises(TimeoutError):
            await ref.ask(Doer.do, wait)
    assert ref.is_alive and not asyncio.current_task().cancelling()


async def test_a_callers_timeout_does_not_reach_the_turn_that_began_on_its_stack(spawn):
    async def work():
        await asyncio.sleep(5)
        done.set()

    ref, done = await spawn(), asyncio.Event()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1):
            await ref.ask(Doer.do, work)
    await done.wait()
    assert ref.is_alive


async def test_a_task_group_cancels_the_turn_that_it_stands_in(spawn):
    async def fail():
        raise KeyError

    async def work():
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())
            await asyncio.Event().wait()

    ref = await spawn()
    with pytest.raises(ExceptionGroup):
        await ref.ask(Doer.do, work)
    assert await ref.ask(Doer.do, asyncio.sleep, 1, "fine") == "fine"


@pytest.mark.parametrize("pause", [lambda: anyio.sleep(5), anyio.lowlevel.checkpoint])
async def test_anyios_scopes_cancel_and_shield(spawn, pause):
    async def work():
        with anyio.CancelScope() as scope:
            scope.cancel()
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0)
            await pause()
        return scope.cancelled_caught, asyncio.current_task().cancelling()

    ref = await spawn()
    assert await ref.ask(Doer.do, work) == (True, 0)
    await idle()
    assert ref.is_alive


async def test_anyio_does_not_cancel_a_turn_whose_result_is_on_its_way(spawn):
    async def work():
        with anyio.CancelScope() as scope:
            scopes.append(scope)
            return await future

    ref, future, scopes = await spawn(), asyncio.Future(), []
    reply = ref.ask(Doer.do, work)
    await idle()
    future.set_result("kept")
    scopes[0].cancel()
    assert await reply == "kept"


async def test_a_cancel_that_comes_just_after_the_result_is_thrown_at_the_next_step(spawn):
    async def work():
        tasks.append(asyncio.current_task())
        try:
            await future
        except asyncio.CancelledError as error:
            tasks[0].uncancel()
            return error.args

    ref, future, tasks = await spawn(), asyncio.Future(), []
    reply = ref.ask(Doer.do, work)
    await idle()
    future.set_result(None)
    tasks[0].cancel("late")
    assert await reply == ("late",)


async def test_a_cancel_that_the_turn_has_withdrawn_acts_as_it_does_on_a_task(spawn):
    async def work():
        asyncio.current_task().cancel()
        asyncio.current_task().uncancel()
        try:
            await asyncio.sleep(1)
        except asyncio.CancelledError:
            return "cancelled"

    ref = await spawn()
    assert await ref.ask(Doer.do, work) == await asyncio.create_task(work())


async def test_a_turn_that_cancels_its_task_and_returns_panics_only_its_own_actor(spawn, events):
    async def work():
        asyncio.current_task().cancel()

    events.expect_panic(asyncio.CancelledError)
    ref = await spawn()
    await ref.ask(Doer.do, work)
    assert isinstance(await ref.wait_exit(), Panic) and "its idle task" in ref.explain()


@pytest.mark.parametrize(
    ("what", "words"),
    [("junk", "bad yield"), ("itself", "await on itself"), ("foreign", "different loop")],
)
async def test_what_a_task_cannot_await_a_turn_cannot_either(spawn, what, words):
    @types.coroutine
    def junk():
        yield "junk"

    async def work():
        await {"junk": junk, "itself": asyncio.current_task, "foreign": other.create_future}[what]()

    ref, other = await spawn(), asyncio.new_event_loop()
    with pytest.raises(RuntimeError, match=words):
        await ref.ask(Doer.do, work)
    other.close()
    assert await ref.ask(Doer.do, asyncio.sleep, 1, "fine") == "fine"


async def test_a_chain_of_10000_async_asks_does_not_overflow_the_stack(spawn):
    refs = [await spawn() for _ in range(10_001)]
    assert await refs.pop().ask(Doer.relay, refs) == 10_000


async def test_the_turn_that_closes_a_cycle_gets_the_deadlock(spawn):
    async def ask_back():
        with pytest.raises(Deadlock):
            await first.ask(Doer.do, nothing)
        return "the second"

    first, second = await spawn(), await spawn()
    assert await first.ask(Doer.do, lambda: second.ask(Doer.do, ask_back)) == "the second"


async def test_a_turn_that_kills_its_waiter_does_not_let_it_go_on(spawn):
    async def kill():
        first.kill()

    async def work():
        await second.ask(Doer.do, kill)
        went_on.append(True)

    first, second, went_on = await spawn(), await spawn(), []
    with pytest.raises(ActorStopped):
        await first.ask(Doer.do, work)
    assert (first.exit_reason, went_on, second.is_alive) == (Killed(), [], True)


@pytest.mark.parametrize("by_an_actor", [False, True])
async def test_a_scope_that_the_awaited_turn_cancels_ends_at_that_await(spawn, by_an_actor):
    async def cancel(scope):
        scope.cancel()

    async def work():
        steps = []
        with anyio.CancelScope() as scope:
            try:
                await second.ask(Doer.do, cancel, scope)
                steps.append("went on")
            finally:
                with anyio.CancelScope(shield=True):
                    await anyio.sleep(1)
                    steps.append("cleaned up")
        await anyio.sleep(1)
        return steps

    first, second = await spawn(), await spawn()
    for _ in range(3):
        assert await (first.ask(Doer.do, work) if by_an_actor else work()) == ["cleaned up"]


async def test_actors_that_ask_each_other_do_not_share_one_recursion_limit(spawn):
    async def descend(levels, others):
        if levels:
            return await descend(levels - 1, others)
        return await others.pop().ask(Doer.do, descend, 600, others) if others else "bottom"

    assert await descend(600, [await spawn() for _ in range(3)]) == "bottom"


async def test_an_ask_that_overflows_the_stack_does_not_freeze_the_node(spawn):
    def descend(levels):
        return descend(levels - 1) if levels else ref.ask(Doer.do, nothing)

    ref, overflows = await spawn(), 0
    for room in range(40):
        await idle()
        try:
            descend(sys.getrecursionlimit() - len(inspect.stack(0)) - room)
        except RecursionError:
            overflows += 1
        assert await ref.with_timeout(1).ask(Doer.do, asyncio.sleep, 0, room) == room
    assert 0 < overflows < 40


async def test_turns_that_resume_together_share_one_slice_for_their_next(spawn):
    async def block():
        time.sleep(0.003)
        order.append("turn")

    refs, gate, order = [await spawn() for _ in range(10)], asyncio.Event(), []
    replies = [(ref.ask(Doer.do, gate.wait), ref.ask(Doer.do, block))[1] for ref in refs]
    await idle()
    gate.set()
    for _ in range(3):
        await asyncio.sleep(0)
    assert len(order) <= 2
    await asyncio.gather(*replies)


async def test_so_do_actors_whose_tasks_start_together(system):
    async def spin():
        until = time.perf_counter() + 0.00001
        while time.perf_counter() < until:
            pass
        turns.append(None)

    refs, turns = [await system.spawn(Doer.spec()) for _ in range(50)], []
    for ref in refs * 100:
        ref.tell(Doer.do, spin)
    while not turns:
        await asyncio.sleep(0)
    assert len(turns) <= 2 * 200 + 50  # two slices, and one turn each


async def test_a_message_keeps_its_room_until_the_task_is_there_to_begin_it(system):
    async def note():
        begun.append(None)
        await asyncio.Event().wait()

    ref, accepted, begun = await system.spawn(Doer.spec().options(mailbox=2)), 0, []
    for _ in range(10):
        while ref.tell(Doer.do, note):
            accepted += 1
        assert accepted - len(begun) == 2
        await asyncio.sleep(0)
    await ref.kill()


async def test_the_stack_of_a_turn_that_awaits_an_ask_has_only_real_lines(spawn, events):
    async def linger():
        while not gate.is_set():
            with suppress(asyncio.CancelledError):
                await second.ask(Doer.do, gate.wait)

    first, second, gate = await spawn(), await spawn(), asyncio.Event()
    first.tell(Doer.do, linger)
    await idle()
    first.kill()
    stack = (await events.wait_for(Stuck)).stack
    assert "await second.ask(" in stack and "in _wait" in stack and "line None" not in stack
    with pytest.raises(ActorStuck):
        await first.wait_settled()
    gate.set()
    await first.wait_settled()


async def test_a_turn_does_not_see_the_error_that_its_caller_is_handling(spawn):
    async def look():
        return sys.exception()

    ref = await spawn()
    try:
        raise KeyError
    except KeyError:
        assert await ref.ask(Doer.do, look) is None


async def test_a_panics_traceback_begins_at_the_handler(spawn, events):
    events.expect_panic(ValueError)
    ref = await spawn()
    with pytest.raises(ActorStopped) as caught:
        await ref.ask(Doer.fail)
    text = caught.value.reason.traceback
    assert text.count('File "') == 1 and 'raise ValueError("failed")' in text


async def test_a_declared_errors_traceback_has_the_handler(spawn):
    async def fail():
        raise KeyError

    with pytest.raises(KeyError) as caught:
        await (await spawn()).ask(Doer.do, fail)
    assert [frame.name for frame in traceback.extract_tb(caught.tb)][-2:] == ["do", "fail"]


async def test_only_the_innermost_turn_is_blamed_for_a_blocked_loop(spawn, events):
    async def block():
        time.sleep(0.5)

    first, second = await spawn(), await spawn()
    await first.ask(Doer.do, lambda: second.ask(Doer.do, block))
    await idle()
    assert [event.ref for event in events.of(LoopBlocked) if event.seconds > 0.4] == [second]


@pytest.mark.parametrize("how", ["stop", "kill"])
async def test_the_task_has_ended_by_the_time_the_exit_is_published(spawn, how):
    async def task():
        return asyncio.current_task()

    ref = await spawn()
    its = await ref.ask(Doer.do, task)
    await getattr(ref, how)()
    assert its.done()


async def test_an_address_that_has_found_its_actor_still_follows_a_restart(system):
    await system.spawn(Supervisor.spec(Doer.spec().options(name="it")))
    address = system.address("it", Doer)
    first = await address.ask(Doer.itself)
    assert await address.ask(Doer.itself) == first
    await first.kill()
    second = await address.ask(Doer.itself)
    assert second != first and await address.ask(Doer.itself) == second
    assert address == system.address("it", Doer) != second and str(address) == "it"
