"""A reliable, ordered stream of frames, over calls that may be reordered or lost."""

from __future__ import annotations

import pickle
from collections import deque
from typing import Any, TypeAlias

# How many batches its sender has received in order; the number of its first batch; its batches.
Packet: TypeAlias = tuple[int, int, list[bytes]]

# Each end sends no more while this many bytes are on their way.
WINDOW = 4 * 2**20


class ReliableStream:
    """One end. It numbers each batch of frames, and keeps it until it is acknowledged.

    It does no I/O and takes no lock: its owner carries the packets, and guards it.
    """

    def __init__(self) -> None:
        self.unsent: list[Any] = []
        self.sent = 0
        self.acknowledged = 0
        self.sent_bytes = self.unacknowledged_bytes = self.received_bytes = 0
        self._kept: deque[bytes] = deque()
        self._received = 0
        self._early: dict[int, bytes] = {}

    def write(self, *, again: bool = False) -> Packet:
        """A packet of the unsent frames, and with `again` of all that are unacknowledged."""
        batches = []
        if self.unsent:
            batches.append(pickle.dumps(self.unsent, 5))
            self.unsent = []
            self.sent += 1
            self._kept += batches
            self.sent_bytes += len(batches[0])
            self.unacknowledged_bytes += len(batches[0])
        if again:
            batches = list(self._kept)
        return self._received, self.sent - len(batches), batches

    def read(self, packet: Packet) -> list[Any]:
        """Take in a packet, and return the frames that are now next in order, each only once."""
        received, first, batches = packet
        while self.acknowledged < received:
            self.acknowledged += 1
            self.unacknowledged_bytes -= len(self._kept.popleft())
        for number, batch in enumerate(batches, first):
            if number >= self._received:
                self._early[number] = batch
        frames = []
        while self._received in self._early:
            frames += pickle.loads(batch := self._early.pop(self._received))
            self.received_bytes += len(batch)
            self._received += 1
        return frames
