"""Runs a whole step: the machine's middleware, its own macrostep, and those of its children.

A child runs within its parent's step, so they commit together or not at all. As in XState, an event
that is sent between them is delivered only once the sender is stable.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial

from exeunt.charts._compiled import CompiledMachine
from exeunt.charts._engine import StepRun, require_ready
from exeunt.charts._errors import brief
from exeunt.charts._scope import Scope, UncancellableScope
from exeunt.charts._state import DEFAULT_EXTRAS, Activity, InstanceState
from exeunt.charts._step import Event, Invocation, SendParent, SendTo, Step
from exeunt.charts._trace import Result, StepError, Trace
from exeunt.charts._tree import Call

Work = Callable[[StepRun], None]  # what a step does: start, handle an event, restore, ...
# Events for the parent. One with a token ends that invocation, unless its state has been left.
Inbox = deque[tuple[Event, str | None]]

DEEPEST_CHILD = 32


def run_step(
    machine: CompiledMachine,
    instance_state: InstanceState,
    event: Event,
    scope: Scope,
    work: Work,
    parent: StepRun | None = None,
    layer: int = 0,
) -> StepRun:
    """Do `work` on a new run, under the machine's middleware from index `layer` inward."""
    run = StepRun(machine, instance_state, event, scope)
    if parent is not None:
        run.budget, run.depth = parent.budget, parent.depth + 1
    if scope._may_end:
        run.check()
    if layer < len(machine._middleware):
        inward = partial(run_step, machine, instance_state, event, work=work, parent=parent)
        return _run_middleware(machine._middleware[layer], run, partial(inward, layer=layer + 1))
    work(run)
    if run.sends:
        _exchange(run, deque())
    if scope._may_end:
        run.check()
    return run


def _run_middleware(
    middleware: Call, outer: StepRun, inward: Callable[[Scope], StepRun]
) -> StepRun:
    """Call one middleware. Its last call of `proceed` counts; with none, the event is ignored."""
    outcomes: list[StepRun | StepError] = []

    def proceed(scope: Scope = outer.scope) -> Result:
        if not isinstance(scope, Scope):
            raise TypeError(f"proceed() takes a Scope, not {brief(scope)}.")
        try:
            run = inward(
                UncancellableScope(scope.values)
                if isinstance(outer.scope, UncancellableScope)
                else scope
            )
        except StepError as error:
            outcomes.append(error)
            raise
        outcomes.append(run)
        return run.result()

    try:
        step = Step(outer.context, outer.event, None, outer.scope)
        returned = middleware.function(step, proceed)
        if returned is not None and type(returned) is not Result:
            require_ready(returned)
    except BaseException as error:
        if error not in outcomes:
            raise outer.error_for(middleware, error) from error
        raise
    last = outcomes[-1] if outcomes else outer
    if isinstance(last, StepError):
        raise last
    if not last.configuration.active:
        raise outer.failed(f"the middleware {brief(middleware.name)} did not call proceed().")
    outer.log = last.log
    outer.check()
    return last


def end_activity(token: str, run: StepRun) -> None:
    """A `Work`: end the activity with this token, perhaps a child's, and handle its event."""
    token, _, below = token.partition("/")
    if not below:
        if _drop(run, token):
            run.outcome = "committed"
            run.handle()
    elif activity := _find(run, token):
        inbox: Inbox = deque()
        _step_child(run, activity, run.event, partial(end_activity, below), inbox)
        _exchange(run, inbox)


def _exchange(run: StepRun, inbox: Inbox) -> None:
    """Deliver events to children, and theirs to the parent, until none is left."""
    while run.sends or inbox:
        if run.sends:
            _deliver(run, *run.sends.popleft(), inbox)
            continue
        event, token = inbox.popleft()
        if token is None or _drop(run, token):
            run.switch_event(event)
            run.handle()


def _deliver(run: StepRun, send: SendTo | None, token: str | None, inbox: Inbox) -> None:
    if send is None:
        if (activity := _find(run, token)) and activity.inner is None:
            _start_child(run, activity, inbox)
        return
    activity = (
        _find(run, token, even_if_left=True) if token else run.extras.activities.invoked(send.to)
    )
    if activity is None or getattr(activity.item, "machine", None) is None:
        raise run.failed(f"no child machine is running under the id {brief(send.to)}.")
    if run.extras.hosted:
        run.effects.append(SendTo(activity.item.token, send.event, send.payload))
        return
    if activity.inner is None:
        activity = _start_child(run, activity, inbox)
    _step_child(run, activity, Event(send.event, send.payload), StepRun.handle, inbox)


def _start_child(run: StepRun, activity: Activity, inbox: Inbox) -> Activity:
    assert isinstance(activity.item, Invocation) and activity.item.machine is not None
    machine = activity.item.machine
    unstarted = activity._replace(inner=(machine._planner.empty, machine._context, DEFAULT_EXTRAS))
    return _step_child(
        run, unstarted, Event("xstate.init", activity.item.step.params), StepRun.begin, inbox
    )


def run_child(
    run: StepRun, item: Invocation, inner: InstanceState, event: Event, work: Work
) -> StepRun:
    assert item.machine is not None
    run.count_microstep()
    if run.depth >= DEEPEST_CHILD:
        raise run.failed(f"child machines are nested over {DEEPEST_CHILD} deep.")
    try:
        child = run_step(item.machine, inner, event, run.scope, work, run)
    except StepError as error:
        error.trace = Trace(run.first.type, error.trace.outcome, [*run.log, (item.id, error.trace)])
        raise
    run.budget = child.budget
    run.log.append((item.id, child.result().trace))
    return child


def _step_child(
    run: StepRun, activity: Activity, event: Event, work: Work, inbox: Inbox
) -> Activity:
    item, inner = activity.item, activity.inner
    assert isinstance(item, Invocation) and inner is not None
    child = run_child(run, item, inner, event, work)
    if child.outcome == "committed":
        run.outcome = "committed"
    for effect in child.effects:
        if isinstance(effect, SendParent):
            inbox.append((Event(effect.event, effect.payload), None))
        else:
            run.effects.append(effect)
    if inner[2].status == "active" != (status := child.extras.status):
        inbox.append((Event(f"xstate.{status}.actor.{item.id}", child.extras.output), item.token))
    activity = activity._replace(inner=(child.configuration, child.context, child.extras))
    if run.extras.activities.get(item.token):
        run.writable_activities().put(activity)
    if run.exited_children and item.token in run.exited_children:
        run.exited_children[item.token] = activity
    return activity


def _find(run: StepRun, token: str | None, *, even_if_left: bool = False) -> Activity | None:
    activity = run.extras.activities.get(token)
    if activity is None and even_if_left and run.exited_children and token:
        return run.exited_children.get(token)
    return activity


def _drop(run: StepRun, token: str) -> bool:
    if activity := run.extras.activities.get(token):
        run.writable_activities().remove(activity)
    return activity is not None
