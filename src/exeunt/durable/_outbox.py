"""Carries out one instance's effects, in order, each until it has succeeded."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from exeunt import Context, Deferred, Job
from exeunt.durable._calls import CallTracker
from exeunt.durable._journal import Journal
from exeunt.store import StoreError

log = logging.getLogger("exeunt")

CARRYING_OUT: ContextVar[Journal | None] = ContextVar("exeunt.outbox", default=None)

FIRST_RETRY, SLOWEST_RETRY = 0.1, 30.0


class Outbox:
    def __init__(
        self,
        ctx: Context[Any],
        id: str,
        journal: Journal,
        calls: CallTracker,
        on_effect: Callable[[Any, str], object] | None,
        store_failed: Callable[[StoreError], object],
    ) -> None:
        self._ctx = ctx
        self._id = id
        self._journal = journal
        self._calls = calls
        self._on_effect = on_effect
        self._store_failed = store_failed
        self._job: Job[None] | None = None
        self._done: str | None = None  # carried out, but not yet recorded as such
        self._waiters: list[Deferred[None]] = []
        self._failing = self._paused = False

    def wake(self) -> None:
        self._paused = False
        if self._journal.outbox and self._job is None and self._on_effect is not None:
            self._job = self._ctx.start_job(self._work(), self._ended)

    def pause(self) -> None:
        """Stop until the next `wake`."""
        if self._job is not None and not self._paused:
            self._job.cancel()
        self._paused = True

    def idle(self) -> Deferred[None]:
        """Answers once no effect is being carried out, or the current one is being retried."""
        self._waiters.append(answer := self._ctx.defer())
        if self._job is None or self._failing:
            self._tell_waiters()
        return answer

    async def _work(self) -> None:
        CARRYING_OUT.set(journal := self._journal)
        while journal.outbox and not self._paused:
            name = next(iter(journal.outbox))
            if name != self._done:
                await self._carry_out(journal.outbox[name], f"{self._id}:{name}")
                self._done = name
            await journal.stream.write(delete=[name])
            journal.outbox.pop(name, None)

    async def _carry_out(self, effect: object, key: str) -> None:
        pause, task = FIRST_RETRY, asyncio.current_task()
        while True:
            try:
                await self._calls.call(self._on_effect, effect, key)
            except (Exception, asyncio.CancelledError):
                if task is not None and task.cancelling():
                    raise
                log.exception("The effect %r failed, and is tried again in %g s", key, pause)
            else:
                self._failing = False
                return
            self._failing = True
            self._tell_waiters()
            await asyncio.sleep(pause)
            pause = min(2 * pause, SLOWEST_RETRY)

    def _ended(self, job: Job[None]) -> None:
        self._job = None
        try:
            if not job.cancelled():
                job.result()
            if not self._paused:
                self.wake()
        except StoreError as error:
            self._store_failed(error)
        if self._job is None:
            self._tell_waiters()

    def _tell_waiters(self) -> None:
        while self._waiters:
            self._waiters.pop().reply(None)
