"""Random programs over the whole runtime."""

import asyncio
from collections import Counter, defaultdict
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakValueDictionary

from exeunt import (
    Backoff,
    Failure,
    Job,
    Kill,
    Monitor,
    Normal,
    Pool,
    Shutdown,
    Supervisor,
    Timer,
    cancellable,
    concurrent,
)
from exeunt.events import ActorStarted
from exeunt.testing import OnSimulatedNode
from tests.probe import Probe, explode, forever

REASONS = [Normal(), Shutdown(), Failure("x"), Kill()]

_PROGRAMS = WeakValueDictionary()


def _find(number):
    return _PROGRAMS[number]


@dataclass
class Letter:
    """A numbered message, which tells its receiver of another actor, and may have it act."""

    program: "Program"
    number: int
    peer: object
    acts: bool

    def __reduce__(self):
        self.program.abroad.add(self.number)
        return Letter, (self.program, self.number, self.peer, self.acts)

    def __call__(self, actor):
        self.program.handled[self.number] += 1
        self.program.known[actor.ctx.system].append(self.peer)
        return self.program.act(actor) if self.acts else None


@dataclass
class Reading:
    """All that is known of one stream, at both of its ends."""

    length: int
    opened: int = 0
    closed: int = 0
    items: list = field(default_factory=list)
    endings: list = field(default_factory=list)


class Player(Probe):
    """Takes a letter in each kind of handler."""

    async def _open(self, letter):
        if asyncio.iscoroutine(result := letter(self)):
            await result

    @concurrent(limit=2)
    async def beside(self, letter):
        await self._open(letter)

    @cancellable
    async def until_cancelled(self, letter):
        await self._open(letter)

    @concurrent
    @cancellable
    async def beside_until_cancelled(self, letter):
        await self._open(letter)

    async def produce(self, program, number):
        reading = program.readings[number]
        reading.opened += 1
        try:
            for item in range(reading.length):
                if item % 50 == 1 and program.pick(False, True):
                    await program.slowly(program.pick(0, 0.1, 3), program.act, self)
                yield item
        finally:
            reading.closed += 1

    @concurrent(limit=2)
    async def produce_beside(self, program, number):
        async with aclosing(self.produce(program, number)) as items:
            async for item in items:
                yield item

    def produce_plainly(self, program, number):
        reading = program.readings[number]
        reading.opened += 1
        try:
            yield from range(reading.length)
        finally:
            reading.closed += 1


HANDLERS = (*[Probe.do] * 3, Player.beside, Player.until_cancelled, Player.beside_until_cancelled)
GENERATORS = (Player.produce, Player.produce_beside, Player.produce_plainly)


