"""The outcome of a step: its result or error, and its trace, which is formatted only if read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from exeunt._text import one_line
from exeunt.charts._plans import Plan
from exeunt.charts._scope import Scope
from exeunt.charts._tree import Call

Outcome = Literal["committed", "ignored", "duplicate", "failed", "cancelled", "expired"]
Entry = tuple[str, str]


class Trace:
    """What a step did, in order. Iterating it gives pairs, such as `("enter", "paid")`."""

    __slots__ = ("_last", "_log", "event", "outcome")

    def __init__(
        self, event: str, outcome: Outcome, _log: Sequence[Any] = (), _last: Call | None = None
    ) -> None:
        self.event = event
        self.outcome = outcome
        self._log = _log  # of plans, guards with their answers, entries and children's traces
        self._last = _last  # the call at which it was stopped

    def __iter__(self) -> Iterator[Entry]:
        for index, item in enumerate(self._log, 1):
            if isinstance(item, Plan):
                for kind, name, call in item.notes:
                    yield kind, name
                    if call is not None and call is self._last and index == len(self._log):
                        break
            elif isinstance(item[0], Call):
                yield "guard", f"{item[0].name} is {str(item[1]).lower()}"
            elif isinstance(item[1], Trace):
                for kind, name in (("event", item[1].event), *item[1]):
                    yield kind, f"{item[0]}: {name}"
            else:
                yield item

    def __str__(self) -> str:
        lines = [f"{self.event}: {self.outcome}", *(f"  {kind} {name}" for kind, name in self)]
        return "\n".join(map(one_line, lines))

    def __repr__(self) -> str:
        return f"<Trace of {self.event!r}: {self.outcome}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Trace, (self.event, self.outcome, list(self))


class StepError(Exception):
    """A step has changed nothing. `trace` has what it had done, and `trace.outcome` says why."""

    trace: Trace


class StepFailed(StepError):
    """A callback raised, and its error is the `__cause__`; or the step went past a limit."""


class StepCancelled(StepError):
    """The step's scope was cancelled, or has expired."""


class Result:
    """A step that has committed.

    Attributes:
        effects: What its actions returned, and then those of `later`, for the host to carry out.
        scope: Its scope, as middleware passed it down.
        later: The result or the error of each `fire` that its callbacks made.
    """

    __slots__ = ("_event", "_log", "_outcome", "effects", "later", "scope")

    def __init__(
        self, event: str, outcome: Outcome, effects: list[Any], scope: Scope, _log: Any = ()
    ) -> None:
        self._event = event
        self._outcome = outcome
        self._log = _log
        self.effects = effects
        self.scope = scope
        self.later: Sequence[Result | StepError] = ()

    @property
    def trace(self) -> Trace:
        """Its `outcome` is `"ignored"` if no transition was taken."""
        return Trace(self._event, self._outcome, self._log)

    def __repr__(self) -> str:
        return f"<Result of {self._event!r}: {self._outcome}, {len(self.effects)} effects>"

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = (self._event, self._outcome, self.effects, self.scope, list(self.trace))
        return Result, arguments, (None, {"later": self.later})
