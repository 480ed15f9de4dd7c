"""The tree of actors at one moment."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from exeunt._runtime.lifecycle.ref import Ref
from exeunt._runtime.lifecycle.root import walk

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.cell import Cell

_DEEPEST_INDENT = 40


@dataclass(frozen=True, slots=True)
class ActorInfo:
    """One actor in a snapshot.

    `state` is its phase (`"starting"`, `"running"`, `"exiting"`, `"stopping"`, `"releasing"` or
    `"published"`), or `"stuck"`. `turn` names the handler or hook that is running.
    """

    ref: Ref[Any]
    name: str | None
    parent: Ref[Any] | None
    depth: int
    state: str
    mailbox: int
    turn: str | None
    restarts: int

    def __str__(self) -> str:
        details = [self.state]
        if self.turn:
            details.append(f"in {self.turn}()")
        if self.mailbox:
            details.append(f"{self.mailbox} queued")
        if self.restarts:
            details.append(f"{self.restarts} restart{'s' * (self.restarts > 1)}")
        return f"{'  ' * min(self.depth, _DEEPEST_INDENT)}{self.ref}  {', '.join(details)}"


class Snapshot(tuple[ActorInfo, ...]):
    """Every actor that has not settled, each before its children. It prints as a tree."""

    __slots__ = ()

    def __str__(self) -> str:
        return "\n".join(map(str, self))


def take(roots: Iterable[Cell]) -> Snapshot:
    return Snapshot(_describe(cell, depth) for cell, depth in walk(roots))


def _describe(cell: Cell, depth: int) -> ActorInfo:
    parent, turn, record = cell.parent, cell.turn, cell.record
    return ActorInfo(
        ref=cell.ref,
        name=cell.settings.name,
        parent=parent.ref if parent and depth else None,
        depth=depth,
        state="stuck" if cell.stuck else cell.life.phase.name.lower(),
        mailbox=cell.waiting_count(),
        turn=turn.name if turn and cell.in_turn() else None,
        restarts=record.restarts if record else 0,
    )
