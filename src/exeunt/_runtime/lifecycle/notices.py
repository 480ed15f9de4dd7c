"""What one actor is told about another's end."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, final

from exeunt._rules.reasons import ExitReason
from exeunt._runtime.lifecycle.ref import Ref

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.cell import Cell


@final
class Monitor:
    """One actor's watch on another, from `ctx.monitor`. Each is equal only to itself."""

    __slots__ = ("_flushed", "_target", "_watcher")

    def __init__(self, watcher: Cell, target: Cell) -> None:
        self._watcher = watcher
        self._target = target
        self._flushed = False

    def __repr__(self) -> str:
        return f"<Monitor of {self._target} by {self._watcher}>"


@dataclass(frozen=True, slots=True)
class Exit:
    """A trapped signal or link notice. `source` is `None` if it came from outside any actor."""

    source: Ref[Any] | None
    reason: ExitReason


@dataclass(frozen=True, slots=True)
class Down:
    """The actor that `monitor` watched, `source`, has ended."""

    monitor: Monitor
    source: Ref[Any]
    reason: ExitReason
