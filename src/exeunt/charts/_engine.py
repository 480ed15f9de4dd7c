"""Works out one step, on a copy. Whoever asked for it commits by keeping the outcome."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable
from typing import Any

from exeunt.charts._compiled import CompiledMachine
from exeunt.charts._copies import detach
from exeunt.charts._errors import show
from exeunt.charts._scope import Scope
from exeunt.charts._shapes import milliseconds
from exeunt.charts._state import NO_WAITS, Rest, Standing, Wait, Waits
from exeunt.charts._step import Delay, Event, Invocation, Raise, SendTo, Step
from exeunt.charts._trace import Outcome, Result, StepCancelled, StepError, StepFailed, Trace
from exeunt.charts._tree import Call, Edge, Node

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
    # Its own copies of these parts of `rest`, each made when it is first changed.
    _waits: Waits | None = None
    _history: dict[Node, Any] | None = None

    def __init__(self, machine: CompiledMachine, standing: Standing, event: Event, scope: Scope):
        self.machine = machine
        self.configuration, context, self.rest = standing
        self.context = detach(context)
        self.first = self.event = event
        self.scope = scope
        self.effects: list[Any] = []
        self.log: list[Any] = []

    def result(self) -> Result:
        return Result(self.first.type, self.outcome, self.effects, self.scope, self.log)

    def own_waits(self) -> Waits:
        """`rest.waits`, to be changed."""
        if (waits := self.rest.waits) is not self._waits:
            self._waits = waits = waits.copy()
            status, output, history, _, serial, hosted = self.rest  # `_replace` is slow
            self.rest = Rest(status, output, history, waits, serial, hosted)
        return waits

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
            self.rest = self.rest._replace(
                status="error", output=self.event.payload, waits=NO_WAITS
            )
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
        chosen = []
        taken = -1
        for edges, first_descendant, index in offers:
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
                holds = bool(ready(holds))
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
                    self._check_ready(call, value)
                    wanted = f"the new context, a {type(self.context).__name__}"
                    raise self.failed(f"{_name(call)} returned {show(value)}, not {wanted}.", call)
                self.context = value
            elif type(value) in _SPECIAL:
                self._emit(value)
            elif value is not None:
                self.effects.append(value)
        if plan.remembers:
            if self._history is None:
                self._history = dict(self.rest.history)
                self.rest = self.rest._replace(history=self._history)
            self._history.update(plan.remembers)
        self.configuration, self.outcome = plan.target, "committed"
        return plan.changes

    def _emit(self, value: list[Any] | Raise | SendTo) -> None:
        for effect in value if isinstance(value, list) else [value]:
            if isinstance(effect, Raise):
                self._raise_event(effect.event, effect.payload)
            elif isinstance(effect, SendTo):
                # An entry action comes before its state's invoke, so there may be none yet.
                wait = self.rest.waits.invoked(effect.to)
                self._post(effect, wait and wait.item.token)
            elif effect is not None:
                self.effects.append(effect)

    def call(self, call: Call) -> Any:
        try:
            value = ready(call.function(Step(self.context, self.event, call.params, self.scope)))
        except BaseException as error:
            raise self.stopped(call, error) from error
        self.check(call)
        return value

    def _check_ready(self, call: Call, value: object) -> None:
        try:
            ready(value)
        except NotReady as error:
            raise self.stopped(call, error) from error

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
        left = self.own_waits().remove_all_of(node)
        if self.mail:
            self.departed = self.departed or {}
            self.departed.update((wait.item.token, wait) for wait in left)

    def _add(self, node: Node, item: Delay | Invocation) -> None:
        self.own_waits().put(Wait(node, item))
        status, output, history, waits, serial, hosted = self.rest
        self.rest = Rest(status, output, history, waits, serial + 1, hosted)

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
        error = cls(f"{show(self.first.type)} changed nothing: {why}")
        error.trace = Trace(self.first.type, outcome, self.log, call)
        return error


class NotReady(TypeError):
    """A callback has returned work that is still to be done, in place of its answer."""


def ready(value: Any) -> Any:
    """Refuse an awaitable or a generator, which would read as true without having run."""
    if inspect.isawaitable(value) or inspect.isasyncgen(value):
        if inspect.iscoroutine(value):
            value.close()
        advice = "but a step never waits. Await it in a service, or before the event is fired"
        raise NotReady(f"returned an awaitable, {show(value)}, {advice}")
    if inspect.isgenerator(value):
        raise NotReady("returned a generator, which would never run. Return the answer itself")
    return value


def _name(call: Call) -> str:
    return f"the {call.kind} {show(call.name)}"
