"""What the runtime reports (O1), and the delivery of it to subscribers."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from exeunt._rules.reasons import ExitReason
from exeunt._runtime.base.causes import log
from exeunt._runtime.lifecycle.ref import Ref

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.node import Node


class Event:
    """The base of all events."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class ActorStarted(Event):
    """The actor's `on_start` has returned."""

    ref: Ref[Any]


@dataclass(frozen=True, slots=True)
class ActorExited(Event):
    """The actor's exit was published. There is one for each actor, even if it never started."""

    ref: Ref[Any]
    reason: ExitReason


@dataclass(frozen=True, slots=True)
class ChildRestarted(Event):
    """`supervisor` has started `ref` in place of a child that ended for `reason`."""

    ref: Ref[Any]
    supervisor: Ref[Any]
    id: Hashable
    restarts: int
    reason: ExitReason


@dataclass(frozen=True, slots=True)
class DeadLetter(Event):
    """A message will never be handled. Its arguments are here, but not in the event's `repr`.

    `ref` is `None` if it went to an address that no actor had. `why` is `"dead"` if it came too
    late, `"full"` if the mailbox refused or evicted it, and `"dropped"` if it was left at an exit.
    """

    ref: Ref[Any] | None
    name: str | None
    method: str
    why: Literal["dead", "full", "dropped"]
    args: tuple[Any, ...] = field(repr=False)
    kwargs: Mapping[str, Any] = field(repr=False)


@dataclass(frozen=True, slots=True)
class Stuck(Event):
    """The actor's code, `what`, has outlasted its cancellation or release. It is at `stack`."""

    ref: Ref[Any]
    what: str
    stack: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class LoopBlocked(Event):
    """The actor's `turn` kept the event loop to itself for `seconds`.

    Under `System(inspect=True)` it is made, and logged, while that goes on, and has the `line`.
    """

    ref: Ref[Any]
    turn: str
    seconds: float
    line: str | None = None


class _Subscription:
    __slots__ = ("callback",)

    def __init__(self, callback: Callable[[Event], object]) -> None:
        self.callback = callback


class Subscribers:
    """Calls each subscriber, in order and a moment later, with what happened while it listened."""

    __slots__ = ("_queue", "active", "on_wanted", "wanted")

    def __init__(self) -> None:
        self.active: dict[_Subscription, None] = {}
        self._queue: deque[tuple[Event, tuple[_Subscription, ...]]] = deque()
        # Until someone has subscribed, workers need not send their dead letters.
        self.wanted = False
        self.on_wanted: dict[Callable[[], object], None] = {}

    def want(self) -> None:
        if not self.wanted:
            self.wanted = True
            for callback in list(self.on_wanted):
                callback()

    def subscribe(self, callback: Callable[[Event], object]) -> Callable[[], None]:
        if not callable(callback) or inspect.iscoroutinefunction(callback):
            raise TypeError(
                f"{callback!r} cannot subscribe. Give a plain function; for work that must await, "
                "let it tell an actor."
            )
        subscription = _Subscription(callback)
        self.active[subscription] = None
        self.want()
        return lambda: self.active.pop(subscription, None)

    def emit(self, node: Node, event: Event) -> None:
        self._queue.append((event, tuple(self.active)))
        if len(self._queue) == 1:
            node.post(self.flush, node)

    def flush(self, node: Node) -> None:
        queue = self._queue
        for _ in range(len(queue)):
            # It stays queued meanwhile, so that an event from a subscriber posts no second flush.
            event, subscriptions = queue[0]
            for subscription in subscriptions:
                if subscription in self.active:
                    try:
                        subscription.callback(event)
                    except BaseException:
                        log.exception("A subscriber failed on %s", type(event).__name__)
            queue.popleft()
        if queue:
            node.post(self.flush, node)
