import asyncio
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from random import Random

import pytest

from exeunt import Failure, Killed, OnProcess, OnThread, Panic, Shutdown, StartError, System
from exeunt.sessions import NoSession, SessionEnded, SessionRefused, Sessions
from exeunt.testing import idle, virtual_loop
from tests.counting import lines_run
from tests.probe import Boom, Probe, block, explode, forever, link, now, pending, probe, stopped


def tidy(log, stop=None):
    return Probe.spec(log, lambda self: self.ctx.on_release(lambda: log.append("released")), stop)


def ref_of(sessions, id, owner=None):
    with sessions.use(id, owner) as ref:
        return ref


async def end(sessions, id, how):
    ref = ref_of(sessions, id)
    if how == "kill":
        await block(ref)
    if how in ("close", "kill"):
        await sessions.close(id)
    elif how == "crash":
        await stopped(ref.ask(Probe.crash))
    elif how == "expire":
        await ref.wait_exit()


REASONS = {
    "close": Shutdown("closed"),
    "expire": Shutdown("expired"),
    "shutdown": Shutdown(),
    "crash": Panic(Boom("boom")),
    "kill": Killed(),
}


@pytest.mark.parametrize("how", REASONS)
async def test_each_ending_cleans_up_once_with_its_reason(system, events, boom, how):
    log, reason = [], REASONS[how]
    system.subscribe(lambda event: isinstance(event, SessionEnded) and log.append(event))
    async with Sessions(system, tidy(log)) as sessions:
        await end(sessions, id := await sessions.open(), how)
        assert now() == {"expire": 1800, "kill": 5}.get(how, 0)
    assert log == [*[("stop", reason)] * (how != "kill"), "released", SessionEnded(id, reason)]


async def test_the_systems_own_shutdown_reports_them_too(system, events):
    async with Sessions(system, Probe.spec()) as sessions:
        id = await sessions.open()
        await system.shutdown()
        with pytest.raises(SessionRefused):
            await sessions.open()
    assert events.of(SessionEnded) == [SessionEnded(id, Shutdown())]


async def test_a_call_in_flight_counts_as_activity(system):
    async with Sessions(system, Probe.spec(), idle=10) as sessions:
        with sessions.use(await sessions.open(), on_end=explode) as ref:
            await asyncio.sleep(25)
        assert (await ref.wait_exit(), now()) == (Shutdown("expired"), 35)


async def test_an_ended_an_unknown_and_anothers_id_get_the_same_error(system):
    async with Sessions(system, Probe.spec()) as sessions:
        ended, hers = await sessions.open("me"), await sessions.open("her")
        await sessions.close(ended, "me")
        errors = set()
        for id in (ended, "unknown", hers, ["not even a string"]):
            with pytest.raises(NoSession) as caught:
                await sessions.close(id, "me")
            errors.add(repr(caught.value))
        assert len(errors) == 1 and ref_of(sessions, hers, "her").is_alive


async def test_one_that_is_cleaning_up_counts_toward_the_cap_and_is_waited_for(system):
    gate, spec = asyncio.Event(), Probe.spec(None, None, lambda self: gate.wait())
    async with Sessions(system, spec.options(name="dropped"), limit=2) as sessions:
        first, second = await sessions.open(), await sessions.open()
        closing = await pending(sessions.close(first))
        with pytest.raises(SessionRefused, match="already 2 sessions"):
            await sessions.open()
        assert ref_of(sessions, second).is_alive
        shutdown = await pending(sessions.shutdown())
        gate.set()
        assert await asyncio.gather(closing, shutdown) == [Shutdown("closed"), None]


async def test_the_exit_of_a_link_does_not_end_it(system):
    async with Sessions(system, Probe.spec().options(trap_exit=False)) as sessions:
        ref, (other, _) = ref_of(sessions, await sessions.open()), await probe(system)
        await link(ref, other)
        await other.stop(Failure("x"))
        assert await ref.ask(Probe.note, 1) == 1


