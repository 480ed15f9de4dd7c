"""A thread that keeps a store's deadlines, even while the writer thread is blocked."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

_TICK = 0.2
# Seconds without checks after this process has stalled, for the writer to reach the database.
_GRACE = 0.7
_MOST_SKIPPED = 10


class Watchdog:
    """Calls `check` five times a second, but not just after a suspension or a long hold of the GIL.

    Args:
        progress: Returns a value that changes with each answer from the database. While it does not
            change, repeated stalls can skip at most `_MOST_SKIPPED` checks.
    """

    def __init__(self, check: Callable[[], object], progress: Callable[[], object]) -> None:
        self._check = check
        self._progress = progress
        self._stopped = threading.Event()
        self.thread = threading.Thread(target=self._run, name="exeunt watchdog", daemon=True)
        self.thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self.thread.join()

    def _run(self) -> None:
        last = quiet_until = time.monotonic()
        progress, skipped = self._progress(), 0
        while not self._stopped.wait(_TICK):
            now = time.monotonic()
            if now - last > 2 * _TICK:
                quiet_until = now + _GRACE
            last = now
            if progress != (progress := self._progress()) or now >= quiet_until:
                skipped = 0
            if now >= quiet_until or (skipped := skipped + 1) > _MOST_SKIPPED:
                self._check()
