"""Resources that are released, in reverse order, however the actor ends."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any

from exeunt._rules.lifecycle import PUBLISHED
from exeunt._runtime.base import alarms, causes
from exeunt._runtime.base.errors import ActorStopped
from exeunt._runtime.base.interrupts import calls_actor_code
from exeunt._runtime.base.text import seconds
from exeunt._runtime.lifecycle import explanations, signals
from exeunt._runtime.messaging.reply import Reply
from exeunt._runtime.owned.tasks import OwnedTask

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.cell import Cell


def on_release(cell: Cell, callback: Callable[[], object], name: str) -> None:
    def release(error: ActorStopped | None) -> None:
        result = callback()
        if inspect.isawaitable(result):
            deadline = _Deadline(cell)
            deadline.begin(OwnedTask(cell, result, f"the release {name}()", deadline.ended))

    cell.need_cleanup().releases.append(release)


@calls_actor_code
def enter(cell: Cell, manager: AbstractContextManager[Any]) -> Any:
    value = type(manager).__enter__(manager)
    cell.need_cleanup().releases.append(partial(_leave, manager))
    return value


def _leave(manager: AbstractContextManager[Any], error: ActorStopped | None) -> None:
    try:
        type(manager).__exit__(manager, type(error) if error else None, error, None)
    except ActorStopped as raised:
        if raised is not error:
            raise


class _Deadline:
    """Makes the next release wait for an async one, and cuts that off after the grace."""

    __slots__ = ("_alarm", "_cell")

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._alarm: alarms.Alarm | None = None

    def begin(self, owned: OwnedTask) -> None:
        cell = self._cell
        cell.need_cleanup().awaited.add(owned)
        self._alarm = cell.node.deadlines.after(cell.grace, partial(self._cut_off, owned))

    def ended(self, owned: OwnedTask) -> None:
        alarms.cancel(self._alarm)
        if owned.failure is not None:
            explanations.record_cleanup_failure(
                self._cell, causes.capture(owned.failure), owned.what
            )

    def _cut_off(self, owned: OwnedTask) -> None:
        cell = self._cell
        error = TimeoutError(
            f"Cancelled after {seconds(cell.grace)}. For more time, raise shutdown_timeout."
        )
        explanations.record_cleanup_failure(cell, causes.capture(error), owned.what)
        owned.force_cancel(fifths_used=4)  # it has had its grace, and gets only a moment to unwind


class AsyncResource(Reply[Any]):
    """Enters and leaves an async context manager in one task, as cancel scopes require.

    That task, the *keeper*, waits inside the `async with` until the actor releases the resource. As
    a reply, this resolves to the value that the manager gave.
    """

    __slots__ = ("_cell", "_deadline", "_entered", "_leave_with", "_owned", "_released", "_wake")

    def __init__(self, cell: Cell, manager: AbstractAsyncContextManager[Any]) -> None:
        super().__init__(cell.node)
        self._cell = cell
        self._deadline = _Deadline(cell)
        self._entered = self._released = False
        self._leave_with: ActorStopped | None = None
        self._wake = asyncio.Event()
        what = f"the keeper of {_name(manager)}"
        self._owned = OwnedTask(cell, self._keep(manager), what, self._ended)
        # Until it has entered, the actor's exit cancels it as it does a job.
        cell.need_cleanup().at_exit[self._owned] = self._owned.force_cancel

    @calls_actor_code
    async def _keep(self, manager: AbstractAsyncContextManager[Any]) -> None:
        cell = self._cell
        try:
            async with manager as value:
                if self._owned.cancelled or cell.life.phase >= PUBLISHED:
                    self._leave_with = cell.need_cleanup().rollback()
                else:
                    await self._wait_for_release(value)
                if self._leave_with is not None:
                    raise self._leave_with
        except BaseException as error:
            if not _is_only(error, self._leave_with):
                raise

    async def _wait_for_release(self, value: object) -> None:
        cleanup = self._cell.need_cleanup()
        self._entered = True
        cleanup.at_exit.pop(self._owned, None)
        cleanup.releases.append(self._release)
        self._finish(value)
        try:
            await self._wake.wait()
        except asyncio.CancelledError:
            # A teardown cancels every task at once, but the order of release still holds.
            self._cell.node.root.notice_teardown()
            if not self._cell.node.root.torn_down or self._owned.cancelled:
                raise
            self._owned.task.uncancel()
            await self._wake.wait()

    def _release(self, error: ActorStopped | None) -> None:
        if self._owned in self._cell.need_cleanup().running:
            self._released, self._leave_with = True, error
            self._deadline.begin(self._owned)
            self._wake.set()

    def _ended(self, owned: OwnedTask) -> None:
        cell = self._cell
        cell.need_cleanup().at_exit.pop(owned, None)
        if self._entered and not self._released and not self._cell.node.root.torn_down:
            error = owned.error or RuntimeError("The context manager left before its actor did")
            signals.panic_beside(cell, error, owned.what)
        elif self._entered or owned.cancelled:
            self._deadline.ended(owned)
            self._fail(asyncio.CancelledError())
        else:
            self._fail(owned.error or RuntimeError(f"{cell} has ended, so it can own nothing"))

    def _subject(self) -> str:
        return self._owned.what

    def _give_up(self) -> None:
        self._owned.cancel()


def _name(manager: object) -> str:
    function = getattr(manager, "gen", None)  # what contextlib's decorators wrap
    return getattr(function, "__name__", type(manager).__name__)


def _is_only(error: BaseException, ours: BaseException | None) -> bool:
    """Whether `error` is only the one that we raised in the manager, perhaps in a group."""
    if isinstance(error, BaseExceptionGroup):
        return all(_is_only(part, ours) for part in error.exceptions)
    return error is ours
