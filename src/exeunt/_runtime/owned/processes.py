"""Subprocesses that an actor owns, which end with it."""

from __future__ import annotations

import asyncio
import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Any, TypeAlias, final

from exeunt._runtime.base import alarms
from exeunt._runtime.base.guarded import Guarded

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.cell import Cell

Argv: TypeAlias = Sequence["str | os.PathLike[str]"]
Stream: TypeAlias = "int | IO[Any] | None"


@final
class Process:
    """From `ctx.start_process`. It reads like `asyncio.subprocess.Process`.

    When the command ends, its descendants are killed. When its actor ends, they all get SIGTERM,
    and after the grace SIGKILL.
    """

    def __init__(
        self, cell: Cell, argv: Argv, env: Mapping[str, str] | None, limit: int, **popen: Any
    ) -> None:
        self.stdin: asyncio.StreamWriter | None = None
        self.stdout: asyncio.StreamReader | None = None
        self.stderr: asyncio.StreamReader | None = None
        self._cell = cell
        self._limit = limit
        self._what = f"the process {os.fspath(argv[0])!r}"
        self._alarm: alarms.Alarm | None = None
        self._pipes: list[asyncio.BaseTransport] = []
        self._change = asyncio.Event()
        self._guarded = Guarded(argv, env, self._changed, bufsize=0, **popen)
        cleanup = cell.need_cleanup()
        cleanup.running.add(self)
        cleanup.releases.append(self._release)

    @property
    def pid(self) -> int:
        assert self._guarded.pid is not None
        return self._guarded.pid

    @property
    def returncode(self) -> int | None:
        """The exit status, or minus the signal that ended it. `None` while it runs."""
        guarded = self._guarded
        return -signal.SIGKILL if guarded.gone and guarded.status is None else guarded.status

    async def wait(self) -> int:
        """Wait until the command and all its descendants are gone, and give its `returncode`."""
        while not self._guarded.gone:
            await self._change.wait()
        assert self.returncode is not None
        return self.returncode

    async def communicate(self, input: bytes | None = None) -> tuple[bytes | None, bytes | None]:
        """Write `input` and close `stdin`, read `stdout` and `stderr` to their ends, and wait."""
        if input is not None and self.stdin is None:
            raise ValueError("The process has no pipe for input. Start it with stdin=PIPE.")
        if self.stdin is not None:
            self.stdin.write(input or b"")
            self.stdin.close()  # once it has all been written
        async with asyncio.TaskGroup() as group:
            reads = [s and group.create_task(s.read()) for s in (self.stdout, self.stderr)]
        await self.wait()
        out, err = (read.result() if isinstance(read, asyncio.Task) else None for read in reads)
        return out, err

    def send_signal(self, number: int) -> None:
        """Signal the command alone. It does nothing once that has ended."""
        if number not in signal.valid_signals():
            raise ValueError(f"{number!r} is not a signal. Use one from the signal module.")
        self._guarded.signal(number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        """Kill the command and all its descendants."""
        self._guarded.kill()

    async def _open(self) -> None:
        guarded, popen = self._guarded, self._guarded.popen
        try:
            self.stdout = await self._reader(popen.stdout)
            self.stderr = await self._reader(popen.stderr)
            self.stdin = await self._writer(popen.stdin)
            while guarded.pid is None and not guarded.gone:
                await self._change.wait()
            if guarded.pid is None:
                raise guarded.error or OSError(f"{self._what} {guarded.describe_end()}")
        except BaseException:
            guarded.kill()
            self._close_pipes()
            raise

    async def _reader(self, pipe: IO[bytes] | None) -> asyncio.StreamReader | None:
        if pipe is None:
            return None
        reader = asyncio.StreamReader(self._limit)
        protocol = asyncio.StreamReaderProtocol(reader)
        transport, _ = await self._cell.node.loop.connect_read_pipe(lambda: protocol, pipe)
        self._pipes.append(transport)
        return reader

    async def _writer(self, pipe: IO[bytes] | None) -> asyncio.StreamWriter | None:
        if pipe is None:
            return None
        loop, protocol = self._cell.node.loop, asyncio.StreamReaderProtocol(asyncio.StreamReader())
        transport, _ = await loop.connect_write_pipe(lambda: protocol, pipe)
        self._pipes.append(transport)
        return asyncio.StreamWriter(transport, protocol, None, loop)

    def _changed(self) -> None:
        change, self._change = self._change, asyncio.Event()
        change.set()
        if not self._guarded.gone:
            return
        alarms.cancel(self._alarm)
        cleanup = self._cell.need_cleanup()
        if self._alarm is not None:
            self._close_pipes()
        else:
            if self.stdin is not None:
                self.stdin.close()
            self._cell.node.alarms.after(0.1, self._forget_if_read)
        self._cell.node.post(cleanup.gone, self)  # after the pipes have closed

    def _forget_if_read(self) -> None:
        """Drop a finished command's release, since an actor may run any number of commands."""
        cleanup = self._cell.cleanup
        if cleanup is not None and all(pipe.is_closing() for pipe in self._pipes):
            with suppress(ValueError):
                cleanup.releases.remove(self._release)

    def _release(self, error: object) -> None:
        cell = self._cell
        if self._guarded.gone:
            self._close_pipes()
            return
        cell.need_cleanup().awaited.add(self)
        self._guarded.signal(signal.SIGTERM, descendants=True)
        self._alarm = cell.node.alarms.after(cell.grace, self._force_kill)

    def _force_kill(self) -> None:
        self._guarded.kill()
        self._alarm = self._cell.node.alarms.after(max(self._cell.grace, 5), self._overdue)

    def _overdue(self) -> None:
        self._cell.need_cleanup().report_stuck(self, self._what, "(it outlives SIGKILL)")

    def _close_pipes(self) -> None:
        for pipe in self._pipes:
            pipe.close()
        popen = self._guarded.popen
        for file, stream in zip(
            (popen.stdin, popen.stdout, popen.stderr),
            (self.stdin, self.stdout, self.stderr),
            strict=True,
        ):
            if file is not None and stream is None:
                with suppress(OSError):  # uvloop closes one whose connecting was cancelled
                    file.close()
