"""The producing end of a stream (R3). `messaging/streams.py` is the other."""

from __future__ import annotations

import asyncio
import types
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Sized
from contextlib import closing
from functools import partial
from math import inf
from time import perf_counter
from typing import TYPE_CHECKING, Any, Protocol

from exeunt._runtime.base import alarms
from exeunt._runtime.base.interrupts import calls_actor_code
from exeunt._runtime.base.text import show
from exeunt._runtime.lifecycle import turns
from exeunt._runtime.messaging.streams import WINDOW

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.cell import Cell

WINDOW_BYTES = 4 * 2**20
_LARGE = 16 * 2**10  # a smaller item counts only as one of the WINDOW

_SCALARS = frozenset({type(None), bool, int, float})


class Sink(Protocol):
    """A stream's request: the reader's own, or a channel's stand-in for it."""

    name: str
    _outcome: list[Any]

    waits: Sized  # not empty while the reader must be woken
    refill: Callable[[], object] | None  # for a reader on this thread to call, before it waits

    def append(self, item: Any) -> object:
        """Pass an item on."""

    def appended(self, item: Any) -> int:
        """Wake the reader, and return the size of the item that has just been passed on."""

    def when_drained(self, left: int, callback: Callable[[], object]) -> None:
        """Call `callback`, on any thread, once no more than `left` items are unread.

        With -1, that is when the reader would have to wait.
        """

    def unread(self) -> int:
        """How many items are unread, at most. It is asked after that callback."""


class Owner(Protocol):
    """The call that a producer runs in."""

    cell: Cell
    is_turn: bool
    is_cancelled: bool
    is_unwinding: bool

    def cancel(self) -> None: ...


class _Window:
    """Counts the items that may be unread."""

    __slots__ = ("_bytes", "_large", "_read", "_sent")

    def __init__(self) -> None:
        self._sent = self._read = self._bytes = 0
        self._large: deque[tuple[int, int]] = deque()  # each one's number, and its size

    def add(self, count: int, size_of_last: int) -> None:
        self._sent += count
        if size_of_last >= _LARGE:
            self._large.append((self._sent, size_of_last))
            self._bytes += size_of_last

    def room(self) -> int:
        return 0 if self._bytes >= WINDOW_BYTES else WINDOW - (self._sent - self._read)

    def half_empty(self) -> int:
        """How many items are unread once half of both limits is free."""
        left, excess = WINDOW // 2, self._bytes - WINDOW_BYTES // 2
        for number, size in self._large:
            if excess > 0:
                left, excess = min(left, self._sent - number), excess - size
        return left

    def set_unread(self, count: int) -> None:
        self._read = self._sent - count
        while self._large and self._large[0][0] <= self._read:
            self._bytes -= self._large.popleft()[1]


