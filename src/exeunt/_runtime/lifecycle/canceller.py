"""Cancels a task again and again, until it ends or counts as stuck (X4)."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from exeunt._runtime.base import alarms

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.cell import Cell

_FIFTHS = 5
_SHORTEST_REPEAT = 0.05  # once it is stuck, there is no point in a hot loop


class Canceller:
    """Cancels a task after each fifth of the grace, and reports when a whole one has gone by."""

    __slots__ = ("_alarm", "_began", "_cell", "_count", "_overdue", "_task")

    def __init__(
        self,
        cell: Cell,
        task: asyncio.Task[Any],
        overdue: Callable[[], object],
        *,
        cancel_now: bool = True,
        fifths_used: int = 0,
    ) -> None:
        self._cell = cell
        self._task = task
        self._overdue = overdue
        self._count = fifths_used
        self._began = cell.node.deadlines.now() - cell.grace * fifths_used / _FIFTHS
        # A second cancellation on the heels of the first would cut an honest `finally` short.
        torn_down = cell.node.root.torn_down and task.cancelling()
        if cancel_now and not torn_down and task is not cell.node.interrupted:
            task.cancel()
        self._wait()

    def stop(self) -> None:
        alarms.cancel(self._alarm)

    def _wait(self) -> None:
        node, grace = self._cell.node, self._cell.grace
        self._count += 1
        if self._count <= _FIFTHS:
            delay = self._began + grace * self._count / _FIFTHS - node.deadlines.now()
        else:
            delay = max(grace / _FIFTHS, _SHORTEST_REPEAT)
        # After a blocked loop, the code still gets some time to act on each cancellation.
        self._alarm = node.deadlines.after(max(delay, grace / _FIFTHS / 2), self._insist)

    def _insist(self) -> None:
        if self._count == _FIFTHS:
            self._overdue()
        self._task.cancel()
        self._wait()
