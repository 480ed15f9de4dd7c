"""Links, monitors and parents, with either end or both ends placed."""

import pytest

from exeunt import Exit, Failure, Kill, Killed, NoProc, Normal, Shutdown, StartError
from tests.placement.cast import do, hold, wait
from tests.probe import Probe, explode, stopped


@pytest.fixture(params=["first", "second", "both"])
def pair(request, stage):
    """Makes two probes, and gives the log of the first."""

    async def make(**options):
        one, other = (
            {"placement": None} if request.param == n else {} for n in ("second", "first")
        )
        first, log = await stage.probe(**one, **options)
        second, _ = await stage.probe(**other)
        return first, second, log

    return make


@pytest.mark.ray_too
async def test_a_link_spreads_an_abnormal_exit(pair):
    first, second, log = await pair()
    await do(second, lambda self: self.ctx.link(first))
    await do(second, lambda self: self.ctx.stop(Failure(1)))
    assert await first.wait_exit() == Failure(1)
    assert await log.read() == [] and f"{second} stopped itself" in first.explain()


@pytest.mark.ray_too
async def test_notices_come_once_and_after_the_last_message(pair):
    def last_words(self):
        for n in range(200):
            first.tell(Probe.note, n)
        self.ctx.stop(Kill())

    first, second, log = await pair(trap_exit=True)
    assert await wait(first, lambda self: self.ctx.try_link(second))
    await do(
        first, lambda self: setattr(self, "on_down", lambda d: self.note((d.source, d.reason)))
    )
    await do(first, lambda self: bool(self.ctx.monitor(second)))
    second.tell(Probe.do, last_words)
    await log.read(202)
    await second.wait_settled()
    await first.ask(Probe.note, "end")
    assert await log.read() == [*range(200), Exit(second, Kill()), (second, Kill()), "end"]


async def test_a_linked_caller_hears_of_the_link_first(pair, boom):
    first, second, _ = await pair()
    await do(first, lambda self: self.ctx.link(second))
    error = await stopped(wait(first, lambda _: second.ask(Probe.crash)))
    assert error.reason == second.exit_reason and "ended by a link" in first.explain()


async def test_a_dead_actor_gives_no_proc(pair):
    first, second, log = await pair(trap_exit=True)
    await second.stop()
    await second.wait_settled()
    assert not await wait(first, lambda self: self.ctx.try_link(second))
    await do(first, lambda self: setattr(self, "on_down", lambda down: self.note(down.reason)))
    await do(first, lambda self: self.ctx.link(second))
    await do(first, lambda self: bool(self.ctx.monitor(second)))
    assert await log.read(2) == [Exit(second, NoProc()), NoProc()]


async def test_unlink_and_demonitor_are_fences(pair):
    def come_and_go(self):
        self.ctx.link(second)
        watch = self.ctx.monitor(second)
        second.kill()
        self.ctx.unlink(second)
        self.ctx.demonitor(watch)

    first, second, log = await pair()
    await do(first, come_and_go)
    assert await second.wait_settled() == Killed()
    await wait(first, lambda _: second.wait_settled())
    await first.ask(Probe.note, "spared")
    assert await log.read() == ["spared"]


async def test_signals_keep_their_place_among_messages(pair):
    def speak(self):
        first.tell(Probe.note, 1)
        self.ctx.exit(first, Failure(2))
        first.tell(Probe.note, 3)

    first, second, log = await pair(trap_exit=True)
    await do(second, speak)
    assert await log.read(3) == [1, Exit(second, Failure(2)), 3]
    await do(second, lambda self: self.ctx.exit(first, Kill()))
    assert await first.wait_exit() == Killed()


async def family(stage, **options):
    parent, _ = await stage.probe(placement=None)
    log = await stage.log()
    spec = stage.spec(log, **options)
    return parent, await wait(parent, lambda self: self.ctx.spawn(spec)), log


async def test_a_child_drains_when_its_parent_is_killed(stage):
    parent, child, log = await family(stage)
    await hold(child, log)
    child.tell(Probe.note, "queued")
    await parent.kill()
    log.open()
    await parent.wait_settled()
    assert child.exit_reason == Killed()
    assert await log.read() == ["queued", ("stop", Killed())]


async def test_a_childs_clean_exit_is_ignored_and_its_failure_is_not(stage):
    parent, child, _ = await family(stage)
    await child.stop(Shutdown())
    spec = stage.spec()
    child = await wait(parent, lambda self: self.ctx.spawn(spec))
    child.stop(Failure(1))
    assert await parent.wait_exit() == Failure(1)


async def test_a_child_that_otp_would_spare_passes_to_the_system(stage):
    parent, child, _ = await family(stage, trap_exit=False)
    await parent.stop()
    assert await parent.wait_settled() == Normal()
    assert await child.ask(Probe.note, "spared") == "spared"
    await stage.system.shutdown()
    assert child.exit_reason == Shutdown()


async def test_a_failed_spawn_is_only_an_error(stage, boom):
    async def try_to_spawn(self):
        try:
            await self.ctx.spawn(spec)
        except StartError as error:
            return error.reason.type_name

    spec = stage.spec(start=explode)
    parent, log = await stage.probe(placement=None, trap_exit=True)
    assert await wait(parent, try_to_spawn) == "Boom"
    await parent.ask(Probe.note, "end")
    assert await log.read() == ["end"]
