"""What a placement must do. The runtime imports none.

The nodes of one process share cells, and its main node keeps the process's names, subscribers and
channels. An actor in another process is a cell too: a proxy on the main node.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from exeunt._runtime.base.causes import Cause
    from exeunt._runtime.lifecycle.cell import Cell, ChildRecord
    from exeunt._runtime.lifecycle.node import Node
    from exeunt._runtime.lifecycle.spec import Spec
    from exeunt._runtime.messaging.delivery import Packer


class Placement(ABC):
    """Where an actor runs: the base of `OnThread`, `OnProcess` and `OnRay`."""

    __slots__ = ()

    @abstractmethod
    def _place(
        self, main_node: Node, spec: Spec[Any], parent: Cell | None, record: ChildRecord | None
    ) -> Cell:
        """Make the cell, not yet entered, that is or stands for the actor. On any thread."""

    def _packer(self) -> Packer | None:
        """What readies a message for the trip, and raises if it cannot make it."""
        return None


class Watchdog(Protocol):
    """Keeps a placed node's deadlines from outside it, where a blocked loop cannot stop them."""

    def joined(self, cell: Cell) -> None:
        """A cell has been made on the node."""

    def lease(self, cell: Cell, timeout: float, why: Cause) -> None:
        """Code is about to run that has this long, and then the grace, to end. See `leases`."""

    def end_lease(self, cell: Cell) -> None: ...

    def kill_sent(self, cell: Cell, why: Cause | None) -> None:
        """Another thread has posted a kill."""

    def expect_end(self, cell: Cell) -> None:
        """Give up on the node if it goes silent before `cell` has settled. On any thread."""

    def lets_settle(self, cell: Cell) -> bool:
        """Whether `cell` may settle now. If not, this settles it once the node is gone."""


class WorkerHandle(Protocol):
    """A worker process, as an inspector sees it."""

    survey: dict[tuple[str, int], Any]
    surveyed_at: float

    def request_survey(self, patience: float, chosen: tuple[str, int] | None) -> None: ...


class Uplink(Protocol):
    """A worker process's way to the process that started it. Called on the main node."""

    tops: list[Cell]  # the actor that the process was started for, once there is one

    def send(self, *frame: object) -> None: ...

    def born(self, cell: Cell) -> None:
        """An actor has been spawned here, so the host must make a proxy for it."""

    def adopted(self, cell: Cell) -> None:
        """An actor here has outlived its parent, and passed to the system."""
