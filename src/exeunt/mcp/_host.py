"""An ordinary `MCPServer`, with an actor for each of its sessions."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from functools import partial
from typing import Any, Generic, TypeVar, final

import anyio
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError, UnexpectedToolError
from mcp.server.transport_security import RequestBodyLimitMiddleware
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.applications import Starlette
from starlette.types import Receive, Scope, Send

from exeunt import ExitReason, Ref, Spec, StartError, System
from exeunt.events import Event
from exeunt.mcp import _stdio
from exeunt.mcp._calls import CALL, CALLER, Call, Caller, guard_tasks
from exeunt.mcp._router import SESSION_HEADER, user_of
from exeunt.mcp._running import RunningHost
from exeunt.sessions import NoSession, SessionRefused, Sessions

A = TypeVar("A")

_REPLACED_OPTIONS = {
    "stateless_http": "handles",
    "session_idle_timeout": "idle=",
    "max_sessions": "limit=",
}


@final
class Host(Generic[A]):
    """Serves `server`, and gives each client an actor that always cleans up.

    Args:
        idle: Seconds without a call after which a session or a handle expires, or `None`.
        limit: The most sessions and handles at once.
        system: Where they run. By default the host runs its own, for the app's lifespan.
        http_options: For `server.streamable_http_app`.

    Attributes:
        app: The ASGI app.
    """

    def __init__(
        self,
        server: MCPServer[Any],
        spec: Spec[A],
        *,
        idle: float | None = 1800,
        limit: int = 10_000,
        system: System | None = None,
        **http_options: Any,
    ) -> None:
        if not isinstance(server, MCPServer):
            raise TypeError(f"{server!r:.200} is not an MCPServer. Pass one from the SDK.")
        for option in _REPLACED_OPTIONS.keys() & http_options.keys():
            raise TypeError(
                f"A host does not take {option}. Use {_REPLACED_OPTIONS[option]} instead."
            )
        if any(isinstance(getattr(m, "__self__", None), Host) for m in server.middleware):
            raise ValueError("This server has a host already. Make a server for each.")
        self._make_sessions = partial(Sessions, spec=spec, idle=idle, limit=limit)
        self._make_sessions(System())  # which checks them
        self._server = server
        self._system = system
        self._running: RunningHost | None = None
        self._subscribers: list[Callable[[Event], object]] = []
        self.app: Starlette = server.streamable_http_app(**http_options)

        # The SDK promises neither of the two attributes that are replaced here.
        self._manager = manager = server.session_manager
        if not (hasattr(manager, "asgi_app") and hasattr(manager.app, "lifespan")):
            raise RuntimeError("This MCP SDK is not one that Exeunt knows. Install mcp>=2.4,<2.5.")
        self._sdk_app, self._users_lifespan = manager.asgi_app, manager.app.lifespan
        self._router_app = RequestBodyLimitMiddleware(self._route, manager.max_request_body_size)
        manager.asgi_app, manager.app.lifespan = self._dispatch, self._lifespan  # type: ignore[assignment]
        server.middleware.insert(0, self._middleware)
        server.call_tool = partial(_call_tool, server.call_tool)  # type: ignore[method-assign]

    # For tools.

    def current(self) -> Ref[A]:
        """The actor of the session that the running call belongs to. Safe on a tool's thread."""
        call = self._call()
        if call.caller.session is None:
            raise ToolError(
                "This revision of MCP has no sessions. Use handles: get one from this server's "
                "tool for that, which calls host.open()."
            )
        with _as_tool_error("This session has ended."):
            return call.use(call.caller.session, call.caller.session_owner)

    async def open(self) -> str:
        """Start an actor for the calling user, and return a handle to give to the client."""
        call = self._call()
        try:
            handle = await call.sessions.open(call.caller.handle_owner)
        except SessionRefused as refusal:
            raise ToolError(str(refusal)) from None
        except StartError as error:
            raise ToolError("The session failed to start.") from error
        self.get(handle)
        return handle

    def get(self, handle: str) -> Ref[A]:
        """A handle's actor. This call keeps it busy, and is cut off if it ends."""
        call = self._call()
        with _as_tool_error(_NO_HANDLE):
            return call.use(handle, call.caller.handle_owner)

    async def close(self, handle: str) -> ExitReason:
        """End a handle's actor, and wait until it has cleaned up."""
        call = self._call()
        self.get(handle)
        call.release(handle)
        with _as_tool_error(_NO_HANDLE):
            return await call.sessions.close(handle, call.caller.handle_owner)

    # For the program.

    def subscribe(self, callback: Callable[[Event], object]) -> None:
        """Call `callback` with each event of the system, such as `SessionEnded`, from the start."""
        if self._running is not None:
            raise RuntimeError("The host is running already. Subscribe before it starts.")
        System().subscribe(callback)  # which checks it
        self._subscribers.append(callback)

    def lifespan(self, app: object = None) -> AbstractAsyncContextManager[None]:
        """For an app in which `host.app` is mounted, as in `FastAPI(lifespan=host.lifespan)`."""
        return self._manager.run()

    async def shutdown(self) -> None:
        """Cut off every call and end every session. Under uvicorn, a signal does so by itself."""
        if self._running is not None:
            await self._running.shutdown()

    def run_stdio(self) -> None:
        """Serve one client on standard input and output, until it closes them or a signal comes."""
        asyncio.run(_stdio.serve(self._manager.app, lambda: self._running))

    # The SDK's side.

    @asynccontextmanager
    async def _lifespan(self, server: Any) -> AsyncIterator[Any]:
        """Run the sessions inside the user's lifespan, so that they can rely on it to their end."""
        if self._running is not None:
            raise RuntimeError("This host is being served already. Make a server for each.")
        try:
            async with self._users_lifespan(server) as state:
                stack = AsyncExitStack()
                try:
                    self._running = await self._start(stack, state)
                    yield state
                finally:
                    with anyio.CancelScope(shield=True):
                        await stack.aclose()
        finally:
            self._running = None

    async def _start(self, stack: AsyncExitStack, state: object) -> RunningHost:
        system = self._system or System()
        for callback in self._subscribers:
            stack.callback(system.subscribe(callback))
        if self._system is None:
            await stack.enter_async_context(system)
        sessions = await stack.enter_async_context(self._make_sessions(system))
        stack.enter_context(guard_tasks())
        running = RunningHost(self._manager, state, sessions)
        stack.callback(system.subscribe(running.on_event))
        stack.push_async_callback(running.end)
        return running

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        version = _header(scope, b"mcp-protocol-version")
        if version is None or version in HANDSHAKE_PROTOCOL_VERSIONS:
            await self._router_app(scope, receive, send)
        else:
            CALLER.set(Caller(user_of(scope), None))
            await self._sdk_app(scope, receive, send)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._run().router.route(_header(scope, SESSION_HEADER), scope, receive, send)

    async def _middleware(self, ctx: Any, call_next: Any) -> Any:
        return await self._run().handle(ctx, call_next)

    def _run(self) -> RunningHost:
        if self._running is None:
            raise RuntimeError(
                "The host is not running. If its app is mounted in another, "
                "give that one lifespan=host.lifespan."
            )
        return self._running

    def _call(self) -> Call:
        if (call := CALL.get()) is None:
            raise RuntimeError("No request is being handled here. Call this from a tool.")
        return call


_NO_HANDLE = "This handle has expired, or is not known. Open a new one."


async def _call_tool(call_tool: Callable[..., Awaitable[Any]], *args: Any, **kwargs: Any) -> Any:
    """The SDK hides why a tool has raised. Say so if it was a timeout, or an actor's end."""
    try:
        return await call_tool(*args, **kwargs)
    except UnexpectedToolError as error:
        call = CALL.get()
        if call is None or (why := call.explain_failure(error.__cause__)) is None:
            raise
        raise UnexpectedToolError(f"{error}: {why}") from error.__cause__


@contextmanager
def _as_tool_error(message: str) -> Iterator[None]:
    try:
        yield
    except NoSession:
        raise ToolError(message) from None


def _header(scope: Scope, name: bytes) -> str | None:
    for key, value in scope["headers"]:
        if key == name:
            return str(value.decode("latin-1"))
    return None
