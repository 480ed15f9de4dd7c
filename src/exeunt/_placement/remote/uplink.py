"""The worker's end of the channel, and the worker's view of the system and its names."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from math import inf
from types import FrameType
from typing import Any, Protocol

from exeunt._placement import codec, script
from exeunt._placement.frames import Frame, Key
from exeunt._placement.remote import inheritance
from exeunt._placement.remote.channel import Channel, Transport
from exeunt._rules.lifecycle import SETTLED
from exeunt._runtime import (
    ActorExited,
    ActorStarted,
    Cause,
    Cell,
    ChildRestarted,
    DeadLetter,
    Event,
    Interrupted,
    Message,
    Names,
    Node,
    Packer,
    Reply,
    Request,
    RestartBuffer,
    Route,
    SettledWait,
    SpawnReply,
    Spec,
    Stuck,
    Subscribers,
    System,
    causes,
    check_spec,
    end_untracked,
    is_safe_at,
    keep_from_forks,
    serve_until,
    show,
    signals,
    spawning,
    walk,
)
from exeunt._text import printable

RELEASE_GRACE = 1.0

_FIFTHS = 5


class HostTransport(Transport, Protocol):
    """A transport to the host. Any thread may send on it, and waits while it is full."""

    def excuse(self, seconds: float) -> None:
        """Record time spent waiting for the host, which no deadline is to count."""


class Uplink(Channel):
    """Makes a worker's main node, and carries out the frames that the host sends.

    It is also that node's `Watchdog`, which passes each deadline to the host, and the `ChildRecord`
    of the actor that the process was started for.
    """

    leads_to_worker = False
    trusts_host_path = True  # the host's `sys.path` goes before this interpreter's own
    transport: HostTransport
    restarts = 0
    wanted = False  # as a `ChildRecord`: the host keeps that actor's restart buffer

    def __init__(self, limit: int, connect: Callable[[Uplink], HostTransport]) -> None:
        system = _System(self)
        system._opened = main_node = system._node_maker()()
        super().__init__(main_node, limit)
        main_node.names, main_node.uplink = _Names(self), self
        main_node.watch_with(self)
        main_node.separate_deadlines()
        self.finished = asyncio.Event()
        self._root: Key | None = None
        self.tops: list[Cell] = []
        self._leases: dict[Cell, tuple[float, Cause]] = {}  # each with when to interrupt
        self._spared_until = 0.0  # no further interrupt is raised before this time
        self.log_relay = _LogRelay(self)
        self.transport = connect(self)

    def end(self, why: str) -> None:
        """Close the channel and kill every actor: the host has gone, or has dismissed us."""
        self.close()
        for cell, _ in walk(self.main_node.cells_at_top()):
            signals.send_kill(cell, Cause("{}", why))
        self.finished.set()

    async def live(self) -> None:
        """Wait for `end`, and then for up to `RELEASE_GRACE` for the actors' releases."""
        await self.finished.wait()
        with suppress(Exception):
            async with asyncio.timeout(RELEASE_GRACE):
                for top in self.tops:
                    await SettledWait(top)
                await System.shutdown(self.main_node.system)

    def end_broken(self, what: str) -> None:
        self.send("broken", what)
        self._flush()
        self.end(what)

    def on_prepare(self, inherited: dict[str, Any]) -> None:
        inheritance.take_over(inherited, own_path_first=not self.trusts_host_path)
        script.share_globals()
        logging.root.handlers[:] = [self.log_relay]

    def on_subscribed(self) -> None:
        self.main_node.subscribers.want()

    def on_name(self, cell_info: Frame) -> None:
        cell = self.import_cell(*cell_info)
        if cell.life.phase is not SETTLED:
            self.main_node.names.register(cell)

    def on_boot(self, key: Key, parent_info: Frame | None, wire: Any) -> None:
        main_node, self._root = self.main_node, key
        parent = self.import_cell(*parent_info) if parent_info else None
        try:
            spec, main_node.propagate, values, main_node.tracer, inspected = self.from_wire(
                wire
            ).load(main_node)
        except BaseException as error:
            panic = causes.capture(error)
            causes.log.error("A spec could not be unpickled:\n%s", printable(panic.traceback))
            outcome = codec.pack((panic, causes.of_panic(panic, "unpickling its spec"), None))
            self.send("state", key, (int(SETTLED), False, self.to_wire(outcome), False))
            return
        for variable, value in values.items():
            main_node.actor_context.run(variable.set, value)
        if main_node.tracer is not None:
            main_node.tracer.attach(main_node)
        if inspected:
            self.watch_for_inspector()
        main_node.origin = f"{key[0]}{key[1]}."
        orphaned = parent is not None and parent.dead
        cell: Cell = spec._table.cls._exeunt_cell(
            main_node, spec, None if orphaned else parent, self
        )
        cell.origin = key[0]
        cell.set_number(key[1])
        assert cell.start is not None
        cell.start.awaiting_name = False  # its proxy has claimed it
        self.tops = [cell]
        self.follow(cell)
        if cell.settings.name is not None:
            main_node.names.register(cell)
        spawning.enter(cell)
        if orphaned:
            signals.kill(cell, Cause("its parent had ended before it could start"))

    def watch_for_inspector(self) -> None:
        from exeunt._runtime.inspection import LoopWatchdog

        self.main_node.inspector = LoopWatchdog(self.main_node, self._send_survey)

    def on_survey(self, patience: float, chosen: Key | None) -> None:
        if self.main_node.inspector is not None:
            self.main_node.inspector.ask(patience, chosen)

    def _send_survey(self, survey: Mapping[Key, tuple[Any, ...]]) -> None:
        """Runs on the loop watchdog's thread, since the main node may be blocked."""
        if not self.closed:
            self.transport.send(("surveyed", {key: tuple(row) for key, row in survey.items()}))
            self.transport.flush()

    def on_ping(self) -> None:
        self.send("pong")
        self._flush()

    def on_hurry(self) -> None:
        """Do nothing. The frame only makes the worker read the frames before it at once."""

    def on_sync(self) -> None:
        """Echo the frame, which shows the host that all before it have been handled."""
        self.send("sync")
        self._flush()

    def _flush(self, *, wait: bool = False) -> None:
        if not self.closed:
            self.transport.flush(wait=wait)

    def ask_system(self, method: str, *args: object) -> Reply[Any]:
        """Call a method of the host's `System`. Safe on any thread."""
        packed = codec.pack(args, f"The argument of {method}()", self.limit)
        request = Request(Route(self.main_node, "the system", None), method, None, False)

        def send() -> None:
            self.asked[serial := next(self._serial)] = request
            self.send("system", serial, method, self.to_wire(packed))

        self.main_node.call(send)
        return request

    def send_event(self, event: Event) -> None:
        # The other end makes these from its proxies, so that they come even if this process dies.
        if isinstance(event, (ActorStarted, ActorExited)):
            return
        if isinstance(event, Stuck):
            self.send("stuck", f"{event.ref} was stuck in {event.what} ← {event.ref.explain()}")
            return
        if isinstance(event, DeadLetter) and self._send_cheaply(event):
            return
        portable: Any = event
        fallbacks = {"args": (), "kwargs": {}, "id": show(getattr(event, "id", None))}
        if isinstance(event, (ChildRestarted, DeadLetter)):
            risky = [field.name for field in fields(portable) if field.name in fallbacks]
            portable = replace(
                portable,
                **{n: codec.WithFallback(getattr(portable, n), fallbacks[n]) for n in risky},
            )
        else:
            portable = codec.WithFallback(event, show(event))
        self.send("event", self.to_wire(codec.pack(portable)))

    def _send_cheaply(self, letter: DeadLetter) -> bool:
        """Deal with a dead letter without packing it, if possible, and return whether it was.

        An exit may drop a million messages, and its releases come after them.
        """
        if not self.main_node.subscribers.wanted:
            return True
        cell = None if letter.ref is None else letter.ref._target
        if cell is None or cell not in self.exported:
            return False
        if not letter.kwargs and all(map(codec.is_plain, letter.args)):
            self.send("dead_letter", cell.key, letter.method, letter.why, letter.args)
            return True
        return False

    def interruption(
        self, key: Key, killed_for: str | None, frame: FrameType | None
    ) -> type[Interrupted] | None:
        """The error to raise on the main node's thread, which is at `frame`, or else `None`.

        There is one only if that actor's code blocks the thread, and it was killed or its lease is
        over. The host's view may be out of date, so the lease is checked by this process's clock.
        """
        main_node = self.main_node
        cell, now = main_node.known.get(key), main_node.deadlines.now()
        if cell is None or cell.dead or cell.node is not main_node or now < self._spared_until:
            return None
        due, why = self._leases.get(cell, (inf, None))
        if killed_for is not None and not cell.life.force:
            due, why = now, Cause("{}", killed_for)
        if now < due or not is_safe_at(frame) or main_node.blocker() not in (cell, None):
            return None
        self._spared_until = now + cell.grace / _FIFTHS  # lets a `finally` run (X4)
        main_node.interrupted = asyncio.current_task(main_node.loop)
        return type("Interrupted", (Interrupted,), {"why": why})

    # As the runtime's Uplink.

    def born(self, cell: Cell) -> None:
        if cell.key != self._root:
            self.send("born", self.export_cell(cell), cell.parent.key if cell.parent else None)

    def adopted(self, cell: Cell) -> None:
        self.send("adopted", cell.key)

    # As a Watchdog.

    def joined(self, cell: Cell) -> None:
        pass

    def lease(self, cell: Cell, timeout: float, why: Cause) -> None:
        self.send("lease", cell.key, timeout, str(why))
        self._flush(wait=True)  # the code that runs next may never release the GIL
        self._leases[cell] = self.main_node.deadlines.now() + (timeout or cell.grace / _FIFTHS), why

    def end_lease(self, cell: Cell) -> None:
        self._leases.pop(cell, None)
        self.send("end_lease", cell.key)
        self._flush()  # now, or another actor's long turn would make this lease expire

    def kill_sent(self, cell: Cell, why: Cause | None) -> None:
        self.send("killed", cell.key, str(why or "kill()"))
        self._flush()

    def expect_end(self, cell: Cell) -> None:
        self.main_node.call(self._announce_end, cell)

    def _announce_end(self, cell: Cell) -> None:
        self.send("ending", cell.key)
        self._flush()

    def lets_settle(self, cell: Cell) -> bool:
        return True

    # As a ChildRecord.

    def keep(self, buffer: RestartBuffer) -> None:
        self.main_node.call(self._pass_up, buffer)

    def exited(self, cell: Cell) -> None:
        pass

    def _pass_up(self, buffer: RestartBuffer) -> None:
        if self.main_node.names.buffers.pop(buffer.route.name, None):
            self.send("pass_up", buffer.route.name)


