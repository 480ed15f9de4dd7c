"""Bad use is refused at the call, and the message has the remedy."""

import pytest

import exeunt
from exeunt import (
    Actor,
    Backoff,
    DynamicSupervisor,
    Normal,
    Panic,
    Pool,
    Supervisor,
    System,
    raises,
)
from tests.probe import Probe, forever, probe

SPEC = Probe.spec()
NAMED = SPEC.options(name="a")


class Odd(Probe):
    def numbers(self):
        yield 1

    async def stream(self):
        yield 1

    def _secret(self): ...

    @property
    def size(self): ...


class Other(Actor):
    def elsewhere(self): ...


@pytest.mark.parametrize(
    ("mistake", "error", "remedy"),
    [
        (lambda: Other.spec(1), TypeError, r"Match Other.__init__"),
        (lambda: Probe.spec(colour=1), TypeError, "unexpected keyword"),
        (lambda: SPEC.options(colour=1), TypeError, "colour"),
        (lambda: SPEC.options(shutdown_timeout=-1), ValueError, "Give 0 or more seconds, or None"),
        (lambda: SPEC.options(start_timeout=float("nan")), ValueError, "more than 0 seconds"),
        (lambda: SPEC.options(turn_timeout="5"), TypeError, "more than 0 seconds"),
        (lambda: SPEC.options(mailbox=0), ValueError, "1 or more"),
        (lambda: SPEC.options(mailbox=True), TypeError, "whole number"),
        (lambda: SPEC.options(overflow="drop"), ValueError, "'refuse' or 'drop_oldest'"),
        (lambda: SPEC.options(restart="always"), ValueError, "'transient' or 'temporary'"),
        (lambda: SPEC.options(trap_exit=1), ValueError, "'orderly', True or False"),
        (lambda: SPEC.options(name=""), ValueError, "printable"),
        (lambda: SPEC.options(name="\x1b[2J"), ValueError, "printable"),
        (lambda: SPEC.options(id=[]), TypeError, "Give a string"),
        (lambda: SPEC.options(backoff=1), TypeError, r"Backoff\(initial, maximum\)"),
        (lambda: Backoff(2, 1), ValueError, "Give 2 or more"),
        (lambda: Backoff(1, 2, jitter=2), ValueError, "from 0 to 1"),
        (lambda: Supervisor.spec(strategy="one_for_two"), ValueError, "Use 'one_for_one'"),
        (lambda: Supervisor.spec(auto_shutdown=True), ValueError, "Use 'never'"),
        (lambda: Supervisor.spec(max_restarts=-1), ValueError, "0 or more"),
        (lambda: Supervisor.spec(period=0), ValueError, "more than 0"),
        (lambda: Supervisor.spec(Probe), TypeError, r"Write Probe.spec\(...\)"),
        (lambda: Supervisor.spec([SPEC]), TypeError, "is not a spec"),
        (lambda: Supervisor.spec(NAMED, SPEC.options(id="a")), ValueError, r"options\(id="),
        (lambda: Supervisor.spec(NAMED, NAMED.options(id=2)), ValueError, r"options\(name="),
        (lambda: Supervisor.spec(SPEC.options(significant=True)), ValueError, "transient"),
        (
            lambda: Supervisor.spec(SPEC.options(significant=True, restart="temporary")),
            ValueError,
            "any_significant",
        ),
        (lambda: DynamicSupervisor.spec(max_children=-1), ValueError, "0 or more"),
        (lambda: Pool.spec(SPEC, size=0), ValueError, "1 or more"),
        (lambda: Pool.spec(Probe, size=1), TypeError, "Probe.spec"),
        (lambda: Pool.spec(NAMED, size=2), ValueError, "Put it on the pool"),
        (lambda: exeunt.run(Probe()), TypeError, "Probe.spec"),
        (lambda: System().spawn(SPEC), RuntimeError, "async with System"),
        (lambda: System(propagate=["var"]), TypeError, r"propagate=\[var\]"),
        (lambda: System().subscribe(forever), TypeError, "plain function"),
        (lambda: Panic("text"), TypeError, "use Failure"),
        (lambda: raises(Probe.note), TypeError, r"@raises\(ValueError\)"),
        (lambda: raises(KeyboardInterrupt), TypeError, "subclasses of Exception"),
        (lambda: type("A", (Actor,), {"spec": 1}), TypeError, "another name"),
        (lambda: type("A", (Actor,), {"ctx": 1}), TypeError, "another name"),
        (lambda: setattr(Probe(), "ctx", 1), TypeError, "another name"),
        (lambda: type("A", (Actor,), {"ask_timeout": -1}), ValueError, "0 or more"),
        (lambda: type("A", (Actor,), {"__init__": forever}), TypeError, "on_start"),
        (lambda: Probe().ctx, RuntimeError, "on_start"),
    ],
)
def test_before_anything_runs(mistake, error, remedy):
    with pytest.raises(error, match=remedy):
        mistake()


@pytest.mark.parametrize("how", ["tell", "ask", "send"])
@pytest.mark.parametrize(
    ("method", "why"),
    [
        (Odd.on_stop, "is a hook"),
        (Odd._secret, "is private"),
        (Odd.numbers, "is a generator"),
        (Odd.stream, "is a generator"),
        (Other.elsewhere, "Odd has no handler elsewhere"),
        (Odd.spec, "has no handler spec"),
        (Odd.size, "begins with a method"),
        ("note", "begins with a method"),
    ],
)
async def test_what_cannot_be_sent(system, how, method, why):
    ref = await system.spawn(Odd.spec().options(name="odd"))
    for recipient in (ref, system.address("odd", Odd)):
        with pytest.raises(TypeError, match=why):
            getattr(recipient, how)(method)
    assert await ref.ask(Probe.note, 1) == 1


async def test_on_a_ref_a_context_or_a_system(system):
    (ref, _), (other, _) = await probe(system), await probe(system)
    me, stranger = [await each.ask(Probe.do, lambda self: self) for each in (ref, other)]
    for mistake, remedy in [
        (lambda: system.spawn(Probe), "Probe.spec"),
        (lambda: ref.with_timeout(-1), "0 or more"),
        (lambda: ref.stop(Normal), r"Write Normal\(\)"),
        (lambda: ref.drain("done"), "Use Normal"),
        (lambda: ref.exit(KeyError()), "Use Normal"),
        (lambda: me.ctx.link(system.address("a", Probe)), "whereis"),
        (lambda: me.ctx.demonitor(other), "ctx.monitor"),
        (lambda: me.ctx.demonitor(stranger.ctx.monitor(ref)), "another actor's"),
        (lambda: me.ctx.tell_after(-1, me.note), "0 or more"),
        (lambda: me.ctx.tell_every(0, me.note), "more than 0"),
        (lambda: me.ctx.tell_after(1, Probe.note), "self._tick"),
        (lambda: me.ctx.tell_after(1, stranger.note), "self._tick"),
        (lambda: me.ctx.start_job(forever), "is not awaitable"),
        (lambda: me.ctx.start_job(forever(), then=1), "self._tick"),
        (lambda: me.ctx.listen(1, me.note), "is not iterable"),
        (lambda: me.ctx.run_in_thread(forever), "use start_job"),
        (lambda: me.ctx.defer().fail("no"), "is not an exception"),
        (lambda: setattr(me.ctx, "trap_exit", None), "'orderly'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=remedy):
            mistake()
    assert ref.is_alive
    await system.shutdown()
    with pytest.raises(RuntimeError, match=r"closed .* make a new System"):
        system.spawn(SPEC)
    with pytest.raises(RuntimeError, match="only once"):
        await system.__aenter__()
