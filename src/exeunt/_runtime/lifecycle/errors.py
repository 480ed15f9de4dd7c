"""The errors that refer to actors. The rest are in `base.errors`."""

from __future__ import annotations

from typing import Any

from exeunt._runtime.base.errors import Copyable
from exeunt._runtime.lifecycle.ref import Ref


class NameTaken(Copyable):
    """A living actor, `ref`, has that name."""

    def __init__(self, message: str, *, ref: Ref[Any]) -> None:
        super().__init__(message)
        self.ref = ref


class ShutdownIncomplete(Copyable):
    """The system has stopped everything but the actors in `stuck`."""

    def __init__(self, message: str, *, stuck: tuple[Ref[Any], ...]) -> None:
        super().__init__(message)
        self.stuck = stuck
