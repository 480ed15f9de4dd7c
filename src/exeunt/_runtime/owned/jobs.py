"""Work that runs beside an actor's mailbox."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeVar, final

from exeunt._rules.lifecycle import RUNNING
from exeunt._runtime.base import causes
from exeunt._runtime.base.causes import log
from exeunt._runtime.base.interrupts import calls_actor_code
from exeunt._runtime.base.text import show
from exeunt._runtime.kernel import Handler
from exeunt._runtime.lifecycle import explanations, signals
from exeunt._runtime.messaging.requests import Request
from exeunt._runtime.owned.tasks import OwnedTask
from exeunt._runtime.owned.threads import OwnedThread

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.cell import Cell

T_co = TypeVar("T_co", covariant=True)

_NEVER_BLOCKS = (list, tuple, range, set, frozenset, dict, deque, str, bytes)
_END = object()


@final
class Job(Generic[T_co]):
    """From `ctx.start_job` and `ctx.listen`. It is cancelled when its actor exits."""

    __slots__ = ("_cell", "_done", "_owned", "_then")

    def __init__(self, cell: Cell, work: Awaitable[T_co], what: str, then: Handler | None) -> None:
        self._cell = cell
        self._then = then and then.carrying(cell.node.propagate)
        self._done = False
        self._owned = OwnedTask(cell, work, what, self._ended)
        cell.need_cleanup().at_exit[self._owned] = self._owned.force_cancel

    def result(self) -> T_co:
        """What the job returned, or else raise what it raised: `CancelledError` if cancelled."""
        if not self._done:
            raise asyncio.InvalidStateError(
                f"{self._owned.what.capitalize()} is still running. "
                "Read its result in the method given as then=."
            )
        if self._owned.error is not None:
            raise self._owned.error
        value: T_co = self._owned.value
        return value

    def cancel(self) -> None:
        """Cancel the job, once for each call. Its `then` still runs, when it has unwound."""
        self._cell.node.call(self._owned.cancel)

    def cancelled(self) -> bool:
        """Whether the job has ended because it was cancelled."""
        return self._done and self._owned.error is not None and self._owned.failure is None

    def _ended(self, owned: OwnedTask) -> None:
        cell, failure = self._cell, owned.failure
        then, self._then, self._done = self._then, None, True
        jobs = cell.need_cleanup().at_exit
        cut_short = owned not in jobs
        jobs.pop(owned, None)
        if cut_short or (then is not None and cell.life.phase > RUNNING):
            if failure is not None:
                explanations.record_cleanup_failure(cell, causes.capture(failure), owned.what)
            elif owned.error is not None:
                owned.error = asyncio.CancelledError()  # the old one's frames hold the actor
        elif then is not None:
            cell.enqueue((then, (self,), None, None))
        elif failure is not None:
            signals.panic_beside(cell, failure, owned.what)


@calls_actor_code
async def feed(cell: Cell, items: AsyncIterable[Any] | Iterable[Any], handler: Handler) -> None:
    """Hand each item to `handler`, and take the next only once that turn is over."""
    if isinstance(items, AsyncIterable):
        iterator = aiter(items)
        try:
            async for item in iterator:
                await _hand_over(cell, handler, item)
        finally:
            if close := getattr(iterator, "aclose", None):
                await close()
    elif type(items) in _NEVER_BLOCKS:
        for item in items:
            await _hand_over(cell, handler, item)
    else:
        await _feed_from_thread(cell, items, handler)


async def _feed_from_thread(cell: Cell, items: Iterable[Any], handler: Handler) -> None:
    # One thread throughout, since some iterators (SQLite's cursors) force_cancel on it.
    thread = OwnedThread(cell, f"the thread that feeds {handler.name}()")
    iterator: object = None
    try:
        iterator = await thread.call(iter, items)
        while (item := await thread.call(next, iterator, _END)) is not _END:
            await _hand_over(cell, handler, item)
    finally:
        if hasattr(iterator, "throw") and hasattr(iterator, "close"):
            thread.submit(iterator.close)
        thread.dismiss()


async def _hand_over(cell: Cell, handler: Handler, item: object) -> None:
    request = Request(cell, handler.name, None, False)
    cell.enqueue((handler.repeating(cell.node.propagate), (item,), None, request))
    try:
        await request
    except handler.raises as error:
        log.warning(
            "%s raised %s in %s(), with no caller to tell", str(cell), show(error), handler.name
        )
