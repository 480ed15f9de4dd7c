"""A message that someone waits on (R1), and the ways for a handler to answer it later."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import Lock, get_ident
from time import monotonic
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar, final

from exeunt._rules.lifecycle import PUBLISHED
from exeunt._runtime.base.errors import AskTimeout, Deadlock
from exeunt._runtime.base.interrupts import calls_actor_code
from exeunt._runtime.base.text import seconds, show
from exeunt._runtime.kernel import DEFERRED, QUEUED, BaseCell, BaseRequest, Failed, Handler, Later
from exeunt._runtime.messaging.reply import MOMENT, Forwarding, Observer, Reply

if TYPE_CHECKING:
    from exeunt._runtime.messaging.delivery import Target
    from exeunt._runtime.messaging.node import MessageNode

R = TypeVar("R")

_SKIPS_AFTER_A_SLOW_ANSWER = 100


class Request(BaseRequest, Reply[Any]):
    """Adds the deadline, and what follows when the caller gives up."""

    __slots__ = ()

    _node: MessageNode
    target: Target

    is_stream: ClassVar[bool] = False

    def start_clock(self) -> None:
        if self.timeout is not None and self._alarm is None and not self._outcome:
            self._alarm = self._node.alarms.after(self.timeout, self.expire)

    def expire(self) -> None:
        self.time_out(f"{'admit' if self.is_send else 'answer'} {self.name}()", self.timeout)

    def time_out(self, what: str, timeout: float | None) -> None:
        cell: Any = self.target.resolve()
        if self.stage == DEFERRED and not (cell and cell.running_calls()[self.name]):
            done = "closed that stream for its exit" if self.is_stream else "put off its reply"
            doing = f"has {done}, and {self.target.activity()}"
        else:
            doing = self.target.activity()
        remedy = f"Set {self.target.class_name}.ask_timeout or use ref.with_timeout()."
        if self.stage == QUEUED and cell is not None and cell.cause is not None:
            remedy = f"It is on its way out, and will take no more messages: {cell.cause}"
        error = AskTimeout(
            f"{self.target} did not {what} in {seconds(timeout or 0)}; it {doing}. {remedy}",
            may_have_run=self.stage != QUEUED,
        )
        if self._fail(error):
            # From another thread, the turn may have begun just now. It cannot any more.
            error.may_have_run = self.stage != QUEUED
            self.target.node.call(self._withdrawn)

    def tie_to_caller(self) -> None:
        """Give it up when the actor that sent it ends. Safe on any thread."""
        if self.caller is not None:
            _Tie(self, self.caller)
        for waiter in list(self._waiters):
            if type(waiter) is Forwarding:
                waiter.request.tie_to_first_caller()

    def _accept(self, cell: Any, request: Any) -> None:
        super()._accept(cell, request)
        if any(type(waiter) is _Tie for waiter in list(self._waiters)):
            request.tie_to_first_caller()

    def holds(self, key: tuple[str, int] | None) -> None:
        """Its call holds the turn of the actor with that key, or no longer does."""

    def tie_to_first_caller(self) -> None:
        """It has been forwarded to a call that is tied, so its own caller's end counts too."""
        self.tie_to_caller()

    def _caller_ended(self, caller: BaseCell) -> None:
        self._leave(None)  # unless someone else waits for it, as when it has been forwarded

    def _sent(self) -> Request:
        """The request that is in a mailbox, or has been."""
        return self

    def _may_be_held_up(self) -> bool:
        return bool(self._node.readers)

    def _watch_streams(self, waiter: object) -> None:
        sent = self._sent()
        for stream in list(self._node.readers.get(waiter, ())):
            if stream is not sent and stream._source() is sent._source():
                stream.watch_for_deadlock(sent, self)

    def _withdrawn(self) -> None:
        withdraw, self.withdraw = self.withdraw, None
        if withdraw is not None:
            withdraw()

    def _subject(self) -> str:
        return f"{self.target}.{self.name}()"

    @calls_actor_code
    def _try_now(self) -> bool:
        cell: Any = self.target
        if isinstance(cell, BaseCell) and not cell.busy and cell.node is self._node:
            message = cell.next_message()
            if message is not None and message[3] is self:
                cell.step_now(self)
        return True

    def _wait_briefly(self) -> None:
        """Block the main node's loop for up to 0.5 ms, which is faster than a wake-up.

        After a thread has been slower than that, the next hundred requests to it do not try.
        """
        node = self._node
        if node.main_node.thread != get_ident():
            return
        if node.slow_answers:
            node.slow_answers -= 1
        elif node.main_node.has_time():
            answered = Lock()
            answered.acquire()
            self._waiters.append(waiter := answered.release)
            if not self._outcome and not answered.acquire(True, MOMENT):
                node.slow_answers = _SKIPS_AFTER_A_SLOW_ANSWER
                with suppress(ValueError):
                    self._waiters.remove(waiter)

    def _give_up(self) -> None:
        if self._fail(asyncio.CancelledError(f"{self._subject()} was given up on")):
            self.target.node.call(self._withdrawn)

    def _deadlocked(self, error: Deadlock) -> None:
        if self._fail(error):
            self.target.node.call(self._withdrawn)

    def _source(self) -> BaseCell | None:
        return self.target.resolve()

    def _blocker(self, waiter: BaseCell) -> BaseCell | None:
        if self.stage == DEFERRED or (self.is_send and self.withdraw is None):
            return None  # such a `send` is only on its way, and waits for no room
        cell = self.target.resolve()
        return None if cell is None or self in (cell.pending or ()) else cell

    def _poll(self) -> float:
        again = super()._poll()
        if self.expires is None:
            return again
        left = self.expires - monotonic()
        if left <= 0 and not self._outcome:
            self.expire()
        return max(0, min(left, again))


