"""Keeps an asyncio task parked while other code runs coroutines in its name.

The task waits on a `Parking`. To asyncio and anyio, that future looks like whatever the coroutine
is waiting on, so `task.cancel()`, `asyncio.timeout`, `TaskGroup` and cancel scopes work as usual.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable
from typing import Any, Protocol

from exeunt._runtime.base.interrupts import calls_actor_code


def _probe(name: str) -> Any:
    return getattr(asyncio.tasks, name, None)


# Making a task current needs one of asyncio's private names. Without either, the task is woken.
SWAP_CURRENT_TASK: Callable[[Any, Any], Any] | None = _probe("_swap_current_task")
# Later Pythons still have this name, but their tasks may ignore it.
CURRENT_TASKS: dict[Any, Any] | None = (
    _probe("_current_tasks") if sys.version_info < (3, 12) else None
)
CAN_SWAP_TASKS = SWAP_CURRENT_TASK is not None or type(CURRENT_TASKS) is dict


class Driver(Protocol):
    """Runs coroutines in a parked task's name."""

    def woken(self) -> Parking | None:
        """The task itself is running. Returns where it is to park next, or `None` to end it."""

    def cancel(self, message: object) -> None:
        """Someone has cancelled the task."""

    def is_about_to_run(self) -> bool: ...


class Parking(asyncio.Future[None]):
    """Only `set_result` wakes the task. Cancelling it is passed on to the driver."""

    __slots__ = ("driver",)

    driver: Driver

    def cancel(self, msg: Any | None = None) -> bool:
        self.driver.cancel(msg)
        return True

    def done(self) -> bool:
        """anyio asks this before it cancels, so as not to take a result from a task."""
        return super().done() or self.driver.is_about_to_run()


@calls_actor_code
async def stay_parked(driver: Driver) -> None:
    """The task's whole coroutine."""
    while (parking := driver.woken()) is not None:
        await parking
