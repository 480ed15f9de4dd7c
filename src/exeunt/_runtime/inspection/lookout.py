"""Watches one process's nodes from a thread, and gathers what its workers say of theirs."""

from __future__ import annotations

import linecache
import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from itertools import dropwhile
from time import monotonic
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from exeunt._runtime.causes import log
from exeunt._runtime.events import LoopBlocked
from exeunt._runtime.reply import Reply
from exeunt._runtime.root import walk
from exeunt._runtime.scheduler import BLOCKED
from exeunt._runtime.text import coroutine_frames, printable

if TYPE_CHECKING:
    from exeunt._runtime.cell import Cell
    from exeunt._runtime.node import Node

Key: TypeAlias = tuple[str, int]

_LOOK_EVERY = 0.025
_REPORT_EVERY = 0.4  # from a worker that is too blocked to hear a request
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Details(NamedTuple):
    """What only an actor's own process knows."""

    mailbox: int = 0
    restarts: int = 0
    turn: str | None = None
    seconds: float | None = None
    placement: str | None = None  # if it has one of its own
    line: str | None = None  # at which it keeps its node's thread
    waiting_on: str | None = None
    stack: str | None = None


Survey: TypeAlias = dict[Key, Details]  # an actor with nothing to tell is left out

NOTHING = Details()


class Lookout:
    """A node is blocked for as long as it leaves a ping unanswered.

    Args:
        report: In a worker, sends a survey to the host. It is called on the lookout's thread.
    """

    def __init__(self, hub: Node, report: Callable[[Survey], object] | None = None) -> None:
        self._hub = hub
        self._report = report
        self._pinged: dict[Node, float] = {}
        self._announced = self._reported = 0.0
        self._asked: tuple[float, Key | None] | None = None
        self._wake = threading.Event()
        self._over = False
        self._thread = threading.Thread(target=self._watch, name="exeunt lookout", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._over = True
        self._wake.set()
        self._thread.join(1)

    def ask(self, patience: float, chosen: Key | None) -> None:
        """The host wants a report."""
        self._asked = patience, chosen
        self._wake.set()

    def survey(self, patience: float, chosen: Key | None = None) -> Survey:
        """With the stack of `chosen`. A worker that takes over `patience` is left out."""
        hub, began = self._hub, monotonic()
        outposts = list(hub.outposts)
        for outpost in outposts:
            hub.post(outpost.request_survey, 0.6 * patience, chosen)
        blockers = {node.blocker() for node in self._nodes() if self._held_for(node)}
        found: Survey = {}
        for cell, _ in walk(hub.cells_at_top()):
            notable = cell.busy or cell.backlog_size() or (cell.ward and cell.ward.restarts)
            if notable or cell.settings.placement or cell in blockers or cell.key == chosen:
                details = self._details(cell, cell in blockers, cell.key == chosen)
                if details != NOTHING:
                    found[cell.key] = details
        for outpost in outposts:
            while outpost.surveyed_at < began and monotonic() < began + patience:
                if self._over or outpost not in hub.outposts or self._held_for(hub) > BLOCKED:
                    break
                threading.Event().wait(0.005)
            if outpost.surveyed_at > began - 2 * _REPORT_EVERY:
                for key, far in outpost.survey.items():
                    near, details = found.get(key, NOTHING), Details(*far)
                    found[key] = details._replace(
                        restarts=near.restarts or details.restarts,
                        placement=near.placement or details.placement,
                    )
        return found

    def _details(self, cell: Cell, blocks: bool, chosen: bool) -> Details:
        node, runner, turn = cell.node, cell.runner, cell.turn
        running = runner.turn if runner is not None else None
        since = runner.since if runner is not None and running is not None else None
        name = turn.name if turn is not None and cell.in_turn() else "a job" if blocks else None
        seconds = self._held_for(node) if since is None else node.loop.time() - since
        placement = cell.settings.placement
        details = Details(
            cell.backlog_size(),
            cell.ward.restarts if cell.ward is not None else 0,
            name,
            None if name is None else round(seconds, 3),
            type(placement).__name__.removeprefix("On").lower() if placement else None,
        )
        if blocks or (chosen and node.scheduler.current is cell):
            frames = list(_thread_frames(node))
            stack, line = _stack(frames[::-1]), _own_line(frames)
            return details._replace(line=line, waiting_on=_awaited(frames), stack=stack)
        if chosen and running is not None:
            frames = list(coroutine_frames(running))
            return details._replace(waiting_on=_awaited(frames), stack=_stack(frames))
        return details

    def _watch(self) -> None:
        while not self._over:
            try:
                self._look()
            except Exception:  # what it reads may change under it
                log.debug("The lookout has missed a look", exc_info=True)
            self._wake.wait(_LOOK_EVERY)
            self._wake.clear()

    def _look(self) -> None:
        hub = self._hub
        for node in self._nodes():
            if node not in self._pinged and (node is hub or node.scheduler.current is not None):
                self._pinged[node] = monotonic()
                node.post(self._pinged.pop, node, None)
        blocked = self._held_for(hub) > BLOCKED
        asked, self._asked = self._asked, None
        if self._report is None:
            if blocked and self._announced != (since := self._pinged.get(hub, 0.0)):
                self._announced = since
                self._announce()
        elif asked or (blocked and monotonic() > self._reported + _REPORT_EVERY):
            self._report(self.survey(*asked or (0,)))
            self._reported = monotonic()

    def _announce(self) -> None:
        hub = self._hub
        if (cell := hub.blocker()) is not None:
            details, held = self._details(cell, True, False), self._held_for(hub)
            hub.emit(LoopBlocked(cell.ref, details.turn or "", held, details.line))
            log.warning(
                "%s is keeping the event loop, at %s. Move blocking work to ctx.run_in_thread().",
                *(printable(str(cell)), printable(details.line or "")),
            )

    def _nodes(self) -> list[Node]:
        return [self._hub, *list(self._hub.threads)]

    def _held_for(self, node: Node) -> float:
        held = monotonic() - self._pinged.get(node, float("inf"))
        return held if held > _LOOK_EVERY else 0.0


def _thread_frames(node: Node) -> Iterator[FrameType]:
    """Innermost first."""
    frame = sys._current_frames().get(node.thread)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _stack(frames: list[FrameType]) -> str:
    """From the actor's own code inward, with short paths, since it must fit a pane."""
    lines = []
    for frame in dropwhile(lambda frame: not _is_own(frame), frames):
        code, number = frame.f_code, frame.f_lineno
        if not str(frame.f_globals.get("__name__")).startswith("exeunt."):
            path = os.sep.join(code.co_filename.split(os.sep)[-2:])
            source = linecache.getline(code.co_filename, number).strip()
            lines.append(f"{path}:{number} in {code.co_name}\n    {source}")
    return "\n".join(lines)


def _is_own(frame: FrameType) -> bool:
    """Neither Exeunt's nor the standard library's."""
    path, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
    if path == "<string>" and module == "__main__":  # a worker's boot, or `python -c`
        return frame.f_code.co_name != "<module>"
    standard = path.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages" not in path
    return not (standard or module.startswith("exeunt."))


def _own_line(frames: list[FrameType]) -> str | None:
    own = (f"{frame.f_code.co_filename}:{frame.f_lineno}" for frame in frames if _is_own(frame))
    return next(own, None)


def _awaited(frames: list[FrameType]) -> str | None:
    for frame in frames:
        if frame.f_code in (Reply._wait.__code__, Reply._block.__code__):
            return str(frame.f_locals["self"]._subject())
    return None
