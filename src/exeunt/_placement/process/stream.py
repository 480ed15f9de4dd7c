"""The transport of `OnProcess`: frames over a socket, in batches.

The first frame after a pause is written at once, and those behind it go together. A worker keeps
its batch in memory that it shares with its host, so a crash loses nothing that it has sent.

A batch is one *record*: a length and a pickle. Its large buffers go before it as they are, after a
record of their sizes, so that neither end copies them.

No failure leaves half a frame. A write that is cut short, as by a signal handler that raises,
resumes where it stopped, and a handler that sends meanwhile only queues its frame. An end that
fails in reading cannot know where the next frame begins, so it breaks the channel off.
"""

from __future__ import annotations

import pickle
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from exeunt._placement.buffers import allocate
from exeunt._placement.process.shared_memory import (
    CONTROLS,
    LENGTH,
    READING,
    WAITED,
    WRITTEN,
    SharedMemory,
)
from exeunt._runtime import waits_for_actor_code

if TYPE_CHECKING:
    from exeunt._placement.frames import Frame
    from exeunt._placement.remote.backlog import Backlog
    from exeunt._placement.remote.channel import Channel
    from exeunt._placement.remote.proxy import Proxy
    from exeunt._runtime import Message

_HEADER = 8
_CHUNK = 1 << 18
_LONGEST_BATCH = 128  # so that the other end can get to work while this one is still sending
_LARGEST_BATCH = 1 << 16
_FLUSH_AFTER = 0.005
_POLL_MILLISECONDS = 50

# How many bytes of one piece of data each write has taken.
Progress: TypeAlias = list[int]
Piece: TypeAlias = tuple[bytes | memoryview, Progress]

_length = int.from_bytes


def _encode(frames: list[Frame]) -> list[Piece]:
    large: list[pickle.PickleBuffer] = []
    data = pickle.dumps(frames, 5, buffer_callback=large.append)
    pieces: list[Piece] = [(len(data).to_bytes(_HEADER) + data, [])]
    if large:
        views = [buffer.raw() for buffer in large]
        sizes = pickle.dumps(tuple(map(len, views)))
        pieces = [
            (len(sizes).to_bytes(_HEADER) + sizes, []),
            *((view, []) for view in views),
            *pieces,
        ]
    return pieces


class Stream:
    """Reading and writing, as both ends do it. Each reads on its main node."""

    def __init__(
        self,
        sock: socket.socket,
        shared: SharedMemory,
        channel: Channel,
        on_eof: Callable[[], object],
    ) -> None:
        self._socket = sock
        self._shared = shared
        self._counts = shared.counts
        self._channel = channel
        self._on_eof = on_eof
        self._loop = channel.main_node.loop
        self._chunk = memoryview(bytearray(_CHUNK))
        self._unread = bytearray()
        self._large: list[memoryview] = []  # the buffers of the next record
        self._unfilled: deque[memoryview] = deque()  # what is still to come of them
        self._received = 0
        self._quiet = True  # the next frame is written at once, and not batched
        self._writing = False  # keeps a signal handler or a finalizer from nesting a write
        self.closed = False
        sock.setblocking(False)
        self._loop.add_reader(sock.fileno(), self._readable)

    def flush(self, *, wait: bool = False) -> None:
        raise NotImplementedError

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()

    def _end_batch(self) -> None:
        self._quiet = True
        self.flush()

    def _hang_up(self) -> None:
        if not self.closed:
            self.close()
            self._on_eof()

    def _readable(self) -> None:
        self._read()
        self._channel.main_node.hurry()

    def _read(self) -> bool:
        """Read and deliver what has arrived. Returns whether there was anything."""
        try:
            into = self._unfilled[0] if self._unfilled else self._chunk
            try:
                count = self._socket.recv_into(into)
            except BlockingIOError:
                return False
            except OSError:
                count = 0
            self._received += count
            self._quiet = True
            if into is self._chunk:
                self._take(into[:count])
            else:
                self._filled(count)
        except BaseException as error:
            self._unread, self._large, self._unfilled = bytearray(), [], deque()
            self._channel.break_off(error)
            if not isinstance(error, Exception):
                raise
            return False
        if not count:
            self._hang_up()
        return bool(count)

    def _take(self, data: memoryview) -> None:
        if self._channel.broken:
            return
        unread = self._unread
        unread += data
        frames: list[Frame] = []
        start = 0
        try:
            while start < len(unread):
                if self._unfilled:
                    count = min(len(self._unfilled[0]), len(unread) - start)
                    self._unfilled[0][:count] = unread[start : start + count]
                    self._filled(count)
                    start += count
                    continue
                end = start + _HEADER + _length(unread[start : start + _HEADER])
                if end > len(unread):
                    break
                record = pickle.loads(
                    memoryview(unread)[start + _HEADER : end], buffers=self._large
                )
                if type(record) is tuple:
                    self._large = list(map(allocate, record))
                    self._unfilled += self._large
                else:
                    frames += record
                    self._large = []
                start = end
            del unread[:start]
        finally:
            if frames:
                self._deliver(frames)

    def _filled(self, count: int) -> None:
        if rest := self._unfilled.popleft()[count:]:
            self._unfilled.appendleft(rest)

    def _deliver(self, frames: list[Frame]) -> None:
        self._channel.receive(frames)

    def _write(self, data: bytes | memoryview, progress: Progress) -> bool:
        """Write what the socket has room for. Returns whether nothing is left of `data`."""
        while (done := sum(progress)) < len(data) and not self.closed:
            progress[:] = (done,)
            try:
                # No Python runs between the write and its record, so no signal handler can either.
                progress += map(self._socket.send, (memoryview(data)[done:] if done else data,))
            except BlockingIOError:
                return False
            except (ConnectionError, ValueError):
                break  # the reader will find the end of the stream
        return True


