"""Takes each HTTP request to its session. It stands in for the SDK's session manager."""

from __future__ import annotations

import asyncio
import secrets
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any

from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser, authorization_context
from mcp_types import INTERNAL_ERROR, INVALID_REQUEST
from starlette.responses import JSONResponse
from starlette.types import Message, Receive, Scope, Send

from exeunt import Shutdown, StartError
from exeunt.mcp._calls import CALLER, LONGEST_CANCEL_WAIT, Caller, log
from exeunt.mcp._connection import Connection
from exeunt.sessions import NoSession, SessionRefused, Sessions

SESSION_HEADER = b"mcp-session-id"


class Router:
    """Routes the HTTP requests of the protocol revisions that have sessions."""

    def __init__(self, manager: Any, state: object, sessions: Sessions[Any]) -> None:
        self._manager = manager
        self._state = state
        self._sessions = sessions
        self._context = copy_context()  # the lifespan's, and no request's
        self._connections: dict[str, Connection] = {}

    def session_ended(self, id: str, reason: Any) -> None:
        if connection := self._connections.get(id):
            connection.end(reason)

    async def close(self) -> None:
        connections = list(self._connections.values())
        for connection in connections:
            connection.end(Shutdown())
        if connections:
            tasks = [connection.task for connection in connections]
            if stuck := (await asyncio.wait(tasks, timeout=LONGEST_CANCEL_WAIT))[1]:
                log.error(
                    "Tools of %d sessions ignore their cancellation, and are left", len(stuck)
                )

    async def route(self, id: str | None, scope: Scope, receive: Receive, send: Send) -> None:
        user = user_of(scope)
        if id is None:
            await self._open(Caller(user, secrets.token_hex(16), True), scope, receive, send)
            return
        caller = Caller(user, id)
        try:
            # Only a call keeps a session busy. An open stream or a slow body does not.
            with self._sessions.use(id, caller.session_owner):
                connection = self._connections[id]
        except (NoSession, KeyError):
            await _error(404, INVALID_REQUEST, "Session not found")(scope, receive, send)
            return
        CALLER.set(caller)
        if scope["method"] == "POST":
            await connection.post(scope, receive, send)
        elif scope["method"] == "DELETE":
            answer = await _buffered_response(connection, scope, receive)
            if connection.transport.is_terminated:
                with suppress(NoSession):
                    await self._sessions.close(id, caller.session_owner)
            for message in answer:
                await send(message)
        else:
            await connection.transport.handle_request(scope, receive, send)

    async def _open(self, caller: Caller, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle a request with no session id, and start a session if the SDK accepts it.

        The SDK's response is buffered, so that the client gets it only once the session has
        started.
        """
        id = str(caller.session)
        connection = Connection(self._manager, self._state, caller, self._context.copy())
        self._connections[id] = connection
        connection.task.add_done_callback(partial(self._disconnected, caller))
        CALLER.set(caller)
        opened = False
        try:
            await connection.connected.wait()
            answer = await _buffered_response(connection, scope, receive)
            if not caller.opening:
                opened = await self._open_unless_abandoned(caller, receive)
        except SessionRefused as refusal:
            await _error(503, INTERNAL_ERROR, str(refusal))(scope, receive, send)
            return
        except StartError:  # which the runtime has logged
            await _error(500, INTERNAL_ERROR, "The session failed to start.")(scope, receive, send)
            return
        finally:
            if not opened:
                connection.end(Shutdown("closed"))
        for message in answer:
            if "headers" in message and not opened:
                message["headers"] = [h for h in message["headers"] if h[0] != SESSION_HEADER]
            await send(message)

    async def _open_unless_abandoned(self, caller: Caller, receive: Receive) -> bool:
        """Open the session, unless the client disconnects first, since no one would have its id."""

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            opening.cancel()

        opening = asyncio.create_task(self._sessions.open(caller.session_owner, id=caller.session))
        watching = asyncio.create_task(watch())
        try:
            await asyncio.wait([opening])
        finally:
            watching.cancel()
            opening.cancel()
        return not opening.cancelled() and bool(opening.result())

    def _disconnected(self, caller: Caller, task: object) -> None:
        """Forget a connection, and close its session if a failed server loop has left that open."""
        del self._connections[id := str(caller.session)]
        with suppress(NoSession), self._sessions.use(id, caller.session_owner) as ref:
            ref.drain(Shutdown("closed"))


def user_of(scope: Scope) -> object:
    user = scope.get("user")
    return authorization_context(user) if isinstance(user, AuthenticatedUser) else None


async def _buffered_response(
    connection: Connection, scope: Scope, receive: Receive
) -> list[Message]:
    messages: list[Message] = []

    async def keep(message: Message) -> None:
        messages.append(message)

    await connection.post(scope, receive, keep)
    return messages


def _error(status: int, code: int, message: str) -> JSONResponse:
    error = {"code": code, "message": message}
    return JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, status)
