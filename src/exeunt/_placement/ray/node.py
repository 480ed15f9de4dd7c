"""The Ray actor that a node runs in."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

import ray

from exeunt._placement.frames import Frame, estimate_size
from exeunt._placement.ray.reliable import WINDOW, Packet, ReliableStream
from exeunt._placement.remote.uplink import RELEASE_GRACE, Uplink, serve

HEARTBEAT = 1.0
# A worker that hears nothing for this long exits. With its releases, it is gone before Ray declares
# its machine dead, which by default takes 15 s.
LONGEST_SILENCE = 8.0

_POLL_INTERVAL = 0.002
_MOST_POLLS = 20


class RayNode:
    """The Ray actor. Its node has a separate thread, so calls are served while a handler blocks."""

    def __init__(self, limit: int) -> None:
        self._outbox = _Outbox()
        self._last_call_at: float | None = None
        connected: Future[Uplink] = Future()

        def connect(uplink: Uplink) -> _Outbox:
            uplink.trusts_host_path = False
            self._outbox.uplink = uplink
            connected.set_result(uplink)
            return self._outbox

        start = partial(Uplink, limit, connect)
        threading.Thread(target=serve, args=(start,), name="exeunt", daemon=True).start()
        self._uplink = connected.result()
        threading.Thread(target=self._watch, name="exeunt watchdog", daemon=True).start()

    def location(self) -> tuple[str, int]:
        return ray.get_runtime_context().get_node_id(), os.getpid()

    def exchange(self, number: int, again: bool, packet: Packet) -> tuple[Packet, int, float]:
        """Trade packets. Also returns the node's total bytes taken and seconds spent waiting."""
        self._last_call_at = monotonic()
        return *self._outbox.exchange(
            number, again, packet
        ), self._uplink.main_node.deadlines.excused

    def interrupt(self, key: tuple[str, int], killed_for: str | None) -> None:
        """Set an asynchronous exception, since a signal would reach only Ray's main thread."""
        thread = self._uplink.main_node.thread
        for _ in range(_MOST_POLLS):
            frame = sys._current_frames().get(thread)
            if error := self._uplink.interruption(key, killed_for, frame):
                raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
                raise_in(ctypes.c_ulong(thread), ctypes.py_object(error))
                return
            time.sleep(_POLL_INTERVAL)

    def _watch(self) -> None:
        while self._last_call_at is None or monotonic() - self._last_call_at < LONGEST_SILENCE:
            time.sleep(HEARTBEAT / 4)
        self._uplink.main_node.post(self._uplink.end, "its host was out of reach")
        self._outbox.close()
        time.sleep(RELEASE_GRACE)
        os._exit(1)


class _Outbox:
    """The worker's transport. The host's latest call waits here until there is news to return."""

    uplink: Uplink

    def __init__(self) -> None:
        self._stream = ReliableStream()
        self._changed = threading.Condition(threading.RLock())
        self._latest = -1
        self._unsent_bytes = self._taken = self._reported = 0
        # Batches that a flush is waiting on. Only a new call can acknowledge them, so until then
        # each call returns at once.
        self._awaited = 0
        self._closed = False

    def send(self, frame: Frame, proxy: Any = None, message: Any = None) -> None:
        # The waiting call needs the GIL to return, so whatever is sent until then joins its batch.
        with self._changed:
            self._stream.unsent.append(frame)
            self._unsent_bytes += estimate_size(frame)
            if len(self._stream.unsent) == 1:
                self._changed.notify_all()
            if self._unsent_bytes + self._stream.unacknowledged_bytes > WINDOW:
                self.flush(wait=True)

    def flush(self, *, wait: bool = False) -> None:
        if wait:
            with self._changed:
                stream = self._stream
                self._awaited = count = stream.sent + bool(stream.unsent)
                self._changed.notify_all()
                while stream.acknowledged < count and not self._closed:
                    began = monotonic()
                    self._changed.wait(HEARTBEAT / 10)
                    self.excuse(monotonic() - began)

    def excuse(self, seconds: float) -> None:
        self.uplink.main_node.deadlines.excused += seconds

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def exchange(self, number: int, again: bool, packet: Packet) -> tuple[Packet, int]:
        stream = self._stream
        with self._changed:
            if frames := stream.read(packet):
                main_node = self.uplink.main_node
                urgent = any(frame[0] != "message" for frame in frames)
                (main_node.call_urgently if urgent else main_node.post)(
                    self._take, frames, stream.received_bytes
                )
            self._latest = max(self._latest, number)
            self._changed.notify_all()
            # The host may be waiting to hear that a large packet has arrived.
            if not again and sum(map(len, packet[2])) < WINDOW // 16:
                self._changed.wait_for(partial(self._is_due, number), HEARTBEAT)
            self._unsent_bytes = 0
            self._reported = self._taken
            return stream.write(again=again), self._taken

    def _take(self, frames: list[Frame], bytes_in_all: int) -> None:
        self._taken = bytes_in_all
        if self._has_made_room():
            with self._changed:
                self._changed.notify_all()
        self.uplink.receive(frames)

    def _has_made_room(self) -> bool:
        return self._taken - self._reported >= WINDOW // 4

    def _is_due(self, number: int) -> bool:
        stream = self._stream
        has_news = bool(stream.unsent) or self._has_made_room()
        return has_news or self._latest > number or stream.acknowledged < self._awaited


def await_end(pid: int) -> None:
    """Return once process `pid` has ended. It runs as a Ray task on a lost worker's machine."""
    with suppress(OSError):
        while _is_running(pid):
            time.sleep(_POLL_INTERVAL)


def _is_running(pid: int) -> bool:
    if os.name != "posix":
        return False
    os.kill(pid, 0)
    with suppress(FileNotFoundError), open(f"/proc/{pid}/stat", "rb") as stat:
        return stat.read().rpartition(b")")[2].split()[0] != b"Z"
    return True