class HostStream(Stream):
    """The host's end. It never blocks: what the socket has no room for stays in the backlog."""

    def __init__(
        self,
        sock: socket.socket,
        shared: SharedMemory,
        channel: Channel,
        backlog: Backlog,
        on_eof: Callable[[], object],
    ) -> None:
        super().__init__(sock, shared, channel, on_eof)
        self._backlog = backlog
        self._unsent: list[Piece] = []  # in reverse
        self._full = False

    def send(
        self, frame: Frame, proxy: Proxy | None = None, message: Message | None = None
    ) -> None:
        backlog = self._backlog
        backlog.add(frame, proxy, message)
        if self._full:
            self._counts[CONTROLS] = backlog.controls
            backlog.trim()
        elif self._quiet or len(backlog.entries) >= _LONGEST_BATCH:
            self._quiet = False
            self.flush()
        elif len(backlog.entries) == 1:
            self._channel.main_node.post(self._end_batch)

    def flush(self, *, wait: bool = False) -> None:
        if self._writing or self._full or self.closed:
            return
        backlog = self._backlog
        try:
            self._writing = True
            while self._unsent or backlog.entries:
                if not self._unsent:
                    self._unsent = _encode(backlog.take(_LARGEST_BATCH))[::-1]
                if not self._write(*self._unsent[-1]):
                    self._wait_for_room()
                    return
                del self._unsent[-1]
        except BaseException as error:
            if not self._unsent:  # frames have been taken, and are lost
                self._channel.break_off(error)
            else:
                self._wait_for_room()
            if not isinstance(error, MemoryError):
                raise
        finally:
            self._writing = False

    def _deliver(self, frames: list[Frame]) -> None:
        try:
            self._counts[READING] = 1
            self._channel.receive(frames)
        finally:
            self._counts[READING] = 0

    def waited(self) -> float:
        return self._counts[WAITED] / 1e6

    def read_the_rest(self) -> None:
        """After the worker's end, deliver what is in the socket, and then its unwritten batch."""
        self._writing = True
        while not self.closed and self._read():
            pass
        self.close()
        self._full = False
        seen = self._received - self._counts[WRITTEN]
        if seen >= 0:
            try:
                self._take(memoryview(bytes(self._shared.batch[seen : self._counts[LENGTH]])))
            except Exception as error:
                self._channel.break_off(error)

    def _wait_for_room(self) -> None:
        self._full = True
        self._counts[CONTROLS] = self._backlog.controls
        self._loop.add_writer(self._socket.fileno(), self._has_room)

    def _has_room(self) -> None:
        self._full = False
        self.flush()
        if not self._full and not self.closed:
            self._loop.remove_writer(self._socket.fileno())


