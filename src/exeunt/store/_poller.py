"""SQLite's doorbell. SQLite cannot wake another process, so this looks whether any has committed.

A look costs one system call. They come often just after mail, and ever more rarely without it.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from exeunt.store._database import Arrival, Database, Doorbell

_SOONEST, _LATEST = 0.00002, 0.025  # seconds between looks
_SHARE = 1 / 8  # of the time since the last mail, which is as much as a look can add to a wait

_SINCE = (
    "SELECT seq, sender, stream, id, exeunt_inbox.kind, owner FROM exeunt_inbox"
    " LEFT JOIN exeunt_streams ON name = stream WHERE seq > ? ORDER BY seq"
)


class Poller(Doorbell):
    """Commits take turns in SQLite, so what is new is whatever follows the last `seq` seen.

    Args:
        last_commit: Returns a value that changes when another connection commits.
    """

    def __init__(self, database: Database, last_commit: Callable[[], object]) -> None:
        self._db = database
        self._last_commit = last_commit
        self._seen: object = None
        self._seq = 0
        self._mail_at = self._look_at = 0.0

    def connected(self) -> None:
        [(self._seq,)] = self._db.run("SELECT coalesce(max(seq), 0) FROM exeunt_inbox")

    def ring(self, arrivals: list[Arrival], recipients: set[int]) -> None:
        """The commit itself is the signal."""

    def heard(self) -> tuple[list[Arrival], bool]:
        now = time.monotonic()
        self._look_at = now + min(max((now - self._mail_at) * _SHARE, _SOONEST), _LATEST)
        if (last := self._last_commit()) == self._seen:
            return [], False
        rows = self._db.run(_SINCE, (self._seq,))
        self._seen = last
        if rows:
            self._seq = rows[-1][0]
        return [Arrival(*row[2:]) for row in rows if row[1] != self._db.owner], True

    def is_due(self) -> bool:
        return time.monotonic() >= self._look_at

    def wait(self, queue: SimpleQueue[Any], seconds: float) -> Any:
        return queue.get(timeout=max(0, min(seconds, self._look_at - time.monotonic())))

    def expect(self) -> None:
        self._mail_at = time.monotonic()
        self._look_at = self._mail_at + _SOONEST
