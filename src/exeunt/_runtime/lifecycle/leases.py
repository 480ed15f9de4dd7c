"""Deadlines for code on a placed node, which its watchdog keeps from outside.

Code that blocks the node's loop also stops the node's own alarms. So before code with a time limit
runs, the watchdog is given a *lease*, and gives up on the node if that is not ended in time.

A cell has at most one lease, and only this module begins or ends one. Until the death point it
belongs to the cell's turn, and ends with that turn or at the death point, whichever comes first.
Otherwise it belongs to one `with` block, around a piece of cleanup that does not suspend.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from exeunt._runtime.base.causes import Cause
    from exeunt._runtime.lifecycle.cell import Cell
    from exeunt._runtime.lifecycle.placement import Watchdog


class Leases:
    """The open leases of one placed node. Used on that node's thread."""

    __slots__ = ("_leased", "_watchdog")

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._leased: set[Cell] = set()

    def begin_turn(self, cell: Cell, timeout: float, why: Cause) -> None:
        """The turn has `timeout` seconds from now, and then the grace. It replaces any lease."""
        self._leased.add(cell)
        self._watchdog.lease(cell, timeout, why)

    def end_turn(self, cell: Cell) -> None:
        if cell in self._leased:
            self._leased.remove(cell)
            self._watchdog.end_lease(cell)


@contextmanager
def for_cleanup(cell: Cell, why: Cause, timeout: float = 0) -> Iterator[None]:
    """On a placed node the block has `timeout` and a grace, unless the turn has a lease already."""
    leases = cell.node.leases
    if leases is None or cell in leases._leased:
        yield
        return
    leases.begin_turn(cell, timeout, why)
    try:
        yield
    finally:
        leases.end_turn(cell)
