"""One ready queue for a node's plain turns, and the budget that keeps its loop responsive."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator
from random import SystemRandom
from sys import exception
from time import perf_counter
from typing import TYPE_CHECKING, Any

from exeunt._runtime.base.causes import log
from exeunt._runtime.base.interrupts import calls_actor_code
from exeunt._runtime.base.text import seconds
from exeunt._runtime.lifecycle import turns
from exeunt._runtime.lifecycle.events import LoopBlocked
from exeunt._runtime.lifecycle.turns import DATA
from exeunt._runtime.messaging.requests import BEGUN
from exeunt._runtime.runner import Runner

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.cell import Cell
    from exeunt._runtime.lifecycle.node import Node
    from exeunt._runtime.messaging.requests import Request

# These measure how long the thread was kept, so they use the real clock, whatever the loop's says.
SLICE = 0.002
BLOCKED = 0.1

# A timer's callback, and then the task that it wakes, each need an iteration of the loop.
_REST_ITERATIONS = 2

_SOON = 0.04

_RAISED = object()


class Scheduler:
    """A simulation puts a subclass in its place, by way of the loop's `_exeunt_scheduler`."""

    __slots__ = ("_far", "_node", "armed", "current", "ready", "resting", "unclocked", "until")

    slice = SLICE
    runner: type[Runner] = Runner

    def __init__(self, node: Node) -> None:
        self._node = node
        self.ready: deque[Cell] = deque()
        self.current: Cell | None = None  # whose code has the thread
        self.armed = False  # `_run` is on its way
        self.resting = False  # the slice is used up, and the rest of the loop has its turn
        self.until = 0.0
        # Most requests are answered before the loop has gone round, and never need an alarm.
        # The next step, of `_run` or of the task that was woken, gives one to the rest.
        self.unclocked: list[Request] = []
        self._far: list[Request] = []

    def random(self) -> float:
        return SystemRandom().random()  # the shared generator may be seeded, and is the program's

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

    def hurry(self) -> None:
        """Run what input has just made ready, without another trip round the loop."""
        if self.ready:
            self._run()

    def start_clocks(self) -> None:
        for request in self.unclocked:
            if not request._outcome:
                request.start_clock()
        self.unclocked.clear()

    def clock_later(self, request: Request) -> None:
        """Most requests to another process are answered within a hundredth of their deadline."""
        if request.timeout is None or request.timeout < 100 * _SOON:
            request.start_clock()
            return
        if not self._far:
            self._node.alarms.after(_SOON, self._clock_far)
        self._far.append(request)

    def _clock_far(self) -> None:
        far, self._far = self._far, []
        for request in far:
            if not request._outcome:
                request.start_clock()

    def has_time(self) -> bool:
        """Whether a waiter that has its answer may go on without yielding to the loop."""
        if not self.armed:
            self.arm()
        return perf_counter() < self.until

    def run_now(self, cell: Cell) -> None:
        """Give `cell` one step on the waiter's stack, which saves two trips round the loop."""
        context = cell.context
        # An error raised here would otherwise get the waiter's exception as its __context__.
        if cell.busy or context is None or exception() is not None:
            return
        if perf_counter() < self.until:
            if cell.queued and self.ready[-1] is cell:
                self.ready.pop()
                cell.queued = False
            outer, self.current = self.current, cell
            try:
                context.run(turns.step, cell, 0.0, False)
            finally:
                self.current = outer
            if (late := perf_counter() - self.until) > 0:
                self.overran(cell, late)

    @calls_actor_code
    def answer_now(self, cell: Any, request: Request) -> Generator[Any, None, Any]:
        """Await `request`, by way of `run_now` cut down for the commonest case of all.

        That is a lone request for a plain handler that returns data.
        """
        mailbox = cell.mailbox
        handler, args, kwargs, _ = mailbox[0]
        if not (cell.serving and exception() is None and perf_counter() < self.until):
            return (yield from request._wait())
        mailbox.popleft()
        unclocked = self.unclocked
        if unclocked and unclocked[-1] is request:
            unclocked.pop()
        request.stage = BEGUN
        cell.busy = True
        cell.turn = handler
        cell.request = request
        outer = self.current
        self.current = cell
        error = None
        try:
            # Spreading the arguments would be a tenth of the cost of the whole ask.
            method: Any = getattr(cell.actor, handler.name)
            if kwargs or len(args) > 1:
                result = cell.context.run(method, *args, **(kwargs or {}))
            else:
                result = cell.context.run(method, args[0]) if args else cell.context.run(method)
        except BaseException as raised:
            result, error = _RAISED, raised
        self.current = outer
        method = None  # this frame may wait, and must not keep the instance alive
        if perf_counter() > self.until:
            self.overran(cell, perf_counter() - self.until)
        if cell.serving and type(result) in DATA and not request._outcome:
            cell.busy = False
            cell.request = None
            request._outcome.append(result)
            if request._alarm is not None or request._waiters:
                request._notify()
            caller = request.caller
            if caller is None or caller.serving:
                return result
        else:
            cell.context.run(turns.take_over, cell, result, error)
            request.start_clock()
            error = None
        return (yield from request._wait())

    def overran(self, cell: Cell, late: float) -> None:
        """The slice is used up, and `cell` kept the thread `late` seconds beyond it."""
        # On a placed node, blocking is what the placement is for.
        if late > BLOCKED and cell.turn and not (self._node.watchdog or self._was_told_of(cell)):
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

    def _was_told_of(self, cell: Cell) -> bool:
        """A lookout tells at once, unless the code holds the GIL."""
        loop_watchdog = self._node.loop_watchdog
        return loop_watchdog is not None and loop_watchdog.announced is cell

    def _rest(self, iterations: int) -> None:
        if iterations >= 0:
            self._node.loop.call_soon(self._rest, iterations - 1, context=self._node.context)
        else:
            self.resting = False
            self._run()

    def _run(self) -> None:
        self.start_clocks()
        if self.resting:
            return
        self.armed = True
        node, ready = self._node, self.ready
        try:
            # After a long turn, a request whose deadline has passed must not begin (R1).
            if ready and node.alarms.next_due <= node.loop.time():
                node.alarms.ring()
            if ready:
                self._take_steps()
        finally:
            self.current = None
            self.start_clocks()
            if not self.resting:
                self.armed = False
                self.until = 0.0
                if ready:
                    self.arm()

    def _take_steps(self) -> None:
        ready, step = self.ready, turns.step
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
