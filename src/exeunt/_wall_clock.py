"""The time of day, for what is stored. On a virtual loop it follows that loop's clock."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Iterable
from typing import Any, Protocol


class VirtualClock(Protocol):
    def wall_time(self) -> float:
        """What `time.time()` would be, had all of the loop's time really passed."""

    def ignore(self, threads: Iterable[threading.Thread]) -> None:
        """Do not wait for these threads. Their work is announced through `wait_for`."""

    def wait_for(self, future: asyncio.Future[Any]) -> None:
        """Keep to real time until this is done."""


def replace(loop: asyncio.AbstractEventLoop, clock: VirtualClock) -> None:
    vars(loop)["_exeunt_clock"] = clock


def virtual_clock_of(loop: asyncio.AbstractEventLoop) -> VirtualClock | None:
    clock: VirtualClock | None = getattr(loop, "_exeunt_clock", None)
    return clock
