"""A whole step: through a machine's middleware, and on to its children and back.

A child runs within its parent's step, so they commit together or not at all. As in XState, each
gets its mail only once the sender is stable.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial

from exeunt.charts._compiled import CompiledMachine
from exeunt.charts._engine import Run, ready
from exeunt.charts._errors import show
from exeunt.charts._scope import Scope, Unending
from exeunt.charts._state import USUAL, Standing, Wait
from exeunt.charts._step import Event, Invocation, SendParent, SendTo, Step
from exeunt.charts._trace import Result, StepError, Trace
from exeunt.charts._tree import Call

Work = Callable[[Run], None]
# Events for the parent. One with a token ends that invocation, unless it has been left by then.
Inbox = deque[tuple[Event, str | None]]

DEEPEST_CHILD = 32


def perform(
    machine: CompiledMachine,
    standing: Standing,
    event: Event,
    scope: Scope,
    work: Work,
    parent: Run | None = None,
    layer: int = 0,
) -> Run:
    """Do `work` under the machine's middleware, from `layer` inward."""
    run = Run(machine, standing, event, scope)
    if parent is not None:
        run.budget, run.depth = parent.budget, parent.depth + 1
    if scope._mortal:
        run.check()
    if layer < len(machine._middleware):
        inward = partial(perform, machine, standing, event, work=work, parent=parent)
        return _through(machine._middleware[layer], run, partial(inward, layer=layer + 1))
    work(run)
    if run.mail:
        _exchange(run, deque())
    if scope._mortal:
        run.check()
    return run


def _through(middleware: Call, outer: Run, inward: Callable[[Scope], Run]) -> Run:
    """The last `proceed` counts. With none, the event is ignored."""
    outcomes: list[Run | StepError] = []

    def proceed(scope: Scope = outer.scope) -> Result:
        if not isinstance(scope, Scope):
            raise TypeError(f"proceed() takes a Scope, not {show(scope)}.")
        try:
            run = inward(Unending(scope.values) if isinstance(outer.scope, Unending) else scope)
        except StepError as error:
            outcomes.append(error)
            raise
        outcomes.append(run)
        return run.result()

    try:
        step = Step(outer.context, outer.event, None, outer.scope)
        returned = middleware.function(step, proceed)
        if returned is not None and type(returned) is not Result:
            ready(returned)
    except BaseException as error:
        if error not in outcomes:
            raise outer.stopped(middleware, error) from error
        raise
    last = outcomes[-1] if outcomes else outer
    if isinstance(last, StepError):
        raise last
    if not last.configuration.active:
        raise outer.failed(f"the middleware {show(middleware.name)} did not call proceed().")
    outer.log = last.log
    outer.check()
    return last


def conclude(token: str, run: Run) -> None:
    """Work: a timer or an invocation, perhaps a child's, has ended with the run's event."""
    token, _, below = token.partition("/")
    if not below:
        if _drop(run, token):
            run.outcome = "committed"
            run.handle()
    elif wait := _find(run, token):
        inbox: Inbox = deque()
        _step_child(run, wait, run.event, partial(conclude, below), inbox)
        _exchange(run, inbox)


def _exchange(run: Run, inbox: Inbox) -> None:
    while run.mail or inbox:
        if run.mail:
            _deliver(run, *run.mail.popleft(), inbox)
            continue
        event, token = inbox.popleft()
        if token is None or _drop(run, token):
            run.turn_to(event)
            run.handle()


def _deliver(run: Run, letter: SendTo | None, token: str | None, inbox: Inbox) -> None:
    if letter is None:
        if (wait := _find(run, token)) and wait.inner is None:
            _start_child(run, wait, inbox)
        return
    wait = _find(run, token, even_if_left=True) if token else run.rest.waits.invoked(letter.to)
    if wait is None or getattr(wait.item, "machine", None) is None:
        raise run.failed(f"no child machine is running under the id {show(letter.to)}.")
    if run.rest.hosted:
        run.effects.append(SendTo(wait.item.token, letter.event, letter.payload))
        return
    if wait.inner is None:
        wait = _start_child(run, wait, inbox)
    _step_child(run, wait, Event(letter.event, letter.payload), Run.handle, inbox)


def _start_child(run: Run, wait: Wait, inbox: Inbox) -> Wait:
    assert isinstance(wait.item, Invocation) and wait.item.machine is not None
    machine = wait.item.machine
    unborn = wait._replace(inner=(machine._planner.nowhere, machine._context, USUAL))
    return _step_child(run, unborn, Event("xstate.init", wait.item.step.params), Run.begin, inbox)


def run_child(run: Run, item: Invocation, inner: Standing, event: Event, work: Work) -> Run:
    assert item.machine is not None
    run.spend()
    if run.depth >= DEEPEST_CHILD:
        raise run.failed(f"child machines are nested over {DEEPEST_CHILD} deep.")
    try:
        child = perform(item.machine, inner, event, run.scope, work, run)
    except StepError as error:
        error.trace = Trace(run.first.type, error.trace.outcome, [*run.log, (item.id, error.trace)])
        raise
    run.budget = child.budget
    run.log.append((item.id, child.result().trace))
    return child


def _step_child(run: Run, wait: Wait, event: Event, work: Work, inbox: Inbox) -> Wait:
    item, inner = wait.item, wait.inner
    assert isinstance(item, Invocation) and inner is not None
    child = run_child(run, item, inner, event, work)
    if child.outcome == "committed":
        run.outcome = "committed"
    for effect in child.effects:
        if isinstance(effect, SendParent):
            inbox.append((Event(effect.event, effect.payload), None))
        else:
            run.effects.append(effect)
    if inner[2].status == "active" != (status := child.rest.status):
        inbox.append((Event(f"xstate.{status}.actor.{item.id}", child.rest.output), item.token))
    wait = wait._replace(inner=(child.configuration, child.context, child.rest))
    if run.rest.waits.get(item.token):
        run.own_waits().put(wait)
    if run.departed and item.token in run.departed:
        run.departed[item.token] = wait
    return wait


def _find(run: Run, token: str | None, *, even_if_left: bool = False) -> Wait | None:
    wait = run.rest.waits.get(token)
    if wait is None and even_if_left and run.departed and token:
        return run.departed.get(token)
    return wait


def _drop(run: Run, token: str) -> bool:
    if wait := run.rest.waits.get(token):
        run.own_waits().remove(wait)
    return wait is not None
