"""One worker process, as the dispatcher sees it: its batch, its deadlines and its kill."""

from __future__ import annotations

import asyncio
import os
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Protocol

from exeunt import ActorStopped, Context, Killed, Ref, ReplyStream
from exeunt.futures._errors import TaskTimeout, WorkerLost, unwrap
from exeunt.futures._future import CallFuture
from exeunt.futures._pickles import Job
from exeunt.futures._worker import CallWorker

_BATCH_OVERDUE = 0.01  # after which the calls of a batch that have not begun are taken back
_LONGEST_LOAD = 60.0  # for a call that has a timeout to be unpickled, with its imports
_TIME_TO_START = 0.5  # so long before a deadline, a replacement for its worker is started
_MOST_FALSE_STARTS = 3


class Owner(Protocol):
    """The dispatcher."""

    @property
    def ctx(self) -> Context[Any]: ...

    def put_back(self, futures: Iterable[CallFuture]) -> None: ...

    async def wait_to_send(self, slot: Slot) -> None:
        """Large calls are sent one at a time, since each is copied for its trip."""

    def has_arrived(self, slot: Slot) -> None:
        """Its call has reached its worker, and no longer takes memory here."""

    def adjust(self) -> None: ...


class Slot:
    """Used on the dispatcher's loop.

    `batch` has the calls that the worker has been given and that have no outcome yet. Once the
    tickets have been taken back, all of those have begun, so only the last can still be running.
    """

    def __init__(self, owner: Owner, ref: Ref[CallWorker]) -> None:
        self._owner = owner
        self._loop = asyncio.get_running_loop()
        self.ref = ref
        self.batch: deque[CallFuture] = deque()
        self.calls = 0  # that it has run
        self.is_killed = False
        self.is_spent = False  # it will get no other batch
        self.is_ending_soon = False  # its call is near its deadline
        self.when_gone: list[Callable[[], object]] = []
        self._tickets: tuple[int, int] | None = None  # a pipe
        self._timed_out: CallFuture | None = None
        self._deadline: asyncio.TimerHandle | None = None

    @property
    def takes_batches(self) -> bool:
        return self._tickets is not None

    async def share_tickets(self) -> None:
        """Only on Linux can a worker open the pipe. Elsewhere it gets one call at a time."""
        if sys.platform == "linux":
            with suppress(OSError):
                self._tickets = read, _ = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
                path = f"/proc/{os.getpid()}/fd/{read}"
                if not await self.ref.ask(CallWorker.open_tickets, path, os.fstat(read).st_ino):
                    self.close()

    def close(self) -> None:
        self._stop_clock()
        tickets, self._tickets = self._tickets, None
        for descriptor in tickets or ():
            os.close(descriptor)

    async def run(self, futures: list[CallFuture], jobs: list[Job], *, is_large: bool) -> None:
        """Run a batch. Afterwards each call has ended, or is back in the queue."""
        batch, first = self.batch, futures[0]
        batch += futures
        futures.clear()
        if self._tickets is not None:
            os.write(self._tickets[1], bytes(len(jobs)))
        overdue = self._loop.call_later(_BATCH_OVERDUE, self._shorten) if len(jobs) > 1 else None
        failure: BaseException | None = None
        try:
            if is_large:
                await self._owner.wait_to_send(self)
            if overdue is None and first._timeout is None and not is_large:
                self._finish(await self.ref.ask(CallWorker.run, *jobs.pop()))
            else:
                await self._run_all(jobs, is_large=is_large)
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) is not None and task.cancelling():
                raise
            failure = error
        except BaseException as error:
            failure = error
        finally:
            self._stop_clock()
            if is_large:
                self._owner.has_arrived(self)
            if overdue is not None:
                overdue.cancel()
        if isinstance(failure, ActorStopped) or self.is_killed:
            await self._account_for_loss(first, getattr(failure, "may_have_run", True))
        elif failure is not None:
            self._account_for_error(failure)
        elif batch:
            self.take_back()
        failure = None  # its traceback holds this frame

    def take_back(self) -> None:
        """Return the calls that have not begun to the queue."""
        if unbegun := self._revoke():
            self._owner.put_back(unbegun)

    def stop(self, future: CallFuture) -> bool:
        """Make sure that this call does not go on. Returns whether that takes a kill."""
        is_first = self.batch[0] is future  # it may be hanging as it is unpickled
        self.take_back()
        if self.batch[-1] is future if self.batch else is_first:
            self.kill()
        return self.is_killed

    def kill(self) -> None:
        if not self.is_killed:
            self.is_killed = self.is_spent = True
            self.ref.kill()

    async def _run_all(self, jobs: list[Job], *, is_large: bool) -> None:
        # Sending pickles on the sender's thread, which for a large call must not be the loop's.
        def send() -> ReplyStream[Any]:
            return self.ref.stream(CallWorker.run_all, jobs)

        outcomes = await self._owner.ctx.run_in_thread(send) if is_large else send()
        if self.batch and (timeout := self.batch[0]._timeout) is not None:
            self._deadline = self._loop.call_later(max(timeout, _LONGEST_LOAD), self._expire)
        async with outcomes:
            jobs.clear()
            async for outcome in outcomes:
                self._stop_clock()
                if outcome is None:
                    self._owner.has_arrived(self)
                else:
                    self._finish(outcome)
                if self.batch and (timeout := self.batch[0]._timeout) is not None:
                    notice = min(_TIME_TO_START, 0.75 * timeout)
                    due = self._loop.time() + timeout
                    self._deadline = self._loop.call_at(due - notice, self._warn, due)

    def _finish(self, outcome: Any) -> None:
        if outcome is None:  # its ticket was taken back
            return
        if self.is_killed and len(self.batch) == 1:  # it may have caught the kill's interrupt
            return
        self.calls += 1
        future = self.batch.popleft()
        try:
            result = pickle.loads(outcome) if type(outcome) is bytes else outcome[0]
        except BaseException as error:
            future._end(None, error)
        else:
            future._end(result, None)

    def _shorten(self) -> None:
        """The batch is slow, so let other workers have all but its first call."""
        self._owner.put_back(self._revoke(len(self.batch) - 1))

    def _revoke(self, most: int = 4096) -> list[CallFuture]:
        count = 0
        if self._tickets is not None and most > 0:
            with suppress(BlockingIOError):
                count = len(os.read(self._tickets[0], most))
        return [self.batch.pop() for _ in range(count)][::-1]

    def _account_for_error(self, error: BaseException) -> None:
        """It is that of the call that has begun. If none has, the message could not travel."""
        unbegun = self._revoke()
        if self.batch:
            self.calls += 1
            unbegun.insert(0, self.batch.popleft())
        if unbegun:  # the calls of a batch differ only in pickles that are already made
            future = unbegun.pop(0)
            future._end(None, unwrap(error, future._name))
        self._owner.put_back(unbegun)

    async def _account_for_loss(self, first: CallFuture, may_have_run: bool) -> None:
        unbegun = self._revoke()
        if self._tickets is None and not may_have_run and self.batch:
            unbegun = [self.batch.pop()]
        if unbegun and unbegun[0] is first and not self.is_killed:
            first._false_starts += 1  # it may be what crashes each worker, as it is unpickled
            if first._false_starts >= _MOST_FALSE_STARTS:
                self.batch.append(unbegun.pop(0))
        self._owner.put_back(unbegun)
        self.is_spent = True
        self._owner.adjust()
        with suppress(Exception):  # if it is stuck, nothing more can be done
            await self.ref.wait_settled()
        reason = self.ref.exit_reason or Killed()
        while self.batch:
            future = self.batch.popleft()
            if future._retries:
                future._retries -= 1
                self._owner.put_back([future])
            elif future is self._timed_out:
                message = f"{future._name}() outlasted its timeout of {future._timeout:g} s"
                future._end(None, TaskTimeout(f"{message}, and was killed"))
            else:
                why = "it was killed" if reason == Killed() else self.ref.explain()
                message = f"The worker that ran {future._name}() was lost: {why}"
                future._end(None, WorkerLost(message, reason=reason))

    def _warn(self, due: float) -> None:
        self._deadline = self._loop.call_at(due, self._expire)
        self.is_ending_soon = True
        self._owner.adjust()

    def _expire(self, chances: int = 2) -> None:
        if chances:  # if this loop has been held up, the outcome may be waiting to be read
            self._deadline = self._loop.call_later(0.001, self._expire, chances - 1)
            return
        if not self.batch:
            return
        future = self.batch[0]
        unbegun = self._revoke()
        if unbegun and not self.batch:  # it hangs as it is unpickled
            self.batch.append(unbegun.pop(0))
        self._owner.put_back(unbegun)
        if len(self.batch) == 1:  # or else it has ended just now
            self._timed_out = future
            self.kill()

    def _stop_clock(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline, self.is_ending_soon = None, False
