"""The option that puts an actor in a process of its own."""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, final

from exeunt._placement.limits import MAX_MESSAGE_SIZE, check_message_size, packer
from exeunt._rules.checks import check_count
from exeunt._runtime import Cell, ChildRecord, Node, Packer, Placement, Spec, require_posix

_LEAST_MEMORY = 32 * 2**20  # in which an interpreter can start


@final
@dataclass(frozen=True, slots=True, kw_only=True)
class OnProcess(Placement):
    """Runs an actor, with its children, in a fresh interpreter. A kill always works there.

    Args:
        max_message_size: The most bytes that a message or a result may take when pickled.
        env: Variables that are laid over the host's. `None` removes one.
        cwd: Its working folder.
        memory_limit: The most bytes that it may allocate. Past that it gets `MemoryError`.
    """

    max_message_size: int = MAX_MESSAGE_SIZE
    env: Mapping[str, str | None] | None = field(default=None, hash=False, repr=False)
    cwd: str | os.PathLike[str] | None = None
    memory_limit: int | None = None

    def __post_init__(self) -> None:
        require_posix("OnProcess")
        check_message_size(self.max_message_size)
        check_count("memory_limit", self.memory_limit, least=_LEAST_MEMORY, none=True)
        if self.env is not None:
            object.__setattr__(self, "env", _checked_env(self.env))
        if self.cwd is not None:
            object.__setattr__(self, "cwd", os.path.abspath(self.cwd))
        # Import now, usually before the loop runs, so that the first spawn does not block it.
        importlib.import_module("exeunt._placement.remote.downlink")
        importlib.import_module("exeunt._placement.process.worker")

    def _place(
        self, main_node: Node, spec: Spec[Any], parent: Cell | None, record: ChildRecord | None
    ) -> Cell:
        # Not at the top, since they load cloudpickle and `import exeunt` must not.
        from exeunt._placement.process.worker import WorkerProcess
        from exeunt._placement.remote.downlink import place

        start = partial(WorkerProcess, env=self.env, cwd=self.cwd, memory_limit=self.memory_limit)
        return place(main_node, spec, parent, record, self.max_message_size, start)

    def _packer(self) -> Packer:
        return packer(self.max_message_size)


def _checked_env(env: Mapping[str, str | None]) -> dict[str, str | None]:
    """The errors leave out the values, which may be secrets."""
    if not isinstance(env, Mapping):
        raise TypeError("env takes a mapping. Write env={'NAME': 'value'}.")
    for name, value in env.items():
        if not isinstance(name, str) or not isinstance(value, str | None):
            raise TypeError(f"env[{name!r}] is not a string. Give one, or None to remove it.")
        if not name or "=" in name or "\0" in name + (value or ""):
            raise ValueError(
                f"env[{name!r}] cannot be a variable. Remove any NUL, and = from its name."
            )
    return dict(env)
