"""One call, from its submission to its one ending."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures._base import CANCELLED_AND_NOTIFIED, FINISHED, PENDING, RUNNING
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from exeunt.futures._worker import run_chunk

if TYPE_CHECKING:
    from exeunt.futures._pickles import Job

_LONGEST_KILL = 2.0  # that `cancel` waits for


class Owner(Protocol):
    """The engine of its executor."""

    def stop_call(self, future: CallFuture, stopped: Callable[[], object]) -> None: ...

    def run_callbacks(self, action: Callable[[], object]) -> None: ...

    def is_running_callbacks(self) -> bool: ...

    def check_may_block(self) -> None: ...


class _LoopWaiter:
    """Wakes a task, as the waiters of `concurrent.futures.wait` do a thread."""

    def __init__(self) -> None:
        self.woken = asyncio.get_running_loop().create_future()

    def wake(self, future: object = None) -> None:
        with suppress(RuntimeError):  # its loop has closed
            self.woken.get_loop().call_soon_threadsafe(self._set)

    add_result = add_exception = add_cancelled = wake

    def _set(self) -> None:
        if not self.woken.done():
            self.woken.set_result(None)


class CallFuture(Future[Any]):
    """A future that can be cancelled while it runs.

    Its state is guarded by the base class's condition. It is `RUNNING` from when its call is given
    to a worker, and is `PENDING` again if the call is taken back or is to be retried.
    """

    _waiters: list[Any]
    _done_callbacks: list[Any]
    _invoke_callbacks: Callable[[], None]

    def __init__(
        self, owner: Owner, call: tuple[Any, ...], timeout: float | None, retries: int
    ) -> None:
        Future.__init__(self)
        self._owner = owner
        self._call: Any = call  # its function, args and kwargs, until it ends
        self._job: Job | None = None  # if it has been pickled already
        named = call[1][0] if call[0] is run_chunk else call[0]
        self._name = getattr(named, "__name__", None) or type(named).__name__
        self._timeout = timeout
        self._retries = retries
        self._false_starts = 0  # workers that were lost before it began there
        self._is_doomed = False  # it is being cancelled, so no outcome counts
        self._is_unwanted = False  # it is to be cancelled, unless it has begun

    def cancel(self) -> bool:
        """Cancel the call, and kill it if it is running. Returns `False` only if it has finished.

        That waits the moment it takes for its process to be gone, except on an event loop.
        """
        if asyncio._get_running_loop() is not None:
            return self._cancel(lambda: None, lambda: None)
        gone = threading.Lock()
        gone.acquire()
        return self._cancel(gone.release, lambda: gone.acquire(timeout=_LONGEST_KILL))

    def result(self, timeout: float | None = None) -> Any:
        if timeout is None and asyncio._get_running_loop() is not None and not self.done():
            self._owner.check_may_block()
        try:
            return Future.result(self, timeout)
        finally:
            del self  # an error's traceback holds this frame

    async def _wait(self) -> None:
        waiter = _LoopWaiter()
        with self._condition:
            if self.done():
                return
            self._waiters.append(waiter)
        await waiter.woken

    async def _cancel_and_wait(self) -> None:
        waiter = _LoopWaiter()
        if self._cancel(waiter.wake, lambda: None):
            await asyncio.wait([waiter.woken], timeout=_LONGEST_KILL)

    def _cancel(self, stopped: Callable[[], object], wait: Callable[[], object]) -> bool:
        with self._condition:
            if self._state == FINISHED:
                return False
            self._is_doomed, is_running = True, self._state == RUNNING
        try:
            if is_running:
                self._owner.stop_call(self, stopped)
                wait()
            else:
                stopped()
        finally:
            self._end_cancelled()
        return True

    def _withdraw(self) -> None:
        """Cancel it, unless it has begun."""
        with self._condition:
            self._is_unwanted = True
            self._is_doomed |= (is_pending := self._state == PENDING)
        if is_pending:
            self._end_cancelled()

    def _end_cancelled(self) -> None:
        with self._condition:
            if self._state == CANCELLED_AND_NOTIFIED:
                return
            self._state, self._call, self._job = CANCELLED_AND_NOTIFIED, None, None
            for waiter in self._waiters:
                waiter.add_cancelled(self)
            self._condition.notify_all()
        self._invoke_callbacks()

    # For the dispatcher.

    def _claim(self) -> tuple[Any, ...] | None:
        """Mark it as running and return its call, unless it has been cancelled."""
        with self._condition:
            if self._is_doomed or self._is_unwanted:
                return None
            self._state = RUNNING
            call: tuple[Any, ...] = self._call
            return call

    def _withdraw_soon(self) -> None:
        self._is_unwanted = True
        self._owner.run_callbacks(self._withdraw)

    def _release(self) -> bool:
        """It is not running after all. Returns whether it is to be queued again."""
        with self._condition:
            if self._is_doomed or self._state != RUNNING:
                return False
            self._state = PENDING
        if self._is_unwanted:
            self._withdraw_soon()
        return not self._is_unwanted

    def _end(self, result: object, error: BaseException | None) -> None:
        """Callbacks run on another thread, so that they cannot delay a deadline.

        If that is free it also ends the future, so that they follow at once, as is standard.
        """
        with self._condition:
            if not self._done_callbacks:
                self._set(result, error)
            elif not self._owner.is_running_callbacks():
                self._owner.run_callbacks(partial(self._end_here, result, error))
            elif self._set(result, error):
                self._owner.run_callbacks(self._invoke_callbacks)

    def _end_here(self, result: object, error: BaseException | None) -> None:
        with self._condition:
            has_ended = self._set(result, error)
        if has_ended:
            self._invoke_callbacks()

    def _set(self, result: object, error: BaseException | None) -> bool:
        if self._is_doomed or self._state == FINISHED:
            return False
        self._state, self._call, self._job = FINISHED, None, None
        self._result, self._exception = result, error
        for waiter in self._waiters:
            (waiter.add_result if error is None else waiter.add_exception)(self)
        self._condition.notify_all()
        return True
