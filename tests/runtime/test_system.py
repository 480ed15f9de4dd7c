"""The system's start and shutdown (V3), teardown, and context variables."""

import asyncio
import contextvars
from contextlib import asynccontextmanager

import pytest

from exeunt import Failure, Killed, NameTaken, Shutdown, System
from exeunt.events import ActorExited
from exeunt.testing import Recorder, idle
from tests.probe import Probe, block, child_of, forever, now, pending, probe

VAR = contextvars.ContextVar("VAR", default="unset")


async def test_v3_it_stops_its_actors_one_at_a_time_newest_first(system):
    async def stop(self):
        await asyncio.sleep(1)
        order.append((str(self.ctx.ref), now()))

    order = []
    await probe(system, stop=stop, name="old")
    new, _ = await probe(system, stop=stop, name="new")
    await child_of(new, stop=stop, name="child")
    closing = system.shutdown()
    with pytest.raises(RuntimeError, match="shutting down"):
        system.spawn(Probe.spec())
    await asyncio.gather(closing, system.shutdown())
    assert order == [("new#2", 1), ("child#3", 2), ("old#1", 3)]


@pytest.mark.parametrize(
    ("timeout", "reason", "at"), [(0, Killed(), 0), (2, Killed(), 2), (None, Shutdown(), 100)]
)
async def test_v3_the_kill_follows_the_shutdown_timeout(system, timeout, reason, at):
    ref, log = await probe(system, stop=lambda self: asyncio.sleep(100), shutdown_timeout=timeout)
    await system.shutdown()
    assert (ref.exit_reason, now(), len(log)) == (reason, at, timeout != 0)


async def test_v3_an_error_in_the_block_still_shuts_down_in_order(actor_loop):
    with pytest.raises(KeyError):
        async with System() as system:
            recorder = Recorder(system)
            ref, log = await probe(system)
            ref.tell(Probe.note, "backlog")
            raise KeyError
    assert log == ["backlog", ("stop", Shutdown())]
    assert recorder.of(ActorExited) == [ActorExited(ref, Shutdown())]
    assert len(asyncio.all_tasks()) == 1


@pytest.mark.parametrize("leaves_by_itself", [False, True])
@pytest.mark.parametrize(("cancellations", "reason", "at"), [(1, Shutdown(), 3), (2, Killed(), 0)])
async def test_v3_it_survives_one_cancellation_and_a_second_kills(
    actor_loop, leaves_by_itself, cancellations, reason, at
):
    async def main():
        async with System() as system:
            refs.append((await probe(system, stop=lambda self: asyncio.sleep(3)))[0])
            if not leaves_by_itself:
                await forever()

    refs = []
    task = await pending(main())
    for _ in range(cancellations):
        task.cancel()
        await idle()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (refs[0].exit_reason, now()) == (reason, at)


@pytest.mark.parametrize("iterations", range(6))
def test_x2_a_teardown_kills_everything_and_waits_for_the_releases(actor_loop_factory, iterations):
    @asynccontextmanager
    async def resource(name):
        try:
            yield
        finally:
            await asyncio.sleep(0.1)
            released.append(name)

    async def honest(gate):
        try:
            await gate.wait()
        finally:
            await asyncio.sleep(0.1)
            released.append("turn")

    async def own(self):
        await self.ctx.enter(resource("first"))
        await self.ctx.enter(resource("second"))
        self.ctx.start_job(forever())

    async def main():
        system = await System().__aenter__()
        busy = await probe(system, own)
        probes.extend([busy, await child_of(busy[0]), await probe(system), await probe(system)])
        await block(busy[0], honest)
        probes[-1][0].tell(Probe.wait, forever)  # its task is at some point of its birth
        for _ in range(iterations):
            await asyncio.sleep(0)

    probes, released = [], []
    with asyncio.Runner(loop_factory=actor_loop_factory) as runner:
        runner.run(main())
    ends = [(ref.exit_reason, ref.cleanup_failure, log) for ref, log in probes]
    assert ends == [(Killed(), None, [])] * 4
    assert released == ["turn", "second", "first"]
    assert "torn down" in probes[0][0].explain()
    assert probes[0][0].wait_settled().result() == Killed()


def test_x2_a_teardown_of_a_system_that_another_task_holds_open(actor_loop_factory):
    async def hold():
        async with System() as system:
            refs.append((await probe(system))[0])
            await forever()

    async def main():
        await pending(hold())

    refs = []
    with asyncio.Runner(loop_factory=actor_loop_factory) as runner:
        runner.run(main())
    assert refs[0].exit_reason == Killed()


async def test_a_name_that_is_taken_says_by_whom_and_systems_share_none(system):
    ref, _ = await probe(system, name="a")
    with pytest.raises(NameTaken, match="a#1 has the name") as caught:
        await probe(system, name="a")
    assert caught.value.ref == ref
    async with System() as other:
        assert other.whereis("a", Probe) is None
        await probe(other, name="a")


@pytest.mark.parametrize("method", [Probe.do, Probe.wait])
async def test_an_actors_variables_are_its_own_copy_of_the_systems(actor_loop, method):
    def read(self):
        return VAR.get() if method is Probe.do else asyncio.sleep(0, VAR.get())

    VAR.set("system")
    async with System() as system:
        VAR.set("sender")
        (ref, _), (other, _) = await probe(system), await probe(system)
        await ref.ask(Probe.do, lambda self: VAR.set("own") and None)
        child, _ = await child_of(ref)
        seen = [await each.ask(method, read) for each in (ref, other, child)]
    assert (seen, VAR.get()) == (["own", "system", "system"], "sender")


async def test_propagated_variables_travel_with_each_message_and_do_not_stay(actor_loop):
    async def pass_on(self):
        await asyncio.sleep(1)
        self.ctx.tell_after(1, lambda: self.note(VAR.get()))
        return await other.ask(Probe.do, lambda _: VAR.get())

    async with System(propagate=[VAR]) as system:
        (ref, log), (other, _) = await probe(system), await probe(system)
        token = VAR.set("request")
        reply = ref.ask(Probe.wait, pass_on)
        VAR.reset(token)
        assert await reply == "request"
        assert await ref.ask(Probe.do, lambda self: VAR.get()) == "unset"
        await asyncio.sleep(2)
        assert log == ["request"]


@pytest.mark.skipif(not hasattr(asyncio, "eager_task_factory"), reason="needs Python 3.12")
async def test_an_eager_task_factory_runs_no_actor_inside_its_sender(system, loop_name):
    if loop_name == "asyncio":
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    ref, log = await probe(system, trap_exit=True)
    ref.tell(Probe.note_async, 1)
    ref.exit(Failure(1))
    assert log == []
    assert await asyncio.gather(ref.ask(Probe.note, 2), ref.ask(Probe.note_async, 3)) == [2, 3]


async def test_a_shutdown_that_is_asked_for_just_as_another_ends_is_answered(actor_loop):
    async with System() as system:
        first, second = system.shutdown(), []
        first._join(lambda: second.append(system.shutdown()))
        await first
        assert await asyncio.wait_for(second[0], 1) is None
