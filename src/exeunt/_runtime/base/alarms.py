"""All of a node's deadlines, on one timer of its loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextvars import Context
from heapq import heapify, heappop, heappush
from math import inf
from typing import Any, TypeAlias

# [when, serial, callback]: a list, which the heap compares at C speed.
Alarm: TypeAlias = list[Any]

_SMALLEST_SWEEP = 256


def cancel(alarm: Alarm | None) -> None:
    """Safe on any thread. The entry is swept away later."""
    if alarm is not None:
        alarm[2] = None


class Alarms:
    """Its clock is the loop's, less the seconds in `excused`. Raising that delays every alarm."""

    __slots__ = (
        "_context",
        "_heap",
        "_loop",
        "_serial",
        "_sweep_at",
        "_timer",
        "excused",
        "next_due",
    )

    def __init__(self, loop: asyncio.AbstractEventLoop, context: Context) -> None:
        self._loop = loop
        self._context = context
        self._heap: list[Alarm] = []
        self._serial = 0
        self._sweep_at = _SMALLEST_SWEEP
        self._timer: asyncio.TimerHandle | None = None
        self.next_due = inf
        self.excused = 0.0

    def now(self) -> float:
        return self._loop.time() - self.excused

    def after(self, seconds: float, callback: Callable[[], object]) -> Alarm:
        heap = self._heap
        if len(heap) >= self._sweep_at:
            heap[:] = [alarm for alarm in heap if alarm[2] is not None]
            heapify(heap)
            self._sweep_at = max(_SMALLEST_SWEEP, 2 * len(heap))
        when = self._loop.time() - self.excused + seconds
        self._serial = serial = self._serial + 1
        alarm = [when, serial, callback]
        heappush(heap, alarm)
        if when < self.next_due:
            self._set_timer(when)
        return alarm

    def ring(self, at_least: float = -inf) -> None:
        """Run what is due. The timer passes its own time, since a loop may wake a little early."""
        now = max(self._loop.time(), at_least) - self.excused
        heap = self._heap
        last = self._serial
        try:
            while heap and (heap[0][2] is None or (heap[0][0] <= now and heap[0][1] <= last)):
                alarm = heappop(heap)
                callback, alarm[2] = alarm[2], None
                if callback is not None:
                    callback()
        finally:
            self._set_timer(heap[0][0] if heap else inf)

    def clear(self) -> None:
        self._heap.clear()
        self._set_timer(inf)

    def _set_timer(self, when: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        self.next_due = when
        if when < inf:
            when += self.excused
            self._timer = self._loop.call_at(when, self.ring, when, context=self._context)
