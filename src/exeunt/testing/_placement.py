"""The option that puts an actor on a simulated node."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, final

from exeunt import Spec
from exeunt._placement.limits import MAX_MESSAGE_SIZE, packer
from exeunt._runtime import Cell, ChildRecord, Node, Packer, Placement
from exeunt.testing._scheduler import scheduler_of


@final
@dataclass(frozen=True, slots=True)
class OnSimulatedNode(Placement):
    """Stands in for `OnProcess` or `OnRay` in a simulation, where the seed delays its messages.

    Messages are pickled, but the node shares the test's thread and clock, so it must not block.
    """

    def _place(
        self, main_node: Node, spec: Spec[Any], parent: Cell | None, record: ChildRecord | None
    ) -> Cell:
        # Not at the top, since they load cloudpickle and `import exeunt.testing` must not.
        from exeunt._placement.remote.downlink import place
        from exeunt.testing._nodes import SimulatedWorker

        start = partial(SimulatedWorker, scheduler_of(main_node.loop, "OnSimulatedNode()"))
        return place(main_node, spec, parent, record, MAX_MESSAGE_SIZE, start)

    def _packer(self) -> Packer:
        return packer(MAX_MESSAGE_SIZE)
