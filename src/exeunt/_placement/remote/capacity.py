"""A sender's estimate of how full a bounded mailbox in another process is."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from exeunt._runtime import FENCE, Limit, Request

if TYPE_CHECKING:
    from exeunt._runtime import Cell


class RemoteCapacity(Limit):
    """Counts this process's messages that have yet to begin, so that `tell` can refuse at once.

    That costs a round trip for each. A *fence*, a request that runs no code, is sent ahead of the
    message, and its answer shows that the message is leaving the mailbox.
    """

    __slots__ = ("_waiting",)

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity, "refuse")
        self._waiting: set[Request] = set()

    def taken(self) -> int:
        return len(self._waiting)

    def count(self, proxy: Cell, request: Request | None) -> Request:
        """Count a message, and return the fence for it."""
        fence = Request(proxy, FENCE.name, None, False)
        fence.caller = None
        self._waiting.add(request or fence)
        fence._join(partial(self.discount, request or fence))
        return fence

    def discount(self, request: Request) -> None:
        self._waiting.discard(request)
