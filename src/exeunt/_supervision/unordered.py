"""Independent children, which start, restart and stop without waiting for one another."""

from __future__ import annotations

import asyncio
from collections.abc import Hashable
from functools import partial
from typing import Any

from exeunt._rules.lifecycle import RUNNING, SETTLED
from exeunt._rules.reasons import SHUTDOWN, ExitReason
from exeunt._runtime import (
    ActorStuck,
    Cell,
    Context,
    Deferred,
    Failed,
    Ref,
    Reply,
    SettledWait,
    Spec,
    check_spec,
    stuck_error,
)
from exeunt._supervision.child import Child, id_of, refusal
from exeunt._supervision.children import Children

_BETWEEN_YIELDS = 500


def check_child(spec: Spec[Any]) -> None:
    check_spec(spec)
    if spec._settings.significant:
        raise ValueError(f"{spec!r} is significant, which needs auto_shutdown. Use a Supervisor.")


class UnorderedChildren(Children):
    """The children of a `DynamicSupervisor` or a `Pool`.

    While the supervisor runs, no turn of it awaits: the outcome of a start or a stop comes back
    through the mailbox. A child stays in `children`, and counts toward the limit, until its last
    actor has settled.
    """

    def __init__(
        self, ctx: Context[Any], max_children: int | None, max_restarts: int | None, period: float
    ) -> None:
        super().__init__(ctx, max_restarts, period)
        self._max_children = max_children
        self._leaving: set[Child] = set()  # removed, but not yet settled
        # Calls of `add` that wait for the child with their id to finish starting or leaving.
        self._waiting: dict[Child, list[tuple[Spec[Any], Deferred[Ref[Any]], bool]]] = {}

    def child_gone(self, child: Child) -> None:
        """A child has been removed."""

    def listed(self) -> list[Child]:
        return [child for child in self.children.values() if child not in self._leaving]

    def add(self, spec: Spec[Any], answer: Deferred[Ref[Any]], *, share: bool) -> None:
        """Start a child. With `share`, answer with the child that has its id, if there is one."""
        holder = self.children.get(id_of(spec))
        cell = holder.cell if holder else None
        if holder is None:
            self._add(spec, answer)
        elif cell is not None and cell.stuck:
            answer.fail(stuck_error(cell))
        elif share and cell is not None and holder.running and cell.life.phase is RUNNING:
            answer.reply(cell.ref)
        elif share or holder in self._leaving or (holder.running and cell and cell.dead):
            self._waiting.setdefault(holder, []).append((spec, answer, share))
        else:
            restarting = holder.wanted and not holder.running
            kind: Any = "already_present" if restarting else "already_started"
            answer.fail(refusal(self.cell, holder.id, kind))

    def terminate(self, key: Hashable, reason: ExitReason, answer: Deferred[None]) -> None:
        child = self.find(key)
        # As in OTP, a dead ref is no mistake: the child may just have ended by itself.
        if child is None and not (isinstance(key, Ref) and not key.is_alive):
            raise refusal(self.cell, key, "not_found")
        if child is not None and child not in self._leaving:
            self._remove(child)
            child.shut_down(reason)
        if child is None or child.cell is None:
            answer.reply(None)
        else:
            # Not through the mailbox, which a supervisor that is stopping no longer reads.
            SettledWait(child.cell)._join(partial(answer.reply, None))

    def refuse(self, key: Hashable) -> Exception:
        """The error for `restart_child` or `delete_child`, since stopped children are not kept."""
        child = self.find(key)
        if child is None or child in self._leaving:
            return refusal(self.cell, key, "not_found")
        restarting = child.wanted and not child.running
        return refusal(self.cell, key, "restarting" if restarting else "running")

    async def stop(self) -> None:
        self.pass_buffers_up()
        children = list(self.children.values())
        for count, child in enumerate(children, 1):
            if child not in self._leaving:
                child.shut_down(SHUTDOWN)
            if count % _BETWEEN_YIELDS == 0:
                await asyncio.sleep(0)
        for child in children:
            if child.cell is not None:
                await SettledWait(child.cell)

    def child_exited(self, child: Child, cell: Cell) -> None:
        if child not in self._leaving and self.cell.life.phase <= RUNNING:
            self.cell.tell_self(self.supervise, child, cell)

    def supervise(self, child: Child, cell: Cell) -> None:
        if child.cell is cell and child.running:
            child.running = False
            if child.should_restart(cell):
                self._restart(child)
            else:
                self._remove(child)

    def _add(self, spec: Spec[Any], answer: Deferred[Ref[Any]]) -> None:
        child = self.new_child(spec)
        if self._max_children is not None and len(self.children) >= self._max_children:
            answer.fail(refusal(self.cell, child.id, "max_children"))
        else:
            self.children[child.id] = child
            self._launch(child, answer, is_restart=False)

    def _launch(self, child: Child, answer: Deferred[Ref[Any]] | None, *, is_restart: bool) -> None:
        start = child.launch()
        start._join(partial(self.cell.tell_self, self._launched, child, start, answer, is_restart))

    def _launched(
        self, child: Child, start: Reply[Any], answer: Deferred[Ref[Any]] | None, is_restart: bool
    ) -> None:
        outcome = start._outcome[0]
        if child in self._leaving or self.children.get(child.id) is not child:
            pass
        elif not isinstance(outcome, Failed):
            child.started(replacing=is_restart)
            self.child_ready(child)
            self._changed(child)
        elif answer is not None:
            for _, rival, _ in self._waiting.pop(child, ()):
                rival._settle(outcome)  # they would have shared the child, so they share this
            self._remove(child)
        else:
            child.failed_to_start(outcome.error)
            if isinstance(outcome.error, ActorStuck) and child.cell is not None:
                self.end_as_stuck(child.cell)
            else:
                self._restart(child)
        if answer is not None:
            answer._settle(outcome)

    def _restart(self, child: Child) -> None:
        if self.allows_restart(child):
            child.restart_token = token = object()
            go_on = partial(self.cell.tell_self, self._back_off, child, token, child.backoff())
            if child.cell is None:
                go_on()
            else:
                SettledWait(child.cell)._join(go_on)

    def _back_off(self, child: Child, token: object, delay: float) -> None:
        if child.restart_token is not token:
            return
        if child.cell is not None and child.cell.stuck:
            self.end_as_stuck(child.cell)
        elif delay:
            self.ctx.tell_after(delay, self._back_off, child, token, 0)
        else:
            self._launch(child, None, is_restart=True)

    def _remove(self, child: Child) -> None:
        child.give_up()
        self._leaving.add(child)
        if child.cell is not None and child.cell.life.phase is not SETTLED:
            child.cell.watch(partial(self.cell.tell_self, self._forget_if_settled, child))
        self._forget_if_settled(child)

    def _forget_if_settled(self, child: Child) -> None:
        if child in self._leaving and (child.cell is None or child.cell.life.phase is SETTLED):
            self._leaving.remove(child)
            del self.children[child.id]
            self.child_gone(child)
        self._changed(child)

    def _changed(self, child: Child) -> None:
        for spec, answer, share in self._waiting.pop(child, ()):
            if not answer._left:
                self.add(spec, answer, share=share)
