"""Children that start in order and stop in reverse, one operation at a time, as in OTP."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from exeunt._rules.checks import check_choice
from exeunt._rules.lifecycle import SETTLED
from exeunt._rules.reasons import SHUTDOWN, ExitReason
from exeunt._rules.restart import AutoShutdown, Strategy, restart_group, should_shut_down
from exeunt._runtime import (
    Cause,
    Cell,
    Context,
    Ref,
    SettledWait,
    Spec,
    check_spec,
    show,
    stuck_error,
)
from exeunt._supervision.child import Child, id_of, refusal
from exeunt._supervision.children import START_ERRORS, Children, check_intensity

_RETRY = object()


@dataclass(frozen=True, slots=True)
class Plan:
    """A `Supervisor`'s arguments, checked."""

    specs: tuple[Spec[Any], ...] = ()
    strategy: Strategy = "one_for_one"
    max_restarts: int | None = 3
    period: float = 5
    auto_shutdown: AutoShutdown = "never"

    def __post_init__(self) -> None:
        check_choice("strategy", self.strategy, get_args(Strategy))
        check_choice("auto_shutdown", self.auto_shutdown, get_args(AutoShutdown))
        check_intensity(self.max_restarts, self.period)
        seen: set[tuple[str, Hashable]] = set()
        for spec in self.specs:
            self.check_child(spec)
            for key in (("id", id_of(spec)), ("name", spec._settings.name)):
                if key in seen and key[1] is not None:
                    raise ValueError(
                        f"Two children have the {key[0]} {show(key[1])}. "
                        f"Give each its own, with .options({key[0]}=...)."
                    )
                seen.add(key)

    def check_child(self, spec: Spec[Any]) -> None:
        check_spec(spec)
        if spec._settings.significant and spec._settings.restart == "permanent":
            raise ValueError(
                f"{spec!r} is significant, but as a permanent child it never ends for good. "
                'Give it restart="transient" or "temporary".'
            )
        if spec._settings.significant and self.auto_shutdown == "never":
            raise ValueError(
                f"{spec!r} is significant, but its supervisor never shuts down by itself. "
                'Give that auto_shutdown="any_significant" or "all_significant".'
            )


class OrderedChildren(Children):
    """The children of a `Supervisor`. Each operation is one turn, and waits for its outcome."""

    def __init__(self, ctx: Context[Any], plan: Plan) -> None:
        super().__init__(ctx, plan.max_restarts, plan.period)
        self._plan = plan
        self._significant: set[Child] = set()  # those that are running or about to
        # Of forgotten children, the actors that a new child with the same id must wait for.
        self._lingering: dict[Hashable, Cell] = {}

    async def add(self, spec: Spec[Any]) -> Ref[Any]:
        self._plan.check_child(spec)
        child = self.new_child(spec)
        if known := self.children.get(child.id):
            kind: Any = "already_started" if known.running else "already_present"
            raise refusal(self.cell, child.id, kind)
        child.cell = self._lingering.get(child.id)
        try:
            ref = await self._launch(child)
        except START_ERRORS:
            self._forget(child)
            raise
        self.children[child.id] = child
        return ref

    async def terminate(self, key: Hashable, reason: ExitReason) -> None:
        child = self._known(key)
        child.wanted = False
        await self.stop_child(child, reason)
        self._retire(child)

    async def restart(self, key: Hashable) -> Ref[Any]:
        return await self._launch(self._stopped(key))

    def delete(self, key: Hashable) -> None:
        self._forget(self._stopped(key))

    def child_ready(self, child: Child) -> None:
        if child.spec._settings.significant:
            self._significant.add(child)

    def child_exited(self, child: Child, cell: Cell) -> None:
        self.cell.tell_self(self.supervise, child, cell)

    def supervise(self, child: Child, cell: Cell) -> object:
        if child.cell is not cell or not child.running:
            return None  # it was stopped on purpose meanwhile
        child.running = False
        if child.should_restart(cell):
            return self._restart(child)
        self._retire(child)
        significant = child.spec._settings.significant
        if should_shut_down(self._plan.auto_shutdown, significant, bool(self._significant)):
            self.end(SHUTDOWN, "shut down", Cause("a significant child ended", earlier=child.why))
        return None

    async def _restart(self, failed: Child) -> None:
        if not self.allows_restart(failed):
            return
        group = restart_group(self._plan.strategy, self.children.values(), failed)
        token = object()
        for child in group:
            if child.spec._settings.restart != "temporary":
                child.wanted, child.restart_token = True, token
        for child in reversed(group):
            if child.running:  # as in OTP, they do not wait for the one that failed to settle
                await self.stop_child(child)
            if child.restart_token is not token:
                self._retire(child)
        if delay := failed.backoff():
            self.ctx.tell_after(delay, self.resume, group, token)
        else:
            await self.resume(group, token)

    async def resume(self, group: Sequence[Child], token: object) -> None:
        """Start the children of a restart, except any that were terminated while it waited."""
        due = [child for child in group if child.restart_token is token]
        for child in due:
            if not await self._await_predecessor(child):
                return
        for child in due:
            try:
                await self._launch(child, replacing=True)
            except START_ERRORS:
                for later in due:
                    later.restart_token = None
                # Through the mailbox, so that a shutdown can get in between two attempts.
                child.restart_token = _RETRY
                self.cell.tell_self(self.retry, child)
                return

    async def retry(self, child: Child) -> None:
        if child.restart_token is _RETRY:
            await self._restart(child)
            return
        # It was terminated meanwhile, and with it went the restart of those after it.
        for other in list(self.children.values()):
            if not other.running and other.restart_token is None:
                self._retire(other)

    async def _launch(self, child: Child, *, replacing: bool = False) -> Ref[Any]:
        if not await self._await_predecessor(child):
            assert child.cell is not None
            raise stuck_error(child.cell)
        return await self.start_child(child, replacing=replacing)

    async def _await_predecessor(self, child: Child) -> bool:
        """Wait until the child's last actor has settled (V4).

        If that is stuck, end the supervisor and return `False`.
        """
        cell = child.cell
        if cell is None or cell.life.phase is SETTLED or await SettledWait(cell):
            return True
        self.end_as_stuck(cell)
        return False

    def _retire(self, child: Child) -> None:
        child.give_up()
        self._significant.discard(child)
        if child.spec._settings.restart == "temporary":
            self._forget(child)

    def _forget(self, child: Child) -> None:
        self.children.pop(child.id, None)
        id, cell = child.id, child.cell
        if cell is not None and cell.life.phase is not SETTLED:
            self._lingering[id] = cell
            cell.watch(lambda: cell.life.phase is SETTLED and self._lingering.pop(id, None))

    def _known(self, key: Hashable) -> Child:
        child = self.find(key)
        if child is None:
            raise refusal(self.cell, key, "not_found")
        return child

    def _stopped(self, key: Hashable) -> Child:
        child = self._known(key)
        if child.running or child.restart_token:
            raise refusal(self.cell, key, "running" if child.running else "restarting")
        return child