class _Tie(Observer):
    """Watches a request's caller for as long as the request is open."""

    __slots__ = ("_caller", "_request")

    def __init__(self, request: Request, caller: Any) -> None:
        self._request = request
        self._caller = caller
        caller.watch(self._changed)
        request._join(self)
        self._changed()

    def __call__(self) -> None:
        self._caller.unwatch(self._changed)

    def _changed(self) -> None:
        if self._caller.life.phase >= PUBLISHED and self._request.caller is self._caller:
            self._request._caller_ended(self._caller)


@final
class Deferred(Later, Generic[R]):
    """An answer to be given later, from `ctx.defer()`. Return it from a handler.

    It may be returned to several callers, and then answers them all.
    """

    __slots__ = ("_callbacks", "_cell", "_left", "_origin", "_outcome", "_prepare", "_requests")

    def __init__(self, cell: BaseCell, prepare: Callable[[Callable[[], object]], Handler]) -> None:
        self._cell = cell
        self._prepare = prepare
        self._origin = cell.request  # who will be waiting, once the handler has returned this
        self._requests: dict[Request, BaseCell] = {}
        self._outcome: list[object] = []
        self._callbacks: list[Handler] = []
        self._left = False

    def reply(self, value: R) -> bool:
        """Answer. Returns `False` if no caller is waiting, or it was answered before."""
        return self._settle(value)

    def fail(self, error: Exception) -> bool:
        """Raise `error` in the caller. The actor lives on. Returns as `reply` does."""
        if not isinstance(error, Exception):
            raise TypeError(f"{show(error)} is not an exception. Write fail(ValueError(...)).")
        return self._settle(Failed(error))

    def on_abandon(self, callback: Callable[[], object]) -> None:
        """Run `callback` as a turn if the caller times out or is cancelled first."""
        self._callbacks.append(self._prepare(callback))
        if self._left and not self._outcome:
            self._cell.node.call(self._run_callbacks)

    def _settle(self, outcome: object) -> bool:
        if self._outcome:
            return False
        self._outcome.append(outcome)
        self._callbacks.clear()
        origin, self._origin = self._origin, None
        return self._deliver() or (origin is not None and not origin._outcome)

    def _deliver(self) -> bool:
        delivered = False
        for request, cell in list(self._requests.items()):
            if not cell.dead:  # or else it is to fail, though perhaps only at publication
                delivered |= request._finish(self._outcome[0])
                self._forget(request, cell)
        return delivered

    def _accept(self, cell: BaseCell, request: Request) -> None:
        self._origin = None
        self._left = False
        self._requests[request] = cell
        cell.add_pending(request)
        request.withdraw = partial(self._withdraw, request, cell)
        if self._outcome:
            self._deliver()
        elif request._outcome:
            request._withdrawn()

    def _forget(self, request: Request, cell: BaseCell) -> None:
        request.withdraw = None
        self._requests.pop(request, None)
        if (pending := cell.pending) is not None:
            pending.pop(request, None)

    def _withdraw(self, request: Request, cell: BaseCell) -> None:
        self._forget(request, cell)
        if not self._requests and not self._outcome:
            self._left = True
            self._run_callbacks()

    def _run_callbacks(self) -> None:
        callbacks, self._callbacks = self._callbacks, []
        for handler in callbacks:
            self._cell.enqueue((handler, (), None, None))
