"""Several supervised workers behind one ref."""

from __future__ import annotations

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any, TypeVar

from exeunt._rules.checks import check_count
from exeunt._rules.lifecycle import RUNNING
from exeunt._rules.reasons import ExitReason, Shutdown
from exeunt._runtime import (
    FENCE,
    BoundedMailbox,
    Cause,
    Cell,
    ChildRecord,
    Context,
    HandlerTable,
    Request,
    Signal,
    Spec,
    alarms,
    delivery,
    signals,
)
from exeunt._supervision.child import Child, id_of
from exeunt._supervision.children import check_intensity
from exeunt._supervision.supervisor import BaseSupervisor
from exeunt._supervision.unordered import UnorderedChildren, check_child

if TYPE_CHECKING:
    from exeunt._runtime import Message, Node

A = TypeVar("A")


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
        "_idle",
        "_interface",
        "_lines",
        "_paused",
        "_worker",
        "_working",
        "done_waiting",
        "packer",
    )

    uses_mailbox = False

    def __init__(
        self, node: Node, spec: Spec[Any], parent: Cell | None, record: ChildRecord | None
    ) -> None:
        self._interface = self.interface_of(spec)
        super().__init__(node, spec, parent, record)
        self._worker: Spec[Any] = spec._args[0]
        while issubclass(self._worker._table.cls, Pool):
            self._worker = self._worker._args[0]
        placement = spec._args[0]._settings.placement
        self.packer = None if placement is None else placement._packer()
        settings = self.settings
        self._backlog = BoundedMailbox(settings.mailbox or inf, settings.overflow, self.discard)
        self._idle: OrderedDict[Cell, None] = OrderedDict()
        self._lines: dict[str, deque[Message]] = {}  # those that are not empty, by handler
        self._full: set[tuple[Cell, str]] = set()  # workers that may be at a handler's limit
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
        backlog = [*(message for line in self._lines.values() for message in line), *self._backlog]
        self._lines.clear()
        self._backlog.clear()
        self._idle.clear()
        return [*super().take_backlog(), *backlog]

    def admit(self, message: Message, promised: bool = False) -> bool:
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
        if not (worker.dead or worker.stuck):
            self._idle[worker] = None
            if self.cleanup is not None and self.cleanup.exit_by is not None:
                worker.do(signals.expect_exit)
            self._dispatch()

    def remove_worker(self, worker: Cell) -> None:
        self._idle.pop(worker, None)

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
                backlog.set_aside(self._in_lines() + 1)
                self._lines.setdefault(name, deque()).append(backlog.popleft())
                self._dispatch_lines()
            elif not idle:
                return
            elif (worker := idle.popitem(last=False)[0]).life.phase is RUNNING:
                # One that is in a turn of its own, such as a timer's, gets only the fence.
                if not worker.in_turn():
                    delivery.pass_on(worker, backlog.popleft(), promised=True)
                self._fence(worker)

    def _dispatch_lines(self) -> None:
        for name, line in list(self._lines.items()):
            for worker in list(self._idle) if self.life.phase is RUNNING else ():
                while line and (request := line[0][3]) is not None and request._outcome:
                    line.popleft()
                has_room = worker in self._idle and (worker, name) not in self._full
                if line and has_room and worker.life.phase is RUNNING:
                    del self._idle[worker]
                    self._full.add((worker, name))
                    delivery.pass_on(worker, line.popleft(), promised=True)
                    self._send_fence(worker, (name,), self._has_room)
                    self._fence(worker)
            if not line:
                self._lines.pop(name, None)
        self._backlog.set_aside(self._in_lines())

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


def _line_of(message: Message) -> str | None:
    """The handler under whose limit it must wait, if any. A fence may name one."""
    handler, args, _, _ = message
    if handler is FENCE:
        return str(args[0]) if args else None
    return handler.name if handler.mode is not None and handler.mode.limit else None


class _Workers(UnorderedChildren):
    def __init__(self, ctx: Context[Any], max_restarts: int | None, period: float) -> None:
        super().__init__(ctx, None, max_restarts, period)
        assert isinstance(self.cell, PoolCell)
        self.pool = self.cell

    def child_ready(self, child: Child) -> None:
        assert child.cell is not None
        self.pool.add_worker(child.cell)

    def child_exited(self, child: Child, cell: Cell) -> None:
        self.pool.remove_worker(cell)
        super().child_exited(child, cell)

    def end(self, reason: ExitReason, what: str, why: Cause | None) -> None:
        self.pool.stop_waiting()
        super().end(reason, what, why)

    def child_gone(self, child: Child) -> None:
        if not self.children:
            self.end(Shutdown("no_workers"), "has no workers left", child.why)


class Pool(BaseSupervisor):
    """Hands each message to an idle worker. Its ref has the worker's type and handlers."""

    _exeunt_cell = PoolCell

    def __init__(
        self, worker: Spec[Any], size: int, max_restarts: int | None, period: float
    ) -> None:
        self.__workers = [worker] * size
        self.__intensity = (max_restarts, period)

    @classmethod
    def spec(  # type: ignore[override]
        cls, worker: Spec[A], size: int, max_restarts: int | None = 3, period: float = 5
    ) -> Spec[A]:
        """A recipe for `size` workers, each restarted alone, with one backlog between them."""
        check_child(worker)
        check_count("size", size, least=1)
        check_intensity(max_restarts, period)
        if id_of(worker) is not None:
            raise ValueError(
                f"{worker!r} has a name or an id, which its copies cannot share. "
                "Put it on the pool: Pool.spec(...).options(name=...)."
            )
        arguments = (worker, size, max_restarts, period)
        return Spec(HandlerTable.of(cls), arguments, {}, cls._exeunt_settings)

    async def on_start(self) -> None:
        self.__children = children = _Workers(self.ctx, *self.__intensity)
        await children.start(self.__workers)
        children.cell.tell_self(children.pool.resume)

    async def on_stop(self, reason: ExitReason, /) -> None:
        await self.__children.pool.finish_turns()
        await self.__children.stop()
