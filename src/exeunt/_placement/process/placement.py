"""The option that puts an actor in a process of its own."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import Any, final

from exeunt._placement.limits import MAX_MESSAGE_SIZE, check_message_size, packer
from exeunt._runtime import Cell, ChildRecord, Node, Packer, Placement, Spec, require_posix


@final
@dataclass(frozen=True, slots=True, kw_only=True)
class OnProcess(Placement):
    """Runs an actor, with its children, in a fresh interpreter. A kill always works there.

    Args:
        max_message_size: The most bytes that a message or a result may take when pickled.
    """

    max_message_size: int = MAX_MESSAGE_SIZE

    def __post_init__(self) -> None:
        require_posix("OnProcess")
        check_message_size(self.max_message_size)
        # Import now, usually before the loop runs, so that the first spawn does not block it.
        importlib.import_module("exeunt._placement.remote.downlink")
        importlib.import_module("exeunt._placement.process.worker")

    def _place(
        self, main_node: Node, spec: Spec[Any], parent: Cell | None, record: ChildRecord | None
    ) -> Cell:
        # Not at the top, since they load cloudpickle and `import exeunt` must not.
        from exeunt._placement.process.worker import WorkerProcess
        from exeunt._placement.remote.downlink import place

        return place(main_node, spec, parent, record, self.max_message_size, WorkerProcess)

    def _packer(self) -> Packer:
        return packer(self.max_message_size)
