"""Serves one client on standard input and output."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, Self

import anyio
from mcp.server.stdio import stdio_server

from exeunt._forks import catching
from exeunt.mcp._calls import LONGEST_CANCEL_WAIT, log
from exeunt.mcp._running import RunningHost

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_LAST_WRITE = 2.0  # seconds in which the client must read the last answers


async def serve(server: Any, running: Callable[[], RunningHost | None]) -> None:
    """Run the SDK's low-level `server` until its input ends (a close) or a signal (a shutdown)."""
    writer, reader = anyio.create_memory_object_stream[Any]()
    ending = _ShutdownState()

    async def relay(messages: Any) -> None:
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for message in messages:
                await writer.send(message)
        ending.begun.set()

    async def finish(output: _Output) -> None:
        """End the sessions now. The SDK would first wait for every tool, even a blocked one."""
        await ending.begun.wait()
        if (run := running()) is not None:
            await (run.shutdown() if ending.signal else run.end())
        await output.flush()  # since the end of its input makes the SDK drop what is waiting
        writer.close()
        await ending.signalled.wait()
        await asyncio.sleep(LONGEST_CANCEL_WAIT)
        if run is not None and run.is_busy:
            log.error("A tool ignores its cancellation, so the server's lifespan is not ended")
            _exit_by_signal(ending.signal)

    # Not the loop's own handlers, which would lose a signal that comes as the block ends.
    with catching(_SIGNALS, ending.on_signal), reader, writer:
        async with stdio_server() as (incoming, outgoing), anyio.create_task_group() as group:
            group.start_soon(relay, incoming)
            group.start_soon(finish, output := _Output(outgoing))
            async with outgoing.clone() as last:
                try:
                    await server.run(reader, output, server.create_initialization_options())
                    sys.stdout.flush()  # what tools have printed, while it goes to standard error
                    if ending.signal:
                        await _written(last, output.deadline())
                except Exception:
                    if ending.signal:
                        log.exception("The server failed as it shut down")
                    raise
                finally:
                    ending.cleaned_up()
            group.cancel_scope.cancel()


class _ShutdownState:
    """The first signal begins a shutdown. Any other ends the process at once."""

    def __init__(self) -> None:
        self.signal = 0
        self.begun = asyncio.Event()
        self.signalled = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._clean = False

    def on_signal(self, number: int) -> None:
        if self.signal or self._clean:
            _exit_by_signal(number)
        self.signal = number
        if os.getpid() != 1:  # the default action works even while C code holds the GIL
            for each in _SIGNALS:
                signal.signal(each, signal.SIG_DFL)
        self._loop.call_soon_threadsafe(self.signalled.set)
        self._loop.call_soon_threadsafe(self.begun.set)

    def cleaned_up(self) -> None:
        self._clean = True
        if self.signal:
            _exit_by_signal(self.signal)  # nothing else ends the SDK's thread that waits for input


class _Output:
    """The SDK's output stream, with a count of the messages that are waiting for its writer."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._waiting = 0
        self._all_taken = asyncio.Event()
        self._deadline: float | None = None

    async def send(self, message: Any) -> None:
        self._waiting += 1
        try:
            await self._stream.send(message)
        finally:
            self._waiting -= 1
            if not self._waiting:
                self._all_taken.set()

    def deadline(self) -> float:
        """For the last answers. It counts from the first call."""
        self._deadline = self._deadline or anyio.current_time() + _LAST_WRITE
        return self._deadline

    async def flush(self) -> None:
        if self._waiting:
            self._all_taken.clear()
            with anyio.CancelScope(deadline=self.deadline()):
                await self._all_taken.wait()

    async def aclose(self) -> None:
        await self._stream.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: object, trace: object) -> None:
        await self.aclose()


class _EndOfOutput:
    """A sentinel that stops the SDK's writer. Once it is taken, all earlier output is flushed."""

    @property
    def message(self) -> NoReturn:
        raise anyio.ClosedResourceError


async def _written(outgoing: Any, deadline: float) -> None:
    with anyio.CancelScope(deadline=deadline), suppress(anyio.BrokenResourceError):
        await outgoing.send(_EndOfOutput())


def _exit_by_signal(number: int) -> NoReturn:
    """Die by this signal. PID 1 is immune, so it exits with the status that a shell gives."""
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)
