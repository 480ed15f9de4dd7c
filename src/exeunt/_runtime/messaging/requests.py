"""A message that someone waits on (R1), and the ways for a handler to answer it later."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Generator
from functools import partial
from threading import get_ident
from time import monotonic
from typing import TYPE_CHECKING, Any, Generic, TypeVar, final

from exeunt._runtime.base.errors import AskTimeout, Deadlock
from exeunt._runtime.base.text import seconds, show
from exeunt._runtime.current import CURRENT
from exeunt._runtime.messaging.reply import Failed, Later, Reply

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.cell import Cell
    from exeunt._runtime.lifecycle.node import Node
    from exeunt._runtime.lifecycle.ref import Target
    from exeunt._runtime.messaging.handlers import Handler
    from exeunt._runtime.scheduler import Scheduler

R = TypeVar("R")

QUEUED, BEGUN, DEFERRED = range(3)


class Request(Reply[Any]):
    """The reply to an `ask`, or to a `send`, which is answered as soon as it is admitted."""

    __slots__ = (
        "caller",
        "expires",
        "is_send",
        "name",
        "stage",
        "target",
        "timeout",
        "withdraw",
    )

    def __init__(self, target: Target, name: str, timeout: float | None, is_send: bool) -> None:
        # Reply.__init__, in line: this is the hottest constructor.
        self._node: Node = target.node
        self._outcome = []
        self._waiters = []
        self._drivers = None
        self.target = target
        self.name = name
        self.timeout = timeout
        self.is_send = is_send
        self.caller = CURRENT.get()
        self.stage = QUEUED
        self._alarm = None
        self.expires: float | None = None  # by the real clock, for a caller on another thread
        self.withdraw: Callable[[], object] | None = None  # tells its keeper that the caller left

    def __await__(self) -> Generator[Any, None, Any]:
        cell: Any = self.target
        if self._outcome:
            pass
        elif cell.fast_thread == get_ident() and cell.queued and not cell.busy:
            mailbox = cell.mailbox
            if mailbox is not None and len(mailbox) == 1:
                message = mailbox[0]
                if message[3] is self and message[0].quick:
                    scheduler: Scheduler = cell.node.scheduler
                    return scheduler.answer_now(cell, self)
        elif self._node.main_node is not self._node:
            self._linger()
        return self._wait()

    def start_clock(self) -> None:
        if self.timeout is not None and self._alarm is None and not self._outcome:
            self._alarm = self._node.alarms.after(self.timeout, self.expire)

    def put_off(self, cell: Cell, result: Later) -> None:
        """The handler has returned something that will answer later."""
        self.stage = DEFERRED
        if isinstance(result, Deferred):
            result._accept(cell, self)
        elif isinstance(result, Reply):
            self._forward(result)

    def expire(self) -> None:
        timeout = seconds(self.timeout or 0)
        if self.stage == DEFERRED:
            doing = f"has put off its reply, and {self.target.activity()}"
        else:
            doing = self.target.activity()
        error = AskTimeout(
            f"{self.target} did not {'admit' if self.is_send else 'answer'} {self.name}() in "
            f"{timeout}; it {doing}. Set {self.target.class_name}.ask_timeout or use "
            "ref.with_timeout().",
            may_have_run=self.stage != QUEUED,
        )
        if self._fail(error):
            # From another thread, the turn may have begun just now. It cannot any more.
            error.may_have_run = self.stage != QUEUED
            self.target.node.call(self._withdrawn)

    def _forward(self, inner: Reply[Any]) -> None:
        # Through the inbox, so that a long chain of forwards does not recurse.
        node = self.target.node
        waiter = partial(node.post, lambda: self._finish(inner._outcome[0]))
        self.withdraw = partial(node.post, inner._leave, waiter)
        inner._join(waiter)
        if self._outcome:
            self._withdrawn()

    def _withdrawn(self) -> None:
        withdraw, self.withdraw = self.withdraw, None
        if withdraw is not None:
            withdraw()

    def _subject(self) -> str:
        return f"{self.target}.{self.name}()"

    def _hasten(self) -> bool:
        cell: Any = self.target
        mailbox = cell.mailbox if cell.node is self._node else None
        if mailbox and not cell.busy and len(mailbox) == 1 and mailbox[0][3] is self:
            self._node.scheduler.run_now(cell)
        return True

    def _give_up(self) -> None:
        if self._fail(asyncio.CancelledError(f"{self._subject()} was given up on")):
            self.target.node.call(self._withdrawn)

    def _deadlocked(self, error: Deadlock) -> None:
        if self._fail(error):
            self.target.node.call(self._withdrawn)

    def _source(self) -> Cell | None:
        return self.target.resolve()

    def _blocker(self, waiter: Cell) -> Cell | None:
        return None if self.stage == DEFERRED else self.target.resolve()

    def _look_from_afar(self) -> float:
        again = super()._look_from_afar()
        if self.expires is None:
            return again
        left = self.expires - monotonic()
        if left <= 0 and not self._outcome:
            self.expire()
        return max(0, min(left, again))


@final
class Deferred(Later, Generic[R]):
    """An answer to be given later, from `ctx.defer()`. Return it from a handler.

    It may be returned to several callers, and then answers them all.
    """

    __slots__ = ("_callbacks", "_cell", "_left", "_origin", "_outcome", "_prepare", "_requests")

    def __init__(self, cell: Cell, prepare: Callable[[Callable[[], object]], Handler]) -> None:
        self._cell = cell
        self._prepare = prepare
        self._origin = cell.request  # who will be waiting, once the handler has returned this
        self._requests: dict[Request, Cell] = {}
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

    def _accept(self, cell: Cell, request: Request) -> None:
        self._origin = None
        self._left = False
        self._requests[request] = cell
        cell.add_pending(request)
        request.withdraw = partial(self._withdraw, request, cell)
        if self._outcome:
            self._deliver()
        elif request._outcome:
            request._withdrawn()

    def _forget(self, request: Request, cell: Cell) -> None:
        request.withdraw = None
        self._requests.pop(request, None)
        if (pending := cell.pending) is not None:
            pending.pop(request, None)

    def _withdraw(self, request: Request, cell: Cell) -> None:
        self._forget(request, cell)
        if not self._requests and not self._outcome:
            self._left = True
            self._run_callbacks()

    def _run_callbacks(self) -> None:
        callbacks, self._callbacks = self._callbacks, []
        for handler in callbacks:
            self._cell.enqueue((handler, (), None, None))
