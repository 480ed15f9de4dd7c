"""One session's part of an event store that all sessions share."""

from __future__ import annotations

import secrets

from mcp.server.streamable_http import EventCallback, EventMessage, EventStore
from mcp_types import JSONRPCMessage


class SessionEventStore(EventStore):
    """Prefixes stream ids with a secret, and replays only the streams that have it.

    The SDK names a stream by its request's id alone, so one client could otherwise replay
    another's.
    """

    def __init__(self, shared: EventStore) -> None:
        self._shared = shared
        self._prefix = f"{secrets.token_hex(16)}:"

    async def store_event(self, stream_id: str, message: JSONRPCMessage | None) -> str:
        return await self._shared.store_event(self._prefix + stream_id, message)

    async def replay_events_after(
        self, last_event_id: str, send_callback: EventCallback
    ) -> str | None:
        events: list[EventMessage] = []

        async def keep(event: EventMessage) -> None:
            events.append(event)

        stream_id = await self._shared.replay_events_after(last_event_id, keep)
        if stream_id is None or not stream_id.startswith(self._prefix):
            return None
        for event in events:
            await send_callback(event)
        return stream_id.removeprefix(self._prefix)
