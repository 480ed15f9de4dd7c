"""A worker process's side of its channel, and the part of the system that lives there."""

from __future__ import annotations

import asyncio
import logging
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from exeunt._placement import codec
from exeunt._placement.channel import Channel, Frame, Key, Transport
from exeunt._rules.lifecycle import SETTLED
from exeunt._runtime import causes, signals, spawning
from exeunt._runtime.causes import Cause
from exeunt._runtime.cell import Cell
from exeunt._runtime.events import (
    ActorExited,
    ActorStarted,
    ChildRestarted,
    DeadLetter,
    Event,
    Stuck,
    Subscribers,
)
from exeunt._runtime.handlers import Message
from exeunt._runtime.host import end_untracked, serve_until
from exeunt._runtime.names import Hold, Names, Route
from exeunt._runtime.node import Node
from exeunt._runtime.placement import Packer
from exeunt._runtime.reply import Reply
from exeunt._runtime.requests import Request
from exeunt._runtime.spec import Spec, check_spec
from exeunt._runtime.system import System
from exeunt._runtime.text import printable, show

RELEASE_GRACE = 1.0


class Uplink(Channel):
    """It is also the hub's warden, and the ward of the actor that the process was started for."""

    trusts_host_path = True  # more than this interpreter's own
    restarts = 0
    wanted = False  # the other end holds messages for that actor

    def __init__(self, limit: int, connect: Callable[[Uplink], Transport]) -> None:
        system = _System(self)
        system._opened = hub = system._node_maker()()
        super().__init__(hub, limit)
        hub.names, hub.uplink, hub.warden = _Names(self), self, self
        self.finished = asyncio.Event()
        self._root: Key | None = None
        self.tops: list[Cell] = []
        self.transport = connect(self)

    def end(self, why: str) -> None:
        """The other end has gone, or has no more use for this process."""
        self.close()
        self.hub.root.kill_all(why)
        self.finished.set()

    def on_prepare(self, path: list[str], levels: dict[str, int]) -> None:
        sys.path[:] = dict.fromkeys(path + sys.path if self.trusts_host_path else sys.path + path)
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)
        logging.root.handlers[:] = [_LogRelay(self)]

    def on_name(self, introduction: Frame) -> None:
        cell = self.meet(*introduction)
        if cell.life.phase is not SETTLED:
            self.hub.names.register(cell)

    def on_boot(self, key: Key, parent_introduction: Frame | None, wire: Any) -> None:
        hub, self._root = self.hub, key
        parent = self.meet(*parent_introduction) if parent_introduction else None
        try:
            spec, hub.propagate, values, hub.tracer, inspected = self.from_wire(wire).load(hub)
        except BaseException as error:
            panic = causes.capture(error)
            causes.log.error("A spec could not be unpickled:\n%s", printable(panic.traceback))
            outcome = codec.pack((panic, causes.of_panic(panic, "unpickling its spec"), None))
            self.send("state", key, (int(SETTLED), False, self.to_wire(outcome), False))
            return
        for variable, value in values.items():
            hub.actor_context.run(variable.set, value)
        if hub.tracer is not None:
            hub.tracer.attach(hub)
        if inspected:
            from exeunt._runtime.inspection.lookout import Lookout

            hub.lookout = Lookout(hub, self._send_survey)
        hub.origin = f"{key[0]}{key[1]}."
        orphaned = parent is not None and parent.dead
        cell: Cell = spec._kind.cls._exeunt_cell(hub, spec, None if orphaned else parent, self)
        (cell.origin, cell.number), cell.barred = key, False
        self.tops = [cell]
        self.follow(cell)
        if cell.settings.name is not None:
            hub.names.register(cell)
        spawning.enter(cell)
        if orphaned:
            signals.kill(cell, Cause("its parent had ended before it could start"))

    def on_survey(self, patience: float, chosen: Key | None) -> None:
        if self.hub.lookout is not None:
            self.hub.lookout.ask(patience, chosen)

    def _send_survey(self, survey: Mapping[Key, tuple[Any, ...]]) -> None:
        """On the lookout's thread, since the hub may be blocked."""
        if not self.closed:
            self.transport.send(("surveyed", {key: tuple(row) for key, row in survey.items()}))
            self.transport.flush()

    def on_ping(self) -> None:
        self.send("pong")
        self.transport.flush()

    def ask_system(self, method: str, *args: object) -> Reply[Any]:
        """Safe on any thread."""
        packed = codec.pack(args, f"The argument of {method}()", self.limit)
        request = Request(Route(self.hub, "the system", None), method, None, False)

        def send() -> None:
            self.asked[serial := next(self._serial)] = request
            self.send("system", serial, method, self.to_wire(packed))

        self.hub.call(send)
        return request

    def send_event(self, event: Event) -> None:
        # The other end makes these from its proxies, so that they come even if this process dies.
        if isinstance(event, (ActorStarted, ActorExited)):
            return
        if isinstance(event, Stuck):
            self.send("stuck", f"{event.ref} was stuck in {event.what} ← {event.ref.explain()}")
            return
        loose: Any = event
        spare = {"args": (), "kwargs": {}, "id": show(getattr(event, "id", None))}
        if isinstance(event, (ChildRestarted, DeadLetter)):
            risky = [field.name for field in fields(loose) if field.name in spare]
            loose = replace(loose, **{n: codec.Fragile(getattr(loose, n), spare[n]) for n in risky})
        self.send("event", self.to_wire(codec.pack(loose)))

    # As the runtime's Uplink.

    def born(self, cell: Cell) -> None:
        if cell.key != self._root:
            self.send("born", self.introduce(cell), cell.parent.key if cell.parent else None)

    def adopted(self, cell: Cell) -> None:
        self.send("adopted", cell.key)

    # As a Warden.

    def joined(self, cell: Cell) -> None:
        pass

    def lease(self, cell: Cell, seconds: float, why: Cause) -> None:
        self.send("lease", cell.key, seconds, self.to_wire(codec.pack(why)))
        if not self.closed:
            self.transport.flush(wait=True)  # what runs next may never let go of the interpreter

    def end_lease(self, cell: Cell) -> None:
        self.send("end_lease", cell.key)
        if not self.closed and cell.mailbox:
            self.transport.flush()

    def kill_sent(self, cell: Cell, why: Cause | None) -> None:
        pass

    def keep_vigil(self, cell: Cell) -> None:
        self.hub.call(self._announce_end, cell)

    def _announce_end(self, cell: Cell) -> None:
        self.send("ending", cell.key)
        if not self.closed:
            self.transport.flush()

    def lets_settle(self, cell: Cell) -> bool:
        return True

    # As a Ward.

    def keep(self, hold: Hold) -> None:
        self.hub.call(self._pass_up, hold)

    def exited(self, cell: Cell) -> None:
        pass

    def _pass_up(self, hold: Hold) -> None:
        if self.hub.names.holds.pop(hold.route.name, None):
            self.send("pass_up", hold.route.name)


