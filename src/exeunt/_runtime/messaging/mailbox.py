"""A mailbox with a capacity. One without is just a deque."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from exeunt._runtime.messaging.delivery import Why
    from exeunt._runtime.messaging.handlers import Message

Overflow = Literal["refuse", "drop_oldest"]


class Limit:
    """A mailbox's capacity, as a sender on another thread sees it."""

    __slots__ = ("_capacity", "_evicts", "_in_transit", "tells_in_transit")

    def __init__(self, capacity: float, overflow: Overflow) -> None:
        self._capacity = capacity
        self._evicts = overflow == "drop_oldest"
        self._in_transit: list[None] = []  # a counter that any thread can change
        # If it drops its oldest: the entries of the node's inbox that are tells for it.
        self.tells_in_transit: deque[Any] | None = deque() if self._evicts else None

    def taken(self) -> int:
        """How much of the capacity is in use."""
        raise NotImplementedError

    def is_full(self) -> bool:
        return self.taken() >= self._capacity

    def reserve(self, *, regardless: bool) -> bool:
        """Count a message that is on its way, unless it would be refused."""
        self._in_transit.append(None)
        if regardless or self._evicts:
            return True
        if len(self._in_transit) + self.taken() <= self._capacity:
            return True
        self._in_transit.pop()
        return False

    def surplus(self) -> Any:
        """Take the oldest tell in transit, if there are more of those than could ever fit."""
        tells = self.tells_in_transit
        try:
            return tells.popleft() if tells and len(tells) > self._capacity else None
        except IndexError:  # they have all arrived just now
            return None

    def arrived(self) -> None:
        self._in_transit.pop()


class BoundedMailbox(Limit):
    """Keeps everything in one line, in order of arrival, and counts what has been admitted.

    An `ask` or `send` that waits for room has its place in that same line. So a later signal from
    its sender neither waits for room nor overtakes it (S7).
    """

    __slots__ = (
        "_admitted",
        "_aside",
        "_discard",
        "_evict_aside",
        "_line",
        "_tells",
        "_ticket",
        "_waiting",
    )

    def __init__(
        self, capacity: float, overflow: Overflow, discard: Callable[[Message, Why], object]
    ) -> None:
        super().__init__(capacity, overflow)
        self._discard = discard
        self._ticket = self._aside = 0
        self._evict_aside: Callable[[], bool] = bool
        self._line: OrderedDict[int, Message] = OrderedDict()
        self._admitted: set[int] = set()
        self._tells: OrderedDict[int, None] = OrderedDict()  # the admitted that no one waits on
        self._waiting: OrderedDict[int, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._line)

    def __iter__(self) -> Iterator[Message]:
        return iter(self._line.values())

    def __getitem__(self, index: int) -> Message:
        assert index == 0
        return next(iter(self._line.values()))

    def append(self, message: Message) -> None:
        """Queue one of the runtime's own messages, which needs no room."""
        self._ticket += 1
        self._line[self._ticket] = message

    def offer(self, message: Message, promised: bool) -> bool:
        """Queue an ordinary message. Only a tell can be refused, and not one that was promised."""
        request = message[3]
        full = self.is_full()
        if full and request is None:
            if self._evicts and self._aside and self._evict_aside():
                pass
            elif self._evicts and self._tells:
                self._discard(self._take(next(iter(self._tells))), "full")
            elif self._evicts or not promised:
                self._discard(message, "full")
                return False
        self.append(message)
        if request is not None:
            request.withdraw = partial(self._withdraw, self._ticket)
        if full and request is not None:
            self._waiting[self._ticket] = None
        else:
            self._admit(self._ticket)
        return True

    def popleft(self) -> Message:
        ticket = next(iter(self._line))
        if ticket in self._waiting:
            # A `send` that is about to wait under a limit is admitted only when its call starts.
            mode = self._line[ticket][0].mode
            if mode is None or mode.limit is None:
                self._admit(ticket)
        message = self._take(ticket)
        self._let_in()
        return message

    def taken(self) -> int:
        return len(self._admitted) + self._aside

    def set_aside(self, count: int, evict: Callable[[], bool]) -> None:
        """So many messages have left it, but keep their room while they wait under a limit.

        `evict` drops the oldest tell among them, and returns whether there was one.
        """
        self._aside, self._evict_aside = count, evict
        self._let_in()

    def clear(self) -> None:
        for table in (self._line, self._admitted, self._tells, self._waiting):
            table.clear()

    def _admit(self, ticket: int) -> None:
        self._waiting.pop(ticket, None)
        self._admitted.add(ticket)
        handler, args, kwargs, request = self._line[ticket]
        if request is not None and request.is_send and request._finish(None):
            request.withdraw = None
            request = None
            self._line[ticket] = (handler, args, kwargs, None)
        if request is None:
            self._tells[ticket] = None

    def _take(self, ticket: int) -> Message:
        self._admitted.discard(ticket)
        self._tells.pop(ticket, None)
        self._waiting.pop(ticket, None)
        message = self._line.pop(ticket)
        if message[3] is not None:
            message[3].withdraw = None
        return message

    def _withdraw(self, ticket: int) -> None:
        if ticket in self._line:
            self._take(ticket)
            self._let_in()

    def _let_in(self) -> None:
        while self._waiting and not self.is_full():
            self._admit(next(iter(self._waiting)))
