"""Works out one step, on a copy. Whoever asked for it commits by keeping the outcome."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from exeunt.charts._errors import StepCancelled, StepError, StepFailed, show
from exeunt.charts._scope import Scope
from exeunt.charts._shapes import milliseconds
from exeunt.charts._state import Standing, Wait
from exeunt.charts._step import Delay, Event, Invocation, Raise, SendTo, Step
from exeunt.charts._trace import Outcome, Result, Trace
from exeunt.charts._tree import Call, Edge, Node
from exeunt.charts._values import detach

if TYPE_CHECKING:
    from exeunt.charts._machine import Machine

MOST_MICROSTEPS = 10_000

_NOT_A_FAILURE = (KeyboardInterrupt, SystemExit)
_SPECIAL = frozenset({list, Raise, SendTo})


class Run:
    """One machine's part in a step: an event, and all that follows until the machine is stable."""

    # Most steps never change these, so they are defaults and not assignments.
    outcome: Outcome = "ignored"
    budget = MOST_MICROSTEPS  # shared with its children
    depth = 0  # of children within children
    raised: deque[Event] | None = None
    mail: deque[tuple[SendTo | None, str | None]] | None = None  # for a token; None starts it
    departed: dict[str, Wait] | None = None  # children that were left, but may still have mail

    def __init__(self, machine: Machine[Any], standing: Standing, event: Event, scope: Scope):
        self.machine = machine
        self.configuration, context, self.rest = standing
        try:
            self.context = detach(context)
        except RecursionError:  # it contains itself
            self.context = deepcopy(context)
        self.first = self.event = event
        self.scope = scope
        self.effects: list[Any] = []
        self.log: list[Any] = []

    def result(self) -> Result:
        return Result(self.first.type, self.outcome, self.effects, self.scope, self.log)

    # Events.

    def begin(self) -> None:
        self._microstep(self.machine._planner.start)
        self._settle()

    def handle(self) -> None:
        if self.rest.status != "active":
            return
        if edges := self._select():
            self._microstep(edges)
        elif self.event.type.startswith("xstate.error.actor."):
            self.rest = self.rest._replace(status="error", output=self.event.payload, waits=())
            self.outcome = "committed"
        if self.raised or self.configuration.eventless:
            self._settle()

    def turn_to(self, event: Event) -> None:
        self.spend()
        self.event = event
        self.log.append(("event", event.type))

    def _settle(self) -> None:
        look = True
        while self.rest.status == "active":
            if look and (edges := self._select_eventless()):
                self.spend()
                look = self._microstep(edges)
            elif self.raised:
                self.turn_to(self.raised.popleft())
                look = True
                if edges := self._select():
                    self._microstep(edges)
            else:
                break

    def spend(self) -> None:
        self.budget -= 1
        if self.budget < 0:
            raise self.failed(
                f"it was not stable after {MOST_MICROSTEPS:,} microsteps. Look for a cycle of "
                f"'always' or raised events through {show(self.configuration.paths)}."
            )

    # Transitions.

    def _select(self) -> tuple[Edge, ...]:
        """A state is offered the event only if none of its descendants took it."""
        configuration, name = self.configuration, self.event.type
        offers = configuration.offers.get(name)
        if offers is None:
            offers = configuration.offer(name)
        chosen: tuple[Edge, ...] = ()
        taken = -1
        for edges, first_descendant, index in offers:
            if taken < first_descendant:
                for edge in edges:
                    if edge.guard is None or self._holds(edge.guard):
                        chosen += (edge,)
                        taken = index
                        break
        return chosen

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
            return guard.params in self.configuration.active
        scope = self.scope
        try:
            holds = bool(guard.function(Step(self.context, self.event, guard.params, scope)))
        except BaseException as error:
            raise self.stopped(guard, error) from error
        if scope._mortal:
            self.check(guard)
        self.log.append((guard, holds))
        return holds

    def _microstep(self, edges: tuple[Edge, ...]) -> bool:
        plan = self.configuration.plans.get(edges)
        if plan is None:
            plan = self.machine._planner.plan(self.configuration, edges, self.rest.history)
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
                raise self.stopped(call, error) from error
            if scope._mortal:
                self.check(call)
            if call.kind == "reducer":
                if not isinstance(value, type(self.context)):
                    wanted = f"the new context, a {type(self.context).__name__}"
                    raise self.failed(f"{_name(call)} returned {show(value)}, not {wanted}.", call)
                self.context = value
            elif type(value) in _SPECIAL:
                self._emit(value)
            elif value is not None:
                self.effects.append(value)
        if plan.remembers:
            self.rest = self.rest._replace(history={**self.rest.history, **plan.remembers})
        self.configuration, self.outcome = plan.target, "committed"
        return plan.changes

    def _emit(self, value: list[Any] | Raise | SendTo) -> None:
        for effect in value if isinstance(value, list) else [value]:
            if isinstance(effect, Raise):
                self._raise_event(effect.event, effect.payload)
            elif isinstance(effect, SendTo):
                wait = self.invoked(effect.to)  # an entry action comes before its state's invoke
                self._post(effect, wait and wait.item.token)
            elif effect is not None:
                self.effects.append(effect)

    def call(self, call: Call) -> Any:
        try:
            value = call.function(Step(self.context, self.event, call.params, self.scope))
        except BaseException as error:
            raise self.stopped(call, error) from error
        self.check(call)
        return value

    # The chores that plans name.

    def _raise_event(self, event: str, payload: object) -> None:
        if self.raised is None:
            self.raised = deque()
        self.raised.append(Event(event, detach(payload)))

    def _finish(self, final: Node) -> None:
        outputs = (self.machine._tree.root.output, final.output, self.context)
        output = next(output for output in outputs if output is not None)
        self.rest = self.rest._replace(status="done", output=detach(output))

    def _arm(self, node: Node, event: str) -> None:
        call = node.delays[event]
        value = call.params if call.function is None else self.call(call)
        if (delay := milliseconds(value)) is None:
            raise self.failed(f"{_name(call)} is {show(value)}, not 0 or more milliseconds.")
        self._add(node, Delay(str(self.rest.serial + 1), event, delay))

    def _invoke(self, node: Node, id: str) -> None:
        token = str(self.rest.serial + 1)
        self._add(node, invocation := self.invocation(node.invokes[id], token, id))
        if invocation.machine is not None and not self.rest.hosted:
            self._post(None, token)

    def _abandon(self, node: Node) -> None:
        waits = self.rest.waits
        if self.mail:
            left = {wait.item.token: wait for wait in waits if wait.node is node}
            self.departed = {**(self.departed or {}), **left}
        self.rest = self.rest._replace(waits=tuple(w for w in waits if w.node is not node))

    def _add(self, node: Node, item: Delay | Invocation) -> None:
        rest = self.rest
        self.rest = rest._replace(waits=(*rest.waits, Wait(node, item)), serial=rest.serial + 1)

    def _post(self, letter: SendTo | None, token: str | None) -> None:
        if self.mail is None:
            self.mail = deque()
        self.mail.append((letter, token))

    def invocation(self, call: Call, token: str, id: str) -> Invocation:
        event = Event(self.event.type, detach(self.event.payload))
        step = Step(detach(self.context), event, call.params, self.scope)
        if call.kind == "service":
            return Invocation(token, id, step, call.function, None)
        machine = self.call(call)
        if not hasattr(machine, "_planner"):
            raise self.failed(f"{_name(call)} returned {show(machine)}, not a Machine.")
        return Invocation(token, id, step, None, machine)

    def invoked(self, id: str) -> Wait | None:
        return next((wait for wait in self.rest.waits if getattr(wait.item, "id", "") == id), None)

    # Errors.

    def check(self, after: Call | None = None) -> None:
        if self.scope.cancelled:
            raise self.stopped(after, None)

    def stopped(self, call: Call | None, cause: BaseException | None) -> StepError:
        """A callback's error under a scope that has ended is put down to that."""
        if isinstance(cause, _NOT_A_FAILURE):
            raise cause
        if call is not None and call.kind == "guard":
            self.log.append((call, "unknown"))
        raised = f"{_name(call)} raised {show(cause)}" if call and cause else None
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
        error = cls(f"{show(self.first.type)} changed nothing: {why}")
        error.trace = Trace(self.first.type, outcome, self.log, call)
        return error


def _name(call: Call) -> str:
    return f"the {call.kind} {show(call.name)}"
