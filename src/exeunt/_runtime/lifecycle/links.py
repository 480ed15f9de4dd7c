"""Links and monitors. Each side changes only its own end, on its own node."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from exeunt._rules.reasons import NO_PROC, ExitReason
from exeunt._runtime.base.causes import Cause
from exeunt._runtime.base.interrupts import calls_actor_code
from exeunt._runtime.kernel import Handler
from exeunt._runtime.lifecycle import explanations, signals
from exeunt._runtime.lifecycle.notices import Down, Monitor
from exeunt._runtime.lifecycle.signals import Signal
from exeunt._runtime.messaging.reply import Reply

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.cell import Cell


def link(cell: Cell, peer: Cell, result: Reply[bool] | None = None) -> None:
    """Link two actors. If `peer` is dead, `result` is told so, or without one `cell` is (S5)."""
    edges = cell.need_edges()
    if peer is not cell and peer not in edges.links and edges.link(peer):
        peer.do(accept_link, cell, result)
    elif result is not None:
        result._finish(not (cell.dead or peer.dead))


def unlink(cell: Cell, peer: Cell) -> None:
    if cell.need_edges().begin_unlink(peer):
        peer.do(accept_unlink, cell)


def monitor(cell: Cell, target: Cell) -> Monitor:
    """A monitor of a proxy goes no further, since a proxy is published when its actor is."""
    watch = Monitor(cell, target)
    if cell.need_edges().monitor(watch):
        target.node.call(_accept_monitor, watch)
    return watch


def demonitor(watch: Monitor, *, flush: bool) -> None:
    watch._flushed |= flush
    if watch._watcher.need_edges().demonitor(watch):
        watch._target.node.call(_drop_monitor, watch)


def close(cell: Cell) -> None:
    """The death point: from now on, a link or a monitor comes too late."""
    for watch in cell.need_edges().close():
        watch._target.node.call(_drop_monitor, watch)


def notify(cell: Cell, reason: ExitReason, *, tell_parent: bool) -> None:
    """Publication: tell the links, the monitors and the children."""
    peers, watches = cell.need_edges().publish()
    if cell.parent is not None and not tell_parent and cell.parent in peers:
        del peers[cell.parent]
        cell.parent.node.call(drop_link, cell.parent, cell)
    cause_chain = explanations.cause_chain(cell)
    # An unlinked child is told too. It finds no link, and so passes to the system.
    for peer in {**peers, **(cell.children or {})}:
        notice = Signal(cell, reason, cause_chain, notice=True)
        notice.from_child = peer is cell.parent
        peer.do(signals.receive, notice)
    for watch in watches:
        watch._watcher.node.call_urgently(_receive_down, watch, reason)


def accept_link(cell: Cell, peer: Cell, result: Reply[bool] | None) -> None:
    if not cell.need_edges().accept_link(peer):
        peer.do(link_refused, cell, result)
    elif result is not None:
        result._finish(True)


def link_refused(cell: Cell, peer: Cell, result: Reply[bool] | None) -> None:
    if result is not None:
        drop_link(cell, peer)
        result._finish(False)
    else:
        cause = Cause("{} had already ended", str(peer), earlier=explanations.cause_chain(peer))
        signals.receive(cell, Signal(peer, NO_PROC, cause, notice=True), late=True)


def accept_unlink(cell: Cell, peer: Cell) -> None:
    drop_link(cell, peer)
    peer.do(end_unlink, cell)


def end_unlink(cell: Cell, peer: Cell) -> None:
    cell.need_edges().end_unlink(peer)


def drop_link(cell: Cell, peer: Cell) -> None:
    cell.need_edges().unlink(peer)


def _accept_monitor(watch: Monitor) -> None:
    if not watch._target.need_edges().accept_monitor(watch):
        # Held, so that a demonitor later in the same turn still stops it (S6).
        watcher = watch._watcher
        watcher.node.call(watcher.hold, partial(_receive_down, watch, NO_PROC))


def _drop_monitor(watch: Monitor) -> None:
    watch._target.need_edges().drop_monitor(watch)


def _receive_down(watch: Monitor, reason: ExitReason) -> None:
    cell = watch._watcher
    if cell.need_edges().demonitor(watch):
        handler = _ASYNC_DOWN if "on_down" in cell.table.async_hooks else _DOWN
        cell.enqueue((handler, (watch, reason), None, None))


@calls_actor_code
def _reach_down(watch: Monitor, reason: ExitReason) -> Any:
    if watch._flushed:
        return None
    return watch._watcher.actor.on_down(Down(watch, watch._target.ref, reason))


_DOWN = Handler("on_down", _reach_down)
_ASYNC_DOWN = Handler("on_down", _reach_down, is_async=True)
