"""A run's output on its way to the coordinator, of which only so much is ever under way."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from threading import RLock

from exeunt.swarm._task import Tail

# In characters. Each message counts for some besides its text.
_WINDOW, _MOST, _PER_MESSAGE = 2**20, 2**22, 500
_TRICKLE = 0.2  # seconds


class Output:
    """Sends each text at once while the coordinator keeps up. Beyond that it holds back the tail,
    which is all that a task would keep. It never blocks, and is safe on any thread.

    An agent that never awaits cannot hear that the coordinator has caught up. So what is held back
    also goes out a few times a second, until `_MOST` is under way.

    Args:
        send: Takes a text, and whether the coordinator is to answer it with `acknowledge`.
    """

    def __init__(self, send: Callable[[str, bool], object]) -> None:
        self._send = send
        self._lock = RLock()
        self._held: Tail | None = None
        self._unacknowledged = 0
        self._awaited = 0  # how much of that the awaited `acknowledge` is for
        self._sent_at = 0.0
        self._room = asyncio.Event()
        self._draining = False

    def add(self, text: str) -> None:
        with self._lock:
            self._held = self._held or Tail()
            self._held.add(text)
            trickles = self._unacknowledged < _MOST and time.monotonic() > self._sent_at + _TRICKLE
            if not self._awaited or trickles:
                self.flush()

    def flush(self) -> None:
        with self._lock:
            held, self._held = self._held, None
            if held is not None:
                self._unacknowledged += len(text := held.kept()) + _PER_MESSAGE
                if ask := not self._awaited and self._unacknowledged >= _WINDOW:
                    self._awaited = self._unacknowledged
                self._sent_at = time.monotonic()
                self._send(text, ask)

    # On the member's loop.

    def acknowledge(self) -> None:
        with self._lock:
            self._unacknowledged -= self._awaited
            self._awaited = 0
            self.flush()
        self._room.set()

    def drain(self) -> None:
        """The member has ended, so no answer will come. Its last words get one more window."""
        self._draining = True
        self.acknowledge()

    async def wait_for_room(self) -> None:
        """For a producer that can be made to wait."""
        while self._awaited and not self._draining:
            self._room.clear()
            await self._room.wait()
