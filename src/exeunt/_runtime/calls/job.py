"""A `@concurrent` call, which runs beside the mailbox on a task of its own (R4).

It begins inside its turn, so that it keeps its place in the mailbox's order. For that step its task
is made current, and the task takes over from the first `await` that suspends.
"""

from __future__ import annotations

import types
from asyncio import CancelledError, Task, isfuture
from collections.abc import Callable, Generator
from contextvars import copy_context
from typing import TYPE_CHECKING, Any, Protocol

from exeunt._runtime.base.interrupts import Interrupted, calls_actor_code
from exeunt._runtime.base.parking import CAN_SWAP_TASKS
from exeunt._runtime.base.text import coroutine_stack
from exeunt._runtime.calls.call import Call
from exeunt._runtime.kernel import DEFERRED, QUEUED, Later
from exeunt._runtime.lifecycle import leases, turns
from exeunt._runtime.lifecycle.canceller import Canceller

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.cell import Cell
    from exeunt._runtime.messaging.handlers import Message


class Keeper(Protocol):
    """The actor's ledger."""

    running: dict[ConcurrentCall, None]

    def withdraw(self, call: ConcurrentCall) -> None: ...

    def ended(self, call: ConcurrentCall) -> None: ...


class ConcurrentCall(Call):
    """It waits for room under its limit, and then runs. Meanwhile its request is in `pending`."""

    __slots__ = ("_canceller", "_context", "_keeper", "coroutine", "is_waiting")

    is_turn = False

    _keeper: Keeper

    def __init__(self, cell: Cell, message: Message, function: Callable[..., Any] | None) -> None:
        Call.__init__(self, cell, message, function)
        self._context = copy_context()  # the turn's, with what the message carries
        self._canceller: Canceller | None = None
        self.coroutine: Any = None
        self.is_waiting = False

    def wait(self, keeper: Keeper) -> None:
        self._keeper, self.is_waiting = keeper, True
        self._follow_caller()

    def claim(self) -> bool:
        """Mark its request as begun, unless the caller has left. Returns whether to start it."""
        handler, args, kwargs, request = self.message
        has_waited, self.is_waiting = self.is_waiting, False
        if request is None:
            return True
        request.stage = DEFERRED
        if request.is_send:  # it has been waiting for room
            self.message = (handler, args, kwargs, None)
            self._forget_request(request)
            return request._finish(None)
        if not has_waited and (self.mode.cancellable or self.mode.streams):
            self._follow_caller()
        if request._outcome:
            self._forget_request(request)
        return not request._outcome

    @calls_actor_code
    def start(self, keeper: Keeper) -> None:
        self._keeper, keeper.running[self] = keeper, None
        # A call that ends in its first step leaves its task nothing to do, and nothing to keep.
        unfinished: list[Generator[Any, None, None]] = []
        node, steps, name = self.cell.node, _run(unfinished), self.message[0].name
        self.task = task = Task(steps, loop=node.loop, name=name, context=self._context)
        awaited = node.run_as(task, self._context, self._step) if CAN_SWAP_TASKS else None
        if not self.is_over:
            if isfuture(awaited):
                awaited._asyncio_future_blocking = False  # so that others can await it meanwhile
            unfinished.append(self._drive(awaited))
            steps.send(None)  # or a cancellation before the task's first step would skip it all

    def caller_left(self) -> None:
        if (request := self.message[3]) is None:
            return
        self._forget_request(request)
        if self.is_waiting:
            self._keeper.withdraw(self)
        elif self.mode.cancellable or self.mode.streams:
            self.cancel()

    def force_cancel(self) -> None:
        """Cancel repeatedly until it ends, as for a job (X4)."""
        if self._canceller is None and self.task is not None:
            cleanup = self.cell.need_cleanup()
            cleanup.running.add(self)
            cleanup.awaited.add(self)
            now, self.is_cancelled = not self.is_unwinding and not self.task.cancelling(), True
            self._canceller = Canceller(self.cell, self.task, self._overdue, cancel_now=now)

    @types.coroutine
    def _drive(self, awaited: Any) -> Generator[Any, None, None]:
        """The rest, from what the handler has yielded. The task takes over at the first `yield`."""
        thrown: BaseException | None = None
        try:
            yield
        except CancelledError as error:
            if not (isfuture(awaited) and awaited.cancel(*error.args[:1])):
                thrown = error
        if awaited is None or thrown is not None:
            awaited = self._step(thrown)
        elif isfuture(awaited):
            awaited._asyncio_future_blocking = True
        while not self.is_over:
            try:
                thrown = None
                yield awaited
            except GeneratorExit:
                raise
            except BaseException as error:
                thrown = error
            awaited = self._step(thrown)
        thrown = None  # its traceback holds this frame

    @calls_actor_code
    def _step(self, thrown: BaseException | None = None) -> object:
        """Run the handler until it suspends or ends, and return what it yields."""
        result = failure = None
        try:
            if self.coroutine is None:
                if thrown is not None and self.message[0].is_ordinary:
                    self.cell.discard(self.message, "dropped")  # only without `CAN_SWAP_TASKS`
                self.coroutine = self._work()
            if self.is_cancelled:
                return self._unwind(thrown)
            return self.coroutine.send(None) if thrown is None else self.coroutine.throw(thrown)
        except StopIteration as returned:
            result = returned.value
        except BaseException as error:
            failure = error
        self._end(result, failure)
        failure = thrown = None
        return None

    @calls_actor_code
    def _unwind(self, thrown: BaseException | None) -> Any:
        """A step after its cancellation, with a lease in case it blocks."""
        timeout = self.cell.grace if self._canceller is None else 0
        try:
            with leases.for_cleanup(self.cell, self._too_slow(), timeout):
                return self.coroutine.send(None) if thrown is None else self.coroutine.throw(thrown)
        finally:
            thrown = None  # its traceback holds this frame

    def _end(self, result: Any, error: BaseException | None) -> None:
        cell = self.cell
        handler, _, _, request = self.message
        self._close()
        self.coroutine = None
        if self._canceller is not None:
            self._canceller.stop()
            cell.need_cleanup().gone(self)
        if error is not None:
            cell.node.root.notice_teardown()
            is_ours = self.is_cancelled and isinstance(error, CancelledError)
            if not is_ours or isinstance(error, Interrupted):
                turns.handler_raised(cell, handler, request, error)
        elif request is not None and not cell.life.force:
            if isinstance(result, Later):
                self._forget_request(request)
                result._accept(cell, request)
                self.message = (handler, (), None, None)
            elif not (self.is_cancelled and self.mode.streams):
                request._finish(result)
        if request is not None and request._outcome and cell.pending:
            self._forget_request(request)
        self._keeper.ended(self)

    def _overdue(self) -> None:
        what, stack = f"{self.message[0].name}()", coroutine_stack(self.coroutine)
        self.cell.need_cleanup().report_stuck(self, what, stack)
        self.cell.wake()

    def _forget_request(self, request: object) -> None:
        if (pending := self.cell.pending) is not None:
            pending.pop(request, None)

    def _accept(self, cell: Any, request: Any) -> None:
        if self.is_waiting:
            request.stage = QUEUED
        if self.message[3] is not None:
            super()._accept(cell, request)


async def _run(unfinished: list[Any]) -> None:
    if unfinished:
        await unfinished.pop()