class Producer:
    """Runs one generator. Used on its actor's thread."""

    __slots__ = (
        "_alarm",
        "_allowance",
        "_call",
        "_is_refilling",
        "_since",
        "_sink",
        "_window",
        "generator",
        "room",
    )

    def __init__(self, call: Owner, sink: Sink, generator: Any) -> None:
        if not isinstance(generator, (Generator, AsyncGenerator)):
            raise TypeError(f"{sink.name}() returned {show(generator)}, which is no generator")
        self._call = call
        self._sink = sink
        self._window = _Window()
        self.generator = generator
        self.room: asyncio.Future[None] | None = None  # while it waits for its reader
        self._is_refilling = False
        self._allowance = inf  # how much longer it may wait, once an exit has been requested
        self._alarm: alarms.Alarm | None = None  # for the end of that
        self._since = 0.0  # when the alarm was set

    @calls_actor_code
    async def run(self) -> None:
        items = self.generator if isinstance(self.generator, AsyncGenerator) else self._as_async()
        sink, window, node = self._sink, self._window, self._call.cell.node
        append, waits, ended = sink.append, sink.waits, sink._outcome
        sink.refill = self._refill if self._call.is_turn else None
        room = granted = WINDOW
        until = 0.0  # so the first item reaches a reader on this loop before the second is made
        try:
            async for item in items:
                append(item)
                room -= 1
                is_small = len(item) < _LARGE if type(item) is str else type(item) in _SCALARS
                if is_small and room and not (waits or ended) and perf_counter() < until:
                    continue
                size = sink.appended(item)
                if not room or ended or size >= _LARGE or perf_counter() > until:
                    window.add(granted - room, size)
                    del item
                    if not await self._pause(items):
                        break
                    room = granted = window.room()
                    until = perf_counter() + node.slice
        finally:
            self._call.is_unwinding, sink.refill = True, None
            try:
                await items.aclose()
            except* GeneratorExit:  # as a TaskGroup around a `yield` has wrapped it
                pass

    def limit_waiting(self) -> None:
        """After a request to exit, its waits may add up to a grace, but must leave time to stop."""
        cell = self._call.cell
        until = cell.need_cleanup().readers_until
        if until is None or self.room is None or not self._call.is_turn:
            return
        clock = cell.node.deadlines
        self._stop_clock()
        self._since = now = clock.now()
        self._allowance = min(self._allowance, cell.grace, until - now)
        self._alarm = clock.after(self._allowance, self._call.cancel)

    @calls_actor_code
    async def _as_async(self) -> AsyncGenerator[Any, None]:
        assert isinstance(self.generator, Generator)
        with closing(self.generator):
            for item in self.generator:
                yield item

    @calls_actor_code
    async def _pause(self, items: AsyncGenerator[Any, None]) -> bool:
        """Let the loop run, and wait for room. Returns whether to go on."""
        call, sink, window = self._call, self._sink, self._window
        has_waited = False
        while not (sink._outcome or call.is_cancelled or call.cell.life.force):
            if has_waited and window.room() > 0:
                return True
            try:
                await self._wait()
                has_waited = True
                continue
            except asyncio.CancelledError as error:
                if call.is_cancelled or call.cell.life.force:
                    raise
                cancellation = error
            # It is the generator's own, as from an `asyncio.timeout` around its `yield`.
            try:
                sink.append(item := await items.athrow(cancellation))
            except StopAsyncIteration:
                break
            window.add(1, sink.appended(item))
        return False

    async def _wait(self) -> None:
        call, sink, window = self._call, self._sink, self._window
        cell, node = call.cell, call.cell.node
        time_left = turns.pause_clock(cell) if cell.timed and call.is_turn else None
        try:
            if window.room() > 0:
                await asyncio.sleep(0)
                return
            self.room = room = node.loop.create_future()
            # One that has filled its window in a single refill is too quick to need a head start.
            left = -1 if self._is_refilling else window.half_empty()
            # Posted, since a reader on this thread may come back for `_refill` before that.
            sink.when_drained(left, partial(node.post, _resolve, room))
            self.limit_waiting()
            await _done(room)
            window.set_unread(sink.unread())
        finally:
            if self._alarm is not None:
                self._stop_clock()
            self.room = None
            if time_left is not None and not (call.is_cancelled or cell.life.force):
                turns.resume_clock(cell, time_left)

    @calls_actor_code
    def _refill(self) -> None:
        """Go on at once, on the reader's stack. That saves two trips round the loop."""
        if self.room is not None and (runner := self._call.cell.runner) is not None:
            self._is_refilling = True
            try:
                runner.resume_now()
            finally:
                self._is_refilling = False

    def _stop_clock(self) -> None:
        if self._alarm is not None:
            alarms.cancel(self._alarm)
            self._allowance -= self._call.cell.node.deadlines.now() - self._since
            self._alarm = None


def _resolve(room: asyncio.Future[None]) -> None:
    if not room.done():
        room.set_result(None)


@types.coroutine
def _done(room: asyncio.Future[None]) -> Generator[Any, None, None]:
    """`await room`, but it may be resumed while that is still pending."""
    room._asyncio_future_blocking = True
    yield room
