"""The answers to `exeunt tree`, `top` and `why`. Each is JSON, and none changes anything."""

from __future__ import annotations

import heapq
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from exeunt._runtime.inspection.loop_watchdog import NOTHING, Details, LoopWatchdog, Survey
from exeunt._runtime.lifecycle import explanations
from exeunt._runtime.lifecycle.events import ActorExited, Event
from exeunt._runtime.lifecycle.root import walk

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.cell import Cell
    from exeunt._runtime.lifecycle.node import Node

HISTORY = 1000
MOST_ROWS = 1000
_RECENT = 20
_SURVEY_TIMEOUT = 0.7


class _Row(NamedTuple):
    cell: Cell
    depth: int
    placement: str
    details: Details


_ORDERS: dict[str, Callable[[_Row], Any]] = {
    "actor": lambda row: str(row.cell),
    "state": lambda row: (not row.cell.stuck, _state(row.cell) == "running", row.cell.life.phase),
    "placement": lambda row: row.placement,
    "mailbox": lambda row: -row.details.mailbox,
    "restarts": lambda row: -row.details.restarts,
    "seconds": lambda row: 1 if row.details.seconds is None else -row.details.seconds,
}


class Answers:
    """Answers requests on the inspection server's thread, and keeps a history of exits for them."""

    def __init__(self, main_node: Node, loop_watchdog: LoopWatchdog) -> None:
        self._main_node = main_node
        self._loop_watchdog = loop_watchdog
        # Three histories, so that a flood of clean exits cannot push a crash or a name out.
        self._recent: deque[tuple[float, Cell]] = deque(maxlen=HISTORY)
        self._abnormal: deque[tuple[float, Cell]] = deque(maxlen=HISTORY)
        self._named: OrderedDict[str, tuple[float, Cell]] = OrderedDict()

    def note(self, event: Event) -> None:
        if isinstance(event, ActorExited):
            entry = time.time(), event.ref._target
            (self._abnormal if event.reason.is_abnormal else self._recent).append(entry)
            if (name := entry[1].settings.name) is not None:
                self._named[name] = entry
                self._named.move_to_end(name)
                if len(self._named) > HISTORY:
                    self._named.popitem(last=False)

    def to(self, request: dict[str, Any]) -> dict[str, Any]:
        match request:
            case {"ask": "tree"}:
                return {"actors": [_as_json(row) for row in self._rows(self._survey())]}
            case {"ask": "top", "sort": str(sort), "limit": int(limit)} if sort in _ORDERS:
                limit = max(0, min(limit, MOST_ROWS))
                return self._top(sort, limit, str(request.get("match", "")), request.get("chosen"))
            case {"ask": "why", "name": str(name)}:
                return self._why(name)
        return {"error": "That is no request. Ask for 'tree', 'top' or 'why'."}

    def _top(self, sort: str, limit: int, match: str, chosen: object) -> dict[str, Any]:
        """The first `limit` rows. They are sorted here, so that only a screenful is sent."""
        origin, _, number = str(chosen).rpartition("/")
        key = (origin, int(number)) if number.isdecimal() else None
        rows = list(self._rows(self._loop_watchdog.survey(_SURVEY_TIMEOUT, key)))
        states = Counter(_state(row.cell) for row in rows)
        selected = [row for row in rows if row.cell.key == key] if key else []
        if match := match.lower():
            rows = [row for row in rows if match in str(row.cell).lower()]
        exits = sorted(
            [*list(self._recent)[-_RECENT:], *list(self._abnormal)[-_RECENT:]], key=_when
        )
        return {
            "states": states,
            "actors": [_as_json(row) for row in heapq.nsmallest(limit, rows, _ORDERS[sort])],
            "chosen": _as_json(selected[0]) if selected else None,
            "exits": [_exit(*entry) | {"traceback": None} for entry in exits[-_RECENT:]],
        }

    def _why(self, name: str) -> dict[str, Any]:
        entries = [*list(self._named.values()), *list(self._abnormal), *list(self._recent)]
        found = [entry for entry in entries if _is_called(entry[1], name)]
        alive = any(
            _is_called(c, name) and not c.dead for c, _ in walk(self._main_node.root.children)
        )
        return {"exit": _exit(*max(found, key=_when)) if found else None, "alive": alive}

    def _survey(self) -> Survey:
        return self._loop_watchdog.survey(_SURVEY_TIMEOUT)

    def _rows(self, survey: Survey) -> Iterator[_Row]:
        placements = ["main"]  # by depth
        for cell, depth in walk(self._main_node.root.children):
            details = survey.get((cell.origin, cell.number), NOTHING)
            placements[depth + 1 :] = [details.placement or placements[depth]]
            yield _Row(cell, depth, placements[-1], details)


def _when(entry: tuple[float, Cell]) -> float:
    return entry[0]


def _is_called(cell: Cell, name: str) -> bool:
    return name in (cell.settings.name, cell.table.cls.__name__, str(cell))


def _state(cell: Cell) -> str:
    return "stuck" if cell.stuck else cell.life.phase.name.lower()


def _as_json(row: _Row) -> dict[str, Any]:
    cell = row.cell
    identity = {
        "id": f"{cell.origin}/{cell.number}",
        "actor": str(cell),
        "name": cell.settings.name,
    }
    place = {"depth": row.depth, "state": _state(cell), "placement": row.placement}
    return identity | row.details._asdict() | place


def _exit(when: float, cell: Cell) -> dict[str, Any]:
    return {
        "actor": str(cell),
        "time": when,
        "reason": type(cell.life.reason).__name__,
        "why": explanations.explain(cell),
        "traceback": cell.cause and cell.cause.traceback(),
    }
