"""An actor's life around its turns: `on_start`, `on_stop`, time limits, and turns that fail.

The kernel runs every turn. These functions are the hooks that it calls on a `Cell`.
"""

from __future__ import annotations

from asyncio import CancelledError
from functools import partial
from typing import TYPE_CHECKING, Any

from exeunt._rules import lifecycle
from exeunt._rules.lifecycle import EXITING, STARTING
from exeunt._runtime.base import alarms
from exeunt._runtime.base.causes import Cause, log
from exeunt._runtime.base.errors import StartAborted
from exeunt._runtime.base.interrupts import calls_actor_code
from exeunt._runtime.base.text import coroutine_stack, seconds, show
from exeunt._runtime.kernel import NEEDS_TASK, Handler, Runner
from exeunt._runtime.lifecycle import exits, signals
from exeunt._runtime.lifecycle.canceller import Canceller
from exeunt._runtime.lifecycle.events import ActorStarted
from exeunt._runtime.lifecycle.ref import Ref

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.cell import Cell
    from exeunt._runtime.messaging.handlers import Message
    from exeunt._runtime.messaging.requests import Request


def advance(cell: Cell) -> Message | None:
    """Start, apply what was held, or go on with the exit, as far as that can go without waiting."""
    while not cell.serving:
        life = cell.life
        if life.phase is STARTING:
            assert cell.start is not None
            return None if cell.start.awaiting_name else (_START, (cell,), None, None)
        if cell.held is not None:
            cell.apply_held()
            continue
        if not cell.dead:
            if (
                cell.cleanup is not None
                and not life.force
                and (calls := cell.cleanup.calls)
                and calls.is_busy()
            ):
                break  # the last of them wakes it
            if cell.runner is not None and not cell.runner.in_task:
                return NEEDS_TASK  # type: ignore[no-any-return]  # so that it ends with the actor
            if life.phase is EXITING and not life.force:
                if cell.cleanup is not None:
                    cell.cleanup.cancel_work()
                cell.set_life(lifecycle.advance(life))
                cls = cell.table.cls
                if cls.on_stop is not cls._exeunt_no_on_stop:
                    return _STOP, (cell,), None, None
            exits.die(cell)
        exits.proceed(cell)
        break
    return None


# The start.


@calls_actor_code
def _start(cell: Cell) -> Any:
    start, node, timeout = cell.start, cell.node, cell.settings.start_timeout
    assert start is not None and start.spec is not None
    spec, start.spec = start.spec, None
    if timeout is not None and node.leases is not None:
        node.leases.begin_turn(cell, timeout, _outlasted(_START, timeout))
    clock = node.deadlines
    began = clock.now()
    result = None
    try:
        actor = spec._table.cls(*spec._args, **spec._kwargs)
        _set_attribute(actor, "_exeunt_ctx", cell)
        cell.set_actor(actor)
        if not cell.life.force:
            result = actor.on_start()
    finally:
        if result is not None:
            start_clock(cell)
        # Nothing can interrupt plain code, but a start that was too long has its consequence.
        if timeout is not None and clock.now() - began > timeout:
            signals.kill(cell, _outlasted(_START, timeout))
    return result


def start_clock(cell: Cell) -> None:
    """Begin the `start_timeout`. A start that never waits needs no alarm."""
    start, timeout = cell.start, cell.settings.start_timeout
    if start is not None and start._alarm is None and timeout is not None:
        start._alarm = cell.node.deadlines.after(timeout, partial(_start_too_slow, cell, timeout))


def _start_too_slow(cell: Cell, timeout: float) -> None:
    what = "the wait for its name" if cell.start and cell.start.awaiting_name else "on_start()"
    signals.send_kill(cell, Cause("{} outlasted its start_timeout of {}", what, seconds(timeout)))


def started(cell: Cell) -> None:
    """`on_start` has returned."""
    start, cell.start = cell.start, None
    assert start is not None
    cell.set_life(lifecycle.start(cell.life))
    node = cell.node
    ref: Ref[Any] = Ref(cell, cell.interface.cls.ask_timeout)
    if cell.followers:
        cell.report()
    if node.subscribers.active and cell.announces:
        node.emit(ActorStarted(ref))
    if cell.settings.name is not None:
        node.main_node.call(node.names.hand_over, cell)
    start._finish(ref)


@calls_actor_code
def _stop(cell: Cell) -> Any:
    return cell.actor.on_stop(cell.life.reason)


# The beginning and the end of a turn.


def turn_began(cell: Cell) -> None:
    handler, timeout = cell.turn, cell.settings.turn_timeout
    assert handler is not None
    if handler.carries:
        handler.set_carried()
    if timeout is not None and handler is not _START:
        resume_clock(cell, timeout)


def resume_clock(cell: Cell, time_left: float) -> None:
    """The running turn has so much of its `turn_timeout` left."""
    node, timeout = cell.node, cell.settings.turn_timeout
    assert cell.turn is not None and timeout is not None
    if node.leases is not None:
        node.leases.begin_turn(cell, time_left, _outlasted(cell.turn, timeout))
    node.turn_alarms[cell] = node.deadlines.after(time_left, partial(_turn_too_slow, cell))


