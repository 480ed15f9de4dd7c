# cython: language_level=3, annotation_typing=False, binding=False, auto_pickle=False
# cython: embedsignature=True, embedsignature.format=clinic
"""The hot path: queueing a message, running a turn, and answering a request.

This is the only module that is compiled. Cython builds it from this source, with the C types in
`kernel.pxd`, and it behaves the same either way. It knows nothing of links, names or exits. The
layers above subclass the `Base` classes and fill in their hooks, and a local ask that succeeds
calls none of those. docs/architecture.md follows one ask through it.

Invariants:

- Only this module assigns to the fields of `BaseCell`, `BaseNode` and `Runner`, and only on the
  node's thread. Any thread may read them, and may call `BaseNode.post`.
- An actor runs one turn at a time. `cell.busy` is true from the start of a step until no turn is
  running or suspended, and no step begins meanwhile.
- No work is forgotten. A cell that has something to do is either busy, and looks for more when
  its turn ends, or `queued` in the ready queue, for which `BaseNode._run` is then scheduled.
- Sending never runs the receiver. Only awaiting a reply may, on the waiter's stack.
- A turn runs in its actor's own `contextvars.Context`, and an async turn as its actor's own task.

Functions that stand outside a class are C functions when compiled. A subclass cannot override
them, and nor should it override a method that is not listed as a hook.
"""

from __future__ import annotations

import asyncio
import inspect
import sys
from asyncio import CancelledError, Future
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterable
from contextvars import Context, ContextVar, Token
from types import CoroutineType, FunctionType
from typing import Any, Protocol, TypeAlias

from exeunt._rules.lifecycle import NEW, RELEASING, RUNNING, SETTLED, Life
from exeunt._runtime.base.alarms import Alarm, Alarms
from exeunt._runtime.base.interrupts import calls_actor_code
from exeunt._runtime.base.parking import (
    CAN_SWAP_TASKS,
    CURRENT_TASKS,
    SWAP_CURRENT_TASK,
    Parking,
    stay_parked,
)
from exeunt._runtime.base.primitives import *  # a star, so that kernel.pxd can replace them

# A message is (handler, args, kwargs or None, request or None). A tuple is the cheapest to make.
Message: TypeAlias = "tuple[Handler, tuple[Any, ...], dict[str, Any] | None, Any]"

# The cell of the actor whose code is running. Its jobs and threads inherit the value.
CURRENT: ContextVar[Any] = ContextVar("exeunt.current", default=None)

# How far a request has come. From BEGUN on, its handler may have run.
QUEUED, BEGUN, DEFERRED = range(3)
NO_THREAD = -1
RAISES = "_exeunt_raises"
# From `BaseCell.advance`: the next thing to do must be done by the actor's task itself.
NEEDS_TASK: Any = ()

# Seconds for which turns may keep the thread before the rest of the event loop gets it. This is by
# the real clock, whatever the loop's says.
SLICE = 0.002
_BATCH = 128  # turns, after which an actor goes to the back of the ready queue
_MOST_NESTED = 8  # async turns on one stack; the next one goes through the ready queue
_MOST_FRAMES = 150  # of the recursion limit that such a turn's waiters may have used
_REST_ITERATIONS = 2  # a timer's callback, and then the task that it wakes, each need one

# Results that need no closer look, being neither coroutines nor promises of a later answer.
_DATA = frozenset({type(None), bool, int, float, str, bytes, tuple, list, dict})
_UNCANCEL_WITHDRAWS = sys.version_info >= (3, 13)


# Messages.


class Handler:
    """How to run one kind of turn.

    The turn calls `invoke`, or without one the actor's method `name`. An *ordinary* message comes
    from `tell`, `ask`, `send` or `stream`. The rest are the runtime's own, which take no room in a
    bounded mailbox, and never become dead letters.
    """

    __slots__ = (
        "_tokens",
        "carried",
        "carries",
        "invoke",
        "is_async",
        "is_ordinary",
        "mode",
        "name",
        "raises",
    )

    def __init__(
        self,
        name: str,
        invoke: Callable[..., object] | None = None,
        is_async: bool = False,
        raises: tuple[type[Exception], ...] = (),
        carried: Iterable[tuple[ContextVar[Any], object]] = (),
        mode: Any = None,
        is_ordinary: bool = False,
    ) -> None:
        self.name = name
        self.invoke = invoke
        self.is_ordinary = is_ordinary or invoke is None
        self.mode = mode  # for `invoke` to read: whether it streams, overlaps or can be cancelled
        # If true, the turn waits for the actor's task to be ready before it counts as begun.
        # Any other handler that returns a coroutine is an async turn too.
        self.is_async = is_async
        self.raises = raises
        self.carried = carried  # the sender's context variables, set for the length of the turn
        self.carries = bool(carried)
        self._tokens: list[Token[Any]] | None = None

    @staticmethod
    def like(method: object, name: str, invoke: Callable[..., object] | None) -> Handler:
        is_async = inspect.iscoroutinefunction(method)
        return Handler(name, invoke, is_async, getattr(method, RAISES, ()))

    def carrying(self, variables: Iterable[ContextVar[Any]]) -> Handler:
        """A copy for one message, which takes the sender's values of `variables` along."""
        missing = object()
        pairs = [(variable, variable.get(missing)) for variable in variables]
        return self.with_values([pair for pair in pairs if pair[1] is not missing])

    def repeating(self, variables: Iterable[ContextVar[Any]]) -> Handler:
        """`carrying`, for one of an endless series of turns. A tracer treats those differently."""
        return self.carrying([getattr(v, "for_repeats", v) for v in variables])

    def with_values(self, carried: Iterable[tuple[ContextVar[Any], object]]) -> Handler:
        if not carried:
            return self
        return Handler(
            self.name, self.invoke, self.is_async, self.raises, carried, self.mode, self.is_ordinary
        )

    def set_carried(self) -> None:
        self._tokens = [variable.set(value) for variable, value in self.carried]

    def reset_carried(self) -> None:
        tokens, self._tokens = self._tokens, None
        for token in tokens or ():
            token.var.reset(token)


