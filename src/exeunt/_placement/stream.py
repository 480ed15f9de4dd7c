"""Frames over a socket, in batches.

A frame that follows a quiet spell is written at once, and those behind it go together. A worker
keeps its batch in memory that it shares with its host, so a crash loses nothing that it has sent.
"""

from __future__ import annotations

import logging
import mmap
import os
import pickle
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from exeunt._placement.channel import Channel, Frame

# The shared memory: how many bytes the socket has been given, the batch's length, and the batch.
SPOOL_SIZE = 1 << 16
_WRITTEN, _LENGTH, _BATCH_START = 0, 1, 16

_HEADER = 8
_CHUNK = 1 << 18
_LONGEST_BATCH = 128  # so that the other end can get to work while this one is still sending
_NUDGE_AFTER = 0.005

_length = int.from_bytes


def _encode(frames: list[Frame]) -> bytes:
    data = pickle.dumps(frames, 5)
    return len(data).to_bytes(_HEADER) + data


class Stream:
    """The reading that both ends do, on their hubs."""

    def __init__(
        self, sock: socket.socket, spool: int, channel: Channel, on_eof: Callable[[], object]
    ) -> None:
        self._socket = sock
        self._channel = channel
        self._on_eof = on_eof
        self._loop = channel.hub.loop
        self._spool = memoryview(mmap.mmap(spool, SPOOL_SIZE))
        self._counts = self._spool.cast("Q")
        self._chunk = memoryview(bytearray(_CHUNK))
        self._unread = bytearray()
        self._received = 0
        self._quiet = True
        self.closed = False
        sock.setblocking(False)
        self._loop.add_reader(sock.fileno(), self._read)

    def flush(self, *, wait: bool = False) -> None:
        raise NotImplementedError

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()

    def _catch_up(self) -> None:
        self._quiet = True
        self.flush()

    def _hang_up(self) -> None:
        if not self.closed:
            self.close()
            self._on_eof()

    def _read(self) -> bool:
        try:
            count = self._socket.recv_into(self._chunk)
        except BlockingIOError:
            return False
        except OSError:
            count = 0
        if not count:
            self._hang_up()
            return False
        self._received += count
        self._quiet = True
        self._take(self._chunk[:count])
        return True

    def _take(self, data: memoryview) -> None:
        unread = self._unread
        unread += data
        frames: list[Frame] = []
        start = 0
        while (end := start + _HEADER + _length(unread[start : start + _HEADER])) <= len(unread):
            try:
                frames += pickle.loads(unread[start + _HEADER : end])
            except Exception:  # something else has written to the socket, so the rest is lost too
                start = len(unread)
                self._hang_up()
            else:
                start = end
        del unread[:start]
        if frames:
            self._channel.receive(frames)


class HostStream(Stream):
    """It never waits: what the socket has no room for is kept."""

    def __init__(
        self, sock: socket.socket, spool: int, channel: Channel, on_eof: Callable[[], object]
    ) -> None:
        super().__init__(sock, spool, channel, on_eof)
        self._batch: list[Frame] = []
        self._unsent: deque[bytes | memoryview] = deque()

    def send(self, frame: Frame) -> None:
        batch = self._batch
        batch.append(frame)
        if self._quiet or len(batch) >= _LONGEST_BATCH:
            self._quiet = False
            self.flush()
        elif len(batch) == 1:
            self._channel.hub.post(self._catch_up)

    def flush(self, *, wait: bool = False) -> None:
        if self._batch:
            data, self._batch = _encode(self._batch), []
            self._unsent.append(data)
            if len(self._unsent) == 1 and not self._write():
                self._loop.add_writer(self._socket.fileno(), self._has_room)

    def read_the_rest(self) -> None:
        """The worker has ended. Take what it had written, and then what it had yet to write."""
        while not self.closed and self._read():
            pass
        self.close()
        seen = self._received - self._counts[_WRITTEN]
        if seen >= 0:
            self._take(self._spool[_BATCH_START + seen : _BATCH_START + self._counts[_LENGTH]])
        self._counts.release()
        self._spool.release()  # which closes the map, and its descriptor

    def _write(self) -> bool:
        """Returns whether nothing is left to write."""
        unsent = self._unsent
        while unsent and not self.closed:
            try:
                count = self._socket.send(unsent[0])
            except BlockingIOError:
                return False
            except OSError:
                break  # the reader will find the end of the stream
            if count == len(unsent[0]):
                unsent.popleft()
            else:
                unsent[0] = memoryview(unsent[0])[count:]
        unsent.clear()
        return True

    def _has_room(self) -> None:
        if self._write() and not self.closed:
            self._loop.remove_writer(self._socket.fileno())


class WorkerStream(Stream):
    """Any thread may send, and waits if the socket is full. The host always comes to read."""

    def __init__(
        self, sock: socket.socket, spool: int, channel: Channel, on_eof: Callable[[], object]
    ) -> None:
        super().__init__(sock, spool, channel, on_eof)
        self._lock = threading.RLock()
        self._waiting = threading.Event()
        self._nudger: threading.Thread | None = None
        os.register_at_fork(after_in_child=self._leave_to_parent)

    def send(self, frame: Frame) -> None:
        data, counts = _encode([frame]), self._counts
        with self._lock:
            start = _BATCH_START + counts[_LENGTH]
            end = start + len(data)
            if self._quiet or end > SPOOL_SIZE:
                self._quiet = False
                self.flush()
                self._write(data)
                counts[_WRITTEN] += len(data)
                return
            self._spool[start:end] = data
            counts[_LENGTH] = end - _BATCH_START
        if start == _BATCH_START:
            self._channel.hub.post(self._catch_up)
            if not self._waiting.is_set():
                self._call_nudger()

    def flush(self, *, wait: bool = False) -> None:
        counts = self._counts
        if counts[_LENGTH]:
            with self._lock:
                length = counts[_LENGTH]
                self._write(self._spool[_BATCH_START : _BATCH_START + length])
                counts[_LENGTH] = 0  # first, so that the counts are true wherever a kill lands
                counts[_WRITTEN] += length

    def _write(self, data: bytes | memoryview) -> None:
        while data and not self.closed:
            try:
                count = self._socket.send(data)
            except BlockingIOError:
                poll = select.poll()
                poll.register(self._socket, select.POLLOUT)
                poll.poll()
                continue
            except OSError:
                return  # the reader will find the end of the stream
            data = memoryview(data)[count:] if count < len(data) else b""

    def _leave_to_parent(self) -> None:
        """A fork, as by `multiprocessing`, shares the socket and the spool and must use neither."""
        self.closed = self._channel.closed = True
        self._socket.close()
        logging.root.handlers.clear()  # so its warnings go to standard error

    def _call_nudger(self) -> None:
        """A handler may keep the loop for long, and what it has sent must not wait for that."""
        self._waiting.set()
        if self._nudger is None:
            self._nudger = threading.Thread(target=self._nudge, name="exeunt channel", daemon=True)
            self._nudger.start()

    def _nudge(self) -> None:
        while self._waiting.wait():
            time.sleep(_NUDGE_AFTER)
            self._waiting.clear()
            self.flush()