class _System(System):
    """The system, as an actor in a worker sees it."""

    def __init__(self, uplink: Uplink) -> None:
        super().__init__()
        self._uplink = uplink
        self._subscribers = _Subscribers(uplink)

    def spawn(self, spec: Spec[Any]) -> Reply[Any]:
        check_spec(spec)
        return _RemoteSpawnReply(self._uplink.ask_system("spawn", spec))

    def shutdown(self) -> Reply[None]:
        return self._uplink.ask_system("shutdown")


class _RemoteSpawnReply(SpawnReply):
    """The reply to a spawn that the host carries out."""

    __slots__ = ()

    def __init__(self, asked: Reply[Any]) -> None:
        super().__init__(asked._node)
        self._takers = 0
        asked._join(lambda: self._finish(asked._outcome[0]))


class _Subscribers(Subscribers):
    """Sends each event to the host at once, so that it stays in order with state reports."""

    __slots__ = ("_uplink",)

    def __init__(self, uplink: Uplink) -> None:
        super().__init__()
        self._uplink = uplink
        self.subscribe(lambda event: None)  # with none, the runtime would make no events
        self.wanted = False

    def emit(self, node: Node, event: Event) -> None:
        self._uplink.send_event(event)
        if len(self.active) > 1:
            super().emit(node, event)


