"""The actor in each worker process."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from exeunt import Actor, Killed, Ref, raises
from exeunt.events import ActorExited, Event
from exeunt.futures._errors import CallRaised
from exeunt.futures._pickles import Job, outcome_of


def run_chunk(function: Callable[..., Any], chunk: tuple[tuple[Any, ...], ...]) -> list[Any]:
    return [function(*args) for args in chunk]


def _is_killed_worker(ref: object) -> bool:
    """A worker ends `Killed` only if someone has asked for that. A crash is a `Failure`."""
    return (
        isinstance(ref, Ref) and ref.exit_reason == Killed() and str(ref).startswith("CallWorker#")
    )


# At import, since a worker that is killed before it has started logs that too.
logging.getLogger("exeunt").addFilter(
    lambda record: not _is_killed_worker(getattr(record, "exeunt_ref", None))
)


class CallWorker(Actor):
    """Runs calls on its process's main thread, as if no event loop were running there.

    It takes a *ticket* from a pipe before each call. The host can take back the tickets that are
    left, even while a call blocks or after a crash, and so knows exactly which calls have begun.
    """

    ask_timeout = None

    def on_start(self) -> None:
        self._pid, self._tickets = os.getpid(), -1
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.Context()
        self.ctx.system.subscribe(partial(_exit_if_killed, self.ctx.ref))

    def open_tickets(self, path: str, inode: int) -> bool:
        with suppress(OSError):
            if os.stat(path).st_ino == inode:
                self._tickets = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        return self._tickets >= 0

    @raises(CallRaised)
    def initialize(self, initializer: Callable[..., object], args: tuple[Any, ...]) -> None:
        self._call((initializer, (args, {})))

    @raises(CallRaised)
    def run(self, function: Callable[..., Any] | None, arguments: Any) -> Any:
        """One call, which has no deadline. Returns an outcome, or `None` if it had no ticket."""
        return outcome_of(self._call((function, arguments))) if self._take_ticket() else None

    @raises(CallRaised)
    def run_all(self, jobs: list[Job]) -> Iterator[Any]:
        """Yields `None` as the first call begins, and then each outcome before the next begins.

        It ends at an error, and at a result that the host might fail to read.
        """
        jobs.reverse()
        is_first = True
        while jobs and self._take_ticket():
            if is_first:
                jobs[-1], is_first = _loaded(jobs[-1]), False  # which may import for long
                yield None
            yield (outcome := outcome_of(self._call(jobs.pop())))
            if type(outcome) is not bytes:
                return

    def resident_bytes(self) -> int:
        if sys.platform == "linux":
            with open("/proc/self/statm", "rb") as sizes:
                return int(sizes.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # the peak, in bytes on macOS

    def _take_ticket(self) -> bool:
        try:
            return self._tickets < 0 or bool(os.read(self._tickets, 1))
        except BlockingIOError:
            return False

    def _call(self, job: Job) -> Any:
        loop, task = self._loop, asyncio.current_task(self._loop)
        function, (args, kwargs) = _loaded(job)
        # These are asyncio's documented hooks for those who extend it.
        if task is not None:
            asyncio._leave_task(loop, task)
        asyncio._set_running_loop(None)
        try:
            return self._context.run(function, *args, **kwargs)
        except BaseException as error:
            raise _carried(error) from None
        finally:
            if os.getpid() != self._pid:  # the call has forked, and returned in the fork too
                os._exit(0)
            asyncio._set_running_loop(loop)
            if task is not None:
                asyncio._enter_task(loop, task)


def _loaded(job: Job) -> tuple[Callable[..., Any], Any]:
    function, arguments = job
    try:
        if function is None:
            function, *arguments = pickle.loads(arguments)
        elif type(arguments) is bytes:
            arguments = pickle.loads(arguments)
    except BaseException as error:
        raise _carried(error) from None
    return function, arguments


def _carried(error: BaseException) -> CallRaised:
    frames = error.__traceback__ and error.__traceback__.tb_next  # from the call's own
    return CallRaised(error, "".join(traceback.format_exception(type(error), error, frames)))


def _exit_if_killed(ref: Ref[Any], event: Event) -> None:
    """A kill that came between two calls must not wait for threads or exit handlers either."""
    if isinstance(event, ActorExited) and event.ref == ref and event.reason == Killed():
        os._exit(1)