class BaseRecipient:
    """The fast path of `tell` and `ask`: a plain append, on the actor's own thread."""

    __slots__ = ("_target", "_timeout")

    def __init__(self, target: Any, timeout: float | None) -> None:
        self._target = target  # a cell, or None for an address that has yet to find one
        self._timeout = timeout

    def tell(self, method: Any, /, *args: Any, **kwargs: Any) -> bool:
        """Queue a message. Returns `False`, with a `DeadLetter`, if the actor is dead or full."""
        cell = self._target
        if cell is None or cell.fast_thread != thread_id():
            return self._tell(method, args, kwargs)
        try:
            handler = cell.handlers[method.__name__]
        except (KeyError, AttributeError):
            handler = cell.find(method)
        _push(cell, (handler, args, kwargs or None, None))
        return True

    def ask(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Queue a request, waiting for room if need be.

        The reply is the handler's result, or an error that it declares with `@raises`. It may
        instead fail with `ActorStopped`, `AskTimeout` or `Deadlock`.
        """
        cell = self._target
        if cell is None or cell.fast_thread != thread_id():
            return self._request(method, args, kwargs, False)
        try:
            handler = cell.handlers[method.__name__]
        except (KeyError, AttributeError):
            handler = cell.find(method)
        node = cell.node
        request = allocate(node.request_class)
        _fill_request(request, node, cell, cell, handler.name, self._timeout)
        _push(cell, (handler, args, kwargs or None, request))
        if cell.queued:
            node.unclocked.append(request)
        else:
            request.start_clock()
        return request

    # Hooks: the same two, from any thread and to any target.

    def _tell(self, method: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        raise NotImplementedError

    def _request(
        self, method: object, args: tuple[Any, ...], kwargs: dict[str, Any], is_send: bool
    ) -> Any:
        raise NotImplementedError


# Replies.


class Later:
    """A handler's result that stands for an answer still to come."""

    __slots__ = ()

    _holds_turn = False  # if true, returning it from a plain handler is awaiting it

    def _accept(self, cell: Any, request: Any) -> None:
        """Hook: a turn of `cell` has returned this, so it must see to the answer to `request`."""
        raise NotImplementedError


class Failed:
    """An outcome that is raised, not returned."""

    __slots__ = ("error",)

    def __init__(self, error: BaseException) -> None:
        if isinstance(error, StopIteration):
            # Raised from a coroutine, it would read as a result.
            cause, error = error, RuntimeError("The handler raised StopIteration")
            error.__cause__ = cause
        self.error = error


class BaseReply(Later):
    """One outcome, and those who wait for it. Any thread may answer, and any may wait."""

    __slots__ = ("_alarm", "_drivers", "_node", "_outcome", "_waiters")

    def __init__(self, node: Any) -> None:
        self._node = node
        # Any thread may append, and the first entry counts: one answer, without a lock (R1).
        self._outcome: list[Any] = []
        # Each is a future of the node's own loop, or a function to call.
        self._waiters: list[Any] = []
        self._alarm: Alarm | None = None  # its deadline, which is cancelled by the answer
        self._drivers: dict[object, Any] | None = None  # for tasks that run it as their coroutine

    def _finish(self, outcome: object) -> bool:
        """Answer, unless that has been done. Returns whether this was the answer."""
        return _answer(self, outcome)

    def _fail(self, error: BaseException) -> bool:
        return _answer(self, Failed(error))

    def _notify(self) -> None:
        """Wake the waiters of a reply that has its answer."""
        _wake_waiters(self)

    # Hooks.

    def _wait(self) -> Generator[Any, None, Any]:
        """`__await__`, for an answer that cannot be had on the spot."""
        raise NotImplementedError

    def _leave(self, waiter: Any) -> None:
        """A waiter has been cancelled."""
        raise NotImplementedError

    def _wake_cross_thread(self, waiter: Future[None]) -> None:
        """The answer has come on another thread than the node's."""
        raise NotImplementedError


class BaseRequest(BaseReply):
    """The reply to an `ask`, or to a `send`, which is answered as soon as it is admitted.

    Whoever has the request on its way keeps `target`, `stage` and `withdraw` up to date.
    """

    __slots__ = (
        "_fast_target",
        "caller",
        "expires",
        "is_send",
        "name",
        "stage",
        "target",
        "timeout",
        "withdraw",
    )

    _fast_target: BaseCell | None  # its target, if it took the fast path
    target: Any
    name: str
    timeout: float | None
    is_send: bool
    caller: Any  # the cell of the actor that sent it, if one did
    stage: int
    expires: float | None  # its deadline by the real clock, for a caller on another thread
    withdraw: Callable[[], object] | None  # tells whoever has it that the caller has left

    def __init__(self, target: Any, name: str, timeout: float | None, is_send: bool) -> None:
        _fill_request(self, target.node, target, None, name, timeout)
        self.is_send = is_send

    def __await__(self) -> Generator[Any, None, Any]:
        if _answer_now(self):
            return self._outcome[0]
        if self.stage != BEGUN or self._outcome or not _is_plain_wait(self):
            return (yield from self._wait())
        future: Future[None] = Future(loop=self._node.loop)
        future._asyncio_future_blocking = True  # what awaiting it would do
        self._waiters.append(future)
        if self._outcome:  # from another thread, just now
            _wake_waiters(self)
        try:
            yield future
        except BaseException:
            self._leave(future)
            raise
        outcome = self._outcome[0]
        if type(outcome) is Failed:
            raise outcome.error
        return outcome

    def start_clock(self) -> None:
        """Hook: set the alarm for its timeout."""
        raise NotImplementedError

    def _may_be_held_up(self) -> bool:
        """Hook: it has left for another process. Might it wait there behind its waiter's stream?"""
        raise NotImplementedError


def _fill_request(
    request: BaseRequest,
    node: BaseNode,
    target: object,
    fast_target: BaseCell | None,
    name: str,
    timeout: float | None,
) -> None:
    request._node = node
    request._outcome = []
    request._waiters = []
    request._alarm = request._drivers = request.expires = request.withdraw = None
    request.target = target
    request._fast_target = fast_target
    request.name = name
    request.timeout = timeout
    request.is_send = False
    request.caller = value_of(CURRENT)
    request.stage = QUEUED


def _answer(reply: BaseReply, outcome: object) -> bool:
    outcomes = reply._outcome
    if outcomes:
        return False
    outcomes.append(outcome)
    if reply._alarm is not None or reply._waiters:
        _wake_waiters(reply)
    return outcomes[0] is outcome


def _wake_waiters(reply: BaseReply) -> None:
    if reply._alarm is not None:
        reply._alarm[2] = None
    waiters = reply._waiters
    while waiters:
        try:
            waiter = waiters.pop(0)  # whoever takes a waiter wakes it, so it is woken once
        except IndexError:
            return
        if not isinstance(waiter, Future):
            waiter()
        elif reply._node.thread != thread_id():
            reply._wake_cross_thread(waiter)
        elif not waiter.done():
            waiter.set_result(None)


def _answer_now(request: BaseRequest) -> bool:
    """If `request` is next for an idle actor on this thread, run its turn on the waiter's stack.

    That saves two trips round the event loop. Returns whether the waiter may take its result and
    go on without yielding.
    """
    cell = request._fast_target
    if cell is None or cell.fast_thread != thread_id():
        return False
    if cell.first is None or cell.first[3] is not request:
        return False
    node = cell.node
    _run_now(node, cell, request)
    outcomes = request._outcome
    if not outcomes or type(outcomes[0]) is Failed or not node.until:
        return False
    unclocked = node.unclocked
    if unclocked and unclocked[-1] is request:
        unclocked.pop()
    return request.caller is None or _may_go_on(request.caller)


def _is_plain_wait(request: BaseRequest) -> bool:
    """A waiter on the node's thread that is no actor cannot be killed, and is in no cycle."""
    if request._node.thread != thread_id() or value_of(CURRENT) is not None:
        return False
    return request._fast_target is not None or not request._may_be_held_up()


def _may_go_on(waiter: BaseCell | None) -> bool:
    """One that has just been killed must yield, so that it can be cancelled."""
    return waiter is None or waiter.serving or not waiter.life.force


# Cells.


class BaseCell:
    """An actor's mailbox, running turn and place in the schedule.

    Args:
        mailbox: A bounded mailbox. Without one, a deque is made while more than one message waits.
        fast: Whether `tell` and `ask` may simply append, when they are on the node's thread.
        timed: Whether its turns have a time limit, and so need the hooks `turn_began` and
            `turn_ended` even when all goes well.
        remote: Whether it only stands for an actor elsewhere, and so never gets a step.
    """

    __slots__ = (
        "actor",
        "busy",
        "context",
        "dead",
        "fast_thread",
        "first",
        "handlers",
        "held",
        "life",
        "mailbox",
        "node",
        "number",
        "pending",
        "queued",
        "request",
        "runner",
        "serving",
        "timed",
        "turn",
    )

    life: Life
    dead: bool  # it has reached the death point
    serving: bool  # it is running and nothing is held, so its next turn comes from the mailbox

    def __init__(
        self,
        node: BaseNode,
        number: int,
        handlers: dict[str, Handler],
        mailbox: Any,
        fast: bool,
        timed: bool,
        remote: bool,
    ) -> None:
        self.node = node
        self.number = number
        self.handlers = handlers  # by name; `find` adds those that are missing
        self.actor: Any = None
        context = node.actor_context.copy()
        context.run(CURRENT.set, self)
        self.context: Context | None = context  # None once it has settled

        # The oldest message is `first`, if there is one, and the rest are in `mailbox`.
        self.first: Message | None = None
        self.mailbox = mailbox
        self.fast_thread = node.thread if fast else 0  # no thread has the id 0
        self.held: list[Callable[[], object]] | None = None  # signals that must wait a moment

        self.queued = False
        self.busy = remote
        self.timed = timed
        self.runner: Runner | None = None  # from its first async turn until its death
        self.turn: Handler | None = None  # the running turn, or else the last one
        self.request: Any = None  # the running turn's
        self.pending: dict[Any, None] | None = None  # open requests whose turns are over
        self.set_life(NEW)

    def set_life(self, life: Life) -> None:
        """The one writer of `life`, and of the flags that follow from it.

        `life` must be what a function of `_rules.lifecycle` returned.
        """
        self.life = life
        phase = life.phase
        self.serving = phase is RUNNING and self.held is None
        self.dead = dead = phase >= RELEASING
        if dead:
            self.fast_thread = 0
            if phase is SETTLED:
                self.context = self.turn = self.pending = None

    def set_number(self, number: int) -> None:
        """For an actor that another process has numbered."""
        self.number = number

    def set_actor(self, actor: object) -> None:
        self.actor = actor

    def leave_fast_path(self) -> None:
        self.fast_thread = 0

    def schedule(self) -> None:
        """See to it that the cell gets a step."""
        if not (self.busy or self.queued):
            _make_ready(self)

    def step_now(self, reply: BaseReply) -> bool:
        """Take a step on the stack of someone who awaits `reply`, if that is safe.

        Returns whether it did, and the waiter may go on without yielding.
        """
        node = self.node
        if node.thread != thread_id() or not _run_now(node, self, reply):
            return False
        # Or else a loop that spawns and stops actors would fill the ready queue.
        is_idle = self.context is None or (self.serving and self.first is None and not self.mailbox)
        if is_idle and self.queued and node.ready[-1] is self:
            node.ready.pop()
            self.queued = False
        return _may_go_on(value_of(CURRENT))

    def enqueue(self, message: Message) -> None:
        """Queue a message whatever the capacity, unless the actor is dead."""
        if not self.dead:
            _push(self, message)

    def next_message(self) -> Message | None:
        if self.first is not None:
            return self.first
        message: Message | None = self.mailbox[0] if self.mailbox else None
        return message

    def backlog(self) -> list[Message]:
        """The messages that wait, oldest first. Safe on any thread."""
        first, rest = self.first, list(self.mailbox or ())
        return rest if first is None else [first, *rest]

    def backlog_size(self) -> int:
        return (self.first is not None) + len(self.mailbox or ())

    def take_backlog(self) -> list[Message]:
        """Empty the mailbox for good, at the death point."""
        if self.first is None and self.mailbox is None:
            return []
        backlog = BaseCell.backlog(self)
        if self.mailbox is not None:
            self.mailbox.clear()
        self.first = self.mailbox = None
        return backlog

    def add_held(self, action: Callable[[], object]) -> None:
        """No message is taken while anything is held."""
        if self.held is None:
            self.held = []
        self.held.append(action)
        self.serving = False

    def take_held(self) -> list[Callable[[], object]]:
        held, self.held = self.held, None
        self.set_life(self.life)
        return held or []

    def add_pending(self, request: Any) -> None:
        """Keep a request to be failed at the death point, if nothing answers it first."""
        if self.pending is None:
            self.pending = {}
        self.pending[request] = None

    def abandon_turn(self) -> None:
        """Go on without the suspended turn, which will not end. Its task runs on by itself."""
        _shelve_request(self)
        self.runner = None
        self.busy = False

    # Hooks.

    def find(self, method: object) -> Handler:
        """The handler for a method that is not in `handlers`, or else a `TypeError`."""
        raise NotImplementedError

    def advance(self) -> Message | None:
        """It is not serving, so take it on through its start or its exit, until it must wait.

        Returns a turn to run next, such as `on_start`; or `NEEDS_TASK`; or `None` to end the step.
        """
        raise NotImplementedError

    def turn_began(self) -> None:
        """`turn` is about to run, and is timed or carries context variables."""
        raise NotImplementedError

    def turn_ended(self, request: Any, result: object, error: BaseException | None) -> bool:
        """`turn` has ended, other than by a plain success. Returns whether `result` is to stand."""
        raise NotImplementedError

    def task_cancelled(self, error: CancelledError) -> None:
        """The actor's task has been cancelled, in a turn or between two."""
        raise NotImplementedError

    def crashed(self, error: BaseException) -> None:
        """The runtime's own code has raised during a step, or a Ctrl-C has landed in it."""
        raise NotImplementedError


def _push(cell: BaseCell, message: Message) -> None:
    if not (cell.queued or cell.busy):
        _make_ready(cell)  # first, so that if this raises, nothing has been sent
    if cell.mailbox is not None:
        cell.mailbox.append(message)
    elif cell.first is None:
        cell.first = message
    else:
        cell.mailbox = deque((message,))


def _make_ready(cell: BaseCell) -> None:
    node = cell.node
    if not node.armed:
        _arm(node)
    node.ready.append(cell)
    cell.queued = True


def _shelve_request(cell: BaseCell) -> None:
    if cell.request is not None:
        cell.add_pending(cell.request)
        cell.request = None


# Turns. These run in the actor's context.


def _step(cell: BaseCell, until: float) -> None:
    """Do what `cell` has to do: at least one turn, and more while the clock is before `until`."""
    cell.busy = True
    left = _BATCH
    try:
        while True:
            message = None  # it may refer to the instance, which an exit must be able to drop
            if not cell.serving:
                message = cell.advance()
                if message is None:
                    break
                if message is NEEDS_TASK:
                    _wake_task(cell)
                    return
            elif cell.first is not None:
                message = cell.first
                cell.first = None
            elif cell.mailbox:
                # In a bounded mailbox, a message keeps its room until its turn can begin.
                if type(cell.mailbox) is not deque and _waits_for_task(cell):
                    _wake_task(cell)
                    return
                message = cell.mailbox.popleft()
            else:
                break
            if not _begin_turn(cell, message):
                return
            if cell.serving:
                left -= 1
                if (cell.first is None and not cell.mailbox) or not left or clock() > until:
                    break
    except BaseException as error:
        _recover(cell, error)
        return
    cell.busy = False
    if cell.first is not None or cell.mailbox:
        if cell.serving and not cell.queued:
            _make_ready(cell)
    elif cell.mailbox is not None and type(cell.mailbox) is deque:
        cell.mailbox = None  # an empty deque is over half a kilobyte


def _recover(cell: BaseCell, error: BaseException) -> None:
    _shelve_request(cell)
    cell.busy = False
    cell.crashed(error)


def _begin_turn(cell: BaseCell, message: Message) -> bool:
    """Every turn begins here. Returns whether it is over; if not, the cell stays busy."""
    handler, args, kwargs, request = message
    if handler.is_async and (cell.runner is None or not cell.runner.is_ready):
        cell.first = message
        _wake_task(cell)
        return False
    if request is not None:
        # A caller on another thread that gives up writes and then reads the other way round (R1).
        request.stage = BEGUN
        if request._outcome:
            return True
        cell.request = request
    cell.turn = handler
    hooked = cell.timed or handler.carries
    if hooked:
        cell.turn_began()
    try:
        if cell.node.simulation is not None:
            cell.node.simulation.turn_begins(cell, message)
        method = handler.invoke
        if method is None:
            method = getattr(cell.actor, handler.name)
        if kwargs:
            result = method(*args, **kwargs)
        elif len(args) == 1:
            result = method(args[0])  # spreading it would be a tenth of the cost of an ask
        else:
            result = method(*args)
    except BaseException as error:
        failure = error
    else:
        if type(result) in _DATA and cell.serving and not hooked:
            if request is not None:
                cell.request = None
                _answer(request, result)
            return True
        runner = cell.runner
        if (
            runner is not None
            and runner.is_ready
            and cell.serving
            and type(result) is CoroutineType
        ):
            runner.coroutine = result
            return _step_coroutine(runner, None)
        if _is_coroutine(result):
            return _begin_async_turn(cell, result)
        _end_turn(cell, result, None)
        return True
    _end_turn(cell, None, failure)  # outside `except`, or it would be other errors' __context__
    return True


def _is_coroutine(result: object) -> bool:
    """Compiled code has coroutine types of its own. A reply is one too, but is forwarded."""
    if type(result) is CoroutineType:
        return True
    if type(result) in _DATA:
        return False
    return result._holds_turn if isinstance(result, Later) else isinstance(result, Coroutine)


def _begin_async_turn(cell: BaseCell, coroutine: Any) -> bool:
    if not cell.serving and cell.life.force:
        coroutine.close()
        _end_turn(cell, None, None)
        return True
    runner = cell.runner
    if runner is not None and runner.is_ready:
        runner.coroutine = coroutine
        return _step_coroutine(runner, None)
    runner = _wake_task(cell)
    runner.coroutine = coroutine
    runner.since = cell.node.loop.time()
    return False


def _end_turn(cell: BaseCell, result: Any, error: BaseException | None) -> None:
    request = cell.request
    cell.request = None
    handler: Any = cell.turn
    is_usual = error is None and cell.serving and not (cell.timed or handler.carries)
    if (is_usual or cell.turn_ended(request, result, error)) and request is not None:
        if type(result) not in _DATA and isinstance(result, Later):
            request.stage = DEFERRED
            result._accept(cell, request)
        else:
            _answer(request, result)


# Async turns.


class Runner:
    """The one task in which an actor's async turns run.

    The task itself stays parked. A turn's coroutine is stepped by whoever has the thread, with the
    task made current for that moment, so starting a turn takes no trip round the event loop. The
    runner does for that coroutine what `asyncio.Task` would: it resumes it when its future is done,
    and delivers cancellations.

    The task is really woken only for the first turn, for the exit, when it is cancelled between
    turns, and for every step if this Python has no way to make a task current.
    """

    __slots__ = (
        "_cancellation",
        "_cell",
        "_context",
        "_parking",
        "_returned",
        "_thrown",
        "awaited",
        "coroutine",
        "in_task",
        "is_ready",
        "since",
        "task",
        "waiting_on",
    )

    def __init__(self, cell: BaseCell) -> None:
        self._cell = cell
        assert cell.context is not None
        self._context = context = cell.context
        self.coroutine: Any = None  # of the turn that is running or suspended
        self.since: float | None = None  # when that turn first had to wait, by the loop's clock
        self.awaited: Any = None  # the future that it is suspended on
        self.waiting_on: Any = None  # the reply that it is awaiting, for finding deadlocks (R2)
        self.in_task = False  # the task itself is running
        self.is_ready = False  # the task is running or can be swapped in, so a turn can start
        self._parking: Parking | None = None  # None while the task is awake, or about to be
        self._cancellation: CancelledError | None = None  # to be thrown at the next step
        self._thrown: BaseException | None = None  # what `awaited` raised, likewise
        self._returned: list[Any] = []
        # Not create_task: an eager task factory would run the actor inside its sender's call.
        loop = cell.node.loop
        self.task = asyncio.Task(stay_parked(self), loop=loop, name=str(cell), context=context)
        self.task.add_done_callback(self._task_ended, context=context)

    def wait_on(self, reply: object) -> None:
        self.waiting_on = reply

    def cancel(self, message: object) -> None:
        if self.awaited is None or not self.awaited.cancel(msg=message):
            self._cancellation = CancelledError() if message is None else CancelledError(message)
            if self.coroutine is None:
                _unpark(self)

    def resume_now(self) -> None:
        """If it is safe, resume the suspended turn on the caller's stack, and drop its future."""
        node = self._cell.node
        if not self.is_ready or self.awaited is None or self.awaited.done():
            return
        if handled_exception() is not None or not node.has_time():
            return
        if node.depth >= _MOST_NESTED or stack_is_deeper(_MOST_FRAMES):
            return
        self.awaited.remove_done_callback(self._resume)
        outer = node.current
        try:
            self._context.run(self._resume)
        finally:
            node.current = outer

    def is_about_to_run(self) -> bool:
        return self._cancellation is not None or (self.awaited is not None and self.awaited.done())

    def woken(self) -> Parking | None:
        cell = self._cell
        self.in_task = self.is_ready = True
        try:
            _go_on(self)
        finally:
            self.in_task = self.is_ready = False
        if self.coroutine is None and (cell.dead or cell.runner is not self):
            if cell.runner is self:
                cell.runner = None
            return None
        self._parking = parking = Parking(loop=cell.node.loop)
        parking.driver = self
        self.is_ready = CAN_SWAP_TASKS
        return parking

    def _resume(self, future: Future[Any] | None = None) -> None:
        """The loop calls this when the suspended turn can go on."""
        self.awaited = None
        if future is not None:
            try:
                future.result()
            except BaseException as error:
                self._thrown = error
        cell = self._cell
        simulation = cell.node.simulation
        if simulation is not None and self._thrown is None and simulation.delays(cell):
            cell.node.loop.call_soon(self._resume, context=self._context)
        elif CAN_SWAP_TASKS:
            _go_on(self)
        else:
            _unpark(self)

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        """Catches a task that was cancelled before its first step, or that the runtime broke."""
        cell = self._cell
        if cell.runner is not self:
            return
        error = None if task.cancelled() else task.exception()
        if error is None:
            cell.task_cancelled(CancelledError())
        else:
            cell.crashed(error)
        coroutine, self.coroutine = self.coroutine, None
        if coroutine is not None:
            coroutine.close()
            _end_turn(cell, None, CancelledError())
        cell.runner = None
        cell.busy = False
        cell.schedule()


def _waits_for_task(cell: BaseCell) -> bool:
    return bool(cell.mailbox[0][0].is_async) and (cell.runner is None or not cell.runner.is_ready)


def _wake_task(cell: BaseCell) -> Runner:
    """Have the actor's task take over this step. The cell stays busy until then."""
    if cell.runner is None:
        cell.runner = Runner(cell)
    else:
        _unpark(cell.runner)
    return cell.runner


def _unpark(runner: Runner) -> None:
    parking, runner._parking = runner._parking, None
    if parking is not None:
        runner.is_ready = False
        parking.set_result(None)


def _swap_task(loop: object, task: object) -> Any:
    """Make `task` the loop's current one, and return the one that was."""
    tasks = CURRENT_TASKS
    if tasks is None:
        return SWAP_CURRENT_TASK(loop, task)  # type: ignore[misc]
    outer = tasks.get(loop)
    if task is None:
        del tasks[loop]
    else:
        tasks[loop] = task
    return outer


def _go_on(runner: Runner) -> None:
    """Called from the event loop: resume the suspended turn, if any, and then take the next."""
    cell = runner._cell
    node = cell.node
    # A suspended turn always gets its step, as a task would, even if the slice is used up.
    until = clock() + (0 if node.resting else node.slice)
    node.current = cell
    try:
        had_turn = runner.coroutine is not None
        if not _resume_turn(runner):
            pass
        elif cell.runner is not runner:
            _unpark(runner)  # it was abandoned, so its task ends with this turn
        elif not cell.serving:
            _step(cell, until)
        elif not had_turn:  # its task was woken for a turn, which it gets even without time
            _step(cell, node.until if node.has_time() else 0.0)
        elif cell.first is None and not cell.mailbox:
            cell.busy = False
        elif node.has_time():  # many actors may go on at once, so their new turns share one slice
            _step(cell, node.until)
        else:
            cell.busy = False
            cell.schedule()
    except BaseException as error:
        _recover(cell, error)
    finally:
        node.current = None
    if clock() > until:
        _overran(node, cell, until)


def _resume_turn(runner: Runner) -> bool:
    """Deliver what has happened meanwhile. Returns whether there is now no turn."""
    thrown, runner._thrown = runner._thrown, None
    cancellation = _take_cancellation(runner)
    if cancellation is not None and not isinstance(thrown, CancelledError):
        thrown = cancellation
    if thrown is not None and isinstance(thrown, CancelledError):
        cell = runner._cell
        cell.task_cancelled(thrown)
        if cell.node.simulation is not None and runner.coroutine is not None:
            cell.node.simulation.turn_cancelled(cell, runner.coroutine)
    is_over = runner.coroutine is None or _step_coroutine(runner, thrown)
    thrown = cancellation = None  # see `_step_coroutine`
    return is_over


def _take_cancellation(runner: Runner) -> CancelledError | None:
    cancellation, runner._cancellation = runner._cancellation, None
    if cancellation is not None and _UNCANCEL_WITHDRAWS and not runner.task.cancelling():
        return None
    return cancellation


def _step_coroutine(runner: Runner, thrown: BaseException | None) -> bool:
    """Run the async turn until it suspends or ends. Returns whether it has ended."""
    cell = runner._cell
    node = cell.node
    returned = runner._returned
    awaited = failure = None
    outer = None if runner.in_task else _swap_task(node.loop, runner.task)
    node.depth += 1
    try:
        if thrown is None:
            awaited = send_none(runner.coroutine, returned)
        else:
            awaited = runner.coroutine.throw(thrown)
    except StopIteration as stop:
        returned.append(stop.value)
    except BaseException as error:
        failure = error
    finally:
        node.depth -= 1
        if not runner.in_task:
            _swap_task(node.loop, outer)
    if outer is not None and outer.cancelling():
        node.until = 0.0  # the waiter must yield, so that its cancellation lands at this await
    if failure is None and not returned:
        _suspend(runner, awaited)
        return False
    if failure is not None and node.simulation is not None:
        failure = node.simulation.turn_raised(cell, runner.coroutine, failure)
    runner.coroutine = runner.since = None
    if runner._cancellation is not None:
        _unpark(runner)
    _end_turn(cell, returned.pop() if returned else None, failure)
    # Their tracebacks hold this frame and the handler's, so the instance would be in a cycle.
    failure = thrown = None
    return True


def _suspend(runner: Runner, awaited: Any) -> None:
    """Arrange to resume the turn, which has yielded `awaited`."""
    cell = runner._cell
    node = cell.node
    loop = node.loop
    if runner.since is None:
        runner.since = loop.time()
    if awaited is not None:
        runner._thrown = _refusal(awaited, runner.task, loop)
    if awaited is None or runner._thrown is not None:
        loop.call_soon(runner._resume, context=runner._context)
    else:
        awaited._asyncio_future_blocking = False
        awaited.add_done_callback(runner._resume, context=runner._context)
        runner.awaited = awaited
        cancellation = _take_cancellation(runner)
        if cancellation is not None:
            runner.cancel(cancellation.args[0] if cancellation.args else None)
    if node.simulation is not None:
        node.simulation.turn_suspended(cell, runner.coroutine)


def _refusal(awaited: Any, task: object, loop: object) -> RuntimeError | None:
    """The error that `asyncio.Task` would throw into a coroutine that yields `awaited`."""
    if not getattr(awaited, "_asyncio_future_blocking", False):
        return RuntimeError(f"Task got bad yield: {awaited!r}")
    if awaited is task:
        return RuntimeError(f"Task cannot await on itself: {task!r}")
    if awaited.get_loop() is not loop:
        return RuntimeError(f"Task {task!r} got Future {awaited!r} attached to a different loop")
    return None


# Nodes.


class Simulation(Protocol):
    """Takes the scheduler's choices in a seeded test, and injects faults."""

    def choose(self, ready: deque[Any]) -> Any:
        """Remove and return the cell that gets the next step, or `None` to yield to the loop."""

    def has_time(self) -> bool:
        """Stands for the real clock: whether a waiter may go on, or run a turn, on the spot."""

    def delays(self, cell: Any) -> bool:
        """Whether a suspended turn that could go on is to wait for another trip round the loop."""

    def turn_begins(self, cell: Any, message: Message) -> None:
        """What this raises counts as the handler's error."""

    def turn_suspended(self, cell: Any, coroutine: object) -> None: ...

    def turn_cancelled(self, cell: Any, coroutine: object) -> None:
        """A cancellation is about to be thrown into the async turn."""

    def turn_raised(self, cell: Any, coroutine: object, error: BaseException) -> BaseException:
        """Returns the error that the async turn is to end with."""

    def jitter(self) -> float:
        """A number from 0 to 1."""


class BaseNode:
    """One event loop on one thread, with the ready queue and deadlines of the actors on it.

    Other threads may read a node, but they change it only through `call` and `post`.

    Args:
        actor_context: Each actor gets a copy of it. It is never entered itself.
        request_class: What `ask` makes.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        actor_context: Context,
        request_class: Any,
        simulation: Simulation | None,
    ) -> None:
        self.loop = loop
        self.thread = NO_THREAD  # the id of the thread that runs the loop
        self.actor_context = actor_context
        self.context = actor_context.copy()  # for the runtime's own callbacks
        self.request_class = request_class
        self.simulation = simulation

        self.ready: deque[BaseCell] = deque()  # may also hold cells that have had their step
        self.current: Any = None  # the cell whose code has the thread
        self.depth = 0  # how many async turns are on the stack
        self.armed = False  # `_run` is scheduled or running
        self.resting = False  # the slice is used up, and the rest of the loop has its turn
        self.slice = SLICE if simulation is None else float("-inf")
        self.until = 0.0  # the end of the present slice, or 0 once it is over
        self.last_overrun = 0.0

        self.alarms = Alarms(loop, self.context)
        self.deadlines = self.alarms  # for the limits on its actors' own code
        # Most requests are answered before the loop has gone round, and never need an alarm.
        # The next `_run` gives one to the rest.
        self.unclocked: list[Any] = []

        self.inbox: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self.is_closed = False
        self._woken = False  # `_read_inbox` is scheduled
        self._urgent = False  # something in the inbox must be run before the next turn

    def set_thread(self, ident: int) -> None:
        self.thread = ident

    def separate_deadlines(self) -> None:
        """Give `deadlines` a clock of its own, from which time can be excused."""
        self.deadlines = Alarms(self.loop, self.context)

    def has_time(self) -> bool:
        """Whether a waiter that has its answer may go on without yielding to the loop."""
        if not self.armed:
            _arm(self)
        return _has_time(self)

    def run_ready(self) -> None:
        """Run what input has just made ready, without another trip round the loop."""
        if self.ready:
            self._run()

    def run_as(self, task: object, context: Context, function: Callable[[], object]) -> object:
        """Call `function` here and now, as if `task` did. This needs `CAN_SWAP_TASKS`."""
        outer = _swap_task(self.loop, task)
        self.depth += 1
        try:
            return context.run(function)
        finally:
            self.depth -= 1
            _swap_task(self.loop, outer)
            if outer is not None and outer.cancelling():
                self.until = 0.0  # as in `_step_coroutine`

    def call(self, function: Callable[..., object], *args: Any) -> None:
        """Run `function` on this node's thread: now if that is the caller's, or else in order."""
        if self.thread == thread_id():
            function(*args)
        else:
            _post(self, function, args)

    def call_urgently(self, function: Callable[..., object], *args: Any) -> None:
        """`call`, for a signal or a notice. It keeps its order, but does not wait for turns."""
        if self.thread == thread_id():
            function(*args)
        else:
            _post(self, function, args)
            self._urgent = True

    def post(self, function: Callable[..., object], *args: Any) -> None:
        """Run `function` on this node's thread, later and in order. Safe on any thread."""
        _post(self, function, args)

    def mark_closed(self) -> None:
        self.is_closed = True
        self.thread = NO_THREAD

    def drain_inbox(self) -> None:
        while _run_posted(self):
            pass

    def _run(self) -> None:
        _start_clocks(self)
        if self.resting:
            return
        self.armed = True
        try:
            # After a long turn, a request whose deadline has passed must not begin (R1).
            if self.ready and self.alarms.next_due <= self.loop.time():
                self.alarms.ring()
            _take_steps(self)
        finally:
            self.current = None
            _start_clocks(self)
            if not self.resting:
                self.armed = False
                self.until = 0.0
                if self.ready:
                    _arm(self)

    def _rest(self, iterations: int) -> None:
        if iterations >= 0:
            self.loop.call_soon(self._rest, iterations - 1, context=self.context)
        else:
            self.resting = False
            self._run()

    def _read_inbox(self) -> None:
        until = clock() + self.slice
        try:
            while _run_posted(self) and clock() < until:
                pass
            if self._urgent:
                self._urgent = False
                for _ in range(len(self.inbox)):
                    _run_posted(self)
        finally:
            self._woken = False
            if self.inbox:
                _wake_loop(self)
        if self.ready:
            self._run()

    # Hooks.

    def overran(self, cell: Any, late: float) -> None:
        """`cell` has kept the thread for `late` seconds beyond the slice."""
        raise NotImplementedError

    def call_failed(
        self, function: Callable[..., object], args: tuple[Any, ...], error: Exception
    ) -> None:
        """A function from the inbox has raised, which is a fault in the runtime."""
        raise NotImplementedError

    def close(self) -> None:
        """Also called for whatever is posted once the node, or its loop, has closed."""
        raise NotImplementedError


def _arm(node: BaseNode) -> None:
    # The flag comes last, since a Ctrl-C or a RecursionError may land in the call.
    node.loop.call_soon(node._run, context=node.context)
    node.armed = True
    if not node.resting:
        node.until = clock() + node.slice


def _has_time(node: BaseNode) -> bool:
    return clock() < node.until or (node.simulation is not None and node.simulation.has_time())


def _take_steps(node: BaseNode) -> None:
    ready, simulation = node.ready, node.simulation
    node.until = until = clock() + node.slice
    while ready:
        cell = ready.popleft() if simulation is None else simulation.choose(ready)
        if cell is None:
            return
        cell.queued = False
        if cell.busy or cell.context is None:
            continue
        node.current = cell
        run_in(cell.context, _step, cell, until)
        if clock() > until and simulation is None:
            _overran(node, cell, until)
            return


def _run_now(node: BaseNode, cell: BaseCell, reply: BaseReply) -> bool:
    """Returns whether the step was taken."""
    context, until, outer = cell.context, node.until, node.current
    # An error raised while the waiter handles another would get that one as its __context__.
    if cell.busy or context is None or handled_exception() is not None:
        return False
    if clock() >= until and not _has_time(node):
        return False
    if node.depth >= _MOST_NESTED or (cell.runner is not None and stack_is_deeper(_MOST_FRAMES)):
        return False
    # If the waiter is a turn, this one must find it waiting, in case it asks in return (R2).
    waiter = None
    if outer is not None and _is_current(outer.runner):
        waiter = outer.runner
        waiter.waiting_on = reply
    node.current = cell
    try:
        run_in(context, _step, cell, 0.0)
    finally:
        node.current = outer
        if waiter is not None:
            waiter.waiting_on = None
    if clock() > until:
        _overran(node, cell, until)
    return True


def _is_current(runner: Runner | None) -> bool:
    return runner is not None and runner.task is asyncio.current_task(runner._cell.node.loop)


def _overran(node: BaseNode, cell: BaseCell, until: float) -> None:
    """The slice is used up, so no turn starts until the loop has run its timers and its I/O."""
    if node.simulation is not None:
        return
    # Time that a turn further in has been blamed for is not its waiter's fault too.
    since, node.last_overrun = max(until, node.last_overrun), clock()
    node.overran(cell, node.last_overrun - since)
    if not node.resting:
        node._rest(_REST_ITERATIONS)
        node.resting = True
        node.until = 0.0


def _start_clocks(node: BaseNode) -> None:
    unclocked = node.unclocked
    if unclocked:
        for request in unclocked:
            if not request._outcome:
                request.start_clock()
        del unclocked[:]


def _post(node: BaseNode, function: Callable[..., object], args: tuple[Any, ...]) -> None:
    # This appends and then reads the flags; the reader sets them and then pops. None is lost.
    node.inbox.append((function, args))
    if node.is_closed:
        node.close()
    elif not node._woken:
        _wake_loop(node)


def _wake_loop(node: BaseNode) -> None:
    loop = node.loop
    soon = loop.call_soon if node.thread == thread_id() else loop.call_soon_threadsafe
    try:
        node._woken = True
        soon(node._read_inbox, context=node.context)
    except RuntimeError:
        node.close()
    except BaseException:
        node._woken = False  # a Ctrl-C has landed here, so the next post must try again
        raise


def _run_posted(node: BaseNode) -> bool:
    try:
        function, args = node.inbox.popleft()
    except IndexError:
        return False
    try:
        function(*args)
    except Exception as error:
        node.call_failed(function, args, error)
    return True


IS_COMPILED = type(_step) is not FunctionType

if IS_COMPILED:
    # Cython has entered two bookkeeping modules of its own, which would pass for imports.
    for _name in list(sys.modules)[list(sys.modules).index(__name__) :]:
        if _name.startswith(("_cython_", "cython_runtime")):
            del sys.modules[_name]
else:  # compiled functions have no frames for an interrupt to look at
    for _name in ("_begin_turn", "_step_coroutine", "send_none"):
        calls_actor_code(globals()[_name])
