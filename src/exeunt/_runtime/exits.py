"""The end of an actor's life (X1): the death point, publication and settling."""

from __future__ import annotations

from typing import TYPE_CHECKING

from exeunt._rules import lifecycle
from exeunt._rules.lifecycle import PUBLISHED, RELEASING
from exeunt._rules.reasons import Normal
from exeunt._rules.signals import hears_of_failed_start
from exeunt._runtime import alarms, causes, delivery, links, signals
from exeunt._runtime.causes import Cause
from exeunt._runtime.events import ActorExited
from exeunt._runtime.text import seconds

if TYPE_CHECKING:
    from exeunt._runtime.cell import Cell


def die(cell: Cell) -> None:
    """The death point, in one step."""
    if cell.settings.name is not None:
        # First, so that a sender on another thread finds either the actor or its hold.
        cell.node.names.vacate(cell)
    if cell.edges is not None or cell.parent is not None:
        links.close(cell)
    cell.life = lifecycle.advance(cell.life)
    cell.dead = True
    cell.express = 0
    alarms.cancel(cell.kill_alarm)
    cell.kill_alarm = None
    if cell.held is not None:
        cell.apply_held()
    if cell.start is not None:
        alarms.cancel(cell.start.alarm)
        cell.start.spec = None
    if cell.belongings is not None:
        cell.belongings.cancel_work()

    for message in cell.take_backlog():
        handler, _, _, request = message
        if request is not None and request._outcome:
            continue
        if handler.invoke is None:
            cell.discard(message, "dropped")
        if request is not None:
            cell.owe(request)
    if cell.owed:
        _fail_requests(cell)


def proceed(cell: Cell) -> None:
    """Take a dead actor as far toward settling as it can go for now."""
    belongings = cell.belongings
    if cell.life.phase is RELEASING:
        if belongings is not None and not belongings.release():
            return
        _publish(cell)
    if cell.life.phase is not PUBLISHED:
        return
    if not cell.children and not (belongings and belongings.running):
        _settle(cell)
    elif cell.stuck != bool(belongings and (belongings.overdue or belongings.stuck_children)):
        _set_stuck(cell, not cell.stuck)
        _tell_watchers(cell)


def _fail_requests(cell: Cell) -> None:
    """Fail the open requests, except those of callers that are still to get a link's notice."""
    assert cell.life.reason is not None and cell.owed is not None
    story = causes.story(cell)
    linked = cell.edges.links if cell.edges is not None else ()
    for request in list(cell.owed):
        if request.caller not in linked:
            cell.owed.pop(request, None)
            if not request._outcome:
                delivery.fail(request, cell.life.reason, story)


def _publish(cell: Cell) -> None:
    cell.actor = None
    cell.life = life = lifecycle.advance(cell.life)
    assert life.reason is not None
    node, parent = cell.node, cell.parent
    if type(life.reason) is not Normal or cell.start is not None:
        causes.log_exit(cell)
    if node.subscribers.active:
        node.emit(ActorExited(cell.ref, life.reason))

    for child in cell.children or ():
        timeout = lifecycle.orphan_timeout(child.settings.shutdown_timeout)
        if timeout is not None:
            why = Cause(
                "it outlived its parent by {}", seconds(timeout), earlier=causes.story(cell)
            )
            signals.kill_after(child, timeout, why)
    started = cell.start is None
    if cell.edges is not None:
        heard = parent is not None and (started or hears_of_failed_start(parent.trap))
        links.notify(cell, life.reason, tell_parent=heard and cell.ward is None)
    if cell.ward is not None and started:
        cell.ward.exited(cell)
    if cell.owed:
        _fail_requests(cell)
    if cell.watchers:
        _tell_watchers(cell)


def _settle(cell: Cell) -> None:
    if cell.stuck:
        _set_stuck(cell, False)
    cell.life = lifecycle.advance(cell.life)
    if cell.settings.name is not None:
        cell.node.names.free(cell)
    root, parent = cell.node.root, cell.parent
    if cell in root.children:
        root.forget(cell)
    elif parent is not None and parent.children is not None:
        del parent.children[cell]
        if parent.dead:
            parent.wake()
    if cell.watchers or cell.start is not None:
        _tell_watchers(cell)
    cell.context = cell.parent = cell.ward = cell.turn = cell.start = None
    cell.children = cell.edges = cell.watchers = cell.belongings = cell.owed = None


def _set_stuck(cell: Cell, stuck: bool) -> None:
    cell.stuck = stuck
    parent = cell.parent
    if parent is not None and cell not in cell.node.root.children:
        siblings = parent.need_belongings().stuck_children
        (siblings.add if stuck else siblings.discard)(cell)
        if parent.dead:
            parent.wake()


def _tell_watchers(cell: Cell) -> None:
    if cell.start is not None and (cell.stuck or cell.life.phase > PUBLISHED):
        cell.start.fail()
    for watcher in list(cell.watchers or ()):
        watcher()
