"""Tasks that an actor answers for, and the insistent cancelling of them (X4)."""

from __future__ import annotations

import asyncio
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import TYPE_CHECKING, Any

from exeunt._runtime.base import alarms
from exeunt._runtime.base.causes import Cause
from exeunt._runtime.base.interrupts import calls_actor_code
from exeunt._runtime.base.text import coroutine_stack
from exeunt._runtime.lifecycle import leases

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


class OwnedTask:
    """A task beside the mailbox: a job, a resource's keeper, or an async release."""

    __slots__ = (
        "_begun",
        "_canceller",
        "_cell",
        "_on_end",
        "_work",
        "cancelled",
        "error",
        "task",
        "value",
        "what",
    )

    def __init__(
        self, cell: Cell, work: Awaitable[Any], what: str, on_end: Callable[[OwnedTask], object]
    ) -> None:
        assert cell.context is not None
        self._cell = cell
        self._work: Awaitable[Any] | None = work
        self._on_end: Callable[[OwnedTask], object] | None = on_end
        self._begun = False
        self._canceller: Canceller | None = None
        self.what = what
        self.cancelled = False  # by the runtime or by Job.cancel, as opposed to by anyone else
        self.value: Any = None
        self.error: BaseException | None = None
        loop, context = cell.node.loop, cell.context.copy()
        self.task = asyncio.Task(self._run(), loop=loop, name=f"{cell} {what}", context=context)
        self.task.add_done_callback(self._ended, context=cell.node.context)
        cell.need_cleanup().running.add(self)

    @property
    def failure(self) -> BaseException | None:
        """The error that it ended with, unless that was the cancellation that it was sent."""
        expected = self.cancelled and isinstance(self.error, asyncio.CancelledError)
        return None if expected else self.error

    def cancel(self) -> None:
        if self._canceller is None and self._work is not None:
            self.cancelled = True
            if self._begun:
                self.task.cancel()

    def insist(self, *, fifths_used: int = 0) -> None:
        """Cancel until it ends. The actor's release waits for it, but only for the grace."""
        if self._canceller is None:
            now = self._begun and not self.cancelled
            self.cancelled = True
            self._cell.need_cleanup().awaited.add(self)
            self._canceller = Canceller(
                self._cell, self.task, self._overdue, cancel_now=now, fifths_used=fifths_used
            )

    async def _run(self) -> None:
        # Catching everything keeps SystemExit and KeyboardInterrupt from stopping the loop.
        self._begun = True
        work = self._work
        assert work is not None
        try:
            if self.cancelled:
                discard(work)
                if not asyncio.isfuture(work):
                    raise asyncio.CancelledError
            self.value = await (self._leased(work) if self._cell.node.watchdog else work)
        except BaseException as error:
            self.error = error
        self._work = None

    @types.coroutine
    def _leased(self, work: Awaitable[Any]) -> Generator[Any, None, Any]:
        """Await `work`. Once its actor is ending, a step that blocks is the warden's business."""
        cell, steps = self._cell, _as_coroutine(work)
        thrown: BaseException | None = None
        while True:
            if lease := (cell.dead or self._canceller is not None) and not cell.leased:
                leases.begin(cell, 0, Cause("{} outlasted the grace", self.what))
            try:
                awaited = steps.send(None) if thrown is None else steps.throw(thrown)
            except StopIteration as returned:
                return returned.value
            finally:
                thrown = None
                if lease:
                    leases.end(cell)
            try:
                yield awaited
            except BaseException as error:
                thrown = error

    def _overdue(self) -> None:
        stack = coroutine_stack(self._work)
        self._cell.need_cleanup().report_stuck(self, self.what, stack)

    def _ended(self, task: asyncio.Task[None]) -> None:
        cell = self._cell
        if self._work is not None:  # the task was cancelled before its first step
            discard(self._work)
            self._work, self.error = None, asyncio.CancelledError()
        cell.node.root.notice_teardown()
        if self._canceller is not None:
            self._canceller.stop()
        on_end, self._on_end, self._canceller = self._on_end, None, None
        assert on_end is not None
        on_end(self)
        cell.need_cleanup().gone(self)


@calls_actor_code
async def _as_coroutine(work: Awaitable[Any]) -> Any:
    return await work


def discard(work: object) -> None:
    """Dispose of an awaitable that will never be awaited."""
    if isinstance(work, Coroutine):
        work.close()
    elif asyncio.isfuture(work):
        work.cancel()
