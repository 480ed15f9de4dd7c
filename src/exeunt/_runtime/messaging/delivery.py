"""A message's way to its target when a bare append won't do, and the end of one that is lost."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import get_ident
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

from exeunt._rules.reasons import ExitReason
from exeunt._runtime.base.causes import Cause, log
from exeunt._runtime.base.errors import ActorStopped, ActorStuck
from exeunt._runtime.base.text import show

if TYPE_CHECKING:
    from exeunt._runtime.kernel import BaseCell, Handler
    from exeunt._runtime.messaging.handlers import Message
    from exeunt._runtime.messaging.mailbox import Limit
    from exeunt._runtime.messaging.node import MessageNode
    from exeunt._runtime.messaging.requests import Request

# Readies a message for another process, and raises if it cannot make the trip.
Packer: TypeAlias = "Callable[[Message], Message]"
Why = Literal["dead", "full", "dropped"]

_NEAR_THE_FRONT = 64


class Target(Protocol):
    """Where messages can go: an actor, or a name that actors hold in turn."""

    @property
    def node(self) -> MessageNode: ...
    @property
    def key(self) -> tuple[str, object]: ...
    @property
    def handlers(self) -> dict[str, Handler]: ...
    @property
    def packer(self) -> Packer | None: ...
    @property
    def class_name(self) -> str: ...
    def find(self, method: object, stream: bool = False) -> Handler: ...
    def resolve(self) -> BaseCell | None: ...
    def activity(self) -> str: ...
    def limit(self) -> Limit | None: ...
    def is_open(self) -> bool: ...
    def admit(self, message: Message, promised: bool = False) -> bool:
        """Take a message, on the node's thread. A `promised` tell has been told `True` already."""

    def discard(self, message: Message, why: Why) -> None: ...


class Parcel:
    """Takes the place of a message's arguments while they are packed."""

    __slots__ = ()

    def open(self, main_node: Any, message: Message) -> Message:
        """The message as it was sent."""
        raise NotImplementedError


class Tracer(Protocol):
    """Set only beside a propagated variable, so a system without one pays nothing for it."""

    def attach(self, main_node: Any) -> None: ...

    def carry(self, target: Target, handler: Handler, request: Request) -> Handler:
        """A request is being sent. Returns its handler, with what that carries."""

    def receive(self, report: tuple[Any, ...]) -> None:
        """Take what a worker's tracer has sent."""


def deliver(target: Target, message: Message) -> bool:
    """Offer a new message to `target`, from any thread. Returns what `tell` does."""
    node = target.node
    handler, args, kwargs, request = message
    if node.propagate:
        if request is None or (tracer := node.main_node.tracer) is None:
            message = (handler.carrying(node.propagate), args, kwargs, request)
        else:
            message = (tracer.carry(target, handler, request), args, kwargs, request)
    if (packer := target.packer) is not None:
        try:
            message = packer(message)  # on the sender's stack, so that a failure is the sender's
        except Exception as error:
            if request is not None:
                request._fail(error)  # which ends its span
            raise
    if node.thread == get_ident():
        admitted = target.admit(message)
        if request is not None:
            if packer is None:
                request.start_clock()
            else:
                node.start_clock_later(request)
        return admitted
    if request is not None and request.timeout is not None:
        request.expires = monotonic() + request.timeout
    return _post(target, message, False)


def pass_on(cell: Target, message: Message, promised: bool) -> bool:
    """Offer `cell` a message that a pool, an address or a channel has had."""
    if cell.packer is not None:
        if (packed := _converted(cell, message, cell.packer)) is None:
            return False
        message = packed
    if cell.node.thread == get_ident():
        return cell.admit(message, promised)
    if message[3] is not None:
        message[3].target = cell
    return _post(cell, message, promised)


def unpacked(cell: Target, message: Message) -> Message | None:
    parcel: Any = message[1]
    return _converted(cell, message, partial(parcel.open, cell.node.main_node))


