"""The protocol between two neighbouring processes, as far as both ends share it.

Processes form a tree. A proxy always lies on the path to its actor, and an operation on it is
passed on hop by hop. Each hop is first in, first out, so no effect overtakes its cause.

A frame is a tuple of plain data that begins with the name of the `on_` method that handles it. When
a ref first crosses a channel, the sender begins to report that actor's state over it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Any, ClassVar, Protocol

from exeunt._placement import codec
from exeunt._placement.codec import Packed
from exeunt._placement.frames import Frame, Key, Wire
from exeunt._placement.remote.calls import CallFrames
from exeunt._placement.remote.incoming import IncomingRequest, IncomingStream, PackedOutcome
from exeunt._placement.remote.proxy import Identity, Outcome, Proxy, outcome_of
from exeunt._rules.lifecycle import SETTLED
from exeunt._rules.reasons import NO_PROC
from exeunt._runtime import (
    BEGUN,
    DEFERRED,
    FENCE,
    QUEUED,
    Cause,
    Cell,
    DeadLetter,
    Failed,
    Handler,
    Message,
    Node,
    Ref,
    Request,
    Route,
    Target,
    delivery,
    links,
    log,
    show,
    signals,
    spawning,
)

_OPERATIONS: dict[str, Callable[..., object]] = {
    operation.__name__: operation
    for operation in (
        *(signals.stop, signals.drain, signals.kill, signals.receive, signals.expect_exit),
        *(links.accept_link, links.accept_unlink, links.end_unlink),
        *(spawning.grant, spawning.refuse),
    )
}
# The channel survives the loss of these frames. After any other, the two ends would disagree.
_DISPENSABLE = ("dead_letter", "event", "log", "surveyed", "telemetry")
_DROPPED = object()
_ASK, _SEND, _STREAM = range(3)


class Transport(Protocol):
    """Carries frames in order, and hands arrivals to `Channel.receive` on the main node."""

    def send(
        self, frame: Frame, proxy: Proxy | None = None, message: Message | None = None
    ) -> None:
        """Queue a frame for the next batch. `proxy` and `message` are for `Backlog.add`."""

    def flush(self, *, wait: bool = False) -> None:
        """Send the batch now. With `wait`, return only once it is out of this process."""


class Channel:
    """One end of the connection between two processes. `Downlink` and `Uplink` complete it.

    Only the main node's thread changes it, and methods run there unless they say otherwise.
    """

    leads_to_worker: ClassVar[bool]

    def __init__(self, main_node: Node, limit: int) -> None:
        self.main_node = main_node
        self.limit = limit
        self.packer = partial(codec.pack_message, limit)
        self.transport: Transport
        self.closed = False  # nothing more is sent or handled
        self.broken = False  # a frame was lost, so no later one is handled
        self.proxies: dict[Key, Proxy] = {}  # for the actors beyond the other end
        self.exported: dict[Cell, None] = {}  # the cells whose state is reported to it
        self.asked: dict[int, Request] = {}  # sent and unanswered, by our serial number
        self.serving: dict[int, IncomingRequest] = {}  # received and unanswered, by theirs
        self.calls = CallFrames(self)
        self._serial = itertools.count(1)
        self._frame_handlers = {
            name[3:]: getattr(owner, name)
            for owner in (self, self.calls)
            for name in dir(owner)
            if name[:3] == "on_"
        }

    def send(self, *frame: object) -> None:
        if not self.closed:
            self.transport.send(frame)

    def receive(self, frames: list[Frame]) -> None:
        handlers = self._frame_handlers
        for frame in frames:
            try:
                if not (self.closed or self.broken):
                    handlers[frame[0]](*frame[1:])
            except Exception as error:
                log.exception("The runtime failed on a %r frame", frame[0])
                if frame[0] not in _DISPENSABLE:
                    self.break_off(error)

    def break_off(self, error: BaseException) -> None:
        """A frame has been lost, so the worker must end, with one reason for all its actors."""
        if not self.broken:
            self.broken = True
            self.end_broken(f"its channel failed with {show(error)}")

    def end_broken(self, what: str) -> None:
        raise NotImplementedError

    def expect_exit(self, proxy: Proxy, why: Cause | None) -> None:
        """Hook: a kill has been sent to that actor."""

    def is_alone(self, proxy: Proxy) -> bool:
        """Hook: whether no other actor lives beyond this channel."""
        return False

    def has_died(self, proxy: Proxy) -> None:
        """Hook: the proxy has reached its death point."""

    def expect_settling(self, proxy: Proxy) -> None:
        """Hook: that actor has been told to end."""

    def has_settled(self, proxy: Proxy) -> bool:
        """Hook: the real actor has settled.

        Returns whether its proxy may settle now. If not, it settles when the process is gone.
        """
        self.forget(proxy)
        return True

    def forget(self, proxy: Proxy) -> None:
        if self.proxies.pop(proxy.key, None):
            self.main_node.known.pop(proxy.key, None)

    # Refs, and the states of their actors.

    def to_wire(self, packed: Packed) -> Wire:
        return packed.size, packed.parts(), [self.export_cell(cell) for cell in packed.cells]

    def from_wire(self, wire: Wire) -> Packed:
        _, (data, *large), cells = wire
        return Packed(data, [self.import_cell(*cell_info) for cell_info in cells], large)

    def export_cell(self, cell: Cell) -> Frame:
        """Describe `cell` for the other end's `import_cell`, and begin to report its state."""
        theirs = isinstance(cell, Proxy) and cell.channel is self
        if not theirs and cell not in self.exported and cell.life.phase is not SETTLED:
            self.follow(cell)
            if cell.life.phase is SETTLED:  # on another thread, just now
                self._unfollow(cell)
        return tuple(Identity.of(cell)), theirs, self._encode_state(_state_of(cell, brief=True))

    def import_cell(self, identity: Frame, ours: bool, state: Frame) -> Cell:
        """Find the cell that the other end has described, or make a proxy for it."""
        key = identity[:2]
        if known := self.main_node.known.get(key):
            return known
        proxy = self.proxies[key] = self.main_node.known[key] = Proxy.of(self, Identity(*identity))
        if ours:  # it has settled here, and been forgotten
            late = Outcome(NO_PROC, Cause("had already ended"), None)
            proxy.follow(SETTLED, True, self._decode_outcome(state[2]) or late, False)
        else:
            self.on_state(key, state)
        return proxy

    def follow(self, cell: Cell) -> None:
        self.exported[cell] = None
        self.main_node.known[cell.key] = cell
        cell.followers = [*(cell.followers or ()), self._report]

    def _unfollow(self, cell: Cell) -> None:
        self.exported.pop(cell, None)
        cell.followers = [f for f in cell.followers or () if f != self._report] or None
        if not isinstance(cell, Proxy) and (cell.life.phase is SETTLED or not cell.followers):
            self.main_node.known.pop(cell.key, None)

    def _report(self, cell: Cell) -> None:
        """Send the cell's new state. Called on the cell's own thread."""
        self.main_node.call(self._send_state, cell, _state_of(cell))

    def _send_state(self, cell: Cell, state: Frame) -> None:
        if cell in self.exported:
            self.send("state", cell.key, self._encode_state(state))
            if state[0] == SETTLED:
                self._unfollow(cell)

    def _encode_state(self, state: Frame) -> Frame:
        phase, has_started, packed, stuck = state
        return phase, has_started, packed and self.to_wire(packed), stuck

    def _decode_outcome(self, wire: Any) -> Outcome | None:
        return Outcome(*self.from_wire(wire).load(self.main_node)) if wire else None

    def on_state(self, key: Key, state: Frame) -> None:
        if proxy := self.proxies.get(key):
            proxy.follow(state[0], state[1], self._decode_outcome(state[2]), state[3])

    # Signals and links.

    def send_operation(self, proxy: Proxy, operation: Callable[..., object], args: Any) -> None:
        if operation is signals.receive:
            signal = args[0]
            source = signal.source and signal.source.ref
            args = (source, codec.portable_reason(signal.reason), signal.cause, signal.from_parent)
        else:
            args = tuple(
                arg.ref if isinstance(arg, Cell) else codec.portable_reason(arg) for arg in args
            )
        if operation in (signals.stop, signals.kill) and not self.closed:
            self.transport.flush()  # messages that fit go first: an idle pool would begin them
        if not self.closed:
            frame = ("operation", proxy.key, operation.__name__, self.to_wire(codec.pack(args)))
            self.transport.send(frame, proxy)

    def on_operation(self, key: Key, name: str, wire: Any) -> None:
        loaded = self.from_wire(wire).load(self.main_node)
        args: Frame = tuple(arg._target if isinstance(arg, Ref) else arg for arg in loaded)
        cell, operation = self.main_node.known.get(key), _OPERATIONS[name]
        if operation is signals.receive:
            source, reason, cause, from_parent = args
            args = (signals.Signal(source, reason, cause, from_parent=from_parent),)
        if cell is None or cell.dead:
            if cell is not None and operation is links.accept_unlink:
                args[0].do(links.end_unlink, cell)
        elif isinstance(cell, Proxy):
            cell.relay(operation, args)
            if operation is signals.kill:
                self.send("passed_on", key)
        elif operation is signals.kill:
            signals.send_kill(cell, *args)
        else:
            # The peer's proxy holds the peer's end of the link, and makes the notice when it dies.
            if operation is links.accept_link:
                args[0].need_edges().link(cell)
            elif operation is links.accept_unlink:
                links.drop_link(args[0], cell)
            cell.do(operation, *args)

    def on_passed_on(self, key: Key) -> None:
        """The other end has relayed a kill, so a later hop now enforces its deadline."""

    # Messages.

    def send_message(
        self, key: object, proxy: Proxy | None, message: Message, promised: bool
    ) -> None:
        handler, args, _, request = message
        body, serial, kind = None, 0, _ASK
        if isinstance(args, Packed):
            body, args = self.to_wire(args), ()
        if request is not None:
            serial = next(self._serial)
            kind = _SEND if request.is_send else _STREAM if request.is_stream else _ASK
            self.asked[serial] = request
            request.stage = BEGUN  # from here on, no one on this side can say that it did not run
            request.withdraw = partial(self._withdraw, serial)
        if not self.closed:
            frame = ("message", key, handler.name, args, body, serial, kind, promised)
            self.transport.send(frame, proxy, message)
        if handler.mode is not None and handler.mode.cancellable and request is not None:
            request.tie_to_caller()

    def find_target(self, key: Any) -> Target | None:
        return self.main_node.known.get(key)

    def on_message(
        self, key: Any, name: str, args: Any, body: Any, serial: int, kind: int, promised: bool
    ) -> None:
        main_node, target = self.main_node, self.find_target(key)
        args = self.from_wire(body) if body else args
        request = None
        if serial:
            cls = IncomingStream if kind == _STREAM else IncomingRequest
            request = self.serving[serial] = cls(
                target or Route(main_node, "it", None), name, None, kind == _SEND
            )
            request.addressee, request.origin, request.serial = target, self.calls, serial
            request.has_held = False
            request._waiters.append(partial(self._answered, serial, request))
        if isinstance(target, Cell):
            handler = (kind != _STREAM and target.handlers.get(name)) or (
                target.interface.named(name, kind == _STREAM) if name else FENCE
            )
            if target.fast_thread == main_node.thread and body is None and kind != _SEND:
                target.enqueue((handler, args, None, request))
            else:
                delivery.pass_on(target, (handler, args, None, request), promised)
        elif target is not None:
            target.admit((Handler(name), args, None, request), promised)
        else:
            if main_node.subscribers.active:
                message = (Handler(name), args, None, None)
                _, args, kwargs = delivery.contents(Route(main_node, "it", None), message)
                main_node.emit(DeadLetter(None, None, name, "dead", args, kwargs))
            if request is not None:
                delivery.fail(request, NO_PROC, Cause("it had already ended"))

    def _answered(self, serial: int, request: IncomingRequest) -> None:
        """Pack the outcome at once, on the thread that answered, before anything can mutate it."""
        outcome = request._outcome[0]
        if serial not in self.serving:  # it was withdrawn
            return
        if not (codec.is_plain(outcome) or type(outcome) is PackedOutcome):
            outcome = (
                _DROPPED
                if request.was_dropped(outcome)
                else self._pack_outcome(outcome, request.name)
            )
        if self.main_node.thread == get_ident():
            self._send_reply(serial, outcome)
        else:
            self.main_node.post(self._send_reply, serial, outcome)

    def _pack_outcome(self, outcome: object, name: str) -> PackedOutcome:
        try:
            if not isinstance(outcome, Failed):
                return PackedOutcome(
                    codec.pack(outcome, f"The result of {name}()", self.limit), False
                )
            error = outcome.error
        except (TypeError, ValueError) as refusal:
            error = refusal.with_traceback(None)
        return PackedOutcome(codec.pack_error(error, self.limit), True)

    def _send_reply(self, serial: int, outcome: object) -> None:
        request = self.serving.pop(serial, None)
        if request is None:  # it was withdrawn, or the channel has closed
            return
        if outcome is _DROPPED:  # there may be very many, and an error is slow to pack
            self.transport.send(("dropped", serial))
            return
        if type(outcome) is PackedOutcome:
            body = self.to_wire(outcome.packed)
            self.transport.send(("reply", serial, None, body, outcome.failed))
        else:
            self.transport.send(("reply", serial, outcome, None, False))
        # Batch the replies only while the same handler is next, since another might take long.
        cell: Any = request.target
        is_here = cell.node is self.main_node and isinstance(cell, Cell)
        following = cell.next_message() if is_here else None
        if following is None or following[0].name != request.name:
            self.transport.flush()

    def on_reply(self, serial: int, value: Any, body: Any, failed: bool) -> None:
        packed = self.from_wire(body) if body else None
        request = self.asked.pop(serial, None)
        if self.calls.holding:
            self.calls.on_let_go(serial)
        if request is None:
            return
        request.withdraw = None
        if packed is None:
            request._finish(value)
        elif isinstance(request, IncomingRequest):
            request._finish(PackedOutcome(packed, failed))
        else:
            try:
                value = packed.load(self.main_node)
            except BaseException as error:
                value, failed = error, True
            if not failed:
                request._finish(value)
            elif isinstance(request.target, Proxy):
                request.target.fail(request, value)
            else:
                request._fail(value)

    def on_dropped(self, serial: int) -> None:
        if request := self.asked.pop(serial, None):
            request.withdraw, request.stage = None, QUEUED
            assert isinstance(request.target, Proxy)
            request.target.fail_unbegun(request)

    def _withdraw(self, serial: int) -> None:
        if request := self.asked.pop(serial, None):
            self.send("withdraw", serial)
            if not request.is_stream:
                self.calls.expect_unwinding(serial)
            if isinstance(request.target, Proxy) and request.target.capacity is not None:
                request.target.capacity.discount(request)

    def on_withdraw(self, serial: int) -> None:
        if request := self.serving.pop(serial, None):
            if request.has_held:
                self.send("let_go", serial)
            request._give_up()

    def close(self, *, clean: bool = False) -> None:
        """Stop sending and receiving. After a `clean` end, incoming requests still run."""
        self.closed = True
        for serial, request in list(self.serving.items()):
            if not clean or request.stage == DEFERRED or request.is_stream:
                self.on_withdraw(serial)
        self.serving.clear()
        self.calls.close()
        for cell in list(self.exported):
            self._unfollow(cell)


def _state_of(cell: Cell, *, brief: bool = False) -> Frame:
    """A cell's state, for `on_state`. A `brief` one has no refs, so exports cannot recurse."""
    phase, has_started, outcome = cell.life.phase, cell.start is None, outcome_of(cell)
    packed = outcome and codec.pack((codec.portable_reason(outcome.reason), *outcome[1:]))
    if outcome and packed and packed.cells and brief:
        packed = codec.pack((codec.without_refs(outcome.reason), outcome.cause, None))
    return int(phase), has_started, packed, cell.stuck