class WorkerStream(Stream):
    """The worker's end. Any thread may send, and blocks while the socket is full.

    That time does not count toward the worker's deadlines. `_lock` guards all writing.
    """

    def __init__(
        self,
        sock: socket.socket,
        shared: SharedMemory,
        channel: Channel,
        on_eof: Callable[[], object],
    ) -> None:
        super().__init__(sock, shared, channel, on_eof)
        self._lock = threading.RLock()
        self._queue: deque[Piece] = deque()
        self._batch_progress: Progress = []
        self._flush_wanted = False
        self._controls = 0  # how many frames that are not messages have been read
        self._waiting = threading.Event()
        self._flusher: threading.Thread | None = None

    def send(self, frame: Frame, proxy: Any = None, message: Any = None) -> None:
        if frame[0] == "item":  # which is flushed at once, so the batch would be a detour
            self._quiet = True
        self._queue += _encode([frame])
        self._drain()

    def flush(self, *, wait: bool = False) -> None:
        if self._counts[LENGTH] or self._queue:
            self._flush_wanted = True
            self._drain()

    def excuse(self, seconds: float) -> None:
        """Record time spent waiting for the host, which no deadline is to count."""
        self._counts[WAITED] += int(seconds * 1e6)
        self._channel.main_node.deadlines.excused += seconds

    def _readable(self) -> None:
        """Read, and go on up to the last control frame that the host has queued.

        A signal may lie behind messages that the socket had no room for. This way it waits for
        their bytes to cross, but not for their handlers.
        """
        self._read()
        if self._controls < (controls := self._counts[CONTROLS]):
            while self._controls < controls and not (self.closed or self._channel.broken):
                if not self._read() and not self._poll(select.POLLIN):
                    break  # the host is busy
        self._channel.main_node.hurry()

    def _deliver(self, frames: list[Frame]) -> None:
        for frame in frames:
            if frame[0] != "message":
                self._controls += 1
        self._channel.receive(frames)

    def _drain(self) -> None:
        queue, counts = self._queue, self._counts
        with self._lock:
            if self._writing:
                return  # this is a signal handler or a finalizer, within a write that will go on
            was_empty = not counts[LENGTH]
            try:
                self._writing = True
                while queue or self._flush_wanted:
                    if queue:
                        self._place(*queue[0])
                    else:
                        self._flush_wanted = False
                        self._write_batch()
            except BaseException:
                self._channel.main_node.post(self._end_batch)
                raise
            finally:
                self._writing = False
        if was_empty and counts[LENGTH]:
            self._channel.main_node.post(self._end_batch)
            if not self._waiting.is_set():
                self._wake_flusher()
        if queue:
            self._drain()

    def _place(self, data: bytes | memoryview, progress: Progress) -> None:
        """Move the head of the queue to the batch or to the socket.

        Python runs signal handlers only at calls and loops. Each branch ends without either, so its
        counts and the removal from the queue happen together or not at all.
        """
        counts, batch, size = self._counts, self._shared.batch, len(data)
        end = counts[LENGTH] + size
        if self._quiet or progress or end > len(batch):
            self._quiet = False
            self._write_batch()
            while not self._write(data, progress):
                self._await_room()
            counts[WRITTEN] += size
        else:
            batch[end - size : end] = data
            counts[LENGTH] = end
        del self._queue[0]

    def _write_batch(self) -> None:
        counts = self._counts
        if length := counts[LENGTH]:
            while not self._write(self._shared.batch[:length], self._batch_progress):
                self._await_room()
            counts[LENGTH] = 0  # first, so that the counts are true wherever a kill lands
            counts[WRITTEN] += length
            self._batch_progress = []

    @waits_for_actor_code
    def _await_room(self) -> None:
        began, poll = time.monotonic(), select.poll()
        poll.register(self._socket, select.POLLOUT)
        poll.poll(_POLL_MILLISECONDS)
        if not self._counts[READING]:  # a host that is busy with what we sent is our own doing
            self.excuse(time.monotonic() - began)

    def _poll(self, event: int) -> bool:
        if self.closed:
            return False
        poll = select.poll()
        poll.register(self._socket, event)
        return bool(poll.poll(_POLL_MILLISECONDS))

    def _wake_flusher(self) -> None:
        """Have a thread flush the batch shortly, since a handler may keep the loop for long."""
        self._waiting.set()
        if self._flusher is None:
            self._flusher = threading.Thread(
                target=self._run_flusher, name="exeunt channel", daemon=True
            )
            try:
                self._flusher.start()
            except RuntimeError:  # no thread can be started, so do without batching
                self._flusher = None
                self._waiting.clear()
                self.flush()

    def _run_flusher(self) -> None:
        while self._waiting.wait():
            time.sleep(_FLUSH_AFTER)
            self._waiting.clear()
            self.flush()
