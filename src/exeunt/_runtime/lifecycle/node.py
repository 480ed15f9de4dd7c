"""One event loop on one thread, and what the actors on it share."""

from __future__ import annotations

import asyncio
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import Context, ContextVar
from threading import get_ident
from time import monotonic, perf_counter
from typing import TYPE_CHECKING, Any, TypeVarTuple

from exeunt._forks import let_go_in_forks
from exeunt._runtime.base.alarms import Alarms
from exeunt._runtime.base.causes import log
from exeunt._runtime.current import CURRENT
from exeunt._runtime.lifecycle.events import Event, Subscribers
from exeunt._runtime.lifecycle.names import Names
from exeunt._runtime.lifecycle.root import Root, walk
from exeunt._runtime.scheduler import Scheduler

if TYPE_CHECKING:
    from exeunt._runtime.api.system import System
    from exeunt._runtime.inspection.loop_watchdog import LoopWatchdog
    from exeunt._runtime.lifecycle.cell import Cell
    from exeunt._runtime.lifecycle.placement import Uplink, Watchdog, WorkerHandle
    from exeunt._runtime.messaging.delivery import Tracer

Args = TypeVarTuple("Args")

NO_THREAD = -1


class Node:
    """Other threads may read a node, but they change it only through `call` and `post`."""

    def __init__(
        self,
        system: System,
        context: Context,
        propagate: tuple[ContextVar[Any], ...],
        subscribers: Subscribers,
        *,
        main_node: Node | None = None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        """A hub is made on its running loop. Any other node is given one that has yet to run."""
        context.run(CURRENT.set, None)
        self.system = system
        self.main_node: Node = main_node or self
        self.loop = loop or asyncio.get_running_loop()
        self.thread = NO_THREAD if main_node else get_ident()
        self.actor_context = context  # never entered: each actor gets a copy
        self.context = context.copy()  # for the runtime's own callbacks
        self.propagate = propagate
        self.subscribers = subscribers
        self.alarms: Alarms = Alarms(self.loop, self.context)
        # The limits on its actors' own code. In a worker, a wait for the host does not count.
        self.deadlines = self.alarms
        self.interrupted: asyncio.Task[Any] | None = None  # see `interrupts`
        self.scheduler: Scheduler = getattr(self.loop, "_exeunt_scheduler", Scheduler)(self)
        self.watchdog: Watchdog | None = None
        self.kills_in_transit: dict[Cell, float] = {}
        self.misses = 0  # see Reply._linger
        self.blocked: str | None = None  # why its thread has been given up on
        self.inbox: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._woken = False
        self._urgent = False  # something in the inbox must be run before the next turn
        self._closed = False
        self.forked = False  # this is a fork's copy, which nothing will ever run
        let_go_in_forks(self, Node._leave_to_parent)

        # The hub's. An origin is the system's token and a place in it: "9f3a:" or "9f3a:7."
        self.origin: str = main_node.origin if main_node else f"{os.urandom(8).hex()}:"
        self.numbers: Iterator[int] = main_node.numbers if main_node else itertools.count(1)
        self.names: Names = main_node.names if main_node else Names()
        self.root: Root = main_node.root if main_node else Root(self)
        self.known: dict[tuple[str, int], Cell] = {}  # the cells that other processes know of
        self.uplink: Uplink | None = None
        self.threads: dict[Node, None] = {}
        self.workers: dict[WorkerHandle, None] = {}
        self.loop_watchdog: LoopWatchdog | None = None
        self.tracer: Tracer | None = None
        self.on_close: list[Callable[[], object]] = []
        if main_node:
            main_node.threads[self] = None

    def call(self, function: Callable[[*Args], object], *args: *Args) -> None:
        """Run `function` on this node's thread: now if that is the caller's, or else in order."""
        if self.thread == get_ident():
            function(*args)
        else:
            self.post(function, *args)

    def call_urgently(self, function: Callable[[*Args], object], *args: *Args) -> None:
        """`call`, for a signal or a notice. It keeps its order, but does not wait for turns."""
        if self.thread == get_ident():
            function(*args)
        else:
            self.post(function, *args)
            self._urgent = True

    def post(self, function: Callable[[*Args], object], *args: *Args) -> None:
        """Run `function` on this node's thread, later and in order. Safe on any thread."""
        # This appends and then reads the flags; the reader sets them and then pops. None is lost.
        self.inbox.append((function, args))
        if self._closed:
            self.check_not_forked()
            self.close()
        elif not self._woken:
            self._wake()

    def emit(self, event: Event) -> None:
        main_node = self.main_node
        if self.subscribers.active and not main_node._closed:
            main_node.call(self.subscribers.emit, main_node, event)

    def check_not_forked(self) -> None:
        if self.forked:
            raise RuntimeError(
                "This process is a fork, and the system that it inherited runs only in its parent. "
                "Make a new System() after the fork: under gunicorn, in each worker."
            )

    def is_blocked(self, cell: Cell) -> bool:
        """Whether this node's thread has been too busy, for a whole grace, to kill `cell`."""
        sent = self.kills_in_transit.get(cell)
        return self.watchdog is None and sent is not None and monotonic() - sent >= cell.grace

    def cells_at_top(self) -> list[Cell]:
        """Those of this process with no parent in it. Safe on any thread."""
        main_node = self.main_node
        return list(
            dict.fromkeys(
                [
                    *list(main_node.root.children),
                    *(main_node.uplink.tops if main_node.uplink else ()),
                ]
            )
        )

    def blocker(self) -> Cell | None:
        """The actor whose turn or job has this node's thread now. For another thread to call."""
        if cell := self.scheduler.current:
            return cell
        if (task := asyncio.current_task(self.loop)) is not None:
            for cell, _ in walk(self.cells_at_top()):
                running = list(cell.cleanup.running) if cell.cleanup else []
                if any(getattr(work, "task", None) is task for work in running):
                    return cell
        return None

    def close(self) -> None:
        """No actor is left. What is still posted only finds that out, so any thread can run it."""
        self._closed = True
        self.thread = NO_THREAD
        self.main_node.threads.pop(self, None)
        while self.on_close:
            self.on_close.pop()()
        while self._run_one():
            pass

    def _leave_to_parent(self) -> None:
        if not self._closed:
            self.forked = self._closed = True
            self.thread = NO_THREAD
            for cell, _ in walk(self.cells_at_top() if self.main_node is self else ()):
                cell.fast_thread = 0  # a thread of the fork may well have that number

    def _wake(self) -> None:
        soon = self.loop.call_soon if self.thread == get_ident() else self.loop.call_soon_threadsafe
        try:
            self._woken = True
            soon(self._read_inbox, context=self.context)
        except RuntimeError:
            self.close()
        except BaseException:
            self._woken = False  # a Ctrl-C has landed here, so the next post must try again
            raise

    def _read_inbox(self) -> None:
        until = perf_counter() + self.scheduler.slice
        try:
            while self._run_one() and perf_counter() < until:
                pass
            if self._urgent:
                self._urgent = False
                for _ in range(len(self.inbox)):
                    self._run_one()
        finally:
            self._woken = False
            if self.inbox:
                self._wake()
        self.scheduler.hurry()

    def _run_one(self) -> bool:
        try:
            function, args = self.inbox.popleft()
        except IndexError:
            return False
        try:
            function(*args)
        except Exception:
            log.exception("The runtime failed in %r", function)
        return True
