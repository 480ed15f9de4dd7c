"""Runs an actor's code, one turn at a time, and takes it through the phases of its life."""

from __future__ import annotations

from asyncio import CancelledError
from collections.abc import Coroutine
from functools import partial
from time import perf_counter
from types import CoroutineType
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from exeunt._rules import lifecycle
from exeunt._rules.lifecycle import EXITING, RUNNING, STARTING
from exeunt._runtime.api.context import Context
from exeunt._runtime.base.causes import Cause, log
from exeunt._runtime.base.errors import StartAborted
from exeunt._runtime.base.interrupts import calls_actor_code
from exeunt._runtime.base.text import seconds, show
from exeunt._runtime.lifecycle import exits, leases, signals
from exeunt._runtime.lifecycle.spawning import start_clock, started
from exeunt._runtime.messaging.handlers import Handler
from exeunt._runtime.messaging.reply import Later
from exeunt._runtime.messaging.requests import BEGUN

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.cell import Cell
    from exeunt._runtime.messaging.handlers import Message

Turn: TypeAlias = Coroutine[Any, Any, Any]

# After this many messages, an actor goes to the back of the ready queue.
_BATCH = 128


def step(cell: Cell, until: float, in_task: bool) -> Turn | None:
    """Do what `cell` has to do, in its own context: at least one turn, and more up to `until`.

    Only the actor's own task can run an async turn. Called from there, this returns the turn;
    called from anywhere else, it wakes that task.
    """
    cell.busy = True
    try:
        turn = _take_messages(cell, until, in_task) if cell.serving else None
        if turn is None and not cell.serving:
            turn = _follow_life(cell, in_task)
    except BaseException as error:
        turn = None
        _recover(cell, error)

    if turn is None:
        cell.busy = False
        if cell.mailbox and cell.serving:
            cell.node.scheduler.enqueue(cell)
        return None
    if in_task:
        return turn
    _wake_task(cell, None if turn is _NEEDS_TASK else turn)
    return None


def take_over(cell: Cell, result: object, error: BaseException | None) -> None:
    """See to the outcome of a handler that the scheduler called on the spot."""
    if not _is_coroutine(result):
        end_turn(cell, result, error)
    elif turn := _unless_cancelled(cell, result):
        _wake_task(cell, turn)
        return
    cell.busy = False


def end_turn(cell: Cell, result: object, error: BaseException | None) -> None:
    """The running turn has returned `result`, or raised `error`."""
    handler, request = cell.turn, cell.request
    assert handler is not None
    cell.request = None
    if cell.leased:
        leases.end(cell)
    if handler.tokens:
        handler.reset_carried()
    if cell.life.force:
        if error is not None and not isinstance(error, CancelledError):
            signals.panic(cell, error, f"{handler.name}()")
    elif error is None:
        if request is not None:
            if isinstance(result, Later):
                request.put_off(cell, result)
            else:
                request._finish(result)
        elif handler is _START:
            started(cell)
        return
    elif isinstance(error, handler.raises):
        if request is None or not request._fail(error):
            log.warning(
                "%s raised %s in %s(), with no caller to tell", str(cell), show(error), handler.name
            )
        return
    elif handler is _START and isinstance(error, StartAborted):
        cause = Cause("ended with {}", error.reason, earlier=error._cause_chain)
        signals.interrupt(cell, error.reason, cause)
    else:
        signals.panic(cell, error, f"{handler.name if cell.actor is not None else '__init__'}()")
    if request is not None:
        cell.add_pending(request)


def _wake_task(cell: Cell, turn: Turn | None) -> None:
    if cell.runner is None:
        cell.runner = cell.node.scheduler.runner(cell, step, end_turn)
    cell.runner.resume(turn)


@calls_actor_code
def _take_messages(cell: Cell, until: float, in_task: bool) -> Turn | None:
    mailbox = cell.mailbox
    actor = cell.actor
    untimed = cell.fast_thread or cell.settings.turn_timeout is None
    left = _BATCH
    while mailbox:
        handler = mailbox[0][0]
        if handler.quick and untimed:
            # The common case of `_begin` and `end_turn`, in line. Taking a `send` that has waited
            # for room answers it, so only the message as taken says whether there is a request.
            _, args, kwargs, request = mailbox.popleft()
            if request is not None:
                request.stage = BEGUN
                if request._outcome:
                    if perf_counter() > until:
                        break
                    continue
                cell.request = request
            cell.turn = handler
            try:
                if kwargs:
                    result = getattr(actor, handler.name)(*args, **kwargs)
                else:
                    result = getattr(actor, handler.name)(*args)
            except BaseException as error:
                end_turn(cell, None, error)
            else:
                if result is not None and _is_coroutine(result):
                    return _unless_cancelled(cell, result)
                if request is not None:
                    end_turn(cell, result, None)
        elif handler.is_async and not in_task:
            return _NEEDS_TASK
        elif turn := _begin(cell, mailbox.popleft(), cell.settings.turn_timeout):
            return turn
        left -= 1
        if not (mailbox and left and cell.serving) or perf_counter() > until:
            break
    if not mailbox and not in_task and cell.settings.mailbox is None:
        cell.mailbox = None  # an empty deque is over half a kilobyte
    return None


