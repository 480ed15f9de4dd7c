"""The executor, as a program sees it."""

from __future__ import annotations

import asyncio
import concurrent.futures
import copy
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Self, TypeVar

from exeunt import OnProcess, System
from exeunt.futures._dispatcher import Plan
from exeunt.futures._engine import Engine
from exeunt.futures._errors import RemoteTraceback
from exeunt.futures._future import CallFuture
from exeunt.futures._worker import run_chunk

if TYPE_CHECKING:
    from exeunt.ray import OnRay

P = ParamSpec("P")
T = TypeVar("T")

_SAME: Any = ...
_ANY_SIZE = 2**40
_LONGEST_CHAIN = 20


class Executor(concurrent.futures.Executor):
    """Runs calls in worker processes, which it kills and replaces when a call must be stopped.

    Args:
        max_workers: How many calls run at once. The default is the number of processors.
        mp_context: Has no effect. Each worker is a fresh interpreter.
        initializer: Called with `initargs` in each worker, before its first call.
        max_tasks_per_child: A worker is replaced after so many calls.
        timeout: Seconds from a call's start until it is killed, with `TaskTimeout`.
        retries: How often a call is tried again after `TaskTimeout` or `WorkerLost`.
        retire_above: A worker is replaced once a call leaves it with more resident bytes.
        placement: An `OnProcess` or an `OnRay`. The default is a process, with no limit on sizes.
        system: Where the workers run. By default it has one of its own, on a thread.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: object = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
        timeout: float | None = None,
        retries: int = 0,
        retire_above: int | None = None,
        placement: OnProcess | OnRay | None = None,
        system: System | None = None,
    ) -> None:
        size = _processors() if max_workers is None else _count("max_workers", max_workers)
        for name, limit in (
            ("max_tasks_per_child", max_tasks_per_child),
            ("retire_above", retire_above),
        ):
            if limit is not None:
                _count(name, limit)
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if not isinstance(system, System | None):
            raise TypeError(f"{system!r:.200} is not a System. Pass one that is running, or none.")
        on_ray = getattr(sys.modules.get("exeunt.ray"), "OnRay", OnProcess)
        if placement is not None and not isinstance(placement, (OnProcess, on_ray)):
            raise TypeError(
                f"A call {placement!r:.200} cannot be killed. Use OnProcess() or OnRay()."
            )
        self._timeout, self._retries = _seconds(timeout), _count("retries", retries, 0)
        where = placement or OnProcess(max_message_size=_ANY_SIZE)
        plan = Plan(size, where, initializer, tuple(initargs), max_tasks_per_child, retire_above)
        self._engine = Engine(plan, system)
        self._original: Executor | None = None  # which one from `with_options` keeps alive
        weakref.finalize(self, self._engine.abandon).atexit = False

    def submit(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[T]:
        """Queue a call. Its future's `cancel()` also stops it while it runs."""
        return self._submit(fn, args, kwargs)

    async def run(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Make a call from async code. If this is cancelled, the call is gone before it raises."""
        future = self._submit(fn, args, kwargs)
        try:
            await future._wait()
        except asyncio.CancelledError:
            await future._cancel_and_wait()
            raise
        try:
            result: T = future.result()
        finally:
            del future  # an error's traceback holds this frame
        return result

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """The results, in order. Abandoning them cancels the calls that have not begun.

        Args:
            timeout: Seconds from now for all the results. It stops no call.
            chunksize: So many inputs make one call.
            buffersize: The most calls that are submitted and not yet read. Without it, all of the
                input is read at once.
        """
        _count("chunksize", chunksize)
        deadline = None if timeout is None else monotonic() + timeout
        inputs: Iterator[Any] = zip(*iterables, strict=False)
        if chunksize == 1:
            calls = (self._submit(fn, args, {}) for args in inputs)
        else:
            chunks = iter(lambda: tuple(islice(inputs, chunksize)), ())
            calls = (self._submit(run_chunk, (fn, chunk), {}) for chunk in chunks)
        most = None if buffersize is None else _count("buffersize", buffersize)
        return _results(deque(islice(calls, most)), calls, deadline, is_chunked=chunksize > 1)

    def with_options(self, *, timeout: float | None = _SAME, retries: int = _SAME) -> Self:
        """The same workers and queue, with other options for the calls that it is given."""
        other = copy.copy(self)
        other._original = self._original or self
        if timeout is not _SAME:
            other._timeout = _seconds(timeout)
        if retries is not _SAME:
            other._retries = _count("retries", retries, 0)
        return other

    def resize(self, max_workers: int) -> None:
        """Change the number of workers. One that is too many first finishes its call."""
        self._engine.plan.size = _count("max_workers", max_workers)
        self._engine.wake()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls, and end the workers once the rest are done.

        `cancel_futures` cancels those that have not begun. During a Ctrl-C, the rest are killed.
        """
        if _is_interrupt(sys.exception()):
            self._engine.kill("by a Ctrl-C")
        self._engine.shut_down(cancel_futures=cancel_futures)
        if wait:
            self._engine.wait()

    def kill_workers(self) -> None:
        """Shut down without waiting. Running calls are killed, and fail with `BrokenExecutor`."""
        self._engine.kill("by kill_workers()")

    def terminate_workers(self) -> None:
        """The same as `kill_workers`."""
        self._engine.kill("by terminate_workers()")

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> Literal[False]:
        if _is_interrupt(error):
            self._engine.kill("by a Ctrl-C")
        self.shutdown()
        return False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """If the block was cancelled, or the wait for its calls is, they are killed."""
        engine = self._engine
        ended = partial(asyncio.wrap_future, engine.ended)
        if isinstance(error, asyncio.CancelledError) or _is_interrupt(error):
            engine.kill("as their block was cancelled")
        engine.shut_down()
        try:
            await ended()
        except asyncio.CancelledError:
            engine.kill("as their block was cancelled")
            with suppress(asyncio.CancelledError):
                await ended()
            raise
        finally:
            if engine.ended.done():
                engine.wait()  # for its thread, which has nothing left to do

    @property
    def _max_workers(self) -> int:
        """Dask and others read this of a standard executor."""
        return self._engine.plan.size

    def _submit(self, fn: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallFuture:
        future = CallFuture(self._engine, (fn, args, kwargs), self._timeout, self._retries)
        self._engine.submit(future)
        return future


def _results(
    futures: deque[CallFuture],
    more: Iterator[CallFuture],
    deadline: float | None,
    *,
    is_chunked: bool,
) -> Generator[Any, None, None]:
    try:
        while futures:
            ready = [futures[0].result(None if deadline is None else deadline - monotonic())]
            futures.popleft()
            futures.extend(islice(more, 1))
            if is_chunked:
                yield from ready.pop()
            else:
                yield ready.pop()
    finally:
        while futures:
            futures.pop()._withdraw()


def _is_interrupt(error: BaseException | None) -> bool:
    """Whether it is a Ctrl-C, or was raised in handling one. That of a call has a remote cause."""
    for _ in range(_LONGEST_CHAIN):
        if isinstance(error, KeyboardInterrupt) and not isinstance(
            error.__cause__, RemoteTraceback
        ):
            return True
        error = None if error is None else error.__context__
    return False


def _processors() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _count(name: str, value: Any, least: int = 1) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r:.200}")
    if value < least:
        raise ValueError(
            f"{name} must be greater than {least - 1}" if least else f"{name} cannot be negative"
        )
    return int(value)


def _seconds(timeout: float | None) -> float | None:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float | None):
        raise TypeError(f"timeout={timeout!r:.200} is not seconds. Give a number, or None.")
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout={timeout!r} leaves no time. Give a number over 0, or None.")
    return None if timeout == inf else timeout
