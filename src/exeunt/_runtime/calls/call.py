"""One run of a stream's handler, or of one that is `@concurrent` or `@cancellable`."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Coroutine
from functools import partial
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from exeunt._runtime.base import alarms
from exeunt._runtime.base.causes import Cause
from exeunt._runtime.base.finally_blocks import is_cleaning_up
from exeunt._runtime.base.interrupts import Interrupted, calls_actor_code
from exeunt._runtime.base.text import coroutine_frames, seconds
from exeunt._runtime.calls.producer import Producer
from exeunt._runtime.kernel import Later
from exeunt._runtime.lifecycle import signals
from exeunt._runtime.messaging.reply import Observer

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.cell import Cell
    from exeunt._runtime.messaging.handlers import Message, Mode

_FIFTHS = 5
_LOOK_EVERY = 0.01


class Call(Later, Observer):
    """Used on its actor's thread, but as an `Observer` it hears on any that its caller has left.

    A turn returns its call to leave the request open, for the call or the death point to answer.

    Args:
        function: What to call, if not the actor's method of the handler's name.
    """

    __slots__ = (
        "_alarm",
        "_fifths",
        "_function",
        "cell",
        "is_cancelled",
        "is_over",
        "is_unwinding",
        "message",
        "mode",
        "producer",
        "task",
    )

    is_turn = True

    def __init__(self, cell: Cell, message: Message, function: Callable[..., Any] | None) -> None:
        self.cell = cell
        self.message = message
        self.mode: Mode = message[0].mode
        self._function = function
        self.task: asyncio.Task[Any] | None = None  # while it runs
        self.producer: Producer | None = None
        self.is_cancelled = self.is_over = False
        self.is_unwinding = False  # its generator is being closed, which a cancel would cut short
        self._alarm: alarms.Alarm | None = None

    def __call__(self) -> None:
        if not self.is_over:
            # Posted, since a task that is cancelled while it runs would get that in its next turn.
            self.cell.node.post(self.caller_left)

    def caller_left(self) -> None:
        self.cancel()

    def cancel(self) -> None:
        """Cancel it once. It has a grace to unwind in, and then its actor is killed."""
        cell = self.cell
        if self.task is None or self.is_cancelled or cell.life.force:
            return
        self.is_cancelled = True
        self._count_down(_FIFTHS)
        if self.is_turn and cell.node.leases is not None and _is_alone(cell):
            cell.node.leases.begin_turn(cell, cell.grace, self._too_slow())
        self._interrupt()

    def _interrupt(self) -> None:
        """Cancel its task, but not in cleanup that a generator has run ahead into."""
        if self.task is None or self.is_unwinding or self.cell.life.force:
            return
        frames = coroutine_frames(self.producer and self.producer.generator)
        if self._fifths > 1 and any(map(is_cleaning_up, frames)):
            self.cell.node.alarms.after(_LOOK_EVERY, self._interrupt)
        else:
            self.task.cancel()

    def _count_down(self, fifths: int) -> None:
        """In steps, so that however long other code keeps the loop, that uses up only one."""
        cell, self._fifths = self.cell, fifths
        if fifths:
            step = partial(self._count_down, fifths - 1)
            self._alarm = cell.node.deadlines.after(cell.grace / _FIFTHS, step)
        else:
            signals.kill(cell, self._too_slow())

    @calls_actor_code
    async def as_turn(self) -> object:
        cell, request = self.cell, self.message[3]
        ledger: Any = cell.need_cleanup().calls
        ledger.in_turn, self.task = self, asyncio.current_task()
        result = None
        try:
            if request is not None:
                request.holds(cell.key)
            if self._follow_caller():
                result = await self._work()
        except asyncio.CancelledError as error:
            if not self.is_cancelled or isinstance(error, Interrupted):
                raise
        finally:
            if self.is_cancelled and self.task is not None:
                self.task.uncancel()
                if cell.node.leases is not None:
                    cell.node.leases.end_turn(cell)
            ledger.in_turn = None
            self._close()
        if self.is_cancelled and self.mode.streams:
            result = self
        if request is not None and isinstance(result, Later):
            request.holds(None)
        return result

    def _follow_caller(self) -> bool:
        """Listen for the caller's leaving. Returns whether the call is still wanted."""
        if (request := self.message[3]) is None:
            return True
        request._join(self)
        if self.mode.cancellable:
            request.tie_to_caller()
        return not request._outcome

    @calls_actor_code
    def _work(self) -> Coroutine[Any, Any, object]:
        handler, args, kwargs, request = self.message
        function = self._function or getattr(self.cell.actor, handler.name)
        result = function(*args, **kwargs) if kwargs else function(*args)
        if self.mode.streams:
            sink: Any = request
            self.producer = Producer(self, sink, result)
            return self.producer.run()
        return result if type(result) is CoroutineType else _resolved(result)

    def _close(self) -> None:
        self.is_over = True
        self.task = self.producer = self._function = None
        if self._alarm is not None:
            alarms.cancel(self._alarm)

    def _too_slow(self) -> Cause:
        name, grace = self.message[0].name, seconds(self.cell.grace)
        return Cause("{}() went on for {} after it was cancelled", name, grace)

    def _accept(self, cell: Any, request: Any) -> None:
        if not request._outcome:
            cell.add_pending(request)


@calls_actor_code
async def _resolved(result: Any) -> object:
    """A wrapper or a timer's tick may return another kind of awaitable, or a plain value."""
    return await result if inspect.isawaitable(result) else result


def _is_alone(cell: Cell) -> bool:
    """If it shares its node, a lease could not tell whose code blocks that."""
    parent = cell.parent
    return not cell.children and (
        parent is None or parent.is_remote or parent.node is not cell.node
    )
