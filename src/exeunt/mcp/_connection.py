"""One HTTP session's protocol side: the SDK's transport, and the task that runs its server loop."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from typing import Any

import anyio
from mcp.server.runner import serve_loop
from mcp.server.streamable_http import StreamableHTTPServerTransport
from mcp_types import INTERNAL_ERROR
from sse_starlette.sse import AppStatus
from starlette.types import Message, Receive, Scope, Send

from exeunt import ExitReason, Shutdown
from exeunt.mcp._calls import Caller, explain, log
from exeunt.mcp._replay import SessionEventStore

_REPLY_GRACE = 0.2  # seconds for calls that were cut off to send their own errors


class Connection:
    def __init__(self, manager: Any, state: object, caller: Caller, context: Context) -> None:
        assert caller.session is not None
        self.caller = caller
        self.transport = StreamableHTTPServerTransport(
            mcp_session_id=caller.session,
            is_json_response_enabled=manager.json_response,
            event_store=manager.event_store and SessionEventStore(manager.event_store),
            security_settings=manager.security_settings,
            retry_interval=manager.retry_interval,
        )
        self.connected = asyncio.Event()
        self._reason: ExitReason | None = None
        self._ending = asyncio.Event()
        self._posts = 0
        self._posts_done = asyncio.Event()
        self.task = asyncio.create_task(self._serve(manager.app, state), context=context)

    def end(self, reason: ExitReason) -> None:
        self._reason = self._reason or reason
        self._ending.set()

    async def post(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = _Exchange(receive, send, self._why_cut)
        self._posts += 1
        try:
            await self.transport.handle_request(scope, exchange.receive, exchange.send)
            await exchange.finish()
        finally:
            self._posts -= 1
            if self._reason and not self._posts:
                self._posts_done.set()

    def _why_cut(self) -> ExitReason | None:
        """The reason why this session's streams are ending, if they are.

        The SDK also ends them by itself, on a DELETE and when uvicorn gets a signal.
        """
        if self._reason is None and self.transport.is_terminated:
            return Shutdown("closed")
        return self._reason or (Shutdown() if AppStatus.should_exit else None)

    async def _serve(self, server: Any, state: object) -> None:
        async def serve() -> None:
            await serve_loop(server, *streams, lifespan_state=state, session_id=self.caller.session)
            self.end(Shutdown("closed"))

        try:
            async with self.transport.connect() as streams, anyio.create_task_group() as group:
                group.start_soon(serve)
                self.connected.set()
                await self._ending.wait()
                with anyio.move_on_after(_REPLY_GRACE if self._posts else 0):
                    await self._posts_done.wait()
                await self.transport.terminate()
                group.cancel_scope.cancel()
        except Exception:
            log.exception("The protocol's loop of a session failed")
        finally:
            self.connected.set()


class _Exchange:
    """Wraps one POST. If its event stream is cut off before the answer, it sends an error."""

    __slots__ = ("_body", "_last", "_receive", "_send", "_streaming", "_why_cut")

    def __init__(
        self, receive: Receive, send: Send, why_cut: Callable[[], ExitReason | None]
    ) -> None:
        self._receive = receive
        self._send = send
        self._why_cut = why_cut
        self._body: list[bytes] = []
        self._last = b""
        self._streaming = False

    async def receive(self) -> Message:
        message = await self._receive()
        self._body.append(message.get("body", b""))
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            kinds = (value for name, value in message["headers"] if name == b"content-type")
            self._streaming = next(kinds, b"").startswith(b"text/event-stream")
        elif message.get("more_body"):
            if not message["body"].startswith(b":"):  # which is a ping
                self._last = message["body"]
        elif self._streaming:
            self._streaming = False
            if (reason := self._why_cut()) and not self._was_answered():
                message = {**message, "body": self._error(reason)}
        await self._send(message)

    async def finish(self) -> None:
        if self._streaming and self._why_cut():
            with suppress(OSError):  # the client has gone
                await self.send({"type": "http.response.body", "body": b""})

    def _was_answered(self) -> bool:
        data = self._last.partition(b"data:")[2].strip()
        return bool(data) and "method" not in json.loads(data)

    def _error(self, reason: ExitReason) -> bytes:
        error = {"code": INTERNAL_ERROR, "message": explain(reason)}
        answer = {"jsonrpc": "2.0", "id": json.loads(b"".join(self._body))["id"], "error": error}
        return f"event: message\r\ndata: {json.dumps(answer)}\r\n\r\n".encode()
