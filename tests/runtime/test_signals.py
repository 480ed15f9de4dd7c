"""Rules S1 to S7. The corpus covers `True` and `False`; here are the default and the start."""

import asyncio

import pytest

from exeunt import (
    Actor,
    Down,
    Exit,
    Failure,
    Kill,
    Killed,
    NoProc,
    Normal,
    Panic,
    Shutdown,
    StartError,
    System,
)
from exeunt.testing import idle
from tests.probe import Boom, Probe, block, child_of, explode, forever, link, monitor, probe

X = Failure("x")
GAVE_UP = Shutdown("max_restarts")


async def dead(system):
    ref, _ = await probe(system)
    await ref.stop()
    return ref


async def starting(system, then=None, **options):
    """A probe that is held in `on_start`, with its log, the gate that frees it, and its spawn."""

    async def start(self):
        await gate.wait()
        if then:
            then(self)

    gate, log = asyncio.Event(), []
    spawn = system.spawn(Probe.spec(log, start).options(name="starting", **options))
    await idle()
    return system.whereis("starting", Probe), log, gate, spawn


async def effect_on(ref, log, gate, reason):
    """What became of a blocked probe that had the message "backlog" queued before the signal."""
    await idle()
    gate.set()
    await idle()
    if ref.is_alive:
        return "ignored" if log == ["backlog"] else "queued"
    assert ref.exit_reason == (reason if log or reason != Kill() else Killed())
    return {0: "ended", 2: "drained"}[len(log)]


@pytest.mark.parametrize(
    ("trap", "reason", "effect"),
    [
        (False, Normal(), "ignored"),
        (False, Shutdown(), "ended"),
        (False, Killed(), "ended"),
        (True, Normal(), "queued"),
        (True, Killed(), "queued"),
        (True, Kill(), "ended"),
        ("orderly", Normal(), "ignored"),
        ("orderly", Shutdown("why"), "drained"),
        ("orderly", X, "ended"),
        ("orderly", NoProc(), "ended"),
        ("orderly", Kill(), "ended"),
    ],
)
async def test_s1_s3_a_signal_from_outside(system, trap, reason, effect):
    ref, log = await probe(system, trap_exit=trap)
    gate = await block(ref)
    ref.tell(Probe.note, "backlog")
    ref.exit(reason)
    assert await effect_on(ref, log, gate, reason) == effect


@pytest.mark.parametrize(
    ("who", "reason", "effect"),
    [
        ("parent", Normal(), "drained"),
        ("parent", X, "drained"),
        ("parent", Kill(), "drained"),
        ("child", Normal(), "ignored"),
        ("child", Shutdown("done"), "ignored"),
        ("child", GAVE_UP, "drained"),
        ("child", X, "ended"),
        ("peer", Normal(), "ignored"),
        ("peer", Shutdown(), "drained"),
        ("peer", X, "ended"),
    ],
)
async def test_s3_by_default_the_exit_of_a_relative(system, who, reason, effect):
    parent, _ = await probe(system, trap_exit=True)
    ref, log = await child_of(parent)
    (child, _), (peer, _) = await child_of(ref), await probe(system)
    await link(ref, peer)
    gate = await block(ref)
    ref.tell(Probe.note, "backlog")
    await {"parent": parent, "child": child, "peer": peer}[who].stop(reason)
    assert await effect_on(ref, log, gate, reason) == effect


async def test_s3_a_shutdown_that_a_child_sends_on_purpose_drains_its_parent(system):
    parent, _ = await probe(system)
    child, _ = await child_of(parent)
    child.tell(Probe.do, lambda self: self.ctx.exit(parent, Shutdown("please")))
    assert await parent.wait_exit() == Shutdown("please")


async def test_s3_by_default_a_signal_does_not_cut_an_exit_short(system, caplog):
    ref, _ = await probe(system, stop=lambda self: asyncio.sleep(1))
    ref.stop()
    await idle()
    ref.exit(X)
    assert await ref.wait_exit() == Normal()
    assert "Probe#1 is exiting, so it ignores Failure('x')" in caplog.text


async def test_s3_an_exit_with_no_hook_is_logged_and_dropped(system, caplog):
    class Deaf(Actor):
        trap_exit = True

    ref = await system.spawn(Deaf.spec())
    ref.exit(X)
    await idle()
    assert ref.is_alive and "Deaf#1 has no on_exit_signal()" in caplog.text


async def test_s2_the_parents_signal_never_reaches_the_hook(system):
    parent, _ = await probe(system, trap_exit=True)
    child, log = await child_of(parent, trap_exit=True)
    parent.tell(Probe.do, lambda self: self.ctx.exit(child, Normal()))
    assert (await child.wait_exit(), log) == (Normal(), [("stop", Normal())])


@pytest.mark.parametrize("trap", ["orderly", True, False])
async def test_s2_a_failed_spawn_is_an_error_unless_the_parent_is_as_in_otp(system, boom, trap):
    async def spawn(self):
        with pytest.raises(StartError):
            await self.ctx.spawn(Probe.spec(start=explode))
        self.log.append("caught")

    parent, log = await probe(system, trap_exit=trap)
    parent.tell(Probe.wait, spawn)
    await idle()
    expected = ([], Panic(Boom("boom"))) if trap is False else (["caught"], None)
    assert (log, parent.exit_reason) == expected


async def test_s4_held_signals_are_applied_by_the_flag_as_it_then_is_and_keep_their_place(system):
    def trap(self):
        self.ctx.trap_exit = True

    ref, log, gate, spawn = await starting(system, trap, trap_exit=False)
    ref.tell(Probe.note, 1)
    ref.exit(X)
    ref.tell(Probe.note, 2)
    ref.exit(Normal())
    gate.set()
    await spawn
    await idle()
    assert log == [1, Exit(None, X), 2, Exit(None, Normal())]


