"""Serves one client on standard input and output."""

from __future__ import annotations

import asyncio
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import anyio
from mcp.server.stdio import stdio_server

from exeunt.mcp._running import Running


async def serve(server: Any, running: Callable[[], Running | None]) -> None:
    """The end of the input is a close, and a signal is a shutdown. `server` is low-level."""
    writer, reader = anyio.create_memory_object_stream[Any]()
    over = asyncio.Event()

    async def relay(messages: Any) -> None:
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for message in messages:
                await writer.send(message)
        over.set()

    async def finish() -> None:
        """The SDK would first wait for every tool, even one that blocks."""
        await over.wait()
        if (run := running()) is not None:
            await (run.shutdown() if signals else run.end())
        writer.close()

    async with stdio_server() as (incoming, outgoing), anyio.create_task_group() as group:
        with _catching(over) as signals:
            group.start_soon(relay, incoming)
            group.start_soon(finish)
            await server.run(reader, outgoing, server.create_initialization_options())
            sys.stdout.flush()  # what tools have printed, while it still goes to standard error
        if signals:
            await asyncio.sleep(0.05)  # for the last answers to be written
            signal.raise_signal(signals[0])  # nothing else ends the thread that waits for input
        group.cancel_scope.cancel()


@contextmanager
def _catching(caught: asyncio.Event) -> Iterator[list[int]]:
    """Not by the loop's own handlers, which would lose a signal that comes as the block ends."""
    loop = asyncio.get_running_loop()
    signals: list[int] = []

    def signalled(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # so a second one ends the process
        signals.append(number)
        loop.call_soon_threadsafe(caught.set)

    before = {}
    with suppress(ValueError):  # on another thread
        before = {n: signal.signal(n, signalled) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield signals
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        for caught_one in signals:
            signal.signal(caught_one, signal.SIG_DFL)
