"""A system's events, kept for a test to look at or wait for."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TypeVar

from exeunt import Panic, System
from exeunt.events import ActorExited, Event
from exeunt.testing._scheduler import SimulatedPanic

E = TypeVar("E", bound=Event)


class Recorder:
    """Records every event of `system`, in `events`. Use it on the system's own loop."""

    def __init__(self, system: System) -> None:
        self.events: list[Event] = []
        self._taken: set[int] = set()
        self._expected: tuple[type[BaseException], ...] = (SimulatedPanic,)
        self._waiters: list[asyncio.Future[None]] = []
        system.subscribe(self._record)

    def of(self, kind: type[E]) -> list[E]:
        """The events of one kind so far. They arrive a moment late, so `await idle()` first."""
        return [event for event in self.events if isinstance(event, kind)]

    async def wait_for(
        self, kind: type[E], where: Callable[[E], object] | None = None, *, timeout: float = 60
    ) -> E:
        """The earliest matching event, past or to come, that no earlier call has returned."""
        if not (isinstance(kind, type) and issubclass(kind, Event)):
            raise TypeError(f"{kind!r} is not a kind of event. Pass a class from exeunt.events.")
        index = 0
        try:
            async with asyncio.timeout(timeout):
                while True:
                    if index == len(self.events):
                        self._waiters.append(asyncio.get_running_loop().create_future())
                        await self._waiters[-1]
                    event = self.events[index]
                    fresh = index not in self._taken
                    if fresh and isinstance(event, kind) and (where is None or where(event)):
                        self._taken.add(index)
                        return event
                    index += 1
        except TimeoutError:
            message = f"No such {kind.__name__} in {timeout} s. The last were {self.events[-5:]}"
            raise TimeoutError(message) from None

    def expect_panic(self, *errors: type[BaseException]) -> None:
        """Declare that panics and cleanup failures with these errors are part of the test."""
        if not errors or not all(
            isinstance(e, type) and issubclass(e, BaseException) for e in errors
        ):
            raise TypeError("expect_panic takes exception classes. Write expect_panic(ValueError).")
        self._expected += errors

    def unexpected_panics(self) -> list[Panic]:
        """The panics and cleanup failures so far that `expect_panic` did not declare."""
        exits = self.of(ActorExited)
        found = [end for event in exits for end in (event.reason, event.ref.cleanup_failure)]
        panics = dict.fromkeys(end for end in found if isinstance(end, Panic))
        return [panic for panic in panics if not self._expects(panic)]

    def _expects(self, panic: Panic) -> bool:
        if panic.error is None:  # it could not make the trip from another process
            return any(error.__name__ == panic.type_name for error in self._expected)
        return isinstance(panic.error, self._expected)

    def _record(self, event: Event) -> None:
        self.events.append(event)
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)
