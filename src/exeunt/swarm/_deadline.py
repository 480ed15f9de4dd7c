"""A caller's timeout. It counts from the call, however long the coordinator's backlog is."""

from __future__ import annotations

import asyncio

# The coordinator answers at the timeout, and the caller gives up only this much later. It waits at
# least long enough for a healthy store to make a write or two.
_REPLY_MARGIN = 0.1
_LEAST_CALLER_TIMEOUT = 1.0


class Deadline:
    """The timeout of one call, shared by its caller and the coordinator.

    Attributes:
        seconds: The timeout, or `None` if there is no limit.
        caller_timeout: The seconds for which the caller waits for the coordinator.
        is_missed: Set by a handoff's caller as it gives up. There must then be no successor.
        is_met: Set by the coordinator once a handoff's source has settled. Only the commit is left,
            and the caller must wait for it.
    """

    def __init__(self, seconds: float | None) -> None:
        self.seconds = seconds
        self.caller_timeout = (
            None if seconds is None else max(seconds + _REPLY_MARGIN, _LEAST_CALLER_TIMEOUT)
        )
        self.is_missed = self.is_met = False
        self._clock = asyncio.get_running_loop().time
        self._began = self._clock()

    def left(self) -> float | None:
        spent = self._clock() - self._began
        return None if self.seconds is None else max(0, self.seconds - spent)
