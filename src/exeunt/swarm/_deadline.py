"""A caller's timeout. It counts from the call, however long the coordinator's backlog is."""

from __future__ import annotations

import asyncio

# The coordinator answers at the timeout. Its caller gives it a moment for that, and a healthy
# store the time for a write or two, before it answers for itself.
_REPLY_MARGIN = 0.1
_LEAST_CALLER_TIMEOUT = 1.0


class Deadline:
    """Its `seconds` are `None` if there is no limit.

    Attributes:
        patience: The seconds for which the caller waits for the coordinator.
        is_missed: A handoff's caller has been told that there is no successor.
        is_met: A handoff's source has settled, so only the commit is left, which must be awaited.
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