@pytest.mark.parametrize(
    ("causes", "reason", "seen"),
    [
        (["stop"], Normal(), [("stop", Normal())]),
        (["drain"], Normal(), ["before", ("stop", Normal())]),
        (["exit"], X, []),
        (["stop", "exit"], X, []),
    ],
)
async def test_s4_the_start_finishes_before_what_was_held_ends_it(system, causes, reason, seen):
    ref, log, gate, spawn = await starting(system, trap_exit=False)
    ref.tell(Probe.note, "before")
    for cause in causes:
        ref.exit(X) if cause == "exit" else getattr(ref, cause)()
    ref.tell(Probe.note, "after")
    await idle()
    assert ref.is_alive
    gate.set()
    assert (await spawn, await ref.wait_exit(), log) == (ref, reason, seen)


@pytest.mark.parametrize("kill", [lambda ref: ref.kill(), lambda ref: ref.exit(Kill())])
async def test_s4_a_kill_is_not_held(system, kill):
    ref, _, _, spawn = await starting(system)
    kill(ref)
    with pytest.raises(StartError) as caught:
        await spawn
    assert caught.value.reason == Killed()


async def test_s4_a_child_that_is_starting_when_its_parent_ends(system):
    parent, _ = await probe(system)
    logs = {"orderly": [], False: []}
    spawns = []
    for trap, log in logs.items():
        spec = Probe.spec(log, lambda self: asyncio.sleep(1)).options(trap_exit=trap)
        parent.tell(Probe.do, lambda self, spec=spec: spawns.append(self.ctx.spawn(spec)))
    parent.drain()
    await parent.wait_settled()
    await asyncio.sleep(60)
    assert [(await spawn).is_alive for spawn in spawns] == [False, True]
    assert logs == {"orderly": [("stop", Normal())], False: []}


async def test_s5_a_late_link_ends_the_caller_before_its_next_turn(system):
    gone, (ref, log) = await dead(system), await probe(system)
    ref.tell(Probe.do, lambda self: self.ctx.link(gone))
    ref.tell(Probe.note, "next")
    assert (await ref.wait_exit(), log) == (NoProc(), [])
    assert "Probe#1 had already ended ← Probe#1 stopped with Normal()" in ref.explain()


async def test_s5_a_late_link_cancels_a_turn_that_goes_on_to_wait(system):
    gone, (ref, _) = await dead(system), await probe(system)
    ref.tell(Probe.wait, lambda self: forever(self.ctx.link(gone)))
    assert await ref.wait_exit() == NoProc()


async def test_s5_try_link_answers_instead_and_a_late_monitor_fires_once(system):
    gone, (ref, log), (peer, _) = await dead(system), await probe(system), await probe(system)
    assert await ref.ask(Probe.wait, lambda self: self.ctx.try_link(gone)) is False
    assert await ref.ask(Probe.wait, lambda self: self.ctx.try_link(peer)) is True
    watch = await monitor(ref, gone)
    await idle()
    assert log == [Down(watch, gone, NoProc())]
    peer.kill()
    assert await ref.wait_exit() == Killed()


@pytest.mark.parametrize("trap", [True, False])
@pytest.mark.parametrize("phase", ["start", "turn", "stop"])
async def test_s6_a_pending_noproc_is_fenced_off_in_any_phase(system, phase, trap):
    def change_mind(self):
        self.ctx.link(gone)
        self.ctx.unlink(gone)
        self.ctx.demonitor(self.ctx.monitor(gone))

    gone = await dead(system)
    hooks = {} if phase == "turn" else {phase: change_mind}
    ref, log = await probe(system, **hooks, trap_exit=trap)
    if phase == "turn":
        ref.tell(Probe.do, change_mind)
    await idle()
    assert (await ref.stop(), log) == (Normal(), [("stop", Normal())])


@pytest.mark.parametrize("relink", [False, True])
async def test_s6_unlink_fences_off_a_notice_that_the_start_is_holding(system, relink):
    async def start(self):
        self.ctx.link(peer)
        await peer.stop(X)
        self.ctx.unlink(peer)
        if relink:
            self.ctx.link(peer)

    peer, _ = await probe(system)
    _, log = await probe(system, start, trap_exit=True)
    await idle()
    assert log == [Exit(peer, NoProc())] * relink


async def test_s6_unlink_between_the_peers_death_point_and_its_publication(system):
    gate = asyncio.Event()
    peer, _ = await probe(system, lambda self: self.ctx.on_release(gate.wait))
    ref, log = await probe(system)
    await link(ref, peer)
    watch = await monitor(ref, peer)
    peer.kill()
    await idle()
    await ref.ask(Probe.do, lambda self: (self.ctx.unlink(peer), self.ctx.demonitor(watch)))
    gate.set()
    await idle()
    assert ref.is_alive and log == []


async def test_s7_messages_signals_and_the_death_notice_keep_their_order(system):
    def last_words(self):
        receiver.tell(Probe.note, 1)
        self.ctx.exit(receiver, X)
        receiver.tell(Probe.note_async, 2)

    (sender, _), (receiver, log) = (
        await probe(system, stop=last_words),
        await probe(system, trap_exit=True),
    )
    await link(receiver, sender)
    await sender.stop()
    await idle()
    assert log == [1, Exit(sender, X), 2, Exit(sender, Normal())]


async def test_links_and_monitors_reach_into_another_system(system):
    ref, log = await probe(system, trap_exit=True)
    async with System() as other:
        peer, _ = await probe(other)
        await link(ref, peer)
        watch = await monitor(ref, peer)
    await idle()
    assert log == [Exit(peer, Shutdown()), Down(watch, peer, Shutdown())]
