"""Enforces a worker's deadlines from its host, where a blocked worker cannot stop them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Protocol

from exeunt._placement.deadline import Deadline
from exeunt._placement.remote.proxy import Proxy
from exeunt._runtime import Cause, alarms

_INTERRUPT_EVERY = 0.02


class Watched(Protocol):
    """What the watchdog needs of a worker."""

    def waited(self) -> float:
        """The total seconds that the worker has spent waiting for its host to read."""

    def interrupt(self, key: tuple[str, int], killed_for: str | None) -> None:
        """Ask the worker to raise in that actor's code, if that blocks.

        `killed_for` is the cause of a kill, or `None` if the actor's lease has run out.
        """


class ProcessWatchdog:
    """Interrupts code that outlasts a lease or a kill, and after the grace kills its process.

    It interrupts only if no other actor would go on in that process. Used on the main node.
    """

    def __init__(
        self,
        worker: Watched,
        root: Proxy,
        actors: Collection[Proxy],
        kill: Callable[[Cause], object],
    ) -> None:
        self._worker = worker
        self._root = root
        self._main_node = root.node
        self._actors = actors
        self._kill = kill
        # By the actor, and by whether it is for a kill or for a lease.
        self._deadlines: dict[tuple[Proxy, bool], Deadline] = {}
        self._interrupts: dict[tuple[Proxy, bool], alarms.Alarm] = {}

    def lease(self, proxy: Proxy, timeout: float, why: str) -> None:
        self.end_lease(proxy)
        expired = partial(self._kill, Cause("in {}, {}", str(proxy), why))
        deadline = Deadline(self._main_node, timeout + proxy.grace, expired, self._worker.waited)
        self._deadlines[proxy, False] = deadline
        self._interrupt_after(timeout or _INTERRUPT_EVERY, proxy, None)

    def end_lease(self, proxy: Proxy) -> None:
        self._forget((proxy, False))

    def expect_exit(self, proxy: Proxy, why: Cause | None) -> None:
        """A kill has been sent. Give the actor its grace in which to reach the death point."""
        if not proxy.dead and (proxy, True) not in self._deadlines:
            expired = partial(self._kill, Cause("{} did not stop", str(proxy), earlier=why))
            self._deadlines[proxy, True] = Deadline(self._main_node, proxy.grace, expired)
            self._interrupt_after(_INTERRUPT_EVERY, proxy, str(why or "kill()"))

    def cancel_kill_deadline(self, proxy: Proxy) -> None:
        """It has reached its death point, or the kill has been passed on to a further worker."""
        self._forget((proxy, True))

    def close(self) -> None:
        for watch in list(self._deadlines):
            self._forget(watch)

    def _forget(self, watch: tuple[Proxy, bool]) -> None:
        if deadline := self._deadlines.pop(watch, None):
            deadline.cancel()
            alarms.cancel(self._interrupts.pop(watch, None))

    def _interrupt_after(self, seconds: float, proxy: Proxy, killed_for: str | None) -> None:
        if not proxy.dead:
            alarm = self._main_node.alarms.after(
                seconds, partial(self._interrupt, proxy, killed_for)
            )
            self._interrupts[proxy, killed_for is not None] = alarm

    def _interrupt(self, proxy: Proxy, killed_for: str | None) -> None:
        """Interrupt repeatedly, since it takes effect only if it lands in the actor's own code."""
        if not proxy.dead and self._ends_with(proxy):
            self._worker.interrupt(proxy.key, killed_for)
            self._interrupt_after(_INTERRUPT_EVERY, proxy, killed_for)

    def _ends_with(self, proxy: Proxy) -> bool:
        """Whether the process will end with this actor, so that an interrupt harms no other."""
        if proxy is self._root:
            return not any(other.adopted and not other.dead for other in self._actors)
        return all(other is proxy or other.dead for other in self._actors)
