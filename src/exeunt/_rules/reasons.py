"""Why an actor ended."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, field
from traceback import TracebackException
from typing import final


class ExitReason:
    """Why an actor ended: a family of frozen values, made for `match` and `==`."""

    __slots__ = ()

    @property
    def is_abnormal(self) -> bool:
        """False for `Normal` and `Shutdown`, and true for every other reason."""
        return not isinstance(self, (Normal, Shutdown))


@final
@dataclass(frozen=True, slots=True)
class Normal(ExitReason):
    """The actor had finished its work."""


@final
@dataclass(frozen=True, slots=True, repr=False)
class Shutdown(ExitReason):
    """The actor was told to leave. It is no failure, but it spreads along links."""

    detail: object = None

    def __repr__(self) -> str:
        return "Shutdown()" if self.detail is None else f"Shutdown({self.detail!r})"


@final
@dataclass(frozen=True, slots=True, init=False, repr=False, match_args=False)
class Panic(ExitReason):
    """The actor's code raised `error`. Panics compare by `type_name` and `message`."""

    __match_args__ = ("error",)

    error: BaseException | None = field(compare=False)
    type_name: str
    message: str
    _trace: TracebackException | str = field(compare=False)

    def __init__(self, error: BaseException) -> None:
        if not isinstance(error, BaseException):
            raise TypeError(f"Panic takes an exception, not {error!r}. For data, use Failure(...).")
        # This summary holds no frame, and survives an error whose __str__ raises.
        trace = TracebackException.from_exception(error, lookup_lines=False)
        self._fill(error, type(error).__name__, str(trace), trace)

    def _fill(self, *values: object) -> None:
        for name, value in zip(("error", "type_name", "message", "_trace"), values, strict=True):
            object.__setattr__(self, name, value)

    @property
    def traceback(self) -> str:
        """The traceback, as Python would print it."""
        return self._trace if isinstance(self._trace, str) else "".join(self._trace.format())

    def __reduce__(self) -> tuple[object, ...]:
        # The error travels separately, so that the panic arrives even when its error cannot.
        try:
            error = pickle.dumps(self.error)
        except Exception:
            error = pickle.dumps(None)
        return _rebuild_panic, (error, self.type_name, self.message, self.traceback)

    def __repr__(self) -> str:
        return f"Panic({self.type_name}({self.message!r}))"


@final
@dataclass(frozen=True, slots=True, repr=False)
class Failure(ExitReason):
    """An abnormal end that is described by data instead of an exception."""

    detail: object

    def __repr__(self) -> str:
        return f"Failure({self.detail!r})"


@final
@dataclass(frozen=True, slots=True)
class Kill(ExitReason):
    """Sent as a signal, it cannot be trapped, and its target ends as `Killed()`."""


@final
@dataclass(frozen=True, slots=True)
class Killed(ExitReason):
    """The actor was killed."""


@final
@dataclass(frozen=True, slots=True)
class NoProc(ExitReason):
    """The actor had already ended when it was asked, linked to or monitored."""


@final
@dataclass(frozen=True, slots=True)
class NoConnection(ExitReason):
    """The actor's node was lost."""


def _rebuild_panic(pickled_error: bytes, *texts: str) -> Panic:
    try:
        error = pickle.loads(pickled_error)
    except Exception:
        error = None
    panic = object.__new__(Panic)
    panic._fill(error, *texts)
    return panic


NORMAL = Normal()
SHUTDOWN = Shutdown()
KILLED = Killed()
NO_PROC = NoProc()
NO_CONNECTION = NoConnection()
GAVE_UP = Shutdown("max_restarts")


def gave_up(reason: ExitReason) -> bool:
    """Whether this is a supervisor giving up: the one clean reason that is bad news."""
    # A detail is the user's object, and its __eq__ is not ours to run.
    return isinstance(reason, Shutdown) and type(reason.detail) is str and reason == GAVE_UP
