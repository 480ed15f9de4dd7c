"""The deadlines of a router's calls. Most have the same timeout, and so can share one timer."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Deadlines(Generic[T]):
    """Calls `expire(item)` for each item that is still there when its timeout has passed."""

    def __init__(self, loop: asyncio.AbstractEventLoop, expire: Callable[[T], object]) -> None:
        self._loop = loop
        self._expire = expire
        self._lines: dict[float, OrderedDict[T, float]] = {}  # by timeout, each with one timer
        self._timers: dict[float, asyncio.TimerHandle] = {}

    def start(self, item: T, timeout: float | None) -> None:
        """If it is there already, its deadline stays as it is."""
        if timeout is not None:
            if (line := self._lines.get(timeout)) is None:
                line = self._lines[timeout] = OrderedDict()
                self._timers[timeout] = self._loop.call_later(timeout, self._ring, timeout)
            line.setdefault(item, self._loop.time() + timeout)

    def stop(self, item: T, timeout: float | None) -> None:
        if timeout is not None and (line := self._lines.get(timeout)) is not None:
            line.pop(item, None)
            if not line and len(self._lines) > 16:  # as when each call has a timeout of its own
                del self._lines[timeout]
                self._timers.pop(timeout).cancel()

    def close(self) -> None:
        self._lines.clear()
        while self._timers:
            self._timers.popitem()[1].cancel()

    def _ring(self, timeout: float) -> None:
        line, now, expired = self._lines[timeout], self._loop.time() + 1e-6, []
        while line and next(iter(line.values())) <= now:
            expired.append(line.popitem(last=False)[0])
        if line:
            self._timers[timeout] = self._loop.call_at(
                next(iter(line.values())), self._ring, timeout
            )
        else:
            del self._lines[timeout], self._timers[timeout]
        for item in expired:
            self._expire(item)
