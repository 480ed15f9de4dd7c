"""The queue of frames for a worker that its transport has no room for yet.

Frames leave in order, since a signal must not pass a message that was sent before it (S7). But a
stop or a kill goes to the front, and the messages that it is going to drop are never sent: they are
taken back, and become dead letters on this side.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable

from exeunt._placement.frames import FRAME_OVERHEAD, Frame, estimate_size
from exeunt._placement.remote.proxy import Proxy
from exeunt._runtime import Message, Why

_SMALLEST_TRIM = 16


class Backlog:
    """One worker's unsent frames. Used on the main node.

    Args:
        take_back: Called for each message that will not be sent. It must not send on the same
            channel before it returns.
    """

    def __init__(self, take_back: Callable[[Frame, Proxy, Message, Why], object]) -> None:
        self.entries: deque[tuple[Frame, Proxy | None, Message | None]] = deque()
        self.controls = 0  # how many frames that are not messages have ever been added
        self.controls_taken = 0
        self._take_back = take_back
        # Since the queue was last empty: the targets of any operation, and of a stop or a kill.
        self._signalled: set[Proxy] = set()
        self._ending: set[Proxy] = set()
        self._trim_at = _SMALLEST_TRIM

    def add(self, frame: Frame, proxy: Proxy | None, message: Message | None) -> None:
        """Queue a frame: a `message`, an operation on `proxy`, or with neither, any other kind."""
        if message is not None:
            self.entries.append((frame, proxy, message))
            return
        self.controls += 1
        first = frame[0] == "ping" if proxy is None else self._note_operation(proxy, frame[2])
        (self.entries.appendleft if first else self.entries.append)((frame, None, None))

    def _note_operation(self, proxy: Proxy, name: str) -> bool:
        """Record an operation, and return whether it may go to the front of the queue.

        A stop must follow the signals before it, and the messages that children will drain.
        """
        is_alone = not proxy.children and proxy not in self._signalled
        self._signalled.add(proxy)
        if name in ("stop", "kill"):
            self._ending.add(proxy)
        return proxy.start is None and (name == "kill" or (name == "stop" and is_alone))

    def take(self, size: int) -> list[Frame]:
        """The next frames, up to about `size` bytes."""
        entries, ending = self.entries, self._ending
        frames = []
        while entries and size > 0:
            frame, proxy, message = entries.popleft()
            if message is None or proxy is None:
                self.controls_taken += message is None
            elif proxy.dead or proxy in ending or (message[3] and message[3]._outcome):
                self._take_back(frame, proxy, message, "dropped")
                continue
            frames.append(frame)
            is_plain = message is not None and type(message[1]) is tuple
            size -= FRAME_OVERHEAD if is_plain else estimate_size(frame)
        if self._signalled and not entries:
            self._signalled.clear()
            ending.clear()
        return frames

    def trim(self) -> None:
        """Drop what a mailbox would: requests that were given up, and under `drop_oldest` tells.

        The transport calls this while it is full. It takes amortized constant time.
        """
        entries = self.entries
        self._trim_at = min(self._trim_at, max(_SMALLEST_TRIM, 2 * len(entries)))
        if len(entries) < self._trim_at:
            return
        self._signalled = {proxy for proxy in self._signalled if not proxy.dead}
        self._ending &= self._signalled
        tells = Counter(p for _, p, message in entries if p and message and message[3] is None)
        for _ in range(len(entries)):
            frame, proxy, message = entry = entries.popleft()
            if proxy is None or message is None:
                entries.append(entry)
            elif _is_given_up(message):
                self._take_back(frame, proxy, message, "dropped")
            elif message[3] is None and _would_evict(proxy, tells[proxy]):
                tells[proxy] -= 1
                self._take_back(frame, proxy, message, "full")
            else:
                entries.append(entry)
        self._trim_at = max(_SMALLEST_TRIM, 2 * len(entries))

    def clear(self) -> None:
        """Take back every message, since the worker is gone. These are known not to have run."""
        self._signalled.clear()
        self._ending.clear()
        while self.entries:
            frame, proxy, message = self.entries.popleft()
            if proxy is not None and message is not None:
                self._take_back(frame, proxy, message, "dropped")


def _is_given_up(message: Message) -> bool:
    return message[3] is not None and bool(message[3]._outcome)


def _would_evict(proxy: Proxy, tells: int) -> bool:
    capacity = proxy.settings.mailbox
    return proxy.settings.overflow == "drop_oldest" and capacity is not None and tells > capacity