class _System(System):
    """The system, as an actor in a worker sees it."""

    def __init__(self, uplink: Uplink) -> None:
        super().__init__()
        self._uplink = uplink
        self._subscribers = _Subscribers(uplink)

    def spawn(self, spec: Spec[Any]) -> Reply[Any]:
        check_spec(spec)
        return self._uplink.ask_system("spawn", spec)

    def shutdown(self) -> Reply[None]:
        return self._uplink.ask_system("shutdown")


class _Subscribers(Subscribers):
    """Sends each event up at once, so that it keeps its place among the reports of lives."""

    __slots__ = ("_uplink",)

    def __init__(self, uplink: Uplink) -> None:
        super().__init__()
        self._uplink = uplink
        self.subscribe(lambda event: None)  # with none, the runtime would make no events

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

    def route(self, hub: Node, name: str, cls: Any) -> Route:
        return _Route(self._uplink, name, cls)

    def claim(self, cell: Cell) -> None:
        pass  # its proxy does that

    def hold_for(self, cell: Cell) -> Hold:
        self._uplink.hub.call(self._uplink.send, "hold", cell.key)
        return super().hold_for(cell)

    def give_up(self, hold: Hold) -> None:
        if self.holds.get(hold.route.name) is hold:
            self._uplink.send("give_up", hold.route.name)
        super().give_up(hold)


class _Route(Route):
    """An address whose messages go up to the registry, which alone knows whether to hold them."""

    __slots__ = ("_uplink",)

    def __init__(self, uplink: Uplink, name: str, cls: Any) -> None:
        super().__init__(uplink.hub, name, cls)
        self._uplink = uplink

    @property
    def packer(self) -> Packer:
        return self._uplink.packer

    def is_open(self) -> bool:
        return True

    def limit(self) -> None:
        return None

    def admit(self, message: Message, promised: bool = False) -> bool:
        self._uplink.send_message(self.name, message, False)
        return True


class _LogRelay(logging.Handler):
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


def serve(limit: int, connect: Callable[[Uplink], Transport]) -> None:
    """Be a worker on this thread, until the other end has no more use for one or is gone."""

    async def work() -> None:
        uplink = Uplink(limit, connect)
        await uplink.finished.wait()
        with suppress(Exception):
            async with asyncio.timeout(RELEASE_GRACE):
                await System.shutdown(uplink.hub.system)

    loop = asyncio.new_event_loop()
    task = loop.create_task(work())
    task.add_done_callback(lambda _: loop.stop())
    serve_until(loop, task.done)
    task.result()
    end_untracked(loop)
    loop.close()
