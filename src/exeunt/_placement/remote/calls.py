"""The frames that streams and `@cancellable` calls add to a request and its reply (R3, R5).

Toward the caller, each with the request's serial number:

    holds    Its call has begun as a turn of that actor; or with none, that turn is over
    tie      It has been forwarded to a `@cancellable` handler, so its caller's end matters
    item     A stream's next item
    full     The producer has no room, until at most so many items are unread
    let_go   The request's withdrawal has been read, so the actor's own node now sees to it

The caller's end answers `full` with `drained`. A process in between passes each one on.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from exeunt._placement.deadline import Deadline
from exeunt._placement.remote.incoming import IncomingStream, PackedOutcome
from exeunt._runtime import Cause, Failed, seconds, signals

if TYPE_CHECKING:
    from exeunt._placement.frames import Key
    from exeunt._placement.remote.channel import Channel
    from exeunt._placement.remote.proxy import Proxy


class CallFrames:
    """One end of a channel has one. Used on the main node."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.main_node = channel.main_node
        self.limit = channel.limit
        self.holding: dict[int, Key] = {}  # our requests that hold a turn, and whose turn
        self._unwinding: dict[int, Deadline] = {}  # for those of them that have been withdrawn

    # The actor's end.

    def send_news(self, kind: str, serial: int, *values: object) -> None:
        """Send a frame about an incoming request, unless that has been withdrawn."""
        channel = self._channel
        if request := channel.serving.get(serial):
            request.has_held |= kind == "holds"
            channel.transport.send((kind, serial, *values))
            if not channel.leads_to_worker:  # in a worker, the code that runs next may block
                channel.transport.flush()

    def send_item(self, serial: int, item: object) -> None:
        if type(item) is not PackedOutcome:
            self.send_news("item", serial, item, None)
        elif serial in self._channel.serving:
            self.send_news("item", serial, None, self._channel.to_wire(item.packed))

    def on_drained(self, serial: int, unread: int) -> None:
        if isinstance(stream := self._channel.serving.get(serial), IncomingStream):
            stream.drained(unread)

    # The caller's end.

    def on_holds(self, serial: int, key: Key | None, is_stream: bool) -> None:
        if key is None:
            self.on_let_go(serial)
        else:
            self.holding[serial] = key
        if request := self._channel.asked.get(serial):
            request.holds(key)
        elif not is_stream:  # it was withdrawn just now
            self.expect_unwinding(serial)

    def on_tie(self, serial: int) -> None:
        if request := self._channel.asked.get(serial):
            request.tie_to_first_caller()

    def on_item(self, serial: int, item: Any, body: Any) -> None:
        packed = self._channel.from_wire(body) if body else None
        stream: Any = self._channel.asked.get(serial)
        if stream is None or stream._outcome:
            return
        if packed is not None and isinstance(stream, IncomingStream):
            item = PackedOutcome(packed, False)
        elif packed is not None:
            try:
                item = packed.load(self.main_node)
            except BaseException as error:
                stream.end(Failed(error))
                return
        stream.append(item)
        stream.wake()

    def on_full(self, serial: int, left: int) -> None:
        stream: Any = self._channel.asked.get(serial)
        if stream is not None:
            # Posted, so that the answer counts what the reader takes in the same go.
            stream.when_drained(left, partial(self.main_node.post, self._drained, serial, stream))

    def on_let_go(self, serial: int) -> None:
        """Also called when the request is answered."""
        self.holding.pop(serial, None)
        if deadline := self._unwinding.pop(serial, None):
            deadline.cancel()

    def expect_unwinding(self, serial: int) -> None:
        """Kill the actor if a withdrawn turn keeps its worker from reading that for a grace."""
        key = self.holding.get(serial)
        if key and self._channel.leads_to_worker and (proxy := self._channel.proxies.get(key)):
            overdue = partial(self._overdue, proxy)
            self._unwinding[serial] = Deadline(self.main_node, proxy.grace, overdue)

    def _overdue(self, proxy: Proxy) -> None:
        if self._channel.is_alone(proxy):  # or else another actor may be the one that blocks
            text = "a @cancellable turn blocked for {} after its caller had left"
            signals.send_kill(proxy, Cause(text, seconds(proxy.grace)))

    def close(self) -> None:
        for serial in list(self.holding):
            self.on_let_go(serial)

    def _drained(self, serial: int, stream: Any) -> None:
        channel = self._channel
        if serial in channel.asked and not channel.closed:
            channel.send("drained", serial, stream.unread())
            channel.transport.flush()
