"""Tasks that an actor owns."""

from __future__ import annotations

import asyncio
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from exeunt._runtime.base.causes import Cause
from exeunt._runtime.base.interrupts import calls_actor_code
from exeunt._runtime.base.text import coroutine_stack
from exeunt._runtime.lifecycle import leases
from exeunt._runtime.lifecycle.canceller import Canceller

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.cell import Cell


class OwnedTask:
    """A task beside the mailbox: a job, a resource's keeper, or an async release.

    It is in its actor's `Cleanup.running` until it ends, so the actor cannot settle before then.
    Used on the actor's thread.

    Args:
        what: Names it in errors and reports.
        on_end: Called once, when `value` or `error` is final.
    """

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

    def force_cancel(self, *, fifths_used: int = 0) -> None:
        """Cancel repeatedly until it ends (X4). The release waits for it, for up to the grace."""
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
        """Await `work`. Once it must end, each step has a lease, so the watchdog sees it block."""
        cell, steps = self._cell, _as_coroutine(work)
        too_slow = Cause("{} outlasted the grace", self.what)
        thrown: BaseException | None = None
        while True:
            is_ending = cell.dead or self._canceller is not None
            try:
                with leases.for_cleanup(cell, too_slow) if is_ending else nullcontext():
                    awaited = steps.send(None) if thrown is None else steps.throw(thrown)
            except StopIteration as returned:
                return returned.value
            finally:
                thrown = None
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
