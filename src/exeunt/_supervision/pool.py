"""Several supervised workers behind one ref."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from exeunt._rules.checks import check_count
from exeunt._rules.reasons import ExitReason, Shutdown
from exeunt._runtime import (
    Cause,
    Cell,
    Context,
    HandlerTable,
    SettledWait,
    Spec,
)
from exeunt._supervision.child import Child, id_of
from exeunt._supervision.children import check_intensity
from exeunt._supervision.pool_cell import PoolCell
from exeunt._supervision.supervisor import BaseSupervisor
from exeunt._supervision.unordered import UnorderedChildren, check_child

if TYPE_CHECKING:
    pass

A = TypeVar("A")

_RETIRED = Shutdown("max_tasks")


class _Workers(UnorderedChildren):
    def __init__(
        self, ctx: Context[Any], max_restarts: int | None, period: float, max_tasks: int | None
    ) -> None:
        super().__init__(ctx, None, max_restarts, period)
        assert isinstance(self.cell, PoolCell)
        self.pool = self.cell
        self.pool.max_tasks, self.pool.on_spent = max_tasks, self._spent
        self._retiring: set[Cell] = set()

    def child_ready(self, child: Child) -> None:
        assert child.cell is not None
        self.pool.add_worker(child.cell)

    def child_exited(self, child: Child, cell: Cell) -> None:
        self.pool.remove_worker(cell)
        super().child_exited(child, cell)

    def end(self, reason: ExitReason, what: str, why: Cause | None) -> None:
        self.pool.stop_waiting()
        super().end(reason, what, why)
        self.pool.give_up()

    def supervise(self, child: Child, cell: Cell) -> None:
        has_retired = cell in self._retiring and cell.life.reason == _RETIRED
        self._retiring.discard(cell)
        if not has_retired:
            super().supervise(child, cell)
        elif child.cell is cell and child.running:
            child.running = False
            SettledWait(cell)._join(partial(self.cell.tell_self, self._replace, child, cell))

    def _spent(self, worker: Cell) -> None:
        if worker not in self._retiring:
            self._retiring.add(worker)
            worker.ref.drain(_RETIRED)

    def _replace(self, child: Child, retired: Cell) -> None:
        if retired.stuck:
            self.end_as_stuck(retired)
        else:
            self._launch(child, None, is_restart=False)

    def child_gone(self, child: Child) -> None:
        if not self.children:
            self.end(Shutdown("no_workers"), "has no workers left", child.why)


class Pool(BaseSupervisor):
    """Hands each message to an idle worker. Its ref has the worker's type and handlers."""

    _exeunt_cell = PoolCell

    def __init__(
        self,
        worker: Spec[Any],
        size: int,
        max_restarts: int | None,
        period: float,
        max_tasks: int | None = None,
    ) -> None:
        self.__workers = [worker] * size
        self.__limits = (max_restarts, period, max_tasks)

    @classmethod
    def spec(  # type: ignore[override]
        cls,
        worker: Spec[A],
        size: int,
        max_restarts: int | None = 3,
        period: float = 5,
        *,
        max_tasks: int | None = None,
    ) -> Spec[A]:
        """A recipe for `size` workers, each restarted alone, with one backlog between them.

        A worker is replaced after `max_tasks` messages, which does not count as a restart.
        """
        check_count("max_tasks", max_tasks, least=1, none=True)
        check_child(worker)
        check_count("size", size, least=1)
        check_intensity(max_restarts, period)
        if id_of(worker) is not None:
            raise ValueError(
                f"{worker!r} has a name or an id, which its copies cannot share. "
                "Put it on the pool: Pool.spec(...).options(name=...)."
            )
        arguments = (worker, size, max_restarts, period, max_tasks)
        return Spec(HandlerTable.of(cls), arguments, {}, cls._exeunt_settings)

    async def on_start(self) -> None:
        self.__children = children = _Workers(self.ctx, *self.__limits)
        await children.start(self.__workers)
        children.cell.tell_self(children.pool.resume)

    async def on_stop(self, reason: ExitReason, /) -> None:
        await self.__children.pool.finish_turns()
        await self.__children.stop()
