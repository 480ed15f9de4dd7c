"""The host's transport to a worker in a Ray actor."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures import wait as wait_for
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from exeunt._placement.frames import Frame, estimate_size
from exeunt._placement.ray.node import HEARTBEAT, await_end
from exeunt._placement.ray.reliable import WINDOW, ReliableStream
from exeunt._placement.remote.downlink import Downlink
from exeunt._placement.remote.proxy import Proxy
from exeunt._rules.reasons import NO_CONNECTION
from exeunt._runtime import Message
from exeunt._text import printable

# Seconds before polling again after a reply. A request often follows, whose call is a poll too.
_LINGER = 0.002
_BATCH = WINDOW // 4

_AWAIT_END = ray.remote(await_end)


class RayWorker:
    """Starts the Ray actor, exchanges packets with it, and finds out when it has ended.

    Three threads use it. The main node sends and receives frames, a thread of Ray's delivers the
    results of calls, and the heartbeat thread calls when the main node is too busy to. `_lock`
    guards changes to the stream and to the counts of calls.
    """

    kill_timeout = 60.0  # well past the time in which Ray declares a silent machine dead

    def __init__(self, actor_class: Any, options: dict[str, Any], channel: Downlink) -> None:
        if not ray.is_initialized():
            raise RuntimeError("OnRay needs a connection to Ray. Call ray.init() before spawning.")
        self._channel = channel
        self._main_node = channel.main_node
        self._runtime_env = options.get("runtime_env")
        self._backlog = channel.backlog
        self._interrupting: Future[Any] | None = None
        self._waited = 0.0
        self._queued = 0  # bytes, since the last flush
        self._taken = 0  # bytes that have reached the worker's main node
        self._loss_text = ""  # how it was lost, for its actors' causes
        self._lock = threading.RLock()
        self._stream = ReliableStream()
        self._calls = self._waiting = 0
        self._unreachable = self._flush_posted = self._lingering = self._dismissed = False
        self._location: tuple[str, int] | None = None  # Ray's id of its machine, and its pid
        self._over = threading.Event()
        self._actor = actor_class.options(**options).remote(channel.limit)
        self._heartbeat_thread = threading.Thread(
            target=self._keep_calling, name="exeunt ray", daemon=True
        )
        self._call()
        self._heartbeat_thread.start()

    def send(
        self, frame: Frame, proxy: Proxy | None = None, message: Message | None = None
    ) -> None:
        self._backlog.add(frame, proxy, message)
        self._queued += estimate_size(frame)
        if self._is_full():
            self._backlog.trim()
        elif self._queued >= _BATCH:  # or a sender that never yields would queue it all
            self.flush()
        elif not self._flush_posted:
            self._flush_posted = True
            self._main_node.post(self.flush)

    def flush(self, *, wait: bool = False) -> None:
        self._flush_posted, self._queued = False, 0
        while self._backlog.entries and not self._is_full() and not self._over.is_set():
            frames = self._backlog.take(_BATCH)
            with self._lock:
                self._stream.unsent += frames
            if frames and self._location and not self._unreachable:
                self._call()

    def waited(self) -> float:
        return self._waited

    def interrupt(self, key: tuple[str, int], killed_for: str | None) -> None:
        idle = self._interrupting is None or self._interrupting.done()
        if idle and self._location and ray.is_initialized() and not self._over.is_set():
            self._interrupting = self._actor.interrupt.remote(key, killed_for).future()

    def _is_full(self) -> bool:
        """Whether to stop sending. Messages, unlike signals, also wait while the node is behind."""
        stream, backlog = self._stream, self._backlog
        if stream.unsent or stream.unacknowledged_bytes >= WINDOW:
            return True
        only_messages = backlog.controls_taken == backlog.controls
        return only_messages and stream.sent_bytes - self._taken >= WINDOW

    def dismiss(self) -> None:
        # After an interrupt, the actor's own account of its end is no proof that its code is over.
        self._dismissed = self._interrupting is None
        self.kill()

    def kill(self) -> None:
        # After `ray.shutdown()`, any call to Ray would start a new cluster.
        if ray.is_initialized():
            ray.kill(self._actor)

    # Calls.

    def _call(self) -> None:
        if self._over.is_set():
            return
        with self._lock:
            self._calls += 1
            self._waiting += 1
            number, again = self._calls, self._unreachable
            packet = self._location and self._stream.write(again=again)
        try:
            if not ray.is_initialized():
                raise RuntimeError("ray.shutdown() was called")
            if packet is None:  # nothing runs there until we know where to look for its end
                _then(self._actor.location.remote(), self._located)
            else:
                _then(
                    self._actor.exchange.remote(number, again, packet),
                    partial(self._exchanged, again),
                )
        except Exception as error:
            self._failed(error)

    def _call_if_none_waits(self) -> None:
        if not self._waiting:
            self._call()

    def _keep_calling(self) -> None:
        while not self._over.wait(HEARTBEAT):
            if not self._waiting or not ray.is_initialized():
                self._call()
        while not self._has_ended():
            time.sleep(HEARTBEAT)
        self._main_node.post(self._gone)

    def _located(self, result: Future[Any]) -> None:
        if error := result.exception():
            self._failed(error)
            return
        with self._lock:
            self._waiting -= 1
            self._location = result.result()
        self._main_node.post(self._receive, [])

    def _exchanged(self, again: bool, result: Future[Any]) -> None:
        if error := result.exception():
            self._failed(error)
            return
        with self._lock:
            self._waiting -= 1
            self._unreachable &= not again
            packet, taken, waited = result.result()
            self._taken, self._waited = max(self._taken, taken), max(self._waited, waited)
            self._main_node.post(self._receive, self._stream.read(packet))

    def _receive(self, frames: list[Frame]) -> None:
        self._channel.receive(frames)
        if self._stream.unsent and not self._unreachable:
            self._call()
        self.flush()
        if self._channel.asked or self._backlog.entries or not frames or frames[-1][0] != "reply":
            self._call_if_none_waits()
        elif not self._lingering and not self._over.is_set():
            self._lingering = True
            self._main_node.alarms.after(_LINGER, self._lingered)

    def _lingered(self) -> None:
        self._lingering = False
        self._call_if_none_waits()

    # The end.

    def _failed(self, error: BaseException) -> None:
        with self._lock:
            self._waiting -= 1
            if isinstance(error, ActorUnavailableError):
                self._unreachable = True  # it may come back, so the next heartbeat tries again
            elif not self._over.is_set():
                words = "".join(str(error).strip().splitlines()[-1:])
                self._loss_text = printable(f"lost: its Ray actor is gone ({words})")
                self._over.set()
                self._main_node.post(self._channel.end_worker)

    def _has_ended(self) -> bool:
        """Whether the node's process is known to be gone. It blocks the heartbeat thread.

        Ray calls an actor dead as soon as it is told to kill it, even on a machine that it cannot
        reach. A task that is bound to that machine returns only when the process has ended. If that
        task fails, only Ray's verdict on the whole machine proves anything.
        """
        if self._location is None or self._dismissed or not ray.is_initialized():
            return True
        machine, pid = self._location
        with suppress(Exception):
            self.kill()
            task = _AWAIT_END.options(
                num_cpus=0,
                runtime_env=self._runtime_env,
                scheduling_strategy=NodeAffinitySchedulingStrategy(machine, soft=False),
            )
            end = task.remote(pid).future()
            while ray.is_initialized() and not wait_for([end], HEARTBEAT).done:
                pass
            end.result(0)
            return True
        with suppress(Exception):
            if ray.is_initialized():
                return not any(n["NodeID"] == machine and n["Alive"] for n in ray.nodes())
        return False

    def _gone(self) -> None:
        if self._heartbeat_thread is not threading.current_thread():
            self._heartbeat_thread.join()
        self._channel.gone(NO_CONNECTION, self._loss_text)


def _then(result: Any, callback: Callable[[Future[Any]], object]) -> None:
    result.future().add_done_callback(callback)
