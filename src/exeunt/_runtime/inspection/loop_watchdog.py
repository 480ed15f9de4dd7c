"""Detects blocked event loops, and takes *surveys*: what each actor is doing, in any process."""

from __future__ import annotations

import threading
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from exeunt._runtime.base.causes import log
from exeunt._runtime.base.text import coroutine_frames
from exeunt._runtime.inspection.frames import awaited, own_line, stack_of, thread_frames, waiter_of
from exeunt._runtime.lifecycle.events import LoopBlocked
from exeunt._runtime.lifecycle.node import BLOCKED
from exeunt._runtime.lifecycle.root import walk
from exeunt._text import printable

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.cell import Cell
    from exeunt._runtime.lifecycle.node import Node

Key: TypeAlias = tuple[str, int]

_POLL_INTERVAL = 0.025
_REPORT_EVERY = 0.4  # from a worker that is too blocked to hear a request


class Details(NamedTuple):
    """What only an actor's own process knows."""

    mailbox: int = 0
    restarts: int = 0
    turn: str | None = None
    seconds: float | None = None
    placement: str | None = None  # if it has one of its own
    line: str | None = None  # where it is blocking its node's thread
    waiting_on: str | None = None
    stack: str | None = None
    calls: dict[str, int] | None = None  # how many concurrent ones are running, by handler


Survey: TypeAlias = dict[Key, Details]  # an actor with nothing to tell is left out

NOTHING = Details()


