"""An actor's way into the system: its parent, its name and its deadline."""

from __future__ import annotations

from threading import get_ident
from typing import TYPE_CHECKING, Any

from exeunt._rules import lifecycle
from exeunt._rules.lifecycle import STARTING
from exeunt._runtime.base.causes import Cause
from exeunt._runtime.lifecycle import exits, links, signals, turns
from exeunt._runtime.lifecycle.cell import Cell, ChildRecord
from exeunt._runtime.lifecycle.spec import Spec, check_spec
from exeunt._runtime.lifecycle.waits import StartReply

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.node import Node


class _Unplaced(Cell):
    """An actor that could not be given a node, as when there is no thread or descriptor to be had.

    It fails its start like any other, so its spawner gets `StartError` and no one else is harmed.
    """

    __slots__ = ("error",)

    error: Exception

    def begin(self) -> None:
        signals.crash(self, self.error, "its placement")


def spawn(
    node: Node, spec: Spec[Any], parent: Cell | None, record: ChildRecord | None = None
) -> StartReply:
    """Start an actor under `parent`, or under the system. Only the latter is safe on any thread."""
    if type(spec) is not Spec:
        check_spec(spec)
    try:
        if (placement := spec._settings.placement) is None:
            cell: Cell = spec._table.cls._exeunt_cell(node, spec, parent, record)
        else:
            cell = placement._place(node.main_node, spec, parent, record)
    except Exception as error:
        cell = _Unplaced(node, spec, parent, record)
        cell.error = error
    if cell.node.watchdog is not None:
        cell.node.watchdog.joined(cell)
    start = cell.start
    assert start is not None
    if node.thread == get_ident():
        enter(cell)
    else:
        node.post(enter, cell)
    return start


def enter(cell: Cell) -> None:
    """Join the parent, on the parent's node, and ask for the name."""
    main_node, parent = cell.node.main_node, cell.parent
    if parent is None:
        main_node.root.children[cell] = None
        if main_node.root.closing:
            cell.node.call(refuse, cell, main_node.root.refusal())
            return
    else:
        if parent.children is None:
            parent.children = {}
        parent.children[cell] = None
        parent.need_edges().link(cell)
    if main_node.uplink is not None:
        main_node.call(main_node.uplink.born, cell)
    if cell.start is not None and cell.start.awaiting_name:
        main_node.call(main_node.names.claim, cell)
        cell.node.call(_await_name, cell)
    elif cell.node.thread == get_ident():
        cell.begin()
    else:
        cell.node.post(cell.begin)


def grant(cell: Cell) -> None:
    """It has got its name."""
    if cell.start is not None:
        cell.start.awaiting_name = False
    if cell.life.phase is STARTING:
        cell.begin()


def refuse(cell: Cell, error: Exception) -> None:
    """The spawn fails before there is an actor, so no one else hears of it."""
    start = cell.start
    if cell.life.phase is not STARTING or start is None:
        return
    if cell.parent is not None:
        cell.parent.node.call(links.drop_link, cell.parent, cell)
    signals.spare(cell)
    cell.cause, cell.start, cell.edges = Cause("was refused its start"), None, None
    cell.set_life(lifecycle.refuse(cell.life))
    exits.proceed(cell)
    start._fail(error)


def _await_name(cell: Cell) -> None:
    if cell.start is not None and cell.start.awaiting_name and not cell.dead:
        turns.start_clock(cell)