class Program:
    """Makes each choice by reading a byte of `tape`. Zeros, as past its end, give the simplest.

    Simulated nodes share it, but each uses only the refs that have reached it in messages.
    """

    def __init__(self, system, tape, placed=False):
        self.system, self.tape, self.placed = system, iter(tape), placed
        self.refs, self.supervisors, self.shelters, self.replies, self.names = [], [], [], [], []
        self.known = defaultdict(list)
        self.acquired, self.released, self.stops = Counter(), Counter(), Counter()
        self.holders = Counter()
        self.sent, self.handled = [], Counter()  # with each, what `tell` or `send` returned
        self.abroad = set()  # the letters that have been on a placed node, or on their way to one
        self.struck, self.links = set(), []
        self.readings, self.readers, self.neglected = [], [], []
        _PROGRAMS[id(self)] = self
        system.subscribe(self.hear)

    def __reduce__(self):
        return _find, (id(self),)

    def hear(self, event):
        known = self.known[self.system]
        if isinstance(event, ActorStarted) and event.ref in self.refs:
            known += [event.ref] * (event.ref not in known)

    def pick(self, *choices):
        return choices[next(self.tape, 0) % len(choices)]

    def place(self, spec):
        far = self.placed and self.pick(False, False, True)
        return spec.options(placement=OnSimulatedNode()) if far else spec

    def worker(self, named=True):
        name = f"w{len(self.names)}" if named else None
        self.names += [name] * named
        return self.place(Player.spec(None, partial(self.start, name), self.stop)).options(
            name=name,
            trap_exit=self.pick("orderly", True, False),
            mailbox=self.pick(None, None, 1, 1, 3),
            overflow=self.pick("refuse", "drop_oldest"),
            restart=self.pick("permanent", "transient", "temporary"),
            backoff=self.pick(None, None, Backoff(0.5, 2)),
            shutdown_timeout=self.pick(0, 1, 5),
            turn_timeout=self.pick(None, 20),
        )

    def start(self, name, actor):
        ref = actor.ctx.ref
        self.refs.append(ref)
        self.known[actor.ctx.system].append(ref)
        assert name is None or not self.holders[name], "it runs beside its predecessor"
        if self.pick(True, True, False):  # one that owns nothing takes another way out
            self.acquired[ref] += 1
            self.holders[name] += 1
            actor.ctx.on_release(partial(self.release, ref, name))
        return self.act(actor) if self.pick(False, False, True) else None

    def release(self, ref, name):
        self.released[ref] += 1
        self.holders[name] -= 1

    def stop(self, actor):
        self.stops[actor.ctx.ref] += 1
        return self.act(actor) if self.pick(False, False, True) else None

    def tree(self, depth=0):
        kind = self.pick("worker", "worker", "pool", "supervisor") if depth < 2 else "worker"
        if kind == "worker":
            return self.worker()
        if kind == "pool":
            self.names.append(name := f"p{len(self.names)}")
            return self.place(Pool.spec(self.worker(named=False), size=2)).options(name=name)
        strategy = self.pick("one_for_one", "one_for_all", "rest_for_one")
        children = [self.tree(depth + 1) for _ in "abc"]
        return self.place(Supervisor.spec(*children, strategy=strategy))

    def peer(self, system):
        return self.pick(*self.known[system])

    def recipient(self, system):
        if self.pick(False, True):
            return system.address(self.pick(*self.names), Player)
        return self.peer(system)

    def post(self, system, verb, to=None, acts=True):
        to = to or self.recipient(system)
        letter = Letter(self, number := len(self.sent), self.peer(system), acts)
        self.sent.append(None)
        if system is not self.system:
            self.abroad.add(number)
        answer = getattr(to, verb)(self.pick(*HANDLERS), letter)
        self.sent[number] = None if verb == "ask" else answer
        return answer

    async def read(self, system):
        """Read a stream to its ending, leave it early, or stall it for a while or for good."""
        number, length = len(self.readings), self.pick(3, 0, 70, 140)
        self.readings.append(reading := Reading(length))
        stream = self.recipient(system).stream(self.pick(*GENERATORS), self, number)
        after, then = self.pick(None, 0, 2, 66), self.pick("close", "drop", "stall", "neglect")
        try:
            while len(reading.items) != after or then == "stall":
                if len(reading.items) == after:
                    await asyncio.sleep(self.pick(0.1, 3, 30))
                reading.items.append(await anext(stream))
        except (Exception, asyncio.CancelledError) as ending:
            reading.endings.append(type(ending))
            if isinstance(ending, asyncio.CancelledError):
                raise
            reading.endings += [item async for item in stream]  # there must be nothing more
        else:
            reading.endings.append(then)
            if then == "close":
                stream.close()
            elif then == "neglect":
                self.neglected.append(stream)

    def start_reading(self):
        self.readers.append(reader := asyncio.create_task(self.read(self.system)))
        if self.pick(False, False, True):
            asyncio.get_running_loop().call_later(self.pick(0, 0.1, 3), reader.cancel)

    def give_up_on(self, reply):
        asyncio.get_running_loop().call_later(self.pick(0, 0.1, 2), reply.close)
        return reply

    def burst(self, system):
        to = self.recipient(system)
        for _ in range(3):
            self.post(system, self.pick("tell", "send"), to, acts=False)

    def strike(self, ref):
        self.struck.add(ref)
        return ref

    def link(self, ctx, peer):
        self.links.append((ctx.ref, peer))
        if not peer.is_alive:
            self.strike(ctx.ref)
        ctx.link(peer)

    def act(self, actor):
        ctx, system = actor.ctx, actor.ctx.system
        peer, later = self.peer(system), self.pick(0, 0.1, 3)
        harmless = [
            lambda: self.link(ctx, peer),
            lambda: ctx.unlink(peer),
            lambda: ctx.demonitor(ctx.monitor(peer)) if later else ctx.monitor(peer),
            lambda: ctx.exit(self.strike(peer), self.pick(*REASONS)),
            lambda: self.keep(system, ctx.spawn(self.worker())),
            lambda: ctx.tell_after(later, self.act, actor),
            lambda: ctx.on_release(lambda: asyncio.sleep(0.1)),
            lambda: ctx.listen(range(2), actor.note_async),
            lambda: self.slowly(later, self.act, actor),
            lambda: ctx.enter(self.resource(ctx.ref, later)),
            lambda: self.put_off(ctx, later),
            lambda: self.burst(system),
            ctx.defer,
            lambda: ctx.start_job(self.read(system)),
        ]
        harmful = [
            lambda: ctx.stop(self.pick(*REASONS)),
            lambda: ctx.start_job(self.pick(forever, lambda: self.slowly(later, explode))()),
            lambda: self.awaited(system, self.post(system, "ask")),
            lambda: self.recipient(system).ask(Probe.note, 1),
            explode,
            lambda: self.read(system),
        ]
        if (action := self.pick(*harmless, *harmful)) in harmful:
            self.strike(ctx.ref)
        result = action()
        return None if isinstance(result, (Job, Monitor, Timer)) else result  # they cannot travel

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

    def keep(self, system, reply):
        """A node that has ended is owed no answer."""
        if system is self.system:
            self.replies.append(reply)

    async def awaited(self, system, reply):
        self.keep(system, reply)
        await reply

    def from_outside(self):
        system, name = self.system, self.pick(*self.names)
        ref, supervisor = self.peer(system), self.pick(*self.supervisors)
        reply = self.pick(
            *[lambda: self.post(system, "ask")] * 6,
            *[self.start_reading] * 3,
            lambda: self.give_up_on(self.post(system, "ask")),
            lambda: self.post(system, "send"),
            lambda: self.post(system, "tell"),
            lambda: self.burst(system),
            lambda: self.pick(self.strike(ref).stop, ref.drain, ref.kill)(),
            lambda: self.strike(self.pick(*system.snapshot()).ref).kill(),
            *[lambda: self.pick(*self.shelters).ask(Supervisor.start_child, self.tree(2))] * 2,
            lambda: supervisor.ask(Supervisor.start_child, self.tree(1)),
            lambda: self.strike(supervisor).ask(Supervisor.terminate_child, name),
            lambda: supervisor.ask(Supervisor.restart_child, name),
        )()
        if asyncio.iscoroutine(reply):
            self.replies.append(reply)
