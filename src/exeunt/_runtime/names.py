"""Registered names, and the addresses that follow a name from one actor to the next."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar, final

from exeunt._rules.reasons import NO_PROC
from exeunt._runtime import causes, delivery
from exeunt._runtime.causes import Cause
from exeunt._runtime.events import DeadLetter
from exeunt._runtime.handlers import Handler, sendable_name
from exeunt._runtime.mailbox import BoundedMailbox
from exeunt._runtime.ref import Recipient

if TYPE_CHECKING:
    from exeunt._runtime.cell import Cell, Ward
    from exeunt._runtime.handlers import Message
    from exeunt._runtime.node import Node

A_co = TypeVar("A_co", covariant=True)

HOLD_LIMIT = 10_000


@final
class Address(Recipient[A_co]):
    """Whichever actor has a name, from `system.address`.

    While a supervised actor is being replaced, messages wait for its replacement.
    """

    __slots__ = ()


class Names:
    __slots__ = ("_heirs", "_holders", "holds")

    def __init__(self) -> None:
        self._holders: dict[str, Cell] = {}  # until they have settled
        self._heirs: dict[str, Cell] = {}  # spawned, but waiting for a dead holder to settle
        self.holds: dict[str, Hold] = {}

    def living(self, name: str) -> Cell | None:
        cell = self._holders.get(name)
        return None if cell is None or cell.dead else cell

    def claim(self, name: str, cell: Cell) -> Cell | None:
        """Give `cell` the name, or a place in line for it. Otherwise return who has it."""
        rival = self.living(name) or self._heirs.get(name)
        if rival is None:
            (self._heirs if name in self._holders else self._holders)[name] = cell
        return rival

    def must_wait(self, cell: Cell) -> bool:
        return bool(self._heirs) and self._heirs.get(cell.settings.name or "") is cell

    def hand_over(self, cell: Cell) -> None:
        """`cell` has started. It gets what was held for its name."""
        if hold := self.holds.get(cell.settings.name or ""):
            hold.deliver_to(cell)

    def vacate(self, cell: Cell) -> None:
        """The death point of a named actor."""
        name = cell.settings.name
        assert name is not None
        if self.must_wait(cell):
            del self._heirs[name]
        elif name not in self.holds and (ward := cell.ward and cell.ward.successor()):
            hold = self.holds[name] = Hold(cell, name)
            hold.entrust(ward)

    def free(self, cell: Cell) -> None:
        """A named actor has settled."""
        name = cell.settings.name
        if name is None or self._holders.get(name) is not cell:
            return
        if heir := self._heirs.pop(name, None):
            self._holders[name] = heir
            heir.wake()
        else:
            del self._holders[name]


class Hold:
    """Messages that wait at an address for a supervised actor's replacement."""

    __slots__ = ("last", "mailbox", "route")

    def __init__(self, last: Cell, name: str) -> None:
        self.last = last
        self.route = Route(last.node, name, last.kind.cls)
        settings = last.settings
        capacity = settings.mailbox or HOLD_LIMIT
        self.mailbox = BoundedMailbox(capacity, settings.overflow, self.route.discard)

    def entrust(self, ward: Ward | None) -> None:
        """Leave it to `ward` to give up on the replacement. With none, give up now."""
        if ward is None:
            self.give_up()
        elif ward.holds is None:
            ward.holds = [self]
        else:
            ward.holds.append(self)

    def deliver_to(self, cell: Cell) -> None:
        for message in self._close():
            self.route.pass_to(cell, message, promised=True)

    def give_up(self) -> None:
        why = Cause("it was not restarted", earlier=causes.story(self.last))
        for message in self._close():
            self.route.discard(message, "dropped")
            if message[3] is not None:
                delivery.fail(message[3], NO_PROC, why)

    def _close(self) -> list[Message]:
        holds = self.route.node.names.holds
        if holds.get(self.route.name) is self:
            del holds[self.route.name]
        messages = list(self.mailbox)
        self.mailbox.clear()
        return messages


class Route:
    """The target behind an address."""

    __slots__ = ("_cls", "name", "node")

    express = 0
    mailbox = None

    def __init__(self, node: Node, name: str, cls: Any) -> None:
        self.node = node
        self.name = name
        self._cls = cls

    def __str__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Route) and (self.node, self.name) == (other.node, other.name)

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def handlers(self) -> dict[str, Handler]:
        cell = self._model()
        return {} if cell is None else cell.handlers

    @property
    def ask_timeout(self) -> float | None:
        timeout: float | None = getattr(self._model() or self._cls, "ask_timeout", 5)
        return timeout

    @property
    def class_name(self) -> str:
        cell = self._model()
        return str(getattr(self._cls, "__name__", "Actor")) if cell is None else cell.class_name

    def find(self, method: object) -> Handler:
        if cell := self._model():
            return cell.find(method)
        return Handler(sendable_name(method, getattr(method, "__name__", None)))

    def resolve(self) -> Cell | None:
        return self.node.names.living(self.name)

    def activity(self) -> str:
        cell = self.resolve()
        return "is waiting to be restarted" if cell is None else cell.activity()

    def limit(self) -> BoundedMailbox | None:
        if hold := self.node.names.holds.get(self.name):
            return hold.mailbox
        cell = self.resolve()
        return cell.limit() if cell else None

    def is_open(self) -> bool:
        # From another thread, the name may pass from actor to hold and back between two looks.
        return any(self._model() is not None for _ in range(2))

    def admit(self, message: Message, promised: bool = False) -> bool:
        if hold := self.node.names.holds.get(self.name):
            return hold.mailbox.offer(message, promised)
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
            own = cell.model.named(handler.name)
        except TypeError as error:
            self.discard(message, "dropped")
            if request is not None:
                request._fail(error)
            return False
        return cell.admit((own.with_values(handler.carried), args, kwargs, request), promised)

    def discard(self, message: Message, why: delivery.Why) -> None:
        handler, args, kwargs, _ = message
        cell = self._model()
        self.node.emit(
            DeadLetter(cell.ref if cell else None, self.name, handler.name, why, args, kwargs or {})
        )

    def _model(self) -> Cell | None:
        """The actor that has the name, or that had it and is being replaced."""
        if cell := self.resolve():
            return cell
        hold = self.node.names.holds.get(self.name)
        return hold.last if hold else None
