"""How a call can fail, other than by raising."""

from __future__ import annotations

from concurrent.futures import BrokenExecutor
from functools import cache, partial

from exeunt import ExitReason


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


def unwrap(error: BaseException, name: str) -> BaseException:
    """The error that the call of `name` is to end with, given that of its request."""
    cause, text = (
        error.__cause__,
        str(error.args[0]) if type(error) is TypeError and error.args else "",
    )
    if isinstance(error, CallRaised):
        error, trace = error.args
        object.__setattr__(error, "__cause__", RemoteTraceback(f"\n{trace}"))  # it may be frozen
    elif isinstance(cause, MemoryError):
        return cause
    elif "cannot be pickled" in text:
        what = (
            f"{name}() or its arguments"
            if text.startswith("The arguments")
            else f"The result of {name}()"
        )
        remedy = " Use a multiprocessing.Manager()'s." if "inheritance" in str(cause) else ""
        error = TypeError(f"{what} cannot be pickled: {cause!r}.{remedy}")
        error.__cause__ = cause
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
