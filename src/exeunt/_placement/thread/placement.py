"""The option that puts an actor on a thread of its own, and the watchdog of that thread."""

from __future__ import annotations

import asyncio
import os
import threading
from dataclasses import dataclass
from functools import partial
from typing import Any, final

from exeunt._placement.heartbeat import Heartbeat
from exeunt._placement.thread.fast_wake import FastWakeLoop
from exeunt._rules.lifecycle import PUBLISHED
from exeunt._runtime import (
    ActorStuck,
    Cause,
    Cell,
    ChildRecord,
    Node,
    Placement,
    Request,
    Spec,
    Stuck,
    alarms,
    delivery,
    end_untracked,
    exits,
    keep_from_forks,
    log,
    serve_until,
    signals,
    thread_stack,
)
from exeunt._text import printable

_PING_TIMEOUT = 0.1


@final
@dataclass(frozen=True, slots=True)
class OnThread(Placement):
    """Runs an actor, with its children, on a thread of its own, where handlers may block.

    Python cannot kill a thread: one that stays blocked is reported as stuck.
    """

    def _place(
        self, main_node: Node, spec: Spec[Any], parent: Cell | None, record: ChildRecord | None
    ) -> Cell:
        watchdog = ThreadWatchdog(main_node, spec._settings.name or spec._table.cls.__name__)
        try:
            cell: Cell = spec._table.cls._exeunt_cell(watchdog.node, spec, parent, record)
        except BaseException:
            watchdog.dismiss()
            raise
        return cell


