"""An actor that does what a test tells it to, and writes down what happens to it."""

import asyncio
import itertools
from contextlib import suppress

from exeunt import Actor, ActorStopped, cancellable, concurrent, raises
from exeunt.testing import idle


class Boom(Exception):
    pass


class Declared(Exception):
    pass


def explode(*_):
    raise Boom("boom")


def now():
    return asyncio.get_running_loop().time()


async def resist(gate):
    """Wait for `gate`, whatever cancellations come."""
    while not gate.is_set():
        with suppress(asyncio.CancelledError):
            await gate.wait()


async def forever(*_):
    await asyncio.Event().wait()


class Probe(Actor):
    def __init__(self, log=None, start=None, stop=None):
        self.log = [] if log is None else log
        self._start, self._stop = start, stop

    def on_start(self):
        return self._start and self._start(self)

    def on_stop(self, reason):
        self.log.append(("stop", reason))
        return self._stop and self._stop(self)

    def on_exit_signal(self, signal):
        self.log.append(signal)

    def on_down(self, notice):
        self.log.append(notice)

    def note(self, value):
        self.log.append(value)
        return value

    async def note_async(self, value):
        return self.note(value)

    @raises(Declared)
    def do(self, action):
        return action(self)

    @raises(Declared)
    async def wait(self, action):
        return await action(self)

    def crash(self):
        explode()


class Source(Probe):
    """Streams, and the other kinds of call. Each generator logs how many items it has made."""

    ask_timeout = 60

    @raises(Declared)
    async def count(self, limit=None, then=None, item=int):
        made = 0
        try:
            for made in itertools.islice(itertools.count(1), limit):
                yield item(made)
            if then is not None and asyncio.iscoroutine(waiting := then(self)):
                await waiting
        finally:
            self.log.append(("closed", made))

    @raises(Declared)
    def count_plainly(self, limit=None, then=None, item=int):
        made = 0
        try:
            for made in itertools.islice(itertools.count(1), limit):
                yield item(made)
            if then is not None:
                then(self)
        finally:
            self.log.append(("closed", made))

    @concurrent
    @raises(Declared)
    async def count_beside(self, limit=None, then=None, item=int):
        made = 0
        try:
            for made in itertools.islice(itertools.count(1), limit):
                yield item(made)
            if then is not None and asyncio.iscoroutine(waiting := then(self)):
                await waiting
        finally:
            self.log.append(("closed", made))

    @raises(Declared)
    @concurrent
    async def beside(self, action):
        return await action(self)

    @concurrent(limit=2)
    @raises(Declared)
    async def in_pairs(self, action):
        return await action(self)

    @cancellable
    @raises(Declared)
    async def until_cancelled(self, action):
        return await action(self)

    @cancellable
    @raises(Declared)
    @concurrent(limit=2)
    async def beside_until_cancelled(self, action):
        return await action(self)


def refuse(*_):
    raise Declared("no")


async def read_all(stream):
    """Its items, and the error that it ended with, if any."""
    items = []
    try:
        async for item in stream:
            items.append(item)
    except Exception as error:
        return items, error
    return items, None


async def probe(system, start=None, stop=None, **options):
    """A new probe, and its log."""
    log = []
    return await system.spawn(Probe.spec(log, start, stop).options(**options)), log


async def child_of(parent, start=None, stop=None, **options):
    log = []
    spec = Probe.spec(log, start, stop).options(**options)
    return await parent.ask(Probe.wait, lambda self: self.ctx.spawn(spec)), log


async def block(ref, action=None):
    """Hold `ref` in a turn until the returned gate is set."""
    gate = asyncio.Event()
    ref.tell(Probe.wait, lambda self: action(gate) if action else gate.wait())
    await idle()
    return gate


async def link(ref, other):
    await ref.ask(Probe.do, lambda self: self.ctx.link(other))


async def monitor(ref, other):
    return await ref.ask(Probe.do, lambda self: self.ctx.monitor(other))


async def stopped(reply):
    """The `ActorStopped` that `reply` must fail with."""
    try:
        answer = await reply
    except ActorStopped as error:
        return error
    raise AssertionError(f"It answered {answer!r}")


async def pending(awaitable):
    """A task for `awaitable`, which must not be able to finish yet."""
    task = asyncio.ensure_future(awaitable)
    await idle()
    assert not task.done()
    return task
