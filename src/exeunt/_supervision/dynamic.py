"""The supervisor of children that come and go."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, TypeVar

from exeunt._rules.checks import check_count, check_reason
from exeunt._rules.reasons import SHUTDOWN, ExitReason
from exeunt._runtime import Deferred, Ref, Spec
from exeunt._supervision.child import ChildInfo, id_of
from exeunt._supervision.children import check_intensity
from exeunt._supervision.supervisor import BaseSupervisor, refuses
from exeunt._supervision.unordered import UnorderedChildren, check_child

A = TypeVar("A")


class DynamicSupervisor(BaseSupervisor):
    """Restarts each child alone, and goes on serving while one starts or stops.

    It forgets a child that has ended for good, and at its own end stops them all at once. A
    subclass that overrides `on_start` or `on_stop` must await the same hook of `super()`.

    Args:
        max_children: The most that it will have, counting those that have not yet settled.
        max_restarts: With more restarts than this in `period` seconds, it gives up.
    """

    __limits: tuple[int | None, int | None, float] = (None, 3, 5)

    def __init__(
        self, max_children: int | None = None, max_restarts: int | None = 3, period: float = 5
    ) -> None:
        check_count("max_children", max_children, least=0, none=True)
        check_intensity(max_restarts, period)
        self.__limits = (max_children, max_restarts, period)

    async def on_start(self) -> None:
        self.__children = UnorderedChildren(self.ctx, *self.__limits)

    async def on_stop(self, reason: ExitReason, /) -> None:
        await self.__children.stop()

    @refuses
    def start_child(self, spec: Spec[A]) -> Deferred[Ref[A]]:
        """Start a child. If one with its id is dead but not yet settled, wait for that first."""
        check_child(spec)
        answer = self.ctx.defer()
        self.__children.add(spec, answer, share=False)
        return answer

    @refuses
    def ensure_child(self, spec: Spec[A]) -> Deferred[Ref[A]]:
        """The running child that has the spec's id, started if need be. One that is exiting is
        waited out.
        """
        check_child(spec)
        if id_of(spec) is None:
            raise ValueError(f"{spec!r} has no id to look for. Give it .options(id=...).")
        answer = self.ctx.defer()
        self.__children.add(spec, answer, share=True)
        return answer

    @refuses
    def terminate_child(self, id: Hashable, reason: ExitReason = SHUTDOWN) -> Deferred[None]:
        """Stop and forget a child, given by id or ref. Done when it has settled or is stuck."""
        check_reason(reason)
        answer = self.ctx.defer()
        self.__children.terminate(id, reason, answer)
        return answer

    @refuses
    def restart_child(self, id: Hashable) -> Ref[Any]:
        """Always a `ChildError`: each child is running, restarting or forgotten."""
        raise self.__children.refuse(id)

    @refuses
    def delete_child(self, id: Hashable) -> None:
        """Always a `ChildError`: each child is running, restarting or forgotten."""
        raise self.__children.refuse(id)

    def children(self) -> list[ChildInfo]:
        """The children that are starting, running or restarting, oldest first."""
        return [child.info for child in self.__children.listed()]
