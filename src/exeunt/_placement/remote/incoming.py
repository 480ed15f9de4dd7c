"""The requests that a channel has received, which stand for those of the other end."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from exeunt._placement import codec
from exeunt._runtime import QUEUED, ActorStopped, Cell, Failed, Node, Request

if TYPE_CHECKING:
    from exeunt._placement.codec import Packed
    from exeunt._placement.frames import Key


class Origin(Protocol):
    """The `CallFrames` of the channel that a request came over."""

    main_node: Node
    limit: int

    def send_news(self, kind: str, serial: int, *values: object) -> None: ...

    def send_item(self, serial: int, item: object) -> None: ...


class IncomingRequest(Request):
    """A request that came over a channel. If it is relayed, its answer is never unpickled here."""

    __slots__ = ("addressee", "has_held", "origin", "serial")

    addressee: object  # the target that its frame named; `target` changes if it is forwarded
    has_held: bool  # the other end has been told that its call holds a turn
    origin: Origin
    serial: int  # the other end's

    def holds(self, key: Key | None) -> None:
        self.origin.main_node.call(self.origin.send_news, "holds", self.serial, key, self.is_stream)

    def tie_to_first_caller(self) -> None:
        self.origin.main_node.call(self.origin.send_news, "tie", self.serial)

    def was_dropped(self, outcome: object) -> bool:
        """Whether it failed only because its addressee died before it began.

        The other end hears of that death, so it can make the error itself.
        """
        cell = self.target
        if self.stage != QUEUED or cell is not self.addressee or not isinstance(cell, Cell):
            return False
        error = outcome.error if type(outcome) is Failed else None
        return type(error) is ActorStopped and error.reason is cell.life.reason


class PackedOutcome:
    """A request's pickled result or item, or with `failed` its pickled error."""

    __slots__ = ("failed", "packed")

    def __init__(self, packed: Packed, failed: bool) -> None:
        self.packed = packed
        self.failed = failed


class IncomingStream(IncomingRequest):
    """Sends a stream's items toward its reader, on any thread.

    The producer keeps the window. When that is full it says so in a frame, and the reader's end
    answers once enough has been read.
    """

    __slots__ = ("_callback", "_size", "_unread", "refill")

    is_stream = True
    waits = ()

    def append(self, item: Any) -> None:
        self._size = 0
        if not codec.is_plain(item):
            if type(item) is not PackedOutcome:
                try:
                    packed = codec.pack(item, f"An item of {self.name}()", self.origin.limit)
                except (TypeError, ValueError) as refusal:
                    self._fail(refusal.with_traceback(None))
                    return
                item = PackedOutcome(packed, False)
            self._size = item.packed.size
        self.origin.main_node.call(self.origin.send_item, self.serial, item)

    def appended(self, item: Any) -> int:
        return self._size

    def wake(self) -> None:
        """Its reader is woken at the other end."""

    def when_drained(self, left: int, callback: Callable[[], object]) -> None:
        self._callback = callback
        self.origin.main_node.call(self.origin.send_news, "full", self.serial, left)

    def drained(self, unread: int) -> None:
        self._unread = unread
        self._callback()

    def unread(self) -> int:
        return self._unread
