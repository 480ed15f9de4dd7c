"""A cell that stands for an actor in another process.

It goes through the same life as any cell, driven by reports from the real one. So waits, monitors,
names and supervisors need to know nothing of processes, and if the process is lost, the proxy
simply ends by itself.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial
from threading import get_ident
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from exeunt._placement.remote.capacity import RemoteCapacity
from exeunt._rules import lifecycle
from exeunt._rules.lifecycle import PUBLISHED, RELEASING, RUNNING, SETTLED
from exeunt._rules.reasons import NO_PROC, ExitReason, Panic
from exeunt._runtime import (
    BEGUN,
    FENCE,
    QUEUED,
    ActorStopped,
    Args,
    Cause,
    Cell,
    ChildRecord,
    Description,
    HandlerTable,
    Mode,
    Request,
    Settings,
    Spec,
    delivery,
    exits,
    explanations,
    links,
    signals,
    spawning,
    turns,
)

if TYPE_CHECKING:
    from exeunt._placement.remote.channel import Channel
    from exeunt._runtime import Message


class Identity(NamedTuple):
    """What does not change about an actor, as plain data."""

    origin: str
    number: int
    class_name: str
    interface_name: str
    handlers: tuple[Description, ...]
    ask_timeout: float | None
    name: str | None
    shutdown_timeout: float | None
    mailbox: int | None
    overflow: Any
    patience: float

    @staticmethod
    def of(cell: Cell) -> Identity:
        settings = cell.settings
        return Identity(
            cell.origin,
            cell.number,
            cell.table.cls.__name__,
            cell.class_name,
            cell.interface.describe(),
            cell.ask_timeout,
            settings.name,
            settings.shutdown_timeout,
            settings.mailbox,
            settings.overflow,
            cell.patience,
        )


class Outcome(NamedTuple):
    reason: ExitReason
    cause: Cause | None
    cleanup_failure: Panic | None


class Proxy(Cell):
    """The local cell of a remote actor. It sends messages and operations on over `channel`.

    It belongs to the main node, and only that thread changes it.
    """

    __slots__ = (
        "_early",
        "_interface",
        "_patience",
        "_unsent",
        "announces",
        "capacity",
        "channel",
        "logs",
        "packer",
    )

    uses_mailbox = False
    is_remote = True

    def __init__(
        self,
        channel: Channel,
        spec: Spec[Any],
        parent: Cell | None,
        record: ChildRecord | None,
        interface: HandlerTable | None = None,
    ) -> None:
        self._interface = interface or self.interface_of(spec)
        super().__init__(channel.main_node, spec, parent, record)
        self.channel = channel
        # The actor's own process logs its exit. `announces` is set for an actor in a worker of
        # ours, whose `ActorStarted` and `ActorExited` come from this proxy.
        self.logs = self.announces = False
        self._patience: float | None = None  # from `Identity`, since the class is a stand-in
        self.packer = channel.packer
        self._early: list[Callable[[], object]] | None = None  # calls put off until the launch
        self._unsent: list[Message] | None = None  # taken back, to be dropped at the death point
        refuses = self.settings.overflow == "refuse" and self.settings.mailbox
        self.capacity = RemoteCapacity(refuses) if refuses else None
        # It can be neither published nor settled until the real one has been.
        cleanup = self.need_cleanup()
        cleanup.awaited.add(channel)
        cleanup.running.add(channel)

    @staticmethod
    def of(channel: Channel, identity: Identity) -> Proxy:
        table = _stand_in_table(identity.class_name, (), None)
        settings = Settings(
            name=identity.name,
            start_timeout=None,
            shutdown_timeout=identity.shutdown_timeout,
            mailbox=identity.mailbox,
            overflow=identity.overflow,
        )
        interface = _stand_in_table(
            identity.interface_name, identity.handlers, identity.ask_timeout
        )
        proxy = Proxy(channel, Spec(table, (), {}, settings), None, None, interface)
        proxy.origin = identity.origin
        proxy.set_number(identity.number)
        proxy._patience = identity.patience
        return proxy

    @property
    def interface(self) -> HandlerTable:
        return self._interface

    @property
    def patience(self) -> float:
        return super().patience if self._patience is None else self._patience

    def expect_end(self) -> None:
        self.node.call(self.channel.expect_settling, self)

    def activity(self) -> str:
        if self.dead or self.start:
            return super().activity()
        held = f", where the stream {name}() holds a turn" if (name := self.stream_name()) else ""
        return f"is in another process{held}"

    def stream_name(self) -> str:
        for serial, key in list(self.channel.calls.holding.items()):
            stream = self.channel.asked.get(serial)
            if stream and stream.is_stream and (key == self.key or stream.target is self):
                return stream.name
        return ""

    def holds_up(self, stream: Request, request: Request) -> bool:
        serials = {one: serial for serial, one in list(self.channel.asked.items())}
        serial = serials.get(stream, 0)
        is_behind = serials.get(request, 0) > serial and not request.is_send
        return is_behind and self.channel.calls.holding.get(serial) == self.key

    def begin(self) -> None:
        pass

    def wake(self) -> None:
        if self.dead:
            self.node.post(exits.proceed, self)

    def admit(self, message: Message, promised: bool = False) -> bool:
        if self.dead:
            return super().admit(message, promised)
        if self._early is not None:
            self._early.append(partial(self.admit, message, promised))
            return True
        if message[3] is not None:
            message[3].target = self
        if self.capacity is not None and message[0] is not FENCE:
            if self.capacity.is_full() and message[3] is None and not promised:
                self.discard(message, "full")
                return False
            fence = self.capacity.count(self, message[3])
            mode = message[0].mode
            line = (message[0].name,) if mode is not None and mode.limit else ()
            self.channel.send_message(self.key, self, (FENCE, line, None, fence), True)
            promised = True  # `tell` is about to return True
        self.channel.send_message((self.origin, self.number), self, message, promised)
        return True

    def take_back(self, message: Message, why: delivery.Why) -> None:
        """Drop a message that will not be sent after all. No callback runs before this returns."""
        if self.dead or why == "full":
            self.node.post(self._drop, message, why)
        elif self._unsent is None:
            self._unsent = [message]
        else:
            self._unsent.append(message)

    def take_backlog(self) -> list[Message]:
        unsent, self._unsent = self._unsent, None
        return unsent or []

    def _drop(self, message: Message, why: delivery.Why) -> None:
        if message[0] is not FENCE:
            self.discard(message, why)
        if message[3] is not None:
            self.fail_unbegun(message[3])

    def fail_unbegun(self, request: Request) -> None:
        """Fail a request as the death point does."""
        if not self.dead or self._hears_of_link_first(request):
            self.add_pending(request)
        else:
            delivery.fail(request, self.life.reason or NO_PROC, explanations.cause_chain(self))

    def fail(self, request: Request, error: BaseException) -> None:
        if isinstance(error, ActorStopped) and self._hears_of_link_first(request):
            request.stage = BEGUN if error.may_have_run else QUEUED
            self.add_pending(request)
        else:
            request._fail(error)

    def _hears_of_link_first(self, request: Request) -> bool:
        """A caller that is linked to the actor gets its failure at publication (X1)."""
        linked = self.edges is not None and request.caller in self.edges.links
        return linked and self.life.phase is RELEASING

    def limit(self) -> RemoteCapacity | None:
        return self.capacity

    def do(self, operation: Callable[[Cell, *Args], object], *args: *Args) -> None:
        if self.node.thread == get_ident():
            self._do(operation, args)
        else:
            self.node.call_urgently(self._do, operation, args)

    def _do(self, operation: Callable[..., object], args: tuple[Any, ...]) -> None:
        if operation is signals.receive and args[0].kills:
            operation, args = signals.kill, (args[0].cause,)
        if operation is signals.receive and args[0].notice:
            # The actor's own process makes the notice, from its proxy of the sender.
            links.drop_link(self, args[0].source)
        elif operation is links.link_refused:
            links.drop_link(self, args[0])
        elif self.dead:
            self.node.kills_in_transit.pop(self, None)
            if operation in (links.accept_link, links.accept_unlink):
                operation(self, *args)
        else:
            if operation is links.accept_link:
                links.accept_link(self, *args)
                args = (args[0], None)
            elif operation is links.accept_unlink:
                links.drop_link(self, *args)
            self.relay(operation, args)

    def relay(self, operation: Callable[..., object], args: tuple[Any, ...]) -> None:
        """Pass an operation on toward the real actor."""
        self.channel.send_operation(self, operation, args)
        if operation is signals.kill:
            self.node.kills_in_transit.pop(self, None)
            self.channel.expect_exit(self, args[0])
        if operation in (signals.kill, signals.stop) and self.life.phase is RUNNING:
            # So that no one takes it for a child that will stay.
            self.set_life(lifecycle.follow_exiting(self.life))
        elif operation in (spawning.grant, spawning.refuse):
            operation(self, *args)

    def follow(self, phase: int, has_started: bool, outcome: Outcome | None, stuck: bool) -> None:
        """Apply a report of the real actor's state. One that is out of date changes nothing."""
        if has_started and self.start is not None and not self.dead:
            turns.started(self)
        if outcome is None:
            if phase > RUNNING and self.life.phase is RUNNING:
                self.set_life(lifecycle.follow_exiting(self.life))
                self.report()
            return
        if self.life.phase is SETTLED:
            return
        cleanup = self.need_cleanup()
        self.cleanup_failure = self.cleanup_failure or outcome.cleanup_failure
        self.end(outcome.reason, outcome.cause)
        if phase >= PUBLISHED:
            cleanup.awaited.clear()
        if phase == SETTLED and self.channel.has_settled(self):
            cleanup.running.clear()
        cleanup.overdue.clear()
        if stuck:
            cleanup.overdue[self.channel] = "another process"
        exits.proceed(self)

    def end(self, reason: ExitReason, cause: Cause | None) -> None:
        """Pass the death point, unless it has already."""
        if not self.dead:
            self.cause = cause
            self.set_life(lifecycle.follow_death(self.life, reason))
            exits.die(self)
            self.channel.has_died(self)

    def leave_stuck(self, what: str) -> None:
        """Report it as stuck until `detach`: the channel has closed, but the process may live."""
        self.logs = self.announces and self.life.phase is RELEASING
        self.need_cleanup().report_stuck(self.channel, "its process", what)

    def detach(self) -> None:
        """Let it settle without further reports: the channel has closed and the process is gone."""
        if self.life.phase is RELEASING:
            self.logs = self.announces
        if self.cleanup is not None:
            self.cleanup.awaited.clear()
            self.cleanup.overdue.clear()
            self.cleanup.gone(self.channel)


def outcome_of(cell: Cell) -> Outcome | None:
    if not cell.dead:
        return None
    return Outcome(cell.life.reason or NO_PROC, cell.cause, cell.cleanup_failure)


def _elsewhere(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError("This stands for a handler in another process")


def _streams_elsewhere(*args: object, **kwargs: object) -> Iterator[None]:
    yield _elsewhere()


@cache
def _stand_in_table(
    name: str, handlers: tuple[Description, ...], ask_timeout: float | None
) -> HandlerTable:
    """The handlers of a stand-in class, since the real one may not be importable here."""
    modes = [(handler, Mode(*mode) if mode else None) for handler, mode in handlers]
    members: dict[str, object] = {
        "ask_timeout": ask_timeout,
        "trap_exit": True,
        "_exeunt_begin_call": _elsewhere,
    }
    for handler, mode in modes:
        members.setdefault(handler, _streams_elsewhere if mode and mode.streams else _elsewhere)
    table = HandlerTable.of(type(name, (), members))
    for handler, mode in modes:
        if mode is not None:
            table.add(handler, mode)
    return table
