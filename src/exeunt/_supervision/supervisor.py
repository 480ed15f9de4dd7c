"""The supervisor of a fixed order of children."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Literal, TypeVar

from exeunt._rules.checks import check_reason
from exeunt._rules.reasons import SHUTDOWN, ExitReason
from exeunt._rules.restart import AutoShutdown, Strategy
from exeunt._runtime import Actor, Ref, Settings, Spec, raises
from exeunt._supervision.child import ChildError, ChildInfo
from exeunt._supervision.children import START_ERRORS
from exeunt._supervision.ordered import OrderedChildren, Plan

A = TypeVar("A")

# A caller's mistake goes back to the caller. It must not take the tree down.
refuses = raises(ChildError, TypeError, ValueError, *START_ERRORS)


class BaseSupervisor(Actor):
    """What makes an actor a supervisor: it traps exits, and is given all the time it needs."""

    trap_exit: bool | Literal["orderly"] = True
    ask_timeout: float | None = None
    _exeunt_settings = Settings(shutdown_timeout=None)

    @classmethod
    def _exeunt_check(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Check the arguments early by running our own constructors, which only check and store.
        # A subclass's may have side effects, so it runs only at the start.
        if cls.__init__.__module__.startswith(f"{__package__}."):
            cls.__init__(object.__new__(cls), *args, **kwargs)


class Supervisor(BaseSupervisor):
    """Starts its children in order, replaces those that end, and stops them in reverse.

    A subclass that overrides `on_start` or `on_stop` must await the same hook of `super()`.

    Args:
        strategy: Who is restarted with a child: no one, everyone, or those started after it.
        max_restarts: With more restarts than this in `period` seconds, it gives up.
        auto_shutdown: Whether it ends once any, or all, of its significant children have.
    """

    __plan = Plan()

    def __init__(
        self,
        *children: Spec[Any],
        strategy: Strategy = "one_for_one",
        max_restarts: int | None = 3,
        period: float = 5,
        auto_shutdown: AutoShutdown = "never",
    ) -> None:
        self.__plan = Plan(children, strategy, max_restarts, period, auto_shutdown)

    async def on_start(self) -> None:
        self.__children = OrderedChildren(self.ctx, self.__plan)
        await self.__children.start(self.__plan.specs)

    async def on_stop(self, reason: ExitReason, /) -> None:
        await self.__children.stop_in_reverse()

    @refuses
    async def start_child(self, spec: Spec[A]) -> Ref[A]:
        """Add a child after the others, and start it. A restart of this supervisor forgets it."""
        return await self.__children.add(spec)

    @refuses
    async def terminate_child(self, id: Hashable, reason: ExitReason = SHUTDOWN) -> None:
        """Stop a child, given by id or ref, and wait until it has settled or is stuck."""
        check_reason(reason)
        await self.__children.terminate(id, reason)

    @refuses
    async def restart_child(self, id: Hashable) -> Ref[Any]:
        """Start a child that is not running."""
        return await self.__children.restart(id)

    @refuses
    def delete_child(self, id: Hashable) -> None:
        """Forget a child that is not running."""
        self.__children.delete(id)

    def children(self) -> list[ChildInfo]:
        """Every child that it knows, in starting order."""
        return [child.info for child in self.__children.children.values()]