class LoopWatchdog:
    """A thread that pings this process's nodes. One is blocked while its ping is unanswered.

    It reads cells without a lock while their threads change them, so any reading may be stale.

    Args:
        report: In a worker, sends a survey to the host. It is called on the watchdog's thread.
    """

    def __init__(self, main_node: Node, report: Callable[[Survey], object] | None = None) -> None:
        self._main_node = main_node
        self._report = report
        self._pinged: dict[Node, float] = {}
        self._suspect: Cell | None = None
        self.announced: Cell | None = None  # reported as blocking the main node, and still is
        self._suspected_at = self._reported = 0.0
        self._asked: tuple[float, Key | None] | None = None
        self._wake = threading.Event()
        self._closed = False
        self._thread = threading.Thread(
            target=self._watch, name="exeunt loop watchdog", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join(1)

    def ask(self, patience: float, chosen: Key | None) -> None:
        """In a worker: have the watchdog's thread take a survey and report it."""
        self._asked = patience, chosen
        self._wake.set()

    def survey(self, patience: float, chosen: Key | None = None) -> Survey:
        """The details of the actors here and in workers, with the stack of `chosen`.

        It blocks for up to `patience` seconds. A worker that takes longer is left out.
        """
        main_node, began = self._main_node, monotonic()
        workers = list(main_node.workers)
        for worker in workers:
            main_node.post(worker.request_survey, 0.6 * patience, chosen)
        blockers = {node.blocker() for node in self._nodes() if self._blocked_for(node)}
        found: Survey = {}
        for cell, _ in walk(main_node.cells_at_top()):
            notable = (
                cell.busy
                or cell.calls
                or cell.backlog_size()
                or (cell.record and cell.record.restarts)
            )
            if notable or cell.settings.placement or cell in blockers or cell.key == chosen:
                details = self._details(cell, cell in blockers, cell.key == chosen)
                if details != NOTHING:
                    found[cell.key] = details
        for worker in workers:
            while worker.surveyed_at < began and monotonic() < began + patience:
                if (
                    self._closed
                    or worker not in main_node.workers
                    or self._blocked_for(main_node) > BLOCKED
                ):
                    break
                threading.Event().wait(0.005)
            if worker.surveyed_at > began - 2 * _REPORT_EVERY:
                for key, remote in worker.survey.items():
                    local, details = found.get(key, NOTHING), Details(*remote)
                    found[key] = details._replace(
                        restarts=local.restarts or details.restarts,
                        placement=local.placement or details.placement,
                    )
        return found

    def _details(self, cell: Cell, blocks: bool, chosen: bool) -> Details:
        node, runner, turn = cell.node, cell.runner, cell.turn
        running = runner.coroutine if runner is not None else None
        since = runner.since if runner is not None and running is not None else None
        name = turn.name if turn is not None and cell.in_turn() else "a job" if blocks else None
        seconds = self._blocked_for(node) if since is None else node.loop.time() - since
        placement, calls = cell.settings.placement, cell.calls
        details = Details(
            cell.waiting_count(),
            cell.record.restarts if cell.record is not None else 0,
            name,
            None if name is None else round(seconds, 3),
            type(placement).__name__.removeprefix("On").lower() if placement else None,
            calls=dict(cell.running_calls()) or None,
        )
        if blocks or (chosen and node.current is cell):
            frames = list(thread_frames(node.thread))
            stack, line = stack_of(frames[::-1]), own_line(frames)
            return details._replace(line=line, waiting_on=awaited(frames), stack=stack)
        work = (running, runner.awaited) if runner is not None and running is not None else None
        if chosen and work is None and calls is not None and (oldest := calls.oldest()):
            work = oldest[0], waiter_of(oldest[1])
        if chosen and work is not None:
            paused = calls and calls.paused_generator()
            frames = list(coroutine_frames(paused or work[0]))
            waiting_on = "its stream's reader" if paused else awaited(frames, work[1])
            return details._replace(waiting_on=waiting_on, stack=stack_of(frames))
        if chosen and cell.cleanup is not None:
            for task in cell.cleanup.tasks()[:1]:
                if any(getattr(job, "task", None) is task for job in list(cell.cleanup.at_exit)):
                    frames = list(coroutine_frames(task.get_coro()))
                    waiting_on = awaited(frames, waiter_of(task))
                    return details._replace(waiting_on=waiting_on, stack=stack_of(frames))
        return details

    def _watch(self) -> None:
        while not self._closed:
            try:
                self._poll()
            except Exception:  # what it reads may change under it
                log.debug("The lookout has missed a look", exc_info=True)
            self._wake.wait(_POLL_INTERVAL)
            self._wake.clear()

    def _poll(self) -> None:
        main_node = self._main_node
        for node in self._nodes():
            if node not in self._pinged and (node is main_node or node.current is not None):
                self._pinged[node] = monotonic()
                node.post(self._pinged.pop, node, None)
        blocked = self._blocked_for(main_node) > BLOCKED
        asked, self._asked = self._asked, None
        if self._report is None:
            self._follow_blocker()
        elif asked or (blocked and monotonic() > self._reported + _REPORT_EVERY):
            self._report(self.survey(*asked or (0,)))
            self._reported = monotonic()

    def _follow_blocker(self) -> None:
        """Report an actor that has blocked the main node for too long.

        Many short turns can delay a ping too, so the same actor must be found there throughout.
        """
        main_node = self._main_node
        cell = main_node.blocker() if self._blocked_for(main_node) else None
        if cell is not self._suspect:
            self._suspect, self._suspected_at, self.announced = cell, monotonic(), None
        elapsed = monotonic() - self._suspected_at + _POLL_INTERVAL
        if cell is not None and cell is not self.announced and elapsed > BLOCKED:
            self.announced, details = cell, self._details(cell, True, False)
            main_node.emit(LoopBlocked(cell.ref, details.turn or "", elapsed, details.line))
            log.warning(
                "%s is keeping the event loop, at %s. Move blocking work to ctx.run_in_thread().",
                *(printable(str(cell)), printable(details.line or "")),
            )

    def _nodes(self) -> list[Node]:
        return [self._main_node, *list(self._main_node.threads)]

    def _blocked_for(self, node: Node) -> float:
        elapsed = monotonic() - self._pinged.get(node, float("inf"))
        return elapsed if elapsed > _POLL_INTERVAL else 0.0