def _converted(cell: Target, message: Message, convert: Packer) -> Message | None:
    """Pack or unpack a message whose sender has moved on. A failure hurts no actor."""
    try:
        return convert(message)
    except BaseException as error:
        cell.discard(message, "dropped")
        if message[3] is None or not message[3]._fail(error):
            name = message[0].name
            log.error("The arguments of %s() could not reach %s: %s", name, str(cell), show(error))
        return None


def contents(target: Target, message: Message) -> tuple[Handler, tuple[Any, ...], dict[str, Any]]:
    """What there is to tell of a dead letter."""
    handler, args, kwargs, _ = message
    if isinstance(args, Parcel):
        try:
            _, args, kwargs, _ = args.open(target.node.main_node, message)
        except BaseException:
            args = ()
    return handler, args, kwargs or {}


def _post(target: Target, message: Message, promised: bool) -> bool:
    node, request = target.node, message[3]
    if node.forked:
        node.check_not_forked()
    if request is not None and node.blocked is not None:
        return not request._fail(ActorStuck(f"{target} cannot answer: {node.blocked}"))
    is_open, limit = target.is_open(), target.limit()
    # Room is reserved from here, so that a tell that returned True is never refused on arrival.
    has_room = limit is None or limit.reserve(regardless=promised or request is not None)
    if request is None and not (is_open and has_room):
        if limit is not None and has_room:
            limit.arrived()
        # From here, since a blocked node's inbox would keep every message that it has refused.
        target.discard(message, "full" if is_open else "dead")
        return False
    if request is None and limit is not None and limit.tells_in_transit is not None:
        _post_evicting(target, message, limit)
    else:
        node.post(_arrive, target, message, limit)
    return True


def _post_evicting(target: Target, message: Message, limit: Limit) -> None:
    """Post a tell to a mailbox that drops its oldest, and drop from the inbox as that would."""
    node, in_transit = target.node, limit.tells_in_transit
    assert in_transit is not None

    def arrive(box: list[Message]) -> None:
        with suppress(IndexError):
            if in_transit[0][0] is arrive:
                in_transit.popleft()
        if taken := _empty(box):
            _arrive(target, taken, limit)

    in_transit.append(entry := (arrive, ([message],)))
    node.post(arrive, *entry[1])
    if (oldest := limit.surplus()) is not None and (evicted := _empty(*oldest[1])):
        limit.arrived()
        target.discard(evicted, "full")
        # Behind a long backlog the empty box stays, since finding it would be slow.
        with suppress(ValueError, IndexError, RuntimeError):
            node.inbox.index(oldest, 0, _NEAR_THE_FRONT)
            node.inbox.remove(oldest)


def _empty(box: list[Message]) -> Message | None:
    """Of two threads that try at once, one gets the message."""
    try:
        return box.pop()
    except IndexError:
        return None


def fail(request: Request, reason: ExitReason, cause_chain: Cause | None) -> None:
    """Answer a request whose actor has ended."""
    verb = "admit" if request.is_send else "finish" if request.is_stream else "answer"
    error = ActorStopped(
        f"{request.target} will not {verb} {request.name}(): {cause_chain}",
        reason=reason,
        may_have_run=bool(request.stage),
    )
    request.withdraw = None
    request._fail(error._because(cause_chain))


def requests_in_transit(node: MessageNode) -> list[Request]:
    """Those that wait in the node's inbox. Safe on any thread."""
    requests = (request_of(function, args) for function, args in list(node.inbox))
    return [request for request in requests if request is not None]


def request_of(function: object, args: tuple[Any, ...]) -> Request | None:
    """The request that this entry of an inbox delivers, if it is one that does."""
    request: Request | None = args[1][3] if function is _arrive else None
    return request


def _arrive(target: Target, message: Message, reserved: Limit | None) -> None:
    request = message[3]
    try:
        if request is None or not request._outcome:
            target.admit(message, True)
    finally:
        if reserved is not None:
            reserved.arrived()
    if request is not None and request._node is target.node:
        request.start_clock()
