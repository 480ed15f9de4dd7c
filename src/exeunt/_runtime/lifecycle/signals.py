"""Everything that asks an actor to end. It changes the actor's state, and runs none of its code."""

from __future__ import annotations

import logging
from functools import partial
from math import inf
from threading import get_ident
from time import monotonic
from typing import TYPE_CHECKING, Any

from exeunt._rules import lifecycle
from exeunt._rules import signals as rules
from exeunt._rules.lifecycle import RUNNING, Life
from exeunt._rules.reasons import ExitReason, Panic
from exeunt._rules.signals import Effect, Sender
from exeunt._runtime.base import alarms, causes
from exeunt._runtime.base.causes import Cause, log
from exeunt._runtime.base.interrupts import Interrupted, calls_actor_code
from exeunt._runtime.base.text import seconds, show
from exeunt._runtime.kernel import Handler
from exeunt._runtime.lifecycle import explanations

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.cell import Cell


class Signal:
    """An exit signal, or with `notice` the news that a linked actor has ended."""

    __slots__ = (
        "cause",
        "effect",
        "from_child",
        "from_parent",
        "link",
        "notice",
        "reason",
        "source",
    )

    def __init__(
        self,
        source: Cell | None,
        reason: ExitReason,
        cause: Cause | None,
        *,
        notice: bool = False,
        from_parent: bool = False,
    ) -> None:
        self.source = source
        self.reason = reason
        self.cause = cause
        self.notice = notice
        self.from_parent = from_parent
        self.from_child = False
        self.link: int | None = None  # the number of the link that a notice came by
        self.effect = Effect.IGNORE  # until it is applied

    @property
    def kills(self) -> bool:
        return rules.is_kill(self.reason, notice=self.notice)


def stop(cell: Cell, reason: ExitReason, cause: Cause) -> None:
    if lifecycle.holds_signals(cell.life):
        cell.hold(partial(stop, cell, reason, cause))
    else:
        _become(cell, lifecycle.stop(cell.life, reason), cause)
        if cell.cleanup is not None and cell.cleanup.calls is not None:
            cell.cleanup.calls.drop_waiting()


def drain(cell: Cell, reason: ExitReason, cause: Cause) -> None:
    """Queue a marker behind the backlog, which stops the actor when it is reached."""
    cell.enqueue((_MARKER, (cell, reason, cause), None, None))
    if cell.interface.has_calls:
        expect_exit(cell)


def expect_exit(cell: Cell) -> None:
    """An exit has been requested, of this actor or of its pool, but has yet to begin."""
    if not cell.dead:
        cell.expect_exit()


def _drained(cell: Cell, reason: ExitReason, cause: Cause) -> None:
    """Unlike a stop, this leaves the calls that wait under a limit to be run."""
    _become(cell, lifecycle.stop(cell.life, reason), cause)


def kill(cell: Cell, why: Cause | None) -> None:
    cell.node.kills_in_transit.pop(cell, None)
    _become(cell, lifecycle.kill(cell.life), Cause("killed", earlier=why))


def send_kill(cell: Cell, why: Cause | None) -> None:
    """`kill`, from any thread. The watchdog is told too, in case the cell's thread is blocked."""
    node = cell.node
    if cell.dead:
        cell.expect_end()
    elif node.thread != get_ident():
        node.check_not_forked()
        node.kills_in_transit.setdefault(cell, monotonic())
        if node.watchdog is not None:
            node.watchdog.kill_sent(cell, why)
    cell.do(kill, why)


def force_exit(cell: Cell, reason: ExitReason, cause: Cause) -> bool:
    """End it as an untrapped signal does: cancel its turn, and skip `on_stop`."""
    return _become(cell, lifecycle.interrupt(cell.life, reason), cause)


def panic(cell: Cell, error: BaseException, where: str) -> None:
    """The actor's own code has raised. If that is `Interrupted`, it is a kill and no panic."""
    if isinstance(error, Interrupted):
        kill(cell, error.why)
    else:
        _panic(cell, causes.capture(error), where)


def panic_beside(cell: Cell, error: BaseException, where: str) -> None:
    """A job or an async resource has raised. Like a stop, that waits for the start to be over."""
    if lifecycle.holds_signals(cell.life) and not isinstance(error, Interrupted):
        cell.hold(partial(_panic, cell, causes.capture(error), where))
    else:
        panic(cell, error, where)


def crash(cell: Cell, error: BaseException, where: str = "the runtime") -> None:
    """The runtime itself has raised, so nothing more of the actor's code can safely run."""
    reason = causes.capture(error)
    if force_exit(cell, reason, causes.of_panic(reason, where)):
        cell.raised = reason
    else:
        explanations.record_cleanup_failure(cell, reason, where)


def shut_down(cell: Cell, reason: ExitReason, by: Cell | None) -> None:
    """A parent's signal, and a kill once the cell's `shutdown_timeout` is up (V3)."""
    cell.expect_end()
    if cell.dead:
        return
    who, why = ("the system", None) if by is None else (str(by), by.cause and by.cause.earlier)
    timeout = cell.settings.shutdown_timeout
    if timeout == 0:
        send_kill(cell, Cause("{} shut it down with shutdown_timeout=0", who, earlier=why))
        return
    if timeout is not None:
        kill_after(
            cell, timeout, Cause("{} gave up waiting after {}", who, seconds(timeout), earlier=why)
        )
    cause = Cause("{} shut it down", who, earlier=why)
    cell.do(receive, Signal(by, reason, cause, from_parent=True))


