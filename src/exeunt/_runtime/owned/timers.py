"""Messages that an actor sends to its later self."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, final

from exeunt._rules.lifecycle import EXITING
from exeunt._runtime.base import alarms
from exeunt._runtime.base.interrupts import calls_actor_code
from exeunt._runtime.calls import own_turn
from exeunt._runtime.kernel import Handler

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.cell import Cell


@final
class Timer:
    """From `ctx.tell_after` and `ctx.tell_every`. It is cancelled when its actor exits."""

    __slots__ = ("_alarm", "_call", "_cell", "_due", "_handler", "_interval")

    def __init__(
        self,
        cell: Cell,
        delay: float,
        method: Handler,
        call: Callable[[], object],
        *,
        repeat: bool,
    ) -> None:
        self._cell = cell
        self._call: Callable[[], object] | None = None
        self._alarm: alarms.Alarm | None = None
        self._interval = delay if repeat else None
        self._due = cell.node.loop.time() + delay
        handler = own_turn(method, method.mode, Timer._tick)
        self._handler = (handler.repeating if repeat else handler.carrying)(cell.node.propagate)
        if cell.life.phase < EXITING:
            self._call = call
            self._alarm = cell.node.alarms.after(delay, self._fire)
            cell.need_cleanup().at_exit[self] = self.cancel

    def cancel(self) -> None:
        """After this, the timer's message is never handled, even if it is already queued."""
        self._call = None
        alarms.cancel(self._alarm)
        if (cleanup := self._cell.cleanup) is not None:
            cleanup.at_exit.pop(self, None)

    def _fire(self) -> None:
        self._cell.enqueue((self._handler, (self,), None, None))

    @calls_actor_code
    def _tick(self) -> object:
        call, interval = self._call, self._interval
        if call is None:
            return None
        if interval is None:
            self.cancel()
        else:
            # Set only now, so that ticks cannot pile up. Those that were missed are skipped.
            node = self._cell.node
            now = node.loop.time()
            self._due += interval * (1 + max(0, (now - self._due) // interval))
            self._alarm = node.alarms.after(self._due - now, self._fire)
        return call()
