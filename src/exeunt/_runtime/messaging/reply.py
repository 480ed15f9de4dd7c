"""An answer that is on its way, for any loop or thread to wait on."""

from __future__ import annotations

import asyncio
from asyncio import Future
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from functools import partial
from threading import Lock, get_ident
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from exeunt._runtime.base.errors import ActorStuck, Deadlock
from exeunt._runtime.base.interrupts import calls_actor_code, waits_for_actor_code
from exeunt._runtime.base.text import thread_stack
from exeunt._runtime.kernel import CURRENT, BaseCell, BaseReply, Failed, Runner
from exeunt._text import printable

if TYPE_CHECKING:
    from exeunt._runtime.messaging.node import MessageNode

R_co = TypeVar("R_co", covariant=True)

# A bare future belongs to the node's own loop.
Waiter: TypeAlias = "Future[None] | Callable[[], object]"

# How often a waiter on another thread looks whether the node's thread is still able to answer.
POLL_EVERY = 0.2

# How long a thread is given to answer before anything is done about waiting longer.
MOMENT = 0.0005


class Observer:
    """Hears of an answer as a waiter does, but does not keep a request from being given up."""

    __slots__ = ()

    def __call__(self) -> None:
        raise NotImplementedError


class Forwarding:
    """Passes an answer on to `request`, through the inbox so that a long chain does not recurse."""

    __slots__ = ("_node", "_reply", "request")

    def __init__(self, reply: BaseReply, node: MessageNode, request: Any) -> None:
        self._reply = reply
        self._node = node
        self.request = request

    def __call__(self) -> None:
        self._node.post(self.request._finish, self._reply._outcome[0])


