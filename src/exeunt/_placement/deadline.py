"""A time limit on another node, which does not count the delays that this node causes."""

from __future__ import annotations

from collections.abc import Callable

from exeunt._runtime import Node, alarms

_STEPS = 5
_MOST_EXCUSED = 30.0  # seconds. Without a cap, a node that keeps sending might never time out.


class Deadline:
    """Calls `expired` on the main node, once the other node has had `seconds` in which to act.

    A blocked main node neither sends nor reads, so the time is counted in five steps. However long
    the main node is blocked, that uses up only one of them.

    Args:
        waited: Returns the total seconds that the other node has spent waiting for this one. Up to
            `_MOST_EXCUSED` of them are not counted.
    """

    __slots__ = (
        "_alarm",
        "_expired",
        "_left",
        "_main_node",
        "_most_waited",
        "_step",
        "_waited",
        "_waited_before",
    )

    def __init__(
        self,
        main_node: Node,
        seconds: float,
        expired: Callable[[], object],
        waited: Callable[[], float] = float,
    ) -> None:
        self._main_node = main_node
        self._step = seconds / _STEPS
        self._left = float(_STEPS)
        self._expired = expired
        self._waited = waited
        self._waited_before = waited()
        self._most_waited = self._waited_before + _MOST_EXCUSED
        self._alarm = main_node.alarms.after(self._step, self._count)

    def cancel(self) -> None:
        """Safe on any thread."""
        self._expired = tuple
        alarms.cancel(self._alarm)

    def _count(self) -> None:
        before, self._waited_before = self._waited_before, min(self._waited(), self._most_waited)
        self._left -= max(0, 1 - (self._waited_before - before) / self._step)
        if self._left > 0:
            self._alarm = self._main_node.alarms.after(self._step, self._count)
        else:
            self._expired()
