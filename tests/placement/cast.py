"""Probes whose logs and gates work from any node. Workers import this, so it avoids pytest."""

import asyncio
import ctypes
import os
import subprocess
import sys
import threading
from collections import defaultdict
from contextvars import ContextVar

from exeunt import Actor
from tests.probe import Probe, Source

TENANT = ContextVar("tenant", default=None)

# It starts a grandchild in a session of its own, which holds the pipe, and prints both ids.
FAMILY = """
import os, signal, sys
if "deaf" in sys.argv:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
wait, ready = os.pipe()
if child := os.fork():
    os.read(wait, 1)
    print(os.getpid(), child, flush=True)
    if "leave" in sys.argv:
        os._exit(3)
else:
    os.setsid()
    os.write(ready, b"!")
signal.pause()
"""


def family(*words):
    return [sys.executable, "-S", "-c", FAMILY, *words]


def start_family(self):
    """Bare `subprocess`, of which the runtime knows nothing."""
    self.child = subprocess.Popen(family("deaf"), stdout=subprocess.PIPE)
    return [int(pid) for pid in self.child.stdout.readline().split()]


def whereabouts(_=None):
    return os.getpid(), threading.get_ident()


def spin(*_):
    while True:
        pass


def hold_the_gil(*_):
    """C code that never returns, even for a signal."""
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


class Freight:
    """A number or an action that takes up room."""

    def __init__(self, load, size):
        self.load, self.padding = load, bytes(size)

    def __int__(self):
        return self.load

    def __call__(self, actor):
        return self.load(actor)


class Scribe(Actor):
    ask_timeout = 60

    def __init__(self):
        self.entries = []
        self.waiting = []
        self.gates = defaultdict(self._new_gate)

    def _new_gate(self):
        return self.ctx.defer()

    def append(self, entry):
        self.entries.append(entry)
        self.waiting = [(n, later) for n, later in self.waiting if not self._answers(n, later)]

    def read(self, at_least):
        later = self.ctx.defer()
        if not self._answers(at_least, later):
            self.waiting.append((at_least, later))
        return later

    def _answers(self, count, later):
        return len(self.entries) >= count and (later.reply(list(self.entries)), True)

    def reach(self, gate):
        self.gates["reached", gate].reply(None)
        return self.gates[gate]

    def reached(self, gate):
        return self.gates["reached", gate]

    def open(self, gate):
        self.gates[gate].reply(None)


class Log:
    """Stands in for a probe's list."""

    def __init__(self, scribe):
        self._scribe = scribe

    def append(self, entry):
        self._scribe.tell(Scribe.append, entry)

    def read(self, at_least=0):
        return self._scribe.ask(Scribe.read, at_least)

    async def gate(self, name="gate"):
        await self._scribe.ask(Scribe.reach, name)

    def reached(self, name="gate"):
        return self._scribe.ask(Scribe.reached, name)

    def open(self, name="gate"):
        self._scribe.tell(Scribe.open, name)


class Stage:
    def __init__(self, system, placement):
        self.system = system
        self.placement = placement

    async def log(self):
        return Log(await self.system.spawn(Scribe.spec()))

    def spec(self, log=None, start=None, stop=None, **options):
        return Probe.spec(log, start, stop).options(**{"placement": self.placement, **options})

    async def probe(self, start=None, stop=None, **options):
        """A new probe, placed unless the options say otherwise, and its log."""
        log = await self.log()
        return await self.system.spawn(self.spec(log, start, stop, **options)), log

    def source_spec(self, log, **options):
        return Source.spec(log).options(**{"placement": self.placement, **options})

    async def source(self, **options):
        log = await self.log()
        return await self.system.spawn(self.source_spec(log, **options)), log


def at_gate(name="gate"):
    """An action that logs its beginning and its end, and between them waits for `log.open`."""

    async def action(self):
        self.log.append(("began", name))
        try:
            await self.log.gate(name)
        except asyncio.CancelledError:
            self.log.append(("cancelled", name))
            raise
        self.log.append(("ended", name))
        return name

    return action


async def hold(ref, log):
    """Keep `ref` in a turn until `log.open()`."""
    ref.tell(Probe.wait, lambda self: self.log.gate())
    await log.reached()


def do(ref, action):
    return ref.with_timeout(60).ask(Probe.do, action)


def wait(ref, action):
    return ref.with_timeout(60).ask(Probe.wait, action)


class Tallyman(Actor):
    """Writes down each request that it runs, where that outlasts its process."""

    ask_timeout = 60

    def __init__(self, path):
        self.file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    async def count(self, number):
        os.write(self.file, b"%d\n" % number)
        await asyncio.sleep(0.002)
        return number, os.getpid(), self.ctx.ref
