"""Seeded random programs. Whatever they do, every ending must be accounted for."""

import asyncio
import logging
import os
from collections import Counter
from random import Random

import pytest

from exeunt import (
    ActorStopped,
    AskTimeout,
    Backoff,
    ChildError,
    Deadlock,
    DynamicSupervisor,
    Failure,
    Kill,
    NameTaken,
    Normal,
    Pool,
    Shutdown,
    StartError,
    Supervisor,
)
from exeunt.events import ActorExited
from tests.probe import Boom, Probe, explode, forever

SEEDS = int(os.environ.get("EXEUNT_SEEDS", "60"))
REASONS = [Normal(), Shutdown(), Failure("x"), Kill()]
REFUSALS = (ActorStopped, AskTimeout, ChildError, Deadlock, NameTaken, StartError)


class Program:
    def __init__(self, system, seed):
        self.system, self.rng = system, Random(seed)
        self.refs, self.supervisors, self.replies, self.names = [], [], [], []
        self.acquired, self.released, self.stops = Counter(), Counter(), Counter()
        self.holders = Counter()

    def pick(self, *choices):
        return self.rng.choice(choices)

    def worker(self, named=True):
        name = f"w{len(self.names)}" if named else None
        self.names += [name] * named

        def start(actor):
            ref = actor.ctx.ref
            self.refs.append(ref)
            self.acquired[ref] += 1
            self.holders[name] += 1
            assert name is None or self.holders[name] == 1, "it runs beside its predecessor"
            actor.ctx.on_release(
                lambda: (self.released.update([ref]), self.holders.subtract([name]))
            )
            return self.act(actor) if self.rng.random() < 0.3 else None

        def stop(actor):
            self.stops[actor.ctx.ref] += 1
            return self.act(actor) if self.rng.random() < 0.3 else None

        return Probe.spec(None, start, stop).options(
            name=name,
            trap_exit=self.pick("orderly", True, False),
            mailbox=self.pick(None, None, 1, 3),
            overflow=self.pick("refuse", "drop_oldest"),
            restart=self.pick("permanent", "transient", "temporary"),
            backoff=self.pick(None, None, Backoff(0.5, 2)),
            shutdown_timeout=self.pick(0, 1, 5),
            turn_timeout=self.pick(None, 20),
        )

    def tree(self, depth=0):
        kind = self.pick("worker", "worker", "pool", "supervisor") if depth < 2 else "worker"
        if kind == "worker":
            return self.worker()
        if kind == "pool":
            self.names.append(name := f"p{len(self.names)}")
            return Pool.spec(self.worker(named=False), size=2).options(name=name)
        strategy = self.pick("one_for_one", "one_for_all", "rest_for_one")
        return Supervisor.spec(*(self.tree(depth + 1) for _ in "abc"), strategy=strategy)

    def recipient(self):
        if self.rng.random() < 0.5:
            return self.system.address(self.pick(*self.names), Probe)
        return self.pick(*self.refs)

    def act(self, actor):
        ctx, peer = actor.ctx, self.pick(*self.refs)
        later = self.pick(0, 0.1, 3)
        return self.pick(
            lambda: ctx.link(peer),
            lambda: ctx.unlink(peer),
            lambda: ctx.demonitor(ctx.monitor(peer)) if later else ctx.monitor(peer),
            lambda: ctx.exit(peer, self.pick(*REASONS)),
            lambda: ctx.stop(self.pick(*REASONS)),
            lambda: self.replies.append(ctx.spawn(self.worker())),
            lambda: ctx.tell_after(later, self.act, actor),
            lambda: ctx.start_job(self.pick(forever, lambda: self.slowly(later, explode))()),
            lambda: ctx.on_release(lambda: asyncio.sleep(0.1)),
            lambda: ctx.listen(range(2), actor.note_async),
            lambda: self.slowly(later, self.act, actor),
            lambda: self.awaited(self.recipient().ask(Probe.do, self.act)),
            lambda: self.recipient().ask(Probe.note, 1),
            ctx.defer,
            explode,
        )()

    async def slowly(self, seconds, action, *args):
        await asyncio.sleep(seconds)
        if asyncio.iscoroutine(result := action(*args)):
            await result

    async def awaited(self, reply):
        self.replies.append(reply)
        await reply

    def from_outside(self):
        ref, supervisor = self.pick(*self.refs), self.pick(*self.supervisors)
        name = self.pick(*self.names)
        reply = self.pick(
            *[lambda: self.recipient().ask(Probe.do, self.act)] * 6,
            lambda: self.recipient().send(Probe.do, self.act),
            lambda: self.recipient().tell(Probe.do, self.act),
            lambda: self.pick(ref.stop, ref.drain, ref.kill)(),
            lambda: self.pick(*self.system.snapshot()).ref.kill(),
            lambda: supervisor.ask(Supervisor.start_child, self.tree(1)),
            lambda: supervisor.ask(Supervisor.terminate_child, name),
            lambda: supervisor.ask(Supervisor.restart_child, name),
        )()
        if not isinstance(reply, bool):
            self.replies.append(reply)


@pytest.mark.parametrize("seed", range(SEEDS))
async def test_every_ending_is_accounted_for(system, events, caplog, seed):
    caplog.set_level(logging.ERROR, "exeunt")
    events.expect_panic(Boom, *REFUSALS)
    program = Program(system, seed)
    program.refs.append(await system.spawn(Probe.spec()))
    for spec in (Supervisor.spec(max_restarts=20), DynamicSupervisor.spec(max_restarts=20)):
        program.supervisors.append(supervisor := await system.spawn(spec))
        program.replies += [supervisor.ask(Supervisor.start_child, program.tree()) for _ in "ab"]
    for _ in range(60):
        if system.snapshot():
            program.from_outside()
        await asyncio.sleep(program.pick(0, 0, 0, 0.1, 2))
    await system.shutdown()

    for reply in program.replies:
        [outcome] = await asyncio.wait_for(asyncio.gather(reply, return_exceptions=True), 0.001)
        assert isinstance(outcome, (*REFUSALS, asyncio.CancelledError)) or not isinstance(
            outcome, BaseException
        )
    exits = Counter(event.ref for event in events.of(ActorExited))
    assert set(exits.values()) == {1} and set(exits) >= set(program.refs)
    assert program.released == program.acquired and set(program.stops.values()) <= {1}
    assert not system.snapshot() and "The runtime failed" not in caplog.text
    assert not any(system.address(name, Probe).tell(Probe.note, 1) for name in program.names)
