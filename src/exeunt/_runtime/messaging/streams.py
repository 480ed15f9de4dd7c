"""The reading end of a stream (R3). `calls/producer.py` is the other.

A stream is a request whose answer is its ending. So it has exactly one, for the same reasons that
an ask has. Its items travel beside it, and are read before the ending is.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import get_ident
from time import monotonic
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeVar, final

from exeunt._rules.lifecycle import PUBLISHED
from exeunt._runtime.base.errors import ActorStopped, Deadlock
from exeunt._runtime.base.interrupts import calls_actor_code
from exeunt._runtime.base.sizes import size_of
from exeunt._runtime.kernel import CURRENT, BaseCell, Failed
from exeunt._runtime.messaging.reply import Observer
from exeunt._runtime.messaging.requests import Request

if TYPE_CHECKING:
    from exeunt._runtime.messaging.delivery import Target

T_co = TypeVar("T_co", covariant=True)

WINDOW = 64  # items that have been yielded and not yet read

_EVERY_READ = 2 * WINDOW
_PATIENCE = 0.5  # seconds in which a stream that holds up its reader may yet end, or get another


class StreamRequest(Request):
    """Holds the items until they are read.

    The producer's thread uses what `calls.producer.Sink` lists, and the reader's the rest. They
    share no lock: each writes its own side first, and then reads the other's.
    """

    __slots__ = (
        "_drained",
        "_filler",
        "_notes_reads",
        "_patience",
        "items",
        "low",
        "reader",
        "refill",
        "waits",
    )

    is_stream = True

    def __init__(self, target: Target, name: str, timeout: float | None) -> None:
        super().__init__(target, name, None, False)
        self._patience = timeout  # for each item, since the whole has no deadline
        self.items: deque[Any] = deque()
        self.low = _EVERY_READ  # while more items than this are left, a read is just a pop
        self._notes_reads = True  # the next read is not, since it must show who the reader is
        self.reader: object = None  # the task that entered it or last read it, or a thread's id
        self.waits: list[_ItemWait] = []  # at most one; whoever pops it answers it
        self._drained: list[tuple[int, Callable[[], object]]] = []  # likewise
        self._filler = get_ident()
        self.refill: Callable[[], object] | None = None
        self._waiters.append(_Ending(self))
        self._follow_caller()

    # The producer's side.

    @property
    def append(self) -> Callable[[Any], object]:
        return self.items.append

    def appended(self, item: Any) -> int:
        self.wake()
        return size_of(item)

    def when_drained(self, left: int, callback: Callable[[], object]) -> None:
        self._filler = get_ident()
        self._drained[:] = [(left, callback)]
        self._look_at_level()
        if not self._drained:
            self.low = _EVERY_READ  # or a reader that never has to wait would never yield

    def unread(self) -> int:
        return len(self.items)

    def wake(self) -> None:
        if self.waits:
            with suppress(IndexError):
                self.waits.pop()._finish(None)

    def _look_at_level(self) -> None:
        self.low = 0
        for left, _ in self._drained[:1]:
            self.low = left + 1
            if len(self.items) <= left or not self.items:
                self._let_go_on()
        if self._notes_reads:
            self.low = _EVERY_READ

    def _let_go_on(self) -> None:
        try:
            _, callback = self._drained.pop()
        except IndexError:
            return
        self.low = 0
        callback()

    # The reader's side.

    def expect_reader(self) -> None:
        """The next read may be another task's."""
        self._notes_reads, self.low = True, _EVERY_READ

    def note_reader(self, task: asyncio.Task[Any] | None) -> None:
        reader, readers = task or get_ident(), self._node.readers
        if reader == self.reader or self._outcome:
            return
        self._forget_reader()
        self.reader = reader
        if reader not in readers:
            readers[reader] = {}
            if task is not None:
                task.add_done_callback(partial(_task_ended, readers))
        readers[reader][self] = None
        if self._outcome:
            self._forget_reader()
        elif (cell := CURRENT.get()) is not self.caller:
            self.caller = cell
            self._follow_caller()

    def _follow_caller(self) -> None:
        """Code that has outlived its actor is on its own."""
        if self.caller is not None and self.caller.life.phase < PUBLISHED:
            self.tie_to_caller()

    def _forget_reader(self) -> None:
        self._node.readers.get(self.reader, {}).pop(self, None)

    def next_wait(self) -> _ItemWait | None:
        """What to wait on, unless there is an item or an ending."""
        if self.items or self._outcome:
            return None
        self.waits.append(wait := _ItemWait(self, self._patience))
        self._look_at_level()
        if self.items or self._outcome:
            self.wake()
        return wait

    def end(self, outcome: object) -> None:
        """End it from this side, which closes the generator. Safe on any thread."""
        if not self._node.forked and self._finish(outcome):
            self.target.node.call(self._withdrawn)

    def _caller_ended(self, caller: BaseCell) -> None:
        assert caller.life.reason is not None
        message = f"The stream {self._subject()} was closed, since its reader {caller} has ended"
        self.end(Failed(ActorStopped(message, reason=caller.life.reason, may_have_run=True)))

    def watch_for_deadlock(self, request: Request, waiter: Request) -> None:
        """Its reader is waiting for `request`. Fail `waiter` if this stream holds that up."""
        node, reader = waiter._node, self.reader
        patience = _PATIENCE if waiter.timeout is None else min(_PATIENCE, waiter.timeout / 2)

        def look() -> None:
            if waiter._outcome or self._outcome or self.reader != reader:
                return
            cell: Any = request._source()
            if cell is not None and cell.holds_up(self, request):
                waiter._deadlocked(
                    Deadlock(
                        f"{request._subject()} waits for the stream {self._subject()}, which holds "
                        "that actor's turn until this same caller has read it. Finish or close "
                        f"the stream first, or make {self.name}() @concurrent."
                    )
                )
            else:
                node.alarms.after(_PATIENCE, look)

        self._let_go_on()  # with whatever room there is, it may get to its end
        self.expect_reader()
        node.call(node.alarms.after, patience, look)


