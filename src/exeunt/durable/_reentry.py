"""Detects a call to an instance from inside its own step, which would deadlock."""

from __future__ import annotations

from contextvars import ContextVar

from exeunt.charts import ReentrantStep

_STEP: ContextVar[ReentryGuard | None] = ContextVar("exeunt.step", default=None)


class ReentryGuard:
    """Marks code as part of one instance's step, until that step is over.

    The mark is a context variable, so tasks and threads that copy the context in the `with` block
    have it.
    """

    __slots__ = ("_stays_open", "_token", "key")

    def __init__(self, key: tuple[object, str]) -> None:
        self.key: tuple[object, str] | None = key
        self._stays_open = False

    def __enter__(self) -> ReentryGuard:
        self._token = _STEP.set(self)
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        _STEP.reset(self._token)
        if not self._stays_open:
            self.key = None

    def keep_open(self) -> None:
        """Keep the mark after the block, until `end` is called once the step is on disk."""
        self._stays_open = True

    def end(self) -> None:
        self.key = None


def refuse_reentry(key: tuple[object, str]) -> None:
    if (step := _STEP.get()) is not None and step.key == key:
        raise ReentrantStep(
            f"{key[1]!r} was called from inside its own step, which would wait for itself. "
            "Return Raise(event) from an action, or call it from an effect or a service."
        )