def _follow_life(cell: Cell, in_task: bool) -> Turn | None:
    """Start, apply what was held, or go on with the exit, as far as that can go without waiting."""
    while not cell.serving:
        phase = cell.life.phase
        if phase is STARTING:
            if cell.awaiting_name:
                break
            if turn := _begin(cell, (_START, (cell,), None, None), cell.settings.start_timeout):
                start_clock(cell)
                return turn
        elif cell.held is not None:
            cell.apply_held()
        elif phase is RUNNING:
            cell.serving = True
        elif cell.dead:
            exits.proceed(cell)
            break
        elif cell.runner is not None and not in_task:
            return _NEEDS_TASK  # so that the task has ended by the time the actor has
        elif phase is EXITING and not cell.life.force:
            if cell.cleanup is not None:
                cell.cleanup.cancel_work()
            cell.life = lifecycle.advance(cell.life)
            if cell.table.cls.on_stop is cell.table.cls._exeunt_no_on_stop:
                exits.die(cell)
            elif turn := _begin(cell, (_STOP, (cell,), None, None), cell.settings.turn_timeout):
                return turn
        else:
            exits.die(cell)
    return None


@calls_actor_code
def _begin(cell: Cell, message: Message, timeout: float | None) -> Turn | None:
    """Run a plain turn to its end, or make the coroutine of an async one."""
    handler, args, kwargs, request = message
    if request is not None:
        request.stage = BEGUN
        if request._outcome:
            return None
    cell.turn, cell.request = handler, request
    if handler.carried:
        handler.set_carried()
    began = 0.0
    if timeout is not None:
        if cell.node.watchdog is not None:
            leases.begin(cell, timeout, _outlasted(handler, timeout))
        began = cell.node.deadlines.now()
    result = error = None
    try:
        call = handler.invoke or getattr(cell.actor, handler.name)
        result = call(*args, **kwargs) if kwargs else call(*args)
    except BaseException as raised:
        error = raised
    if type(result) is CoroutineType and not cell.life.force:
        return result
    if result is not None and _is_coroutine(result):
        return _unless_cancelled(cell, result)
    # Nothing can interrupt a plain turn, but one that was too long still has its consequence.
    if timeout is not None and cell.node.deadlines.now() - began > timeout:
        signals.kill(cell, _outlasted(handler, timeout))
    end_turn(cell, result, error)
    return None


def _outlasted(handler: Handler, timeout: float) -> Cause:
    option = "start_timeout" if handler is _START else "turn_timeout"
    return Cause("{}() outlasted its {} of {}", handler.name, option, seconds(timeout))


def _is_coroutine(result: object) -> bool:
    kind = type(result)
    if kind is CoroutineType:
        return True
    # Compiled code has coroutine types of its own. A Reply is one too, but is forwarded.
    if isinstance(result, Later):
        return result._holds_turn
    return kind not in DATA and isinstance(result, Coroutine)


def _unless_cancelled(cell: Cell, turn: Any) -> Turn | None:
    if not cell.life.force:
        return turn  # type: ignore[no-any-return]
    turn.close()
    end_turn(cell, None, None)
    return None


@calls_actor_code
def _start(cell: Cell) -> Any:
    assert cell.start is not None and cell.start.spec is not None
    spec, cell.start.spec = cell.start.spec, None
    actor = spec._table.cls(*spec._args, **spec._kwargs)
    _set_attribute(actor, "_exeunt_ctx", Context(cell))
    cell.actor = actor
    return None if cell.life.force else actor.on_start()


@calls_actor_code
def _stop(cell: Cell) -> Any:
    return cell.actor.on_stop(cell.life.reason)


def _recover(cell: Cell, error: BaseException) -> None:
    """The runtime's own code has raised, or a Ctrl-C has landed in it."""
    if cell.request is not None:
        cell.add_pending(cell.request)
        cell.request = None
    first = cell.cleanup_failure is None
    signals.crash(cell, error)
    if first:
        cell.node.scheduler.enqueue(cell)
    if isinstance(error, KeyboardInterrupt):
        cell.node.loop.call_soon(partial(_raise, error))


def _raise(error: BaseException) -> None:
    raise error


_set_attribute = object.__setattr__  # the class may be frozen
_START = Handler("on_start", _start)
_STOP = Handler("on_stop", _stop)
_NEEDS_TASK = cast(Turn, object())
DATA = frozenset({type(None), bool, int, float, str, bytes, tuple, list, dict})
