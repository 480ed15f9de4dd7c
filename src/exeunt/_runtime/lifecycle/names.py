"""Registered names, and the addresses that follow a name from one actor to the next."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from typing import TYPE_CHECKING, Any, TypeVar, final

from exeunt._rules.reasons import NO_PROC
from exeunt._runtime.base.causes import Cause
from exeunt._runtime.kernel import Handler
from exeunt._runtime.lifecycle import explanations, spawning
from exeunt._runtime.lifecycle.errors import NameTaken
from exeunt._runtime.lifecycle.events import DeadLetter
from exeunt._runtime.messaging import delivery
from exeunt._runtime.messaging.handlers import mode_of, sendable_name
from exeunt._runtime.messaging.mailbox import BoundedMailbox, Limit
from exeunt._runtime.messaging.recipient import Recipient

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.cell import Cell
    from exeunt._runtime.lifecycle.node import Node
    from exeunt._runtime.messaging.delivery import Packer
    from exeunt._runtime.messaging.handlers import Message

A_co = TypeVar("A_co", covariant=True)

BUFFER_LIMIT = 10_000

# Stands for the `ask_timeout` of whichever actor an address leads to at the time.
TARGETS_TIMEOUT = -1.0


@final
class Address(Recipient[A_co]):
    """Whichever actor has a name, from `system.address`.

    While a supervised actor is being replaced, messages wait for its replacement.
    """

    __slots__ = ("_own_timeout", "_route")

    def __init__(self, route: Route, timeout: float | None) -> None:
        super().__init__(None, None)
        self._route = route
        self._own_timeout = timeout

    @property
    def _destination(self) -> Route:
        return self._route

    def _aim(self) -> tuple[Route, float | None]:
        route, timeout = self._route, self._own_timeout
        if timeout == TARGETS_TIMEOUT:
            timeout = route.ask_timeout
        # The holder keeps the name until it dies, which also closes its fast path.
        if (cell := route.local_holder()) is not None:
            self._target, self._timeout = cell, timeout
        return route, timeout


class Names:
    """Which actor has which name. Except where noted, it is used on the main node."""

    __slots__ = ("_waiting", "buffers", "followers", "holders")

    def __init__(self) -> None:
        self.holders: dict[str, Cell] = {}  # until they have settled
        self._waiting: dict[str, Cell] = {}  # spawned, but waiting for a dead holder to settle
        self.buffers: dict[str, RestartBuffer] = {}
        self.followers: list[Callable[[Cell], object]] = []  # the copies in other processes

    def living(self, name: str) -> Cell | None:
        """Safe on any thread."""
        cell = self.holders.get(name)
        return None if cell is None or cell.dead else cell

    def route(self, main_node: Node, name: str, cls: Any) -> Route:
        return Route(main_node, name, cls)

    def claim(self, cell: Cell) -> None:
        """Give `cell` its name, or a place in line for it, or else refuse its start."""
        name = cell.settings.name or ""
        successor = self._waiting.get(name)
        if rival := self.living(name) or (successor if successor and not successor.dead else None):
            message = f"{rival} has the name {name!r}. Use that actor, or choose another name."
            cell.do(spawning.refuse, NameTaken(message, ref=rival.ref))
        elif name in self.holders:
            self._waiting[name] = cell
        else:
            self.register(cell)
            cell.do(spawning.grant)

    def register(self, cell: Cell) -> None:
        self.holders[cell.settings.name or ""] = cell
        for follower in self.followers:
            follower(cell)

    def hand_over(self, cell: Cell) -> None:
        """`cell` has started. It gets the messages that have waited for its name."""
        name = cell.settings.name or ""
        buffer = self.buffers.get(name)
        # On another thread it may have ended already, and then the buffer is for the next one.
        if buffer is not None and self.living(name) is cell:
            del self.buffers[name]
            buffer.deliver_to(cell)

    def vacate(self, cell: Cell) -> None:
        """A named actor has died. If it may be replaced, buffer its messages. On its own node."""
        had_name = cell.start is None or not cell.start.awaiting_name
        if cell.record is not None and cell.record.wanted and had_name:
            cell.record.keep(self.buffer_for(cell))

    def buffer_for(self, cell: Cell) -> RestartBuffer:
        """Safe on any thread."""
        buffer = RestartBuffer(cell)
        return self.buffers.setdefault(buffer.route.name, buffer)

    def give_up(self, buffer: RestartBuffer) -> None:
        if self.buffers.get(buffer.route.name) is buffer:
            del self.buffers[buffer.route.name]
            buffer.fail_all()

    def free(self, cell: Cell) -> None:
        """A named actor has settled."""
        name = cell.settings.name or ""
        if self._waiting.get(name) is cell:
            del self._waiting[name]
        elif self.holders.get(name) is cell:
            del self.holders[name]
            if (successor := self._waiting.pop(name, None)) and not successor.dead:
                self.claim(successor)


class RestartBuffer:
    """Messages that wait at an address for a supervised actor's replacement."""

    __slots__ = ("last", "mailbox", "route")

    def __init__(self, last: Cell) -> None:
        self.last = last
        settings = last.settings
        self.route = Route(last.node.main_node, settings.name or "", last.table.cls)
        capacity = settings.mailbox or BUFFER_LIMIT
        self.mailbox = BoundedMailbox(capacity, settings.overflow, self.route.discard)

    def give_up(self) -> None:
        """Safe on any thread."""
        main_node = self.route.node
        main_node.call(main_node.names.give_up, self)

    def deliver_to(self, cell: Cell) -> None:
        for message in self._take():
            self.route.pass_to(cell, message, promised=True)

    def fail_all(self) -> None:
        why = Cause("it was not restarted", earlier=explanations.cause_chain(self.last))
        for message in self._take():
            self.route.discard(message, "dropped")
            if message[3] is not None:
                delivery.fail(message[3], NO_PROC, why)

    def _take(self) -> list[Message]:
        messages = list(self.mailbox)
        self.mailbox.clear()
        for message in messages:
            if message[3] is not None:
                message[3].withdraw = None
        return messages