class ThreadWatchdog:
    """Runs a node's thread, and enforces its deadlines from the main node.

    The node's thread writes `_last`, `_serving`, `_leases` and `_cells`, to which the spawner adds
    the first. The main node owns `_lease_alarms` and the heartbeat, which may lag behind those.
    """

    def __init__(self, main_node: Node, name: str) -> None:
        self._main_node = main_node
        self._cells: dict[Cell, None] = {}
        self._last: Cell | None = None  # the last actor, which settles once the thread has ended
        self._serving = True
        self._leases: dict[Cell, list[Cause]] = {}
        self._lease_alarms: dict[Cell, alarms.Alarm] = {}
        context = main_node.actor_context.copy()
        loop = keep_from_forks(FastWakeLoop() if os.name == "posix" else asyncio.new_event_loop())
        self.node = Node(
            main_node.system,
            context,
            main_node.propagate,
            main_node.subscribers,
            main_node=main_node,
            loop=loop,
        )
        self.node.watch_with(self)
        self._heartbeat = Heartbeat(main_node, self._cells, self._ping, self._give_up_on_thread)
        # A daemon, so that a blocked handler cannot keep the program alive.
        self._thread = threading.Thread(target=self._serve, name=f"exeunt {name}", daemon=True)
        try:
            self._thread.start()
        except BaseException:
            self.node.close()
            loop.close()
            raise
        self.node.set_thread(self._thread.ident or 0)

    def joined(self, cell: Cell) -> None:
        self._cells[cell] = None

    def lease(self, cell: Cell, timeout: float, why: Cause) -> None:
        self._leases[cell] = lease = [why]  # a new object, by which this lease is known
        self._main_node.post(self._set_lease, cell, timeout + cell.grace, lease)

    def end_lease(self, cell: Cell) -> None:
        del self._leases[cell]
        self._main_node.post(self._drop_lease, cell)

    def kill_sent(self, cell: Cell, why: Cause | None) -> None:
        self._main_node.call(self._expect_exit, cell, why)

    def expect_end(self, cell: Cell) -> None:
        self._main_node.call(self._heartbeat.watch, cell)

    def lets_settle(self, cell: Cell) -> bool:
        self._cells.pop(cell, None)
        if self._cells:
            return True
        if self._last is None:
            self._last = cell
            self._stop()
        return False

    def dismiss(self) -> None:
        """End a thread that never got its actor."""
        self.node.post(self._stop)

    def _stop(self) -> None:
        self._serving = False
        self.node.loop.stop()

    def _serve(self) -> None:
        node = self.node
        serve_until(node.loop, lambda: not self._serving)
        node.alarms.clear()
        end_untracked(node.loop)
        node.close()
        node.loop.close()
        self._main_node.post(self._ended)

    def _ended(self) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join()
        self._heartbeat.end()
        if self._last is not None:
            exits.settle(self._last)

    # On the main node.

    def _ping(self) -> None:
        self.node.call_urgently(self._main_node.call_urgently, self._heartbeat.answered)

    def _set_lease(self, cell: Cell, seconds: float, lease: list[Cause]) -> None:
        self._drop_lease(cell)
        expired = partial(self._lease_over, cell, lease)
        self._lease_alarms[cell] = self._main_node.alarms.after(seconds, expired)

    def _drop_lease(self, cell: Cell) -> None:
        alarms.cancel(self._lease_alarms.pop(cell, None))

    def _lease_over(self, cell: Cell, lease: list[Cause]) -> None:
        if self._leases.get(cell) is lease:
            self._overdue(cell, *lease)

    def _expect_exit(self, cell: Cell, why: Cause | None) -> None:
        alarm = self._main_node.alarms.after(cell.grace, partial(self._overdue, cell, why))
        cell.watch(partial(alarms.cancel, alarm))
        if cell.life.phase >= PUBLISHED:
            alarms.cancel(alarm)

    def _overdue(self, cell: Cell, why: Cause | None) -> None:
        """Give up on the thread only if it is silent. A running node enforces its own deadlines."""
        if cell in self.node.kills_in_transit:
            self._give_up_on_thread(cell, why)
        elif cell.life.phase < PUBLISHED:
            silence = self._main_node.alarms.after(
                _PING_TIMEOUT, partial(self._give_up_on_thread, cell, why)
            )
            self.node.call_urgently(alarms.cancel, silence)

    def _give_up_on_thread(self, doomed: Cell, why: Cause | None) -> None:
        """Mark the node's actors as stuck, fail their requests, and kill `doomed`.

        This changes cells from outside their own thread, which is allowed only since it is blocked.
        """
        node = self.node
        if doomed.life.phase >= PUBLISHED:
            return
        if node.blocked is None:
            culprit = node.current or doomed
            what = f"{culprit.turn.name}()" if culprit.turn and culprit.in_turn() else "its thread"
            node.blocked = f"{culprit} blocks its thread in {what} ← {why}"
            stack = thread_stack(self._thread.ident)
            log.error("%s is stuck: %s. It is at\n%s", str(culprit), node.blocked, printable(stack))
            node.emit(Stuck(culprit.ref, what, stack))
            culprit.need_cleanup().overdue[self] = what
            cells = list(self._cells)
            for cell in cells:
                if cell is not culprit:
                    cell.need_cleanup().stuck_children.add(culprit)
            for request in self._open_requests(cells):
                request._fail(ActorStuck(f"{request.target} cannot answer: {node.blocked}"))
            for cell in cells:
                exits.set_stuck(cell, True)
            node.post(self._recover, culprit, cells)
        doomed.do(signals.kill, why)
        if doomed.record is not None and doomed.start is None:
            doomed.record.exited(doomed)

    def _open_requests(self, cells: list[Cell]) -> list[Request]:
        found: list[Request | None] = [*delivery.requests_in_transit(self.node)]
        for cell in cells:
            found += [cell.request, *list(cell.pending or ()), *(m[3] for m in cell.backlog())]
        return [request for request in found if request is not None]

    def _recover(self, culprit: Cell, cells: list[Cell]) -> None:
        """Clear the stuck marks, on the node's own thread, which is no longer blocked."""
        self.node.blocked = None
        for cell in cells:
            if cell.cleanup is not None:
                cell.cleanup.overdue.pop(self, None)
                cell.cleanup.stuck_children.discard(culprit)
            if cell.stuck:
                exits.set_stuck(cell, False)
            cell.wake()
