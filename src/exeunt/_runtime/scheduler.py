"""One ready queue for a node's plain turns, and the budget that keeps its loop responsive."""

from __future__ import annotations

import sys
from collections import deque
from time import perf_counter
from typing import TYPE_CHECKING

from exeunt._runtime import turns
from exeunt._runtime.causes import log
from exeunt._runtime.events import LoopBlocked
from exeunt._runtime.text import seconds

if TYPE_CHECKING:
    from exeunt._runtime.cell import Cell
    from exeunt._runtime.node import Node

# These measure how long the thread was kept, so they use the real clock, whatever the loop's says.
SLICE = 0.002
BLOCKED = 0.1

# A timer's callback, and then the task that it wakes, each need an iteration of the loop.
_REST_ITERATIONS = 2


class Scheduler:
    __slots__ = ("_node", "armed", "current", "ready", "resting", "until")

    slice = SLICE

    def __init__(self, node: Node) -> None:
        self._node = node
        self.ready: deque[Cell] = deque()
        self.current: Cell | None = None  # whose code has the thread
        self.armed = False  # `_run` is on its way
        self.resting = False  # the slice is used up, and the rest of the loop has its turn
        self.until = 0.0

    def enqueue(self, cell: Cell) -> None:
        if not cell.queued:
            cell.queued = True
            self.ready.append(cell)
            if not self.armed:
                self.arm()

    def arm(self) -> None:
        self.armed = True
        if not self.resting:
            self.until = perf_counter() + SLICE
        self._node.loop.call_soon(self._run, context=self._node.context)

    def has_time(self) -> bool:
        """Whether a waiter that has its answer may go on without yielding to the loop."""
        if not self.armed:
            self.arm()
        return perf_counter() < self.until

    def run_now(self, cell: Cell) -> None:
        """Give `cell` one step on the waiter's stack, which saves two trips round the loop."""
        context = cell.context
        # An error raised here would otherwise get the waiter's exception as its __context__.
        if cell.busy or context is None or sys.exception() is not None:
            return
        if perf_counter() < self.until:
            outer, self.current = self.current, cell
            try:
                context.run(turns.step, cell, 0.0, False)
            finally:
                self.current = outer
            if (late := perf_counter() - self.until) > 0:
                self.overran(cell, late)

    def overran(self, cell: Cell, late: float) -> None:
        """The slice is used up, and `cell` kept the thread `late` seconds beyond it."""
        if late > BLOCKED and cell.turn is not None:
            name = cell.turn.name
            self._node.emit(LoopBlocked(cell.ref, name, late + SLICE))
            log.warning(
                "%s kept the event loop for %s in %s(). Move blocking work to ctx.run_in_thread().",
                *(str(cell), seconds(late + SLICE), name),
            )
        if not self.resting:
            self.resting = True
            self.until = 0.0
            self._rest(_REST_ITERATIONS)

    def _rest(self, iterations: int) -> None:
        if iterations >= 0:
            self._node.loop.call_soon(self._rest, iterations - 1, context=self._node.context)
        else:
            self.resting = False
            self._run()

    def _run(self) -> None:
        if self.resting:
            return
        self.armed = True
        node, ready, step = self._node, self.ready, turns.step
        try:
            # After a long turn, a request whose deadline has passed must not begin (R1).
            if ready and node.alarms.next_due <= node.loop.time():
                node.alarms.ring()
            self.until = until = perf_counter() + SLICE
            while ready:
                cell = ready.popleft()
                cell.queued = False
                context = cell.context
                if cell.busy or context is None:
                    continue
                self.current = cell
                context.run(step, cell, until, False)
                if (late := perf_counter() - until) > 0:
                    self.overran(cell, late)
                    return
        finally:
            self.current = None
            if not self.resting:
                self.armed = False
                self.until = 0.0
                if ready:
                    self.arm()