class _Names(Names):
    """A copy of the registry. Changes are decided in the process that has the original."""

    __slots__ = ("_uplink",)

    def __init__(self, uplink: Uplink) -> None:
        super().__init__()
        self._uplink = uplink

    def route(self, main_node: Node, name: str, cls: Any) -> Route:
        return _Route(self._uplink, name, cls)

    def claim(self, cell: Cell) -> None:
        pass  # its proxy does that

    def buffer_for(self, cell: Cell) -> RestartBuffer:
        self._uplink.main_node.call(self._uplink.send, "buffer", cell.key)
        return super().buffer_for(cell)

    def give_up(self, buffer: RestartBuffer) -> None:
        if self.buffers.get(buffer.route.name) is buffer:
            self._uplink.send("give_up", buffer.route.name)
        super().give_up(buffer)


class _Route(Route):
    """An address whose messages go to the host: only the registry knows whether to buffer them."""

    __slots__ = ("_uplink",)

    def __init__(self, uplink: Uplink, name: str, cls: Any) -> None:
        super().__init__(uplink.main_node, name, cls)
        self._uplink = uplink

    @property
    def packer(self) -> Packer:
        return self._uplink.packer

    def local_holder(self) -> None:
        return None

    def is_open(self) -> bool:
        return True

    def limit(self) -> None:
        return None

    def admit(self, message: Message, promised: bool = False) -> bool:
        self._uplink.send_message(self.name, None, message, False)
        return True


class _LogRelay(logging.Handler):
    """Sends the worker's log records to the host's loggers."""

    def __init__(self, uplink: Uplink) -> None:
        super().__init__()
        self._uplink = uplink

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = record.exc_text
            if record.exc_info and not text:
                text = logging.Formatter().formatException(record.exc_info)
            plain = {
                k: v if type(v) is str or codec.is_plain(v) else show(v)
                for k, v in vars(record).items()
            }
            plain.update(msg=record.getMessage(), args=None, exc_info=None, exc_text=text)
        except Exception:
            self.handleError(record)
            return
        # Straight out, from any thread: the line before a crash is the one that matters most.
        if not self._uplink.closed:
            self._uplink.transport.send(("log", plain))
            self._uplink.transport.flush()


def serve(connect: Callable[[], Uplink]) -> None:
    """Be a worker on this thread, until the other end has no more use for one or is gone."""

    async def work() -> None:
        await connect().live()

    loop = keep_from_forks(asyncio.new_event_loop())
    task = loop.create_task(work())
    task.add_done_callback(lambda _: loop.stop())
    serve_until(loop, task.done)
    task.result()
    end_untracked(loop)
    loop.close()
