"""How a pool shares its messages out among its workers."""

from __future__ import annotations

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Callable
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any

from exeunt._rules.lifecycle import RUNNING
from exeunt._rules.reasons import Shutdown
from exeunt._runtime import (
    FENCE,
    BoundedMailbox,
    Cause,
    Cell,
    ChildRecord,
    HandlerTable,
    Observer,
    Request,
    Signal,
    Spec,
    alarms,
    delivery,
    explanations,
    signals,
)

if TYPE_CHECKING:
    from exeunt._runtime import Message, Node


class PoolCell(Cell):
    """The cell of a pool, which hands each message to an idle worker.

    Messages wait in a backlog apart from the mailbox, so that the pool can supervise meanwhile.
    Markers and signals wait there too, and so keep their place among the messages. Each message is
    followed by a *fence*, a request that runs no code, whose answer shows that the worker is idle.

    A call of a handler with a limit moves on to that handler's own line, so as to hold up no other.
    It gets a second fence, whose answer shows that the worker has room for another such call.
    """

    __slots__ = (
        "_backlog",
        "_full",
        "_has_given_up",
        "_idle",
        "_interface",
        "_lines",
        "_paused",
        "_tasks",
        "_unanswered",
        "_worker",
        "_working",
        "done_waiting",
        "max_tasks",
        "on_spent",
        "packer",
    )

    uses_mailbox = False

    def __init__(
        self, node: Node, spec: Spec[Any], parent: Cell | None, record: ChildRecord | None
    ) -> None:
        self._interface = self.interface_of(spec)
        super().__init__(node, spec, parent, record)
        self._worker: Spec[Any] = spec._args[0]
        while self._worker._table.cls._exeunt_cell is PoolCell:
            self._worker = self._worker._args[0]
        placement = spec._args[0]._settings.placement
        self.packer = None if placement is None else placement._packer()
        settings = self.settings
        self._backlog = BoundedMailbox(settings.mailbox or inf, settings.overflow, self.discard)
        self._idle: OrderedDict[Cell, None] = OrderedDict()
        self._lines: dict[
            str, OrderedDict[object, Message]
        ] = {}  # those that are not empty, by handler
        self._full: set[tuple[Cell, str]] = set()  # workers that may be at a handler's limit
        self.max_tasks: int | None = None
        self.on_spent: Callable[[Cell], object]  # a worker has had those, and has answered them
        self._tasks: Counter[Cell] = Counter()  # these two only under `max_tasks`
        self._unanswered: Counter[Cell] = Counter()
        self._has_given_up = False
        self._working = 0  # unanswered fences
        self._paused = False
        self.done_waiting: asyncio.Event | None = None  # set to end `finish_turns`

    @staticmethod
    def interface_of(spec: Spec[Any]) -> HandlerTable:
        worker: Spec[Any] = spec._args[0]
        table: HandlerTable = worker._table.cls._exeunt_cell.interface_of(worker)
        return table

    @property
    def interface(self) -> HandlerTable:
        return self._interface

    def limit(self) -> BoundedMailbox:
        return self._backlog

    def backlog_size(self) -> int:
        return self._in_lines() + len(self._backlog)

    def stream_name(self) -> str:
        return next(
            filter(None, (worker.stream_name() for worker in list(self.children or ()))), ""
        )

    def expect_exit(self, timeout: float = inf) -> None:
        super().expect_exit(timeout)
        for worker in list(self.children or ()):
            worker.do(signals.expect_exit)

    def take_backlog(self) -> list[Message]:
        self._idle.clear()
        return [*super().take_backlog(), *self._take_waiting()]

    def admit(self, message: Message, promised: bool = False) -> bool:
        if self._has_given_up and not self.dead:
            self._refuse(message)
            return False
        admitted = super().admit(message, promised)
        self._dispatch()
        return admitted

    def enqueue(self, message: Message) -> None:
        if self.dead:
            return
        signal = message[1][-1] if not message[0].is_ordinary and message[1] else None
        if isinstance(signal, Signal) and signal.from_parent:
            self._limit_waiting(signal)
        self._backlog.append(message)
        self._dispatch()

    def add_worker(self, worker: Cell) -> None:
        if self.max_tasks is not None and self._tasks[worker] >= self.max_tasks:
            self._unanswered[worker] += 1
            self._answered(worker)
        elif not (worker.dead or worker.stuck):
            self._idle[worker] = None
            if self.cleanup is not None and self.cleanup.readers_until is not None:
                worker.do(signals.expect_exit)
            self._dispatch()

    def remove_worker(self, worker: Cell) -> None:
        self._idle.pop(worker, None)
        del self._tasks[worker], self._unanswered[worker]

    def give_up(self) -> None:
        """Tell the waiting callers now, since its workers may take long to stop."""
        self._has_given_up = True
        for message in self._take_waiting():
            self._refuse(message)

    def resume(self) -> None:
        self._paused = False
        self._dispatch()

    async def finish_turns(self) -> None:
        """At the pool's exit, wait for the workers' turns. Only a shutdown limits their time."""
        if self.interface.has_calls and self.done_waiting is None:
            # Fences do not wait for concurrent calls, and nothing else would end a stalled stream.
            for worker in list(self.children or ()):
                self._working += 1
                exited = worker.ref.drain(Shutdown())
                exited._join(partial(self.node.post, self._turn_over, worker))
        if self._working and self.done_waiting is None:
            self.done_waiting = asyncio.Event()
            await self.done_waiting.wait()

    def stop_waiting(self) -> None:
        self.done_waiting = self.done_waiting or asyncio.Event()
        self.done_waiting.set()

    def _limit_waiting(self, signal: Signal) -> None:
        """At a shutdown, give the backlog a worker's `shutdown_timeout`, since a pool has none."""
        self.stop_waiting()
        timeout = self._worker._settings.shutdown_timeout
        if timeout is not None:
            cause = Cause(
                "stopped with {}, before its backlog was done", signal.reason, earlier=signal.cause
            )
            stop = partial(signals.stop, self, signal.reason, cause)
            self.watch(partial(alarms.cancel, self.node.deadlines.after(timeout, stop)))

    def _dispatch(self) -> None:
        backlog, idle = self._backlog, self._idle
        if self._lines:
            self._dispatch_lines()
        while backlog and self.life.phase is RUNNING and not self._paused:
            handler = backlog[0][0]
            if not handler.is_ordinary and handler is not FENCE:
                if self._lines.keys() - self.interface.streams.keys():
                    return  # a drain handles those too, but no stream, which may be endless
                self._paused = True  # what follows a marker must not be handed out
                super().enqueue(backlog.popleft())
                self.tell_self(self.resume)
            elif name := _line_of(backlog[0]):
                self._line_up(name)
            elif not idle:
                return
            elif (worker := idle.popitem(last=False)[0]).life.phase is RUNNING:
                # One that is in a turn of its own, such as a timer's, gets only the fence.
                if not worker.in_turn():
                    self._hand(worker, backlog.popleft())
                self._fence(worker)

    def _line_up(self, name: str) -> None:
        self._backlog.set_aside(self._in_lines() + 1, self._evict)
        ticket, message = object(), self._backlog.popleft()
        self._lines.setdefault(name, OrderedDict())[ticket] = message
        if message[3] is not None:
            message[3].withdraw = partial(self._withdraw, name, ticket)
        self._dispatch_lines()

    def _withdraw(self, name: str, ticket: object) -> None:
        if ticket in self._lines.get(name, ()):
            del self._lines[name][ticket]
            self._dispatch()

    def _evict(self) -> bool:
        for line in self._lines.values():
            for ticket, message in line.items():
                if message[3] is None:
                    self.discard(line.pop(ticket), "full")
                    self._backlog.set_aside(self._in_lines(), self._evict)
                    return True
        return False

    def _dispatch_lines(self) -> None:
        for name, line in list(self._lines.items()):
            for worker in list(self._idle) if self.life.phase is RUNNING else ():
                has_room = worker in self._idle and (worker, name) not in self._full
                if line and has_room and worker.life.phase is RUNNING:
                    del self._idle[worker]
                    self._full.add((worker, name))
                    self._hand(worker, line.popitem(last=False)[1])
                    self._send_fence(worker, (name,), self._has_room)
                    self._fence(worker)
            if not line:
                self._lines.pop(name, None)
        self._backlog.set_aside(self._in_lines(), self._evict)

    def _hand(self, worker: Cell, message: Message) -> None:
        request = message[3]
        if self.max_tasks is not None and message[0] is not FENCE:
            self._tasks[worker] += request is None or not request._outcome
            if request is not None:
                self._unanswered[worker] += 1
                request._join(_Posting(self.node, partial(self._answered, worker)))
        delivery.pass_on(worker, message, promised=True)

    def _answered(self, worker: Cell) -> None:
        """Retire a spent worker only once it owes nothing: no deferred answer, and no stream."""
        self._unanswered[worker] -= 1
        if worker.dead:
            self.remove_worker(worker)
        elif not self._unanswered[worker] and self._tasks[worker] == self.max_tasks:
            self.on_spent(worker)

    def _take_waiting(self) -> list[Message]:
        waiting = [
            *(message for line in self._lines.values() for message in line.values()),
            *self._backlog,
        ]
        self._lines.clear()
        self._backlog.clear()
        return waiting

    def _refuse(self, message: Message) -> None:
        request = message[3]
        if request is not None and request._outcome:
            return
        if message[0].is_ordinary:
            self.discard(message, "dropped")
        if request is not None and self.life.reason is not None:
            delivery.fail(request, self.life.reason, explanations.cause_chain(self))

    def _in_lines(self) -> int:
        return sum(map(len, list(self._lines.values())))

    def _fence(self, worker: Cell) -> None:
        self._working += 1
        self._send_fence(worker, (), self._turn_over)

    def _send_fence(self, worker: Cell, line: tuple[str, ...], then: Callable[..., object]) -> None:
        fence = Request(worker, FENCE.name, None, False)
        fence.caller = None
        fence._join(partial(self.node.post, then, worker, *line))
        delivery.pass_on(worker, (FENCE, line, None, fence), promised=True)

    def _has_room(self, worker: Cell, name: str) -> None:
        self._full.discard((worker, name))
        self._dispatch()

    def _turn_over(self, worker: Cell) -> None:
        self._working -= 1
        if not self._working and self.done_waiting is not None:
            self.done_waiting.set()
        if not self.dead:
            self.add_worker(worker)


class _Posting(Observer):
    __slots__ = ("_call", "_node")

    def __init__(self, node: Node, call: Callable[[], object]) -> None:
        self._node = node
        self._call = call

    def __call__(self) -> None:
        self._node.post(self._call)


def _line_of(message: Message) -> str | None:
    """The handler under whose limit it must wait, if any. A fence may name one."""
    handler, args, _, _ = message
    if handler is FENCE:
        return str(args[0]) if args else None
    return handler.name if handler.mode is not None and handler.mode.limit else None
