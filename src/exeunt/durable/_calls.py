"""Tracks an instance's running services and effects, so that its claim can outlast them."""

from __future__ import annotations

import asyncio
from typing import Any

from exeunt import Context
from exeunt._hosting import call


class CallTracker:
    """Calls users' functions, and knows which are still running.

    A cancelled call still counts until it has unwound and its thread, if any, has returned.
    """

    def __init__(self, ctx: Context[Any]) -> None:
        self._ctx = ctx
        self._running: set[asyncio.Future[Any]] = set()
        self._drained: asyncio.Future[None] | None = None

    async def call(self, function: Any, *args: object) -> Any:
        if self._drained is not None and not self._drained.done():
            await asyncio.wait([self._drained])
        self._running.add(unwound := asyncio.get_running_loop().create_future())
        try:
            return await call(self._in_thread, function, *args)
        finally:
            self._ended(unwound)

    def drain(self) -> asyncio.Future[None] | None:
        """A future that is done once no call is running, or `None` if none is running now.

        No new call begins until it is done.
        """
        if not self._running:
            return None
        if self._drained is None or self._drained.done():
            self._drained = asyncio.get_running_loop().create_future()
        return self._drained

    async def _in_thread(self, function: Any, *args: object) -> Any:
        reply = self._ctx.run_in_thread(function, *args)
        try:
            return await reply
        except asyncio.CancelledError:
            self._running.add(thread := asyncio.ensure_future(reply))
            thread.add_done_callback(self._ended)
            raise

    def _ended(self, one: asyncio.Future[Any]) -> None:
        self._running.remove(one)
        if not one.cancel() and not one.cancelled():
            one.exception()  # no one wants it, and asyncio would log that
        if not self._running and self._drained is not None and not self._drained.done():
            self._drained.set_result(None)
