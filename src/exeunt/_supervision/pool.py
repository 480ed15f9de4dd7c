"""Several supervised workers behind one ref."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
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
    """

    __slots__ = (
        "_backlog",
        "_idle",
        "_interface",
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
        return len(self._backlog)

    def take_backlog(self) -> list[Message]:
        backlog = list(self._backlog)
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
        signal = message[1][-1] if message[0].invoke and message[1] else None
        if isinstance(signal, Signal) and signal.from_parent:
            self._limit_waiting(signal)
        self._backlog.append(message)
        self._dispatch()

    def add_worker(self, worker: Cell) -> None:
        if not (worker.dead or worker.stuck):
            self._idle[worker] = None
            self._dispatch()

    def remove_worker(self, worker: Cell) -> None:
        self._idle.pop(worker, None)

    def resume(self) -> None:
        self._paused = False
        self._dispatch()

    async def finish_turns(self) -> None:
        """At the pool's exit, wait for the workers' turns. Only a shutdown limits their time."""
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
        while backlog and self.life.phase is RUNNING and not self._paused:
            if backlog[0][0].invoke is not None and backlog[0][0] is not FENCE:
                self._paused = True  # what follows a marker must not be handed out
                super().enqueue(backlog.popleft())
                self.tell_self(self.resume)
            elif not idle:
                return
            elif (worker := idle.popitem(last=False)[0]).life.phase is RUNNING:
                # One that is in a turn of its own, such as a timer's, gets only the fence.
                if not worker.in_turn():
                    delivery.pass_on(worker, backlog.popleft(), promised=True)
                self._fence(worker)

    def _fence(self, worker: Cell) -> None:
        self._working += 1
        fence = Request(worker, FENCE.name, None, False)
        fence.caller = None
        fence._join(partial(self.node.post, self._turn_over, worker))
        delivery.pass_on(worker, (FENCE, (), None, fence), promised=True)

    def _turn_over(self, worker: Cell) -> None:
        self._working -= 1
        if not self._working and self.done_waiting is not None:
            self.done_waiting.set()
        if not self.dead:
            self.add_worker(worker)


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
