"""Computes one machine's step on a copy of its state. The caller commits by keeping the copy."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable
from typing import Any

from exeunt.charts._compiled import CompiledMachine
from exeunt.charts._copies import detach
from exeunt.charts._errors import brief
from exeunt.charts._scope import Scope
from exeunt.charts._shapes import milliseconds
from exeunt.charts._state import NO_ACTIVITIES, Activities, Activity, Extras, InstanceState
from exeunt.charts._step import Delay, Event, Invocation, Raise, SendTo, Step
from exeunt.charts._trace import Outcome, Result, StepCancelled, StepError, StepFailed, Trace
from exeunt.charts._tree import Call, Edge, Node

MOST_MICROSTEPS = 10_000

_NOT_A_FAILURE = (KeyboardInterrupt, SystemExit)
_SPECIAL = frozenset({list, Raise, SendTo})


class StepRun:
    """One machine's macrostep: an event, and all that follows until the machine is stable.

    One thread uses it, for one step. It never changes the state that it was given: the context is
    copied up front, and the activities and the history when they are first changed. So a step is
    undone by dropping its run.
    """

    # Most steps never change these, so they are class defaults, which cost nothing to set up.
    outcome: Outcome = "ignored"
    budget = MOST_MICROSTEPS  # microsteps left, shared with its children
    depth = 0  # of children within children
    raised: deque[Event] | None = None
    # Events for children, each with the child's token. `None` for an event means: start the child.
    sends: deque[tuple[SendTo | None, str | None]] | None = None
    # Children whose states this step has left, but to which `sends` may still have events.
    exited_children: dict[str, Activity] | None = None
    # This run's own copies of these parts of `extras`, each made when it is first changed.
    _activities: Activities | None = None
    _history: dict[Node, Any] | None = None

    def __init__(
        self, machine: CompiledMachine, instance_state: InstanceState, event: Event, scope: Scope
    ):
        self.machine = machine
        self.configuration, context, self.extras = instance_state
        self.context = detach(context)
        self.first = self.event = event
        self.scope = scope
        self.effects: list[Any] = []
        self.log: list[Any] = []

    def result(self) -> Result:
        return Result(self.first.type, self.outcome, self.effects, self.scope, self.log)

    def writable_activities(self) -> Activities:
        """`extras.activities`, copied on the first call so that this run may change it."""
        if (activities := self.extras.activities) is not self._activities:
            self._activities = activities = activities.copy()
            status, output, history, _, serial, hosted = self.extras  # `_replace` is slow
            self.extras = Extras(status, output, history, activities, serial, hosted)
        return activities

    # Events.

    def begin(self) -> None:
        self._microstep(self.machine._planner.start)
        self._stabilize()

    def handle(self) -> None:
        if self.extras.status != "active":
            return
        if edges := self._select():
            self._microstep(edges)
        elif self.event.type.startswith("xstate.error.actor."):
            self.extras = self.extras._replace(
                status="error", output=self.event.payload, activities=NO_ACTIVITIES
            )
            self.outcome = "committed"
        if self.raised or self.configuration.eventless:
            self._stabilize()

    def switch_event(self, event: Event) -> None:
        """Go on to a raised event, or one from a child. It counts as a microstep."""
        self.count_microstep()
        self.event = event
        self.log.append(("event", event.type))

    def _stabilize(self) -> None:
        """Take `always` transitions and raised events until there are none."""
        try_eventless = True
        while self.extras.status == "active":
            if try_eventless and (edges := self._select_eventless()):
                self.count_microstep()
                try_eventless = self._microstep(edges)
            elif self.raised:
                self.switch_event(self.raised.popleft())
                try_eventless = True
                if edges := self._select():
                    self._microstep(edges)
            else:
                break

    def count_microstep(self) -> None:
        self.budget -= 1
        if self.budget < 0:
            raise self.failed(
                f"it was not stable after {MOST_MICROSTEPS:,} microsteps. Look for a cycle of "
                f"'always' or raised events through {brief(self.configuration.paths)}."
            )

    # Transitions.

    def _select(self) -> tuple[Edge, ...]:
        """The transitions that the event enables. A state's count only if no descendant's does."""
        configuration, name = self.configuration, self.event.type
        candidates = configuration.candidates.get(name)
        if candidates is None:
            candidates = configuration.find_candidates(name)
        chosen = []
        taken = -1
        for edges, first_descendant, index in candidates:
            if taken < first_descendant:
                for edge in edges:
                    if edge.guard is None or self._holds(edge.guard):
                        chosen.append(edge)
                        taken = index
                        break
        return tuple(chosen)

    def _select_eventless(self) -> tuple[Edge, ...]:
        chosen: dict[Edge, None] = {}
        for chain in self.configuration.eventless:
            for edge in chain:
                if edge.guard is None or self._holds(edge.guard):
                    chosen[edge] = None
                    break
        return tuple(chosen)

    def _holds(self, guard: Call) -> bool:
        if guard.function is None:
            if guard.name == "and":
                return all(map(self._holds, guard.operands))
            if guard.name == "or":
                return any(map(self._holds, guard.operands))
            if guard.name == "not":
                return not self._holds(guard.operands[0])
            return guard.params in self.configuration
        scope = self.scope
        try:
            holds: bool = guard.function(Step(self.context, self.event, guard.params, scope))
            if holds is not True and holds is not False:
                holds = bool(require_ready(holds))
        except BaseException as error:
            raise self.error_for(guard, error) from error
        if scope._may_end:
            self.check(guard)
        self.log.append((guard, holds))
        return holds

    def _microstep(self, edges: tuple[Edge, ...]) -> bool:
        plan = self.configuration.plans.get(edges)
        if plan is None:
            plan = self.machine._planner.plan(self.configuration, edges, self.extras.history)
        self.log.append(plan)
        scope = self.scope
        for call in plan.calls:
            function = call.function
            if function is None:
                getattr(self, f"_{call.name}")(*call.params)
                continue
            try:
                value = function(Step(self.context, self.event, call.params, scope))
            except BaseException as error:
                raise self.error_for(call, error) from error
            if scope._may_end:
                self.check(call)
            if call.kind == "reducer":
                if not isinstance(value, type(self.context)):
                    self._check_ready(call, value)
                    wanted = f"the new context, a {type(self.context).__name__}"
                    raise self.failed(f"{_name(call)} returned {brief(value)}, not {wanted}.", call)
                self.context = value
            elif type(value) in _SPECIAL:
                self._emit(value)
            elif value is not None:
                self.effects.append(value)
        if plan.history_updates:
            if self._history is None:
                self._history = dict(self.extras.history)
                self.extras = self.extras._replace(history=self._history)
            self._history.update(plan.history_updates)
        self.configuration, self.outcome = plan.target, "committed"
        return plan.changes

    def _emit(self, value: list[Any] | Raise | SendTo) -> None:
        for effect in value if isinstance(value, list) else [value]:
            if isinstance(effect, Raise):
                self._raise_event(effect.event, effect.payload)
            elif isinstance(effect, SendTo):
                # An entry action comes before its state's invoke, so there may be none yet.
                activity = self.extras.activities.invoked(effect.to)
                self._queue_send(effect, activity and activity.item.token)
            elif effect is not None:
                self.effects.append(effect)

    def call(self, call: Call) -> Any:
        try:
            value = require_ready(
                call.function(Step(self.context, self.event, call.params, self.scope))
            )
        except BaseException as error:
            raise self.error_for(call, error) from error
        self.check(call)
        return value

    def _check_ready(self, call: Call, value: object) -> None:
        try:
            require_ready(value)
        except NotReady as error:
            raise self.error_for(call, error) from error

    # Called by name from plans: see `Plan.engine_call`.

    def _raise_event(self, event: str, payload: object) -> None:
        if self.raised is None:
            self.raised = deque()
        self.raised.append(Event(event, detach(payload)))

    def _finish(self, final: Node) -> None:
        outputs = (self.machine._tree.root.output, final.output, self.context)
        output = next(output for output in outputs if output is not None)
        self.extras = self.extras._replace(status="done", output=detach(output))

    def _start_timer(self, node: Node, event: str) -> None:
        call = node.delays[event]
        value = call.params if call.function is None else self.call(call)
        if (delay := milliseconds(value)) is None:
            raise self.failed(f"{_name(call)} is {brief(value)}, not 0 or more milliseconds.")
        self._add(node, Delay(str(self.extras.serial + 1), event, delay))

    def _invoke(self, node: Node, id: str) -> None:
        token = str(self.extras.serial + 1)
        self._add(node, invocation := self.invocation(node.invokes[id], token, id))
        if invocation.machine is not None and not self.extras.hosted:
            self._queue_send(None, token)

    def _cancel_activities(self, node: Node) -> None:
        left = self.writable_activities().remove_all_of(node)
        if self.sends:
            self.exited_children = self.exited_children or {}
            self.exited_children.update((activity.item.token, activity) for activity in left)

    def _add(self, node: Node, item: Delay | Invocation) -> None:
        self.writable_activities().put(Activity(node, item))
        status, output, history, activities, serial, hosted = self.extras
        self.extras = Extras(status, output, history, activities, serial + 1, hosted)

    def _queue_send(self, send: SendTo | None, token: str | None) -> None:
        if self.sends is None:
            self.sends = deque()
        self.sends.append((send, token))

    def invocation(self, call: Call, token: str, id: str) -> Invocation:
        event = Event(self.event.type, detach(self.event.payload))
        step = Step(detach(self.context), event, call.params, self.scope)
        if call.kind == "service":
            return Invocation(token, id, step, call.function, None)
        machine = self.call(call)
        if not hasattr(machine, "_planner"):
            raise self.failed(f"{_name(call)} returned {brief(machine)}, not a Machine.")
        return Invocation(token, id, step, None, machine)

    # Errors.

    def check(self, after: Call | None = None) -> None:
        """Raise `StepCancelled` if the scope has ended."""
        if self.scope.cancelled:
            raise self.error_for(after, None)

    def error_for(self, call: Call | None, cause: BaseException | None) -> StepError:
        """The error that ends this step: `StepCancelled` if its scope has ended, else `StepFailed`.

        `KeyboardInterrupt` and `SystemExit` are raised again as they are.
        """
        if isinstance(cause, _NOT_A_FAILURE):
            raise cause
        if call is not None and call.kind == "guard":
            self.log.append((call, "unknown"))
        raised = f"{_name(call)} raised {brief(cause)}" if call and cause else None
        if call and isinstance(cause, NotReady):
            raised = f"{_name(call)} {cause}"
        if ending := self.scope._ending():
            where = f", and {raised}" if raised else f" during {_name(call)}" if call else ""
            why = f"its scope {'has expired' if ending == 'expired' else 'was cancelled'}{where}."
            return self._error(StepCancelled, ending, why, call)
        return self.failed(f"{raised}.", call)

    def failed(self, why: str, call: Call | None = None) -> StepError:
        return self._error(StepFailed, "failed", why, call)

    def _error(
        self, cls: Callable[[str], StepError], outcome: Outcome, why: str, call: Call | None
    ) -> StepError:
        error = cls(f"{brief(self.first.type)} changed nothing: {why}")
        error.trace = Trace(self.first.type, outcome, self.log, call)
        return error


class NotReady(TypeError):
    """A callback has returned an awaitable or a generator in place of its answer."""


def require_ready(value: Any) -> Any:
    """Refuse an awaitable or a generator, which would read as true without having run."""
    if inspect.isawaitable(value) or inspect.isasyncgen(value):
        if inspect.iscoroutine(value):
            value.close()
        advice = "but a step never waits. Await it in a service, or before the event is fired"
        raise NotReady(f"returned an awaitable, {brief(value)}, {advice}")
    if inspect.isgenerator(value):
        raise NotReady("returned a generator, which would never run. Return the answer itself")
    return value


def _name(call: Call) -> str:
    return f"the {call.kind} {brief(call.name)}"
