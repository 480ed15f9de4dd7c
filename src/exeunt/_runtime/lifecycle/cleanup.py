"""What an actor owns, and must be rid of before it can settle."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from exeunt._runtime.base import causes
from exeunt._runtime.base.causes import Cause, log
from exeunt._runtime.base.errors import ActorStopped
from exeunt._runtime.base.text import printable, seconds
from exeunt._runtime.lifecycle import leases
from exeunt._runtime.lifecycle.events import Stuck

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.cell import Cell
    from exeunt._runtime.owned.tasks import OwnedTask
    from exeunt._runtime.owned.threads import OwnedThread
    from exeunt._runtime.owned.timers import Timer

# Gets the error that a context manager should see. An async one adds itself to `awaited`.
Release = Callable[[ActorStopped | None], object]

_SLOW_RELEASE = Cause("a release outlasted the grace")


class Cleanup:
    __slots__ = (
        "_cell",
        "awaited",
        "jobs",
        "overdue",
        "releases",
        "running",
        "stuck_children",
        "threads",
        "timers",
    )

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self.timers: dict[Timer, None] = {}
        self.jobs: dict[OwnedTask, None] = {}  # to be cancelled when the actor exits
        self.threads: dict[OwnedThread, None] = {}
        self.releases: list[Release] = []
        self.running: set[object] = set()  # every task and thread: settling waits for them
        self.awaited: set[object] = set()  # those that the next release waits for
        self.overdue: dict[object, str] = {}  # those that are stuck, described
        self.stuck_children: set[Cell] = set()

    def cancel_work(self) -> None:
        for timer in list(self.timers):
            timer.cancel()
        jobs, self.jobs = self.jobs, {}
        for job in jobs:
            job.insist()

    def release(self) -> bool:
        """Release what can be released without waiting. Returns whether that was everything."""
        cell = self._cell
        while not self.awaited:
            if not self.releases:
                for thread in self.threads:
                    thread.start_grace()
                return True
            leases.begin(cell, 0, _SLOW_RELEASE)
            try:
                self.releases.pop()(self.rollback())
            except BaseException as error:
                causes.record_cleanup_failure(cell, causes.capture(error), "a release")
            leases.end(cell)
        return False

    def report_stuck(self, work: object, what: str, stack: str) -> None:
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
        reason = self._cell.life.reason
        if reason is None or not reason.is_abnormal:
            return None
        return ActorStopped(str(causes.cause_chain(self._cell)), reason=reason, may_have_run=True)
