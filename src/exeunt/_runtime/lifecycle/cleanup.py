"""What an actor owns, and must be rid of before it can settle."""

from __future__ import annotations

from asyncio import Task
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from exeunt._runtime.base import causes
from exeunt._runtime.base.causes import Cause, log
from exeunt._runtime.base.errors import ActorStopped
from exeunt._runtime.base.text import seconds
from exeunt._runtime.lifecycle import explanations, leases
from exeunt._runtime.lifecycle.events import Stuck
from exeunt._text import printable

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.cell import Cell
    from exeunt._runtime.messaging.handlers import Message
    from exeunt._runtime.messaging.requests import Request

# Gets the error that a context manager should see. An async one adds itself to `awaited`.
Release = Callable[[ActorStopped | None], object]

_SLOW_RELEASE = Cause("a release outlasted the grace")


class Calls(Protocol):
    """An actor's streams, and its `@concurrent` and `@cancellable` calls: see `calls.ledger`."""

    def exit_requested(self) -> None:
        """`Cleanup.readers_until` has been set, or the exit has begun."""

    def drop_waiting(self) -> None:
        """It has been stopped, so no call that waits under a limit is to start."""

    def cancel_all(self) -> None:
        """It has panicked or been cut short."""

    def is_busy(self) -> bool:
        """Whether `on_stop` must still wait."""

    def take_waiting(self) -> list[Message]:
        """At the death point."""

    def waiting_count(self) -> int: ...

    def running_counts(self) -> Counter[str]:
        """Of the concurrent calls, by handler."""

    def streaming(self) -> Request | None:
        """The stream that holds the turn."""

    def tasks(self) -> list[Task[Any]]: ...

    def oldest(self) -> tuple[object, object] | None:
        """The coroutine and the task of the concurrent call that has run longest."""

    def paused_generator(self) -> object:
        """That of the turn, or else of the oldest call, if it is waiting for its reader."""


class Cleanup:
    """Each owned thing enters itself here, with what must be called for it, and later leaves."""

    __slots__ = (
        "_cell",
        "at_exit",
        "awaited",
        "calls",
        "overdue",
        "readers_until",
        "releases",
        "running",
        "stuck_children",
        "when_released",
    )

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self.at_exit: dict[object, Callable[[], object]] = {}  # these cancel timers and jobs
        self.when_released: dict[object, Callable[[], object]] = {}  # after the last release
        self.releases: list[Release] = []
        self.running: set[object] = set()  # every task and thread: settling waits for them
        self.awaited: set[object] = set()  # those that the next release waits for
        self.overdue: dict[object, str] = {}  # those that are stuck, described
        self.stuck_children: set[Cell] = set()
        self.calls: Calls | None = None
        # If it may have streams, and an exit is requested: half-way to its kill, or else `inf`.
        self.readers_until: float | None = None

    def cancel_work(self) -> None:
        at_exit, self.at_exit = self.at_exit, {}
        for cancel in at_exit.values():
            cancel()
        if self.calls is not None:
            self.calls.cancel_all()

    def tasks(self) -> list[Task[Any]]:
        """Those of its jobs first. Safe on any thread."""
        work = dict.fromkeys([*list(self.at_exit), *list(self.running)])
        tasks = [task for one in work if (task := getattr(one, "task", None)) is not None]
        return tasks if self.calls is None else tasks + self.calls.tasks()

    def release(self) -> bool:
        """Release what can be released without waiting. Returns whether that was everything."""
        cell = self._cell
        while not self.awaited:
            if not self.releases:
                for callback in self.when_released.values():
                    callback()
                return True
            with leases.for_cleanup(cell, _SLOW_RELEASE):
                try:
                    self.releases.pop()(self.rollback())
                except BaseException as error:
                    explanations.record_cleanup_failure(cell, causes.capture(error), "a release")
        return False

    def report_stuck(self, work: object, what: str, stack: str) -> None:
        """`work` has outlasted the grace. The exit goes on without it, but cannot settle (X4)."""
        cell = self._cell
        self.awaited.discard(work)
        self.overdue[work] = what
        cell.node.emit(Stuck(cell.ref, what, stack))
        log.error(
            "%s is stuck: %s has not ended within the grace of %s. It is at\n%s",
            *(str(cell), what, seconds(cell.grace), printable(stack)),
        )
        if cell.dead:
            cell.wake()

    def gone(self, work: object) -> None:
        """A task or a thread has ended."""
        self.running.discard(work)
        self.awaited.discard(work)
        self.overdue.pop(work, None)
        if self._cell.dead:
            self._cell.wake()

    def rollback(self) -> ActorStopped | None:
        """The error that a context manager is left with, so that it rolls back, if any."""
        reason = self._cell.life.reason
        if reason is None or not reason.is_abnormal:
            return None
        return ActorStopped(
            str(explanations.cause_chain(self._cell)), reason=reason, may_have_run=True
        )