class Reply(BaseReply, Coroutine[Any, Any, R_co]):
    """The answer to something that has already begun.

    Await it from any event loop, block on `result()` from a thread, or ignore it. Giving up on it
    cancels nothing that has begun, unless the handler is `@cancellable`.
    """

    __slots__ = ()

    _node: MessageNode

    def result(self) -> R_co:
        """Block until the answer is there. On the loop that must produce it, raise `Deadlock`."""
        self._look()
        if not self._outcome:
            if self._node.thread == get_ident():
                raise Deadlock(
                    f"result() would block the event loop that must produce {self._subject()}. "
                    "Await the reply, or return it from a plain handler."
                )
            self._block()
        outcome = self._outcome[0]
        if type(outcome) is Failed:
            raise outcome.error
        return outcome  # type: ignore[no-any-return]

    def send(self, value: Any, /) -> Any:
        """Part of the coroutine protocol, by which a task can run a reply."""
        return self._drive(None)

    def throw(
        self,
        error: BaseException | type[BaseException],
        value: object = None,
        traceback: TracebackType | None = None,
        /,
    ) -> Any:
        """Part of the coroutine protocol."""
        return self._drive(error() if isinstance(error, type) else error)

    def close(self) -> None:
        """Give up on the answer."""
        self._leave(None)

    def __repr__(self) -> str:
        return f"<Reply: {self._subject()}, {'done' if self._outcome else 'pending'}>"

    # What the kinds of reply fill in.

    def _subject(self) -> str:
        return "the answer"

    def _look(self) -> None:
        """Finish now if the answer can simply be read. Safe on any thread."""

    def _try_now(self) -> bool:
        """A waiter on the node's thread is about to suspend, so try to get the answer now.

        Returns whether a waiter that then has it may go on without yielding to the loop.
        """
        return True

    def _wait_briefly(self) -> None:
        """A waiter on another thread is about to suspend."""

    def _on_wait(self) -> None:
        """Someone has begun to wait. Safe on any thread."""

    def _watch_streams(self, waiter: object) -> None:
        """A task, or the thread with that id, is about to wait, and may have streams open."""

    def _give_up(self) -> None:
        """The last waiter has left without the answer. Safe on any thread."""

    def _declined(self, *, waited: bool) -> None:
        """Someone will not take the answer, though it may be there. Safe on any thread."""

    def _deadlocked(self, error: Deadlock) -> None:
        """A waiter is about to get `error` instead of the answer."""

    def _source(self) -> BaseCell | None:
        """The actor that the answer must come from."""
        return None

    def _blocker(self, waiter: BaseCell) -> BaseCell | None:
        """The actor whose running turn must end before there can be an answer."""
        return None

    def _needs_exit_of(self, cell: BaseCell) -> bool:
        """Whether there can be no answer before that actor has ended."""
        return False

    def _poll(self) -> float:
        """Fail if the node's thread is too blocked to do so. Returns when to look again."""
        cell = self._source()
        if self._node.blocked or (cell is not None and self._node.is_blocked(cell)):
            stack = printable(thread_stack(self._node.thread))
            message = f"Gave up on {self._subject()}: its thread is blocked at\n{stack}"
            self._fail(ActorStuck(message))
        return POLL_EVERY

    def _accept(self, cell: Any, request: Any) -> None:
        waiter = Forwarding(self, cell.node, request)
        request.withdraw = partial(cell.node.post, self._leave, waiter)
        self._join(waiter)
        if request._outcome:
            request._withdrawn()

    def _wake_cross_thread(self, waiter: Future[None]) -> None:
        _wake(waiter, self._node.thread, self._node)

    # Waiting.

    def _join(self, waiter: Callable[[], object]) -> None:
        """Call `waiter` once there is an answer, on the thread that finds that out."""
        self._waiters.append(waiter)
        if self._outcome:
            self._notify()
        else:
            self._on_wait()

    def _leave(self, waiter: Waiter | None) -> None:
        if self._node.forked:
            return
        if not self._outcome:
            with suppress(ValueError):
                self._waiters.remove(waiter)
            if all(isinstance(other, Observer) for other in list(self._waiters)):
                self._give_up()
        self._declined(waited=waiter is not None)

    @waits_for_actor_code
    def _block(self) -> None:
        self._node.check_not_forked()
        answered = Lock()
        answered.acquire()
        waiter = answered.release
        try:
            self._join(waiter)
            if self._node.readers:
                self._watch_streams(get_ident())
            patience = MOMENT
            while not answered.acquire(True, patience):
                patience = self._poll()
        except BaseException:
            self._leave(waiter)
            raise

    def _wait(self) -> Generator[Any, None, R_co]:
        """`__await__`. The inspector finds out what a coroutine waits for from this frame."""
        outcomes, node = self._outcome, self._node
        is_here = node.thread == get_ident()
        cell = CURRENT.get()
        if not is_here:
            future, waiter = self._prepare_cross_thread(cell)
            go_on = True
        else:
            # A loop over replies that are all ready would otherwise keep the event loop for good.
            go_on = node.has_time() if outcomes else self._try_now()
            future = waiter = None if outcomes else Future(loop=node.loop)
        if future is not None:
            runner = self._enter_turn_wait(cell) if cell is not None else None
            try:
                self._waiters.append(waiter)
                self._on_wait()
                if node.readers:
                    self._watch_streams(asyncio.current_task(future.get_loop()))
                if not is_here:
                    self._keep_polling(future)
                if outcomes:
                    self._notify()
                if not future.done():
                    future._asyncio_future_blocking = True  # what awaiting it would do
                    yield future
            except BaseException:
                self._leave(waiter)
                raise
            finally:
                if runner is not None:
                    runner.wait_on(None)
        elif not go_on or type(outcomes[0]) is Failed or _is_being_cancelled(cell):
            try:
                yield
            except BaseException:
                self._declined(waited=True)
                raise
        outcome = outcomes[0]
        if type(outcome) is Failed:
            raise outcome.error
        return outcome  # type: ignore[no-any-return]

    __await__ = _wait

    def _prepare_cross_thread(self, cell: BaseCell | None) -> tuple[Future[None] | None, Any]:
        """For a waiter on another thread: a future to suspend on, if it must, and what wakes it."""
        if not self._outcome:
            self._node.check_not_forked()
            self._wait_briefly()
        # An answer from another node must not overtake what that node had sent before it (S7).
        home = _home(cell, self._node)
        if self._outcome and (home is None or not home.inbox):
            return None, None
        future: Future[None] = Future(loop=asyncio.get_running_loop())
        return future, partial(_wake, future, get_ident(), home)

    def _enter_turn_wait(self, cell: Any) -> Runner | None:
        """If the waiter is the actor's turn, note what it waits for, or raise `Deadlock` (R2)."""
        runner: Runner | None = cell.runner
        if runner is None or runner.task is not asyncio.current_task():
            if self._needs_exit_of(cell) and cell.is_in_call():
                raise Deadlock(
                    f"A @concurrent call of {cell} awaits {self._subject()}, which waits for that "
                    "call. Use ctx.stop(), and return."
                )
            return None
        if cycle := _find_cycle(cell, self):
            error = Deadlock(cycle)
            self._deadlocked(error)
            raise error
        runner.wait_on(self)
        return runner

    def _keep_polling(self, future: Future[None]) -> None:
        if not future.done():
            future.get_loop().call_later(self._poll(), self._keep_polling, future)

    @calls_actor_code  # by way of the kernel, which may run the turn on the spot
    def _drive(self, error: BaseException | None) -> Any:
        """Step `__await__` for the running task. Unlike a coroutine, a reply may have several."""
        if self._drivers is None:
            self._drivers = {}
        try:
            task = asyncio.current_task()
        except RuntimeError:
            task = None
        steps = self._drivers.pop(task, None)
        if steps is None and error is not None:
            self._leave(None)
            raise error
        steps = steps or self.__await__()
        awaited = steps.send(None) if error is None else steps.throw(error)
        self._drivers[task] = steps
        return awaited


