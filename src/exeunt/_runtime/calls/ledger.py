"""An actor's calls: those that run, those that wait under a limit, and their part in its exit."""

from __future__ import annotations

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Callable
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any

from exeunt._rules.lifecycle import RUNNING
from exeunt._runtime.base.interrupts import calls_actor_code
from exeunt._runtime.base.parking import CAN_SWAP_TASKS
from exeunt._runtime.calls.call import Call
from exeunt._runtime.calls.job import ConcurrentCall
from exeunt._runtime.kernel import CURRENT, Handler
from exeunt._runtime.messaging.mailbox import BoundedMailbox
from exeunt._runtime.messaging.reply import Reply

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.cell import Cell
    from exeunt._runtime.messaging.handlers import Message, Mode


@calls_actor_code
def begin(function: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> object:
    """The turn of a message whose handler has a `Mode`."""
    cell = CURRENT.get()
    cleanup, message = cell.cleanup or cell.need_cleanup(), (cell.turn, args, kwargs, cell.request)
    if cleanup.calls is None:
        cleanup.calls = Ledger(cell)
    mode, ledger = message[0].mode, cleanup.calls
    if not mode.concurrent:
        return Call(cell, message, function).as_turn()
    call = ConcurrentCall(cell, message, function)
    if mode.limit is not None:
        ledger.line_up(call)
    elif call.claim():
        call.start(ledger)
    if call.task is None:
        return None if message[3] is None or message[3]._outcome else call
    return call if CAN_SWAP_TASKS else _after_first_step(call)


async def _after_first_step(call: ConcurrentCall) -> ConcurrentCall:
    """Where a task cannot be made current, the turn lasts until the task has begun."""
    await asyncio.sleep(0)
    return call


def own_turn(handler: Handler, mode: Mode | None, function: Callable[..., Any]) -> Handler:
    """For a timer or a job, which runs `function` as it would `handler`: perhaps concurrently."""
    if mode is None or not mode.concurrent:
        return Handler(handler.name, function, handler.is_async, handler.raises)
    mode = mode._replace(cancellable=False)
    return Handler(handler.name, partial(begin, function), False, handler.raises, mode=mode)


class _Line:
    """The calls of one handler that has a limit."""

    __slots__ = ("fences", "free", "streams", "waiting")

    def __init__(self, mode: Mode) -> None:
        self.free = mode.limit or inf
        self.streams = mode.streams
        self.waiting: OrderedDict[ConcurrentCall, None] = OrderedDict()
        # Each is answered once that call has left the line and there is room behind it.
        self.fences: OrderedDict[Reply[None], ConcurrentCall | None] = OrderedDict()


class Ledger:
    """Made with an actor's first call, and kept in its `Cleanup`. Changed on its thread."""

    __slots__ = ("_cell", "_is_posted", "_lines", "_starts_more", "in_turn", "running")

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self.in_turn: Call | None = None  # the running turn, if that is a call
        self.running: dict[ConcurrentCall, None] = {}  # each enters itself as it starts
        self._lines: dict[str, _Line] = {}
        self._starts_more = True  # until a stop, a panic or a kill. A drain leaves it true
        self._is_posted = False

    @calls_actor_code
    def line_up(self, call: ConcurrentCall) -> None:
        """Start a call of a handler that has a limit, or have it wait."""
        name = call.message[0].name
        line = self._lines.get(name) or self._lines.setdefault(name, _Line(call.mode))
        if line.free and not line.waiting:
            self._start(call, line)
        else:
            line.waiting[call] = None
            self._count_waiting()
            call.wait(self)

    def withdraw(self, call: ConcurrentCall) -> None:
        self._lines[call.message[0].name].waiting.pop(call, None)
        self._count_waiting()
        self._move_up_soon()

    def ended(self, call: ConcurrentCall) -> None:
        cell = self._cell
        del self.running[call]
        if call.mode.limit is not None:
            line = self._lines[call.message[0].name]
            line.free += 1
            if line.waiting or line.fences:
                self._move_up_soon()
        if not cell.serving:
            cell.wake()

    def room_for(self, name: str) -> Reply[None] | None:
        """A reply that is done once a call of `name` that came now could start, unless it can."""
        line = self._lines.get(name)
        if line is None or (line.free and not line.waiting):
            return None
        fence: Reply[None] = Reply(self._cell.node)
        line.fences[fence] = next(reversed(line.waiting), None)
        return fence

    @calls_actor_code
    def _start(self, call: ConcurrentCall, line: _Line) -> None:
        if call.claim():
            line.free -= 1
            call.start(self)

    def _move_up_soon(self) -> None:
        if not self._is_posted:
            self._is_posted = True
            self._cell.node.post(self._move_up)

    @calls_actor_code
    def _move_up(self) -> None:
        """Start the next call of each line that has room. One at a time, to share the loop."""
        self._is_posted = False
        for line in list(self._lines.values()):
            while (
                line.free and line.fences and next(iter(line.fences.values())) not in line.waiting
            ):
                line.fences.popitem(last=False)[0]._finish(None)
            if line.free and self._will_start(line):
                call, _ = line.waiting.popitem(last=False)
                self._count_waiting()
                self._start(call, line)
                self._move_up_soon()
        if not self._cell.serving:
            self._cell.wake()

    def _will_start(self, line: _Line) -> bool:
        would_be_closed = line.streams and self._cell.life.phase > RUNNING
        return bool(line.waiting) and self._starts_more and not would_be_closed

    def _count_waiting(self) -> None:
        if isinstance(mailbox := self._cell.mailbox, BoundedMailbox):
            mailbox.set_aside(self.waiting_count(), self._evict)

    def _evict(self) -> bool:
        for line in self._lines.values():
            for call in line.waiting:
                if call.message[3] is None and call.message[0].is_ordinary:
                    self._cell.discard(call.message, "full")
                    self.withdraw(call)
                    return True
        return False

    # The actor's exit. `lifecycle.cleanup.Calls` says when each is called.

    def exit_requested(self) -> None:
        if self.in_turn is not None and self.in_turn.producer is not None:
            self.in_turn.producer.limit_waiting()
        if self._cell.life.phase > RUNNING:
            for call in self.running:
                if call.mode.streams:
                    self._cell.node.post(call.cancel)

    def drop_waiting(self) -> None:
        self._starts_more = False

    def cancel_all(self) -> None:
        self._starts_more = False
        for call in list(self.running):
            call.force_cancel()

    def is_busy(self) -> bool:
        stuck = self._cell.need_cleanup().overdue
        running = any(call not in stuck for call in self.running)
        return running or any(map(self._will_start, self._lines.values()))

    def take_waiting(self) -> list[Message]:
        messages = []
        for line in self._lines.values():
            messages += [call.message for call in line.waiting]
            line.waiting.clear()
            while line.fences:
                line.fences.popitem()[0]._finish(None)
        return messages

    # For looking on. These are safe on any thread.

    def waiting_count(self) -> int:
        return sum(len(line.waiting) for line in list(self._lines.values()))

    def running_counts(self) -> Counter[str]:
        return Counter(call.message[0].name for call in list(self.running))

    def streaming(self) -> Any:
        turn = self.in_turn
        return turn.message[3] if turn is not None and turn.mode.streams else None

    def tasks(self) -> list[asyncio.Task[Any]]:
        return [task for call in list(self.running) if (task := call.task) is not None]

    def oldest(self) -> tuple[object, object] | None:
        for call in list(self.running)[:1]:
            return call.coroutine, call.task
        return None

    def paused_generator(self) -> object:
        call = self.in_turn if self._cell.busy else next(iter(list(self.running)), None)
        producer = None if call is None else call.producer
        return None if producer is None or producer.room is None else producer.generator
