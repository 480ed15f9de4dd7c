"""One actor for each client, which is cleaned up however that client goes: see docs/sessions.md."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from math import inf
from typing import Any, Generic, Self, TypeVar, final

from exeunt import (
    ActorStopped,
    ChildError,
    DynamicSupervisor,
    ExitReason,
    Killed,
    Ref,
    Reply,
    Shutdown,
    Spec,
    System,
)
from exeunt.events import ActorExited, Event

__all__ = ["NoSession", "SessionEnded", "SessionRefused", "Sessions"]

A = TypeVar("A")

_CLOSED, _EXPIRED = Shutdown("closed"), Shutdown("expired")


@dataclass(frozen=True, slots=True)
class SessionEnded(Event):
    """A session has ended and its resources are released. There is one for each session."""

    id: str
    reason: ExitReason


class NoSession(LookupError):
    """The id is unknown, or its session has ended or belongs to another owner."""

    def __init__(self, message: str = "There is no such session. It may have expired.") -> None:
        super().__init__(message)


class SessionRefused(RuntimeError):
    """No session can be opened: there are as many as the limit, or the server is shutting down."""


@final
class Sessions(Generic[A]):
    """`async with Sessions(system, spec) as sessions`. Leaving the block ends them all, and waits.

    Args:
        idle: Seconds without use after which a session expires, or `None`.
        limit: The most sessions at once, counting those that are still cleaning up.
    """

    def __init__(
        self, system: System, spec: Spec[A], *, idle: float | None = 1800, limit: int = 10_000
    ) -> None:
        if not isinstance(spec, Spec):
            raise TypeError(f"{spec!r:.200} is not a spec. Write Shell.spec().")
        if idle is not None and not (type(idle) in (int, float) and 0 < idle < inf):
            raise ValueError(f"idle={idle!r} is not seconds. Give a number over 0, or None.")
        if type(limit) is not int or limit < 1:
            raise ValueError(f"limit={limit!r} is not a count. Give 1 or more.")
        self._system = system
        self._spec = spec.options(
            name=None, id=None, trap_exit=True, restart="temporary", significant=False
        )
        self._idle = idle
        self._limit = limit
        self._supervisor: Ref[DynamicSupervisor] | None = None
        self._closing = False
        self._open: dict[str, _Session] = {}
        self._unreported: dict[Ref[A], _Session] = {}
        self._opening: dict[str, asyncio.Task[str]] = {}

    async def __aenter__(self) -> Self:
        if self._supervisor is not None:
            raise RuntimeError("Sessions can be entered only once. Make a new one.")
        self._loop = asyncio.get_running_loop()
        self._supervisor = await self._system.spawn(DynamicSupervisor.spec(self._limit))
        self._unsubscribe = self._system.subscribe(self._on_event)
        return self

    async def __aexit__(self, kind: object, error: object, trace: object) -> None:
        await self.shutdown()

    async def open(self, owner: object = None, *, id: str | None = None) -> str:
        """Start a session, and return its id. An `id` of your own must be unguessable too.

        Raises `SessionRefused`, or `StartError`. If this is cancelled, the session is closed.
        """
        id = secrets.token_hex(16) if id is None else id
        if not isinstance(id, str) or not id or id in self._open or id in self._opening:
            raise ValueError(
                "That id is in use, or is not a string. Leave it out to get a new one."
            )
        task = self._opening[id] = asyncio.create_task(self._start(id, owner))
        task.add_done_callback(lambda _: self._opening.pop(id))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            task.add_done_callback(self._abandon)
            raise

    def use(
        self, id: str, owner: object = None, *, on_end: Callable[[ExitReason], object] | None = None
    ) -> AbstractContextManager[Ref[A]]:
        """`with sessions.use(id, owner) as ref`: it does not expire within the block.

        If it ends all the same, `on_end` is called on the loop. Safe on any thread.
        """
        return _Use(self._find(id, owner), on_end)

    async def close(self, id: str, owner: object = None) -> ExitReason:
        """End a session. It returns once that has cleaned up, with the reason that it ended for."""
        session = self._find(id, owner)
        with suppress(ActorStopped):  # the supervisor is ending, and with it the session
            await self._end(session, _CLOSED)
        reason = await session.ref.wait_exit()
        self._report(session.ref, reason)
        return reason

    async def shutdown(self) -> None:
        """End every session at once, refuse new ones, and wait until all have cleaned up."""
        if self._supervisor is None:
            return
        self._closing = True
        for session in list(self._open.values()):
            self._forget(session, Shutdown())
        self._supervisor.drain(Shutdown())  # behind the closes and expiries that are queued
        await self._supervisor.wait_exit()
        if self._opening:
            await asyncio.wait(self._opening.values())
        for ref in list(self._unreported):
            self._report(ref, ref.exit_reason or Killed())  # its thread may be stuck
        self._unsubscribe()
        await asyncio.sleep(0)  # so that subscribers get the last events

    def __len__(self) -> int:
        return len(self._open)

    async def _start(self, id: str, owner: object) -> str:
        if self._supervisor is None:
            raise RuntimeError("These sessions are not running. Use them inside `async with`.")
        try:
            if self._closing:
                raise SessionRefused("The server is shutting down, so it opens no session.")
            ref = await self._supervisor.ask(DynamicSupervisor.start_child, self._spec)
        except ChildError:
            advice = "Close one, or try again later."
            raise SessionRefused(f"There are already {self._limit:,} sessions. {advice}") from None
        except ActorStopped:
            raise SessionRefused("The server is shutting down, so it opens no session.") from None
        session = self._unreported[ref] = _Session(id, owner, ref, self._loop.time)
        if not ref.is_alive:  # its ActorExited may have gone by
            self._report(ref, await ref.wait_exit())
        elif not self._closing:
            self._open[id] = session
            self._expire_if_idle(session)
        return id

    def _abandon(self, opening: asyncio.Task[str]) -> None:
        opened = not opening.cancelled() and opening.exception() is None
        if opened and (session := self._open.get(opening.result())):
            self._end(session, _CLOSED)

    def _find(self, id: str, owner: object) -> _Session:
        session = self._open.get(id) if isinstance(id, str) else None
        if session is None or session.owner != owner or not session.ref.is_alive:
            raise NoSession
        return session

    def _expire_if_idle(self, session: _Session) -> None:
        """End the session if it has been idle for too long, or else set its timer again.

        A use only notes the time, and never resets the timer.
        """
        if self._idle is not None:
            now = self._loop.time()
            due = (now if session.uses else session.last_used) + self._idle
            if due > now:
                session.timer = self._loop.call_at(due, self._expire_if_idle, session)
            else:
                self._end(session, _EXPIRED)

    def _end(self, session: _Session, reason: ExitReason) -> Reply[None]:
        assert self._supervisor is not None
        self._forget(session, reason)
        return self._supervisor.ask(DynamicSupervisor.terminate_child, session.ref, reason)

    def _forget(self, session: _Session, reason: ExitReason) -> None:
        if self._open.get(session.id) is session:
            del self._open[session.id]
            if session.timer is not None:
                session.timer.cancel()
            for use in list(session.uses):
                if use.on_end is not None:
                    self._loop.call_soon(use.on_end, reason)

    def _on_event(self, event: Event) -> None:
        if isinstance(event, ActorExited):
            self._report(event.ref, event.reason)

    def _report(self, ref: Ref[A], reason: ExitReason) -> None:
        """Emit `SessionEnded`, once. It runs on the system's loop or on the one that entered this.

        Whichever call takes the session out of `_unreported` emits the event.
        """
        if (session := self._unreported.pop(ref, None)) is not None:
            self._system.emit(SessionEnded(session.id, reason))
            if session.id in self._open:
                self._loop.call_soon_threadsafe(self._forget, session, reason)


class _Session:
    __slots__ = ("clock", "id", "last_used", "owner", "ref", "timer", "uses")

    def __init__(self, id: str, owner: object, ref: Ref[Any], clock: Callable[[], float]) -> None:
        self.id = id
        self.owner = owner
        self.ref = ref
        self.clock = clock
        self.last_used = clock()
        self.uses: dict[_Use, None] = {}
        self.timer: asyncio.TimerHandle | None = None


class _Use:
    __slots__ = ("_session", "on_end")

    def __init__(self, session: _Session, on_end: Callable[[ExitReason], object] | None) -> None:
        self._session = session
        self.on_end = on_end

    def __enter__(self) -> Ref[Any]:
        self._session.uses[self] = None
        return self._session.ref

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self._session.last_used = self._session.clock()
        self._session.uses.pop(self, None)
