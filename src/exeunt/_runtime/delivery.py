"""A message's way to its target when a bare append won't do, and the end of one that is lost."""

from __future__ import annotations

from threading import get_ident
from time import monotonic
from typing import TYPE_CHECKING, Literal

from exeunt._rules.reasons import ExitReason
from exeunt._runtime.errors import ActorStopped

if TYPE_CHECKING:
    from exeunt._runtime.causes import Cause
    from exeunt._runtime.handlers import Message
    from exeunt._runtime.mailbox import BoundedMailbox
    from exeunt._runtime.ref import Target
    from exeunt._runtime.requests import Request

Why = Literal["dead", "full", "dropped"]


def deliver(target: Target, message: Message) -> bool:
    """Offer `message` to `target`, from any thread. Returns what `tell` does."""
    node = target.node
    handler, args, kwargs, request = message
    if node.propagate:
        message = (handler.carrying(node.propagate), args, kwargs, request)
    if node.thread == get_ident():
        return _arrive(target, message, None, False)

    if request is not None and request.timeout is not None:
        request.expires = monotonic() + request.timeout
    is_open, limit = target.is_open(), target.limit()
    # Room is reserved from here, so that a tell that returned True is never refused on arrival.
    has_room = limit is None or limit.reserve(for_request=request is not None)
    if request is None and not (is_open and has_room):
        if limit is not None and has_room:
            limit.arrived()
        node.post(target.discard, message, "full" if is_open else "dead")
        return False
    node.post(_arrive, target, message, limit, True)
    return True


def fail(request: Request, reason: ExitReason, story: Cause | None) -> None:
    """Answer a request whose actor has ended."""
    verb = "admit" if request.is_send else "answer"
    error = ActorStopped(
        f"{request.target} will not {verb} {request.name}(): {story}",
        reason=reason,
        may_have_run=bool(request.stage),
    )
    request.withdraw = None
    request._fail(error._because(story))


def _arrive(
    target: Target, message: Message, reserved: BoundedMailbox | None, promised: bool
) -> bool:
    request = message[3]
    try:
        if request is not None and request._outcome:
            return False
        admitted = target.admit(message, promised)
    finally:
        if reserved is not None:
            reserved.arrived()
    if request is not None:
        request.start_clock()
    return admitted