def pause_clock(cell: Cell) -> float | None:
    """Stop the running turn's `turn_timeout`, and return what is left. If nothing is, it rings."""
    node = cell.node
    alarm = node.turn_alarms.get(cell)
    if alarm is None or (time_left := alarm[0] - node.deadlines.now()) <= 0:
        return None
    alarms.cancel(node.turn_alarms.pop(cell))
    if node.leases is not None:
        node.leases.end_turn(cell)
    return float(time_left)


def turn_ended(
    cell: Cell, request: Request | None, result: object, error: BaseException | None
) -> bool:
    handler = cell.turn
    assert handler is not None
    node = cell.node
    if error is not None or node.turn_alarms or node.cancellers:
        _stop_clocks(cell, failed=error is not None)
    if node.leases is not None:
        node.leases.end_turn(cell)
    if handler.carries:
        handler.reset_carried()
    if error is not None:
        handler_raised(cell, handler, request, error)
    elif not cell.life.force:
        if handler is _START:
            started(cell)
        return True
    if request is not None and not request._outcome:
        cell.add_pending(request)
    return False


def handler_raised(
    cell: Cell, handler: Handler, request: Request | None, error: BaseException
) -> None:
    """In a turn or a concurrent call. Only a declared error answers `request`."""
    if cell.life.force:
        if not isinstance(error, CancelledError):
            signals.panic(cell, error, f"{handler.name}()")
    elif isinstance(error, handler.raises):
        if request is None or not request._fail(error):
            log.warning(
                "%s raised %s in %s(), with no caller to tell", str(cell), show(error), handler.name
            )
    elif handler is _START and isinstance(error, StartAborted):
        cause = Cause("ended with {}", error.reason, earlier=error._cause_chain)
        signals.force_exit(cell, error.reason, cause)
    else:
        signals.panic(cell, error, f"{handler.name if cell.actor is not None else '__init__'}()")


def _stop_clocks(cell: Cell, *, failed: bool) -> None:
    node = cell.node
    if alarm := node.turn_alarms.pop(cell, None):
        alarms.cancel(alarm)
        if node.deadlines.now() > alarm[0]:
            _turn_too_slow(cell)  # it kept the loop, so the alarm could not ring
    if canceller := node.cancellers.pop(cell, None):
        canceller.stop()
    elif failed and cell.runner is not None:
        while cell.runner.task.cancelling():
            cell.runner.task.uncancel()  # or a TaskGroup in on_stop would think itself cancelled


def _turn_too_slow(cell: Cell) -> None:
    assert cell.turn is not None and cell.settings.turn_timeout is not None
    signals.kill(cell, _outlasted(cell.turn, cell.settings.turn_timeout))


def _outlasted(handler: Handler, timeout: float) -> Cause:
    option = "start_timeout" if handler is _START else "turn_timeout"
    return Cause("{}() outlasted its {} of {}", handler.name, option, seconds(timeout))


# Cancellation, and faults.


def cancel_turn(cell: Cell, why: Cause) -> None:
    """The actor has been killed or forced to exit. A running turn has a grace to end in."""
    node, runner = cell.node, cell.runner
    if runner is not None and runner.coroutine is not None:
        node.cancellers[cell] = Canceller(cell, runner.task, partial(_abandon, cell, runner))
    if node.leases is not None and cell.busy:
        node.leases.begin_turn(cell, 0, Cause("it went on after it was cancelled", earlier=why))


def _abandon(cell: Cell, runner: Runner) -> None:
    """The turn has outlasted the grace. The exit goes on without it, but cannot settle (X4)."""
    assert cell.turn is not None
    cleanup = cell.need_cleanup()
    cleanup.running.add(runner)
    cleanup.report_stuck(runner, f"{cell.turn.name}()", coroutine_stack(runner.coroutine))
    runner.task.add_done_callback(lambda _: cleanup.gone(runner), context=cell.node.context)
    cell.abandon_turn()
    exits.die(cell)
    cell.wake()


def task_cancelled(cell: Cell, error: CancelledError) -> None:
    """Between turns, a cancellation that is not the runtime's or a teardown's is a panic (X2)."""
    cell.node.root.notice_teardown()
    runner = cell.runner
    if runner is not None and runner.coroutine is None and not cell.life.force:
        runner.task.uncancel()
        signals.panic(cell, error, "its idle task")


def crashed(cell: Cell, error: BaseException) -> None:
    is_first = cell.cleanup_failure is None  # or else the exit itself is what keeps failing
    signals.crash(cell, error)
    if is_first:
        cell.wake()
    if isinstance(error, KeyboardInterrupt):
        cell.node.loop.call_soon(_raise, error)


def _raise(error: BaseException) -> None:
    raise error


_set_attribute = object.__setattr__  # the class may be frozen
_START = Handler("on_start", _start)
_STOP = Handler("on_stop", _stop)
