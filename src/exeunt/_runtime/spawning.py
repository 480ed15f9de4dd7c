"""An actor's way into the system: its parent, its name and its deadline."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from exeunt._runtime import signals
from exeunt._runtime.causes import Cause
from exeunt._runtime.cell import Cell, Ward
from exeunt._runtime.errors import NameTaken
from exeunt._runtime.spec import Spec, check_spec
from exeunt._runtime.text import seconds
from exeunt._runtime.waits import Start

if TYPE_CHECKING:
    from exeunt._runtime.node import Node


def spawn(node: Node, spec: Spec[Any], parent: Cell | None, ward: Ward | None = None) -> Start:
    """Start an actor under `parent`, or under the system. Only the latter is safe on any thread."""
    if type(spec) is not Spec:
        check_spec(spec)
    start: Start = spec._kind.cls._exeunt_cell(node, spec, parent, ward).start
    node.call(_enter, start)
    return start


def start_clock(cell: Cell) -> None:
    """Begin the `start_timeout`. A start that never waits needs no alarm."""
    start, timeout = cell.start, cell.settings.start_timeout
    if start is not None and start.alarm is None and timeout is not None:
        start.alarm = cell.node.alarms.after(timeout, partial(_time_out, cell, timeout))


def _enter(start: Start) -> None:
    cell = start.cell
    node, parent, name = cell.node, cell.parent, cell.settings.name
    if parent is None and node.root.closing:
        start._fail(node.root.refusal())
        return
    if name is not None:
        if holder := node.names.claim(name, cell):
            message = f"{holder} has the name {name!r}. Use that actor, or choose another name."
            start._fail(NameTaken(message, ref=holder.ref))
            return
        if node.names.must_wait(cell):
            start_clock(cell)
    if parent is None:
        node.root.children[cell] = None
    else:
        if parent.children is None:
            parent.children = {}
        parent.children[cell] = None
        parent.need_edges().link(cell)
    cell.wake()


def _time_out(cell: Cell, timeout: float) -> None:
    what = "the wait for its name" if cell.node.names.must_wait(cell) else "on_start()"
    signals.kill(cell, Cause("{} outlasted its start_timeout of {}", what, seconds(timeout)))