async def test_an_open_that_fails_or_is_cancelled_leaves_nothing(system, events, boom):
    async with Sessions(system, Probe.spec(None, explode), limit=1) as sessions:
        for _ in range(2):
            with pytest.raises(StartError):
                await sessions.open()
    async with Sessions(system, Probe.spec(None, lambda self: asyncio.sleep(1))) as sessions:
        (await pending(sessions.open())).cancel()
        assert (await events.wait_for(SessionEnded)).reason == Shutdown("closed")
    assert len(events.of(SessionEnded)) == 1


@pytest.mark.real_time
@pytest.mark.parametrize("placement", [OnThread(), OnProcess()])
async def test_a_session_may_be_placed(system, events, placement):
    spec = Probe.spec(None, None, forever).options(placement=placement, shutdown_timeout=0.1)
    async with Sessions(system, spec) as sessions:
        assert await sessions.close(await sessions.open()) == Killed()
    assert [event.reason for event in events.of(SessionEnded)] == [Killed()]


async def test_five_thousand_sessions_give_five_thousand_cleanups(system, events, boom, caplog):
    caplog.set_level("CRITICAL", "exeunt")
    log, ways = [], Random(0).choices(list(REASONS), k=5000)
    async with Sessions(system, tidy(log), idle=60) as sessions:
        for how in sorted(set(ways), key=lambda how: how == "shutdown"):
            ids = [await sessions.open() for way in ways if way == how]
            await asyncio.gather(*(end(sessions, id, how) for id in ids))
        await idle()
        assert len(sessions) == ways.count("shutdown") == len(system.snapshot()) - 1
    ended = events.of(SessionEnded)
    assert Counter(event.reason for event in ended) == Counter(REASONS[how] for how in ways)
    assert log.count("released") == len({event.id for event in ended}) == 5000


@pytest.mark.parametrize("options", [{"idle": 0}, {"idle": "1"}, {"limit": 0}, {"spec": Probe}])
def test_bad_use_is_refused(options):
    with pytest.raises((TypeError, ValueError), match=r"Give|Write"):
        Sessions(None, **{"spec": Probe.spec(), **options})


@pytest.mark.parametrize("where", ["on_stop", "a release", "a child"])
async def test_one_that_is_stuck_holds_up_no_close_and_ends_no_other(system, events, where):
    async def resist(*_):
        while not free.is_set():
            with suppress(asyncio.CancelledError):
                await free.wait()

    async def stick(self):
        if where == "a release":
            self.ctx.on_release(resist)
        elif where == "a child":
            await self.ctx.spawn(Probe.spec(None, None, resist))
        else:
            stuck.add(self.ctx.ref)

    async def stop(self):
        if self.ctx.ref in stuck:
            await resist()

    free, stuck = asyncio.Event(), set()
    events.expect_panic(TimeoutError)
    async with Sessions(system, Probe.spec(None, None, stop)) as sessions:
        bad, other = await sessions.open(), await sessions.open()
        await ref_of(sessions, bad).ask(Probe.wait, stick)
        try:
            async with asyncio.timeout(600):
                await sessions.close(bad)
                await asyncio.sleep(60)
                assert await ref_of(sessions, other).ask(Probe.note, 1) == 1
                await sessions.shutdown()
            assert {event.id for event in events.of(SessionEnded)} == {bad, other}
        finally:
            free.set()


def test_four_times_the_sessions_is_four_times_the_work():
    async def live(count):
        async with System() as system, Sessions(system, Probe.spec(), idle=1) as sessions:
            ids = await asyncio.gather(*(sessions.open() for _ in range(3 * count)))
            await asyncio.gather(*map(sessions.close, ids[:count]))
            with ExitStack() as uses:
                for id in ids[-count:]:
                    uses.enter_context(sessions.use(id))
                await asyncio.sleep(2)

    with asyncio.Runner(loop_factory=virtual_loop) as runner:
        few, many = (lines_run(partial(runner.run, live(count))) for count in (40, 160))
    assert many < 4.4 * few
