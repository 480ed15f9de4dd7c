"""Deadlines for code on a placed node, which its warden keeps from outside.

Code that blocks the node's loop also stops the node's own alarms. So before code with a time limit
runs, the warden is given a *lease*, and gives up on the node if that is not ended in time.

A cell has at most one lease. Until the death point it belongs to the cell's turn, and ends with
that turn or at the death point, whichever comes first. Afterwards it belongs to one piece of
cleanup that does not suspend, whose caller ends it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from exeunt._runtime.base.causes import Cause
    from exeunt._runtime.lifecycle.cell import Cell


def begin(cell: Cell, timeout: float, why: Cause) -> None:
    """The code that runs next has `timeout` seconds, and then the grace. It replaces any lease."""
    if cell.node.watchdog is not None:
        cell.leased = True
        cell.node.watchdog.lease(cell, timeout, why)


def end(cell: Cell) -> None:
    if cell.leased and cell.node.watchdog is not None:
        cell.leased = False
        cell.node.watchdog.end_lease(cell)