def kill_after(cell: Cell, timeout: float, why: Cause) -> None:
    """Kill it after `timeout`. The alarm is on the main node, since its own may be blocked."""
    main_node = cell.node.main_node
    if main_node.thread != get_ident():
        main_node.post(_set_kill_alarm, cell, timeout, why)
    else:
        _set_kill_alarm(cell, timeout, why)


def _set_kill_alarm(cell: Cell, timeout: float, why: Cause) -> None:
    main_node = cell.node.main_node
    if cell not in main_node.kill_alarms and not cell.dead:
        alarm = main_node.deadlines.after(timeout, partial(send_kill, cell, why))
        main_node.kill_alarms[cell] = alarm
        if cell.dead:  # on another thread, just now
            spare(cell)


def spare(cell: Cell) -> None:
    """Call off a `kill_after`. Safe on any thread."""
    alarms.cancel(cell.node.kill_alarms.pop(cell, None))


def receive(cell: Cell, signal: Signal, *, late: bool = False) -> None:
    """Take a signal or a notice. A `late` one answers the running turn's link to a dead actor."""
    if cell.dead:
        return
    if signal.source is not None:
        signal.from_parent |= signal.source is cell.parent
        if signal.notice:
            signal.link = cell.need_edges().links.get(signal.source)
    if signal.kills:
        kill(cell, signal.cause)
    elif late or lifecycle.holds_signals(cell.life):
        # Its place in the mailbox is taken now, in case it turns out to need one (S7).
        cell.hold(partial(_apply, cell, signal))
        _queue(cell, signal)
    elif _apply(cell, signal) in (Effect.QUEUE, Effect.DRAIN):
        _queue(cell, signal)


def _apply(cell: Cell, signal: Signal) -> Effect:
    source, reason = signal.source, signal.reason
    if cell.dead:
        return Effect.IGNORE
    if not signal.notice or (source and cell.need_edges().take_notice(source, signal.link)):
        sender = Sender.OTHER
        if signal.from_parent:
            sender = Sender.PARENT
        elif signal.from_child:
            sender = Sender.CHILD
        exiting = cell.life.phase > RUNNING
        signal.effect = rules.effect(
            cell.trap, reason, sender, notice=signal.notice, exiting=exiting
        )

    is_shutdown = signal.from_parent and cell.life.phase > RUNNING
    if (signal.effect is Effect.DRAIN or is_shutdown) and cell.interface.has_calls:
        timeout = cell.settings.shutdown_timeout if signal.from_parent else None
        cell.expect_exit(timeout or inf)
    if signal.effect is Effect.INTERRUPT:
        how = "its parent" if signal.from_parent else "a link" if signal.notice else "a signal"
        force_exit(cell, reason, Cause("ended by {}, with {}", how, reason, earlier=signal.cause))
    elif signal.effect is Effect.LOG:
        log.log(
            logging.WARNING,
            "%s is exiting, so it ignores %s ← %s",
            str(cell),
            show(reason),
            str(signal.cause),
        )
    elif signal.effect is Effect.IGNORE and signal.notice and signal.from_parent:
        cell.node.root.adopt(cell)
    return signal.effect


def _queue(cell: Cell, signal: Signal) -> None:
    to_hook = signal.effect is not Effect.DRAIN and "on_exit_signal" in cell.table.async_hooks
    cell.enqueue((_ASYNC_SIGNAL if to_hook else _SIGNAL, (cell, signal), None, None))


@calls_actor_code
def _reach(cell: Cell, signal: Signal) -> Any:
    """The turn of a signal that has waited in the mailbox."""
    if signal.effect is Effect.QUEUE:
        return cell.actor.on_exit_signal(cell.describe_signal(signal))
    if signal.effect is Effect.DRAIN:
        _drained(cell, signal.reason, Cause("stopped with {}", signal.reason, earlier=signal.cause))
    return None


def _panic(cell: Cell, reason: Panic, where: str) -> None:
    if _become(cell, lifecycle.panic(cell.life, reason), causes.of_panic(reason, where)):
        cell.raised = reason
    else:
        explanations.record_cleanup_failure(cell, reason, where)
    if (calls := cell.calls) is not None:
        calls.cancel_all()


def _become(cell: Cell, life: Life, cause: Cause) -> bool:
    """Move to the life that the rules have chosen. Returns whether that is a change."""
    before = cell.life
    if life is before:
        return False
    cell.cause = cause
    cell.set_life(life)
    if life.force and not before.force:
        cell.cancel_turn(cause)
        if cell.cleanup is not None:
            cell.cleanup.cancel_work()
    elif cell.cleanup is not None and cell.cleanup.calls is not None:
        cell.expect_exit()
    if cell.followers:
        cell.report()
    cell.wake()
    return True


_MARKER = Handler("drain", _drained)
_SIGNAL = Handler("on_exit_signal", _reach)
_ASYNC_SIGNAL = Handler("on_exit_signal", _reach, is_async=True)
