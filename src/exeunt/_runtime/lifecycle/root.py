"""The system as a parent: it stops its own actors in order (V3), and notices a teardown."""

from __future__ import annotations

import asyncio
from bisect import insort
from collections.abc import Iterable, Iterator
from operator import attrgetter
from threading import get_ident
from typing import TYPE_CHECKING

from exeunt._rules.reasons import SHUTDOWN
from exeunt._runtime.base.causes import Cause
from exeunt._runtime.lifecycle import exits, signals
from exeunt._runtime.lifecycle.errors import ShutdownIncomplete
from exeunt._runtime.lifecycle.waits import SettledWait, culprits, describe_stuck
from exeunt._runtime.messaging.reply import Reply

if TYPE_CHECKING:
    from exeunt._runtime.kernel import BaseCell
    from exeunt._runtime.lifecycle.cell import Cell
    from exeunt._runtime.lifecycle.node import Node

_BY_AGE = attrgetter("number")

# Iterations of the loop in which code that was freed just now can still end.
_LAST_CHANCE = 20


class ShutdownReply(Reply[None]):
    """The reply to `system.shutdown()`."""

    __slots__ = ()

    def _subject(self) -> str:
        return "the system's shutdown"

    def _blocker(self, waiter: BaseCell) -> BaseCell | None:
        return waiter if waiter.node is self._node else None

    def _needs_exit_of(self, cell: BaseCell) -> bool:
        return True


class Root:
    """Its one task does the shutdown, which so goes on whatever becomes of those who wait for it.

    Nothing but a teardown of the loop cancels that task, and that is how a teardown is noticed.
    """

    def __init__(self, node: Node) -> None:
        self._node = node
        self.children: dict[Cell, None] = {}
        self.closing = False
        self.torn_down = self._closed = False
        self._to_stop: list[Cell] | None = None
        self._replies: list[ShutdownReply] = []
        self._asked = asyncio.Event()
        self.task = self._start_task()

    def refusal(self) -> RuntimeError:
        return RuntimeError(
            "The system is closed or shutting down, so it starts no actor. "
            "Spawn inside its `with` block, or make a new System()."
        )

    def adopt(self, cell: Cell) -> None:
        """Take over a child that outlives its parent. Called on the child's node."""
        parent, main_node = cell.parent, self._node
        if parent is None or cell.adopted:
            return
        cell.adopted = True
        # In this order, so that a shutdown never finds the child in neither's keeping.
        main_node.call(self._take_in, cell)
        parent.node.call(exits.disown, parent, cell)

    def _take_in(self, cell: Cell) -> None:
        signals.spare(cell)
        self.children[cell] = None
        if self._to_stop is not None:
            insort(self._to_stop, cell, key=_BY_AGE)
        if self._node.uplink is not None:
            self._node.uplink.adopted(cell)

    def forget(self, cell: Cell) -> None:
        self.children.pop(cell, None)
        if self.closing and not self.children and self.task.done():
            self._node.post(self._close)  # the last stuck actor has gone

    def shut_down(self, reply: ShutdownReply) -> None:
        self.closing = True
        # Once it has closed, its task may still be running, but will answer no one else.
        if self._closed or (self.task.done() and not self.children):
            reply._finish(None)
            return
        self._replies.append(reply)
        self._asked.set()
        if self.task.done():
            self.task = self._start_task()

    def kill_all(self, why: str) -> None:
        cause = Cause(why)
        for cell, _ in walk(self.children):
            signals.send_kill(cell, cause)

    def notice_teardown(self) -> None:
        """Called by whatever is cancelled, since it may wake before the root's task does."""
        if not self.torn_down and self.task.cancelling() and self._node.thread == get_ident():
            self.torn_down = self.closing = True
            self._asked.set()
            self.kill_all("its event loop was torn down")

    def _start_task(self) -> asyncio.Task[None]:
        node = self._node
        return asyncio.Task(self._run(), loop=node.loop, name="exeunt", context=node.context.copy())

    async def _run(self) -> None:
        while True:
            try:
                await self._asked.wait()
                await self._stop_children()
                break
            except asyncio.CancelledError:
                self.notice_teardown()
        self._node.subscribers.flush(self._node)
        stuck = culprits(list(self.children))
        if not self.children:
            self._close()
        replies, self._replies = self._replies, []
        for reply in replies:
            if stuck:
                message = f"The system could not stop everything: {describe_stuck(stuck)}"
                reply._fail(ShutdownIncomplete(message, stuck=tuple(cell.ref for cell in stuck)))
            else:
                reply._finish(None)

    async def _stop_children(self) -> None:
        while self.children:
            self._to_stop = to_stop = sorted(self.children, key=_BY_AGE)
            while to_stop:
                cell = to_stop.pop()
                signals.shut_down(cell, SHUTDOWN, None)
                await SettledWait(cell)
            self._to_stop = None
            for _ in range(_LAST_CHANCE if self.children else 0):
                await asyncio.sleep(0)
            if all(cell.stuck for cell in self.children):
                return

    def _close(self) -> None:
        self._closed = True
        self._node.subscribers.flush(self._node)
        self._node.alarms.clear()
        self._node.deadlines.clear()
        self._node.close()


def walk(cells: Iterable[Cell]) -> Iterator[tuple[Cell, int]]:
    """Each actor at or below `cells` with its depth, parents first. Safe on any thread."""
    stack = [(cell, 0) for cell in reversed(list(cells))]
    while stack:
        cell, depth = stack.pop()
        yield cell, depth
        if children := cell.children:
            stack.extend((child, depth + 1) for child in reversed(list(children)))
