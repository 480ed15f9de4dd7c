"""Random programs over the whole runtime."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

from exeunt import Backoff, Failure, Kill, Normal, Pool, Shutdown, Supervisor
from tests.probe import Probe, explode, forever

REASONS = [Normal(), Shutdown(), Failure("x"), Kill()]


class Program:
    """Makes each choice by reading a byte of `tape`. Zeros, as past its end, give the simplest."""

    def __init__(self, system, tape):
        self.system, self.tape = system, iter(tape)
        self.refs, self.supervisors, self.replies, self.names = [], [], [], []
        self.acquired, self.released, self.stops = Counter(), Counter(), Counter()
        self.holders = Counter()

    def pick(self, *choices):
        return choices[next(self.tape, 0) % len(choices)]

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
            return self.act(actor) if self.pick(False, False, True) else None

        def stop(actor):
            self.stops[actor.ctx.ref] += 1
            return self.act(actor) if self.pick(False, False, True) else None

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
        if self.pick(False, True):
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
            lambda: ctx.enter(self.resource(ctx.ref, later)),
            lambda: self.put_off(ctx, later),
            ctx.defer,
            explode,
        )()

    async def slowly(self, seconds, action, *args):
        await asyncio.sleep(seconds)
        if asyncio.iscoroutine(result := action(*args)):
            await result

    @asynccontextmanager
    async def resource(self, ref, seconds):
        self.acquired[ref] += 1
        try:
            await asyncio.sleep(seconds)
            yield
        finally:
            self.released[ref] += 1

    def put_off(self, ctx, seconds):
        deferred = ctx.defer()
        ctx.tell_after(seconds, lambda: deferred.reply("later"))
        return deferred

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
