import asyncio

import pytest

from exeunt import AskTimeout, Backoff, DynamicSupervisor, Killed, NoProc, Supervisor
from exeunt.events import DeadLetter
from exeunt.testing import idle
from tests.probe import Probe, block, explode, now, pending, probe, stopped


async def supervised(system, log=None, start=None, limits=None, **options):
    spec = Probe.spec(log, start).options(name="a", **options)
    supervisor = await system.spawn(Supervisor.spec(spec, **(limits or {})))
    return supervisor, system.whereis("a", Probe), system.address("a", Probe)


async def test_with_no_holder_it_gives_noproc_and_then_finds_the_next(system, events):
    address = system.address("a", Probe)
    assert not address.tell(Probe.note, 1)
    assert (await stopped(address.ask(Probe.note, 1))).reason == NoProc()
    ref, _ = await probe(system, name="a")
    assert await address.ask(Probe.note, 2) == 2
    await ref.stop()
    assert (await stopped(address.send(Probe.note, 3))).reason == NoProc()
    letter = await events.wait_for(DeadLetter)
    assert (letter.ref, letter.name, letter.why) == (None, "a", "dead")


async def test_it_holds_messages_in_order_and_never_repeats_what_was_admitted(system):
    log = []
    _, old, address = await supervised(system, log, lambda self: asyncio.sleep(1))
    await block(old)
    admitted = address.ask(Probe.note, "admitted")
    await old.kill()
    assert address.tell(Probe.note, 1)
    await address.send(Probe.note_async, 2)
    await asyncio.sleep(0.5)
    assert await address.ask(Probe.note, 3) == 3
    assert log == [1, 2, 3] and (await stopped(admitted)).reason == Killed()


async def test_it_holds_from_the_death_point_and_through_failed_restarts(system, boom):
    def start(self):
        self.ctx.on_release(lambda: asyncio.sleep(1))
        starts.append(now())
        if len(starts) == 2:
            explode()

    starts = []
    _, old, address = await supervised(system, start=start)
    await pending(old.kill())
    assert (await address.ask(Probe.note, 1), starts) == (1, [0, 1, 2])


@pytest.mark.parametrize(("mailbox", "limit"), [(3, 3), (None, 10_000)])
async def test_it_holds_up_to_the_mailbox_or_10000(system, mailbox, limit):
    log = []
    _, old, address = await supervised(system, log, mailbox=mailbox, backoff=Backoff(1, 1))
    await old.kill()
    assert sum(address.tell(Probe.note, n) for n in range(limit + 5)) == limit
    await (await pending(address.send(Probe.note, limit)))
    await idle()
    assert log == list(range(limit + 1))


async def test_a_held_request_keeps_its_deadline(system):
    log = []
    _, old, address = await supervised(system, log, backoff=Backoff(10, 10))
    await old.kill()
    with pytest.raises(AskTimeout, match="is waiting to be restarted"):
        await address.ask(Probe.note, 1)
    await asyncio.sleep(10)
    assert log == []


@pytest.mark.parametrize("how", ["terminate", "stop", "kill", "limit"])
async def test_what_is_held_fails_at_once_when_the_child_is_given_up(system, events, how):
    limits = {"max_restarts": 0} if how == "limit" else {}
    own = lambda self: self.ctx.on_release(lambda: asyncio.sleep(1))  # noqa: E731
    supervisor, old, address = await supervised(system, None, own, limits, backoff=Backoff(3, 3))
    await pending(old.kill())
    held = await pending(address.ask(Probe.note, 1))
    await old.wait_exit()
    if how == "terminate":
        supervisor.ask(Supervisor.terminate_child, "a")
    elif how != "limit":
        getattr(supervisor, how)()
    assert ((await stopped(held)).reason, now()) == (NoProc(), 1)
    assert not address.tell(Probe.note, 2)
    assert (await events.wait_for(DeadLetter)).why == "dropped"


@pytest.mark.parametrize("restart", ["temporary", "transient"])
async def test_a_child_that_ends_for_good_holds_nothing(system, restart):
    _, ref, address = await supervised(system, restart=restart)
    await ref.stop()
    assert not address.tell(Probe.note, 1)


async def test_it_holds_for_a_sibling_and_a_grandchild_in_a_group_restart(system):
    slow = Probe.spec(start=lambda self: asyncio.sleep(1)).options(name="slow")
    inner = Supervisor.spec(Probe.spec().options(name="deep"))
    dynamic = DynamicSupervisor.spec().options(name="dynamic")
    await system.spawn(Supervisor.spec(slow, inner, dynamic, strategy="one_for_all"))
    added = Probe.spec().options(name="added")
    await system.whereis("dynamic", DynamicSupervisor).ask(DynamicSupervisor.start_child, added)
    system.whereis("slow", Probe).kill()
    await idle()
    lost = system.address("added", Probe).ask(Probe.note, 1)
    assert await system.address("deep", Probe).ask(Probe.note, 1) == 1
    assert ((await stopped(lost)).reason, now()) == (NoProc(), 2)


async def test_nothing_is_held_during_a_shutdown(system):
    async def ask_later_sibling(self):
        seen.append((await stopped(system.address("b", Probe).ask(Probe.note, 1))).reason)

    seen = []
    inner = Supervisor.spec(Probe.spec(stop=ask_later_sibling), Probe.spec().options(name="b"))
    await system.spawn(Supervisor.spec(inner))
    await system.shutdown()
    assert (seen, now()) == ([NoProc()], 0)