class _Ending(Observer):
    __slots__ = ("_request",)

    def __init__(self, request: StreamRequest) -> None:
        self._request = request

    def __call__(self) -> None:
        self._request._forget_reader()
        self._request._drained.clear()
        self._request.wake()


def _task_ended(readers: dict[object, dict[Any, None]], task: asyncio.Task[Any]) -> None:
    """A cancelled task's traceback may keep its streams from being dropped, so close them."""
    streams = readers.pop(task, {})
    for stream in list(streams) if task.cancelled() else ():
        why = f"The stream {stream._subject()} was closed, since its reading task was cancelled"
        stream.end(Failed(RuntimeError(why)))


class _ItemWait(Request):
    """One wait for an item or the ending. It is never sent, but has a request's deadline."""

    __slots__ = ("_stream",)

    def __init__(self, stream: StreamRequest, timeout: float | None) -> None:
        super().__init__(stream.target, stream.name, timeout, False)
        self._stream = stream
        if self._node.thread == get_ident():
            self.start_clock()
        elif timeout is not None:
            self.expires = monotonic() + timeout

    def expire(self) -> None:
        self._stream.time_out(f"yield an item of {self.name}()", self.timeout)

    def _sent(self) -> Request:
        return self._stream

    def _subject(self) -> str:
        return f"an item of {self._stream._subject()}"

    def _try_now(self) -> bool:
        return True

    def _source(self) -> BaseCell | None:
        return self._stream._source()

    def _blocker(self, waiter: BaseCell) -> BaseCell | None:
        return self._stream._blocker(waiter)


@final
class ReplyStream(Generic[T_co]):
    """The items of a generator handler, from `ref.stream`, for one reader at a time.

    Read it with `async for`, or from a thread with `for`. After the items comes its one ending: the
    end, a declared error, `AskTimeout` or `ActorStopped`. Leaving its `with` block, dropping it or
    being cancelled while reading closes the generator.
    """

    __slots__ = ("_is_waiting", "_items", "_request")

    def __init__(self, request: StreamRequest) -> None:
        self._request = request
        self._items = request.items  # replaced once the reader has had the ending
        self._is_waiting = False

    def __aiter__(self) -> Self:
        self._request.expect_reader()
        return self

    async def __anext__(self) -> T_co:
        if len(self._items) > self._request.low:
            return self._items.popleft()  # type: ignore[no-any-return]
        return await self._read()

    @calls_actor_code
    async def _read(self) -> T_co:
        request = self._request
        self._begin_wait(asyncio.current_task())
        try:
            if request._filler != get_ident():
                if self._items:
                    await asyncio.sleep(0)
            elif not request.items and request.refill is not None:
                request.refill()
                if len(self._items) > request.low:
                    return self._items.popleft()  # type: ignore[no-any-return]
            while (wait := request.next_wait()) is not None:
                await wait
        except BaseException as error:
            self._end(Failed(error))
            raise
        finally:
            self._is_waiting = False
        return self._take(StopAsyncIteration)

    def __iter__(self) -> Self:
        self._request.expect_reader()
        return self

    def __next__(self) -> T_co:
        request = self._request
        if len(self._items) > request.low:
            return self._items.popleft()  # type: ignore[no-any-return]
        self._begin_wait(None)
        try:
            while (wait := request.next_wait()) is not None:
                wait.result()
        except BaseException as error:
            self._end(Failed(error))
            raise
        finally:
            self._is_waiting = False
        return self._take(StopIteration)

    def close(self) -> None:
        """Drop the unread items and close the generator, without waiting. Safe on any thread."""
        self._end(None)

    async def aclose(self) -> None:
        """The same as `close`."""
        self._end(None)

    async def __aenter__(self) -> Self:
        self._request.note_reader(asyncio.current_task())
        return self

    async def __aexit__(self, kind: object, error: object, trace: object) -> None:
        self._end(None)

    def __enter__(self) -> Self:
        self._request.note_reader(None)
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self._end(None)

    def __del__(self) -> None:
        # Posted, since the collector may run in the middle of the runtime's own code.
        request = self._request
        if not (request._outcome or request._node.forked):
            request.target.node.post(request.end, None)

    def __repr__(self) -> str:
        request = self._request
        return f"<ReplyStream: {request._subject()}, {'ended' if request._outcome else 'open'}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self!r} cannot leave its process. Read it in a generator handler.")

    def _begin_wait(self, task: asyncio.Task[Any] | None) -> None:
        if self._is_waiting:
            raise RuntimeError(f"{self!r} is being read already. Give each reader its own stream.")
        self._is_waiting, self._request._notes_reads = True, False
        self._request.note_reader(task)

    def _take(self, end: type[Exception]) -> T_co:
        request, items = self._request, self._items
        if items:
            item: T_co = items.popleft()
            request._look_at_level()
            return item
        self._items = deque()
        if items is request.items and type(outcome := request._outcome[0]) is Failed:
            raise outcome.error
        raise end

    def _end(self, outcome: object) -> None:
        self._items = deque()
        self._request.end(outcome)
        self._request.items = deque()