class Route:
    """The target behind an address."""

    __slots__ = ("_cls", "name", "node")

    def __init__(self, node: Node, name: str, cls: Any) -> None:
        self.node = node
        self.name = name
        self._cls = cls

    def __str__(self) -> str:
        return self.name

    @property
    def key(self) -> tuple[str, str]:
        return self.node.origin.partition(":")[0], self.name

    @property
    def packer(self) -> Packer | None:
        cell = self._holder()
        return None if cell is None else cell.packer

    @property
    def handlers(self) -> dict[str, Handler]:
        cell = self._holder()
        return {} if cell is None else cell.handlers

    @property
    def ask_timeout(self) -> float | None:
        timeout: float | None = getattr(self._holder() or self._cls, "ask_timeout", 5)
        return timeout

    @property
    def class_name(self) -> str:
        cell = self._holder()
        return str(getattr(self._cls, "__name__", "Actor")) if cell is None else cell.class_name

    def find(self, method: object, stream: bool = False) -> Handler:
        if cell := self._holder():
            return cell.find(method, stream)
        return Handler(
            sendable_name(method, getattr(method, "__name__", None)), mode=mode_of(method)
        )

    def resolve(self) -> Cell | None:
        return self.node.names.living(self.name)

    def local_holder(self) -> Cell | None:
        """The actor that has the name, if this thread may send to it without looking it up."""
        cell = self.resolve()
        is_here = cell is not None and cell.node is self.node and cell.fast_thread == get_ident()
        return cell if is_here and self.name not in self.node.names.buffers else None

    def activity(self) -> str:
        cell = self.resolve()
        return "is waiting to be restarted" if cell is None else cell.activity()

    def limit(self) -> Limit | None:
        if buffer := self.node.names.buffers.get(self.name):
            return buffer.mailbox
        cell = self.resolve()
        return cell.limit() if cell else None

    def is_open(self) -> bool:
        # From another thread, the name may pass from actor to hold and back between two looks.
        return any(self._holder() is not None for _ in range(2))

    def admit(self, message: Message, promised: bool = False) -> bool:
        if buffer := self.node.names.buffers.get(self.name):
            return buffer.mailbox.offer(message, promised)
        if cell := self.resolve():
            return self.pass_to(cell, message, promised)
        self.discard(message, "dead")
        if message[3] is not None:
            delivery.fail(message[3], NO_PROC, Cause("no living actor has that name"))
        return False

    def pass_to(self, cell: Cell, message: Message, promised: bool) -> bool:
        """The sender may have looked the handler up in an earlier holder's class, or in none."""
        handler, args, kwargs, request = message
        try:
            own = cell.interface.named(handler.name, request is not None and request.is_stream)
        except TypeError as error:
            self.discard(message, "dropped")
            if request is not None:
                request._fail(error)
            return False
        message = (own.with_values(handler.carried), args, kwargs, request)
        return delivery.pass_on(cell, message, promised)

    def discard(self, message: Message, why: delivery.Why) -> None:
        handler, args, kwargs = delivery.contents(self, message)
        cell = self._holder()
        self.node.emit(
            DeadLetter(cell.ref if cell else None, self.name, handler.name, why, args, kwargs)
        )

    def _holder(self) -> Cell | None:
        """The actor that has the name, or that had it and is being replaced."""
        if cell := self.resolve():
            return cell
        buffer = self.node.names.buffers.get(self.name)
        return buffer.last if buffer else None
