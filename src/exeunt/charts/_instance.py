"""A machine that is running, in memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from functools import partial
from threading import RLock
from typing import TYPE_CHECKING, Any, Generic, TypeVar, final

from exeunt.charts import _snapshot
from exeunt.charts._copies import Unbounded
from exeunt.charts._engine import MOST_MICROSTEPS, Run
from exeunt.charts._errors import StepError
from exeunt.charts._family import Work, conclude, perform
from exeunt.charts._scope import Scope, check_scope
from exeunt.charts._state import Standing, Status, running
from exeunt.charts._step import Delay, Event, Invocation, check_event
from exeunt.charts._trace import Result

if TYPE_CHECKING:
    from exeunt.charts._machine import Machine

C = TypeVar("C")

_new = object.__new__
_new_tuple = tuple.__new__
_handle = Run.handle


@final
class Instance(Generic[C]):
    """From `machine.start()` or `machine.restore()`. Threads that fire at it take turns.

    Attributes:
        initial_effects: What the actions returned as it started.
    """

    __slots__ = ("_lock", "_queue", "_standing", "initial_effects", "machine")

    def __init__(self, machine: Machine[C], standing: Standing, effects: Sequence[Any]) -> None:
        self.machine = machine
        self.initial_effects = effects
        self._standing = standing
        self._lock = RLock()
        # What callbacks have fired. It is None between steps, and () until they fire any.
        self._queue: deque[tuple[Event, Scope, Work]] | tuple[()] | None = None

    @property
    def states(self) -> list[str]:
        """The active leaves, sorted, as dotted paths without the machine's id."""
        return self._standing[0].paths.copy()

    @property
    def context(self) -> C:
        """Read it, and leave changing it to reducers."""
        context: C = self._standing[1]
        return context

    @property
    def status(self) -> Status:
        """`"active"`, `"done"`, or `"error"` after an invoke has failed with no `onError`."""
        return self._standing[2].status

    @property
    def output(self) -> Any:
        """Once done, the config's `output` or else the context. After an error, that error."""
        return self._standing[2].output

    @property
    def timers(self) -> list[Delay]:
        """The timers that the host should have running, its children's too."""
        return [item for item in running(self._standing[2]) if isinstance(item, Delay)]

    @property
    def invocations(self) -> list[Invocation]:
        """The services that the host should have running, its children's too."""
        return [item for item in running(self._standing[2]) if isinstance(item, Invocation)]

    def matches(self, state: str) -> bool:
        """Whether the state at this path, or `#id`, is active. It need not be a leaf."""
        return self.machine._node(state) in self._standing[0]

    def snapshot(self) -> dict[str, Any]:
        """Plain data for `machine.restore`. It is JSON if the context and the payloads are."""
        try:
            return _snapshot.take(self.machine, self._standing)
        except Unbounded as error:
            why = f"The context or a payload cannot be stored in a snapshot. {error}"
            raise TypeError(why) from None

    def fire(self, event: str, payload: Any = None, *, scope: Scope | None = None) -> Result | Any:
        """Take one step, or raise `StepError` and change nothing.

        From one of this instance's own callbacks it returns `None`, and the event is handled once
        the running step has committed. See `Result.later`.
        """
        if type(event) is not str or event not in self._standing[0].offers:
            check_event(event)
        scope = _new(Scope) if scope is None else check_scope(scope)
        return self._submit(_new_tuple(Event, (event, payload)), scope, _handle)

    def elapse(self, token: str, *, scope: Scope | None = None) -> Result | Any:
        """A timer's time is up. Like the next two, it ignores a token that has gone stale."""
        events = [timer.event for timer in self.timers if timer.token == token]
        return self._conclude(token, events, None, scope)

    def resolve(
        self, token: str, output: Any = None, *, scope: Scope | None = None
    ) -> Result | Any:
        """An invocation has returned."""
        events = [f"xstate.done.actor.{i.id}" for i in self.invocations if i.token == token]
        return self._conclude(token, events, output, scope)

    def reject(self, token: str, error: Any, *, scope: Scope | None = None) -> Result | Any:
        """An invocation has failed."""
        events = [f"xstate.error.actor.{i.id}" for i in self.invocations if i.token == token]
        return self._conclude(token, events, error, scope)

    def __copy__(self) -> Instance[C]:
        """An independent instance in the same state, made in constant time."""
        return Instance(self.machine, self._standing, ())

    def __repr__(self) -> str:
        return f"<Instance of {self.machine.id!r} in {self.states}, {self.status}>"

    def _conclude(
        self, token: str, events: list[str], payload: Any, scope: Scope | None
    ) -> Result | None:
        if not events:
            return Result("", "ignored", [], check_scope(scope))
        return self._submit(Event(events[0], payload), check_scope(scope), partial(conclude, token))

    def _submit(self, event: Event, scope: Scope, work: Work) -> Result | None:
        with self._lock:
            if self._queue is not None:
                self._queue = self._queue or deque()
                self._queue.append((event, scope, work))
                return None
            self._queue = ()
            try:
                run = perform(self.machine, self._standing, event, scope, work)
                self._standing = (run.configuration, run.context, run.rest)
                result = Result(event[0], run.outcome, run.effects, run.scope, run.log)
                if self._queue:
                    self._catch_up(result)
                return result
            finally:
                self._queue = None

    def _catch_up(self, outer: Result) -> None:
        """The outer step has committed, so a later one's error must not be raised as its own."""
        later: list[Result | StepError] = []
        outer.later = later
        while queue := self._queue:
            event, scope, work = queue.popleft()
            if len(later) + (waiting := len(queue)) >= MOST_MICROSTEPS:
                why = f"callbacks have fired {MOST_MICROSTEPS:,} events, and the rest are dropped."
                later.append(Run(self.machine, self._standing, event, scope).failed(why))
                return
            try:
                run = perform(self.machine, self._standing, event, scope, work)
            except StepError as error:
                self._queue = queue
                while len(queue) > waiting:  # what the failed step has fired
                    queue.pop()
                later.append(error)
            else:
                self._standing = (run.configuration, run.context, run.rest)
                later.append(run.result())
                outer.effects += run.effects
