"""The one task in which an actor's async turns run."""

from __future__ import annotations

import asyncio
import types
from collections.abc import Callable, Generator
from time import perf_counter
from typing import TYPE_CHECKING, Any

from exeunt._rules.lifecycle import STARTING
from exeunt._runtime.base import alarms
from exeunt._runtime.base.causes import Cause
from exeunt._runtime.base.interrupts import calls_actor_code
from exeunt._runtime.base.text import coroutine_stack, seconds
from exeunt._runtime.lifecycle import exits, signals
from exeunt._runtime.owned.tasks import Canceller

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.cell import Cell
    from exeunt._runtime.lifecycle.turns import Turn
    from exeunt._runtime.messaging.reply import Reply

_FINISHED = object()


class Runner:
    """Steps each turn's coroutine by hand, and so sees how long it keeps the loop."""

    __slots__ = (
        "_alarm",
        "_canceller",
        "_cell",
        "_end_turn",
        "_parked",
        "_step",
        "is_waking",
        "since",
        "task",
        "turn",
        "waiting_on",
    )

    def __init__(
        self,
        cell: Cell,
        step: Callable[[Cell, float, bool], Turn | None],
        end_turn: Callable[[Cell, object, BaseException | None], None],
    ) -> None:
        self._cell = cell
        self._step = step
        self._end_turn = end_turn
        self._parked: asyncio.Future[None] | None = None
        self._alarm: alarms.Alarm | None = None
        self._canceller: Canceller | None = None
        self.turn: Turn | None = None
        self.since: float | None = None  # read from the clock only if the turn waits
        self.is_waking = False  # its next step is on its way
        self.waiting_on: Reply[Any] | None = None
        # Not create_task: an eager task factory would run the actor inside its sender's call.
        loop, context = cell.node.loop, cell.context
        self.task = asyncio.Task(self._live(), loop=loop, name=str(cell), context=context)
        self.task.add_done_callback(self._task_ended, context=context)

    def resume(self, turn: Turn | None = None) -> None:
        """Wake the task: to run `turn`, which began outside it, or else to take a step."""
        self._cell.busy = True
        self.is_waking = True
        if turn is not None:
            self._begin(turn)
        parked = self._parked
        if parked is not None and not parked.done():
            parked.set_result(None)

    def cancel_turn(self) -> None:
        if self.turn is not None:
            self._canceller = Canceller(self._cell, self.task, self._leave_behind)

    async def _live(self) -> None:
        await self._serve()

    @types.coroutine
    def _serve(self) -> Generator[Any, None, None]:
        cell = self._cell
        scheduler = cell.node.scheduler
        unclocked = scheduler.unclocked
        thrown: BaseException | None = None
        while True:
            # While the loop is owed its turn, each task that is already awake gets one of its own.
            until = perf_counter() + (0 if scheduler.resting else scheduler.slice)
            scheduler.current = cell
            self.is_waking = False
            awaited = self._advance(thrown, until)
            scheduler.current = thrown = None
            if unclocked:
                if unclocked[-1]._outcome:
                    unclocked.pop()
                if unclocked:
                    scheduler.start_clocks()
            if (late := perf_counter() - until) > 0:
                scheduler.overran(cell, late)
            if awaited is _FINISHED:
                return
            try:
                yield awaited
            except GeneratorExit:
                raise
            except BaseException as error:
                thrown = error

    @calls_actor_code
    def _advance(self, thrown: BaseException | None, until: float) -> object:
        """Run until something must be waited for, and return that for the task to wait on."""
        cell = self._cell
        if thrown is not None:
            cell.busy |= cell.runner is self
            self._interrupted(thrown)
        while True:
            turn = self.turn
            if turn is None:
                thrown = None
                turn = self._step(cell, until, True)
                if turn is None:
                    break
                if cell.settings.turn_timeout is None:
                    self.turn, self.since = turn, None
                else:
                    self._begin(turn)
            try:
                awaited = turn.send(None) if thrown is None else turn.throw(thrown)
            except StopIteration as returned:
                if cell.serving and self._alarm is None:
                    self.turn = None
                    self._end_turn(cell, returned.value, None)
                else:
                    self._end(returned.value, None)
            except BaseException as error:
                self._end(None, error)
            else:
                if self.since is None:
                    self.since = cell.node.loop.time()
                return awaited
            if cell.runner is not self:
                return _FINISHED
            if cell.serving and (not cell.mailbox or perf_counter() > until):
                cell.busy = False
                if cell.mailbox:
                    cell.node.scheduler.enqueue(cell)
                break
        if cell.dead:
            cell.runner = None
            return _FINISHED
        parked: asyncio.Future[None] = asyncio.Future(loop=cell.node.loop)
        self._parked = parked
        parked._asyncio_future_blocking = True  # what awaiting it would do
        return parked

    def _interrupted(self, thrown: BaseException) -> None:
        """The task was cancelled: by the runtime, by the loop's teardown, or else it is a panic."""
        cell = self._cell
        cell.node.root.notice_teardown()
        if self.turn is None and not cell.life.force:
            self.task.uncancel()
            signals.panic(cell, thrown, "its idle task")

    def _begin(self, turn: Turn) -> None:
        cell = self._cell
        self.turn = turn
        self.since = cell.node.loop.time()
        timeout = cell.settings.turn_timeout
        if timeout is not None and cell.life.phase is not STARTING:
            self._alarm = cell.node.deadlines.after(timeout, self._time_out)

    def _end(self, result: object, error: BaseException | None) -> None:
        cell = self._cell
        self.turn = None
        if self._alarm is not None:
            alarms.cancel(self._alarm)
            if cell.node.deadlines.now() > self._alarm[0]:
                self._time_out()  # it kept the loop, so the alarm could not ring
            self._alarm = None
        if self._canceller is not None:
            self._canceller.stop()
        elif error is not None:
            while self.task.cancelling():
                self.task.uncancel()  # or a TaskGroup in on_stop would think itself cancelled
        self._end_turn(cell, result, error)
        if cell.runner is not self:
            cell.need_cleanup().gone(self)

    def _time_out(self) -> None:
        cell = self._cell
        assert cell.turn is not None and cell.settings.turn_timeout is not None
        timeout = seconds(cell.settings.turn_timeout)
        signals.kill(cell, Cause("{}() outlasted its turn_timeout of {}", cell.turn.name, timeout))

    def _leave_behind(self) -> None:
        """The turn has outlasted the grace. The exit goes on without it, but cannot settle (X4)."""
        cell = self._cell
        assert cell.turn is not None
        cleanup = cell.need_cleanup()
        cleanup.running.add(self)
        cleanup.report_stuck(self, f"{cell.turn.name}()", coroutine_stack(self.turn))
        if cell.request is not None:
            cell.add_pending(cell.request)
            cell.request = None
        cell.runner = None
        cell.busy = False
        exits.die(cell)
        cell.wake()

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        """Catches a task that was cancelled before its first step, or that the runtime broke."""
        cell = self._cell
        if cell.runner is not self:
            return
        cell.node.root.notice_teardown()
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        if error is not None and not task.cancelled():
            signals.crash(cell, error)
        if self.turn is not None:
            self.turn.close()
            self._end(None, asyncio.CancelledError())
        cell.runner = None
        cell.busy = False
        cell.wake()
