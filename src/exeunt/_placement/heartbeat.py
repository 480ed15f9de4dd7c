"""Detects a placed node that is blocked while one of its actors should be ending."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from math import inf

from exeunt._placement.deadline import Deadline
from exeunt._rules.lifecycle import SETTLED
from exeunt._runtime import Cause, Cell, Node, alarms, seconds

_BETWEEN_PINGS = 0.1


class Heartbeat:
    """Pings a node until the watched actors have settled, and calls `give_up` if it is silent.

    A supervisor's shutdown has no deadline, and a blocked node cannot enforce those of its
    children. So the node may stay silent for as long as the slowest of `actors` is allowed to take
    to stop. Used on the main node.
    """

    def __init__(
        self,
        main_node: Node,
        actors: Iterable[Cell],
        ping: Callable[[], object],
        give_up: Callable[[Cell, Cause], object],
    ) -> None:
        self._main_node = main_node
        self._actors = actors
        self._ping = ping
        self._give_up = give_up
        self._ending: dict[Cell, None] = {}
        self._alarm: alarms.Alarm | None = None  # until the next ping
        self._silence: Deadline | None = None  # until its answer

    def watch(self, cell: Cell) -> None:
        """`cell` has been told to end. Keep pinging until it has settled."""
        self._ending[cell] = None
        if self._alarm is None and self._silence is None:
            self.answered()

    def answered(self) -> None:
        self.end()
        self._alarm = self._main_node.alarms.after(_BETWEEN_PINGS, self._send_ping)

    def end(self) -> None:
        alarms.cancel(self._alarm)
        if self._silence is not None:
            self._silence.cancel()
        self._alarm = self._silence = None

    def _send_ping(self) -> None:
        self._alarm = None
        if self._oldest() is not None:
            patience = max((cell.patience for cell in list(self._actors)), default=0) or inf
            if patience < inf:
                silent = partial(self._silent, patience)
                self._silence = Deadline(self._main_node, patience, silent)
                self._ping()

    def _silent(self, patience: float) -> None:
        self._silence = None
        if cell := self._oldest():
            text = "{} was told to end, but its node was blocked for {}"
            self._give_up(cell, Cause(text, str(cell), seconds(patience)))

    def _oldest(self) -> Cell | None:
        self._ending = {cell: None for cell in self._ending if cell.life.phase is not SETTLED}
        return next(iter(self._ending), None)
