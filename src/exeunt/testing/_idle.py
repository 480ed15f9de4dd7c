"""Tells when an event loop has nothing to run, through the loop's public methods alone."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextvars import Context
from typing import Any

# Iterations: one in which the last callback is scheduled, one in which it runs and may make input
# ready, and one in which that input is read.
_QUIET_ITERATIONS = 3


class IdleDetector:
    """Wraps a loop's `call_soon`, through which every task and future resumes.

    The loop is idle once it has gone round a few times with no call of that.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.waiters: list[asyncio.Future[None]] = []
        self.on_idle: Callable[[], object] | None = None
        self._call_soon = loop.call_soon
        self._quiet = 0
        self._watching = False
        vars(loop).update(call_soon=self._on_call_soon, _exeunt_idle=self)

    @staticmethod
    def of(loop: asyncio.AbstractEventLoop) -> IdleDetector:
        return vars(loop).get("_exeunt_idle") or IdleDetector(loop)

    def watch(self) -> None:
        self._quiet = 0
        if not self._watching:
            self._watching = True
            self._call_soon(self._poll)

    def _on_call_soon(
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        handle = self._call_soon(callback, *args, context=context)
        if self.waiters or self.on_idle:
            self.watch()
        return handle

    def _poll(self) -> None:
        self._quiet += 1
        if self._quiet <= _QUIET_ITERATIONS:
            self._call_soon(self._poll)
            return
        self._watching = False
        waiters = [waiter for waiter in self.waiters if not waiter.done()]
        self.waiters.clear()
        for waiter in waiters:
            waiter.set_result(None)
        if not waiters and self.on_idle:
            self.on_idle()


async def idle() -> None:
    """Wait until nothing can run without time passing. A virtual clock does not move meanwhile.

    It works on any loop. It does not wait for threads, or for input that has yet to arrive.
    """
    loop = asyncio.get_running_loop()
    detector = IdleDetector.of(loop)
    detector.waiters.append(waiter := loop.create_future())
    detector.watch()
    await waiter
