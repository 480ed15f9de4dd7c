"""How a call can fail, other than by raising."""

from __future__ import annotations

from concurrent.futures import BrokenExecutor
from functools import cache, partial

from exeunt import ExitReason

_INHERITED = ("through inheritance", "by inheritance")


class TaskTimeout(TimeoutError):
    """The call outlasted its `timeout`. It and its descendants are gone."""


class WorkerLost(Exception):
    """The call's process ended under it, for `reason`. No other call was harmed."""

    def __init__(self, message: str, *, reason: ExitReason) -> None:
        super().__init__(message)
        self.reason = reason

    def __reduce__(self) -> tuple[object, ...]:
        return partial(type(self), reason=self.reason), self.args, vars(self)


class RemoteTraceback(Exception):
    """The `__cause__` of a call's error: where it was raised."""


class CallRaised(Exception):
    """Carries whatever a call has raised, and its traceback's text, out of the worker."""


def unwrap(error: BaseException) -> BaseException:
    """The error that a future is to have, given that of the request."""
    if isinstance(error, CallRaised):
        error, text = error.args
        error.__cause__ = RemoteTraceback(f"\n{text}")
    elif any(words in str(error.__cause__) for words in _INHERITED):
        return TypeError(
            f"A worker cannot inherit multiprocessing's queues and locks ({error.__cause__}). "
            "Get them from a multiprocessing.Manager() instead."
        )
    return error


@cache
def broken_class() -> type[BrokenExecutor]:
    """The one that code for the standard pool catches. No worker needs to import it."""
    try:
        from concurrent.futures.process import BrokenProcessPool
    except RuntimeError:  # it cannot be imported once the program is exiting
        return BrokenExecutor
    return BrokenProcessPool


def broken(message: str, cause: BaseException | None = None) -> BrokenExecutor:
    error = broken_class()(message)
    error.__cause__ = cause
    return error
