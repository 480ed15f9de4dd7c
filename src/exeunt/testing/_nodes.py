"""A placed node without a process: the real channel, proxies and leases, over wires in memory."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Any

from exeunt import NoConnection, System
from exeunt._placement.frames import Frame
from exeunt._placement.remote.channel import Channel
from exeunt._placement.remote.downlink import Downlink
from exeunt._placement.remote.proxy import Proxy
from exeunt._placement.remote.uplink import Uplink
from exeunt._runtime import Message, Node, SettledWait
from exeunt.testing._scheduler import SeededScheduler

# Seconds for which a batch of frames is on its way. They are small beside any usual timeout.
_DELAYS = (0, 0, 0, 0.001, 0.01)
_BATCH_BYTES = (1, 1000, 100_000)


class _Wire:
    """Carries frames one way, with a seeded delay. One batch is on its way at a time."""

    def __init__(
        self, scheduler: SeededScheduler, main_node: Node, take: Callable[[], list[Frame]]
    ) -> None:
        self.receiver: Channel
        self.is_busy = self.is_cut = False
        self._scheduler = scheduler
        self._main_node = main_node
        self._take = take

    def carry(self) -> None:
        if not (self.is_busy or self.is_cut) and (frames := self._take()):
            self.is_busy = True
            delay, main_node = self._scheduler.random.choice(_DELAYS), self._main_node
            main_node.loop.call_later(
                delay, self._arrive, pickle.dumps(frames, 5), context=main_node.context
            )

    def _arrive(self, data: bytes) -> None:
        if not self.is_cut:
            self.receiver.main_node.context.copy().run(self.receiver.receive, pickle.loads(data))
            self.receiver.main_node.hurry()
        self.is_busy = False
        self.carry()


class _SimulatedUplink(Uplink):
    def on_prepare(self, inherited: dict[str, Any]) -> None:
        """Inherit nothing: the node shares the test's interpreter, which must stay as it is."""

    def watch_for_inspector(self) -> None:
        """Start no loop watchdog, since its thread would make the run unrepeatable."""


class _ToHost:
    """The worker's transport. It is never full."""

    def __init__(self, scheduler: SeededScheduler, host: Node) -> None:
        self.unsent: deque[Frame] = deque()
        self.wire = _Wire(scheduler, host, self._take)
        self._scheduler = scheduler

    def send(self, frame: Frame, proxy: Any = None, message: Any = None) -> None:
        self.unsent.append(frame)
        self.wire.carry()

    def flush(self, *, wait: bool = False) -> None:
        pass

    def excuse(self, seconds: float) -> None:
        pass

    def _take(self) -> list[Frame]:
        count = self._scheduler.random.randint(len(self.unsent) // 2, len(self.unsent)) or 1
        return [self.unsent.popleft() for _ in range(min(count, len(self.unsent)))]


class SimulatedWorker:
    """The host's transport, and the node at its other end."""

    kill_timeout = 60.0

    def __init__(self, scheduler: SeededScheduler, channel: Downlink) -> None:
        self._scheduler = scheduler
        self._channel = channel
        self._to_host = to_host = _ToHost(scheduler, channel.main_node)
        self.uplink = Context().run(_SimulatedUplink, channel.limit, lambda _: to_host)
        self._wire = _Wire(scheduler, channel.main_node, self._take)
        self._wire.receiver, to_host.wire.receiver = self.uplink, channel
        scheduler.nodes[self] = None

    def send(
        self, frame: Frame, proxy: Proxy | None = None, message: Message | None = None
    ) -> None:
        self._channel.backlog.add(frame, proxy, message)
        if self._wire.is_busy:
            self._channel.backlog.trim()
        self._wire.carry()

    def flush(self, *, wait: bool = False) -> None:
        self._wire.carry()

    def waited(self) -> float:
        return 0

    def interrupt(self, key: tuple[str, int], killed_for: str | None) -> None:
        """Nothing blocks here."""

    def dismiss(self) -> None:
        self.kill()

    def lose(self) -> None:
        self._channel.main_node.post(self.kill)

    def kill(self) -> None:
        """Cut both wires at once, end the node's actors unheard, and then tell the host.

        A real process would vanish, but code in this one has to be unwound.
        """
        if self in self._scheduler.nodes:
            del self._scheduler.nodes[self]
            self._wire.is_cut = self._to_host.wire.is_cut = True
            self.uplink.main_node.post(self._unwind)

    def _take(self) -> list[Frame]:
        return self._channel.backlog.take(self._scheduler.random.choice(_BATCH_BYTES))

    def _unwind(self) -> None:
        uplink = self.uplink
        uplink.end("its node was lost")
        for top in uplink.tops:
            SettledWait(top)._join(partial(uplink.main_node.post, self._shut_down))
        if not uplink.tops:
            self._shut_down()

    def _shut_down(self) -> None:
        gone = partial(self._channel.gone, NoConnection(), "lost: its simulated node is gone")
        System.shutdown(self.uplink.main_node.system)._join(
            partial(self._channel.main_node.post, gone)
        )
