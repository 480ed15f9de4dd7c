"""The errors that callers see."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

from exeunt._rules.reasons import ExitReason, Panic

if TYPE_CHECKING:
    from exeunt._runtime.base.causes import Cause


class Copyable(Exception):
    """An error with keyword arguments that survives `copy` and `pickle`."""

    def __reduce__(self) -> tuple[object, ...]:
        return Exception.__new__, (type(self),), {**vars(self), "args": self.args}


class Ended(Copyable):
    """Reports the end of an actor. If that was a panic, its error is the `__cause__`."""

    _cause_chain: Cause | None = None

    def __init__(self, message: str, *, reason: ExitReason) -> None:
        super().__init__(message)
        self.reason = reason
        if isinstance(reason, Panic):
            self.__cause__ = reason.error

    def __setstate__(self, state: dict[str, Any] | None) -> None:
        super().__setstate__(state)
        if isinstance(self.reason, Panic):
            self.__cause__ = self.reason.error

    def _because(self, cause_chain: Cause | None) -> Self:
        self._cause_chain = cause_chain
        return self


class ActorStopped(Ended):
    """The actor ended, for `reason`, without answering.

    If `may_have_run` is false, the handler never began, and the request is safe to repeat.
    """

    def __init__(self, message: str, *, reason: ExitReason, may_have_run: bool = False) -> None:
        super().__init__(message, reason=reason)
        self.may_have_run = may_have_run


class StartError(Ended):
    """The actor ended, for `reason`, before its start was over."""


class AskTimeout(Copyable, TimeoutError):
    """No answer came in time. If `may_have_run` is false, the handler never will begin."""

    def __init__(self, message: str, *, may_have_run: bool = False) -> None:
        super().__init__(message)
        self.may_have_run = may_have_run

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self.args, vars(self)


class Deadlock(RuntimeError):
    """The wait could never end, because the waiter itself would have to produce the answer."""


class ActorStuck(Exception):
    """The wait is held up by code that went on after it was cancelled or released."""


class StartAborted(StartError):
    """Raised from `on_start` by a supervisor, to end with `reason` instead of a panic."""
