"""How the rest of a program reaches an actor."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Coroutine
from threading import get_ident
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    NoReturn,
    ParamSpec,
    Protocol,
    Self,
    TypeVar,
    final,
    overload,
)

from exeunt._rules.checks import check_reason, check_seconds
from exeunt._rules.lifecycle import PUBLISHED, SETTLED
from exeunt._rules.reasons import NORMAL, ExitReason, Panic
from exeunt._runtime.base import causes
from exeunt._runtime.base.causes import Cause
from exeunt._runtime.base.text import show
from exeunt._runtime.current import CURRENT, caller
from exeunt._runtime.lifecycle import signals
from exeunt._runtime.lifecycle.waits import ExitWait
from exeunt._runtime.messaging import delivery
from exeunt._runtime.messaging.reply import Reply
from exeunt._runtime.messaging.requests import Deferred, Request

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.cell import Cell
    from exeunt._runtime.lifecycle.node import Node
    from exeunt._runtime.lifecycle.placement import Packer
    from exeunt._runtime.messaging.handlers import Handler, Message
    from exeunt._runtime.messaging.mailbox import BoundedMailbox, Limit

A_co = TypeVar("A_co", covariant=True)
P = ParamSpec("P")
R = TypeVar("R")

# Stands for the `ask_timeout` of whichever actor an address leads to at the time.
TARGETS_TIMEOUT = -1.0

_PLAIN_STOP = Cause("stopped with {} ← stop() from {}", NORMAL, "outside")


class Target(Protocol):
    """Where messages can go: an actor, or a name that actors hold in turn."""

    @property
    def node(self) -> Node: ...
    @property
    def handlers(self) -> dict[str, Handler]: ...
    @property
    def fast_thread(self) -> int:
        """The thread that may simply append to `mailbox`, or 0 if it must go through `admit`."""

    @property
    def mailbox(self) -> deque[Message] | BoundedMailbox | None: ...
    @property
    def packer(self) -> Packer | None: ...
    @property
    def ask_timeout(self) -> float | None: ...
    @property
    def class_name(self) -> str: ...
    def find(self, method: object) -> Handler: ...
    def resolve(self) -> Cell | None: ...
    def activity(self) -> str: ...
    def limit(self) -> Limit | None: ...
    def is_open(self) -> bool: ...
    def admit(self, message: Message, promised: bool = False) -> bool: ...
    def discard(self, message: Message, why: delivery.Why) -> None: ...


class Recipient(Generic[A_co]):
    """What a `Ref` and an `Address` have in common. Every method is safe on any thread."""

    __slots__ = ("_target", "_timeout")

    def __init__(self, target: Any, timeout: float | None) -> None:
        self._target = target
        self._timeout = timeout

    def tell(
        self, method: Callable[Concatenate[A_co, P], Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> bool:
        """Queue a message. Returns `False`, with a `DeadLetter`, if the actor is dead or full."""
        target = self._target
        try:
            handler = target.handlers[method.__name__]
        except (KeyError, AttributeError):
            handler = target.find(method)
        if target.fast_thread != get_ident():
            return delivery.deliver(target, (handler, args, kwargs, None))
        mailbox = target.mailbox
        if mailbox is None:
            mailbox = target.mailbox = deque()
        mailbox.append((handler, args, kwargs or None, None))
        if not target.queued:
            target.wake()
        return True

    # mypy cannot see through the unions when a handler returns nothing but a Deferred.
    @overload
    def ask(
        self,
        method: Callable[Concatenate[A_co, P], Coroutine[Any, Any, Deferred[R]]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Reply[R]: ...
    @overload
    def ask(
        self,
        method: Callable[Concatenate[A_co, P], Coroutine[Any, Any, Deferred[R] | R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Reply[R]: ...
    @overload
    def ask(
        self,
        method: Callable[Concatenate[A_co, P], Deferred[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Reply[R]: ...
    @overload
    def ask(
        self,
        method: Callable[Concatenate[A_co, P], Deferred[R] | R],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Reply[R]: ...
    def ask(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Reply[Any]:
        """Queue a request, waiting for room if need be.

        The reply is the handler's result, or an error that it declares with `@raises`. It may
        instead fail with `ActorStopped`, `AskTimeout` or `Deadlock`.
        """
        target = self._target
        try:
            handler = target.handlers[method.__name__]
        except (KeyError, AttributeError):
            handler = target.find(method)
        if target.fast_thread != get_ident():
            return self._request(handler, args, kwargs, is_send=False)
        request = Request(target, handler.name, self._timeout, False)
        mailbox = target.mailbox
        if mailbox is None:
            mailbox = target.mailbox = deque()
        mailbox.append((handler, args, kwargs or None, request))
        if not target.queued:
            target.wake()
            if target.busy and not (target.runner and target.runner.is_waking):
                request.start_clock()
                return request
        target.node.scheduler.unclocked.append(request)
        return request

    def send(
        self, method: Callable[Concatenate[A_co, P], Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> Reply[None]:
        """`tell` with backpressure: the reply is done once the message has been admitted."""
        target = self._target
        handler = target.handlers.get(getattr(method, "__name__", None)) or target.find(method)
        return self._request(handler, args, kwargs, is_send=True)

    def with_timeout(self, seconds: float | None) -> Self:
        """The same actor, with another deadline for `ask` and `send`. `None` waits for good."""
        check_seconds("timeout", seconds, none=True)
        return type(self)(self._target, seconds)

    def _request(
        self, handler: Handler, args: tuple[Any, ...], kwargs: dict[str, Any], *, is_send: bool
    ) -> Request:
        target = self._target
        timeout = target.ask_timeout if self._timeout == TARGETS_TIMEOUT else self._timeout
        request = Request(target, handler.name, timeout, is_send)
        delivery.deliver(target, (handler, args, kwargs, request))
        return request

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Recipient):
            return NotImplemented
        return bool(self._target.key == other._target.key)

    def __hash__(self) -> int:
        return hash(
            self._target.key[1]
        )  # not the origin, which is random: a simulation must replay

    def __str__(self) -> str:
        return str(self._target)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._target}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self!r} can travel only in a message. To store it, store its name.")


@final
class Ref(Recipient[A_co]):
    """One actor, for as long as it lives and afterwards. Refs to the same actor are equal."""

    __slots__ = ()

    _target: Cell

    def stop(self, reason: ExitReason = NORMAL) -> Reply[ExitReason]:
        """Let the running turn finish, drop the backlog, run `on_stop`. Returns `wait_exit()`."""
        cell = self._target
        if reason is NORMAL and CURRENT.get() is None:
            cause = _PLAIN_STOP
        else:
            check_reason(reason)
            cause = Cause(_PLAIN_STOP.text, reason, caller())
        cell.do(signals.stop, reason, cause)
        return ExitWait(cell, PUBLISHED)

    def drain(self, reason: ExitReason = NORMAL) -> Reply[ExitReason]:
        """Like `stop`, but handle the backlog first. Returns `wait_exit()`."""
        check_reason(reason)
        cell = self._target
        cause = Cause("stopped with {} ← drain() from {}", reason, caller())
        cell.do(signals.drain, reason, cause)
        return ExitWait(cell, PUBLISHED)

    def kill(self) -> Reply[ExitReason]:
        """Cancel the running turn and skip `on_stop`. Returns `wait_exit()`."""
        cell = self._target
        signals.send_kill(cell, Cause("kill() from {}", caller()))
        return ExitWait(cell, PUBLISHED)

    def exit(self, reason: ExitReason) -> None:
        """Send an exit signal from outside any actor. Its effect depends on `trap_exit`."""
        check_reason(reason)
        cell = self._target
        cause = Cause("exit({}) from {}", reason, caller())
        cell.do(signals.receive, signals.Signal(None, reason, cause))

    def wait_exit(self) -> Reply[ExitReason]:
        """The exit reason, once `on_stop` has run and the resources have been released."""
        return ExitWait(self._target, PUBLISHED)

    def wait_settled(self) -> Reply[ExitReason]:
        """The exit reason, once the actor's jobs, threads and children are gone too.

        Fails with `ActorStuck` if one of them won't go. Calling again waits another grace.
        """
        return ExitWait(self._target, SETTLED)

    @property
    def is_alive(self) -> bool:
        """True until the death point, so also while the actor starts and while it stops."""
        return not self._target.dead

    @property
    def exit_reason(self) -> ExitReason | None:
        """The final reason, or `None` while the actor is alive."""
        return self._target.life.reason if self._target.dead else None

    @property
    def cleanup_failure(self) -> Panic | None:
        """The first error that came too late to be the exit reason, such as a failed release."""
        return self._target.cleanup_failure

    def explain(self) -> str:
        """Why the actor ended, cause by cause back to the root; or what it is doing."""
        return causes.explain(self._target)


def cell_of(ref: object) -> Cell:
    if not isinstance(ref, Ref):
        raise TypeError(
            f"{show(ref)} is not a Ref. Await the spawn, or look the name up with whereis()."
        )
    return ref._target