def _is_being_cancelled(cell: BaseCell | None) -> bool:
    """If so the waiter must yield, even with its answer, or the cancellation would land later."""
    if cell is not None and cell.life.force:
        return True
    try:
        task = asyncio.current_task()
    except RuntimeError:  # no loop is running
        return False
    return task is not None and task.cancelling() > 0


def _home(cell: Any, other: MessageNode) -> MessageNode | None:
    """The node whose thread this is."""
    node: MessageNode = other.main_node if cell is None else cell.node
    return node if node.thread == get_ident() else None


def _wake(future: Future[None], thread: int, home: MessageNode | None) -> None:
    if home is not None:
        home.post(_wake, future, thread, None)  # a closed node runs this on any thread
    elif thread == get_ident():
        _resolve(future)
    else:
        with suppress(RuntimeError):  # the waiter's loop has closed
            future.get_loop().call_soon_threadsafe(_resolve, future)


def _resolve(future: Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def _find_cycle(waiter: BaseCell, reply: Reply[Any] | None) -> str | None:
    """Follow the turns that wait on each other, and describe them if they lead back here (R2)."""
    waits: dict[BaseCell, Reply[Any]] = {}
    cell: BaseCell | None = waiter
    while cell is not None and cell not in waits:
        if reply is None or reply._outcome or cell.life.force or cell.node.thread != get_ident():
            return None
        waits[cell] = reply
        cell = reply._blocker(waiter)
        reply = cell.runner.waiting_on if cell is not None and cell.runner else None
    if cell is not waiter:
        return None
    steps = (f"{c} in {c.turn and c.turn.name}() awaits {r._subject()}" for c, r in waits.items())
    return (
        f"{', and '.join(steps)}. An actor runs one turn at a time, so this can never end. "
        "Use tell(), ctx.start_job() or ctx.defer() instead of awaiting."
    )
