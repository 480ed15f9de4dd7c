"""Requests that are being handled. Each keeps its sessions alive, and is cancelled if one ends."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio
from mcp import MCPError
from mcp_types import INTERNAL_ERROR

from exeunt import ActorStopped, AskTimeout, ExitReason, Ref, Shutdown
from exeunt.sessions import Sessions

log = logging.getLogger("exeunt")

# Seconds for a cancelled tool to clean up behind a shield. One that blocks a thread is then left.
CANCEL_GRACE = 2.0
# Seconds that a shutdown waits for a call that ignores its cancellation.
LONGEST_CANCEL_WAIT = 5.0


@dataclass(slots=True)
class Caller:
    """Who has sent a request, as the router has found."""

    user: object
    session: str | None  # None under a revision that has no sessions
    opening: bool = False  # its `initialize` is yet to be accepted

    @property
    def session_owner(self) -> object:
        """Differs from `handle_owner`, so that a session's id cannot be used as a handle."""
        return "session", self.user

    @property
    def handle_owner(self) -> object:
        return "handle", self.user


CALLER: ContextVar[Caller | None] = ContextVar("exeunt.caller", default=None)
CALL: ContextVar[Call | None] = ContextVar("exeunt.call", default=None)


class Call:
    """One request, from the start of its handler to the end. Only `use` is safe off the loop."""

    __slots__ = ("_cancel_timer", "_cut", "_refs", "_scope", "_task", "_uses", "caller", "sessions")

    def __init__(self, sessions: Sessions[Any], caller: Caller) -> None:
        self.sessions = sessions
        self.caller = caller
        self._task = asyncio.current_task()  # None once the call is over
        self._scope = anyio.CancelScope()
        self._uses: dict[str, AbstractContextManager[Any]] = {}
        self._refs: set[Ref[Any]] = set()  # of the sessions that it has used
        self._cut: str | None = None
        self._cancel_timer: asyncio.TimerHandle | None = None

    def use(self, id: str, owner: object) -> Ref[Any]:
        """Keep a session from expiring until this call ends, and return its actor.

        It is safe on any thread. Once the call is over, as for a task that outlives it, it keeps
        nothing alive.
        """
        use = self.sessions.use(id, owner, on_end=self.cut)
        self._refs.add(ref := use.__enter__())
        if self._task is None or self._uses.setdefault(id, use) is not use:
            use.__exit__(None, None, None)
        return ref

    def release(self, id: str) -> None:
        if (use := self._uses.pop(id, None)) is not None:
            use.__exit__(None, None, None)

    def cut(self, reason: ExitReason) -> None:
        """Cancel the handler's scope now, and its task after `CANCEL_GRACE`."""
        if self._task is not None and self._cut is None:
            self._cut = explain(reason)
            self._scope.cancel()
            self._cancel_timer = self._task.get_loop().call_later(CANCEL_GRACE, self._cancel_task)

    async def run(self, handle: Callable[[Any], Awaitable[Any]], request: Any) -> Any:
        """Run the handler. Whatever it raises, only this request fails."""
        # Another host that the handler calls directly must not take this caller for its own.
        task, token, callers_token = self._task, CALL.set(self), CALLER.set(None)
        assert task is not None
        try:
            with self._scope:
                return await handle(request)
        except Exception:
            raise
        except BaseException as error:
            if (
                isinstance(error, asyncio.CancelledError)
                and self._cut
                and self._cancel_timer is None
            ):
                task.uncancel()  # that was `_cancel_task`
            if task.cancelling() or task.get_loop().is_closed():
                raise
            if self._cut is None:
                log.exception("A handler of %r raised %s", request.method, type(error).__name__)
        finally:
            CALL.reset(token)
            CALLER.reset(callers_token)
            self._task = None
            if self._cancel_timer is not None:
                self._cancel_timer.cancel()
            for id in list(self._uses):
                self.release(id)
        raise MCPError(INTERNAL_ERROR, self._cut or "Internal server error")

    def explain_failure(self, error: BaseException | None) -> str | None:
        """What the model may know of a tool's failed ask or stream: none of an error's own text."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, AskTimeout):
            what = "The call timed out."
        elif not isinstance(error, ActorStopped):
            return None
        elif all(ref.is_alive for ref in list(self._refs)):
            what = "A part of the server ended before it had answered."
        else:
            what = "Its session has ended."
        return f"{what} The work {'may have begun' if error.may_have_run else 'had not begun'}."

    def _cancel_task(self) -> None:
        """Unlike a cancel scope, this gets past shields, such as the one around a blocking tool."""
        assert self._task is not None
        self._cancel_timer = None
        self._task.cancel()


@contextmanager
def guard_tasks() -> Iterator[None]:
    """Install a task factory that turns `SystemExit` in a tool's own tasks into `RuntimeError`.

    A `SystemExit` in any task would otherwise end asyncio's whole loop.
    """
    loop = asyncio.get_running_loop()
    earlier: Any = loop.get_task_factory()

    make: Any = partial(_make_task, earlier or partial(_construct, asyncio.Task))
    eager = getattr(asyncio, "eager_task_factory", None)
    if eager is not None and getattr(earlier, "__code__", None) is eager.__code__:
        # anyio's tasks must not start eagerly. It knows such a factory by its code, and calls the
        # constructor in its closure instead, so ours must be built the same way.
        construct = earlier.__closure__[0].cell_contents

        def guarded(coroutine: Any, *, loop: asyncio.AbstractEventLoop, **options: Any) -> Any:
            return _make_task(partial(_construct, construct), loop, coroutine, **options)

        make = asyncio.create_eager_task_factory(guarded)  # type: ignore[attr-defined,unused-ignore]
    loop.set_task_factory(make)
    try:
        yield
    finally:
        if loop.get_task_factory() is make:
            loop.set_task_factory(earlier)


def _make_task(
    factory: Any, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any
) -> Any:
    if CALL.get() is None or not asyncio.iscoroutine(coroutine):
        return factory(loop, coroutine, **options)
    task = factory(loop, _guarded(coroutine), **options)
    task.add_done_callback(lambda _: coroutine.close())  # it may never have begun
    return task


def _construct(cls: Any, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
    return cls(coroutine, loop=loop, **options)


async def _guarded(coroutine: Any) -> Any:
    try:
        return await coroutine
    except SystemExit as error:
        raise RuntimeError("A task of a tool called sys.exit()") from error


def explain(reason: ExitReason) -> str:
    """Tell a client why its call was cut off, without revealing the text of any error."""
    if reason == Shutdown():
        return "The call was cut off, because the server is shutting down."
    how = {"closed": "was closed", "expired": "has expired"}.get(str(getattr(reason, "detail", "")))
    return f"The call was cut off, because its session {how or 'has ended'}."
